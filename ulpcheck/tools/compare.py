"""Two kernels, or two devices, on the same cases, with the oracle saying which is wrong."""

from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from itertools import zip_longest
from typing import Any

import numpy as np
import torch

from ulpcheck import settings
from ulpcheck.errors import BadType, BadValue, warn
from ulpcheck.oracles.formats import FLOATS, Array
from ulpcheck.props import references
from ulpcheck.props.cases import dtypes
from ulpcheck.props.cases.operator import Operator, Reference
from ulpcheck.props.cases.plan import Space
from ulpcheck.props.process import worker
from ulpcheck.props.search.budget import Budget
from ulpcheck.props.verdicts.judge import Judgement
from ulpcheck.props.verdicts.verdict import overall
from ulpcheck.report.environment import environment
from ulpcheck.report.model import Report
from ulpcheck.runs import running
from ulpcheck.runs.jobs import Job, jobs

Contender = Callable[..., Any] | Reference | None
Device = str | torch.device

SIDES = ("first", "second")
_MEANINGS = {
    "identical": "identical, and right",
    "differ": "both right, and merely differ",
    "first": "only the first is wrong",
    "second": "only the second is wrong",
    "both": "both are wrong",
    "undecided": "skipped by one, or with bounds too wide to tell",
}


@dataclass(repr=False)
class Comparison:
    """`counts` has the cases by result: identical, differ, undecided; or wrong in first, second or both."""

    first: Report
    second: Report
    counts: Counter[str] = field(default_factory=Counter)
    ulps: float = 0.0  # the most by which two right results differ, in ulps of their largest element
    not_close: int = 0  # cases in which both are right, and torch.testing.assert_close would fail

    @property
    def wrong(self) -> list[str]:
        """Which of "first" and "second" left their bounds, be it by a known fault."""
        return [side for side in SIDES if getattr(self, side).failures or getattr(self, side).known]

    @property
    def verdict(self) -> str:
        """As a Report's: "pass" (known faults aside), "fail" or "inconclusive"."""
        verdicts = [self.first.verdict, self.second.verdict]
        if self.counts.total() == self.counts["undecided"]:
            verdicts.append("inconclusive")
        return overall(verdicts)

    @property
    def conclusion(self) -> str:
        if self.wrong:
            known = "" if self.verdict == "fail" else ", by known faults alone"
            return ("both are wrong" if len(self.wrong) == 2 else f"the {self.wrong[0]} is wrong") + known
        if self.verdict == "inconclusive":
            return "no error could have been seen"
        return "both are right, and " + ("merely differ" if self.counts["differ"] else "agree bit for bit")

    def __str__(self) -> str:
        lines = []
        for side, report in zip(SIDES, (self.first, self.second), strict=True):
            lines += [f"== {side}: {report.runs[0].kernel} on {report.runs[0].device}", f"{report}\n"]
        lines += [
            f"{self.counts[key]:6} case(s): {text}" for key, text in _MEANINGS.items() if self.counts[key]
        ]
        if self.counts["differ"]:
            lines.append(
                f"Right results differ by up to {self.ulps:.3g} ulps of their largest element; "
                f"assert_close would have failed {self.not_close} of those cases."
            )
        return "\n".join([*lines, f"{self.verdict}: {self.conclusion}"])

    def __repr__(self) -> str:
        return f"<Comparison: {self.conclusion}, in {self.counts.total()} cases>"


def compare(
    operator: str | Operator | references.Unbound | Callable[..., Any],
    first: Contender = None,
    second: Contender = None,
    *,
    device: Device | tuple[Device, Device] = "cpu",
    examples: int | None = None,
    seed: int | None = None,
    **keywords: Any,
) -> Comparison:
    """Runs two kernels on the same cases. None is torch's own, and `device` is one or a pair.

    The other keywords are `verify`'s. Only what both kernels take is varied. Like `judge`, it returns its
    answer and raises for misuse alone, so a test must assert on `verdict` or `wrong`.
    """
    places = tuple(device) if isinstance(device, list | tuple) else (device, device)
    if len(places) != 2:
        raise BadValue(f'device must be one, or a pair such as ("cpu", "cuda"); not {device!r}')
    found = references.find(operator)
    sides = [
        jobs(found, each, device=at, **keywords) for each, at in zip((first, second), places, strict=True)
    ]
    budget, seed = Budget(settings.chosen_examples(examples)), settings.chosen_seed(seed)
    reports = [Report(seed, [], environment(side[0].conditions.device)) for side in sides]
    comparison = Comparison(reports[0], reports[1])
    with worker.shared():
        for one, other in zip(*sides, strict=True):
            _contest(one, other, budget, seed, comparison)
    warn(found.name, list(dict.fromkeys(reports[0].warnings + reports[1].warnings)), 1)
    return comparison


