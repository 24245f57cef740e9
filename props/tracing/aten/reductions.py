"""Sums, products, extremes, norms and scans."""

import math
import operator
from collections.abc import Callable
from typing import Any

import numpy as np

from ulpcheck.oracles import losses
from ulpcheck.oracles.bounded import Bounded, Dims, Operand, apply, where
from ulpcheck.oracles.functions import concatenate, cumsum, either, log, sqrt
from ulpcheck.oracles.moments import about_mean
from ulpcheck.oracles.rules import elementwise
from ulpcheck.oracles.rules.allowances import more_roundings
from ulpcheck.props.tracing.aten.elementwise import logaddexp
from ulpcheck.props.tracing.table import constant, define, held, is_upcast, number

Join = Callable[[Bounded, Bounded], Bounded]


def _axes(dim: Dims) -> Dims:
    """To torch, no axes are all of them."""
    return None if dim in ([], ()) else dim


def _variance(
    x: Bounded, dim: Dims = None, *, correction: float | None = None, keepdim: bool = False
) -> Bounded:
    axes, count = x.axes(_axes(dim)), x.count(_axes(dim))
    freedom = max(count - (1 if correction is None else correction), 0)
    centred = x - held(x.mean(axes))
    plain = (centred * centred).sum(axes) / freedom
    result = either(plain, as_a_norm_does=about_mean(x, axes, 0).variance * count / freedom if axes else None)
    return result if keepdim else result.squeeze(axes)


def _by_correction(rule: Callable[..., Any]) -> Callable[..., Any]:
    """The older overloads take `unbiased` by position, and torch turns them into this one."""

    def checked(x: Bounded, *arguments: Any, **keywords: Any) -> Any:
        is_older = len(arguments) > 1 or any(isinstance(each, bool) for each in arguments)
        return NotImplemented if is_older else rule(x, *arguments, **keywords)

    return checked


def _sum(x: Operand, dim: Dims = None, keepdim: bool = False) -> Bounded:
    return number(x).sum(_axes(dim), keepdim)


def _mean(x: Bounded, dim: Dims = None, keepdim: bool = False, **_: Any) -> Bounded:
    return x.mean(_axes(dim), keepdim)


def _norm(x: Bounded, order: float = 2, dim: Dims = None, keepdim: bool = False) -> Bounded:
    axes = x.axes(_axes(dim))
    if order == 0:
        result = (abs(x) > 0).sum(axes, same_terms=True)
    elif order in (1, math.inf, -math.inf):
        result = abs(x).sum(axes) if order == 1 else abs(x).max(axes) if order > 0 else -(-abs(x)).max(axes)
    else:  # at zero torch takes the gradient to be zero
        is_zero = abs(x).max(axes) <= 0
        total = where(is_zero, 1, (x * x if order == 2 else _raised(abs(x), order)).sum(axes))
        result = where(is_zero, 0, sqrt(total) if order == 2 else _raised(total, 1 / order))
    return result if keepdim else result.squeeze(axes)


def _raised(size: Bounded, power: float) -> Bounded:
    return apply(elementwise.power, size, power)


def _part(x: Bounded, axis: int, start: int, stop: int) -> Bounded:
    return x.take(np.arange(start, stop), axis)


def product(x: Bounded, dim: int | None = None, keepdim: bool = False) -> Bounded:
    """Every order rounds equally often, so a tree's bound serves them all."""
    if dim is None or not x.ndim:
        return product(x.reshape(-1), 0)
    (axis,) = x.axes(dim)
    while (count := x.shape[axis]) > 1:
        half = count // 2
        pairs = held(_part(x, axis, 0, half) * _part(x, axis, half, 2 * half))
        x = concatenate([pairs, _part(x, axis, 2 * half, count)], axis) if count % 2 else pairs
    x = x if count else x.sum(axis) + 1
    return x if keepdim else x.squeeze(axis)


def scan(join: Join, x: Bounded, dim: int) -> Bounded:
    """In log2(n) passes, each of which joins every element to one twice as far back."""
    for axis in x.axes(dim):
        count, reach = x.shape[axis], 1
        while reach < count:
            joined = join(_part(x, axis, 0, count - reach), _part(x, axis, reach, count))
            x, reach = concatenate([_part(x, axis, 0, reach), joined], axis), 2 * reach
    return x


def _logcumsumexp(x: Bounded, dim: int) -> Bounded:
    count = x.arithmetic.effective_depth(x.count(dim))
    y = scan(logaddexp, x, dim).admitting(more_roundings, times=count, by="joining one term at a time")
    return y + log(constant(1).admitting(more_roundings, times=count, by="a running sum of exponentials"))


define(
    {
        "sum": _sum,
        "cumsum": lambda x, dim: cumsum(number(x), dim),
    }
)
define(
    {
        "mean": _mean,
        "var": _by_correction(_variance),
        "std": _by_correction(lambda *x, **how: sqrt(_variance(*x, **how))),
        "var_mean": _by_correction(lambda *x, **how: (_variance(*x, **how), _mean(*x, **how))),
        "std_mean": _by_correction(lambda *x, **how: (sqrt(_variance(*x, **how)), _mean(*x, **how))),
        "linalg_vector_norm": _norm,
        "prod": product,
        "cumprod": lambda x, dim: scan(lambda a, b: held(operator.mul(a, b)), x, dim),
        "logsumexp": lambda x, dim, keepdim=False: losses.logsumexp(
            number(x), _axes(dim), keepdim, is_upcast()
        ),
        "logcumsumexp": _logcumsumexp,
    },
    steps=3,
)
define(
    {
        "amax": lambda x, dim=None, keepdim=False: x.max(_axes(dim), keepdim),
        "amin": lambda x, dim=None, keepdim=False: -(-x).max(_axes(dim), keepdim),
    },
    rounds=False,
)
