"""The simulated error of sums and dot products. notebooks/typical_error.ipynb derives it.

Each of n additions rounds a partial sum of size P. Independent roundings come to about u P sqrt(n). Terms
that are alike round alike, and add u P n sqrt(q), where q is the chance that two terms are alike. Terms that
are too small to move the sum are lost whole. The last two go the same way in every sum.
"""

import math
from typing import Any, NamedTuple

import numpy as np

from ulpcheck.oracles.arithmetic import Arithmetic
from ulpcheck.oracles.arrays import asarray
from ulpcheck.oracles.engine.ball import Ball, Machine
from ulpcheck.oracles.engine.simulation import SUM_NOISES, Step, moved, noise_of
from ulpcheck.oracles.engine.tables import Summing
from ulpcheck.oracles.formats import FLOAT32, Array
from ulpcheck.oracles.rules import sums
from ulpcheck.oracles.rules.sums import Axes, MatrixUnit

# With T the total and S the sum of the magnitudes, P is the larger of these shares of them. The first fits a
# sum in sequence. The second is within the margin of one whose terms are sorted by sign.
OF_THE_TOTAL, OF_THE_MASS = 1 / 3, 1 / 8


class Measures(NamedTuple):
    mass: Array  # S
    squares: Array  # the terms' sum of squares, where it is needed
    alike: Array  # n q
    lost: Array  # the mass of the terms that are too small
    inexact: Array  # nonzero unless the terms are known to be error-free integers


def _of_terms(m: Machine, a: Ball, axes: Axes, same_terms: bool, **params: Any) -> Measures:
    mass = a.size.sum(axes, keepdims=True)
    alike, lost = _likeness(m, a.size, axes)
    inexact = asarray(not (same_terms and sums.are_integers(a)), float)
    return Measures(mass, np.zeros(()), alike * _count(a.size, axes), lost * mass, inexact)


def _of_products(m: Machine, a: Ball, b: Ball, axes: Axes, same_terms: bool, **params: Any) -> Measures:
    """Two products are alike only if both factors are, and one is too small if either is."""
    mass = sums.contract(a.size, b.size, axes)
    space = np.broadcast_shapes(a.size.shape, b.size.shape)
    (alike_a, lost_a), (alike_b, lost_b) = (_likeness(m, each.size, axes) for each in (a, b))
    is_rounded = _unit_of_terms(m.arithmetic, MatrixUnit(m.arithmetic, **params)) > 0
    squares = sums.contract(a.size**2, b.size**2, axes) if is_rounded else np.zeros(())
    inexact = asarray(not (same_terms and sums.are_integers(a) and sums.are_integers(b)), float)
    alike = np.minimum(alike_a, alike_b) * math.prod(space[axis] for axis in axes)
    return Measures(mass, squares, alike, (lost_a + lost_b) * mass, inexact)


def _count(size: Array, axes: Axes) -> int:
    return math.prod(size.shape[axis] for axis in axes)


def _likeness(m: Machine, size: Array, axes: Axes) -> tuple[Array, Array]:
    """For each sum, q, and the share of its mass that is in terms too small."""
    count, mass = _count(size, axes), size.sum(axes, keepdims=True)
    if count < 2:  # a factor that all the products share
        return np.ones_like(mass), np.zeros_like(mass)
    # In half ulps of a partial sum. Terms that round to the same number of them are alike, or else too small.
    scaled = size * np.where(mass > 0, 2 / (m.arithmetic.accumulator.unit * mass), 0)
    steps = np.rint(scaled)
    pairs = sums.equal_pairs(steps.astype(np.float32) if m.arithmetic.accumulator is FLOAT32 else steps, axes)
    lost = np.sum(scaled, axes, keepdims=True, where=steps == 0) * (m.arithmetic.accumulator.unit / 2)
    return pairs / (count * (count - 1)), lost


def _unit_of_terms(arithmetic: Arithmetic, hardware: MatrixUnit) -> float:
    """The relative error of each product or part, where that is more than the accumulator's."""
    return math.hypot(
        arithmetic.unit if arithmetic.unit > arithmetic.accumulator.unit else 0,
        2 * hardware.cut_to.unit if hardware.cut_to else 0,
        arithmetic.storage.unit if hardware.splits else 0,
    )


def _of_sum(step: Step, totals: Measures, *, count: int, **params: Any) -> Array:
    return _accumulated(step, totals, count, 0.0, 0.0)


