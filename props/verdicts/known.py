"""Known faults: failures that are understood, which the search reports and goes on past."""

import dataclasses
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from fnmatch import fnmatchcase
from typing import Any
from weakref import WeakKeyDictionary

import torch
from packaging.specifiers import SpecifierSet
from packaging.version import Version

from ulpcheck.errors import BadValue
from ulpcheck.oracles.contracts import STANDARD, Contract
from ulpcheck.props import files
from ulpcheck.props.cases.operator import base_name, plain
from ulpcheck.props.kernel.outcome import Problem
from ulpcheck.props.subnormals import keeping_subnormals
from ulpcheck.props.verdicts.facts import RESULT_FACTS, facts
from ulpcheck.props.verdicts.judge import Judgement, judge
from ulpcheck.props.verdicts.ordinary import is_random
from ulpcheck.props.verdicts.typical import GROSS
from ulpcheck.props.verdicts.unseen import KINDS, ExcessErrors, as_a_whole

# Of the files that ship with ulpcheck. A project's settings cannot have the keys that 2 added.
FORMAT_VERSION = 2
_OF_FORMAT_2 = ("unseen", "raises", "confirmed")
_LISTS = ("operators", "outputs", "kernels", "causes", "devices", "unseen")
_TABLES = ("when", "within")
_FEW = 8  # elements, which may all cancel to zero by chance


@dataclass(frozen=True, eq=False)
class KnownFault:
    """Each entry of `when` names a fact, and gives its value, a list of values, or a min and a max."""

    id: str
    summary: str
    operators: Sequence[str]
    outputs: Sequence[str]  # the subjects of the problems that it explains
    kernels: Sequence[str]  # names, in which * stands for any text; so too in `devices`
    causes: Sequence[str] = ("value",)
    devices: Sequence[str] = ("*",)
    torch: str = ""  # a version specifier
    when: Mapping[str, Any] = field(default_factory=dict)
    within: Mapping[str, Any] | None = None  # changes to the contract under which the output must still pass
    reproduction: str = ""  # plain torch that sets `got` and `right`; for people and tests, never run here
    unseen: Sequence[str] = ()  # the kinds of error that it makes where no bound would see a gross one
    raises: str = ""  # part of the message of the reproduction's exception, if it has one
    confirmed: bool = True  # the reproduction has been seen to show the fault on its device

    @property
    def label(self) -> str:
        return self.id if self.confirmed else f"{self.id} (unconfirmed)"

    def __str__(self) -> str:
        return f"{self.label}: {self.summary}"

    def applies(self, operator: str, kernel: str, device: str) -> bool:
        return (
            operator in self.operators
            and _matches(kernel, self.kernels)
            and _matches(device.partition(":")[0], self.devices)
            and SpecifierSet(self.torch).contains(Version(torch.__version__).base_version)
        )

    def could_show(self, judgement: Judgement) -> bool:
        """Whether the case meets the condition, whatever the kernel made of it."""
        is_asked_for = any(
            base_name(name) in self.outputs
            for name in [*judgement.scores, *judgement.case.tensors, "forward"]
        )
        found = facts(judgement) if is_asked_for else {}
        return is_asked_for and all(
            _meets(found.get(key), test) for key, test in self.when.items() if not key.endswith(RESULT_FACTS)
        )

    @keeping_subnormals()
    def explains(self, judgement: Judgement, problem: Problem) -> bool:
        return next(self.objections(judgement, problem), None) is None

    def objections(self, judgement: Judgement, problem: Problem) -> Iterator[str]:
        """Why it does not explain the problem, the cheapest reasons first."""
        if problem.cause not in self.causes:
            yield f"its causes lack {problem.cause!r}"
        if base_name(problem.subject) not in self.outputs:
            yield f"its outputs lack {base_name(problem.subject)!r}"
        found = facts(judgement, problem)
        for key, test in self.when.items():
            if key not in found:
                yield f"the case has no fact {key!r}"
            elif not _meets(found[key], test):
                yield f"{key} is {found[key]!r}"
        if self.within is not None and problem.cause in ("value", "invariant"):
            yield from self._beyond(judgement, problem, judgement.contract.replace(**self.within))
        elif self.unseen and problem.cause == "value":
            yield from as_a_whole(judgement, problem.subject, self.unseen)

    def _beyond(self, judgement: Judgement, problem: Problem, contract: Contract) -> Iterator[str]:
        """A looser bound excuses only what it admits, and only where it would have seen a gross error."""
        name, looser = problem.subject, _rejudged(judgement, contract)
        score = looser.scores[name]
        if score.is_wrong or any(each.subject == name for each in looser.mismatches):
            yield f"{name} exceeds the looser bound too"
        elif problem.cause == "invariant":
            if score.elements > _FEW and not judgement.outcome.outputs[name].any():
                yield f"{name} is all zeros"
        elif not (score.by_typical_error < GROSS and score.typical and not score.typical.left_out):
            if is_random(judgement.case):  # hostile values cancel or underflow to nothing in earnest
                yield from as_a_whole(judgement, name, self.unseen)
            yield from ExcessErrors(judgement, name, contract).objections(self.unseen)


