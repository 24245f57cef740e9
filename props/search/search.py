"""The one loop: a kernel, an operator and a dtype, through each source of cases in turn, within a budget.

A batch is all the calls on one set of values: the usual one, and others in other configs and layouts. Its
exact results and their bounds are computed once, and a call that gives the bits of the usual one needs none.
"""

import itertools
import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from ulpcheck.errors import BadValue
from ulpcheck.props.cases.case import Case
from ulpcheck.props.cases.operator import base_name
from ulpcheck.props.cases.plan import Draw, Space
from ulpcheck.props.cases.states import USUAL
from ulpcheck.props.kernel.autotuning import substitutions
from ulpcheck.props.search.boundary import boundary_draws, essential_scenarios
from ulpcheck.props.search.budget import EXAMPLES, Share
from ulpcheck.props.search.configs import Configs
from ulpcheck.props.search.coverage import Coverage
from ulpcheck.props.search.examiner import Examined, Examiner
from ulpcheck.props.search.failures import Failures
from ulpcheck.props.search.fitting import Fitting
from ulpcheck.props.search.layouts import Layouts
from ulpcheck.props.search.states import States
from ulpcheck.props.search.strategies import random_draws
from ulpcheck.props.verdicts.account import WARNING, Account
from ulpcheck.props.verdicts.judge import Expected, Judgement, judge
from ulpcheck.props.verdicts.verdict import PRECISION, RANKS