def _of_dot(step: Step, t: Measures, *, count: int, **params: Any) -> Array:
    arithmetic, total = step.m.arithmetic, step.y.size
    hardware = MatrixUnit(arithmetic, count, **params)
    for start in step.operands:
        t = t._replace(mass=t.mass + start.size, inexact=t.inexact + (not sums.are_integers(start)))
    unit = _unit_of_terms(arithmetic, hardware)
    # A part of a split sum holds its share of the total, and equal terms round alike.
    scattered = unit * (np.sqrt(t.squares) + total * np.sqrt(t.alike / max(count, 1)))
    if hardware.splits:
        scattered = scattered + arithmetic.storage.unit * total / 2
    # Cutting off errs towards zero: once in each operand of TF32, and in a tensor core at each addition.
    shared = (hardware.cut_to.unit if hardware.cut_to else 0) * total
    if additions := hardware.additions_in_place:
        independent, alike = _of_running_sums(arithmetic.storage.unit, t.squares, total, count, additions)
        scattered, shared = scattered + independent, shared + alike
    if hardware.truncates:
        drift = np.maximum(total, t.mass / math.sqrt(max(count, 1))) / 2
        shared = shared + arithmetic.depth(count) * arithmetic.accumulator.unit * drift
    error = _accumulated(step, t, count + len(step.operands), scattered, shared, is_rounded=bool(unit))
    return np.where(t.mass < arithmetic.storage.overflow, error, np.nan) if hardware.splits else error


def _of_running_sums(
    unit: float, squares: Array, total: Array, count: int, additions: int
) -> tuple[Array, Array]:
    """The rms and the shared error of adding parts in storage.

    A running sum is its share of the total, and a random walk that is tied at both ends. Parts that differ by
    less than one of its roundings are all rounded the same way.
    """
    variance = np.maximum(squares - total**2 / count, 0)
    running = np.sqrt(total**2 / 3 + variance / 6)
    are_alike = variance / additions < (unit * total) ** 2
    return unit / 2 * running * math.sqrt(additions), np.where(are_alike, unit / 4 * total * additions, 0)


def _accumulated(
    step: Step, t: Measures, count: int, rms: Array | float, shared: Array | float, is_rounded: bool = False
) -> Array:
    """With the `rms` and the `shared` error that its terms have of their own."""
    arithmetic, chance, value = step.m.arithmetic, step.chance, moved(step.y)
    accumulator, depth, count = arithmetic.accumulator, arithmetic.depth(count) + 1, max(count, 1)
    each = accumulator.unit * np.maximum(OF_THE_TOTAL * step.y.size, OF_THE_MASS * t.mass)
    underflow = np.where(t.mass > 0, arithmetic.floor_of_sums, 0)
    rms = rms + each * math.sqrt(depth) + underflow * math.sqrt(count)
    # These three are worst cases, which the margin more than restores.
    alike, lost = each * depth * np.sqrt(t.alike / count), t.lost * depth / count
    shared = shared + (alike + lost + np.minimum(underflow * count, t.mass)) / 2

    can_err = (t.inexact > 0) | (t.mass > 2.0**accumulator.precision) | is_rounded
    rms, shared = np.where(can_err, rms, 0), np.where(can_err, shared, 0)
    # Equal sums may err alike or not, so there is some of each: two thirds of the variance, and one third.
    error = chance.scattered(value, 1.75 * rms) + chance.by_position(rms) + chance.shared(value, shared)
    if not arithmetic.working.holds(accumulator):
        most = arithmetic.unit * step.y.size + arithmetic.floor
        error = error + chance.again().rounding(value + error, most)
    fits = (t.mass < accumulator.overflow) & (step.y.size < arithmetic.working.largest / 2)
    return np.where(fits, step.plus(error), np.nan)


@noise_of(sums.running_sum)
def _of_running_sum(step: Step, a: Ball, axis: int) -> Array:
    """A random walk, of which neighbours share most; and in a parallel scan, one of each result's own."""
    if not step.m.arithmetic.well_mixed:
        return step.plus(step.allowed(step.own_bound()))
    rms = step.own_bound() / np.sqrt(np.cumsum(np.ones_like(a.size), axis)) * OF_THE_TOTAL
    return step.plus(step.chance.by_position(2 * rms) + step.chance.shared(moved(step.y), rms))


SUM_NOISES.update({sums.sum: Summing(_of_terms, _of_sum), sums.dot: Summing(_of_products, _of_dot)})
