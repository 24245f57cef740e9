"""Calls of one module in a row: which are tried, and what the reference itself does in them."""

from dataclasses import replace

from ulpcheck.props.cases.case import Case
from ulpcheck.props.cases.states import IN_A_ROW, State
from ulpcheck.props.kernel.outcome import Outcome
from ulpcheck.props.verdicts.account import REFERENCE_RAISES
from ulpcheck.props.verdicts.excuses import references_own

# Stands for the row whose earlier call is of another case, with other sizes.
AFTER_OTHER_SIZES = State(order=IN_A_ROW, earlier=1, variant=1)
_LONG = 8  # earlier calls, after which a short history has wrapped round


def rows_of(case: Case) -> list[State]:
    """Only the last call of each is judged. Parameters that are trained change between the calls of most."""
    assert case.operator.call is not None
    assert case.recipe is not None
    call, recipe = case.operator.call, case.recipe
    constant = [*call.optional, *call.updated, *recipe.constants]
    trained = tuple(x for x in call.parameters if x not in constant and not recipe.tensors[x].kept)
    row = State(order=IN_A_ROW, differing=trained)
    rows = [
        replace(row, earlier=2),
        replace(row, earlier=1),
        replace(row, earlier=2, differing=()),
        replace(row, earlier=3, mode="no_grad", frozen=tuple(case.differentiable)),
        replace(row, earlier=_LONG),
    ]
    return list(dict.fromkeys(rows))


def why_left_out(case: Case, own: Outcome) -> str | None:
    """`own` is the reference's outcome. One whose state has a batch's size takes no other."""
    raised = next((each.message for each in own.problems if each.cause == "exception"), own.skipped)
    if not raised:
        return None
    return REFERENCE_RAISES if case.state.other else "the reference's " + raised.partition("\n")[0][:120]


def is_forgotten(case: Case, own: Outcome) -> bool:
    """Whether the earlier calls left the reference's results as they are in a first call."""
    alone = State(case.state.mode, case.state.frozen)
    return references_own(case, own.device, alone).digests() == own.digests()
