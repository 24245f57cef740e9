"""AdamW's coefficients: exact values, and how far a kernel's own can be. Derived in notebooks/adamw.ipynb.

They are worked out apart from the tensors because kernels form them in another format, often on the host.
In both modes the step is step_size * m / (sqrt(v) + epsilon), and decay multiplies by `kept`.
"""

import math
from functools import lru_cache
from typing import Any, NamedTuple

import numpy as np

from ulpcheck.oracles.arithmetic import Arithmetic
from ulpcheck.oracles.arrays import asarray
from ulpcheck.oracles.bounded import Bounded
from ulpcheck.oracles.engine.ball import Ball, Machine
from ulpcheck.oracles.engine.numbers import MP
from ulpcheck.oracles.engine.tables import primitive
from ulpcheck.oracles.formats import FLOAT32, FLOAT64, Array
from ulpcheck.oracles.functions import number

# The operations that the longest form in use, torch's capturable one, makes beyond those of the formula.
MORE_DIVISIONS, MORE_ROUNDINGS = 4, 3
# A lerp rounds its weight, the difference and their product.
LERP_ROUNDINGS = 3
# lr*weight_decay*w is rounded twice as a product, and once more if it is first added to the step.
DECAY_ROUNDINGS = 3


class Correction(NamedTuple):
    exact: Any  # in mpmath
    off: float  # the relative error of its reciprocal


@lru_cache(maxsize=256)
def correction(beta: float, step: int, arithmetic: Arithmetic) -> Correction:
    """1 - beta**step, formed by pow or as exp(step * log(beta))."""
    if not beta:
        return Correction(MP.one, 0.0)
    contract, power = arithmetic.contract, MP.mpf(beta) ** step
    ulp = 2 * _scalar_unit(power, arithmetic)
    # The logarithm's own error, the step's conversion and the product, and a fast exp's growing error.
    log_ulps = -math.log(beta) * (contract.log_ulps + 1 + contract.exp_ulps_per_unit)
    each_step = _narrowing(beta, arithmetic) + ulp * (log_ulps + contract.log_absolute_ulps)
    off = power * MP.expm1(step * each_step + ulp * contract.exp_ulps)
    return Correction(1 - power, _inverse(float((off + _from_one(power, arithmetic)) / (1 - power))))


def step_size(like: Bounded, lr: float, c1: Correction, c2: Correction) -> Bounded:
    arithmetic = like.arithmetic
    more = MORE_DIVISIONS * arithmetic.division
    off = _narrowing(lr, arithmetic) + c1.off + _of_root(c2, arithmetic) + more
    underflow = arithmetic.floor / float(c1.exact)
    return _scalar(like, lr * MP.sqrt(c2.exact) / c1.exact, off + MORE_ROUNDINGS * arithmetic.unit, underflow)


def epsilon(like: Bounded, eps: float, c2: Correction | None) -> Bounded:
    """Mode 0's stands beside sqrt(v)/sqrt(c2), so here it is scaled by sqrt(c2)."""
    root, off = (MP.sqrt(c2.exact), _of_root(c2, like.arithmetic)) if c2 else (MP.one, 0.0)
    return _scalar(like, eps * root, _narrowing(eps, like.arithmetic) + off)


def kept(like: Bounded, lr: float, weight_decay: float) -> Bounded:
    arithmetic, decay = like.arithmetic, MP.mpf(lr) * weight_decay
    given = _narrowing(lr, arithmetic) + _narrowing(weight_decay, arithmetic)
    off = _compounded(given + DECAY_ROUNDINGS * arithmetic.unit) + arithmetic.unit
    return _scalar(like, 1 - decay, 0.0, float(decay) * off + _from_one(decay, arithmetic))


def reciprocal(like: Bounded, scale: float) -> Bounded:
    off = _inverse(_narrowing(scale, like.arithmetic)) + like.arithmetic.division
    return _scalar(like, 1 / MP.mpf(scale), off)


