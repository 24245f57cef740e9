"""Judging a kernel's outputs on one case: by their bounds, and then by their typical error."""

import functools
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

import numpy as np

from ulpcheck.errors import OutsideDomain
from ulpcheck.oracles.arithmetic import Arithmetic
from ulpcheck.oracles.bounded import Bounded, where
from ulpcheck.oracles.contracts import Contract
from ulpcheck.oracles.engine.ball import Ball
from ulpcheck.oracles.engine.graph import Node
from ulpcheck.oracles.engine.numbers import MPMATH, screen_for
from ulpcheck.oracles.engine.tiling import Evaluation
from ulpcheck.oracles.formats import FLOAT16, FLOAT32, FLOATS, Array
from ulpcheck.oracles.parts.rewriting import holds_somewhere, nodes_of, screened, values_of
from ulpcheck.oracles.rules import selection
from ulpcheck.props.cases import dtypes, scanning
from ulpcheck.props.cases.call_spec import OF_A_MODULE
from ulpcheck.props.cases.case import GRADIENT, Case, Graph
from ulpcheck.props.cases.values import WELL_MIXED
from ulpcheck.props.kernel.outcome import Outcome, Problem
from ulpcheck.props.kernel.problems import cut_graph, misshapen, no_gradient
from ulpcheck.props.subnormals import keeping_subnormals
from ulpcheck.props.verdicts import another_order
from ulpcheck.props.verdicts.elements import scored
from ulpcheck.props.verdicts.excuses import beside_the_reference
from ulpcheck.props.verdicts.invariants import as_bounded, broken
from ulpcheck.props.verdicts.message import describe
from ulpcheck.props.verdicts.on_device import screening_on
from ulpcheck.props.verdicts.ordinary import why_not_ordinary, why_unmixed
from ulpcheck.props.verdicts.scores import Score
from ulpcheck.props.verdicts.stochastic import rounding_problems
from ulpcheck.props.verdicts.typical import GROSS, Typical, shared_error, typical_errors
from ulpcheck.props.verdicts.updates import update_in

_CANCELLED = 2.0**-40  # of the smallest input, for each term: what the screen's own rounding leaves of a zero
_MEASURED = 2**18  # elements of a case
# The typical-error test has nothing to add to a bound of so many roundings of the output, and little to one
# of this share of the value. With fewer elements than this, its figures are noisy.
SHARP, NARROW, LEAST_ELEMENTS = 1.25, 2.0**-10, 64


@dataclass(eq=False)
class Expected:
    """A case's formulas, with the values and bounds that are known so far. All its layouts share them."""

    case: Case
    contract: Contract
    planned: Graph | None = None
    balls: dict[Node, Ball] = field(default_factory=dict)
    neighbours: dict[str, Array] | None = None  # what each bound gained, if any order is admitted
    shows_resolution: bool = True  # a given case is held to those too, to show the resolution that is left

    @functools.cached_property
    def formulas(self) -> dict[str, Bounded]:
        return self.case.expected(self.contract, self.planned)

    @functools.cached_property
    def in_any_order(self) -> "Expected":
        neighbours = another_order.allowances(self.case, self.formulas)
        found = Expected(self.case, self.contract, neighbours=neighbours)
        found.formulas = another_order.admitting(self.formulas, neighbours)
        return found


