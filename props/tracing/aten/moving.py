"""Indexing, padding, joining and scattering.

Most of these only move elements. torch then shows where to, by running the call on the elements' numbers.
"""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch

from ulpcheck.oracles.bounded import Bounded, where
from ulpcheck.oracles.formats import Array, Shape
from ulpcheck.oracles.functions import concatenate, flip, scattered, with_gradient
from ulpcheck.props.process import internals
from ulpcheck.props.tracing.aten.reductions import product
from ulpcheck.props.tracing.aten.steps import backward_of, held, number, operand, with_steps
from ulpcheck.props.tracing.table import CALL, define

Indices = Sequence[Array | None]


def _numbers(shape: Shape, start: int = 0) -> torch.Tensor:
    return torch.arange(start, start + math.prod(shape), dtype=torch.float64, device="cpu").reshape(shape)


def _positions(numbers: torch.Tensor) -> Array:
    return numbers.numpy().astype(np.intp)


def _moved(*arguments: Any, **keywords: Any) -> Bounded:
    """The elements are numbered from 1, so that 0 is a zero that the call filled in."""
    function, sources = CALL.get().op.function, [number(np.zeros(1))]
    parameters = internals.schema_of(function).arguments

    def numbered(value: Any, is_fill: bool = False) -> Any:
        if isinstance(value, list | tuple):
            return [numbered(each) for each in value]
        if isinstance(value, Bounded) or is_fill:
            start = sum(each.shape[0] for each in sources)
            sources.append(operand(value).reshape(-1))
            return _numbers(value.shape, start) if isinstance(value, Bounded) else start
        return torch.from_numpy(value) if isinstance(value, np.ndarray) else value

    given = [numbered(x, str(at.type) == "number") for x, at in zip(arguments, parameters, strict=False)]
    found = _positions(function(*given, **keywords))
    if len(sources) == 2 and found.all():
        return sources[1].take(found - 1, 0)
    return concatenate(sources, 0).take(found, 0)


def _unpool(x: Bounded, indices: Array, size: Shape, *rest: Any) -> Bounded:
    """Overlapping windows can name one place twice, and torch gives the gradient to both."""
    y, planes = _moved(x, indices, size, *rest), x.shape[: -len(size)]
    starts = np.arange(math.prod(planes)).reshape(*planes, *[1] * len(size)) * math.prod(size)
    return with_gradient(y, (x, lambda g, _: g.reshape(-1).take(starts + indices, 0)))


def _put(x: Bounded, index: Array, source: Bounded, accumulate: bool) -> Bounded:
    size = max(math.prod(x.shape), 1)
    return _combined(x, index % size, source) if accumulate else _moved(x, index, source)


def _cat(tensors: Sequence[Bounded | Array], dim: int) -> Bounded:
    """torch leaves out an empty vector, whatever the others' rank."""
    parts = [number(each) for each in tensors]
    return concatenate([each for each in parts if each.shape != (0,)] or parts[:1], dim)


def _embedding(weight: Bounded, indices: Array, padding: int, by_frequency: bool, *sparse: bool) -> Bounded:
    share = np.where(np.arange(weight.shape[0]) == padding, 0.0, 1.0)
    if by_frequency:
        share /= np.maximum(np.bincount(indices.ravel(), minlength=len(share)), 1)
    if padding >= 0 or by_frequency:
        column = share[:, None]
        weight = with_gradient(weight, (weight, lambda g, _: where(column > 0, g * column, 0)))
    return weight.take(indices, 0)


def _embedding_backward(g: Bounded, indices: Array, rows: int, *options: Any) -> Bounded:
    weight = number(0).expand((rows, g.shape[-1]))
    return backward_of(lambda cut: _embedding(cut, indices, *options), g, weight)[0]


def _combined(x: Bounded, at: Array, values: Bounded, how: str = "sum", include_self: bool = True) -> Bounded:
    """`x`, with each of `values` combined into the element whose number is `at`."""
    size, at = math.prod(x.shape), at.ravel()
    own = np.arange(size) if include_self else np.setdiff1d(np.arange(size), at)
    terms, at = concatenate([x.reshape(size).take(own, 0), values.reshape(-1)], 0), np.concatenate([own, at])
    counts = np.bincount(at, minlength=size)
    if how in ("sum", "add", "mean"):
        total = scattered(terms, at, size, 0)
        return (held(total) / counts if how == "mean" else total).reshape(x.shape)
    turns = np.arange(counts.max(initial=1))
    slots = np.minimum((np.cumsum(counts) - counts)[:, None] + turns, len(at) - 1)
    table, used = terms.take(np.argsort(at, kind="stable")[slots], 0), turns < counts[:, None]
    if how == "amax":
        return where(used, table, -math.inf).max(1).reshape(x.shape)
    if how == "amin":
        return -where(used, -table, -math.inf).max(1).reshape(x.shape)
    # Backward multiplies by the whole product, and then divides by a factor.
    return with_steps(product(where(used, table, 1), 1), 1).reshape(x.shape)


