"""From one direction's huge outputs to its result."""

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np
from torch import Tensor

from ulpcheck.oracles.contracts import Contract
from ulpcheck.oracles.formats import Array
from ulpcheck.props.cases import dtypes
from ulpcheck.props.huge import diagnosis, reading
from ulpcheck.props.huge.case import HugeCase, HugeRecipe
from ulpcheck.props.huge.diagnosis import Diagnosis
from ulpcheck.props.huge.reading import Exact, Reading
from ulpcheck.props.kernel.outcome import Outcome, Problem
from ulpcheck.props.verdicts.judge import Judgement, judge
from ulpcheck.props.verdicts.known import KnownFault
from ulpcheck.props.verdicts.message import comparison
from ulpcheck.props.verdicts.scores import Score
from ulpcheck.props.verdicts.verdict import ACCEPTED, rank

# A bound is wide if it would miss an error of this share, or says nothing of that share of the elements.
WIDE = 1 / 16
# A depth between a tree's and a sequence's, whose bound in float32 is still 2**-10 of the terms.
BLOCKED = 2**14


@dataclass
class Result:
    """`verdict` is "pass", "known", "fail" or "inconclusive"; or, unjudged, "refused" or "skipped".

    `kind` says what went wrong: "indexing", from `offset` in the first tensor; "accuracy", lost in a long
    sum; "any size", if a small tensor fails too; "size", if that is all that is known; or another cause,
    such as "crash". Times are in seconds: CPU time, or the clock's for another device.
    """

    recipe: HugeRecipe
    direction: str
    verdict: str
    message: str = ""
    kind: str = ""
    offset: int | None = None
    elements: int = 0  # how many were judged
    ratio: float = math.nan
    resolution: float = math.nan
    is_tightened: bool = False  # `ratio` and `resolution` are by a bound for sums of limited depth
    kernel_time: float = math.nan
    check_time: float = math.nan
    token: str = ""
    path: str | None = None

    @property
    def dtype(self) -> str:
        return dtypes.label(self.recipe.dtypes)

    @property
    def settings(self) -> str:
        """What tells this case from the others of its shape."""
        recipe = self.recipe
        shown = [
            value if isinstance(value, str) else f"{name}={value}"
            for name, value in recipe.options.items()
            if isinstance(value, str | bool)
        ]
        return ", ".join(([recipe.layout] if recipe.layout != "contiguous" else []) + shown)

    @property
    def label(self) -> str:
        parts = [f"{self.recipe.operator} {self.recipe.shape}", self.dtype, self.settings, self.direction]
        return ", ".join(filter(None, parts))


class _Assessment(NamedTuple):
    verdict: str
    score: Score
    is_tightened: bool = False
    diagnosis: Diagnosis = Diagnosis("", "")


