"""How bad a failure is: its rank, and whether the values of ordinary training reach it."""

import math
from typing import NamedTuple

import numpy as np

from ulpcheck.oracles.engine.regions import Region, subscript, volume, whole, with_span
from ulpcheck.oracles.formats import FLOATS, Array, Shape
from ulpcheck.oracles.parts.rewriting import nodes_of
from ulpcheck.oracles.rules import sums
from ulpcheck.props.cases import scanning
from ulpcheck.props.cases.case import Case
from ulpcheck.props.kernel.outcome import Problem
from ulpcheck.props.verdicts.facts import per_judgement
from ulpcheck.props.verdicts.judge import Judgement
from ulpcheck.props.verdicts.scores import TRUNCATED
from ulpcheck.props.verdicts.verdict import CRASH, EXTREME, GROSS_ERROR, PRECISION, RANKS

_OF_VALUES = ("value", "invariant")
_OF_THE_INTERFACE = ("shape", "dtype", "device", "missing", "mask")
# An error is gross from this share of its element, or of the output's rms if that is more.
_GROSS = 1 / 4
# Beside ordinary values so small an error does no harm, even in a result that has cancelled to less.
_NEGLIGIBLE = 2.0**-12
_ROUNDINGS = 8
_ONLY_IN = "only in"
_FILLED = 4  # failing elements, which do not lie together by chance
# Ordinary values: their largest, and the least of their median and of any. Zeros and masks aside.
_LARGEST, _LEAST_MEDIAN, _LEAST, _MASK = 100, 2.0**-16, 2.0**-40, -(2.0**13)


class Harm(NamedTuple):
    rank: str
    problem: Problem
    size: float  # of the error: if it is gross, beside its element; otherwise in bits beyond the bound
    is_ordinary: bool
    pattern: str = ""  # of an error that rounding does not make, such as a factor

    @property
    def names_a_region(self) -> bool:
        return self.pattern.startswith(_ONLY_IN)

    @property
    def order(self) -> tuple[float, ...]:
        """A sort key that puts the worst first."""
        size = round(self.size) if self.rank == PRECISION else round(min(self.size, 1), 1)
        return RANKS.index(self.rank), -size


def of(judgement: Judgement, problems: list[Problem] | None = None) -> Harm:
    """The worst of its problems, and among those of one rank the first."""
    is_ordinary = has_ordinary_values(judgement.case)
    found = [_of_one(judgement, each, is_ordinary) for each in problems or judgement.problems]
    return min(found, key=lambda each: RANKS.index(each.rank))


def _of_one(judgement: Judgement, problem: Problem, is_ordinary: bool) -> Harm:
    if problem.cause not in _OF_VALUES:
        rank = GROSS_ERROR if problem.cause in _OF_THE_INTERFACE else CRASH
        return Harm(rank, problem, math.inf, is_ordinary)
    score = judgement.scores[problem.subject]
    if score.grossest:
        share, error = score.gross_share, score.grossest.error
    else:
        share = math.sqrt(score.squared_error / score.squared_value) if score.squared_value else 0.0
        error = math.sqrt(score.squared_error / max(score.elements, 1))
    # Hostile values can make one too, as when they all underflow.
    if score.is_ordinary and (pattern := _pattern(judgement, problem.subject)):
        return Harm(GROSS_ERROR, problem, share, True, pattern)
    is_backward = judgement.case.direction(problem.subject) == "backward"
    may_have_cancelled = share > 1 / _GROSS or (is_ordinary and is_backward)
    least = max(_NEGLIGIBLE * is_ordinary, _residue(judgement, is_backward) if may_have_cancelled else 0)
    if share >= _GROSS and error >= least:
        return Harm(GROSS_ERROR if is_ordinary else EXTREME, problem, share, is_ordinary)
    ratio = max(score.ratio, score.grossest.ratio if score.grossest else 1, 1)
    precision = FLOATS[judgement.outcome.outputs[problem.subject].dtype.name].precision
    return Harm(PRECISION, problem, min(math.log2(ratio), precision), is_ordinary)


def _pattern(judgement: Judgement, name: str) -> str:
    score, case = judgement.scores[name], judgement.case
    multiple, of = score.multiple, "the exact value"
    if score.typical and score.is_atypical and (figure := score.typical.evidence).kind in ("slope", "update"):
        multiple = 1 + figure.found
        of = "the exact update" if figure.kind == "update" else of
    # A broadcast tensor repeats one value, whose own rounding can look like a factor or a region.
    repeats = case.recipe and any(each.layout == "broadcast" for each in case.recipe.tensors.values())
    # Operands that are cut to TF32 shrink a product. Only well-mixed values tell that from a factor.
    if multiple and TRUNCATED < multiple < 1 and (repeats or not (score.multiple and case.well_mixed)):
        nodes = nodes_of([case.expected(judgement.contract)[name]])
        multiple = None if any(each.primitive == sums.dot for each in nodes) else multiple
    if multiple and abs(multiple - 1) > _NEGLIGIBLE:
        if abs(multiple + 1) < 1 / 64:
            return "with the wrong sign"
        digits = max(1 - math.floor(math.log10(abs(multiple - 1))), 2)
        return f"{round(multiple, digits):g} times {of}"
    if repeats or not score.failing_box or score.gross_share <= _NEGLIGIBLE:
        return ""
    return _region(score.failing_box, score.failing, judgement.outcome.outputs[name].shape)


def _region(box: Region, failing: int, shape: Shape) -> str:
    """Where most of a small part fails, and nothing else."""
    if failing < _FILLED or 2 * failing < volume(box) or 2 * volume(box) > math.prod(shape):
        return ""
    # An axis that more than half fails is not what sets the part apart.
    spans = tuple(x if 2 * (x[1] - x[0]) <= size else (0, size) for x, size in zip(box, shape, strict=True))
    if spans == whole(shape):
        return ""
    for axis, name in enumerate(["row", "column"] if len(shape) == 2 else []):
        if spans == with_span(whole(shape), axis, (shape[axis] - 1, shape[axis])):
            return f"{_ONLY_IN} the last {name}"
    return f"{_ONLY_IN} {subscript(spans, shape)}"


@per_judgement
def _residue(judgement: Judgement, is_backward: bool) -> float:
    """What a few roundings can leave of a result that cancels, such as softmax's gradient of a sum."""
    terms = judgement.case.upstream if is_backward else judgement.case.tensors
    sizes = [scanning.largest(each) for each in terms.values() if each.dtype.name in FLOATS]
    return _ROUNDINGS * judgement.case.storage.unit * min(filter(None, sizes), default=0)


def has_ordinary_values(case: Case) -> bool:
    tensors = case.tensors | {name: np.nan_to_num(case.tensors[name]) for name in case.unwritten}
    return all(_is_ordinary(each) for each in tensors.values() if each.dtype.name in FLOATS)


def _is_ordinary(array: Array) -> bool:
    """A mask is one very low number, in some of the elements."""
    masks, masked, counted, small = set[float](), 0, 0, 0
    for values in scanning.runs(array):
        low, sizes = values[values < _MASK], np.abs(values[(values != 0) & ~(values < _MASK)])
        masks.update([low.min(), low.max()] if low.size else [])
        if len(masks) > 1 or not ((sizes <= _LARGEST) & (sizes >= _LEAST)).all():
            return False
        masked, counted = masked + low.size, counted + sizes.size
        small += (sizes < _LEAST_MEDIAN).sum()
    return 2 * small <= counted and not 0 < masked == array.size
