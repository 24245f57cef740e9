"""A run's failing cases, grouped by their known fault or by what went wrong, and the few to report."""

import re
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import NamedTuple

from ulpcheck.props.cases.operator import base_name
from ulpcheck.props.cases.plan import Draw, Space
from ulpcheck.props.kernel.outcome import FATAL, Problem
from ulpcheck.props.search.budget import Share
from ulpcheck.props.search.diagnosis import passes_when, trigger_of
from ulpcheck.props.search.evidence import Record, plain_error, record_of
from ulpcheck.props.search.examiner import Examiner, confirmed
from ulpcheck.props.search.shrinker import Shrinker
from ulpcheck.props.search.worsening import worse_than
from ulpcheck.props.verdicts import harm
from ulpcheck.props.verdicts.judge import Judgement
from ulpcheck.props.verdicts.known import KnownFault
from ulpcheck.props.verdicts.verdict import EXTREME, PRECISION, RANKS

# A known fault is only an illustration. It gets few attempts at shrinking, and mpmath few operations.
_ATTEMPTS, _KNOWN_ATTEMPTS, _KNOWN_CONFIRMING = 300, 3, 20_000
# Past these a process or a device cannot be trusted, or every later case would fail alike.
_ENDING = (*FATAL, "stray write", "missing")
_MOST_FAILURES = 4
# A hint is tested on so many more of a group's cases, of no more elements than this.
_KEPT, _SMALL = 6, 2**16


class Failing(NamedTuple):
    judgement: Judgement
    harm: harm.Harm
    draw: Draw | None  # a saved case has none

    def complexity(self) -> tuple[int, ...]:
        """One family of values is simpler than several, and a saved case cannot shrink."""
        return self.draw is None, bool(self.draw and self.draw.assortments), self.judgement.case.elements

    def mildness(self) -> tuple[float, ...]:
        """The worst first, and of those that are about as bad, the smallest."""
        return *self.harm.order, self.judgement.case.elements


