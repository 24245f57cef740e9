"""Sorting, and the positions of extremes. Their indices are a `Choice`, which is made only if it is used."""

from collections.abc import Callable
from functools import cached_property, partial
from typing import Any

import numpy as np

from ulpcheck.oracles.arithmetic import Arithmetic
from ulpcheck.oracles.arrays import asarray
from ulpcheck.oracles.bounded import Bounded, where
from ulpcheck.oracles.engine.ball import Ball
from ulpcheck.oracles.formats import Array
from ulpcheck.oracles.functions import maximum, undefined, with_gradient
from ulpcheck.oracles.parts.rewriting import found_later, screened
from ulpcheck.oracles.rules.allowances import allowance, derived_bound
from ulpcheck.props.tracing.aten.reductions import scan
from ulpcheck.props.tracing.decisions import TURNED
from ulpcheck.props.tracing.memory import Choice
from ulpcheck.props.tracing.table import CALL, define

# Each other order of a tie takes one more trace. A longer tie whose indices are used rules the case out.
_LONGEST_TIE = 4


class Order:
    """Of the last axis. A tie is a run of neighbours that a correct kernel may put in any order."""

    def __init__(self, x: Bounded, descending: bool, stable: bool = False) -> None:
        self._x, self._sign, self._stable = x, -1 if descending else 1, stable

    @cached_property
    def _sorted(self) -> tuple[Array, Array, Array, Array]:
        """For each rank: its element, the first rank of its tie, that tie's length, and its largest bound."""
        (value,), (bound,) = screened([self._x])
        key = self._sign * np.where(np.isnan(value), np.inf, value)  # torch puts NaN above everything
        order = np.argsort(key, -1, kind="stable")
        key, bound = (np.take_along_axis(each, order, -1) for each in (key, bound))
        with np.errstate(invalid="ignore"):
            reach = np.maximum.accumulate(np.nan_to_num(key + bound, nan=np.inf), -1)[..., :-1]
            least = np.minimum.accumulate(np.nan_to_num(key - bound, nan=-np.inf)[..., ::-1], -1)[..., -2::-1]
        begins = np.ones(key.shape, bool)
        is_settled = self._stable & (reach == least) & (bound[..., 1:] + bound[..., :-1] == 0)
        begins[..., 1:] = (reach < least) | is_settled
        starts, tie = np.flatnonzero(begins), np.cumsum(begins).reshape(key.shape) - 1
        lengths = np.diff(starts, append=key.size)
        widest = np.maximum.reduceat(bound.ravel(), starts) if key.size else np.zeros(0)
        return order, starts[tie] % max(key.shape[-1], 1), lengths[tie], widest[tie]

    def indices(self, ranks: Array, meaning: Callable[[Array], Array] = lambda at: at) -> list[Bounded]:
        """Those of the `ranks`, and then as each tie is rotated."""
        order, first, length, _ = self._sorted
        first, length = first[..., ranks], length[..., ranks]
        turns = range(min(length.max(initial=1), _LONGEST_TIE))
        found = [np.take_along_axis(order, first + (ranks - first + turn) % length, -1) for turn in turns]
        exact, *others = (self._x.constant(meaning(each)) for each in found)
        doubt = np.where(length > _LONGEST_TIE, np.inf, length > 1)
        return [exact.admitting(any_of_its_tie, found_later(exact, "ties", lambda: doubt)), *others]

    def values(self, ranks: Array) -> Bounded:
        """A tie's values are all alike, but which element gets which gradient is open."""
        x, (order, first, length, widest) = self._x, self._sorted
        is_open = np.zeros(x.shape)
        touched = (length > 1) & (first <= ranks.max(initial=-1)) & (first + length > ranks.min(initial=0))
        np.put_along_axis(is_open, order, touched, -1)
        mask = found_later(x, "ties", lambda: is_open)
        x = with_gradient(x, (x, lambda g, _: undefined(g, mask, TURNED))) if is_open.any() else x
        rows = np.arange(order[..., :1].size).reshape(*x.shape[:-1], -1) * x.shape[-1]
        y = x.reshape(-1).take(rows + order[..., ranks], 0)
        others = np.where(length > 1, widest, 0)[..., ranks]
        return y.admitting(as_its_neighbours, found_later(y, "ties", lambda: others)) if others.any() else y


