"""AdamW's coefficients: exact values, and how far a kernel's own can be. Derived in notebooks/adamw.ipynb.

They are worked out apart from the tensors because kernels form them in another format, often on the host.
"""

import math
from functools import lru_cache
from typing import Any, NamedTuple

from ulpcheck.oracles.arithmetic import Arithmetic
from ulpcheck.oracles.bounded import Bounded
from ulpcheck.oracles.engine.numbers import MP
from ulpcheck.oracles.formats import FLOAT32, FLOAT64
from ulpcheck.oracles.functions import number

# The operations that the longest form in use, torch's capturable one, makes beyond those of the formula.
MORE_DIVISIONS, MORE_ROUNDINGS = 4, 3
# A lerp rounds its weight, the difference and their product.
LERP_ROUNDINGS = 3
# lr*weight_decay*w is rounded twice as a product, and once more if it is first added to the step.
DECAY_ROUNDINGS = 3


class Hyperparameters(NamedTuple):
    step: int
    lr: float
    betas: tuple[float, float]
    eps: float
    weight_decay: float
    mode: int
    bias_correction: bool
    grad_scale: float | None


class Coefficient(NamedTuple):
    exact: Any
    error: float = 0.0

    def times(self, x: Bounded) -> Bounded:
        return x * number(x, *self)

    def plus(self, x: Bounded) -> Bounded:
        return x + number(x, *self)


class Average(NamedTuple):
    """Its rounding error is at most from_old*|old| + from_new*|new| + floor."""

    beta: Any  # in mpmath
    from_old: float
    from_new: float
    floor: float


class Coefficients(NamedTuple):
    """In both modes the step is step_size * m / (sqrt(v) + eps), and decay multiplies by `keep`."""

    unscale: Coefficient
    first: Average
    second: Average
    step_size: Coefficient
    eps: Coefficient
    keep: Coefficient
    # In any order of operations, v grows by at most 1/c2, m by `gain`, and the weight or step by `growth`.
    c2: float
    gain: float
    growth: float


@lru_cache(maxsize=1024)
def coefficients(s: Hyperparameters, arithmetic: Arithmetic) -> Coefficients:
    contract, unit = arithmetic.contract, arithmetic.unit
    division, root = map(arithmetic.function_error, (contract.divide_ulps, contract.sqrt_ulps))

    def given(value: float) -> float:
        """The relative error of an argument."""
        return _narrowing(value, arithmetic) / value if value else 0.0

    def rounded(value: Any, relative: float, absolute: float = 0.0) -> Coefficient:
        return _coefficient(value, float(abs(value)) * relative + absolute if value else absolute, arithmetic)

    (c1, off1), (c2, off2) = (
        _correction(beta, s.step, arithmetic) if s.bias_correction else (MP.one, 0.0) for beta in s.betas
    )
    root_off = _compounded(_inverse(off2) / 2, root)
    step_off = _compounded(
        given(s.lr), _inverse(off1), root_off, *[division] * MORE_DIVISIONS, *[unit] * MORE_ROUNDINGS
    )
    # Mode 0's eps stands beside sqrt(v)/sqrt(c2), so here it is scaled by sqrt(c2).
    eps, eps_off = (s.eps * MP.sqrt(c2), root_off) if s.mode == 0 else (MP.mpf(s.eps), 0.0)
    decay, scale = MP.mpf(s.lr) * s.weight_decay, s.grad_scale or 1
    decay_off = _compounded(given(s.lr), given(s.weight_decay), *[unit] * DECAY_ROUNDINGS)
    return Coefficients(
        unscale=rounded(1 / MP.mpf(scale), _compounded(_inverse(given(scale)), division)),
        first=_average(s.betas[0], arithmetic),
        second=_average(s.betas[1], arithmetic),
        step_size=rounded(s.lr * MP.sqrt(c2) / c1, step_off, arithmetic.floor / float(c1)),
        eps=rounded(eps, _compounded(given(s.eps), eps_off)),
        keep=rounded(1 - decay, 0.0, float(decay) * (decay_off + unit) + _from_one(decay, arithmetic)),
        c2=float(c2),
        gain=1 / float(c1),
        growth=max(1, s.lr) * max(1, s.weight_decay),
    )


