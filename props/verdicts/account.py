"""The account of what was judged. Each element of each result is held to a bound or to a set of admissible
answers, or else it is counted here with its reason.

`verify`, `cases`, `judge` and `watch` all keep one, and take from it their warnings and their doubt.
"""

from __future__ import annotations

import math
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from typing import TYPE_CHECKING

from ulpcheck.props.cases.operator import base_name
from ulpcheck.props.verdicts.on_device import screening_on
from ulpcheck.props.verdicts.typical import GROSS

if TYPE_CHECKING:
    from ulpcheck.props.verdicts.judge import Judgement

WARNING = "warning: "  # begins a note that says that something was not checked
REFERENCE_RAISES = "the reference raises on it too"
CHANGES_RESULTS = "the earlier call changes the reference's results, which only calls in a row are held to"
OF_THE_REFERENCE = (REFERENCE_RAISES, CHANGES_RESULTS)  # skips that are counted, and get no warning
# A few elements of any ordinary result cancel to less than their bound. More than this share gets a warning.
_USUAL = 1 / 8
_SHOW_A_BIAS = 1500  # roundings, in which that of rounding to nearest exceeds what chance may do


@dataclass
class Tally:
    """The elements of one result, over some cases."""

    cases: int = 0
    elements: int = 0
    unjudged: Counter[str] = field(default_factory=Counter)  # by reason

    @property
    def share(self) -> float:
        return self.unjudged.total() / max(self.elements, 1)

    def __str__(self) -> str:
        reasons = "; ".join(f"{count:,} since {reason}" for reason, count in self.unjudged.most_common())
        return f"{self.unjudged.total():,} of {self.elements:,} elements ({reasons})"


@dataclass
class ResultAccount:
    every: Tally = field(default_factory=Tally)
    ordinary: Tally = field(default_factory=Tally)  # in the cases of ordinary values alone
    is_seen: bool = False  # a gross error would have shown in some case
    excused: int = 0  # elements on which the reference is as far off
    reordered: int = 0  # elements that only another order of operations explains
    in_any_order: float = math.inf  # its finest resolution where those were admitted
    # The finest resolution of its change from an input, and that input.
    update: tuple[float, str] | None = None


@dataclass
class Account:
    enough: int = 1  # cases that show a result to be unjudged, where fewer could be chance
    results: defaultdict[str, ResultAccount] = field(default_factory=lambda: defaultdict(ResultAccount))
    skipped: Counter[str] = field(default_factory=Counter)  # cases, by reason
    _unchecked: Counter[str] = field(default_factory=Counter)  # those of them that a user could meet
    _left_out: dict[str, None] = field(default_factory=dict)  # gradients that the kernel need not give
    _stochastic: int | None = None  # under such a contract, the most elements that were tested for a bias
    _unset: dict[str, None] = field(default_factory=dict)
    _liberty: tuple[float, str] = (0, "")

    def enter(self, judgement: Judgement) -> None:
        case, outcome = judgement.case, judgement.outcome
        if reason := outcome.skipped:
            self.skipped[reason] += 1
            if not reason.endswith(OF_THE_REFERENCE) and all(each.size for each in case.inputs.values()):
                self._unchecked[reason] += 1
            return
        if judgement.contract.is_stochastic and not case.operator.judging.decode:
            self._stochastic = max(self._stochastic or 0, judgement.stochastic)
        self._left_out |= dict.fromkeys(judgement.left_out)
        self._unset |= dict.fromkeys(judgement.unset)
        for name, score in judgement.scores.items():
            if not score.elements:
                continue
            result = self.results[base_name(name)]
            result.is_seen |= score.sees
            result.excused += judgement.excused.get(name, 0)
            result.reordered += judgement.reordered.get(name, 0)
            if judgement.neighbours is not None and score.is_ordinary:
                result.in_any_order = min(result.in_any_order, score.resolution)
            for tally in [result.every, result.ordinary] if score.is_ordinary else [result.every]:
                tally.cases += 1
                tally.elements += score.elements
                tally.unjudged.update(score.unjudged)
            if score.update and score.is_ordinary:
                own = score.of_update, score.update.base
                result.update = min(result.update or own, own)
        if judgement.scores and not judgement.problems:
            with screening_on(outcome.device):
                liberty = case.operator.judging.liberty(case, outcome.outputs)
            self._liberty = max(self._liberty, liberty or (0, ""))

    @property
    def of_updates(self) -> float:
        return max((each.update[0] for each in self.results.values() if each.update), default=0.0)

    @property
    def doubt(self) -> str | None:
        """Why this is no pass, though nothing failed."""
        for name, result in self.results.items():
            if result.ordinary.share == 1 and result.ordinary.cases >= self.enough:
                remedy = "if ties are the cause, return their indices too"
                return f"no element of {name} was judged on ordinary values: {result.ordinary}; {remedy}"
            if not result.is_seen and result.every.cases >= self.enough:
                return f"a gross error in {name} would not have shown; try a tighter contract or shape"
        return None if self.results else "no case had an element to judge"

    @property
    def notes(self) -> Iterator[str]:
        for name, result in self.results.items():
            if result.ordinary.share > _USUAL:
                yield f"{WARNING}not judged in {name}, on ordinary values: {result.ordinary}"
            elif result.every.unjudged:
                yield f"not judged in {name}: {result.every}"
            if result.excused:
                yield f"{WARNING}{result.excused:,} excused in {name}, where the reference is as far off"
            if result.update:
                resolution, base = result.update
                note = f"{name} is {base} with a small update, of which the resolution is {resolution:.2g}"
                is_coarse = not resolution < GROSS
                yield f"{WARNING}{note}; a gross error in that could be missed" if is_coarse else note
        yield from self._of_another_order()
        if self._stochastic is not None and self._stochastic < _SHOW_A_BIAS:
            few = f"only {self._stochastic} elements of one result lay clearly between two codes"
            yield f"{WARNING}rounding to nearest might have passed as stochastic: {few}"
        if self._left_out:
            yield f"left out: {', '.join(self._left_out)}, which neither the kernel nor the example has"
        for name in self._unset:
            lacking = "the kernel sets none of that name, shape and dtype"
            yield f"{WARNING}the reference sets {name}, and {lacking}; only its later effect is judged"
        if words := self._liberty[1]:
            yield WARNING + words

    def _of_another_order(self) -> Iterator[str]:
        results = self.results.items()
        needing = [f"{x.reordered:,} of {x.every.elements:,} in {name}" for name, x in results if x.reordered]
        left = [each.in_any_order for _, each in results if each.in_any_order < math.inf]
        if needing or (left and any(each.every.cases > 1 for _, each in results)):
            resolution = f", which leaves a resolution of {max(left):.2g}" if left else ""
            counts = ", ".join(needing) or "none"
            yield f"another order of operations is admitted{resolution}; elements that needed it: {counts}"

    @property
    def warnings(self) -> list[str]:
        skips = [f"{count} case(s) skipped: {reason}" for reason, count in self._unchecked.most_common()]
        return [*warnings_in(self.notes), *skips]


def warnings_in(notes: Iterable[str]) -> list[str]:
    return [each.removeprefix(WARNING) for each in notes if each.startswith(WARNING)]
