"""Known faults: failures that are understood, which the search reports and goes on past."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from fnmatch import fnmatchcase
from typing import Any

import numpy as np
import torch
from packaging.specifiers import InvalidSpecifier, SpecifierSet
from packaging.version import Version

from ulpcheck.errors import BadValue
from ulpcheck.oracles.contracts import STANDARD, Contract
from ulpcheck.props import files
from ulpcheck.props.cases.operator import base_name, plain
from ulpcheck.props.kernel.outcome import Problem
from ulpcheck.props.subnormals import keeping_subnormals
from ulpcheck.props.verdicts.facts import RESULT_FACTS, facts, per_judgement
from ulpcheck.props.verdicts.judge import Judgement, judge
from ulpcheck.props.verdicts.ordinary import is_random
from ulpcheck.props.verdicts.typical import GROSS
from ulpcheck.props.verdicts.unseen import as_a_whole, where_blind

# The keys of a project's own fault.
_REQUIRED = ("id", "summary", "operators", "outputs", "kernels")
_KEYS: dict[str, type] = dict.fromkeys(["id", "summary", "torch", "reproduction"], str)
_KEYS |= dict.fromkeys(["operators", "outputs", "kernels", "causes", "devices"], list)
_KEYS |= dict.fromkeys(["when", "within"], dict)
_IN_WORDS: dict[type, str] = {str: "text in quotes", dict: "a table", list: "a list of names"}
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
    # Only torch's faults have these.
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
        subjects = map(base_name, [*judgement.scores, *judgement.case.tensors, "forward"])
        tests = {key: test for key, test in self.when.items() if not key.endswith(RESULT_FACTS)}
        return not set(self.outputs).isdisjoint(subjects) and not any(_unmet(tests, facts(judgement)))

    def explains(self, judgement: Judgement, problem: Problem) -> bool:
        return not self.objection(judgement, problem)

    @keeping_subnormals()
    @np.errstate(all="ignore")
    def objection(self, judgement: Judgement, problem: Problem) -> str | None:
        """Why it does not explain the problem. The cheapest reason is sought first."""
        if problem.cause not in self.causes:
            return f"its causes lack {problem.cause!r}"
        if base_name(problem.subject) not in self.outputs:
            return f"its outputs lack {base_name(problem.subject)!r}"
        if unmet := next(_unmet(self.when, facts(judgement, problem)), None):
            return unmet
        if self.within is not None and problem.cause in ("value", "invariant"):
            return self._beyond(judgement, problem, judgement.contract.replace(**self.within))
        is_checked = self.unseen and problem.cause == "value"
        return as_a_whole(judgement, problem.subject, self.unseen) if is_checked else None

    def _beyond(self, judgement: Judgement, problem: Problem, contract: Contract) -> str | None:
        """A looser bound excuses only what it admits, and only where it would have seen a gross error."""
        name, looser = problem.subject, _rejudged(judgement, contract)
        score = looser.scores[name]
        if score.is_wrong or any(each.subject == name for each in looser.mismatches):
            return f"{name} exceeds the looser bound too"
        if problem.cause == "invariant":
            is_zero = score.elements > _FEW and not judgement.outcome.outputs[name].any()
            return f"{name} is all zeros" if is_zero else None
        if score.by_typical_error < GROSS and score.typical and not score.typical.left_out:
            return None
        # Hostile values cancel or underflow to nothing in earnest.
        of_the_whole = is_random(judgement.case) and as_a_whole(judgement, name, self.unseen)
        return of_the_whole or where_blind(judgement, name, contract, self.unseen)


@per_judgement
def _rejudged(judgement: Judgement, contract: Contract) -> Judgement:
    names = [each.subject for each in judgement.problems if each.subject in judgement.scores]
    outcome = replace(judgement.outcome, outputs={name: judgement.outcome.outputs[name] for name in names})
    return judge(judgement.case, outcome, contract, confirm=False, partial=True)


def _matches(name: str, patterns: Sequence[str]) -> bool:
    return any(name == pattern or fnmatchcase(name, pattern) for pattern in patterns)


def _unmet(tests: Mapping[str, Any], found: Mapping[str, Any]) -> Iterator[str]:
    for key, test in tests.items():
        if key not in found or not _meets(found[key], test):
            yield f"{key} is {found[key]!r}" if key in found else f"the case has no fact {key!r}"


def _meets(fact: Any, test: Any) -> bool:
    if isinstance(fact, frozenset):
        return any(_meets(each, test) for each in fact)
    if isinstance(test, Mapping):
        return isinstance(fact, int | float) and test.get("min", fact) <= fact <= test.get("max", fact)
    return bool(fact == plain(test) or (isinstance(test, list) and fact in plain(test)))


def read(entries: Any, source: str) -> list[KnownFault]:
    """The [[fault]] tables of a project's settings. Raises ValueError, naming the fault and the key."""
    if not isinstance(entries, list) or not all(isinstance(each, dict) for each in entries):
        raise BadValue(f"{source}: start each known fault with [[fault]], in double brackets")
    faults: dict[str, KnownFault] = {}
    for number, entry in enumerate(entries, 1):
        fault = _read(entry, f"{source}, fault {entry.get('id', number)}")
        if faults.setdefault(fault.id, fault) is not fault:
            raise BadValue(f"{source}: two faults have the id {fault.id!r}; rename one")
    return list(faults.values())


def _read(entry: Mapping[str, Any], where: str) -> KnownFault:
    files.check_keys(entry, _KEYS, where)
    if missing := [key for key in _REQUIRED if not entry.get(key)]:
        raise BadValue(f"{where}: add {missing[0]}, which every fault needs")
    single = [key for key, value in entry.items() if _KEYS[key] is list and isinstance(value, str)]
    values: dict[str, Any] = {**entry, **{key: [entry[key]] for key in single}}
    for key, value in values.items():
        if type(value) is not _KEYS[key] or (type(value) is list and any(type(x) is not str for x in value)):
            raise BadValue(f"{where}: {key} must be {_IN_WORDS[_KEYS[key]]}, not {value!r}")
    values["when"] = dict(_tests(values.get("when", {}), where))
    fault = KnownFault(**values)
    try:
        SpecifierSet(fault.torch)
        STANDARD.replace(**fault.within or {})
    except InvalidSpecifier:
        raise BadValue(f'{where}: torch must be versions such as ">=2.13,<2.15"') from None
    except (ValueError, TypeError) as error:
        raise BadValue(f"{where}, within: {error}") from None
    return fault


def _tests(when: Mapping[str, Any], where: str) -> Iterator[tuple[str, Any]]:
    """TOML reads input.width without quotes as a table inside a table."""
    for key, test in when.items():
        if isinstance(test, dict) and test and "." not in key and not {"min", "max"} & set(test):
            yield from _tests({f"{key}.{inner}": each for inner, each in test.items()}, where)
            continue
        if isinstance(test, dict):
            files.check_keys(test, ["min", "max"], f"{where}, {key}")
            if not test or not all(type(each) in (int, float) for each in test.values()):
                raise BadValue(f"{where}: the min and max of {key} must be numbers, not {test!r}")
        yield key, test
