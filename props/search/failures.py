"""A run's failing cases: which known fault or group each belongs to, and the few that are worth reporting."""

from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace

from ulpcheck.props.cases.operator import base_name
from ulpcheck.props.cases.plan import Draw, Space
from ulpcheck.props.kernel.outcome import FATAL, Problem
from ulpcheck.props.search.budget import HINTS, SHRINKING, Spent
from ulpcheck.props.search.diagnosis import passes_when, trigger_of
from ulpcheck.props.search.evidence import Record, Traits, in_common, record_of
from ulpcheck.props.search.examiner import Examiner, confirmed
from ulpcheck.props.search.groups import Failing, Group, Key, families, key_of
from ulpcheck.props.search.shrinker import Shrinker
from ulpcheck.props.search.worsening import by_family, worse_than
from ulpcheck.props.verdicts import harm
from ulpcheck.props.verdicts.judge import Judgement
from ulpcheck.props.verdicts.known import KnownFault
from ulpcheck.props.verdicts.verdict import EXTREME, PRECISION, RANKS

# A known fault is only an illustration, so mpmath confirms it only if that takes so few operations.
_KNOWN_CONFIRMING = 20_000
# Past these a process or a device cannot be trusted, or every later case would fail alike.
_ENDING = (*FATAL, "stray write", "missing")
_MOST_FAILURES = 4


@dataclass
class Discovery:
    """A shrunk failure, with the number of cases that showed the same. A saved case has no draw."""

    judgement: Judgement
    problem: Problem
    draw: Draw | None
    known: KnownFault | None = None
    cases: int = 1
    rank: str = ""
    group: Group | None = None  # unless it is known
    hints: list[str] = field(default_factory=list)
    records: list[Record] = field(default_factory=list)  # of the cases that showed the same
    evidence: str = ""


