"""Sorting, and the positions of extremes."""

from functools import partial
from typing import Any

import numpy as np

from ulpcheck.oracles.bounded import Bounded, where
from ulpcheck.oracles.formats import Array
from ulpcheck.oracles.functions import maximum
from ulpcheck.props.tracing.aten.reductions import scan
from ulpcheck.props.tracing.ranking import Indices, Ranking
from ulpcheck.props.tracing.table import CALL, define

FIRST = np.zeros(1, int)  # of the ranks


def _last(x: Bounded, dim: int) -> Bounded:
    return x.transpose(dim, -1) if x.ndim else x.reshape(1)


def _back(y: Bounded, like: Bounded, dim: int, keepdim: bool = True) -> Bounded:
    y = y.transpose(dim, -1) if like.ndim else y.reshape(())
    return y if keepdim else y.squeeze(dim)


def _ranked(x: Bounded, dim: int, ranks: Array, keepdim: bool = True, **how: Any) -> tuple[Bounded, Indices]:
    back = partial(_back, like=x, dim=dim, keepdim=keepdim)
    indices = CALL.get().decisions.rank(lambda given: Ranking(_last(x, dim), ranks, given, **how), back)
    return back(indices.ranking().values()), indices


def _sort(x: Bounded, dim: int = -1, descending: bool = False, stable: bool | None = None) -> Any:
    return _ranked(x, dim, np.arange(x.count(dim)), descending=descending, stable=bool(stable))


def _top(x: Bounded, k: int, dim: int = -1, largest: bool = True, sorted: bool = True) -> Any:
    ranks, decisions = np.arange(k), CALL.get().decisions
    if not (sorted or decisions.is_next_answered):
        ranks = decisions.choose(ranks, [np.roll(ranks, 1)])
    return _ranked(x, dim, ranks, descending=largest, in_any_order=not sorted)


def _median(x: Bounded, dim: int | None = None, keepdim: bool = False) -> Any:
    if dim is None:
        return _median(x.reshape(-1), 0)[0]
    return _ranked(x, dim, np.array([(x.count(dim) - 1) // 2]), keepdim, descending=False)


def _position(sign: int, x: Bounded, dim: int | None = None, keepdim: bool = False) -> Indices:
    if dim is None:
        shape = (1,) * x.ndim if keepdim else ()
        return _position(sign, x.reshape(-1), 0).rearranged(lambda each: each.reshape(shape))
    row = _last(x if sign > 0 else -x, dim)  # a NaN wins either way
    return CALL.get().decisions.rank(partial(Ranking, row, FIRST), lambda each: _back(each, x, dim, keepdim))


def _extreme(sign: int, x: Bounded, dim: Any = None, keepdim: bool = False) -> Any:
    if isinstance(dim, Bounded | np.ndarray):
        return NotImplemented
    values = x.max(dim, keepdim) if sign > 0 else -(-x).max(dim, keepdim)
    return values if dim is None else (values, _position(sign, x, dim, keepdim))


def _running_extreme(sign: int, x: Bounded, dim: int) -> tuple[Bounded, Indices]:
    def ranking(given: Array | None) -> Ranking:
        row = _last(x if sign > 0 else -x, dim)
        return Ranking(where(np.tri(row.shape[-1], dtype=bool), row.unsqueeze(-2), -np.inf), FIRST, given)

    positions = CALL.get().decisions.rank(ranking, lambda each: _back(each.squeeze(-1), x, dim))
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