@lru_cache(maxsize=256)
def _average(beta: float, arithmetic: Arithmetic) -> Average:
    unit, rest = arithmetic.unit, 1 - beta
    off = _narrowing(beta, arithmetic) + _from_one(MP.mpf(beta), arithmetic)
    # old + (1 - beta) * (new - old) scales its difference down, and so its error. new + beta * (old - new)
    # cancels about as badly as 1 - beta does in float32, so only `float32_scalars` admits it.
    lerp = _compounded(*[unit] * LERP_ROUNDINGS) * rest
    if arithmetic.contract.float32_scalars:
        lerp = max(lerp, _compounded(*[arithmetic.registers.unit] * LERP_ROUNDINGS))
    written = _compounded(unit, unit)
    from_old, from_new = (
        (off + max(written * weight, lerp)) * (1 + unit) + unit * weight for weight in (beta, rest)
    )
    floor = (LERP_ROUNDINGS + 1) * arithmetic.floor
    return Average(MP.mpf(beta), from_old, from_new, floor)


@lru_cache(maxsize=256)
def _correction(beta: float, step: int, arithmetic: Arithmetic) -> tuple[Any, float]:
    """1 - beta**step, and its relative error when formed by pow or as exp(step * log(beta))."""
    if not beta:
        return MP.one, 0.0
    contract, power = arithmetic.contract, MP.mpf(beta) ** step
    ulp = 2 * _scalar_unit(power, arithmetic)
    # The logarithm's own error, the step's conversion and the product, and a fast exp's growing error.
    log_ulps = -math.log(beta) * (contract.log_ulps + 1 + contract.exp_ulps_per_unit)
    each_step = _narrowing(beta, arithmetic) / beta + ulp * (log_ulps + contract.log_absolute_ulps)
    off = power * MP.expm1(step * each_step + ulp * contract.exp_ulps)
    return 1 - power, float((off + _from_one(power, arithmetic)) / (1 - power))


def _from_one(value: Any, arithmetic: Arithmetic) -> float:
    """The rounding of 1 - value, which can at worst lose all of `value`."""
    return min(_scalar_unit(1 - value, arithmetic) * float(abs(1 - value)), float(value))


@lru_cache(maxsize=1024)
def _narrowing(value: float, arithmetic: Arithmetic) -> float:
    """How far an argument moves if the kernel declares it as `float`."""
    return abs(value - float(FLOAT32.round(value))) if arithmetic.contract.float32_scalars else 0.0


def _scalar_unit(result: Any, arithmetic: Arithmetic) -> float:
    """Beside float64 tensors, a scalar that float32 holds exactly is held to float64's accuracy."""
    is_narrow = arithmetic.contract.float32_scalars and (
        arithmetic.registers is FLOAT32
        or _narrowing(float(result), arithmetic) > 0
        or float(result) != result
    )
    return FLOAT32.unit if is_narrow else FLOAT64.unit


def _inverse(relative: float) -> float:
    """The relative error of 1/x, given that of x."""
    return relative / (1 - relative) if relative < 1 else math.inf


def _compounded(*relative: float) -> float:
    return math.expm1(min(sum(relative), 700))  # at least the product of the (1 + each), less 1


def _coefficient(value: Any, error: float, arithmetic: Arithmetic) -> Coefficient:
    """With one more rounding, into the format that the kernel computes in."""
    reach = float(abs(value)) + error
    error += reach * arithmetic.unit + arithmetic.floor
    return Coefficient(value, error if reach < arithmetic.working.largest else math.inf)
