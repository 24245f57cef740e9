"""The rules of sums and dot products, long ones above all.

With S the sum of the terms' magnitudes, the rounding error of a sum is the least of these that applies.

* Any order: (n - 1) u S, with no higher-order term (Jeannerod and Rump, 2013).
* A limited depth d: ((1 + u)^d - 1) S.
* Needles. An addition loses no more than its smaller operand. So of k large terms and some small ones,
  k - 1 additions lose u S each, and the others together lose the small terms at most.
* Exact: integers with S <= 2^p add without error in any order.
* Statistical, for well-mixed inputs only: 3 sqrt(sum of c^2) u S, plus the small terms in full, where c
  counts the copies of each distinct term, since equal terms round alike. Measured, not proved.
"""

import math
from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from ulpcheck.oracles.arithmetic import STATISTICAL_SPREAD, Arithmetic
from ulpcheck.oracles.arrays import asarray
from ulpcheck.oracles.engine.ball import NO_ERROR, Ball, Machine
from ulpcheck.oracles.engine.regions import broadcast_shapes
from ulpcheck.oracles.engine.tables import SUM_BOUNDS, Summing, added, define, primitive, without_error
from ulpcheck.oracles.formats import FLOAT16, FLOAT32, Array, Format
from ulpcheck.oracles.rules.rounding import rounding_error, widened

Axes = tuple[int, ...]

# cuBLAS splits only long sums between blocks. On an H200 the shortest seen to be split had 4,096 terms.
SPLIT_FROM = 1024
# Its bfloat16 kernel for small matrices sums parts of 8 terms. Emulated, that matches an H100 bit for bit.
BFLOAT16_SPLIT_FROM = 9
# cuBLASLt may add each part to the stored result. It is taken to make no more parts, and none shorter.
MOST_PARTS, SHORTEST_PART = 32, 128
# The most that one step of a tensor core aligns together: 16 products of float16, and the running sum.
TENSOR_CORE_TERMS = 17


class Terms(NamedTuple):
    """What the rules need to know of some terms. Each field adds, so a long sum can be read in pieces."""

    carried: Array  # the terms' own errors
    mass: Array  # S
    large: Array  # how many terms are not small
    small: Array  # the mass of the small ones
    inexact: Array  # nonzero unless the terms are known to be error-free integers
    repeats: Array  # sqrt(sum of c^2), or more; infinite where the statistical rule does not hold


