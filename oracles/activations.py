"""Activations. notebooks/activations.ipynb derives the allowances.

Each is written in a form that cannot overflow, so that its bound stays finite over the whole range and a
kernel that does overflow is caught. Allowances then admit the other common forms.
A gradient may come from the input, or from the output as it was stored.

* relu admits any slope from 0 to 1 at 0. It catches x * (x > 0), which is NaN at -inf.
* sigmoid admits 1 / (1 + exp(-x)), and the form that is split by sign. It catches exp(x) / (1 + exp(x)), a
  clamped input, and (1 + tanh(x / 2)) / 2, which loses small results.
* tanh admits 2 * sigmoid(2 * x) - 1, unless the contract has log_absolute_ulps=0, as `strict` does. It
  catches a quotient of exponentials that overflow.
* softplus admits log1p(exp(z)) and max(z, 0) + log1p(exp(-abs(z))), with z = beta * x. It catches
  log(1 + exp(z)), a threshold that ignores beta, and autograd through that maximum, whose slope at 0 is 1.
* gelu admits 1 + erf and 1 + tanh although they cancel, and erf by the usual polynomial. It catches one
  approximation in place of the other, and 0.0447 for 0.044715.
* silu admits a product or a quotient. It catches a sigmoid that is recovered as y / x.
"""

import numpy as np

from ulpcheck.errors import BadValue
from ulpcheck.oracles import functions
from ulpcheck.oracles.arithmetic import Arithmetic
from ulpcheck.oracles.arrays import asarray
from ulpcheck.oracles.bounded import Bounded, shared, step, where
from ulpcheck.oracles.engine.ball import Ball
from ulpcheck.oracles.formats import Array
from ulpcheck.oracles.functions import (
    either,
    erf,
    exp,
    expm1,
    log1p,
    maximum,
    minimum,
    pi,
    saved,
    sqrt,
    with_gradient,
)
from ulpcheck.oracles.rules.allowances import allowance, range_error

# Beyond this the normal distribution's tail is below 1e-197, and its cube still fits in float16.
SATURATED = 30
# torch's default threshold. From here on, softplus's switch to x is a guard and not part of the function.
GUARD = 20
# erf is often computed from a polynomial P(t) (Abramowitz and Stegun, 7.1.26), which errs most at t = 1.
# These are its slope there, and the total size of the numbers that are rounded in evaluating it.
POLYNOMIAL_SLOPE, POLYNOMIAL_ROUNDINGS = 3.5, 12


def relu(input: Bounded) -> Bounded:
    def gradient(g: Bounded, _: Bounded) -> Bounded:
        return shared(g, step(input, 0).admitting(selected_or_masked, g, input))

    return with_gradient(maximum(input, 0), (input, gradient))


def sigmoid(input: Bounded) -> Bounded:
    y, complement = _logistic(input)
    kept = saved(y)
    return _with_slope(y, input, either(y * complement, from_saved_output=kept * (1 - kept)))


def tanh(input: Bounded) -> Bounded:
    y, (high, low) = functions.tanh(input).admitting(tanh_by_sigmoid), _logistic(2 * input)
    return _with_slope(y, input, either(1 - saved(y) ** 2, by_sigmoids=4 * high * low))


def softplus(input: Bounded, beta: float = 1.0, threshold: float = 20.0) -> Bounded:
    if not beta:
        raise BadValue("softplus divides by beta, which must not be 0")
    scale = input.scalar(beta)
    z = input * scale
    is_linear, growth = z > input.scalar(threshold), exp(z)
    tail = z.constant(0).expand(z.shape).admitting(without_a_guard, z)
    y = where(is_linear, (z + tail) / scale, log1p(growth) / scale)
    slope = either(_logistic(z)[0], from_saved_output=-expm1(-(saved(y) * scale)))
    largest = where(is_linear, 1, 1 + growth).exact() * max(abs(beta), 1 / abs(beta))
    return _with_slope(y, input, where(is_linear, 1 + tail, slope) / scale * scale, largest)


