"""The rule of each elementwise primitive: the error carried in from its operands, plus its own rounding."""

from collections.abc import Callable

import numpy as np

from ulpcheck.oracles.engine.ball import NO_ERROR, Ball, Machine
from ulpcheck.oracles.formats import FLOAT32, FLOAT64, Array, Format


def load(m: Machine, array: Array, source: Format) -> Ball:
    """A stored number, read into the working format."""
    ball = Ball(m.numbers, m.numbers.lift(array))
    if not m.arithmetic.working.holds(source):
        ball = ball.with_error(_conversion_error(ball.size, m.arithmetic.working))
    normal = m.arithmetic.registers.smallest_normal
    if m.arithmetic.contract.flush_to_zero and source.smallest < normal and not _least(array) >= normal:
        subnormal = ball.size < normal
        if ball.size[subnormal].any():
            return ball.with_error(np.where(subnormal, ball.size, ball.error))
    return ball


def load_scalar(m: Machine, array: Array) -> Ball:
    """A scalar argument, which a kernel may declare as `float` whatever its tensors' format."""
    ball = load(m, array, FLOAT64)
    if m.arithmetic.contract.float32_scalars and m.arithmetic.working is not FLOAT32:
        return ball.with_error(ball.error + _conversion_error(ball.size, FLOAT32))
    return ball


def store(m: Machine, a: Ball, target: Format) -> Ball:
    """One rounding to `target`."""
    reach = a.reach
    error = np.where(reach < target.overflow, a.error + target.rounding_error(reach), np.inf)
    return a.with_error(error if np.isfinite(reach).all() else _unless_special(a, error))


def add(m: Machine, a: Ball, b: Ball) -> Ball:
    return _rounded(m, a.value + b.value, _plus(a.error, b.error), (a, b))


def subtract(m: Machine, a: Ball, b: Ball) -> Ball:
    return _rounded(m, a.value - b.value, _plus(a.error, b.error), (a, b))


def multiply(m: Machine, a: Ball, b: Ball) -> Ball:
    if a.value.size < b.value.size:
        a, b = b, a  # `reach` is an extra pass, so take the smaller operand's
    from_a = NO_ERROR if a.is_exact else a.error * b.reach
    from_b = NO_ERROR if b.is_exact else b.error * a.size
    return _rounded(m, a.value * b.value, _plus(from_a, from_b), (a, b), needs_signs=True)


def divide(m: Machine, a: Ball, b: Ball) -> Ball:
    """Also admits a * (1/b), where the reciprocal can underflow or overflow."""
    value = m.numbers.apply("divide", a.value, b.value)
    size = m.numbers.size(value)
    least = np.maximum(b.size - b.error, 0)
    # A reciprocal that underflows is off by `floor`, or by all of itself.
    lost = np.where(
        least * m.arithmetic.floor > m.arithmetic.unit**2, np.fmin(m.arithmetic.floor * least, 1), 0
    )
    slope = np.where(least * m.arithmetic.working.largest > 1, b.error / least + lost, np.inf)
    carried = size * slope if a.is_exact else size * slope + a.error / least
    relative = m.arithmetic.function_error(m.arithmetic.contract.divide_ulps)
    if not b.size.all():  # the sign of x/0 is that of a zero, which mpmath does not keep
        b = b.with_error(np.where((b.value == 0) & (a.value != 0), np.inf, b.error))
    return _rounded(m, value, carried, (a, b), relative, size, True, lambda: b.value == 0)


def exp(m: Machine, a: Ball) -> Ball:
    contract = m.arithmetic.contract
    value = m.numbers.apply("exp", a.value)
    # A fast exp is exp2(x * log2(e)), so its growing error is an error in the argument.
    growth = 2 * contract.exp_ulps_per_unit * m.arithmetic.registers.unit
    shift = _plus(a.error, a.size * growth if growth else NO_ERROR)
    return _rounded(
        m, value, _exp_error(m, a, shift, value), (a,), m.arithmetic.function_error(contract.exp_ulps)
    )


def expm1(m: Machine, a: Ball) -> Ball:
    carried = _exp_error(m, a, a.error, m.numbers.apply("exp", a.value))
    return _special(m, "expm1", a, carried)


def log(m: Machine, a: Ball) -> Ball:
    contract = m.arithmetic.contract
    absolute = 2 * contract.log_absolute_ulps * m.arithmetic.registers.unit
    carried = _log_error(a.error, a.size) + absolute
    relative = m.arithmetic.function_error(contract.log_ulps)
    value = m.numbers.apply("log", a.value)
    return _rounded(m, value, carried, (a,), relative, needs_signs=True, singular=lambda: a.value <= 0)


def log1p(m: Machine, a: Ball) -> Ball:
    return _special(m, "log1p", a, _log_error(a.error, m.numbers.size(1 + a.value)))