@dataclass(eq=False)
class Group:
    """The cases that one known fault explains, or that went wrong in one way and about as badly."""

    smallest: Failing
    worst: Failing
    known: KnownFault | None = None
    trigger: str = ""  # "state" or "layout", if its cases pass without that
    records: list[Record] = field(default_factory=list)
    kept: dict[object, Judgement] = field(default_factory=dict)  # one of each kind of values and of size
    subjects: set[str] = field(default_factory=set)  # all that was wrong in any of its cases
    is_ordinary: bool = False
    has_a_region: bool = False
    hints: list[str] = field(default_factory=list)

    def add(self, failing: Failing, problems: list[Problem], record: Record) -> None:
        self.smallest = min(self.smallest, failing, key=Failing.complexity)
        self.worst = min(self.worst, failing, key=Failing.mildness)
        self.records.append(record)
        self.subjects.update(base_name(each.subject) for each in problems)
        self.is_ordinary |= failing.harm.is_ordinary
        self.has_a_region |= failing.harm.names_a_region
        if len(self.kept) < _KEPT and (elements := failing.judgement.case.elements) <= _SMALL:
            self.kept.setdefault((record.family, elements.bit_length() // 4), failing.judgement)

    @property
    def rank(self) -> str:
        """Shrinking may show that a case needs none of its extreme values."""
        return min(self.worst.harm.rank, self.smallest.harm.rank, key=RANKS.index)

    @property
    def cases(self) -> list[Judgement]:
        return list(dict.fromkeys([self.worst.judgement, *self.kept.values(), self.smallest.judgement]))

    def may_cause(self, other: "Group") -> bool:
        """Whether one fault could well be behind both, as a wrong output is behind its gradients."""
        cause, subject, _ = other.worst.harm.problem
        is_of_values = cause in ("value", "invariant")
        return is_of_values and base_name(subject) in self.subjects and other.trigger == self.trigger

    @property
    def is_backward(self) -> bool:
        return self.worst.judgement.case.direction(self.worst.harm.problem.subject) == "backward"

    def urgency(self) -> tuple[object, ...]:
        rank, size = self.worst.harm.order
        return rank, bool(self.trigger), self.is_backward, -len(self.records), size


@dataclass
class Failures:
    space: Space
    examiner: Examiner
    failing_ranks: Sequence[str]  # the others are reported, and fail no test
    on_first: Callable[[Judgement], object] = lambda judgement: None
    failed_at: int = 0  # the count of cases at the first failure
    cases: int = 0  # in all the groups
    groups: dict[object, Group] = field(default_factory=dict)
    fatal: Group | None = None  # the one that ended the search
    recognised: dict[KnownFault, Group] = field(default_factory=dict)
    exposed: Counter[KnownFault] = field(default_factory=Counter)  # cases that met a fault's condition
    records: list[Record] = field(default_factory=list)  # of every case

    def enter(self, judgement: Judgement, draw: Draw | None) -> tuple[Judgement, list[str]]:
        """Takes in any case. Gives the judgement that stands, and the outputs that a known fault explains."""
        self.records.append(record := record_of(judgement))
        unseen = [fault for fault in self.examiner.known if fault not in self.recognised]
        self.exposed.update(fault for fault in unseen if fault.could_show(judgement))
        faults = {problem: self._explanation(judgement, problem) for problem in judgement.problems}
        if unexplained := [problem for problem, fault in faults.items() if fault is None]:
            judgement = self._enter_failure(judgement, unexplained, draw)
        else:
            for fault, problem in {fault: each for each, fault in faults.items() if fault}.items():
                failing = Failing(judgement, harm.of(judgement, [problem]), draw)
                self.recognised.setdefault(fault, Group(failing, failing, fault)).add(failing, [], record)
        return judgement, [problem.subject for problem, fault in faults.items() if fault]

    def _explanation(self, judgement: Judgement, problem: Problem) -> KnownFault | None:
        return next((fault for fault in self.examiner.known if fault.explains(judgement, problem)), None)

    def _enter_failure(self, judgement: Judgement, problems: list[Problem], draw: Draw | None) -> Judgement:
        ending = [each for each in problems if each.cause in _ENDING or judgement.outcome.broke_device]
        failing = Failing(judgement, harm.of(judgement, ending or problems), draw)
        cause, subject, message = failing.harm.problem
        trigger = "" if ending else trigger_of(self.examiner, judgement)
        words = re.sub(r"\d+", "", message)[:80] if cause == "exception" else ""
        key = cause, base_name(subject), failing.harm.rank, trigger, words
        group = self.groups.get(key) or Group(failing, failing, trigger=trigger)
        group.add(failing, problems, record_of(judgement, subject))
        is_first = not self.failed_at and (bool(ending) or group.rank in self.failing_ranks)
        if is_first:
            self.on_first(judgement)
        if ending:  # the search goes on if it does not stand
            self.examiner.meter.begin(Share.SHRINKING)
            if not self._settle(group):
                return confirmed(judgement)
            self.fatal = group
        self.groups[key], self.cases = group, self.cases + 1
        if is_first:
            self.failed_at = len(self.records)
            self.examiner.meter.begin(Share.AFTER_A_FAILURE)
        return judgement

    def _families(self) -> list[list[Group]]:
        """Each is led by its worst group, and the worst come first."""
        found: list[list[Group]] = []
        for group in sorted((x for x in self.groups.values() if x is not self.fatal), key=Group.urgency):
            if family := next((each for each in found if each[0].may_cause(group)), None):
                family.append(group)
            else:
                found.append([group])
        return found

    def relatives(self) -> Iterator[Draw]:
        """Cases that show how bad the worst failures get. Enter each."""
        for family in self._families()[:2]:
            first = min(family, key=lambda each: each.is_backward)  # a wrong output explains its gradients
            if first.rank in (EXTREME, PRECISION) and first.smallest.draw and not first.trigger:
                yield from worse_than(self.space, first.smallest.draw)

    def reported(self) -> list[Group]:
        """Each known fault, shrunk from its smallest case; then the failures, the worst first."""
        self.examiner.meter.begin(Share.HINTS)
        if self.fatal:
            self.fatal.hints = passes_when(self.examiner, [self.fatal.smallest.judgement])
        failures = [each for family in self._families()[:_MOST_FAILURES] for each in self._explained(family)]
        self.examiner.meter.begin(Share.SHRINKING)
        failures = [*filter(None, [self.fatal]), *filter(self._settle, failures)]
        return [*filter(self._settle, self.recognised.values()), *failures]

    def _explained(self, family: list[Group]) -> list[Group]:
        """A lesser group is reported beside its leader only if something else explains it.

        Not beside an error that ordinary values make gross, since wide bounds would hide its milder forms.
        """
        leader, shown = family[0], list[Group]()
        leader.records = [record for each in family for record in each.records]
        usual_error = plain_error(leader.records, self.records)
        for group in family[: 3 if leader.rank in (EXTREME, PRECISION) and leader.trigger != "layout" else 1]:
            relatives = [case for each in family if each is not group for case in each.cases[:3]]
            if not self.fatal:
                group.hints = passes_when(self.examiner, group.cases, relatives, usual_error)
            if not shown or (group.hints and all(group.hints != each.hints for each in shown)):
                shown.append(group)
        return shown

    def _settle(self, group: Group) -> bool:
        """Shrinks its smallest case. Gives whether that stands, or else the one that it came from."""
        first, (_, problem, *_), draw = group.smallest
        candidates = [first]
        is_stuck = first.outcome.broke_device and not self.examiner.conditions.isolate
        # Pooled figures need their many elements, and a smaller case would only be a less certain one.
        if draw and not (first.is_only_atypical or is_stuck):
            attempts, recurs = _KNOWN_ATTEMPTS if group.known else _ATTEMPTS, partial(self._recurs, group)
            candidates.insert(0, Shrinker(self.space, self.examiner, draw, first, recurs, attempts).run())
        for each in dict.fromkeys(candidates):
            is_too_long = group.known and (each.operations > _KNOWN_CONFIRMING or each.outcome.retry)
            if (checked := each if is_too_long else confirmed(each)).problems:
                group.smallest = Failing(checked, harm.of(checked, _like(problem, checked)), draw)
                group.is_ordinary |= group.smallest.harm.is_ordinary
                return True
        self.examiner.notes[problem.subject] = f"mpmath overruled the screen on {problem.subject}"
        return False

    def _recurs(self, group: Group, other: Judgement) -> bool:
        alike = _like(group.smallest.harm.problem, other)
        alike = [each for each in alike if self._explanation(other, each) is group.known]
        if group.known or not alike:
            return bool(alike)
        if group.trigger == "layout" and not other.case.strided:  # it would show another fault
            return False
        its_harm = harm.of(other, alike)
        # Among so many small cases, one would have its failing elements together by chance.
        is_by_chance = its_harm.names_a_region and not group.has_a_region
        return not is_by_chance and RANKS.index(its_harm.rank) <= RANKS.index(group.rank)


def _like(problem: Problem, judgement: Judgement) -> list[Problem]:
    kind = problem.cause, base_name(problem.subject)
    return [each for each in judgement.problems if (each.cause, base_name(each.subject)) == kind]
