"""Comparing one output with its exact value and bound, element by element."""

import math
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np

from ulpcheck.oracles.arithmetic import Arithmetic
from ulpcheck.oracles.arrays import asarray
from ulpcheck.oracles.bounded import Bounded
from ulpcheck.oracles.engine.ball import Ball
from ulpcheck.oracles.engine.numbers import screen_for
from ulpcheck.oracles.engine.regions import Region
from ulpcheck.oracles.engine.tiling import Evaluation
from ulpcheck.oracles.formats import FLOATS, TF32, Array, Format
from ulpcheck.oracles.rules.rounding import rounding_error
from ulpcheck.props.cases import dtypes
from ulpcheck.props.verdicts.ordinary import spread_over
from ulpcheck.props.verdicts.typical import GROSS, Typical
from ulpcheck.props.verdicts.updates import Update

# A bound larger than its own element still says something if it is this small beside the largest one.
_NEGLIGIBLE = 2.0**-10
_CLOSE_CALLS = 8
_TELLING = 8  # different numbers, which do not all err by one factor through rounding
TRUNCATED = 1 - 4 * TF32.unit  # the least share of a product that is left when its operands are cut to TF32
# Of each tile, about this many bounds stand for them all.
_SAMPLE = 512
OVERFLOW = "its bound is infinite, as where the allowed arithmetic could overflow"
TOO_WIDE = "rounding or a tie could move it by its whole size"


class Element(NamedTuple):
    ratio: float
    position: tuple[int, ...]
    got: float
    exact: float
    error: float
    bound: float
    oracle: str

    @property
    def region(self) -> Region:
        return tuple((index, index + 1) for index in self.position)