# As a check on the screen, mpmath judges a whole case again this often, if it takes so few operations.
_SPOT_CHECKS, _SPOT_INTERVAL, _SPOT_OPERATIONS = 4, 40, 3000
# After a failure, so many times the drawn cases follow, to see how bad it gets and what else is wrong.
_MORE_DRAWS = 6
# A kernel that is grossly wrong in nearly all of so many cases has nothing else to show.
_HOPELESS = 20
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
    account: Account = field(default_factory=Account)
    coverage: Coverage = field(default_factory=Coverage)
    doubt: str | None = None  # why the run is no pass
    had_gradient: bool = False
    first_excused: Judgement | None = None

    def __post_init__(self) -> None:
        space, examiner, self._meter = self.space, self.examiner, self.examiner.meter
        self.failures, self.configs = Failures(space, examiner, self.failing_ranks), Configs(examiner)
        self._states, self._layouts = States(space, examiner, self.configs), Layouts(self._meter)
        self._fitting = Fitting(space, examiner)

    def run(self, seed: int, saved: Iterable[Case] = ()) -> Iterator[Batch]:
        """Each case as it is judged: the saved ones, the boundary cases, and then drawn ones."""
        space, meter = self.space, self._meter
        meter.begin(Share.CASES)
        yield from (self.visit(case) for case in saved if not self._is_over(ignores_work=True))
        boundary = boundary_draws(space, meter.budget.is_brief)
        essential = len(essential_scenarios(space)) + bool(space.operator.sampling.example)
        yield from self._visit_each(itertools.islice(boundary, essential), ignores_work=True)
        yield from self._visit_each(boundary)
        self._note_if_cut("boundary case")
        yield from self._visit_drawn(seed)

        if not self.failures.failed_at:
            meter.begin(Share.BANDS)
            yield from self._visit_each(self.coverage.further_draws(space))
            self.examiner.notes |= self.coverage.drop_blind_bands() if meter.is_late else {}
        meter.begin(Share.STATES)
        self.try_states()
        self.doubt = self._states.doubt
        if self._states.waiting and not (meter.budget.is_endless and self.cases > _BETWEEN_STATES):
            self._note_if_cut("state of training")
        if self.configs.account and not self.failures.failed_at:
            meter.begin(Share.BLOCKS)
            yield from self._visit_each(self.configs.around_blocks(space))
            self._note_if_cut("size around a config's blocks")
        meter.begin(Share.WORSENING)
        failing = [each.smallest.judgement.case for each in self.failures.groups.values()]
        self.configs.due = {name for case in failing for name in case.configs}
        yield from self._visit_each(self.failures.relatives())

    def _visit_drawn(self, seed: int) -> Iterator[Batch]:
        budget = self._meter.budget
        drawn = random_draws(self.space, budget.draws(self.space.operator.sampling.breadth), seed)
        for number, batch in enumerate(self._visit_each(drawn, ignores_work=budget.examples is not None)):
            yield batch
            if budget.is_endless and not number % _BETWEEN_STATES:
                self.try_states()
        if self.failures.failed_at:
            more = _MORE_DRAWS * min(budget.draws(), EXAMPLES)
            yield from self._visit_each(random_draws(self.space, more, seed + (1 << 63)))
        elif self._meter.is_late and not budget.is_endless:
            self._note_if_cut("drawn case", is_a_warning=False)

    def _visit_each(self, draws: Iterable[Draw], ignores_work: bool = False) -> Iterator[Batch]:
        """No draw is taken that will not be run, since making one traces the reference."""
        fitted = self._fitting.fitted(draws)
        while not self._is_over(ignores_work) and (draw := next(fitted, None)):
            yield self.visit(draw.build(self.space.operator), draw, may_refit=True)

    def visit(self, case: Case, draw: Draw | None = None, may_refit: bool = False) -> Batch:
        """The calls on one case's values. With `may_refit`, on the nearest case that the kernel takes."""
        expected, failing = self.examiner.expected(case, draw), self.failures.cases
        usual, *steps = self.examiner.examine(self.configs.in_turn(case), expected)
        outcome = usual.outcome
        if draw and may_refit and outcome.is_refused and (other := self._fitting.explain(draw, outcome)):
            return self.visit(other.build(self.space.operator), other)
        if draw and not outcome.skipped:
            self._fitting.enter(draw, outcome)
        if not case.configs:  # a saved case that names its configs runs in those alone
            self.configs.enter(usual, draw)
        self.examiner.caveats += [WARNING + each for each in substitutions(case, usual.case)]
        batch = self.enter([usual, *steps], draw)
        if outcome.skipped or outcome.problems or usual.mismatches:
            return batch
        others = self._other_calls(usual, draw, expected)
        return batch + self._enter_others(others, lambda: self.failures.cases > failing)

    def _other_calls(self, usual: Judgement, draw: Draw | None, expected: Expected) -> Iterator[Examined]:
        case, digests = expected.case.with_configs(usual.case.configs), usual.outcome.digests()
        if not expected.case.configs:
            yield from self.configs.rerun(usual, digests, draw, expected)
        if case.state != USUAL:
            return
        self._states.schedule(case, usual, draw, digests)
        for other in self._layouts.others(draw) if draw else ():
            laid_out = case.laid_out_as(other.recipe).with_configs(case.configs)
            judgement = self.examiner.reexamine(laid_out, digests, expected)
            if judgement.outcome.is_refused:
                self._fitting.enter_layout(judgement.outcome)
            else:
                self._states.schedule_image(laid_out, judgement, other)
                yield judgement, other

    def try_states(self) -> None:
        """The cases so far. This comes late, so that what a state leaves behind cannot fail a usual call."""
        self._enter_others(self._states.calls(), self._is_over)

    def _enter_others(self, calls: Iterator[Examined], is_over: Callable[[], bool]) -> Batch:
        """A call beside the usual one counts only if it was wrong or skipped. Gives the wrong ones."""
        entered: Batch = []
        while not is_over() and (call := next(calls, None)):
            judgement, draw = call
            if judgement.problems or judgement.outcome.skipped:
                entered += self.enter([judgement], draw)
        return [each for each in entered if each.problems]

    def enter(self, judgements: Batch, draw: Draw | None = None) -> Batch:
        """Takes in the screen's judgements of a call and its next steps, and gives those that stand."""
        first, (*earlier, last) = judgements[0], judgements
        self.coverage.enter(first, draw)
        if last.excused and not self.first_excused:
            self.first_excused = last
        for each in judgements:
            self.account.enter(each)
        if first.outcome.skipped:
            return judgements
        # A kernel may cut the graph where the gradient is zero, but not from its very first case.
        if not (first.outcome.has_gradient or self.had_gradient):
            raise BadValue(
                "the kernel's output has no gradient; pass backward=False (--no-backward) to leave it out"
            )
        self.had_gradient |= bool(first.case.upstream)
        last, excused = self.failures.enter(self._spot_checked(last), draw)
        self.cases += 1
        self.statistical += last.case.well_mixed and last.contract.statistical_sums
        self.typical += any(score.typical for score in first.scores.values())
        for judgement in [*earlier, last]:
            self._sample(judgement, excused)
        return [*earlier, last]

    def _is_over(self, ignores_work: bool = False) -> bool:
        meter, has_failed = self._meter, self.failures.failed_at
        if meter.is_interrupted() or (has_failed and self._has_seen_enough()):
            return True
        has_begun = bool(self.cases or self.account.skipped)
        return has_begun and (meter.is_late if ignores_work and not has_failed else meter.is_spent)

    def _has_seen_enough(self) -> bool:
        """Of a kernel that has failed."""
        if self.failures.fatal or not self._meter.budget.explains:
            return True
        gross = sum(len(each.records) for each in self.failures.groups.values() if each.rank != PRECISION)
        is_hopeless = gross >= max(_HOPELESS, 0.75 * self.cases)
        has_had_many = self.cases - self.failures.failed_at >= 2 * _MORE_DRAWS * EXAMPLES
        return (is_hopeless or has_had_many) and self._meter.share is not Share.WORSENING

    def _note_if_cut(self, part: str, is_a_warning: bool = True) -> None:
        if self._meter.is_spent and not (self.failures.failed_at or self._meter.is_interrupted()):
            late = f"{WARNING if is_a_warning else ''}the time ran out before the last {part}; allow more"
            costly = f"each case is so much work that the last {part} was left out; check a smaller one too"
            self.examiner.notes[part] = late if self._meter.is_late else costly

    def _spot_checked(self, judgement: Judgement) -> Judgement:
        is_due = self.spot_checks < self.most_spot_checks and self.cases >= self.spot_checks * _SPOT_INTERVAL
        if not is_due or not 0 < judgement.operations <= _SPOT_OPERATIONS or judgement.problems:
            return judgement
        self.spot_checks += 1
        exact = judge(judgement.case, judgement.outcome, judgement.contract, screen=False)
        if not math.isclose(exact.ratio, judgement.ratio, abs_tol=0.02):
            note = f"the screen found error/bound {judgement.ratio:.3g} where mpmath found {exact.ratio:.3g}"
            self.examiner.notes[note] = note
        return exact

    def _sample(self, judgement: Judgement, excused: Sequence[str]) -> None:
        case, first = judgement.case, judgement.case.first_recipe
        for name, x in judgement.scores.items():
            place = base_name(name), case.direction(name), self.cases, first.source, math.prod(first.shape)
            figures = float(x.ratio), float(x.resolution), int(x.elements), int(x.blind), bool(x.sees)
            self.samples.append(Sample(*place, *figures, excused=bool(name in excused and x.is_wrong)))