def sqrt(m: Machine, a: Ball) -> Ball:
    """An argument that rounding may have made negative is taken as clamped at zero."""
    value = m.numbers.apply("sqrt", a.value)
    size = m.numbers.size(value)
    carried = NO_ERROR
    if not a.is_exact:
        least = np.sqrt(np.maximum(a.size - a.error, 0))
        carried = np.fmin(a.error / (size + least), np.sqrt(a.error))
    relative = m.arithmetic.function_error(m.arithmetic.contract.sqrt_ulps)
    return _rounded(m, value, carried, (a,), relative, size, True, lambda: a.value < 0)


def tanh(m: Machine, a: Ball) -> Ball:
    nearest_zero = np.maximum(a.size - a.error, 0)
    return _special(m, "tanh", a, a.error / np.cosh(nearest_zero) ** 2)


def erf(m: Machine, a: Ball) -> Ball:
    """Its ulps are also ulps of 1: vectorised kernels, torch's among them, compute it as 1 - erfc."""
    nearest_zero = np.maximum(a.size - a.error, 0)
    absolute = 2 * m.arithmetic.contract.special_ulps * m.arithmetic.registers.unit
    return _special(m, "erf", a, a.error * (2 / np.sqrt(np.pi)) * np.exp(-(nearest_zero**2)) + absolute)


def negate(m: Machine, a: Ball) -> Ball:
    return Ball(m.numbers, -a.value, a.error)


def absolute(m: Machine, a: Ball) -> Ball:
    return Ball(m.numbers, np.abs(a.value), a.error)


def widened(ball: Ball, extra: Array | float) -> Ball:
    """`ball` with more error. A NaN or infinity that the kernel must produce stays as it is."""
    error = np.asarray(ball.error + extra)
    if np.isfinite(error.max(initial=0)):
        return ball.with_error(error)
    return ball.with_error(_unless_special(ball, np.where(np.isnan(error), np.inf, error)))


def _least(array: Array) -> float:
    return float(np.abs(array).min()) if array.size else np.inf


def _unless_special(ball: Ball, error: Array) -> Array:
    return np.where(ball.numbers.is_finite(ball.value), error, ball.error)


def _plus(a: Array, b: Array) -> Array:
    return b if a is NO_ERROR else a if b is NO_ERROR else a + b


def _conversion_error(size: Array, target: Format) -> Array:
    return np.where(np.isfinite(size), np.abs(size - target.round(size)), 0)


def _exp_error(m: Machine, a: Ball, shift: Array, exact: Array) -> Array:
    """exp(a + shift) - exp(a), safe where the first factor underflows and the second overflows."""
    if shift.max(initial=0) <= 2.0**-10:
        return np.asarray(m.numbers.lower(exact) * (shift * (1 + 2.0**-10)))  # at least expm1(shift)
    return np.asarray(np.exp(m.numbers.lower(a.value) + shift) * -np.expm1(-shift))


def _log_error(error: Array, size: Array) -> Array:
    return np.asarray(-np.log1p(-np.fmin(error / size, 1)))


def _special(m: Machine, function: str, a: Ball, carried: Array) -> Ball:
    relative = m.arithmetic.function_error(m.arithmetic.contract.special_ulps)
    return _rounded(m, m.numbers.apply(function, a.value), carried, (a,), relative)


def _rounded(
    m: Machine,
    value: Array,
    carried: Array,
    operands: tuple[Ball, ...],
    relative: float | None = None,
    size: Array | None = None,
    needs_signs: bool = False,
    singular: Callable[[], Array] | None = None,
) -> Ball:
    """The standard model with underflow: fl(x) = x(1 + d) + t, |d| <= `relative`, |t| <= the floor.

    `singular` marks poles and arguments outside the domain. With `needs_signs`, a NaN or infinity is
    certain only where the sign of every operand is.
    """
    arithmetic = m.arithmetic
    relative = arithmetic.unit if relative is None else relative
    floor = max(arithmetic.floor, relative * arithmetic.working.smallest_normal)  # an ulp stops shrinking
    size = m.numbers.size(value) if size is None else size
    error = size * relative
    if np.size(carried) < size.size:  # a row's or a constant's, so it is cheap to scale
        error += carried * (1 + relative) + floor
    else:
        error += carried * (1 + relative)
        error += floor
    limit = arithmetic.working.overflow / (1 + max(relative - arithmetic.unit, 0))
    if error.max(initial=0) < limit * relative:  # the error is at least `relative` of the reach
        return Ball(m.numbers, value, error, size)

    reach = _plus(size, carried)
    special = np.False_ if singular is None else singular()
    certain, has_nan = np.True_, np.False_
    for operand in operands:
        known = np.isfinite(operand.error)
        special = special | ~m.numbers.is_finite(operand.value)
        has_nan = has_nan | (known & np.isnan(operand.size))
        certain = certain & ((operand.error < operand.size) | (operand.error == 0) if needs_signs else known)
    limit_error = np.where(np.isfinite(size), size * relative + floor, 0)  # as of exp(-inf)
    error = np.where(has_nan | (special & certain), limit_error, np.where(reach < limit, error, np.inf))
    return Ball(m.numbers, value, error, size)
