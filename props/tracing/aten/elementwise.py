"""Arithmetic, functions, comparisons and activations."""

import operator
from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np

from ulpcheck.oracles import activations, functions
from ulpcheck.oracles.bounded import Bounded, Operand, apply, where
from ulpcheck.oracles.formats import FLOAT64, FLOATS
from ulpcheck.oracles.functions import (
    arctan2,
    cos,
    either,
    exp,
    expm1,
    floor,
    log,
    log1p,
    maximum,
    minimum,
    passed_on,
    sin,
    sqrt,
    undefined,
    with_gradient,
)
from ulpcheck.oracles.rules import elementwise
from ulpcheck.oracles.rules.allowances import more_roundings
from ulpcheck.props.tracing.aten.steps import also_by, held, in_half_also_by, is_narrow, number, operand
from ulpcheck.props.tracing.table import CALL, define

# A library's function is within 3 ulps, which is so many roundings. Spelt by others, it may come to fewer.
_LIBRARY_ROUNDINGS = 6
_LONGEST_PRODUCT = 64


def _library(value: Callable[..., Bounded]) -> Callable[..., Bounded]:
    return lambda *x: value(*x).admitting(more_roundings, times=_LIBRARY_ROUNDINGS, by="a library's function")


def scaled(x: Operand, factor: float) -> Bounded:
    return operand(x) if factor == 1 else held(operand(x) * operand(factor))


def _sum(join: Callable[[Bounded, Bounded], Bounded], a: Operand, b: Operand, alpha: float = 1) -> Bounded:
    """A floor and an integer add up exactly, so the neighbours of `grid_sample`'s cell are certain."""
    y = join(first := operand(a), scaled(b, alpha))
    is_whole = type(b) is int and alpha == 1 and first.node.origin.primitive == elementwise.floor
    return floor(y + 0.5) if is_whole else y


# Comparisons and masks


def equal(a: Bounded, b: Operand) -> Bounded:
    if isinstance(b, Bounded) and a.node.origin is b.node.origin:
        return _not(functions.isnan(a))
    return where(a >= b, a <= b, 0)


def _not(mask: Operand) -> Bounded:
    return where(mask, 0, 1)


def _truth(x: Operand) -> Bounded:
    return _not(equal(operand(x), 0))


def _of_masks(function: Callable[..., Bounded]) -> Callable[..., Any]:
    return lambda *x: function(*map(operand, x)) if CALL.get().dtype == "bool" else NotImplemented


def _cast(x: Bounded) -> Bounded:
    dtype = CALL.get().dtype
    if "int" in dtype:
        is_odd = _not(functions.isfinite(x)).exact()
        return undefined(_truncated(x), is_odd, "an integer is made of a NaN or an infinity")
    return _truth(x) if dtype == "bool" else x


def _clamp(x: Bounded, min: "Operand | None", max: "Operand | None" = None) -> Bounded:
    above = x if min is None else maximum(x, operand(min))
    if min is None or not isinstance(max, Bounded):
        return above if max is None else minimum(above, operand(max))
    # Where the two limits are equal torch gives neither a gradient, so their shares are not tied together.
    sides = [minimum(above, max.detach()), minimum(above.detach(), max)]
    return with_gradient(sides[0], *((each, passed_on) for each in sides))


def _nan_to_num(x: Bounded, nan: Any, posinf: Any, neginf: Any) -> Bounded:
    largest = FLOATS.get(CALL.get().dtype, FLOAT64).largest
    limit = where(x > 0, largest if posinf is None else posinf, -largest if neginf is None else neginf)
    return where(functions.isnan(x), operand(nan or 0), where(functions.isinf(x), limit, x))


# Staircases


_truncated = partial(apply, elementwise.trunc)


def _nearest(x: Bounded, *, decimals: int = 0) -> Bounded:
    return _nearest(held(x * 10.0**decimals)) / 10.0**decimals if decimals else apply(elementwise.rint, x)


def _quotient(a: Operand, b: Operand, *, rounding_mode: str | None = None) -> Bounded:
    quotient = number(a) / number(b)
    if rounding_mode is None:
        return quotient
    return (floor if rounding_mode == "floor" else _truncated)(held(quotient))


def _remainder(mode: str, a: Operand, b: Operand) -> Bounded:
    return operand(a) - _quotient(operand(a), operand(b), rounding_mode=mode) * operand(b)


# Powers


def _power(base: Operand, exponent: Operand) -> Bounded:
    if isinstance(exponent, Bounded):
        return in_half_also_by(_any_power, _in_its_base, _in_its_exponent)(operand(base), exponent)
    assert isinstance(base, Bounded)
    n = float(exponent)
    if not n:
        return with_gradient(number(1).expand(base.shape), (base, lambda g, _: g * 0))
    if n in (1, 2) or (n % 1 == 0 and 0 < n <= _LONGEST_PRODUCT and not is_narrow()):
        return base**n

    def slope(g: Bounded, x: Bounded, y: Bounded) -> Bounded:
        # Python's n - 1 may be rounded, which only a narrow dtype hides.
        lower = _any_power(x, number(n) - 1) if 2 * n % 1 and not is_narrow() else raised(x, n - 1)
        return g * held(held(lower) * n)

    return also_by(partial(raised, n=n), slope)(base)


