"""One run: a kernel, an operator and a dtype, through saved cases, the boundary recipes and drawn ones."""

import itertools
import math
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import NamedTuple

from ulpcheck.errors import BadValue
from ulpcheck.props.cases.case import Case
from ulpcheck.props.cases.operator import base_name
from ulpcheck.props.cases.plan import Sketch, Space
from ulpcheck.props.kernel.outcome import Problem
from ulpcheck.props.search.boundary import boundary_sketches
from ulpcheck.props.search.deadlines import Deadlines, has_passed
from ulpcheck.props.search.diagnosis import passes_when, trigger_of
from ulpcheck.props.search.evidence import Record, Traits, in_common, record_of
from ulpcheck.props.search.examiner import FATAL, Examiner, confirmed
from ulpcheck.props.search.exploring import explore
from ulpcheck.props.search.groups import Failing, Group, Key, families, key_of
from ulpcheck.props.search.shrinker import Shrinker
from ulpcheck.props.search.sight import Coverage
from ulpcheck.props.search.tour import Tour
from ulpcheck.props.search.worsening import worse_than
from ulpcheck.props.verdicts import harm
from ulpcheck.props.verdicts.account import WARNING, Account
from ulpcheck.props.verdicts.judge import Judgement, judge
from ulpcheck.props.verdicts.known import KnownFault
from ulpcheck.props.verdicts.verdict import EXTREME, PRECISION, RANKS

# As a check on the screen, mpmath judges a whole case again this often, if it takes so few operations.
_SPOT_CHECKS, _SPOT_INTERVAL, _SPOT_WORK = 4, 40, 3000
# A known fault is only an illustration, so mpmath confirms it only if that takes so few operations.
_KNOWN_CONFIRMING = 20_000
# After a first failure the search goes on for so many cases, to see how bad it gets and what else is wrong.
GOING_ON = 700
# A kernel that is grossly wrong in nearly all of so many cases has nothing else to show.
_HOPELESS = 30
# Past these a process or a device cannot be trusted.
_ENDING = (*FATAL, "stray write")
_MOST_FAILURES = 4
_ROUND = 2000  # cases drawn at a time, when there is no end to them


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
class Discovery:
    """A shrunk failure, with the number of cases that showed the same. A saved case has no sketch."""

    judgement: Judgement
    problem: Problem
    sketch: Sketch | None
    known: KnownFault | None = None
    cases: int = 1
    rank: str = ""
    group: Group | None = None  # unless it is known
    hints: list[str] = field(default_factory=list)
    evidence: str = ""


