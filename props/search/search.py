"""The one loop: a kernel, an operator and a dtype, through each source of cases in turn, within a budget."""

import itertools
import math
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from ulpcheck.errors import BadValue
from ulpcheck.oracles.formats import Shape
from ulpcheck.props.cases.case import Case
from ulpcheck.props.cases.operator import base_name
from ulpcheck.props.cases.plan import Draw, Space
from ulpcheck.props.cases.states import USUAL, State
from ulpcheck.props.search.batches import Batches, Examined
from ulpcheck.props.search.boundary import boundary_draws, essential_scenarios
from ulpcheck.props.search.budget import (
    AFTER_A_FAILURE,
    BLIND_BANDS,
    BLOCKS,
    CASES,
    COARSE_BANDS,
    EXAMPLES,
    STATES,
    WORSENING,
)
from ulpcheck.props.search.coverage import Coverage
from ulpcheck.props.search.drawn import random_draws
from ulpcheck.props.search.examiner import Examiner
from ulpcheck.props.search.failures import Failures
from ulpcheck.props.search.growth import Growth
from ulpcheck.props.search.refusals import Refusals
from ulpcheck.props.verdicts.account import WARNING, Account
from ulpcheck.props.verdicts.judge import Judgement, judge
from ulpcheck.props.verdicts.verdict import PRECISION, RANKS

# As a check on the screen, mpmath judges a whole case again this often, if it takes so few operations.
_SPOT_CHECKS, _SPOT_INTERVAL, _SPOT_OPERATIONS = 4, 40, 3000
# After a failure, so many times the drawn cases follow, to see how bad it gets and what else is wrong.
_MORE_DRAWS = 6
# A kernel that is grossly wrong in nearly all of so many cases has nothing else to show.
_HOPELESS = 20
_MOST_SHAPES = 8  # an optimiser may have hundreds
_BETWEEN_STATES = 500  # drawn cases, where there is no end to them

# Of one case's usual call and its next steps; then of its other calls that were wrong.
Batch = list[Judgement]


class Sample(NamedTuple):
    """One output of one case, in the figures that reports keep."""

    output: str
    direction: str
    case: int
    family: str
    size: int  # of the first tensor
    ratio: float
    resolution: float
    elements: int
    blind: int
    sees: bool
    excused: bool  # by a known fault