def gelu(input: Bounded, approximate: str = "none") -> Bounded:
    x = input
    held, root = minimum(maximum(x, -SATURATED), SATURATED), sqrt(2 / pi(x))
    if approximate == "tanh":
        cubic = x.constant(0.044715)
        odd = functions.tanh(root * (held + cubic * held**3)).admitting(tanh_by_sigmoid)
        density, factor = (1 - odd * odd) * root * (1 + 3 * cubic * x * x) * x, x**3
    else:
        gaussian = exp(-0.5 * held * held)
        odd = erf(held / sqrt(x.constant(2))).admitting(erf_by_polynomial, gaussian)
        density, factor = gaussian * root * held, x
    return _with_slope(0.5 * (x * (1 + odd)), x, 0.5 * (1 + odd + density), factor)


def silu(input: Bounded) -> Bounded:
    x, (gate, complement) = input, _logistic(input)
    y, kept = x * gate, saved(gate)
    slope = either(gate + saved(y) * complement, from_saved_gate=kept * (1 + x * (1 - kept)))
    return _with_slope(y, x, slope, x)


def _logistic(z: Bounded) -> tuple[Bounded, Bounded]:
    """sigmoid(z) and sigmoid(-z)."""
    small = exp(-abs(z))
    total, negative = 1 + small, z < 0
    low, high = (small / total).admitting(overflow_to_zero), 1 / total
    return where(negative, low, high), where(negative, high, low)


def _with_slope(y: Bounded, x: Bounded, slope: Bounded, factor: Bounded | float = 1) -> Bounded:
    """A kernel may multiply the gradient by the slope's parts, of which `factor` is the largest."""
    return with_gradient(y, (x, lambda g, _: (g * slope).admitting(slope_in_any_order, g, factor)))


@allowance
def slope_in_any_order(arithmetic: Arithmetic, own: Ball, g: Ball, factor: Ball) -> Array:
    """The rule for a product already lets g magnify an underflow, so here g counts only for overflow."""
    # The constants among the parts, such as the 2 / sqrt(pi) of erf's slope, come to less than 4.
    return range_error(arithmetic, [4, factor.size], 1, headroom=g.reach)


@allowance
def selected_or_masked(arithmetic: Arithmetic, slope: Ball, g: Ball, x: Ball) -> Array:
    """Kernels that select and kernels that multiply by a mask differ on NaN, and on 0 times infinity."""
    is_open = ~np.isfinite(g.size) & ~(x.value > 0) & (not arithmetic.selects)
    return np.where(np.isnan(x.size) | is_open, np.inf, 0)


@allowance
def overflow_to_zero(arithmetic: Arithmetic, own: Ball) -> float:
    """1 / (1 + exp(|z|)) is 0 where the exp overflows."""
    return 1 / arithmetic.working.largest


@allowance
def tanh_by_sigmoid(arithmetic: Arithmetic, own: Ball) -> float:
    """2 sigmoid(2z) - 1. A sigmoid is below 1, and passes on at most a quarter of its exp's error."""
    contract = arithmetic.contract
    if not contract.log_absolute_ulps:  # tanh may lose its small results only where log may
        return 0
    of_exp = arithmetic.function_error(contract.exp_ulps + contract.exp_ulps_per_unit)
    return 2 * (of_exp / 4 + arithmetic.unit + arithmetic.division)


@allowance
def erf_by_polynomial(arithmetic: Arithmetic, own: Ball, gaussian: Ball) -> Array:
    """Only 1 + erf is used, so erf may be 1 - P(t) exp(-z^2) with t = 1 / (1 + pz), which cancels near 0."""
    of_t = arithmetic.division + arithmetic.unit
    of_polynomial = POLYNOMIAL_SLOPE * of_t + POLYNOMIAL_ROUNDINGS * arithmetic.unit
    of_method = arithmetic.function_error(arithmetic.contract.special_ulps)
    return asarray(of_method + gaussian.error + of_polynomial * gaussian.size)


@allowance
def without_a_guard(arithmetic: Arithmetic, own: Ball, z: Ball) -> Array:
    """A kernel that never switches to z differs from one that does by up to exp(-z), in its slope too."""
    least = z.numbers.lower(z.value) - z.error
    return np.where(z.numbers.lower(z.value) + z.error >= GUARD, np.exp(-least), 0)