@dataclass
class Search:
    space: Space
    examiner: Examiner
    on_case: Callable[[], object] = lambda: None
    deadlines: Deadlines = field(default_factory=Deadlines)
    is_interrupted: Callable[[], bool] = lambda: False

    cases: int = 0
    statistical: int = 0
    spot_checks: int = 0
    samples: list[Sample] = field(default_factory=list)
    account: Account = field(default_factory=Account)
    failing_ranks: Sequence[str] = RANKS
    groups: dict[Key, Group] = field(default_factory=dict)
    fatal: Discovery | None = None  # the failure that ended the search
    failed_at: int | None = None  # the count of cases at the first failure
    traits: list[Traits] = field(default_factory=list)  # of every case
    recognised: dict[KnownFault, Discovery] = field(default_factory=dict)
    exposed: Counter[KnownFault] = field(default_factory=Counter)  # cases that met a fault's condition
    notes: list[str] = field(default_factory=list)
    had_gradient: bool = False
    survey: Coverage = field(default_factory=Coverage)
    typical: int = 0  # cases that reached the typical-error test
    first_excused: Judgement | None = None

    @property
    def has_failed(self) -> bool:
        return self.failed_at is not None

    @cached_property
    def tour(self) -> Tour:
        return Tour(self.space, self.examiner)

    def try_states(self) -> None:
        """The cases so far, in the other states of training."""
        for judgement, sketch in self.tour.run(lambda: self._is_over(self.deadlines.states)):
            self.consider([judgement], sketch)

    def run(self, examples: int | None, seed: int) -> None:
        """With no `examples`, draws until late."""
        if not all(self.visit(sketch) is not None for sketch in boundary_sketches(self.space)):
            self._note_if_late(self.deadlines.cases, "boundary case", WARNING)
        elif examples is not None:
            explore(self.space, examples, seed, self.visit)
            self._note_if_late(self.deadlines.cases, "drawn case", "")
        else:
            for number in itertools.count():
                self.try_states()
                if not number:
                    self._note_if_late(self.deadlines.states, "state of training", WARNING)
                before = self.cases
                explore(self.space, _ROUND, seed + (number << 64), self.visit)
                if self._is_over(self.deadlines.cases) or self.cases == before:
                    break
        for sketch in self.survey.closer_looks(self.space):
            if self.has_failed or self._must_stop():
                break
            self.consider(self.examiner.examine(sketch.build(self.space.operator)), sketch)
        self.try_states()
        if examples is not None:
            self._note_if_late(self.deadlines.states, "state of training", WARNING)
        self._worsen()

    def _note_if_late(self, deadline: float, part: str, prefix: str) -> None:
        if has_passed(deadline) and not self.has_failed:
            self.notes.append(f"{prefix}the time ran out before the last {part}; allow more")

    def revisit(self, cases: Iterable[Case]) -> None:
        for case in cases:
            if not self._is_over(self.deadlines.cases):
                self.consider(self.examiner.examine(case), None)

    def visit(self, sketch: Sketch) -> float | None:
        """None once the search is over; otherwise how near the case came to failing."""
        if self._is_over(self.deadlines.cases):
            return None
        nearness = self.consider(self.examiner.examine(sketch.build(self.space.operator)), sketch)
        return None if self._has_seen_enough() else nearness

    def consider(self, judgements: list[Judgement], sketch: Sketch | None) -> float:
        """Takes in the screen's judgements of one case and its sequels."""
        self.on_case()
        self.survey.enter(judgements[0], sketch)
        if judgements[-1].excused and not self.first_excused:
            self.first_excused = judgements[-1]
        for each in judgements:
            self.account.enter(each)
        if judgements[0].outcome.skipped:
            return 0.0
        self._require_gradient(judgements[0])
        last = judgements[-1] = self._spot_checked(judgements[-1])
        self.cases += 1
        self.traits.append(record_of(last).traits)
        self.statistical += last.case.well_mixed and last.contract.statistical_sums
        self.typical += any(score.typical for score in judgements[0].scores.values())
        self.exposed.update(
            fault for fault in self.examiner.known if fault not in self.recognised and fault.could_show(last)
        )

        explanations = {problem: self.examiner.explanation(last, problem) for problem in last.problems}
        if unexplained := [problem for problem, fault in explanations.items() if fault is None]:
            judgements[-1] = self._enter_failure(last, unexplained, sketch)
        else:
            for fault, problem in {fault: each for each, fault in explanations.items() if fault}.items():
                self._recognise(fault, Discovery(last, problem, sketch, fault))
        self.tour.add(judgements[0], sketch)
        for judgement in judgements:
            self._sample(judgement, [problem.subject for problem, fault in explanations.items() if fault])
        return 0.0 if explanations else min(max(each.ratio for each in judgements), 1.0)

    def discoveries(self) -> list[Discovery]:
        """Each known fault, shrunk from its smallest case; then the failures, the worst first."""
        found = [*map(self._settled, self.recognised.values()), self.fatal]
        groups = [each for each in self.groups.values() if not (self.fatal and each is self.fatal.group)]
        for family in families(groups)[:_MOST_FAILURES]:
            found += self._of_a_family(family)
        return [each for each in found if each]

    def _of_a_family(self, family: list[Group]) -> Iterator[Discovery | None]:
        """A lesser group is reported beside its leader only if something else explains it."""
        records, said = [record for each in family for record in each.records], list[list[str]]()
        for group in family[:3]:
            relatives = [case for each in family if each is not group for case in each.cases[:3]]
            hints = []
            if not (self.fatal or has_passed(self.deadlines.diagnosis)):
                hints = passes_when(self.examiner, group.cases, relatives, records, self.traits)
            if not said or (hints and hints not in said):
                said.append(hints)
                yield self._settled(
                    self._discovery(group, hints, records if len(said) == 1 else group.records)
                )

    def _discovery(self, group: Group, hints: list[str], records: list[Record]) -> Discovery:
        judgement, its_harm, sketch = group.smallest
        if hints or group.key.trigger == "state":
            evidence = ""
        elif group.key.trigger == "layout":
            evidence = "only where a tensor is not contiguous"
        else:
            evidence = in_common(records, self.traits)
        return Discovery(
            judgement, its_harm.problem, sketch, None, len(records), its_harm.rank, group, hints, evidence
        )

    def _enter_failure(
        self, judgement: Judgement, problems: list[Problem], sketch: Sketch | None
    ) -> Judgement:
        """Gives the judgement that stands."""
        ending = [each for each in problems if each.cause in _ENDING or judgement.outcome.broke_device]
        failing = Failing(judgement, harm.of(judgement, ending or problems), sketch)
        key = key_of(failing.harm, "" if ending else trigger_of(self.examiner, judgement))
        group = self.groups.get(key) or Group(key, failing, failing)
        group.add(failing, problems, record_of(judgement, failing.harm.problem.subject))
        if ending:
            self.fatal = self._settled(self._discovery(group, [], group.records))
            if not self.fatal:
                return confirmed(judgement)
            self.fatal.hints = passes_when(self.examiner, [self.fatal.judgement])
        self.groups[key] = group
        if not self.has_failed and (ending or key.rank in self.failing_ranks):
            self.failed_at = self.cases
        return judgement

    def _worsen(self) -> None:
        for first, *_ in families(list(self.groups.values()))[:2] if GOING_ON else ():
            if first.key.rank in (EXTREME, PRECISION) and first.smallest.sketch and not first.key.trigger:
                for sketch in worse_than(self.space, first.smallest.sketch):
                    if not (self.fatal or self._must_stop()):
                        self.consider(self.examiner.examine(sketch.build(self.space.operator)), sketch)

    def _has_seen_enough(self) -> bool:
        if self.failed_at is None:
            return False
        gross = sum(len(each.records) for key, each in self.groups.items() if key.rank != PRECISION)
        is_hopeless = gross >= max(_HOPELESS, 0.75 * self.cases)
        return bool(self.fatal) or is_hopeless or self.cases - self.failed_at >= GOING_ON // self.space.stride

    def _is_over(self, deadline: float) -> bool:
        has_begun = bool(self.cases or self.account.skipped)
        return self._has_seen_enough() or self.is_interrupted() or (has_begun and has_passed(deadline))

    def _must_stop(self) -> bool:
        return self.is_interrupted() or has_passed(self.deadlines.diagnosis)

    def _require_gradient(self, judgement: Judgement) -> None:
        """A kernel may cut the graph where the gradient is zero, but not from its very first case."""
        if not (judgement.outcome.has_gradient or self.had_gradient):
            raise BadValue(
                "the kernel's output has no gradient; pass backward=False (--no-backward) to leave it out"
            )
        self.had_gradient |= bool(judgement.case.upstream)

    def _spot_checked(self, judgement: Judgement) -> Judgement:
        is_due = self.spot_checks < _SPOT_CHECKS and self.cases >= self.spot_checks * _SPOT_INTERVAL
        if not is_due or not 0 < judgement.work <= _SPOT_WORK or judgement.problems:
            return judgement
        self.spot_checks += 1
        exact = judge(judgement.case, judgement.outcome, judgement.contract, screen=False)
        if not math.isclose(exact.ratio, judgement.ratio, abs_tol=0.02):
            self.notes.append(
                f"the screen found error/bound {judgement.ratio:.3g} where mpmath found {exact.ratio:.3g}"
            )
        return exact

    def _recognise(self, fault: KnownFault, found: Discovery) -> None:
        earlier = self.recognised.get(fault)
        kept = min(earlier or found, found, key=lambda each: _elements(each.judgement.case))
        rank = harm.of(found.judgement, [found.problem]).rank
        kept.rank = min(rank, earlier.rank if earlier else rank, key=RANKS.index)
        kept.cases = earlier.cases + 1 if earlier else 1
        self.recognised[fault] = kept

    def _settled(self, found: Discovery) -> Discovery | None:
        """Shrunk and confirmed. A case that no smaller one repeats, as of a flaky kernel, stays as it is."""
        for candidate in dict.fromkeys([self._shrunk(found), found.judgement]):
            is_dear = found.known and (candidate.work > _KNOWN_CONFIRMING or candidate.outcome.retry)
            if (checked := candidate if is_dear else confirmed(candidate)).problems:
                return replace(found, judgement=checked)
        self.notes.append(f"mpmath overruled the screen on {found.problem.subject}")
        return None

    def _shrunk(self, found: Discovery) -> Judgement:
        def recurs(other: Judgement) -> bool:
            return any(
                (each.cause, base_name(each.subject))
                == (found.problem.cause, base_name(found.problem.subject))
                and self.examiner.explanation(other, each) is found.known
                and (found.known or RANKS.index(harm.of(other, [each]).rank) <= RANKS.index(found.rank))
                for each in other.problems
            )

        # Pooled figures need their many elements, and a smaller case would only be a less certain one.
        if not found.sketch or found.judgement.is_only_atypical:
            return found.judgement
        is_known = bool(found.known)
        return Shrinker(
            self.space, self.examiner, found.sketch, found.judgement, recurs, is_known, self._must_stop
        ).run()

    def _sample(self, judgement: Judgement, excused: Sequence[str]) -> None:
        case = judgement.case
        assert case.recipe is not None
        first = next(iter(case.recipe.tensors.values()))
        self.samples += [
            Sample(
                base_name(name),
                case.direction(name),
                self.cases,
                first.source,
                math.prod(first.shape),
                float(score.ratio),
                float(score.resolution),
                int(score.elements),
                int(score.blind),
                bool(score.sees),
                bool(name in excused and score.is_wrong),
            )
            for name, score in judgement.scores.items()
        ]


def _elements(case: Case) -> int:
    return sum(each.size for each in case.tensors.values())