def _shared(first: Space, second: Space) -> Space:
    """The cases that both kernels take."""
    operator, fixed = first.operator, {**first.fixed, **second.fixed}
    for space, side in zip((first, second), SIDES, strict=True):
        for name, value in fixed.items():
            own = space.fixed.get(name, operator.options[name].default if name in operator.options else None)
            if name not in space.varied and repr(own) != repr(value):
                raise BadValue(f"the {side} kernel has {name}={own!r}, the other {value!r}; make them agree")
    varied = [name for name in first.varied if name in second.varied]
    always = tuple(dict.fromkeys([*first.always, *second.always]))
    if lacking := [name for name in always if name in operator.tensors and name not in [*varied, *fixed]]:
        raise BadType(f"one kernel needs {lacking[0]} and the other does not take it; add it to that one")
    return replace(first, fixed=fixed, varied=varied, always=always)


def _contest(first: Job, second: Job, budget: Budget, seed: int, comparison: Comparison) -> None:
    """Each side has a search of its own, and they go in step. The cases that both of them ran are counted."""
    space = _shared(first.space, second.space)
    first, second = replace(first, space=space), replace(second, space=space)
    with running.searching(first, budget) as one, running.searching(second, budget) as other:
        for firsts, seconds in zip_longest(one.run(seed), other.run(seed)):
            # An autotuner's configs are each side's own.
            recipes = [each[0].case.with_configs(()).recipe for each in (firsts, seconds) if each]
            if firsts and seconds and recipes[0] == recipes[1]:
                _count(comparison, firsts, seconds)
        comparison.first.runs.append(running.written_up(first, one, seed))
        comparison.second.runs.append(running.written_up(second, other, seed))


def _count(comparison: Comparison, firsts: list[Judgement], seconds: list[Judgement]) -> None:
    """Later calls of a sequence start from each kernel's own outputs, so only the first are compared."""
    wrong = [side for side, each in zip(SIDES, (firsts, seconds), strict=True) if each[-1].problems]
    if wrong or firsts[0].verdict != "pass" or seconds[0].verdict != "pass":
        comparison.counts["both" if len(wrong) == 2 else wrong[0] if wrong else "undecided"] += 1
        return
    pairs = [(array, seconds[0].outcome.outputs[name]) for name, array in firsts[0].outcome.outputs.items()]
    is_same = all(np.array_equal(dtypes.bits(one), dtypes.bits(other)) for one, other in pairs)
    comparison.counts["identical" if is_same else "differ"] += 1
    if not is_same:
        comparison.ulps = max(comparison.ulps, *(_ulps(one, other) for one, other in pairs))
        comparison.not_close += not all(_is_close(one, other) for one, other in pairs)


def _ulps(one: Array, other: Array) -> float:
    """In ulps of the largest element, since an element that nearly cancels can differ by any number."""
    format, a, b = FLOATS[one.dtype.name], one.astype(np.float64), other.astype(np.float64)
    finite = np.isfinite(a) & np.isfinite(b)
    largest = np.maximum(np.abs(a), np.abs(b)).max(initial=0, where=finite)
    return float(np.abs(a[finite] / 2 - b[finite] / 2).max(initial=0) / format.spacing(largest) * 2)


def _is_close(one: Array, other: Array) -> bool:
    try:
        torch.testing.assert_close(dtypes.to_torch(one), dtypes.to_torch(other), equal_nan=True)
    except AssertionError:
        return False
    return True