@dataclass(eq=False)
class Judgement:
    """The verdict on one case. `scores` has an entry for each output that could be compared."""

    case: Case
    contract: Contract
    outcome: Outcome
    scores: dict[str, Score] = field(default_factory=dict)
    mismatches: list[Problem] = field(default_factory=list)
    work: int = 0  # of all its judging, as a budget counts it
    excused: dict[str, int] = field(default_factory=dict)  # elements on which the reference is as far off
    variant: Case | None = None  # the case as the kernel settled its ties, if it had any to settle
    operations: int = 0  # that its bounds took
    # If it was held to the bounds of any order: what each result's gained from its neighbours, and how many
    # of its elements were outside those of the reference's own order.
    neighbours: dict[str, Array] | None = None
    reordered: dict[str, int] = field(default_factory=dict)
    unset: list[str] = field(default_factory=list)  # attributes of the reference's that the kernel lacks
    stochastic: int = 0  # the most elements of one result whose rounding was tested for a bias

    def formulas(self, contract: Contract | None = None, **reading: Any) -> dict[str, Bounded]:
        """Those that the outputs were held to."""
        found = (self.variant or self.case).expected(contract or self.contract, **reading)
        return found if self.neighbours is None else another_order.admitting(found, self.neighbours)

    @property
    def unjudged(self) -> dict[str, dict[str, int]]:
        """For each result, how many of its elements were not judged, by reason."""
        return {name: score.unjudged for name, score in self.scores.items() if score.blind}

    @property
    def problems(self) -> list[Problem]:
        names = [name for name, score in self.scores.items() if score.is_wrong]
        if cut := self.outcome.cut:
            missing = [name for name in names if self.case.direction(name) == "backward"]
            wrong = [cut_graph(name, cut) for name in missing]
        else:
            missing = [name for name in names if name in self.outcome.absent]
            wrong = [no_gradient(self.case, name, missing) for name in missing]
        wrong += [Problem("value", name, f"{name} is wrong") for name in names if name not in missing]
        return [*self.outcome.problems, *self.mismatches, *wrong]

    @property
    def left_out(self) -> list[str]:
        """The gradients that the kernel did not give, and need not."""
        call = self.case.operator.call
        return [x for x in self.outcome.absent if call and x.removeprefix(GRADIENT) in call.optional]

    @property
    def is_only_atypical(self) -> bool:
        """It fails by the typical-error test, and in no other way."""
        atypical = sum(score.is_atypical for score in self.scores.values())
        return 0 < atypical == len(self.problems)

    @property
    def verdict(self) -> str:
        """ "pass", "fail", or "inconclusive" where the bounds of some output could not see any error."""
        if self.problems:
            return "fail"
        scores = [score for score in self.scores.values() if score.elements]
        return "pass" if scores and all(score.sees for score in scores) else "inconclusive"

    @property
    def ratio(self) -> float:
        """The worst error / bound. Infinite for a failure that is not one of degree."""
        if self.outcome.problems or self.mismatches:
            return float("inf")
        return max((score.ratio for score in self.scores.values()), default=0.0)

    @property
    def resolution(self) -> float:
        """The least relative error that would have shown in whichever output it was made."""
        return max((score.of_update for score in self.scores.values() if score.elements), default=np.inf)

    def __str__(self) -> str:
        return describe(self)

    def __repr__(self) -> str:
        return f"<Judgement of {self.case.operator.name}: {self.verdict}, error/bound {self.ratio:.3g}>"


class _How(NamedTuple):
    """The switches of `judge`."""

    screen: bool
    confirm: bool
    partial: bool


@keeping_subnormals()
def judge(
    case: Case,
    outcome: Outcome,
    contract: Contract,
    *,
    screen: bool = True,
    confirm: bool = True,
    partial: bool = False,
    expected: Expected | None = None,
) -> Judgement:
    """With `confirm`, mpmath has checked any failure. With `partial`, outputs may be left out."""
    if outcome.others:
        expected = expected or Expected(case, contract)
        one = functools.partial(judge, screen=screen, confirm=confirm, partial=partial, expected=expected)
        return _worst_rank([one(case, x, contract) for x in (replace(outcome, others=()), *outcome.others)])
    if outcome.masks is not None:
        case, expected = case.operator.judging.with_masks(case, masks=outcome.masks), None
    expected = expected or Expected(case, contract)

    def judged(outcome: Outcome, partial: bool = partial) -> Judgement:
        return _judged(case, expected, outcome, _How(screen, confirm, partial))

    try:
        with screening_on(outcome.device):
            judgement = judged(outcome)
            if case.has_reference and judgement.problems:
                judgement = beside_the_reference(judgement, _held_to(judgement, expected).formulas, judged)
            if judgement.scores and not judgement.problems:
                _by_chance(judgement, expected)
        return judgement
    except OutsideDomain as error:
        return Judgement(case, contract, Outcome(skipped=str(error).partition("\n")[0]))


def _by_chance(judgement: Judgement, expected: Expected) -> None:
    """The tests of a kernel's random numbers, once its results are right whichever it drew."""
    case, outcome = judgement.case, judgement.outcome
    judgement.mismatches += case.operator.judging.mask_problems(case, outcome)
    if expected.contract.is_stochastic and not (case.operator.judging.decode or judgement.reordered):
        every = expected.formulas
        if case.storage is FLOAT32 and all(x.dtype.name != "float32" for x in case.inputs.values()):
            # Steps in float32 would leave no digits to round by.
            every = case.expected(expected.contract.replace(intermediates="float64", accumulator="float64"))
        formulas = {name: every[name] for name in judgement.scores}
        problems, judgement.stochastic = rounding_problems(case, formulas, outcome.outputs)
        judgement.mismatches += problems


def _worst_rank(judgements: Sequence[Judgement]) -> Judgement:
    """Of ranks whose results differ. It names all those that are wrong."""
    wrong = [each for each in judgements if each.problems]
    worst = max(wrong or judgements, key=lambda each: each.ratio)
    also = [rank for each in wrong if each is not worst for rank in each.outcome.ranks]
    worst.outcome = replace(worst.outcome, ranks=(*worst.outcome.ranks, *also))
    worst.work = sum(each.work for each in judgements)
    return worst


