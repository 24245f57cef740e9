"""A row's mean, variance and reciprocal deviation, with bounds that admit every stable way to find them.

Bounding one operation at a time would treat the mean's error as a separate error in each x - mean, and give
the variance a needlessly wide bound. But the whole row shares that one error, and the deviations sum to zero,
so it nearly cancels. notebooks/norms.ipynb derives each rule.

Inputs may already carry errors, as in a chain. Those move the mean and the standard deviation by at most
their root mean square, which is called `noise` here.
"""

import math
from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from ulpcheck.oracles.arithmetic import Arithmetic
from ulpcheck.oracles.arrays import asarray
from ulpcheck.oracles.bounded import Bounded
from ulpcheck.oracles.engine.ball import Ball
from ulpcheck.oracles.formats import Array
from ulpcheck.oracles.functions import either, saved, sqrt, total
from ulpcheck.oracles.rules.allowances import allowance, derived_bound

Axes = tuple[int, ...]
_Rule = Callable[["_Row"], Array]

# In (x - mean)^2, squaring doubles the subtraction's error. The product and the sum's conversion add two.
SQUARE_ROUNDINGS = 4
# Welford's deviation is at least this share of the true one, however its running mean drifts:
# 1 / (3 sqrt(2) sqrt(3)), by Hardy's inequality, for up to three nested sequential loops.
WELFORD_KEEPS = 1 / 8


class Moments(NamedTuple):
    """`mean` is None for rows that are not centred."""

    mean: Bounded | None
    variance: Bounded
    eps: Bounded
    rstd: Bounded  # 1 / sqrt(variance + eps)

    @staticmethod
    def given(mean: Bounded | None, variance: Bounded, eps: float) -> "Moments":
        scalar = variance.scalar(eps)
        return Moments(mean, variance, scalar, 1 / sqrt(variance + scalar))

    def as_saved(self) -> tuple[Bounded | None, Bounded]:
        """The mean and rstd in backward, which may read those, the variance or the normalised row."""
        if not self.rstd.arithmetic.rounds_between_stages():
            return self.mean, self.rstd
        in_the_row = saved(self.rstd, scale=1, in_range=True)
        anew = 1 / sqrt(saved(self.variance) + self.eps)
        rstd = either(saved(self.rstd), saved_in_the_normalised_row=in_the_row, from_saved_variance=anew)
        return None if self.mean is None else saved(self.mean), rstd


def about_zero(x: Bounded, axes: Axes, eps: float) -> Moments:
    """Nothing cancels in a mean of squares, so only overflow needs a rule of its own."""
    squares, count = (x * x).mean(axes), x.count(axes)
    if x.contract.online and count > 1:
        squares = squares.admitting(squares_by_welford, count=count)
    return Moments.given(None, squares, eps)


@allowance
def squares_by_welford(arithmetic: Arithmetic, squares: Ball, *, count: int) -> Array:
    """An online kernel may add the squared mean to Welford's variance, which overflows sooner."""
    overflows = np.isfinite(squares.size) & _merge_overflows(arithmetic, count, squares.size)
    return np.where(overflows, np.inf, 0.0)


def _merge_overflows(arithmetic: Arithmetic, count: int, mean_square: Array) -> Array:
    """Merging two partial results squares the distance between their means. An empty one's mean is zero."""
    return asarray(~(4 * count * mean_square < arithmetic.accumulator.largest))


def about_mean(x: Bounded, axes: Axes, eps: float) -> Moments:
    count = x.count(axes)
    mean = x.mean(axes)
    deviation = x.exact() - mean.exact()
    squares = (deviation * deviation).mean(axes)
    noise = total(x, axes, _squared_error)

    def bounded(value: Bounded, error: _Rule) -> Bounded:
        return value.admitting(two_pass_or_welford, mean, squares, noise, count=count, error=error)

    # The variance can rise further than it can fall, and only a fall can make rstd large.
    variance = bounded(squares, _Row.rise)
    moments = Moments.given(bounded(mean, _Row.mean_error), bounded(squares, _Row.fall), eps)
    rstd = moments.rstd.admitting(rise_of_the_variance, variance, moments.variance)
    return moments._replace(variance=variance, rstd=rstd)


def _squared_error(ball: Ball) -> Array:
    return asarray(np.square(ball.error))


@allowance
def rise_of_the_variance(arithmetic: Arithmetic, rstd: Ball, rise: Ball, fall: Ball) -> Array:
    return asarray(rstd.size * np.minimum(np.maximum(rise.error - fall.error, 0) * rstd.size**2 / 2, 1))


class _Row:
    """The rules of one row of `count` elements, from its two-pass mean and mean squared deviation."""

    def __init__(self, arithmetic: Arithmetic, count: int, mean: Ball, squares: Ball, noise: Ball) -> None:
        self.mean, self.squares, self.online = mean, squares, arithmetic.contract.online and count > 1
        self.sigma, self.noise = np.sqrt(squares.size), np.sqrt(noise.size / count)
        self.rms = np.hypot(mean.size, self.sigma) + self.noise
        # Merging two means costs a quotient for the weights, two products and a sum, at each level of a tree.
        unit = arithmetic.accumulator.unit
        merge = 3 * unit + 2 * arithmetic.contract.divide_ulps * arithmetic.registers.unit
        self.merges = math.ceil(math.log2(count)) * merge if self.online else 0.0
        self.steps = arithmetic.effective_depth(count) * unit
        self.underflow = count * arithmetic.floor
        first_order = self.steps + self.merges + SQUARE_ROUNDINGS * arithmetic.unit + arithmetic.division
        self.gamma = first_order * (1 + first_order)
        self.overflows = _merge_overflows(arithmetic, count, self.rms**2)

    def drift(self, share: float) -> Array | float:
        """The error of Welford's running means, if each step's rounding counts for `share`."""
        return (share * self.steps + self.merges) * self.rms + self.underflow if self.online else 0.0

    def mean_error(self) -> Array:
        return asarray(np.maximum(self.mean.error, self.noise + self.drift(2 / 3)))

    def rise(self) -> Array:
        def growth(shift: Array) -> Array:
            return asarray(shift * (2 * self.sigma + shift))

        two_pass = growth(self.noise) + self.mean.error**2
        moved = np.maximum(two_pass, growth(self.noise + self.drift(1 / 2)))
        return np.where(self.overflows, np.inf, moved + self._rounding(self.squares.size + moved))

    def fall(self) -> Array:
        kept = WELFORD_KEEPS * (self.sigma - self.noise) - self.merges * self.rms
        shift = np.minimum(self.noise + self.drift(1 / 2), self.sigma - np.maximum(kept, 0))
        # A corrected two-pass variance adds the square of the mean's error and takes it off again.
        rounding = self._rounding((self.sigma - shift) ** 2 + self.mean.error**2)
        fall = np.minimum(shift * (2 * self.sigma - shift) + rounding, self.squares.size)
        return np.where(self.overflows, np.inf, fall)

    def _rounding(self, variance: Array) -> Array:
        """The rounding error of a mean of squares, with what the rule for sums adds, as for underflow."""
        beyond = np.maximum(self.squares.error - self.gamma * self.squares.size, 0)
        return asarray(self.gamma * variance + beyond)


@derived_bound
def two_pass_or_welford(arithmetic: Arithmetic, own: Ball, *balls: Ball, count: int, error: _Rule) -> Array:
    row = _Row(arithmetic, max(count, 1), *balls)
    found = error(row)
    is_required = ~own.numbers.is_finite(own.value) & np.isfinite(row.noise)
    return np.where(is_required, 0, np.where(np.isnan(found), np.inf, found))
