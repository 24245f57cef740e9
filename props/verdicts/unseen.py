"""Errors that a known fault's looser bound admits only because it is too wide to see a gross one.

Such a bound excuses nothing. Where torch is wrong there all the same, its fault names the kinds of error that
it makes, and each kind is recognised from the result.
"""

import itertools
import math
from collections.abc import Sequence

import numpy as np

from ulpcheck.oracles.contracts import Contract
from ulpcheck.oracles.engine.regions import flat_positions
from ulpcheck.oracles.formats import FLOATS, Array, Shape
from ulpcheck.props.cases import scanning
from ulpcheck.props.verdicts.facts import per_judgement
from ulpcheck.props.verdicts.judge import Judgement
from ulpcheck.props.verdicts.ordinary import why_not_ordinary
from ulpcheck.props.verdicts.scores import Score, tiles
from ulpcheck.props.verdicts.typical import GROSS

# n terms of either sign, added in sequence, lose about 0.3 u n in rms. That is half a rounding of each term,
# so a bound for this depth, with the terms' own rounding, leaves six standard deviations.
_SHORT_SUM = 2
# A term just over half an ulp adds a whole one. Only the last binade can double so, and the rest adds less.
_MOST_OVERSHOOT = 1.6
# A sum has not cancelled much if a few roundings of each term cost no more than this share of it.
_UNCANCELLED = 1 / 16
_DRIFT = 1 / 8
_MARGINAL = 1.25  # of error over bound
_UNDERFLOWS = 8  # outside the longest sum
# Two roundings of bfloat16. However wide the bound is, so small an error is no gross one in hiding.
_SLIGHT = 2.0**-7
# So many different values are not all one multiple of the exact ones by chance.
_TELLING = 4
_MOST_MEASURED = 2**22  # elements of an output
_MULTIPLES = {0.0: "zero", -1.0: "negated", 2.0: "doubled", 0.5: "halved"}


def as_a_whole(judgement: Judgement, name: str, kinds: Sequence[str]) -> str | None:
    """Two results that are some other fault's, whatever the bound: all zeros, and the exact one negated."""
    got, exact, _, bound, _ = _measured(judgement, judgement.contract)[name]
    is_judged = np.abs(exact) > bound
    if len(np.unique(exact[is_judged])) < _TELLING:
        return None
    if (np.abs(got + exact) <= bound)[is_judged].all():
        return f"{name} is negated"
    return None if got.any() or "zero" in kinds else f"{name} is zero"


def where_blind(judgement: Judgement, name: str, looser: Contract, kinds: Sequence[str]) -> str | None:
    """Why an output that is within the looser bound is still not excused."""
    _, exact, error, _, ratio = _measured(judgement, judgement.contract)[name]
    is_wrong = ratio > 1 if (ratio > 1).any() else error > 0  # the typical-error test fails it as a whole
    # What has cancelled to nearly nothing is measured beside the typical element.
    sizes = np.abs(exact[np.isfinite(exact) & (exact != 0)])
    scale = np.fmax(np.abs(exact), np.median(sizes) if sizes.size else 0)
    sees = _bound(judgement, name, looser) < GROSS * scale
    at = is_wrong & ~sees & ~(error <= _SLIGHT * np.abs(exact))
    if 2 * sees[is_wrong].sum() >= is_wrong.sum():  # the typical element sees, and excuses as much in others
        at &= ~(error < GROSS * scale)
    if not at.any():
        return None
    blind = f"the looser bound is too wide to see a gross error in {name}"
    unseen = _Unseen(judgement, name, looser, at, scale)
    if not kinds:
        return f"{blind}; tighten within, or put in its place a limit such as when.ratio = {{ max = 100 }}"
    if multiple := unseen.multiple(kinds):
        return f"{blind}, and that is {multiple}"
    is_named = any(each.all() for each in itertools.accumulate(map(unseen.is_of, kinds), np.logical_or))
    return None if is_named else f"{blind}, and its error is no {' or '.join(kinds)}"