@dataclass
class Failures:
    space: Space
    examiner: Examiner
    failing_ranks: Sequence[str]  # the others are reported, and fail no test
    on_first: Callable[[Judgement], object] = lambda judgement: None
    has_failed: bool = False
    groups: dict[Key, Group] = field(default_factory=dict)
    fatal: Discovery | None = None  # the failure that ended the search
    recognised: dict[KnownFault, Discovery] = field(default_factory=dict)
    exposed: Counter[KnownFault] = field(default_factory=Counter)  # cases that met a fault's condition
    traits: list[Traits] = field(default_factory=list)  # of every case
    notes: list[str] = field(default_factory=list)

    def enter(self, judgement: Judgement, draw: Draw | None) -> tuple[Judgement, list[str]]:
        """Takes in any case. Gives the judgement that stands, and the outputs that a known fault explains."""
        self.traits.append(record_of(judgement).traits)
        unseen = [fault for fault in self.examiner.known if fault not in self.recognised]
        self.exposed.update(fault for fault in unseen if fault.could_show(judgement))
        faults = {problem: self.examiner.explanation(judgement, problem) for problem in judgement.problems}
        if unexplained := [problem for problem, fault in faults.items() if fault is None]:
            judgement = self._enter_failure(judgement, unexplained, draw)
        else:
            for fault, problem in {fault: each for each, fault in faults.items() if fault}.items():
                self._recognise(fault, Discovery(judgement, problem, draw, fault))
        return judgement, [problem.subject for problem, fault in faults.items() if fault]

    def _enter_failure(self, judgement: Judgement, problems: list[Problem], draw: Draw | None) -> Judgement:
        ending = [each for each in problems if each.cause in _ENDING or judgement.outcome.broke_device]
        failing = Failing(judgement, harm.of(judgement, ending or problems), draw)
        key = key_of(failing.harm, "" if ending else trigger_of(self.examiner, judgement))
        group = self.groups.get(key) or Group(key, failing, failing)
        group.add(failing, problems, record_of(judgement, failing.harm.problem.subject))
        is_first = not self.has_failed and (bool(ending) or key.rank in self.failing_ranks)
        if is_first:
            self.on_first(judgement)
        if ending:
            self.examiner.meter.begin(SHRINKING)
            self.fatal = self._settled(self._discovery(group, [], group.records))
            if not self.fatal:
                return confirmed(judgement)
            self.examiner.meter.begin(HINTS)
            with suppress(Spent):
                self.fatal.hints = passes_when(self.examiner, [self.fatal.judgement])
        self.groups[key], self.has_failed = group, self.has_failed or is_first
        return judgement

    def _recognise(self, fault: KnownFault, found: Discovery) -> None:
        earlier = self.recognised.get(fault)
        kept = min(earlier or found, found, key=lambda each: each.judgement.case.elements)
        rank = harm.of(found.judgement, [found.problem]).rank
        kept.rank = min(rank, earlier.rank if earlier else rank, key=RANKS.index)
        kept.cases = earlier.cases + 1 if earlier else 1
        self.recognised[fault] = kept

    def relatives(self) -> Iterator[Draw]:
        """Cases that show which values the worst failures need, and how bad those get. Enter each."""
        for family in families(list(self.groups.values()))[:2]:
            if draw := family[0].smallest.draw:
                yield from by_family(self.space, draw)
        for first, *_ in families(list(self.groups.values()))[:2]:
            if first.key.rank in (EXTREME, PRECISION) and first.smallest.draw and not first.key.trigger:
                yield from worse_than(self.space, first.smallest.draw)

    def discoveries(self) -> list[Discovery]:
        """Each known fault, shrunk from its smallest case; then the failures, the worst first."""
        groups = [each for each in self.groups.values() if not (self.fatal and each is self.fatal.group)]
        self.examiner.meter.begin(HINTS)
        failures = [each for family in families(groups)[:_MOST_FAILURES] for each in self._explained(family)]
        self.examiner.meter.begin(SHRINKING)
        shrunk = [*map(self._settled, failures)]
        return list(filter(None, [*map(self._settled, self.recognised.values()), self.fatal, *shrunk]))

    def _explained(self, family: list[Group]) -> Iterator[Discovery]:
        """A lesser group is reported beside its leader only if something else explains it."""
        records, said = [record for each in family for record in each.records], list[list[str]]()
        for group in family[: 1 if family[0].key.trigger == "layout" else 3]:  # that explains them all
            relatives = [case for each in family if each is not group for case in each.cases[:3]]
            hints = []
            if not self.fatal:
                with suppress(Spent):
                    hints = passes_when(self.examiner, group.cases, relatives, records, self.traits)
            if not said or (hints and hints not in said):
                said.append(hints)
                yield self._discovery(group, hints, records if len(said) == 1 else group.records)

    def _discovery(self, group: Group, hints: list[str], records: list[Record]) -> Discovery:
        judgement, its_harm, draw = group.smallest
        return Discovery(
            judgement, its_harm.problem, draw, None, len(records), its_harm.rank, group, hints, records
        )

    def _evidence(self, found: Discovery, shown: Judgement) -> str:
        if not found.group or found.hints or found.group.key.trigger == "state":
            return ""
        if found.group.key.trigger == "layout":
            return "only where a tensor is not contiguous"
        return in_common(found.records, self.traits, record_of(shown, found.problem.subject))

    def _settled(self, found: Discovery) -> Discovery | None:
        """Shrunk and confirmed. A case that no smaller one repeats, as of a flaky kernel, stays as it is."""
        for candidate in dict.fromkeys([self._shrunk(found), found.judgement]):
            is_too_long = found.known and (
                candidate.operations > _KNOWN_CONFIRMING or candidate.outcome.retry
            )
            if (checked := candidate if is_too_long else confirmed(candidate)).problems:
                return _ranked_again(
                    replace(found, judgement=checked, evidence=self._evidence(found, checked))
                )
        self.notes.append(f"mpmath overruled the screen on {found.problem.subject}")
        return None

    def _shrunk(self, found: Discovery) -> Judgement:
        def keeps(other: Judgement, problem: Problem) -> bool:
            if self.examiner.explanation(other, problem) is not found.known:
                return False
            if not found.group:
                return True
            if found.group.key.trigger == "layout" and not other.case.strided:  # it would show another fault
                return False
            its_harm = harm.of(other, [problem])
            # Among so many small cases, one would have its failing elements together by chance.
            is_by_chance = its_harm.names_a_region and not found.group.has_a_region
            return not is_by_chance and RANKS.index(its_harm.rank) <= RANKS.index(found.rank)

        def recurs(other: Judgement) -> bool:
            return any(keeps(other, each) for each in _like(found.problem, other))

        # Pooled figures need their many elements, and a smaller case would only be a less certain one.
        if not found.draw or found.judgement.is_only_atypical:
            return found.judgement
        if found.judgement.outcome.broke_device and not self.examiner.conditions.isolate:
            return found.judgement
        return Shrinker(
            self.space, self.examiner, found.draw, found.judgement, recurs, bool(found.known)
        ).run()


def _like(problem: Problem, judgement: Judgement) -> list[Problem]:
    kind = problem.cause, base_name(problem.subject)
    return [each for each in judgement.problems if (each.cause, base_name(each.subject)) == kind]


def _ranked_again(found: Discovery) -> Discovery:
    """A case with several traits may turn out to need none of its extreme values."""
    if found.group and (problems := _like(found.problem, found.judgement)):
        its_harm = harm.of(found.judgement, problems)
        found.group.is_ordinary |= its_harm.is_ordinary
        found.rank = min(found.rank, its_harm.rank, key=RANKS.index)
    return found
