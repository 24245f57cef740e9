"""Sorting, extremes and their positions."""

import operator
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from ulpcheck.oracles.bounded import Bounded, Dims, where
from ulpcheck.oracles.functions import maximum
from ulpcheck.props.tracing.aten.reductions import scan
from ulpcheck.props.tracing.aten.steps import number
from ulpcheck.props.tracing.overloads import mapped
from ulpcheck.props.tracing.ranking import Indices
from ulpcheck.props.tracing.table import CALL, define


def _rows(x: Bounded, dim: int | None) -> Bounded:
    """With that axis last. With none, it is one row."""
    return x.transpose(dim, -1) if x.ndim and dim is not None else x.reshape(-1)


def _indices(x: Bounded, dim: int | None, ranks: Sequence[int] = (0,), **how: Any) -> Indices:
    ranking, places = CALL.get().tensors.decisions.rank(_rows(x, dim), ranks, **how)
    return Indices(ranking, places.swapaxes(dim or 0, -1))


def _ranked(x: Bounded, dim: int, ranks: Sequence[int], **how: Any) -> tuple[Bounded, Indices]:
    indices = _indices(x, dim, ranks, **how)
    return indices.ranking.values().transpose(dim, -1), indices


def _sort(x: Bounded, dim: int = -1, descending: bool = False, stable: bool | None = None) -> Any:
    return _ranked(x, dim, range(x.count(dim)), descending=descending, stable=bool(stable))


def _top(x: Bounded, k: int, dim: int, largest: bool, is_sorted: bool) -> Any:
    return _ranked(x, dim, range(k), descending=largest, in_any_order=not is_sorted)


def _median(x: Bounded, dim: int | None = None, keepdim: bool = False) -> Any:
    if dim is None:
        return _median(x.reshape(-1), 0)[0]
    return _ranked(x, dim, [(x.count(dim) - 1) // 2], descending=False)


def _largest(x: Bounded, dim: Dims, keepdim: bool) -> Bounded:
    return x.max(dim or None)


def _argmax(x: Bounded, dim: int | None, keepdim: bool) -> Indices:
    return _indices(x, dim)


def _max(x: Bounded, dim: int | None = None, keepdim: bool = False) -> Any:
    return x.max() if dim is None else (x.max(dim), _indices(x, dim))


def _running_max(x: Bounded, dim: int) -> tuple[Bounded, Indices]:
    at = number(np.arange(x.count(dim)))
    ranking, places = _indices(where(at.unsqueeze(1) >= at, _rows(x, dim).unsqueeze(-2), -np.inf), -1)
    return scan(maximum, x, dim), Indices(ranking, places[..., 0].swapaxes(dim, -1))


def _mirrored(rule: Callable[..., Any]) -> Callable[..., Any]:
    """The rule for a minimum, from that for a maximum. A NaN wins either way."""
    return lambda x, *rest: mapped(operator.neg, rule(-x, *rest), Bounded)


define(
    {
        "sort": _sort,
        "topk": _top,
        "median": _median,
        "kthvalue": lambda x, k, dim, keepdim: _ranked(x, dim, [k - 1], descending=False),
        "argmax": _argmax,
        "argmin": _mirrored(_argmax),
        "max": _max,
        "min": _mirrored(_max),
        "cummax": _running_max,
        "cummin": _mirrored(_running_max),
    },
    steps=0,
    rounds=False,
)
define({"amax": _largest, "amin": _mirrored(_largest)}, rounds=False)
