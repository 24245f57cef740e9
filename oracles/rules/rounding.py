"""Numbers that enter a formula, and the one rule for rounding a result to a narrower format."""

from typing import Any

import numpy as np

from ulpcheck.oracles.arithmetic import Arithmetic
from ulpcheck.oracles.arrays import asarray
from ulpcheck.oracles.engine.ball import NO_ERROR, Ball, Machine
from ulpcheck.oracles.engine.tables import define, primitive, unchanged
from ulpcheck.oracles.formats import FLOAT32, FLOAT64, Array, Format


def rounding_error(
    arithmetic: Arithmetic, format: Format, size: Array, scale: float | None = None, in_range: bool = False
) -> Array:
    """The most that is lost by rounding to `format` a number no larger than `size`: half an ulp.

    With `scale`, it may be some multiple that is rounded: the number times `scale`, say, or a weight before
    it is normalised. Then u times the size is lost, and the multiple must be in range too. With `in_range`,
    a kernel gets no allowance for leaving the format's range.
    """
    if scale is None:
        error, limit = format.rounding_error(size), format.overflow
        if flushed := arithmetic.flushed_in_storage(format):
            error = np.maximum(error, np.minimum(size, flushed))
    else:
        error, limit = format.unit * size, format.overflow / max(scale, 1)
        if not in_range:
            error = error + np.minimum(size, arithmetic.underflow(format) / min(scale, 1))
    fits = in_range or size.max(initial=0) < limit
    return asarray(error if fits else np.where(size < limit, error, np.inf))


@primitive(unchanged)
def round(m: Machine, y: Ball, a: Ball, sharp: bool = False, **how: Any) -> Array:
    """To the node's format. With `sharp`, an exact number has a known error, and zero is near enough."""
    format, reach = m.arithmetic.working, a.reach
    error = rounding_error(m.arithmetic, format, reach, **how)
    if m.arithmetic.contract.is_stochastic:
        error = np.where(reach == 0, 0, 2 * error)
    elif sharp:
        least = reach if a.error.any() else np.fmin(reach, np.abs(format.round(reach) - reach))
        error = np.where(np.isinf(error), error, np.minimum(error, least))
    elif not reach.all():
        error = np.where(reach == 0, 0, error)
    return widened(a, error)


def beyond_nearest(arithmetic: Arithmetic, format: Format, size: Array) -> Array:
    """What a last rounding loses by being stochastic. Half a step is counted if `format` is narrow."""
    return asarray(format.spacing(size) * (1 if format.holds(arithmetic.working) else 1 / 2))


@primitive(unchanged)
def stochastic(m: Machine, y: Ball, a: Ball, *, to: Format) -> Array:
    """A result, before a last rounding that may go to either neighbour."""
    return widened(a, beyond_nearest(m.arithmetic, to, a.reach))


def widened(ball: Ball, extra: Array | float) -> Array:
    """The bound of `ball` with more error. A NaN or infinity that the kernel must produce stays as it is."""
    error = asarray(ball.error + extra)
    if np.isfinite(error.max(initial=0)):
        return error
    return np.where(ball.numbers.is_finite(ball.value), np.where(np.isnan(error), np.inf, error), ball.error)


def _lifted(m: Machine, array: Array, **params: Any) -> Array:
    return m.numbers.lift(array)


def _loading_error(m: Machine, y: Ball, array: Array, source: Format | None) -> Array:
    """A stored number, read into the working format. With no `source` it is an index or a mask, and exact."""
    if source is None:
        return NO_ERROR
    arithmetic = m.arithmetic
    error = NO_ERROR if arithmetic.working.holds(source) else _conversion_error(y.size, arithmetic.working)
    normal = arithmetic.registers.smallest_normal * arithmetic.contract.flush_to_zero
    normal = max(normal, arithmetic.flushed_in_storage(source))
    if source.smallest < normal and not y.size.min(initial=np.inf) >= normal:
        subnormal = y.size < normal
        if (subnormal & (y.size > 0)).any():
            return np.where(subnormal, y.size, error)
    return error


load = define("load", _lifted, _loading_error)


@primitive(_lifted)
def scalar(m: Machine, y: Ball, array: Array) -> Array:
    """A scalar argument, which a kernel may declare as `float` whatever its tensors' format."""
    error = _loading_error(m, y, array, FLOAT64)
    if m.arithmetic.contract.float32_scalars and m.arithmetic.working is not FLOAT32:
        return asarray(error + _conversion_error(y.size, FLOAT32))
    return error


@primitive(lambda m, nearest, exact, error: m.numbers.number(exact).reshape(nearest.shape))
def number(m: Machine, y: Ball, nearest: Array, exact: Any, error: float) -> Array:
    """One of mpmath's numbers, such as pi, with the error of the kernel's own."""
    return asarray(error)


def _conversion_error(size: Array, target: Format) -> Array:
    return np.where(np.isfinite(size), np.abs(size - target.round(size)), 0)