@dataclass
class Search:
    space: Space
    examiner: Examiner
    failing_ranks: Sequence[str] = RANKS
    most_spot_checks: int = _SPOT_CHECKS

    cases: int = 0
    statistical: int = 0
    typical: int = 0  # cases that reached the typical-error test
    spot_checks: int = 0
    samples: list[Sample] = field(default_factory=list)
    shapes: list[dict[str, Shape]] = field(default_factory=list)  # of each case's first inputs
    account: Account = field(default_factory=Account)
    coverage: Coverage = field(default_factory=Coverage)
    notes: list[str] = field(default_factory=list)
    failed_at: int | None = None  # the count of cases at the first failure
    had_gradient: bool = False
    first_excused: Judgement | None = None

    def __post_init__(self) -> None:
        self.batches = Batches(self.space, self.examiner)
        self.failures = Failures(self.space, self.examiner, self.failing_ranks)
        self._growth, self._refusals = Growth(self.space), Refusals(self.space, self.examiner)

    @property
    def has_failed(self) -> bool:
        return self.failed_at is not None

    def run(self, seed: int, saved: Iterable[Case] = ()) -> Iterator[Batch]:
        """Each case as it is judged: the saved ones, the boundary cases, and then drawn ones."""
        meter, budget = self.examiner.meter, self.examiner.meter.budget
        meter.begin(CASES)
        yield from (self.visit(case) for case in saved if not self._is_over(ignores_work=True))
        boundary = boundary_draws(self.space, budget.is_brief)
        essential = len(essential_scenarios(self.space)) + bool(self.space.operator.sampling.example)
        yield from self._visit_each(itertools.islice(boundary, essential), ignores_work=True)
        yield from self._visit_each(boundary, ignores_work=budget.is_endless)
        self._note_if_cut("boundary case", WARNING)
        yield from self._visit_drawn(seed)

        if not self.has_failed:
            meter.begin(COARSE_BANDS)
            yield from self._visit_each(self.coverage.draws_for_coarse_bands(self.space))
            meter.begin(BLIND_BANDS)
            yield from self._visit_each(self.coverage.draws_for_blind_bands(self.space))
            if meter.is_late and self.coverage.drop_blind_bands():
                self._note_if_cut("size with long sums", WARNING)
        self._try_states()
        if not self.has_failed:
            yield from self._visit_around_blocks()
        meter.begin(WORSENING)
        failing = [each.smallest.judgement.case for each in self.failures.groups.values()]
        self.batches.configs.due = {name for case in failing for name in case.configs}
        yield from self._visit_each(self.failures.relatives(), goes_on=True)
        self.notes += self._refusals.notes
        for limit in sorted(self._growth.limits):
            self.notes.append(
                f"the largest sizes were left out, since the kernel would take too much {limit}"
            )

    def _visit_drawn(self, seed: int) -> Iterator[Batch]:
        meter, budget = self.examiner.meter, self.examiner.meter.budget
        drawn = random_draws(self.space, budget.draws(self.space.operator.sampling.breadth), seed)
        if budget.is_endless:
            before = None
            while before != self.cases:
                before = self.cases
                self._try_states()
                yield from self._visit_each(itertools.islice(drawn, _BETWEEN_STATES), ignores_work=True)
        elif not self._is_over(ignores_work=budget.examples is not None):
            yield from self._visit_each(drawn, ignores_work=budget.examples is not None)
            if meter.is_late:
                self._note_if_cut("drawn case", "")
        if self.has_failed:
            more = _MORE_DRAWS * min(budget.draws(), EXAMPLES)
            yield from self._visit_each(random_draws(self.space, more, seed + (1 << 63)))

    def _visit_around_blocks(self) -> Iterator[Batch]:
        self.examiner.meter.begin(BLOCKS)
        for draw, state in self.batches.configs.around_blocks(self.space):
            if self._is_over():
                self._note_if_cut("size around a config's blocks", WARNING)
                return
            yield from self._visit_each(iter([draw]), state=state)

    def _try_states(self) -> None:
        self.examiner.meter.begin(STATES)
        is_endless = self.examiner.meter.budget.is_endless
        for result in self.batches.in_other_states(lambda: self._is_over(ignores_work=is_endless)):
            self.enter(result)
        if self.batches.has_states_left and not (is_endless and self.cases > _BETWEEN_STATES):
            self._note_if_cut("state of training", WARNING)

    def _visit_each(
        self, draws: Iterator[Draw], ignores_work: bool = False, goes_on: bool = False, state: State = USUAL
    ) -> Iterator[Batch]:
        """No draw is taken that will not be run, since making one traces the reference."""
        taken = filter(None, map(self._refusals.fitted, draws))
        within_limits = itertools.chain.from_iterable(map(self._growth.up_to, taken))
        while not self._is_over(ignores_work, goes_on) and (draw := next(within_limits, None)):
            if draw := self._refusals.fitted(draw):
                yield self.visit(draw.build(self.space.operator).in_state(state), draw, may_refit=True)

    def visit(self, case: Case, draw: Draw | None = None, may_refit: bool = False) -> Batch:
        """The calls on one case's values. With `may_refit`, on the nearest case that the kernel takes."""
        results, failing = self.batches.examine(case, draw), self._failing_cases
        usual = next(results)
        outcome = usual.judgements[0].outcome
        if draw and may_refit and outcome.is_refused:
            if other := self._refusals.explain(draw, outcome.skipped or ""):
                return self.visit(other.build(self.space.operator), other)
        elif draw and not outcome.skipped:
            self._refusals.take(draw)
        batch = self.enter(usual)
        if draw:
            self._growth.enter(draw, batch[0].outcome)
        while self._failing_cases == failing and (result := next(results, None)):
            if (outcome := result.judgements[0].outcome).is_refused and result.draw is not draw:
                self._refusals.enter_layout(outcome.skipped or "")
            else:
                batch += [each for each in self.enter(result) if each.problems]
        return batch

    def enter(self, result: Examined) -> list[Judgement]:
        """Takes in the screen's judgements, and gives those that stand."""
        (first, *_), draw = result
        *earlier, last = result.judgements
        self.coverage.enter(first, draw)
        if last.excused and not self.first_excused:
            self.first_excused = last
        for each in result.judgements:
            self.account.enter(each)
        if first.outcome.skipped:
            return result.judgements
        self._require_gradient(first)
        last = self._spot_checked(last)
        self.cases += 1
        self.shapes.append({name: x.shape for name, x in list(first.case.inputs.items())[:_MOST_SHAPES]})
        self.statistical += last.case.well_mixed and last.contract.statistical_sums
        self.typical += any(score.typical for score in first.scores.values())
        last, excused = self.failures.enter(last, draw)
        if self.failures.has_failed and not self.has_failed:
            self.failed_at = self.cases
            self.examiner.meter.begin(AFTER_A_FAILURE)
        for judgement in [*earlier, last]:
            self._sample(judgement, excused)
        return [*earlier, last]

    @property
    def _failing_cases(self) -> int:
        return sum(len(each.records) for each in self.failures.groups.values())

    def _is_over(self, ignores_work: bool = False, goes_on: bool = False) -> bool:
        """With `goes_on`, however many cases have followed the first failure."""
        meter = self.examiner.meter
        if self.has_failed and not meter.budget.explains:
            return True
        if self.failures.fatal or meter.is_interrupted() or (self._has_seen_enough() and not goes_on):
            return True
        has_begun = bool(self.cases or self.account.skipped)
        return has_begun and (
            meter.is_late or (meter.is_out_of_work and (self.has_failed or not ignores_work))
        )

    def _has_seen_enough(self) -> bool:
        if self.failed_at is None:
            return False
        gross = sum(len(each.records) for key, each in self.failures.groups.items() if key.rank != PRECISION)
        is_hopeless = gross >= max(_HOPELESS, 0.75 * self.cases)
        return is_hopeless or self.cases - self.failed_at >= 2 * _MORE_DRAWS * EXAMPLES

    def _note_if_cut(self, part: str, prefix: str) -> None:
        meter = self.examiner.meter
        if self.has_failed:
            return
        if meter.is_late:
            note = f"{prefix}the time ran out before the last {part}; allow more"
        elif meter.is_out_of_work:
            note = f"each case is so much work that the last {part} was left out; check a smaller one too"
        else:
            return
        if note not in self.notes:
            self.notes.append(note)

    def _require_gradient(self, judgement: Judgement) -> None:
        """A kernel may cut the graph where the gradient is zero, but not from its very first case."""
        if not (judgement.outcome.has_gradient or self.had_gradient):
            raise BadValue(
                "the kernel's output has no gradient; pass backward=False (--no-backward) to leave it out"
            )
        self.had_gradient |= bool(judgement.case.upstream)

    def _spot_checked(self, judgement: Judgement) -> Judgement:
        is_due = self.spot_checks < self.most_spot_checks and self.cases >= self.spot_checks * _SPOT_INTERVAL
        if not is_due or not 0 < judgement.operations <= _SPOT_OPERATIONS or judgement.problems:
            return judgement
        self.spot_checks += 1
        exact = judge(judgement.case, judgement.outcome, judgement.contract, screen=False)
        if not math.isclose(exact.ratio, judgement.ratio, abs_tol=0.02):
            self.notes.append(
                f"the screen found error/bound {judgement.ratio:.3g} where mpmath found {exact.ratio:.3g}"
            )
        return exact

    def _sample(self, judgement: Judgement, excused: Sequence[str]) -> None:
        case = judgement.case
        self.samples += [
            Sample(
                base_name(name),
                case.direction(name),
                self.cases,
                case.first_recipe.source,
                math.prod(case.first_recipe.shape),
                float(score.ratio),
                float(score.resolution),
                int(score.elements),
                int(score.blind),
                bool(score.sees),
                bool(name in excused and score.is_wrong),
            )
            for name, score in judgement.scores.items()
        ]
