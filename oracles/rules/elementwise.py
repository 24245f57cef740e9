"""The rule of each elementwise primitive: the error carried in from its operands, plus its own rounding.

The decorator has the exact value. The function has the bound, given that value as `y`.
"""

from collections.abc import Callable

import numpy as np

from ulpcheck.oracles.arrays import asarray
from ulpcheck.oracles.engine.ball import NO_ERROR, Ball, Machine, sum_of_errors
from ulpcheck.oracles.engine.tables import Primitive, Rule, define, primitive
from ulpcheck.oracles.formats import Array

# Those that a kernel approximates, to within some ulps.
FUNCTIONS: list[Primitive] = []


def _function(bound: Rule, name: str = "") -> Primitive:
    """The primitive whose value is numpy's function of that name, by default the decorated one's."""
    name = name or bound.__name__
    FUNCTIONS.append(define(name, lambda m, *given: m.numbers.apply(name, *(x.value for x in given)), bound))
    return FUNCTIONS[-1]


def _added(m: Machine, y: Ball, a: Ball, b: Ball) -> Array:
    """Exact numbers that cancel give exactly zero, so that a pole such as log(1 - 1) is certain."""
    carried = sum_of_errors(a.error, b.error)
    error = _rounded(m, y, carried, (a, b))
    may_cancel = (a.is_exact or b.is_exact) and not y.size.all()
    return np.where(y.size + carried == 0, 0, error) if may_cancel else error


add = define("add", lambda m, a, b: a.value + b.value, _added)
subtract = define("subtract", lambda m, a, b: a.value - b.value, _added)
negate = define("negate", lambda m, a: -a.value, lambda m, y, a: a.error)
absolute = define("absolute", lambda m, a: np.abs(a.value), lambda m, y, a: a.error)


@primitive(lambda m, a, b, **_: a.value * b.value)
def multiply(m: Machine, y: Ball, a: Ball, b: Ball, may_skip_zeros: bool = False) -> Array:
    """With `may_skip_zeros`, zero times an infinity or a NaN is not judged."""
    if a.value.size < b.value.size:
        a, b = b, a  # `reach` is an extra pass, so take the smaller operand's
    from_a = NO_ERROR if a.is_exact else a.error * b.reach
    from_b = NO_ERROR if b.is_exact else b.error * a.size
    error = _rounded(m, y, sum_of_errors(from_a, from_b), (a, b), needs_signs=True)
    if may_skip_zeros and np.isnan(y.size.max(initial=0)):
        return np.where(np.isnan(y.size) & ((a.size == 0) | (b.size == 0)), np.inf, error)
    return error


@_function
def divide(m: Machine, y: Ball, a: Ball, b: Ball) -> Array:
    """Also admits a * (1/b), where the reciprocal can underflow or overflow."""
    least = np.maximum(b.size - b.error, 0)
    # A reciprocal that underflows is off by `floor`, or by all of itself.
    share = least * m.arithmetic.floor
    lost = np.where(share > m.arithmetic.unit**2, np.fmin(share, 1), 0)
    slope = np.where(least * m.arithmetic.working.largest > 1, b.error / least + lost, np.inf)
    carried = y.size * slope if a.is_exact else y.size * slope + a.error / least
    if not b.size.all():  # the sign of x/0 is that of a zero, which mpmath does not keep
        b = b.expanded(y.value.shape).with_error(np.where((b.value == 0) & (a.value != 0), np.inf, b.error))
    return _rounded(m, y, carried, (a, b), m.arithmetic.contract.divide_ulps, True, lambda: b.value == 0)


@_function
def exp(m: Machine, y: Ball, a: Ball) -> Array:
    contract = m.arithmetic.contract
    # A fast exp is exp2(x * log2(e)), so its growing error is an error in the argument.
    growth = 2 * contract.exp_ulps_per_unit * m.arithmetic.registers.unit
    shift = sum_of_errors(a.error, a.size * growth if growth else NO_ERROR)
    return _rounded(m, y, _exp_error(m, a, shift, y.value), (a,), contract.exp_ulps)