def raised(x: Bounded, n: float) -> Bounded:
    """torch takes three of the powers in two steps, and holds the first."""
    if n in (3, -2):
        return held(x * x) * x if n == 3 else 1 / held(x * x)
    if n == -0.5:
        return 1 / held(sqrt(x))
    return _any_power(x, operand(n)) if 2 * n % 1 or abs(n) > _LONGEST_PRODUCT else x**n


def _in_its_base(g: Bounded, base: Bounded, exponent: Bounded, y: Bounded) -> Bounded:
    return where(abs(exponent) > 0, g * held(exponent * held(_any_power(base, held(exponent - 1)))), 0)


def _in_its_exponent(g: Bounded, base: Bounded, exponent: Bounded, y: Bounded) -> Bounded:
    return g * where(where(equal(base, 0), exponent >= 0, 0), 0, held(y * held(log(base))))


def _any_power(base: Bounded, exponent: Bounded) -> Bounded:
    """A negative base has only whole powers."""
    is_negative, sign = base < 0, functions.power(-1, exponent).exact()
    size = functions.power(where(is_negative, -base, base), exponent)
    # The exponent of a negative base has no gradient. As in torch, that is NaN.
    source = exponent.expand(size.shape), lambda g, _: where(is_negative, np.nan, 0).expand(g.shape)
    return size * with_gradient(where(is_negative, sign, 1), source)


# Functions that are spelt by others


def _xlog(logarithm: Callable[[Bounded], Bounded], pole: float, x: Operand, y: Operand) -> Bounded:
    x, y = operand(x), operand(y)
    return where(where(equal(x, 0), y <= pole, 0), 0, x * held(logarithm(y)))


def logaddexp(a: Bounded, b: Bounded) -> Bounded:
    top = maximum(a, b).exact()
    shift = where(functions.isinf(top), 0, top)
    return shift + log(exp(a - shift) + exp(b - shift))


def _share(a: Bounded, b: Bounded) -> Bounded:
    """1 / (1 + exp(b - a)), which is 0 where the exponential overflows the call's dtype."""
    share, format = activations.sigmoid(held(a - b)), CALL.get().format
    assert format is not None
    or_zero = apply(activations.overflow_to_zero, share, format=format)
    return where(share.exact() < 2 / format.largest, or_zero, share)


def _sinh(x: Bounded) -> Bounded:
    return with_gradient((expm1(x) - expm1(-x)) / 2, (x, lambda g, _: g * _cosh(x)))


def _cosh(x: Bounded) -> Bounded:
    return with_gradient((exp(x) + exp(-x)) / 2, (x, lambda g, _: g * _sinh(x)))


def _asinh(x: Bounded) -> Bounded:
    size = abs(x)
    y = log1p(size + size * size / (1 + sqrt(1 + size * size)))
    return with_gradient(where(x.exact() < 0, -y, y), (x, lambda g, _: g / sqrt(1 + x * x)))


def _cosine_of(sine: Bounded) -> Bounded:
    return sqrt(either((1 - sine) * (1 + sine), by_its_square=1 - held(sine * sine)))


def _over(divisor: Bounded) -> Callable[[Bounded, Bounded], Bounded]:
    return lambda g, y: g / divisor


def _squares(a: Bounded, b: Bounded) -> Bounded:
    return held(held(a * a) + held(b * b))


def _lerp(start: Bounded, end: Bounded, weight: Operand) -> Bounded:
    share, gap = operand(weight), held(end - start)
    return either(start + share * gap, from_the_end=end - gap * (1 - share))


def log_sigmoid(x: Bounded) -> Bounded:
    y = minimum(x, 0) - log1p(exp(-abs(x)))
    return with_gradient(y, (x, lambda g, _: g * either(activations.sigmoid(-x), 1 - activations.sigmoid(x))))


def _hardsigmoid(x: Bounded) -> Bounded:
    return either(_clamp(x + 3, 0, 6) / 6, as_documented=_clamp(x / 6 + 0.5, 0, 1))


def _hardswish(x: Bounded) -> Bounded:
    return either(x * _clamp(x + 3, 0, 6) / 6, by_hardsigmoid=x * _hardsigmoid(x))


def _from_the_saved_exponential(g: Bounded, x: Bounded, y: Bounded) -> Bounded:
    small = held(exp(-abs(x)))
    return g * where(x.exact() < 0, 1 - small / (1 + small), small / (1 + small))


_erf = in_half_also_by(functions.erf, lambda g, x, y: g * (2 / sqrt(functions.pi(x))) * exp(-held(x * x)))
_elementwise = partial(define, is_elementwise=True)