@dataclass
class Score:
    """What both tests found in one output. `typical` is None where that test stepped aside."""

    elements: int = 0
    failing: int = 0  # elements outside their bounds
    unbounded: int = 0  # elements whose bound says nothing
    open: int = 0  # of those, the ones whose bound is infinite
    undefined: int = 0  # and of those, the ones with no one finite value
    why_undefined: str = ""
    finest: float = np.inf  # the least relative error that some element would have shown
    worst: Element | None = None
    close_calls: list[Element] = field(default_factory=list)  # too near their bound for the screen
    depth: int = 1  # the terms of its longest sum
    is_ordinary: bool = False
    typical: Typical | None = None
    aside: str = ""  # why the typical-error test did not suit it
    by_invariant: float = np.inf  # the resolution of a sum that it must conserve
    relative_bounds: list[Array] = field(default_factory=list, repr=False)  # a sample, of those that count
    squared_error: float = 0
    squared_value: float = 0
    # The failing element whose error beyond its bound is the greatest share of its size, or of the rms.
    grossest: Element | None = None
    gross_share: float = 0
    failing_box: Region | None = None  # the least that holds them all
    multiple: float | None = None  # if it fails, and nearly every element is so many times the exact one
    update: Update | None = None  # if it is an input with a small change
    excused: Array | None = None  # the elements on which the reference is as far off, if any

    @property
    def is_atypical(self) -> bool:
        return bool(self.typical and self.typical.fails)

    @property
    def is_wrong(self) -> bool:
        return bool(self.failing) or self.is_atypical

    @property
    def ratio(self) -> float:
        """Error over bound, or where only the typical error fails, that figure over its limit."""
        if self.typical and self.typical.fails:
            return self.typical.evidence.ratio
        return self.worst.ratio if self.worst else 0.0

    @property
    def by_bounds(self) -> float:
        """The least relative error that the typical element would have shown."""
        sample = np.concatenate([np.zeros(0), *self.relative_bounds])
        middle = (sample.size - 1) // 2
        return float(np.partition(sample, middle)[middle]) if sample.size else np.inf

    @property
    def by_typical_error(self) -> float:
        is_of_most = self.typical and 2 * self.typical.left_out <= self.elements
        return self.typical.resolution if self.typical and is_of_most else np.inf

    @property
    def resolution(self) -> float:
        """The least relative error, made in every element alike, that would have shown in a typical one."""
        return min(self.by_bounds, self.by_typical_error, self.by_invariant)

    @property
    def blind(self) -> int:
        """How many elements neither test judged."""
        if self.typical and self.by_typical_error < GROSS:
            return min(self.unbounded, self.typical.left_out)
        return self.unbounded

    @property
    def of_update(self) -> float:
        """The resolution, as a share of its change from an input if it is an update of one."""
        if not self.update:
            return self.resolution
        by_bounds = self.by_bounds / self.update.share
        if not (self.typical and self.by_typical_error < np.inf):
            return by_bounds
        return min(by_bounds, self.typical.of_update, self.typical.by_spread / self.update.share)

    @property
    def unjudged(self) -> dict[str, int]:
        """The `blind` elements, by their reason."""
        undefined, open = min(self.undefined, self.blind), min(self.open, self.blind)
        counts = {self.why_undefined: undefined, OVERFLOW: open - undefined, TOO_WIDE: self.blind - open}
        return {reason: count for reason, count in counts.items() if count}

    @property
    def sees(self) -> bool:
        """Whether a gross error in all of it would have shown: in a typical element, or if hostile in any."""
        if self.is_ordinary and self.relative_bounds and not self.aside:
            return self.resolution < GROSS
        return self.elements > 0 and (min(self.finest, self.by_invariant) < GROSS or not self.unbounded)

    def consider(self, element: Element) -> None:
        if self.worst is None or element.ratio > self.worst.ratio:
            self.worst = element

    @np.errstate(all="ignore")
    def add(self, tile: "Tile", region: Region, doubt: float) -> None:
        """Takes in the part of an output that lies in `region`. `doubt` is the evaluator's."""
        got, ball, error, bound, ratio, seen = tile
        if not got.size:
            return
        numbers, value, output = ball.numbers, ball.value, FLOATS[dtypes.name_of(got.dtype)]
        for name in _TOTALS:
            setattr(self, name, getattr(self, name) + getattr(seen, name))
        self.finest = min(self.finest, seen.finest)

        def element(flat: int) -> Element:
            index = np.unravel_index(flat, got.shape)
            position = tuple(int(start + offset) for (start, _), offset in zip(region, index, strict=True))
            figures = map(float, (got[index], value[index], error[index], bound[index]))
            return Element(float(ratio[index]), position, *figures, numbers.name)  # type: ignore[call-arg,arg-type]

        worst = element(int(ratio.argmax()))
        if worst.ratio > 1 - doubt:
            # A sum's bound can be less than a rounding of its value, which the screen still rounds.
            scale = np.fmax(ball.error, output.unit * np.nan_to_num(ball.size, posinf=0))
            is_close = np.abs(error - bound) < doubt * scale
            close = np.flatnonzero(is_close)
            self.close_calls += map(element, close[np.argsort(-ratio.flat[close])[:_CLOSE_CALLS]])
            self.close_calls = sorted(self.close_calls, reverse=True)[:_CLOSE_CALLS]
            decided = np.where(is_close, np.minimum(ratio, 1), ratio)
            self.failing += int((decided > 1).sum())
            worst = element(int(decided.argmax()))._replace(ratio=float(decided.max()))
            if worst.ratio > 1:
                if not self.failing_box:
                    self.multiple = _multiple(got, numbers.lower(value), bound)
                self._add_failures(decided > 1, error - bound, ball.size, region, element)
        self.consider(worst)

    def _add_failures(
        self, fails: Array, excess: Array, size: Array, region: Region, element: Callable[[int], Element]
    ) -> None:
        finite = size[np.isfinite(size)]
        top = finite.max(initial=0)
        rms = top * np.sqrt(np.mean((finite / top) ** 2)) if top else 0
        share = np.where(fails, np.nan_to_num(excess / np.fmax(size, rms), nan=np.inf, posinf=np.inf), -1)
        if not self.grossest or share.max() > self.gross_share:
            self.grossest, self.gross_share = element(int(share.argmax())), float(share.max())
        places = np.argwhere(fails) + np.array([start for start, _ in region], int)
        box = list(zip(places.min(0).tolist(), (places.max(0) + 1).tolist(), strict=True))
        pairs = zip(box, self.failing_box or box, strict=True)
        self.failing_box = tuple((min(a[0], b[0]), max(a[1], b[1])) for a, b in pairs)


_TOTALS = ("elements", "unbounded", "open", "undefined", "squared_error", "squared_value", "relative_bounds")


class Tile(NamedTuple):
    """A part of an output, measured. `seen` has the figures that do not depend on where it lies."""

    got: Array
    ball: Ball
    error: Array
    bound: Array
    ratio: Array
    seen: Score


def measured(got: Array, ball: Ball, arithmetic: Arithmetic) -> Tile:
    if not got.size:
        return Tile(got, ball, got, got, got, Score())
    error, bound, ratio = measure(got, ball, arithmetic)
    seen = _sensitivity(ball.size, bound, FLOATS[dtypes.name_of(got.dtype)])
    seen.squared_error, seen.squared_value = (float(np.vdot(each, each)) for each in (error, ball.size))
    return Tile(got, ball, error, bound, ratio, seen)