class Assessor:
    """`control` judges the kernel on the tables themselves, as an ordinary small case."""

    def __init__(
        self,
        case: HugeCase,
        contract: Contract,
        known: Sequence[KnownFault],
        control: Callable[[], Judgement],
    ) -> None:
        self._case, self._contract, self._known, self._control = case, contract, known, control
        # A result within this bound is within the contract's, and it stays narrow however long a sum is.
        self._tree = contract.replace(sum_depth="tree") if contract.sum_depth == "any" else contract
        self._tables: dict[str, Array] = {}

    def result(self, direction: str, outputs: Mapping[str, Tensor]) -> Result:
        formulas = self._case.expected(self._contract)
        readings = {name: reading.read(self._case, each, formulas[name]) for name, each in outputs.items()}
        self._tables |= {name: each.worst for name, each in readings.items()}
        judgement = self._judged(list(outputs), self._contract)
        wide = [name for name, score in judgement.scores.items() if _is_wide(score)]
        by_tree = self._judged(wide, self._tree).scores if wide else {}
        found = {
            name: self._assessed(judgement, name, outputs[name], readings[name], by_tree.get(name))
            for name in outputs
        }
        ranked = sorted(found.values(), key=lambda f: (rank(f.verdict), f.diagnosis.kind != "indexing"))
        first, lines = ranked[0], [each.diagnosis.message for each in ranked if each.diagnosis.message]
        right = [name for name, each in found.items() if each.verdict == "pass"]
        if right and first.verdict not in ACCEPTED:
            lines.append(f"within bounds: {', '.join(right)}")
        return Result(
            self._case.source,
            direction,
            first.verdict,
            "\n".join(dict.fromkeys(lines)),
            first.diagnosis.kind,
            first.diagnosis.offset,
            elements=sum(each.numel() for each in outputs.values()),
            ratio=max(each.score.ratio for each in ranked),
            resolution=max(_resolution(each.score) for each in ranked),
            is_tightened=any(each.is_tightened for each in ranked),
        )

    def _judged(self, names: Sequence[str], contract: Contract, confirm: bool = False) -> Judgement:
        outcome = Outcome({name: self._tables[name] for name in names})
        return judge(self._case, outcome, contract, confirm=confirm, partial=True)

    def _assessed(
        self, judgement: Judgement, name: str, tensor: Tensor, read: Reading, by_tree: Score | None
    ) -> _Assessment:
        case, score = self._case, judgement.scores[name]
        is_wrong, is_tightened = bool(score.failing), by_tree is not None and self._tree is not self._contract
        tight, sharpest = (self._contract, score) if by_tree is None else (self._tree, by_tree)
        if not sharpest.failing and not is_wrong:
            if sharpest.sees:
                return _Assessment("pass", sharpest, is_tightened)
            return _Assessment(
                "inconclusive", score, False, Diagnosis("", f"{name}'s bound is too wide to tell")
            )

        if read.spread.any():
            with np.errstate(all="ignore"):
                read.onset = reading.onset(case, tensor, read, Exact(case.expected(tight)[name]), is_wrong)
        found = diagnosis.indexing(case, name, read, [self._tree, *([self._contract] if is_wrong else [])])
        if not found and not is_wrong:
            blocked = self._judged([name], self._contract.replace(sum_depth=BLOCKED)).scores[name]
            if is_tightened and not (blocked.failing or _is_wide(blocked)):
                return _Assessment("pass", blocked, is_tightened)
            return _Assessment("inconclusive", sharpest, is_tightened, self._lost_accuracy(name, sharpest))
        if not found and (fault := self._explanation(judgement, name)):
            return _Assessment("known", score, False, Diagnosis("", f"known fault {fault}"))

        confirmed = self._judged([name], self._contract if is_wrong else tight, confirm=True).scores[name]
        if not confirmed.failing:
            return _Assessment("pass", confirmed, not is_wrong)
        small = self._control().scores.get(name)
        if not found and small and small.failing:
            shape = case.tensors[case.first].shape
            found = Diagnosis(
                "any size", f"it also fails at shape {shape}; `ulpcheck run` finds a small case"
            )
        found = found or diagnosis.otherwise(case, name, read, self._contract)
        message = f"{name} is wrong ({found.kind}): {found.message}\n{self._worst(name, confirmed)}"
        return _Assessment("fail", confirmed, not is_wrong, found._replace(message=message))

    def _explanation(self, judgement: Judgement, name: str) -> KnownFault | None:
        # A condition may ask about the forward outputs too.
        whole, problem = replace(judgement, outcome=Outcome(self._tables)), Problem("value", name, "")
        return next((fault for fault in self._known if fault.explains(whole, problem)), None)

    def _lost_accuracy(self, name: str, by_tree: Score) -> Diagnosis:
        return Diagnosis(
            "accuracy",
            f"{name} lost accuracy in a long sum: {by_tree.ratio:.3g} times what a tree sum may, and no lost "
            "position explains it. The contract admits any order, so its bound is too wide to tell; to fail "
            f'this, use contract strict or sum_depth="tree"\n{self._worst(name, by_tree)}',
        )

    def _worst(self, name: str, score: Score) -> str:
        worst = score.worst
        assert worst is not None
        pairs = list(zip(self._case.lines_of(self._tables[name].shape), worst.position, strict=True))
        index = [int(line.firsts[each]) for line, each in pairs]
        alike = math.prod(int(np.asarray(line.counts)[each]) for line, each in pairs)
        place = f"{name}{index or ''}" + (f" and the {alike - 1:,} like it" if alike > 1 else "")
        return f"worst of {place}: {comparison(worst)}"


def _resolution(score: Score) -> float:
    """An output that must be exact shows any error. An entry of a table may stand for one element or most."""
    return 0.0 if score.sees and score.finest == math.inf else score.finest


def _is_wide(score: Score) -> bool:
    return not score.sees or _resolution(score) > WIDE or score.blind > WIDE * score.elements
