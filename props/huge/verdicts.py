"""From one direction's huge outputs to its result."""

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

from torch import Tensor

from ulpcheck.oracles.contracts import Contract
from ulpcheck.oracles.formats import Array
from ulpcheck.props.cases import dtypes
from ulpcheck.props.huge.case import HugeCase, HugeRecipe
from ulpcheck.props.huge.diagnosis import Diagnosis, Output
from ulpcheck.props.kernel.outcome import Outcome, Problem
from ulpcheck.props.verdicts.judge import Judgement, judge
from ulpcheck.props.verdicts.known import KnownFault
from ulpcheck.props.verdicts.message import comparison
from ulpcheck.props.verdicts.scores import Score
from ulpcheck.props.verdicts.verdict import ACCEPTED, GRAVEST_FIRST

# A bound is wide if it would miss an error of this share, or says nothing of that share of the elements.
WIDE = 1 / 16
# A depth between a tree's and a sequence's, whose bound in float32 is still 2**-10 of the terms.
BLOCKED = 2**14
_LOST_ACCURACY = (
    "{} lost accuracy in a long sum: {:.3g} times what a tree sum may, and no lost position explains it. The "
    "contract admits any order, so its bound is too wide to tell; to fail this, use contract strict or "
    'sum_depth="tree"'
)


@dataclass
class Result:
    """`verdict` is "pass", "known", "fail" or "inconclusive"; or, unjudged, "refused" or "skipped".

    `kind` says what went wrong: "indexing", from `offset` in the first tensor; "accuracy", lost in a long
    sum; "any size", if a small tensor fails too; "size", if that is all that is known; or another cause,
    such as "crash".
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
    token: str = ""
    path: str | None = None

    @property
    def dtype(self) -> str:
        return dtypes.label(self.recipe.dtypes)

    @property
    def settings(self) -> str:
        """What tells this case from the others of its shape."""
        layout, options = self.recipe.layout, self.recipe.options.items()
        shown = [x if type(x) is str else f"{name}={x}" for name, x in options if type(x) in (str, bool)]
        return ", ".join(shown if layout == "contiguous" else [layout, *shown])

    @property
    def label(self) -> str:
        parts = [f"{self.recipe.operator} {self.recipe.shape}", self.dtype, self.settings, self.direction]
        return ", ".join(filter(None, parts))


@dataclass
class Assessor:
    case: HugeCase
    contract: Contract
    known: Sequence[KnownFault]
    control: Callable[[], Judgement]  # of the kernel on the tables themselves, as an ordinary small case
    _tables: dict[str, Array] = field(default_factory=dict)  # a fault's condition may ask about any output

    def result(self, tensors: Mapping[str, Tensor]) -> Result:
        outputs = [Output(self.case, name, each, self.contract) for name, each in tensors.items()]
        self._tables |= {each.name: each.worst for each in outputs}
        found = {each.name: self._assessed(each) for each in outputs}
        ranked = sorted(found.values(), key=lambda x: (GRAVEST_FIRST.index(x.verdict), x.kind != "indexing"))
        lines = [each.message for each in ranked if each.message]
        right = [name for name, each in found.items() if each.verdict == "pass"]
        if right and ranked[0].verdict not in ACCEPTED:
            lines.append(f"within bounds: {', '.join(right)}")
        return replace(
            ranked[0],
            message="\n".join(dict.fromkeys(lines)),
            elements=sum(each.numel() for each in tensors.values()),
            ratio=max(each.ratio for each in ranked),
            resolution=max(each.resolution for each in ranked),
            is_tightened=any(each.is_tightened for each in ranked),
        )

    def _assessed(self, output: Output) -> Result:
        case, name, own = self.case, output.name, self.contract
        # A result within this bound is within the contract's, and it stays narrow however long a sum is.
        tree = own.replace(sum_depth="tree") if own.sum_depth == "any" else own

        def judged(contract: Contract, confirm: bool = False) -> Judgement:
            return judge(case, Outcome({name: output.worst}), contract, confirm=confirm, partial=True)

        def result(verdict: str, judgement: Judgement, *why: Any) -> Result:
            score, found = judgement.scores[name], Result(case.source, case.direction(name), verdict, *why)
            is_tightened = judgement.contract != own
            return replace(found, ratio=score.ratio, resolution=_resolution(score), is_tightened=is_tightened)

        by_own = judged(own)
        tight = judged(tree) if _is_wide(by_own.scores[name]) else by_own
        is_wrong = bool(by_own.scores[name].failing)
        if not (is_wrong or tight.scores[name].failing):
            if tight.scores[name].sees:
                return result("pass", tight)
            return result("inconclusive", by_own, f"{name}'s bound is too wide to tell")

        found = output.onset(tight.contract, is_wrong) or output.misreading(tree)
        if not found and not is_wrong:
            blocked = judged(own.replace(sum_depth=BLOCKED))
            if not (blocked.scores[name].failing or _is_wide(blocked.scores[name])):
                return result("pass", blocked)
            message = _LOST_ACCURACY.format(name, tight.scores[name].ratio)
            return result("inconclusive", tight, f"{message}\n{_worst(output, tight)}", "accuracy")
        if not (found := found or output.misreading(own)):
            whole = replace(by_own, outcome=Outcome(self._tables))
            if fault := next((x for x in self.known if x.explains(whole, Problem("value", name, ""))), None):
                return result("known", by_own, f"known fault {fault}")

        confirmed = judged(own if is_wrong else tree, confirm=True)
        if not confirmed.scores[name].failing:
            return result("pass", confirmed)
        if not found and self.control().scores.get(name, Score()).failing:
            shape = case.tensors[case.first].shape
            why = f"it also fails at shape {shape}; `ulpcheck run` finds a small case"
            found = Diagnosis(why, "any size")
        why, kind, offset = found or output.otherwise(own)
        message = f"{name} is wrong ({kind}): {why}\n{_worst(output, confirmed)}"
        return result("fail", confirmed, message, kind, offset)


def _worst(output: Output, judgement: Judgement) -> str:
    worst = judgement.scores[output.name].worst
    assert worst is not None
    alike = f" and the {others:,} like it" if (others := output.counts[worst.position] - 1) else ""
    return f"worst of {output.name}{output.index(worst.position) or ''}{alike}: {comparison(worst)}"


def _resolution(score: Score) -> float:
    """An output that must be exact shows any error. An entry of a table may stand for one element or most."""
    return 0.0 if score.sees and score.finest == math.inf else score.finest


def _is_wide(score: Score) -> bool:
    return not score.sees or _resolution(score) > WIDE or score.blind > WIDE * score.elements