@_function
def expm1(m: Machine, y: Ball, a: Ball) -> Array:
    return _special(m, y, a, _exp_error(m, a, a.error, m.numbers.apply("exp", a.value)))


@_function
def log(m: Machine, y: Ball, a: Ball) -> Array:
    contract = m.arithmetic.contract
    absolute = 2 * contract.log_absolute_ulps * m.arithmetic.registers.unit
    carried = _log_error(a.error, a.size) + absolute
    return _rounded(m, y, carried, (a,), contract.log_ulps, True, lambda: a.value <= 0)


@_function
def log1p(m: Machine, y: Ball, a: Ball) -> Array:
    return _special(m, y, a, _log_error(a.error, m.numbers.size(1 + a.value)))


@_function
def sqrt(m: Machine, y: Ball, a: Ball) -> Array:
    """An argument that rounding may have made negative is taken as clamped at zero."""
    carried = NO_ERROR
    if not a.is_exact:
        least = np.sqrt(np.maximum(a.size - a.error, 0))
        carried = np.fmin(a.error / (y.size + least), np.sqrt(a.error))
    return _rounded(m, y, carried, (a,), m.arithmetic.contract.sqrt_ulps, True, lambda: a.value < 0)


@_function
def tanh(m: Machine, y: Ball, a: Ball) -> Array:
    nearest_zero = np.maximum(a.size - a.error, 0)
    return _special(m, y, a, a.error / np.cosh(nearest_zero) ** 2)


@_function
def erf(m: Machine, y: Ball, a: Ball) -> Array:
    """Its ulps are also ulps of 1: vectorised kernels, torch's among them, compute it as 1 - erfc."""
    nearest_zero = np.maximum(a.size - a.error, 0)
    absolute = 2 * m.arithmetic.contract.special_ulps * m.arithmetic.registers.unit
    return _special(m, y, a, a.error * (2 / np.sqrt(np.pi)) * np.exp(-(nearest_zero**2)) + absolute)


def _wave(m: Machine, y: Ball, a: Ball) -> Array:
    """A fast one is accurate only absolutely, as a fast log is, and rounds x / 2 pi, as a fast exp does."""
    contract, ulp = m.arithmetic.contract, 2 * m.arithmetic.registers.unit
    shift = a.error + a.size * (contract.exp_ulps_per_unit * ulp)
    slope = np.sqrt(np.maximum(1 - y.size**2, 0) + 2.0**-50)
    moved = np.where(np.isinf(shift), np.inf, np.minimum(shift * (slope + shift / 2), 2))
    absolute = (contract.log_absolute_ulps + contract.special_ulps) * ulp if contract.log_absolute_ulps else 0
    return _special(m, y, a, moved + absolute)


sin, cos = _function(_wave, "sin"), _function(_wave, "cos")


@_function
def arctan2(m: Machine, y: Ball, a: Ball, b: Ball) -> Array:
    """A point that moves by d turns by asin(d / r) at most, unless it may cross the cut or reach zero."""
    turned = np.arcsin(np.minimum((a.error + b.error) / np.hypot(a.size, b.size), 1))
    least = np.maximum(b.size - b.error, 0)
    across = a.error / least + (b.error / least) * (a.size / least)
    may_jump = (a.size <= a.error) & (m.numbers.lower(b.value) <= b.error)
    carried = np.where(may_jump | ~(turned < 1), 2 * np.pi, np.fmin(turned, across))
    carried = np.where(np.isinf(a.error + b.error), np.inf, carried)
    return _rounded(m, y, carried, (a, b), m.arithmetic.contract.special_ulps)