def _sensitivity(size: Array, bound: Array, output: Format) -> Score:
    """What these bounds could see."""
    seen, relative = Score(size.size), asarray(bound / size)
    finest = relative.min()
    if not (relative.max() < GROSS and finest > 0):
        # An infinite value has no relative error.
        finest = relative.min(initial=np.inf, where=(size < np.inf) & ~np.isnan(relative))
        peak = size.max(initial=0, where=np.isfinite(size))
        least = np.maximum(_NEGLIGIBLE * np.where(peak > 0, peak, 1), output.smallest)
        is_large, is_open = bound > least, np.isinf(bound)
        seen.unbounded = int(((bound >= size) & is_large | is_open).sum())
        seen.open, seen.undefined = int(is_open.sum()), int((is_open & ~np.isfinite(size)).sum())
        counts = (size > 0) & (size < np.inf) & (is_large | (relative < GROSS))
        relative = np.where(is_open, np.inf, relative)[counts | (is_open & np.isfinite(size))]
    # A result that is checked bit for bit shows any change large enough to survive rounding.
    seen.finest = max(float(finest), output.unit / 2)
    if relative.size:
        sample = np.asarray(relative.flat[spread_over(relative.size, _SAMPLE)])
        seen.relative_bounds = [np.maximum(sample, output.unit / 2)]
    return seen


def tiles(
    formulas: Mapping[str, Bounded], outputs: Mapping[str, Array], evaluation: Evaluation | None = None
) -> Iterator[tuple[str, Region, Tile]]:
    """Every element of those outputs, by default on the screen."""
    names, arithmetics = list(formulas), [each.arithmetic for each in formulas.values()]
    if not names:
        return
    nodes = [each.node for each in formulas.values()]
    evaluation = evaluation or Evaluation(screen_for(arithmetics[0]), nodes)
    for position, region, tile in evaluation.digests(
        lambda position, ball, got: measured(got, ball, arithmetics[position]), [outputs[x] for x in names]
    ):
        yield names[position], region, tile


def _multiple(got: Array, exact: Array, bound: Array) -> float | None:
    places = spread_over(got.size, _SAMPLE)
    got, exact, bound = (np.asarray(np.broadcast_to(x, got.shape).flat[places]) for x in (got, exact, bound))
    is_telling = (bound < np.abs(exact) * GROSS) & np.isfinite(exact)
    if len(np.unique(np.abs(exact[is_telling]))) < _TELLING:
        return None
    low, middle, high = np.quantile(got[is_telling].astype(np.float64) / exact[is_telling], [0.15, 0.5, 0.85])
    spread = 1 / 8 if TRUNCATED < middle < 1 else 2 / 3
    return float(middle) if high - low < min(abs(middle - 1), 1) * spread else None


def measure(got: Array, ball: Ball, arithmetic: Arithmetic) -> tuple[Array, Array, Array]:
    """Each element's error, its bound with the last rounding to storage, and the ratio of the two."""
    output, numbers = FLOATS[dtypes.name_of(got.dtype)], ball.numbers
    got = numbers.placed(got)
    if output.quantises:
        got, ball = _within_range(got.astype(np.float64), ball, output)
    error = numbers.size(numbers.lift(got) - ball.value)
    bound = ball.errors
    if not output.holds(arithmetic.working):
        bound = asarray(bound + rounding_error(arithmetic, output, ball.reach, in_range=True))
    ratio = asarray(error / bound)
    if np.isfinite(ratio.max()) and np.isfinite(bound.max()):
        return error, bound, ratio

    given, exact = asarray(got, np.float64), numbers.lower(ball.value)
    special = ~numbers.is_finite(ball.value)
    # An infinity is as far from a number as that number is from overflowing.
    threshold = output.overflow if output.precision < 53 else output.largest
    error = np.where(np.isinf(given), np.maximum(threshold - np.sign(given) * exact, 0), error)
    matches = (given == exact) | (np.isnan(given) & np.isnan(exact))
    if arithmetic.nonfinite:
        matches |= ~np.isfinite(given) & ~(arithmetic.masks & (exact == -np.inf))
    error = np.where(special, np.where(matches, 0, np.inf), np.where(np.isnan(error), np.inf, error))
    bound = np.where(special | np.isinf(given), ball.error, bound)
    return error, bound, np.where((error == 0) | np.isinf(bound), 0, error / bound)


def _within_range(got: Array, ball: Ball, output: Format) -> tuple[Array, Ball]:
    """A format with no infinity has its largest number for one, or a NaN."""
    exact = ball.numbers.lower(ball.value)
    if math.isnan(output.beyond):
        return np.where(np.isnan(got) & ~np.isnan(exact), np.copysign(np.inf, exact), got), ball
    limit = ball.numbers.lift(np.copysign(output.beyond, exact))
    return got, Ball(ball.numbers, np.where(np.abs(exact) > output.beyond, limit, ball.value), ball.error)
