"""In a kernel that is made of torch's calls: the first that is wrong, or that loses the bits.

Either is named only if it could be the cause. One that errs by rounding is so if the kernel passes once
every call computes in float64.
"""

from contextlib import suppress
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np
import torch

from ulpcheck.errors import MISUSE
from ulpcheck.oracles.formats import FLOATS
from ulpcheck.props.cases import dtypes
from ulpcheck.props.kernel.outcome import Conditions, Outcome
from ulpcheck.props.kernel.signature import Kernel
from ulpcheck.props.kernel.training import perform
from ulpcheck.props.process import internals
from ulpcheck.props.tracing.overloads import described, mapped
from ulpcheck.props.verdicts import harm
from ulpcheck.props.verdicts.judge import Judgement, judge
from ulpcheck.props.verdicts.verdict import PRECISION
from ulpcheck.props.watching.calls import CallJudge, Checked
from ulpcheck.props.watching.lossy import Loss
from ulpcheck.props.watching.places import Place
from ulpcheck.props.watching.watcher import Watcher

_MOST_CALLS = 2000  # a loop in Python, which would take seconds to follow further


class _Enough(BaseException):
    pass


@dataclass
class Calls:
    """What one call of a kernel showed."""

    wrong: list[tuple[Place, Checked]] = field(default_factory=list)
    losses: list[tuple[Place, str, Loss]] = field(default_factory=list)
    first_narrowed: str = ""
    count: int = 0

    @staticmethod
    def of(kernel: Kernel, judgement: Judgement, conditions: Conditions) -> "Calls":
        calls = Calls()
        if internals.WATCHING.loss:
            return calls
        watcher = Watcher(None, judgement.contract, calls, CallJudge())
        with suppress(_Enough), kernel.context():
            device = torch.device(conditions.device)
            perform(kernel, judgement.case, device, conditions.mutates, within=watcher)
        calls.first_narrowed = watcher.losses.first_narrowed
        return calls

    def checked(self, place: Place, checked: Checked) -> None:
        self.count += 1
        if checked.is_wrong or checked.known:
            self.wrong.append((place, checked))
        if self.count > _MOST_CALLS:
            raise _Enough

    def lossy(self, place: Place, call: str, loss: Loss) -> None:
        self.losses.append((place, call, loss))

    def unjudged(self, place: Place, call: str, reason: str) -> None:
        pass

    @property
    def known(self) -> list[str]:
        return list(dict.fromkeys(fault.label for _, checked in self.wrong for fault in checked.known))


def culprit(
    kernel: Kernel, judgement: Judgement, conditions: Conditions, rounds_its_steps: bool
) -> str | None:
    calls = Calls.of(kernel, judgement, conditions)
    is_gross = harm.of(judgement).rank != PRECISION
    if any(judgement.case.direction(name) == "forward" for name, x in judgement.scores.items() if x.is_wrong):
        calls.wrong = [(place, each) for place, each in calls.wrong if place.direction == "forward"]
        calls.losses = [each for each in calls.losses if each[0].direction == "forward"]
    if not (calls.wrong or calls.losses or (calls.first_narrowed and rounds_its_steps)):
        return None
    is_of_rounding = _passes_in_float64(kernel, judgement, conditions)
    graded = [(place, each, harm.of(each.judgement).rank != PRECISION) for place, each in calls.wrong]
    for place, checked, is_gross_too in sorted(graded, key=lambda each: is_gross and not each[2]):
        rounds = any(fault.within for fault in checked.known)
        if (is_of_rounding and (is_gross_too or not (is_gross and calls.losses))) or (
            is_gross_too and not rounds
        ):
            inherited = "".join(f"; it inherits torch's known fault {x}" for x in checked.known)
            return f"first wrong call: {checked.name}{place.line}, in {place.direction}{inherited}"
    if is_of_rounding and calls.losses:
        place, call, loss = max(calls.losses, key=lambda each: each[2].bits)
        return f"loses it at: {call}{place.line}, in {place.direction}, which {loss.what}; {loss.remedy}"
    if is_of_rounding and rounds_its_steps and calls.first_narrowed:
        return f"first rounds at: {calls.first_narrowed}"
    return None


class _InFloat64(internals.Onlooker):  # type: ignore[no-untyped-call]
    def __torch_dispatch__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        keywords = {
            k: torch.float64 if getattr(x, "is_floating_point", 0) is True else x
            for k, x in (kwargs or {}).items()
        }
        if not described(function).is_view and not described(function).functional:
            args = mapped(lambda each: each.double() if each.is_floating_point() else each, args)
        return function(*args, **keywords)


def _passes_in_float64(kernel: Kernel, judgement: Judgement, conditions: Conditions) -> bool:
    case = judgement.case
    assert case.recipe is not None
    wide = replace(
        case,
        tensors={n: x.astype(np.float64) if x.dtype.name in FLOATS else x for n, x in case.tensors.items()},
        output_dtype="float64",
        recipe=replace(case.recipe, outputs={}),
    )
    widening = _InFloat64()  # type: ignore[no-untyped-call]
    with suppress(*MISUSE), kernel.context():
        found = perform(kernel, wide, torch.device(conditions.device), conditions.mutates, within=widening)
        outputs = {
            name: FLOATS[case.dtype_of(name)].round(each).astype(dtypes.NUMPY[case.dtype_of(name)])
            for name, each in found.outputs.items()
        }
        again = judge(
            case, Outcome(outputs, found.problems, found.skipped), judgement.contract, confirm=False
        )
        return not (again.problems or found.skipped)
    return False