@_function
def power(m: Machine, y: Ball, a: Ball, b: Ball) -> Array:
    """Of a base that is not negative. It may be exp(b log(a)), with each function's own error."""
    arithmetic, contract = m.arithmetic, m.arithmetic.contract
    ulp, exponent = 2 * arithmetic.registers.unit, m.numbers.lower(b.value)
    logarithm, moved = np.abs(np.log(a.size)), _log_error(a.error, a.size)
    of_log = logarithm * (contract.log_ulps + contract.exp_ulps_per_unit + 1) + contract.log_absolute_ulps
    shift = b.reach * (moved + of_log * ulp) + b.error * logarithm
    lowest = exponent - b.error
    from_zero = np.where(lowest > 0, 2 * np.maximum(a.reach**lowest, a.reach**b.reach), np.inf)
    carried = np.where(a.size > 2 * a.error, y.size * np.expm1(shift), from_zero)
    carried = np.where(b.reach == 0, 0, np.where(np.isnan(carried), np.inf, carried))
    is_pole = (a.reach == 0) & (exponent < 0)
    return _rounded(m, y, carried, (a, b), contract.exp_ulps, singular=lambda: is_pole)


def _staircase(name: str) -> Primitive:
    """numpy's function of that name. It does not round, but an error in `a` can carry it over a step."""

    def bound(m: Machine, y: Ball, a: Ball) -> Array:
        if a.is_exact:
            return NO_ERROR
        ends = (m.numbers.apply(name, a.value + way * a.error) for way in (-1, 1))
        steps = np.maximum(*(m.numbers.size(end - y.value) for end in ends))
        return np.where(np.isnan(steps), a.error, steps)

    return define(name, lambda m, a: m.numbers.apply(name, a.value), bound)


floor, trunc, rint = map(_staircase, ("floor", "trunc", "rint"))


def _exp_error(m: Machine, a: Ball, shift: Array, exact: Array) -> Array:
    """exp(a + shift) - exp(a), safe where the first factor underflows and the second overflows."""
    if shift.max(initial=0) <= 2.0**-10:
        return asarray(m.numbers.lower(exact) * (shift * (1 + 2.0**-10)))  # at least expm1(shift)
    return asarray(np.exp(m.numbers.lower(a.value) + shift) * -np.expm1(-shift))


def _log_error(error: Array, size: Array) -> Array:
    return asarray(-np.log1p(-np.fmin(error / size, 1)))


def _special(m: Machine, y: Ball, a: Ball, carried: Array) -> Array:
    return _rounded(m, y, carried, (a,), m.arithmetic.contract.special_ulps)


def _rounded(
    m: Machine,
    y: Ball,
    carried: Array,
    operands: tuple[Ball, ...],
    ulps: float | None = None,
    needs_signs: bool = False,
    singular: Callable[[], Array] | None = None,
) -> Array:
    """The standard model with underflow: fl(x) = x(1 + d) + t, with t within the floor.

    d is one rounding, or a function's `ulps`. `singular` marks poles and arguments outside the domain. With
    `needs_signs`, a NaN or infinity is certain only where the sign of every operand is.
    """
    arithmetic = m.arithmetic
    relative = arithmetic.unit if ulps is None else arithmetic.function_error(ulps)
    floor = max(arithmetic.floor, relative * arithmetic.working.smallest_normal)  # an ulp stops shrinking
    size = y.size
    error = size * relative
    error += carried * (1 + relative) + floor
    limit = arithmetic.working.overflow / (1 + max(relative - arithmetic.unit, 0))
    if error.max(initial=0) < limit * relative:  # the error is at least `relative` of the reach
        return asarray(error)

    reach = sum_of_errors(size, carried)
    special = np.False_ if singular is None else singular()
    certain, has_nan = asarray(True), asarray(False)
    for operand in operands:
        known = np.isfinite(operand.error)
        special = special | ~m.numbers.is_finite(operand.value)
        has_nan = has_nan | (known & np.isnan(operand.size))
        certain = certain & ((operand.error < operand.size) | (operand.error == 0) if needs_signs else known)
    limit_error = np.where(np.isfinite(size), size * relative + floor, 0)  # as of exp(-inf)
    return np.where(has_nan | (special & certain), limit_error, np.where(reach < limit, error, np.inf))