class _Unseen:
    """The wrong elements of an output, `at` which the looser bound could hide a gross error."""

    def __init__(self, judgement: Judgement, name: str, looser: Contract, at: Array, scale: Array) -> None:
        self.judgement, self.name, self.looser, self.at, self.scale = judgement, name, looser, at, scale[at]
        own = _measured(judgement, judgement.contract)[name]
        self.got, self.exact, self.error, _, self.ratio = own[:, at]

    def bound(self, depth: int = _SHORT_SUM) -> Array:
        """The looser one, without what deeper sums and their rescaling add to it in the worst case."""
        contract = self.looser.replace(sum_depth=depth, online=False)
        return np.asarray(_bound(self.judgement, self.name, contract)[self.at])

    @property
    def is_uncancelled(self) -> Array:
        return np.asarray(self.bound() < _UNCANCELLED * np.abs(self.exact))

    def is_of(self, kind: str) -> Array:
        """docs/torch-faults.md says what each kind means."""
        case, is_finite = self.judgement.case, np.isfinite(self.got)
        match kind:
            case "rounding":  # the bound says nothing where a step could overflow, but this did not
                bound = np.where(np.isinf(self.bound()), _DRIFT * self.scale, self.bound())
                found = is_finite & (self.error <= bound)
            case "drift":
                found = (self.error < _DRIFT * self.scale) & _is_patterned(self.judgement)
            case "stall":  # terms of one sign leave that sign; patterned ones that cancel leave anything
                keeps_sign = (self.got / self.exact > 0) & (self.got / self.exact < _MOST_OVERSHOOT)
                found = np.where(self.is_uncancelled, keeps_sign, is_finite & _is_patterned(self.judgement))
            case "overflow":  # at a depth of 1 / 2u a bound grows by two thirds, which covers an overshoot
                found = ~is_finite & np.isinf(self.bound(2 ** (case.storage.precision - 1)))
            case "underflow":  # half the least step in each term, which an argument may multiply
                sizes = [scanning.largest(x) for x in case.tensors.values() if x.dtype.name in FLOATS]
                terms = self.judgement.scores[self.name].depth + _UNDERFLOWS
                found = self.error <= terms * case.storage.smallest / 2 * max(1, *sizes)
            case "instability":
                found = is_finite & np.isinf(self.bound())
            case _:
                found = {"zero": self.got == 0, "any": np.True_}[kind]
        return np.asarray(found)

    def multiple(self, kinds: Sequence[str]) -> str | None:
        """Rounding scatters. It does not make one gross multiple of many values, or of an uncancelled sum."""
        is_gross = ~(self.error <= GROSS / 2 * self.scale)
        for factor, name in _MULTIPLES.items():
            if name in kinds or (name == "halved" and {"stall", "any"} & set(kinds)):
                continue
            is_near = is_gross & (np.abs(self.got - factor * self.exact) < self.error / 4)
            if factor == 2:  # a tie's whole gradient is twice the half that stands for it, and is admitted
                is_near &= ~((self.ratio > 1) & (self.ratio < _MARGINAL))
            if not is_near.any() or is_near.sum() < 0.9 * is_gross.sum():
                continue
            # Hostile values cancel or underflow to nothing in earnest, and a stalled sum is nearly nothing.
            if factor == 0 and (_is_patterned(self.judgement) or self.got[is_near].all()):
                is_near &= (self.got == 0) & self.is_uncancelled
            # Values within a fifth of each other are one: any error that they share is near one multiple.
            sizes = np.copysign(np.exp2(np.floor(4 * np.log2(np.abs(self.exact)))), self.exact)
            if len(np.unique(sizes[is_near])) >= _TELLING or (is_near & self.is_uncancelled).any():
                return name
        return None


@per_judgement
def _is_patterned(judgement: Judgement) -> bool:
    """Equal or ordered terms round alike, so that their errors add up. Real data may have them."""
    has_repeats = any(0 in each.strides for each in judgement.case.placements.values())
    return not judgement.case.recipe or has_repeats or bool(why_not_ordinary(judgement.case))


def _bound(judgement: Judgement, name: str, contract: Contract) -> Array:
    return np.asarray(_measured(judgement, contract)[name][3])


@per_judgement
def _measured(judgement: Judgement, contract: Contract) -> dict[str, Array]:
    """For each wrong output, five rows: its elements, their exact values, errors, bounds and ratios."""
    outputs, formulas = judgement.outcome.outputs, judgement.formulas(contract)
    samples = {name: _sample(x, outputs[name].shape) for name, x in judgement.scores.items() if x.is_wrong}
    found = {name: np.empty((5, len(sample))) for name, sample in samples.items()}
    for name, region, tile in tiles({name: formulas[name] for name in samples}, outputs):
        places = flat_positions(region, outputs[name].shape)
        kept = np.flatnonzero(places % samples[name].step == samples[name].start)
        rows = tile.got, tile.ball.numbers.lower(tile.ball.value), tile.error, tile.bound, tile.ratio
        found[name][:, places[kept] // samples[name].step] = [np.asarray(x.flat[kept], float) for x in rows]
    return found


def _sample(score: Score, shape: Shape) -> range:
    """Row-major places. Of a large output, every few: in step with no axis, and through the grossest."""
    size, element = math.prod(shape), score.grossest if score.failing else None
    step = next(each for each in itertools.count(-(-size // _MOST_MEASURED)) if math.gcd(each, size) == 1)
    return range(flat_positions(element.region, shape)[0] % step if element else 0, size, step)