def _held_to(judgement: Judgement, expected: Expected) -> Expected:
    return expected if judgement.neighbours is None else expected.in_any_order


def _judged(case: Case, expected: Expected, outcome: Outcome, how: _How) -> Judgement:
    """Most results are within the bounds of the reference's own order, which cost less to find."""
    if case.has_reference and _is_a_mean_of_nothing(case, outcome):
        outcome = Outcome(skipped="a mean of no elements is undefined")
    if outcome.skipped:
        return Judgement(case, expected.contract, outcome)
    if not (case.has_reference and expected.contract.reorders):
        return _by_typical_error(_by_best_bounds(case, expected, outcome, how))
    is_measured = expected.shows_resolution and not case.is_drawn and case.elements <= _MEASURED
    own = _by_best_bounds(case, expected, outcome, how._replace(confirm=False))
    if not (is_measured or _is_off(own) or _is_off(_by_typical_error(own))):
        return own
    found = _by_typical_error(_by_best_bounds(case, expected.in_any_order, outcome, how))
    found.work += 3 * own.work  # the neighbours take two more readings
    found.reordered = {name: x.failing or x.elements for name, x in own.scores.items() if x.is_wrong}
    return found


def _is_off(judgement: Judgement) -> bool:
    return any(each.cause in ("value", "invariant") for each in judgement.problems)


def _is_a_mean_of_nothing(case: Case, outcome: Outcome) -> bool:
    """A loss may be NaN for an empty batch, as torch's own are."""
    loss = outcome.outputs.get("output")
    is_empty = case.is_tentative and not all(each.size for each in case.inputs.values())
    return is_empty and loss is not None and not loss.ndim and bool(np.isnan(loss))


def _by_best_bounds(case: Case, expected: Expected, outcome: Outcome, how: _How) -> Judgement:
    """Where a tie leaves elements open, the kernel must match one way to settle it, in each group of ways."""
    best = _by_bounds(Judgement(case, expected.contract, outcome), expected, how)
    is_open = any(x.open if case.storage is FLOAT16 else x.undefined for x in best.scores.values())
    if is_open and not best.problems:
        for group in case.operator.judging.variants(case, expected.contract, outcome.outputs):
            if (best := _best_variant(best, group, how)).problems:
                break
    return best


def _is_zero(score: Score, case: Case) -> bool:
    """Throughout, as a key bias's gradient is. With no relative error, it is held to its absolute bound."""
    if score.open or not score.is_ordinary:
        return False
    sizes = [scanning.largest(each) for each in case.tensors.values() if each.dtype.name in FLOATS]
    residue = _CANCELLED * score.depth * min(filter(None, sizes), default=0)
    return score.squared_value <= score.elements * residue**2


def _best_variant(first: Judgement, group: Iterable[Case], how: _How) -> Judgement:
    """The first that the kernel passes, or else the one that it is nearest to."""
    failed = []
    for variant in group:
        judgement = Judgement(first.case, first.contract, first.outcome, variant=variant)
        try:
            _by_bounds(judgement, _held_to(first, Expected(variant, first.contract)), how)
        except OutsideDomain:  # it may be the kernel's, so the elements stay open
            return first
        judgement.work += first.work
        if not judgement.problems:
            return judgement
        failed.append(judgement)
    return min(failed, key=lambda each: sum(x.failing for x in each.scores.values()))


def _by_bounds(judgement: Judgement, expected: Expected, how: _How) -> Judgement:
    """The first test, of each element and of each invariant."""
    case, outputs = judgement.case, judgement.outcome.outputs
    if not (formulas := _comparable(judgement, expected.formulas, how.partial)):
        return judgement
    judgement.neighbours, arithmetic = expected.neighbours, next(iter(formulas.values())).arithmetic
    numbers = screen_for(arithmetic) if how.screen else MPMATH
    evaluation = Evaluation(numbers, [each.node for each in formulas.values()], known=expected.balls)
    scores = judgement.scores = scored(formulas, outputs, evaluation, how.confirm)
    judgement.operations, judgement.work = evaluation.operations, evaluation.work
    for name, score in scores.items():
        score.why_undefined = _why_undefined(formulas[name]) if score.undefined else ""
        score.update = update_in(case, name, formulas[name], outputs[name])
    if case.operator.judging.invariants:
        values = as_bounded(case, {name: outputs[name] for name in formulas}, arithmetic)
        for invariant in case.operator.judging.invariants(case, values, formulas):
            judgement.mismatches += broken(invariant, scores[invariant.output], numbers, how.confirm)
    return judgement


def _why_undefined(formula: Bounded) -> str:
    marks = [node for node in nodes_of([formula]) if node.primitive == selection.undefined]
    reasons = [*(node.params["because"] for node in marks), "it has no finite value"]
    return ", or ".join(dict.fromkeys(reasons))