class MatrixUnit:
    """What the hardware may do with a product of `count` terms, besides rounding in its accumulator."""

    def __init__(self, arithmetic: Arithmetic, count: int, convolution: bool, blas: bool, **params: Any):
        contract, is_narrow = arithmetic.contract, not arithmetic.storage.holds(FLOAT32)
        self.cut_to = arithmetic.cut_to(convolution)
        # A tensor core aligns its terms to the largest and cuts off, which loses an ulp and not half of one.
        self.truncates = bool(contract.truncating_sums and (self.cut_to or is_narrow))
        # It may be summed in parts, each of which is rounded to a narrow storage format.
        shortest = BFLOAT16_SPLIT_FROM if blas and arithmetic.storage.name == "bfloat16" else SPLIT_FROM
        self.splits = bool(contract.reduced_precision_sums) and is_narrow and count >= shortest
        # So may this many of their running sums, before the result is.
        is_long = self.splits and blas and count >= SPLIT_FROM
        self.additions_in_place = min(count // SHORTEST_PART, MOST_PARTS) - 2 if is_long else 0


def _terms(m: Machine, a: Ball, axes: Axes, same_terms: bool, **params: Any) -> Terms:
    def total(array: Array) -> Array:
        return asarray(array.sum(axes, keepdims=True))

    reach = a.reach
    mass = total(reach)
    is_small = reach <= 2 * m.arithmetic.accumulator.unit * mass
    count = math.prod(reach.shape[axis] for axis in axes)
    large, small = np.full_like(mass, count), np.zeros_like(mass)
    if is_small.any():
        large, small = large - total(is_small), total(reach * is_small)
    mixed = m.arithmetic.statistical and count > STATISTICAL_SPREAD**2 and reach.size > 0
    return Terms(
        np.zeros_like(mass) if a.is_exact else total(a.error),
        mass,
        large,
        small,
        np.asarray(not (same_terms and are_integers(a)), float),
        repeats(m.arithmetic, a.size, axes) if mixed else np.asarray(np.inf),
    )


def _products(m: Machine, a: Ball, b: Ball, axes: Axes, same_terms: bool, **params: Any) -> Terms:
    """The terms of sum(a * b), found by matrix products and never formed one by one."""
    hardware = MatrixUnit(m.arithmetic, **params)
    if hardware.cut_to:
        a, b = _cut(a, hardware.cut_to), _cut(b, hardware.cut_to)
    exact_mass = contract(a.size, b.size, axes)
    carried = np.zeros_like(exact_mass)
    if not a.is_exact:
        carried = carried + contract(a.error, b.reach, axes)
    if not b.is_exact:
        carried = carried + contract(a.size, b.error, axes)
    if hardware.truncates and m.arithmetic.storage is FLOAT16:
        carried = carried + _cut_as_if_normal(m.arithmetic, a, b, axes, exact_mass, params["count"])
    return Terms(
        carried,
        exact_mass + carried,
        _nonzero_products(a.reach != 0, b.reach != 0, axes),
        np.zeros(()),
        np.asarray(not (same_terms and are_integers(a) and are_integers(b)), float),
        np.asarray(np.inf),
    )


def _nonzero_products(a: Array, b: Array, axes: Axes) -> Array:
    if a.all() and b.all():
        return np.asarray(math.prod(broadcast_shapes(a.shape, b.shape)[axis] for axis in axes), float)
    return contract(a * 1.0, b * 1.0, axes)


def _cut_as_if_normal(arithmetic: Arithmetic, a: Ball, b: Ball, axes: Axes, mass: Array, count: int) -> Array:
    """A tensor core aligns a subnormal factor as the least normal number, and cuts each term off there."""
    first, second = (np.where(x.reach > 0, np.maximum(x.size, FLOAT16.smallest_normal), 0) for x in (a, b))
    if (first == a.size).all() and (second == b.size).all():
        return NO_ERROR
    excess = np.maximum(np.nan_to_num(contract(first, second, axes) - mass, posinf=0), 0)
    return asarray(2 * arithmetic.accumulator.unit * min(count + 1, TENSOR_CORE_TERMS) * excess)


def _of_sum(m: Machine, y: Ball, t: Terms, count: int, **params: Any) -> Array:
    accumulator = m.arithmetic.accumulator
    conversion = 0 if accumulator.holds(m.arithmetic.working) else accumulator.unit
    return _finished(m, y, t, count, accumulator.unit, conversion)


def _of_dot(m: Machine, y: Ball, t: Terms, *start: Ball, count: int, **params: Any) -> Array:
    """`start` is a bias: one more term, since a kernel may begin its sum with it."""
    arithmetic, storage, count = m.arithmetic, m.arithmetic.storage, count + len(start)
    hardware = MatrixUnit(arithmetic, count, **params)
    for bias in start:
        inexact, reach = asarray(not are_integers(bias)), bias.reach
        t = added(t, Terms(bias.error, reach, reach != 0, NO_ERROR, inexact, NO_ERROR))
    unit = arithmetic.accumulator.unit * (2 if hardware.truncates else 1)
    error = _finished(m, y, t, count, unit, max(unit, arithmetic.unit))
    if not hardware.splits:
        return error
    # Each part is rounded to storage once, and the parts' magnitudes add up to no more than S.
    in_storage = partial(rounding_error, arithmetic, storage, scale=1, in_range=True)
    parts = in_storage(t.mass) + t.large * storage.smallest / 2
    if additions := hardware.additions_in_place:
        # So is each running sum, which is no more than the terms of one sign, with the errors so far.
        running = ((t.mass + y.size + t.carried) / 2 + error + parts) * (1 + storage.unit) ** additions
        parts = parts + additions * in_storage(running)
    is_exact = (t.inexact == 0) & (t.mass <= 2.0**storage.precision)
    parts = np.where(t.mass < storage.overflow, parts, np.inf)
    return widened(y.with_error(error), np.where(is_exact, 0, parts))


def _dot_product(m: Machine, a: Ball, b: Ball, axes: Axes, **params: Any) -> Array:
    return asarray(contract(a.value, b.value, axes) + m.numbers.lift(np.zeros(())))


# The value of some terms has no error of its own. The whole sum gets that from its totals.
sum = define("sum", lambda m, a, axes, **_: m.numbers.sum(a.value, axes))
dot = define("dot", _dot_product)
SUM_BOUNDS.update({sum: Summing(_terms, _of_sum), dot: Summing(_products, _of_dot)})


def _finished(m: Machine, y: Ball, t: Terms, count: int, unit: float, term_rounding: float) -> Array:
    arithmetic, accumulator = m.arithmetic, m.arithmetic.accumulator
    mass, growth = t.mass * (1 + term_rounding), np.where(t.small > 0, count, 0) * unit
    by_depth = min(max(count - 1, 0) * unit, math.expm1(min(arithmetic.depth(count) * unit, 700))) * mass
    by_needles = np.maximum(t.large - 1, 0) * unit * mass * (1 + growth) + t.small * (1 + 2 * growth)
    by_chance = STATISTICAL_SPREAD * t.repeats * unit * mass + t.small
    rounding = np.fmin(np.fmin(by_depth, by_needles), by_chance) + t.mass * term_rounding

    underflows = count * (2 if term_rounding else 1 if count > 1 and arithmetic.contract.flush_to_zero else 0)
    rounding += np.where(t.large + t.small > 0, underflows * arithmetic.floor_of_sums, 0)
    integers = 2.0 ** min(accumulator.precision, arithmetic.working.precision if term_rounding else 64)
    rounding = np.where((t.inexact == 0) & (t.mass <= integers), 0, rounding)

    return _out_of_the_accumulator(m, y, t.mass, t.carried, rounding)


def _out_of_the_accumulator(m: Machine, y: Ball, mass: Array, carried: Array, rounding: Array) -> Array:
    """The sum may overflow, and is rounded to the working format. A NaN or an infinity is required."""
    arithmetic = m.arithmetic
    error = np.where(mass + rounding < arithmetic.accumulator.overflow, carried + rounding, np.inf)
    y = y.with_error(np.where(~m.numbers.is_finite(y.value) & np.isfinite(carried), 0, error))
    if arithmetic.working.holds(arithmetic.accumulator):
        return y.error
    return widened(y, rounding_error(arithmetic, arithmetic.working, y.reach))


@primitive(lambda m, a, axis: np.cumsum(a.value, axis))
def running_sum(m: Machine, y: Ball, a: Ball, axis: int) -> Array:
    """Each result is a sum of its own, in any order."""
    arithmetic, length = m.arithmetic, a.value.shape[axis]
    unit, mass, carried = arithmetic.accumulator.unit, np.cumsum(a.reach, axis), np.cumsum(a.errors, axis)
    terms = np.cumsum(a.reach != 0, axis)
    additions = np.clip(terms - 1, 0, math.expm1(min(arithmetic.depth(length) * unit, 700)) / unit)
    conversion = not arithmetic.accumulator.holds(arithmetic.working)
    rounding = (additions + conversion) * unit * mass
    rounding = rounding + additions * arithmetic.floor_of_sums
    return _out_of_the_accumulator(m, y, mass, carried, rounding)


@without_error
def total(m: Machine, *operands: Ball, axes: Axes, measure: Callable[..., Array]) -> Array:
    shape = np.broadcast_shapes(*(each.value.shape for each in operands))
    return m.numbers.lift(np.broadcast_to(measure(*operands), shape).sum(axes, keepdims=True))


def are_integers(a: Ball) -> bool:
    return not a.error.any() and bool((a.size == np.rint(a.size)).all())


def _cut(a: Ball, format: Format) -> Ball:
    """A whole ulp, since tensor cores may ignore the low bits and not round them. Rounding may overflow."""
    fits = (format.round(a.size) == a.size) & (a.error == 0)
    if fits.all():
        return a
    lost = np.where(a.reach >= format.overflow, np.inf, format.spacing(a.reach))
    return a.with_error(widened(a, np.where(fits, 0, lost)))


def repeats(arithmetic: Arithmetic, size: Array, axes: Axes) -> Array:
    """sqrt(sum of c^2) for each sum, where c counts the terms that are equal in the accumulator."""
    terms = size.astype(np.float32) if arithmetic.accumulator is FLOAT32 else size
    # A term on its own has c = 1, and zeros add without error.
    alone = np.count_nonzero(asarray(terms, np.float64), axes, keepdims=True)
    return asarray(np.sqrt(alone + equal_pairs(terms, axes)))


def equal_pairs(terms: Array, axes: Axes) -> Array:
    """For each sum, the ordered pairs of its terms that are equal and not zero: the sum of c (c - 1)."""
    shape = [1 if axis in axes else size for axis, size in enumerate(terms.shape)]
    along_last = asarray(np.moveaxis(terms, axes, range(-len(axes), 0)), order="C")
    rows = np.sort(along_last.reshape(math.prod(shape), -1))
    flat, width = rows.ravel(), rows.shape[1]
    is_copy = np.zeros(flat.size + 1, bool, like=flat)
    is_copy[1:-1] = flat[1:] == flat[:-1]
    is_copy[::width] = False
    edges = np.flatnonzero(is_copy[1:] != is_copy[:-1])
    first, last = edges[::2], edges[1::2]
    more = (last - first) * (flat[first] != 0)
    return np.bincount(first // width, more * (more + 1.0), len(rows)).astype(np.float64).reshape(shape)


def contract(a: Array, b: Array, axes: Axes) -> Array:
    """(a * b).sum(axes, keepdims=True), as one batched matrix product."""
    space = broadcast_shapes(a.shape, b.shape)
    kept = [axis for axis in range(len(space)) if axis not in axes]
    batch = [axis for axis in kept if a.shape[axis] == b.shape[axis]]
    rows = [axis for axis in kept if axis not in batch and b.shape[axis] == 1]
    columns = [axis for axis in kept if axis not in batch and axis not in rows]

    def as_matrices(x: Array, own: list[int], absent: list[int]) -> Array:
        spread = tuple(1 if axis in absent else size for axis, size in enumerate(space))
        sizes = [math.prod([space[axis] for axis in group]) for group in (batch, own, axes)]
        x = x if x.shape == spread else np.broadcast_to(x, spread)
        return x.transpose((*batch, *own, *absent, *axes)).reshape(sizes)

    product = as_matrices(a, rows, columns) @ as_matrices(b, columns, rows).swapaxes(1, 2)
    order = [*batch, *rows, *columns, *axes]
    sizes = [1 if axis in axes else space[axis] for axis in order]
    return asarray(product.reshape(sizes).transpose([order.index(axis) for axis in range(len(order))]))
