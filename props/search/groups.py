"""A run's failing cases, grouped by what went wrong and how badly."""

import re
from dataclasses import dataclass, field
from typing import NamedTuple

from ulpcheck.props.cases.operator import base_name
from ulpcheck.props.cases.plan import Draw
from ulpcheck.props.kernel.outcome import Problem
from ulpcheck.props.search.evidence import Record
from ulpcheck.props.verdicts.harm import Harm
from ulpcheck.props.verdicts.judge import Judgement

# A hint is tested on so many more of a group's cases, of no more elements than this.
_KEPT, _SMALL = 6, 2**16


class Failing(NamedTuple):
    judgement: Judgement
    harm: Harm
    draw: Draw | None  # a saved case has none

    @property
    def elements(self) -> int:
        return self.judgement.case.elements

    @property
    def complexity(self) -> tuple[int, ...]:
        """One family of values is simpler than several, and a saved case cannot shrink."""
        return self.draw is None, bool(self.draw and self.draw.assortments), self.elements

    @property
    def order(self) -> tuple[float, ...]:
        """The worst first, and of those that are about as bad, the smallest."""
        return *self.harm.order, self.elements


class Key(NamedTuple):
    cause: str
    subject: str
    rank: str
    trigger: str  # "state" or "layout", if the case passes without that
    words: str  # of an exception, without its numbers


def key_of(harm: Harm, trigger: str) -> Key:
    cause, subject, message = harm.problem
    words = re.sub(r"\d+", "", message)[:80] if cause == "exception" else ""
    return Key(cause, base_name(subject), harm.rank, trigger, words)


@dataclass
class Group:
    key: Key
    smallest: Failing
    worst: Failing
    kept: dict[object, Judgement] = field(default_factory=dict)  # one of each kind of values and of size
    records: list[Record] = field(default_factory=list)
    subjects: set[str] = field(default_factory=set)  # all that was wrong in any of its cases
    is_ordinary: bool = False
    has_a_region: bool = False

    def add(self, case: Failing, problems: list[Problem], record: Record) -> None:
        self.smallest = min(self.smallest, case, key=lambda each: each.complexity)
        self.worst = min(self.worst, case, key=lambda each: each.order)
        self.records.append(record)
        self.subjects.update(base_name(each.subject) for each in problems)
        self.is_ordinary |= case.harm.is_ordinary
        self.has_a_region |= case.harm.names_a_region
        if len(self.kept) < _KEPT and case.elements <= _SMALL:
            self.kept.setdefault((record.traits["values"], case.elements.bit_length() // 4), case.judgement)

    @property
    def cases(self) -> list[Judgement]:
        return list(dict.fromkeys([self.worst.judgement, *self.kept.values(), self.smallest.judgement]))

    def may_cause(self, other: "Group") -> bool:
        """Whether one fault could well be behind both, as a wrong output is behind its gradients."""
        is_of_values = other.key.cause in ("value", "invariant")
        return is_of_values and other.key.subject in self.subjects and other.key.trigger == self.key.trigger


def families(groups: list[Group]) -> list[list[Group]]:
    """Each led by its worst group, and the worst first."""
    found: list[list[Group]] = []
    for group in sorted(groups, key=_urgency):
        if family := next((each for each in found if each[0].may_cause(group)), None):
            family.append(group)
        else:
            found.append([group])
    return found


def _urgency(group: Group) -> tuple[object, ...]:
    rank, size = group.worst.harm.order
    is_backward = group.worst.judgement.case.direction(group.worst.harm.problem.subject) == "backward"
    return rank, bool(group.key.trigger), is_backward, -len(group.records), size