# Kept while the judgement lives, since a list of tensors can have thousands of problems to explain.
_REJUDGED: WeakKeyDictionary[Judgement, dict[Contract, Judgement]] = WeakKeyDictionary()


def _rejudged(judgement: Judgement, contract: Contract) -> Judgement:
    known = _REJUDGED.setdefault(judgement, {})
    if contract not in known:
        names = [each.subject for each in judgement.problems if each.subject in judgement.scores]
        wrong = {name: judgement.outcome.outputs[name] for name in names}
        outcome = dataclasses.replace(judgement.outcome, outputs=wrong)
        known[contract] = judge(judgement.case, outcome, contract, confirm=False, partial=True)
    return known[contract]


def _matches(name: str, patterns: Sequence[str]) -> bool:
    return any(name == pattern or fnmatchcase(name, pattern) for pattern in patterns)


def _meets(fact: Any, test: Any) -> bool:
    if isinstance(fact, frozenset):
        return any(_meets(each, test) for each in fact)
    if isinstance(test, Mapping):
        return isinstance(fact, int | float) and test.get("min", fact) <= fact <= test.get("max", fact)
    return bool(fact == plain(test) or (isinstance(test, list) and fact in plain(test)))


def read(
    entries: Any, source: str, defaults: Mapping[str, Any] | None = None, version: int = 1
) -> list[KnownFault]:
    """The [[fault]] tables of a TOML file. Raises ValueError, naming the fault and the key."""
    if not isinstance(entries, list) or not all(isinstance(each, dict) for each in entries):
        raise BadValue(f"{source}: start each known fault with [[fault]], in double brackets")
    faults = [
        _read({**(defaults or {}), **entry}, f"{source}, fault {entry.get('id', number)}", version)
        for number, entry in enumerate(entries, 1)
    ]
    if twice := [name for name, count in Counter(each.id for each in faults).items() if count > 1]:
        raise BadValue(f"{source}: two faults have the id {twice[0]!r}; rename one")
    return faults


def _read(entry: dict[str, Any], where: str, version: int) -> KnownFault:
    keys = [
        each.name for each in dataclasses.fields(KnownFault) if each.name not in _OF_FORMAT_2 or version > 1
    ]
    files.check_keys(entry, keys, where)
    for key in ("id", "summary", "operators", "outputs", "kernels"):
        if not entry.get(key):
            raise BadValue(f"{where}: add {key}, which every fault needs")
    for key, value in entry.items():
        if key in _LISTS:
            entry[key] = value = [value] if isinstance(value, str) else value
            is_valid = isinstance(value, list) and all(isinstance(each, str) for each in value)
        else:
            is_valid = isinstance(value, dict if key in _TABLES else bool if key == "confirmed" else str)
        if not is_valid:
            kind = "a list of names" if key in _LISTS else "a table" if key in _TABLES else "text in quotes"
            raise BadValue(f"{where}: {key} must be {kind}, not {value!r}")
    fault = KnownFault(**{**entry, "when": dict(_tests(entry.get("when", {}), where))})
    files.check_keys(fault.unseen, KINDS, f"{where}, unseen", "kind")
    try:
        SpecifierSet(fault.torch)
    except ValueError:
        raise BadValue(f'{where}: torch must be versions such as ">=2.13,<2.15"') from None
    try:
        STANDARD.replace(**fault.within or {})
    except (ValueError, TypeError) as error:
        raise BadValue(f"{where}, within: {error}") from None
    return fault


def _tests(when: Mapping[str, Any], where: str, prefix: str = "") -> Iterator[tuple[str, Any]]:
    """TOML reads input.width without quotes as a table inside a table."""
    for key, test in when.items():
        if (
            isinstance(test, dict)
            and not prefix
            and "." not in key
            and test
            and not {"min", "max"} & set(test)
        ):
            yield from _tests(test, where, f"{key}.")
            continue
        if isinstance(test, dict):
            files.check_keys(test, ["min", "max"], f"{where}, {prefix}{key}")
            if not test or not all(type(each) in (int, float) for each in test.values()):
                raise BadValue(f"{where}: the min and max of {prefix}{key} must be numbers, not {test!r}")
        yield prefix + key, test