def _by_typical_error(judgement: Judgement) -> Judgement:
    """The second test, of the outputs that passed the first and in which it could see more."""
    case, scores, outputs = judgement.case, judgement.scores, judgement.outcome.outputs
    arithmetic, hostile, wanted = case.arithmetic(judgement.contract), why_not_ordinary(case), []
    for name, score in scores.items():
        score.is_ordinary = not hostile
        if score.relative_bounds and not (score.failing or _is_sharp(score, outputs[name], arithmetic)):
            score.aside = hostile or _why_unsuited(score, case, arithmetic)
            wanted += [] if score.aside else [name]
        if score.unbounded and case.direction(name) == "backward" and _is_zero(score, case):
            score.unbounded, score.relative_bounds = 0, []
    if not wanted:
        return judgement
    formulas, updates = judgement.formulas(simulated=True), {n: scores[n].update for n in wanted}
    how = bool(judgement.problems), judgement.neighbours is not None

    def tested(results: Mapping[str, Array]) -> dict[str, Typical]:
        found, work = typical_errors(case, {name: formulas[name] for name in results}, results, updates, *how)
        judgement.work += work
        return found

    found = tested({name: outputs[name] for name in wanted})
    if failing := [name for name, each in found.items() if each.fails]:
        bounded = judgement.formulas()
        screens = {name: _as_on_the_screen(outputs[name], bounded[name]) for name in failing}
        found |= tested({name: each for name, each in screens.items() if each is not outputs[name]})
    for name in wanted:
        scores[name].typical = found.get(name)
        scores[name].aside = "" if name in found else "it was still in doubt when the case failed"
    return judgement


@np.errstate(all="ignore")
def _as_on_the_screen(got: Array, formula: Bounded) -> Array:
    """Where they differ by the screen's own error. A kernel can be the nearer one, as to a softmax less 1."""
    doubt = screen_for(formula.arithmetic).doubt(formula.arithmetic)
    errors = formula - Bounded.stored(got, formula.arithmetic)
    if not holds_somewhere([errors], lambda ball: (ball.size > 0) & (ball.size <= doubt * ball.error)):
        return got  # and nothing has come to the host
    (exact,), (bound,) = screened([formula])
    is_in_doubt = (np.abs(got - exact) <= doubt * bound) & np.isfinite(bound)
    return np.where(is_in_doubt, FLOATS[got.dtype.name].round(exact).astype(got.dtype), got)


def _is_sharp(score: Score, got: Array, arithmetic: Arithmetic) -> bool:
    """The bound is little more than the last rounding; or it is narrow, and the error too slight to fail."""
    is_slight = score.squared_error <= shared_error(arithmetic) ** 2 * score.squared_value
    return score.by_bounds <= max(SHARP * FLOATS[dtypes.name_of(got.dtype)].unit, NARROW * is_slight)


def _why_unsuited(score: Score, case: Case, arithmetic: Arithmetic) -> str:
    is_blind = not score.resolution < GROSS
    if case.is_drawn and not (case.well_mixed or (is_blind and case.has_reference)):
        return f"of the drawn cases, it takes only those of the {WELL_MIXED} family"
    if screen_for(arithmetic) is MPMATH:
        return "this platform has no extended precision"
    if is_blind:  # its thresholds allow for what follows, and nothing else could see
        return ""
    if score.elements < LEAST_ELEMENTS:
        return f"there are fewer than {LEAST_ELEMENTS} elements"
    return why_unmixed(case) or ""


def _comparable(judgement: Judgement, formulas: Mapping[str, Bounded], partial: bool) -> dict[str, Bounded]:
    case, outcome = judgement.case, judgement.outcome
    assigned = case.operator.call.assigned if case.operator.call else {}
    case.operator.check_names([x for x in outcome.outputs if x not in assigned], "the result", formulas)
    comparable = {}
    for name, formula in formulas.items():
        if name in judgement.left_out:
            continue
        got = outcome.outputs.get(name)
        problem = misshapen(name, None if got is None else got.shape, formula.shape)
        if not problem:
            comparable[name] = formula
        elif name in assigned and name.startswith(OF_A_MODULE):
            judgement.unset.append(name)
        elif got is not None or not (partial or outcome.problems or judgement.mismatches):
            judgement.mismatches.append(problem)
    if case.has_nonfinite_gradients:
        masked = judgement.formulas(selects=False)
        for name in [name for name in comparable if case.direction(name) == "backward"]:
            # A kernel that multiplies by a mask has NaN where one that selects has a number.
            if (is_nan := np.isnan(outcome.outputs[name]) & np.isnan(values_of([masked[name]])[0])).any():
                comparable[name] = where(is_nan, np.nan, comparable[name])
    return comparable