@allowance
def any_of_its_tie(arithmetic: Arithmetic, own: Ball, doubt: Ball) -> Array:
    return doubt.size


@derived_bound
def as_its_neighbours(arithmetic: Arithmetic, own: Ball, widest: Ball) -> Array:
    """The number of a given rank moves no further than some number of its tie does."""
    return asarray(np.maximum(own.error, widest.size))


def _last(x: Bounded, dim: int) -> Bounded:
    return x.transpose(dim, -1) if x.ndim else x.reshape(1)


def _back(y: Bounded, like: Bounded, dim: int, keepdim: bool = True) -> Bounded:
    y = y.transpose(dim, -1) if like.ndim else y.reshape(())
    return y if keepdim else y.squeeze(dim)


def _ranked(x: Bounded, dim: int, ranks: Array, keepdim: bool = True, **how: bool) -> tuple[Bounded, Choice]:
    order, back = Order(_last(x, dim), **how), partial(_back, like=x, dim=dim, keepdim=keepdim)
    return back(order.values(ranks)), lambda: list(map(back, order.indices(ranks)))


def _sort(x: Bounded, dim: int = -1, descending: bool = False, stable: bool | None = None) -> Any:
    return _ranked(x, dim, np.arange(x.count(dim)), descending=descending, stable=bool(stable))


def _top(x: Bounded, k: int, dim: int = -1, largest: bool = True, sorted: bool = True) -> Any:
    ranks = np.arange(k)
    ranks = ranks if sorted else CALL.get().decisions.choose(ranks, [np.roll(ranks, 1)])
    return _ranked(x, dim, ranks, descending=largest)


def _median(x: Bounded, dim: int | None = None, keepdim: bool = False) -> Any:
    if dim is None:
        return _median(x.reshape(-1), 0)[0]
    return _ranked(x, dim, np.array([(x.count(dim) - 1) // 2]), keepdim, descending=False)


def _position(sign: int, x: Bounded, dim: int | None = None, keepdim: bool = False) -> Choice:
    if dim is None:
        flat, shape = _position(sign, x.reshape(-1), 0), (1,) * (x.ndim * keepdim)
        return lambda: [each.reshape(shape) for each in flat()]
    order = Order(_last(x if sign > 0 else -x, dim), descending=True)  # a NaN wins either way
    return lambda: [_back(each, x, dim, keepdim) for each in order.indices(np.zeros(1, int))]


def _extreme(sign: int, x: Bounded, dim: Any = None, keepdim: bool = False) -> Any:
    if isinstance(dim, Bounded | np.ndarray):
        return NotImplemented
    values = x.max(dim, keepdim) if sign > 0 else -(-x).max(dim, keepdim)
    return values if dim is None else (values, _position(sign, x, dim, keepdim))


def _running_extreme(sign: int, x: Bounded, dim: int) -> tuple[Bounded, Choice]:
    def positions() -> list[Bounded]:
        row = _last(x if sign > 0 else -x, dim)
        count = row.shape[-1]
        so_far = where(np.tri(count, dtype=bool), row.unsqueeze(-2), -np.inf)
        found = Order(so_far, descending=True).indices(np.zeros(1, int))
        return [_back(each.squeeze(-1), x, dim) for each in found]

    return (scan(maximum, x, dim) if sign > 0 else -scan(maximum, -x, dim)), positions


define(
    {
        "sort": _sort,
        "topk": _top,
        "median": _median,
        "kthvalue": lambda x, k, dim=-1, keepdim=False: _ranked(
            x, dim, np.array([k - 1]), keepdim, descending=False
        ),
        "argmax": partial(_position, 1),
        "argmin": partial(_position, -1),
        "max": partial(_extreme, 1),
        "min": partial(_extreme, -1),
        "cummax": partial(_running_extreme, 1),
        "cummin": partial(_running_extreme, -1),
    },
    steps=0,
    rounds=False,
)
