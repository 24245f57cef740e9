"""Sums, products, norms and scans. To torch, an empty list of axes is all of them."""

import math
from collections.abc import Callable
from functools import partial

import numpy as np

from ulpcheck.oracles import losses
from ulpcheck.oracles.bounded import Bounded, Dims, Operand, where
from ulpcheck.oracles.functions import concatenate, cumsum, either, exp, flip, log, power, sqrt, with_gradient
from ulpcheck.oracles.moments import about_mean
from ulpcheck.oracles.rules.allowances import more_roundings
from ulpcheck.props.tracing import rounding
from ulpcheck.props.tracing.aten.elementwise import logaddexp, raised
from ulpcheck.props.tracing.aten.steps import (
    also_by,
    held,
    in_half_also_by,
    is_narrow,
    is_upcast,
    number,
    with_steps,
)
from ulpcheck.props.tracing.table import CALL, define

_LOG_OF_ZERO = -1024  # its exponential is below every float64, and its bound is finite


def _variance(x: Bounded, dim: Dims, *, correction: float | None = None, keepdim: bool = False) -> Bounded:
    axes, count = x.axes(dim or None), x.count(dim or None)
    freedom = max(count - (1 if correction is None else correction), 0)
    centred = x - held(x.mean(axes))
    plain = (centred * centred).sum(axes) / freedom
    return either(plain, as_a_norm_does=about_mean(x, axes, 0).variance * count / freedom if axes else None)


def _sum(x: Operand, dim: Dims = None, keepdim: bool = False) -> Bounded:
    return number(x).sum(dim or None)


def _norm(x: Bounded, order: float, dim: Dims, keepdim: bool) -> Bounded:
    axes = x.axes(dim or None)
    if order == 0:
        return (abs(x) > 0).sum(axes, same_terms=True)
    if order in (1, math.inf, -math.inf):
        return abs(x).sum(axes) if order == 1 else abs(x).max(axes) if order > 0 else -(-abs(x)).max(axes)
    value = partial(_root_of_powers, order=order, axes=axes)
    return value(x) if order == 2 else in_half_also_by(value, partial(_from_the_saved_norm, order))(x)


def _root_of_powers(x: Bounded, order: float, axes: Dims) -> Bounded:
    is_zero = abs(x).max(axes) <= 0  # there torch takes the gradient to be zero
    total = where(is_zero, 1, (x * x if order == 2 else power(abs(x), order)).sum(axes))
    return where(is_zero, 0, sqrt(total) if order == 2 else power(total, 1 / order))


def _from_the_saved_norm(order: float, g: Bounded, x: Bounded, norm: Bounded) -> Bounded:
    lower = held(raised(abs(x), order - 1))
    if order < 1:
        size = held(lower * g) * held(raised(norm, 1 - order))
    else:
        size = lower * held(g / held(raised(norm, order - 1)))
    return where(x > 0, size, where(x < 0, -size, 0))


def _part(x: Bounded, axis: int, start: int, stop: int) -> Bounded:
    return x.take(np.arange(start, stop), axis)


def product(x: Bounded, dim: int | None = None, keepdim: bool = False) -> Bounded:
    """Every order rounds equally often, so a tree's bound serves them all."""
    if dim is None or not x.ndim:
        return product(x.reshape(-1), 0)
    (axis,) = x.axes(dim)
    while (count := x.shape[axis]) > 1:
        half = count // 2
        pairs = _part(x, axis, 0, half) * _part(x, axis, half, 2 * half)
        pairs = rounding.in_partial_products(pairs, CALL.get().format, 1)
        x = concatenate([pairs, _part(x, axis, 2 * half, count)], axis) if count % 2 else pairs
    return x if count else x.sum(axis) + 1


def scan(join: Callable[[Bounded, Bounded], Bounded], x: Bounded, dim: int) -> Bounded:
    """In log2(n) passes, each of which joins every element to one twice as far back."""
    for axis in x.axes(dim):
        count, reach = x.shape[axis], 1
        while reach < count:
            joined = join(_part(x, axis, 0, count - reach), _part(x, axis, reach, count))
            x, reach = concatenate([_part(x, axis, 0, reach), joined], axis), 2 * reach
    return x


def _cumprod(x: Bounded, dim: int) -> Bounded:
    """Backward sums the gradient times the saved result, and holds that sum before it divides by x."""
    format = CALL.get().format

    def divided(g: Bounded, _: Bounded) -> Bounded:
        return where(abs(x.exact()) > 0, rounding.held(g * x.exact(), format) / x.exact(), g)

    factors = with_gradient(x, (x, divided)) if is_narrow() else x
    return with_steps(scan(lambda a, b: held(a * b), factors, dim), 2)


def _logsumexp(x: Operand, dim: Dims, keepdim: bool) -> Bounded:
    value = partial(losses.logsumexp, dim=dim or None, keepdim=True, is_upcast=is_upcast())
    return in_half_also_by(value, lambda g, x, y: g * exp(held(x - y)))(number(x))


def _logcumsumexp(x: Bounded, dim: int) -> Bounded:
    """torch's gradient sums the upstream one in logarithms, its positive and negative parts apart."""

    def of_positive(g: Bounded, x: Bounded, y: Bounded) -> Bounded:
        terms = where(g > 0, held(held(log(g)) - y), _LOG_OF_ZERO - y.exact())
        return held(exp(held(held(flip(_running_logsumexp(flip(terms, dim), dim), dim)) + x)))

    def slope(g: Bounded, x: Bounded, y: Bounded) -> Bounded:
        return of_positive(g.exact(), x, y) - of_positive(-g.exact(), x, y)

    return also_by(partial(_running_logsumexp, dim=dim), slope)(x)


def _running_logsumexp(x: Bounded, dim: int) -> Bounded:
    count = x.arithmetic.effective_depth(x.count(dim))
    y = scan(logaddexp, x, dim).admitting(more_roundings, times=count, by="joining one term at a time")
    return y + log(number(1).admitting(more_roundings, times=count, by="a running sum of exponentials"))


define({"sum": _sum, "cumsum": lambda x, dim: cumsum(number(x), dim)})
define(
    {
        "mean": lambda x, dim=(), keepdim=False: x.mean(dim or None),
        "var": _variance,
        # Backward divides by the saved result, and goes on as the variance's.
        "std": lambda *x, **how: with_steps(sqrt(_variance(*x, **how)), 2),
        "linalg_vector_norm": _norm,
        "prod": product,
        "cumprod": _cumprod,
        "logsumexp": _logsumexp,
        "logcumsumexp": _logcumsumexp,
    },
    steps=3,
)