_elementwise(
    {
        "add": partial(_sum, operator.add),
        "sub": partial(_sum, operator.sub),
        "rsub": lambda a, b, alpha=1: operand(b) - scaled(a, alpha),
    },
    steps=0,
)
_elementwise(
    {
        "mul": lambda a, b: number(a) * b,
        "exp": also_by(exp, lambda g, x, y: g * y),
        "log": log,
        "silu": activations.silu,
        "gelu": activations.gelu,
        "hardsigmoid": _hardsigmoid,
        "hardswish": _hardswish,
        "softplus": activations.softplus,
        "log_sigmoid": in_half_also_by(log_sigmoid, _from_the_saved_exponential),
    }
)
_elementwise(
    {
        "div": _quotient,
        "remainder": partial(_remainder, "floor"),
        "fmod": partial(_remainder, "trunc"),
        "addcmul": lambda x, a, b, value=1: x + held(scaled(a, value) * b),
        "addcdiv": lambda x, a, b, value=1: x + held(scaled(a, value) / b),
        "lerp": _lerp,
        "pow": _power,
        "ldexp": lambda x, exponent: x * held(_power(2, exponent)),
        "reciprocal": also_by(lambda x: 1 / x, lambda g, x, y: -(g * (y * y))),
        "sqrt": also_by(sqrt, lambda g, x, y: g / (2 * y)),
        "rsqrt": also_by(partial(raised, n=-0.5), lambda g, x, y: -0.5 * g * y**3),
        "hypot": lambda a, b: sqrt(a * a + b * b),
        "exp2": also_by(lambda x: exp(x * log(x.constant(2))), lambda g, x, y: g * y * log(x.constant(2))),
        "expm1": also_by(expm1, lambda g, x, y: g * (y + 1)),
        "log1p": log1p,
        "log2": lambda x: log(x) / log(number(2)),
        "log10": lambda x: log(x) / log(number(10)),
        "xlogy": partial(_xlog, log, 0),
        "special_xlog1py": partial(_xlog, log1p, -1),
        "logaddexp": in_half_also_by(
            logaddexp,
            lambda g, a, b, y: g * _share(a, b),
            lambda g, a, b, y: g * _share(b, a),
        ),
        "sigmoid": activations.sigmoid,
        "tanh": activations.tanh,
        "erf": _erf,
        "erfc": lambda x: 1 - _erf(x),
        "sin": sin,
        "cos": cos,
        "tan": also_by(lambda x: sin(x) / cos(x), lambda g, x, y: g * (1 + held(y * y))),
        "atan2": in_half_also_by(
            arctan2, lambda g, a, b, y: g * b / _squares(a, b), lambda g, a, b, y: -g * a / _squares(a, b)
        ),
        "atan": lambda x: arctan2(x, 1),
        "asin": lambda x: with_gradient(arctan2(x, _cosine_of(x)), (x, _over(_cosine_of(x)))),
        "acos": lambda x: with_gradient(arctan2(_cosine_of(x), x), (x, _over(-_cosine_of(x)))),
        "sinh": _library(_sinh),
        "cosh": _library(_cosh),
        "asinh": _library(_asinh),
        "acosh": _library(lambda x: log(x + sqrt(either((x - 1) * (x + 1), held(x * x) - 1)))),
        "atanh": also_by(
            _library(lambda x: (log1p(x) - log1p(-x)) / 2), lambda g, x, y: g / (1 - held(x * x))
        ),
    },
    steps=3,
)
_elementwise(
    {
        "clone": lambda x: x,
        "_to_copy": _cast,
        "neg": operator.neg,
        "abs": operator.abs,
        "relu": activations.relu,
        "maximum": lambda a, b: maximum(operand(a), operand(b)),
        "minimum": lambda a, b: minimum(operand(a), operand(b)),
        "clamp clamp_min": _clamp,
        "clamp_max": lambda x, max: _clamp(x, None, max),
        "where": lambda mask, *x: where(mask, *map(operand, x)),
        "masked_fill": lambda x, mask, value: where(mask, operand(value), x),
        "fill": lambda x, value: where(number(1), operand(value), x),
        "nan_to_num": _nan_to_num,
        "sign sgn": lambda x: where(x > 0, 1, where(x < 0, -1, 0)),
        "signbit": lambda x: x < 0,
        "gt": lambda a, b: a > operand(b),
        "ge": lambda a, b: a >= operand(b),
        "lt": lambda a, b: a < operand(b),
        "le": lambda a, b: a <= operand(b),
        "eq": lambda a, b: equal(a, operand(b)),
        "ne": lambda a, b: _not(equal(a, operand(b))),
        "isnan": functions.isnan,
        "isinf": functions.isinf,
        "isfinite": functions.isfinite,
        "logical_not": lambda x: equal(x, 0),
        "logical_and": lambda a, b: where(_truth(a), _truth(b), 0),
        "logical_or": lambda a, b: where(_truth(a), 1, _truth(b)),
        "bitwise_not": _of_masks(_not),
        "bitwise_and": _of_masks(lambda a, b: where(a, b, 0)),
        "bitwise_or": _of_masks(lambda a, b: where(a, 1, b)),
    },
    steps=0,
    rounds=False,
)
_elementwise(
    {
        "floor": floor,
        "ceil": lambda x: -floor(-x),
        "trunc": _truncated,
        "round": _nearest,
        "floor_divide": partial(_quotient, rounding_mode="floor"),
    },
    steps=0,
    is_step=True,
)