def _scatter(x: Bounded, dim: int, index: Array, source: Any, reduce: str = "sum", **how: bool) -> Bounded:
    at = _positions(_numbers(x.shape).gather(dim, torch.from_numpy(index)))
    values = operand(source)
    values = values[tuple(map(slice, index.shape))] if values.ndim == index.ndim else values.reshape(-1)[:1]
    return _combined(x, at, values.expand(at.shape or values.shape), reduce, **how) if at.size else x


def _index_reduce(x: Bounded, dim: int, index: Array, source: Bounded, reduce: str, **how: bool) -> Bounded:
    at = _positions(_numbers(x.shape).index_select(dim, torch.from_numpy(index)))
    return _combined(x, at, source, reduce, **how)


def _index_add(x: Bounded, dim: int, index: Array, source: Bounded, *, alpha: float = 1) -> Bounded:
    source = source if alpha == 1 else held(source * operand(alpha))
    if not x.ndim:
        return x + source.sum(keepdim=False)
    (axis,) = x.axes(dim)
    at = np.concatenate([np.arange(x.shape[axis]), index.ravel()])
    return scattered(concatenate([x, source], axis), at, x.shape[axis], axis)


def _index_put(x: Bounded, indices: Indices, values: Bounded, accumulate: bool, *unsafe: bool) -> Bounded:
    if not accumulate:
        return _moved(x, indices, number(values))
    keys = [None if each is None else torch.from_numpy(each) for each in indices]
    at = _positions(torch.ops.aten.index(_numbers(x.shape), keys))
    return _combined(x, at, values.reshape(values.shape[-at.ndim :] if at.ndim else ()).expand(at.shape))


def _bags(weight: Bounded, indices: Array, offsets: Array, *rest: Any) -> tuple[Any, ...]:
    by_frequency, mode, _, scales, has_last, padding = rest
    count, width = len(offsets) - has_last, weight.shape[1]
    bag = np.searchsorted(offsets, np.arange(len(indices)), side="right") - 1
    kept = np.flatnonzero((indices != padding) & (bag < count))
    rows = _embedding(weight, indices[kept], -1, by_frequency)
    rows = rows if scales is None else held(rows * scales.take(kept, 0).unsqueeze(1))
    at, empty = bag[kept, None] * width + np.arange(width), number(0).expand((count, width))
    return _combined(empty, at, rows, ("sum", "mean", "amax")[mode], include_self=False), None, None, None


define(
    {
        "cat": _cat,
        "flip": flip,
        "tril": lambda x, diagonal: where(np.tri(x.shape[-2], x.shape[-1], diagonal, bool), x, 0),
        "triu": lambda x, diagonal: where(~np.tri(x.shape[-2], x.shape[-1], diagonal - 1, bool), x, 0),
        "constant_pad_nd roll diag_embed pixel_shuffle pixel_unshuffle channel_shuffle": _moved,
        "index_copy index_fill slice_scatter select_scatter diagonal_scatter copy": _moved,
        "max_unpool2d max_unpool3d": _unpool,
    },
    steps=0,
    rounds=False,
)
# These may take an element twice, so that its gradient is a sum.
define(
    {
        "index_select": lambda x, dim, index: x.take(index.reshape(-1), dim) if x.ndim else x,
        "embedding": _embedding,
        "index _unsafe_index gather take masked_select masked_scatter repeat im2col": _moved,
        **{f"reflection_pad{n}d replication_pad{n}d": _moved for n in (1, 2, 3)},
        **{f"upsample_nearest{n}d _upsample_nearest_exact{n}d": _moved for n in (1, 2, 3)},
    },
    rounds=False,
)
define(
    {
        "scatter": lambda *x, reduce=None: _scatter(*x, *[reduce]) if reduce else _moved(*x),
        "scatter_add scatter_reduce": _scatter,
        "put": _put,
        "index_add": _index_add,
        "embedding_dense_backward": _embedding_backward,
        "index_reduce": _index_reduce,
        "index_put _unsafe_index_put _index_put_impl": _index_put,
        "_embedding_bag _embedding_bag_forward_only": _bags,
    }
)