def _averaged(m: Machine, old: Ball, new: Ball, beta: float) -> Array:
    return asarray(old.value * m.numbers.number(MP.mpf(beta)) + new.value * m.numbers.number(MP.one - beta))


@primitive(_averaged)
def average(m: Machine, y: Ball, old: Ball, new: Ball, beta: float) -> Array:
    """beta*old + (1 - beta)*new, as written or as a lerp, which rounds the difference of the two."""
    arithmetic, unit, limit = m.arithmetic, m.arithmetic.unit, m.arithmetic.working.largest
    off = beta * _narrowing(beta, arithmetic) + _from_one(MP.mpf(beta), arithmetic)
    # old + (1 - beta) * (new - old) scales its difference down, and so its error. new + beta * (old - new)
    # cancels about as badly as 1 - beta does in float32, so only `float32_scalars` admits it.
    lerp = _compounded(LERP_ROUNDINGS * unit) * (1 - beta)
    if arithmetic.contract.float32_scalars:
        lerp = max(lerp, _compounded(LERP_ROUNDINGS * arithmetic.registers.unit))
    error: Any = (LERP_ROUNDINGS + 1) * arithmetic.floor
    for operand, weight in ((old, beta), (new, 1 - beta)):
        share = (off + max(_compounded(2 * unit) * weight, lerp)) * (1 + unit) + unit * weight
        error = error + operand.reach * share + (0 if operand.is_exact else operand.error * weight)
    if old.reach.max() + new.reach.max() < limit:
        return asarray(error)
    # A lerp overflows sooner, and makes NaN of an infinity. A NaN stays one in every form.
    is_nan = np.isnan(old.size) | np.isnan(new.size)
    return np.where(is_nan, 0, np.where(old.reach + new.reach < limit, error, np.inf))


def _scalar(like: Bounded, exact: Any, relative: float, absolute: float = 0.0) -> Bounded:
    """`relative` sums its steps' errors. One more rounding takes it to the format that is computed in."""
    arithmetic, size = like.arithmetic, float(abs(exact))
    error = absolute + (size * _compounded(relative) if exact else 0)
    is_in_range = size + error < arithmetic.working.largest
    error += (size + error) * arithmetic.unit + arithmetic.floor
    return number(like, exact, error if is_in_range else math.inf)


def _of_root(c: Correction, arithmetic: Arithmetic) -> float:
    return _compounded(c.off / 2 + arithmetic.function_error(arithmetic.contract.sqrt_ulps))


def _from_one(value: Any, arithmetic: Arithmetic) -> float:
    """The rounding of 1 - value, which can at worst lose all of `value`."""
    return min(_scalar_unit(1 - value, arithmetic) * float(abs(1 - value)), float(value))


@lru_cache(maxsize=1024)
def _narrowing(value: float, arithmetic: Arithmetic) -> float:
    """The relative error of an argument, if the kernel may declare it as `float`."""
    is_narrowed = arithmetic.contract.float32_scalars and value
    return abs((value - float(FLOAT32.round(value))) / value) if is_narrowed else 0.0


def _scalar_unit(result: Any, arithmetic: Arithmetic) -> float:
    """Beside float64 tensors, a scalar that float32 holds exactly is held to float64's accuracy."""
    is_inexact = float(result) != result or _narrowing(float(result), arithmetic) > 0
    is_narrow = arithmetic.contract.float32_scalars and (arithmetic.registers is FLOAT32 or is_inexact)
    return FLOAT32.unit if is_narrow else FLOAT64.unit


def _inverse(relative: float) -> float:
    """The relative error of 1/x, given that of x."""
    return relative / (1 - relative) if relative < 1 else math.inf


def _compounded(relative: float) -> float:
    """At least the relative error of several steps in a row, given the sum of theirs."""
    return math.expm1(min(relative, 700))
