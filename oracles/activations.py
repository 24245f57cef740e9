"""Activations. docs/operators/layers.md lists the forms that each admits.

Each is written in a form that cannot overflow, so that its bound stays finite over the whole range and a
kernel that does overflow is caught. The bound is then widened to admit the other common forms.
"""

import numpy as np

from ulpcheck.errors import BadValue
from ulpcheck.oracles import functions
from ulpcheck.oracles.bounded import Bounded, step, where, widen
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

# Beyond this the normal distribution's tail is below 1e-197, and its cube still fits in float16.
SATURATED = 30
# torch's default threshold. From here on, softplus's switch to x is a guard and not part of the function.
GUARD = 20
# Of the usual P (Abramowitz and Stegun, 7.1.26) at t = 1: its slope, and the summed sizes of what Horner's
# rule rounds, the coefficients included.
POLYNOMIAL_SLOPE, POLYNOMIAL_ROUNDINGS = 3.5, 12


def relu(input: Bounded) -> Bounded:
    def unless_undefined(g: Ball, x: Ball) -> Array:
        """Kernels that select and kernels that multiply by a mask differ on NaN, and on 0 times infinity."""
        return np.where(np.isnan(x.size) | (~np.isfinite(g.size) & ~(x.value > 0)), np.inf, 0)

    def gradient(g: Bounded, _: Bounded) -> Bounded:
        return g * widen(step(input, 0), unless_undefined, g, input)

    return with_gradient(maximum(input, 0), (input, gradient))


def sigmoid(input: Bounded) -> Bounded:
    y, complement = _logistic(input)

    def gradient(g: Bounded, _: Bounded) -> Bounded:
        kept = saved(y)
        return _chain_rule(g, either(y * complement, kept * (1 - kept)))

    return with_gradient(y, (input, gradient))


def tanh(input: Bounded) -> Bounded:
    y = _tanh(input)

    def gradient(g: Bounded, _: Bounded) -> Bounded:
        high, low = _logistic(2 * input)
        return _chain_rule(g, either(1 - saved(y) ** 2, 4 * high * low))

    return with_gradient(y, (input, gradient))


def softplus(input: Bounded, beta: float = 1.0, threshold: float = 20.0) -> Bounded:
    if not beta:
        raise BadValue("softplus divides by beta, which must not be 0")
    scale = input.scalar(beta)
    z = input * scale
    is_linear, growth = z > input.scalar(threshold), exp(z)
    tail = widen(z.constant(0).expand(z.shape), _beyond_guard, z)
    y = where(is_linear, (z + tail) / scale, log1p(growth) / scale)

    def gradient(g: Bounded, _: Bounded) -> Bounded:
        slope = either(_logistic(z)[0], -expm1(-(saved(y) * scale)))
        through_beta = where(is_linear, 1 + tail, slope) / scale * scale
        return _chain_rule(
            g, through_beta, where(is_linear, 1, 1 + growth).exact() * max(abs(beta), 1 / abs(beta))
        )

    return with_gradient(y, (input, gradient))


def gelu(input: Bounded, approximate: str = "none") -> Bounded:
    x = input
    held, root = minimum(maximum(x, -SATURATED), SATURATED), sqrt(2 / pi(x))
    if approximate == "tanh":
        cubic = x.constant(0.044715)
        odd = _tanh(root * (held + cubic * held**3))
        density, factor = (1 - odd * odd) * root * (1 + 3 * cubic * x * x) * x, x**3
    else:
        gaussian = exp(-0.5 * held * held)
        odd = _or_by_polynomial(erf(held / sqrt(x.constant(2))), gaussian)
        density, factor = gaussian * root * held, x
    y = 0.5 * (x * (1 + odd))
    return with_gradient(y, (x, lambda g, _: _chain_rule(g, 0.5 * (1 + odd + density), factor)))


def silu(input: Bounded) -> Bounded:
    x, (gate, complement) = input, _logistic(input)
    y = x * gate

    def gradient(g: Bounded, _: Bounded) -> Bounded:
        kept = saved(gate)
        return _chain_rule(g, either(gate + saved(y) * complement, kept * (1 + x * (1 - kept))), x)

    return with_gradient(y, (x, gradient))


def _logistic(z: Bounded) -> tuple[Bounded, Bounded]:
    """sigmoid(z) and sigmoid(-z). The smaller may be 0 where 1 / (1 + exp(|z|)) overflows on the way."""
    small = exp(-abs(z))
    total, negative = 1 + small, z < 0
    low, high = widen(small / total, lambda: 1 / z.arithmetic.working.largest), 1 / total
    return where(negative, low, high), where(negative, high, low)


def _tanh(z: Bounded) -> Bounded:
    """Where a fast log need be accurate only absolutely, so need tanh: it may be 2 sigmoid(2z) - 1."""
    arithmetic, contract = z.arithmetic, z.contract
    if not contract.log_absolute_ulps:
        return functions.tanh(z)
    # sigmoid is at most 1, and passes on at most a quarter of the relative error of its exp.
    of_exp = arithmetic.function_error(contract.exp_ulps + contract.exp_ulps_per_unit)
    of_sigmoid = of_exp / 4 + arithmetic.unit + arithmetic.function_error(contract.divide_ulps)
    return widen(functions.tanh(z), lambda: 2 * of_sigmoid)


def _or_by_polynomial(odd: Bounded, gaussian: Bounded) -> Bounded:
    """Only 1 + erf is used, so erf may be 1 - P(t) exp(-z^2) with t = 1 / (1 + pz), which cancels near 0."""
    arithmetic, contract = odd.arithmetic, odd.contract
    of_t = arithmetic.function_error(contract.divide_ulps) + arithmetic.unit
    of_polynomial = POLYNOMIAL_SLOPE * of_t + POLYNOMIAL_ROUNDINGS * arithmetic.unit
    of_method = arithmetic.function_error(contract.special_ulps)
    return widen(odd, lambda gaussian: of_method + gaussian.error + of_polynomial * gaussian.size, gaussian)


def _beyond_guard(z: Ball) -> Array:
    """What softplus exceeds z by, and its slope falls short of 1 by, for a kernel that needs no guard."""
    least = z.numbers.lower(z.value) - z.error
    return np.where(z.numbers.lower(z.value) + z.error >= GUARD, np.exp(-least), 0)


def _chain_rule(g: Bounded, slope: Bounded, factor: Bounded | float = 1) -> Bounded:
    """g * slope, where a kernel may multiply g by the parts of the slope in any order.

    `factor` is the largest part. g times it can overflow, and it magnifies the underflow of the others.
    """
    arithmetic = g.arithmetic

    def reordering(g: Ball, factor: Ball) -> Array:
        # The constants among the parts, such as the 2 / sqrt(pi) of erf's slope, come to less than 4.
        part = 4 * np.maximum(factor.size, 1)
        return np.where(g.reach * part < arithmetic.working.overflow, part * arithmetic.floor, np.inf)

    return widen(g * slope, reordering, g, g.constant(factor))
