"""Passes over a huge tensor on its own device: writing it from a table, and reading it back into one.

Each torch call here sees one chunk, so that torch's own handling of long offsets is never relied on.
"""

import itertools
import math
from collections.abc import Iterator

import numpy as np
import torch
from torch import Tensor

from ulpcheck.oracles.formats import Array, Shape
from ulpcheck.props.cases import dtypes
from ulpcheck.props.cases.device_arrays import copied
from ulpcheck.props.huge.periods import Lines
from ulpcheck.props.kernel.guards import BITS

# In elements. A CPU's chunk stays in its cache; elsewhere a chunk has to repay a launch.
CPU_CHUNK = 2**20
DEVICE_CHUNK = 2**24
NARROWEST = 2**12  # torch reduces narrower rows several times more slowly


def written(table: Array, lines: Lines, shape: Shape, strides: Shape, device: torch.device) -> Tensor:
    source = copied(table, device)
    tensor = torch.empty_strided(shape, strides, dtype=source.dtype, device=device)
    for chunk, values in _chunks(tensor, lines, source):
        chunk.copy_(values)
    return tensor


def firsts(tensor: Tensor, lines: Lines) -> Tensor:
    """The table of each class's first element."""
    table = tensor.new_empty(lines.table_shape(tensor.shape))
    for piece, values in reversed(list(_pieces(tensor, lines, table))):
        values.copy_(piece[tuple(slice(size) for size in values.shape)])
    return table


def extremes(tensor: Tensor, lines: Lines) -> tuple[Array, Array]:
    """Two tables, between which lie all the elements of each class. One is NaN if any element is."""
    # Integers compare four times faster than half-precision floats, and in their order if the signs agree.
    low, high = _extremes(tensor.detach().view(BITS[tensor.element_size()]), lines)
    if tensor.is_floating_point() and bool(((low < 0) & (high >= 0)).any()):
        low, high = _extremes(tensor.detach(), lines)
    return dtypes.to_numpy(low.view(tensor.dtype)), dtypes.to_numpy(high.view(tensor.dtype))


def strays(tensor: Tensor, lines: Lines, low: Array, high: Array, watched: Array) -> Iterator[list[int]]:
    """For each chunk with `watched` elements outside the limits: the first and last offset, and how many."""
    limits = [copied(each, tensor.device).to(tensor.dtype) for each in (low, high)]
    for chunk, least, most, asked in _chunks(tensor, lines, *limits, copied(watched, tensor.device)):
        is_stray = ~((chunk >= least) & (chunk <= most)) & asked
        if len(found := is_stray.flatten().nonzero()):
            ends = np.unravel_index([int(found[0]), int(found[-1])], chunk.shape)
            offsets = np.dot(chunk.stride(), ends) + chunk.storage_offset() - tensor.storage_offset()
            yield [*offsets.tolist(), len(found)]


def _extremes(tensor: Tensor, lines: Lines) -> tuple[Tensor, Tensor]:
    low, high = firsts(tensor, lines), firsts(tensor, lines)
    for chunk, least, most in _chunks(tensor, lines, low, high):
        lows = highs = chunk
        for axis in [axis for axis in range(chunk.ndim) if chunk.shape[axis] > least.shape[axis]]:
            lows, highs = lows.amin(axis, keepdim=True), highs.amax(axis, keepdim=True)
        torch.minimum(least, lows, out=least)
        torch.maximum(most, highs, out=most)
    return low, high


def _pieces(tensor: Tensor, lines: Lines, *tables: Tensor) -> Iterator[list[Tensor]]:
    """Views that hold each element once, with the parts of the `tables` that broadcast against them.

    Their axes are in memory's order, and each long one has become three: repeats, copies and classes.
    """
    order = sorted(range(tensor.ndim), key=lambda axis: -tensor.stride()[axis])
    whole = [each.permute(order)[None] for each in (tensor, *tables)]
    shape = whole[0].shape
    stretches = {
        axis: lines[size].stretches(max(NARROWEST // (math.prod(shape[axis + 1 :]) * lines[size].period), 1))
        for axis, size in reversed(list(enumerate(shape)))
        if size in lines
    }
    for chosen in itertools.product(*stretches.values()):
        piece, *parts = whole
        for axis, (start, first, sizes) in zip(stretches, chosen, strict=True):
            piece = torch.unflatten(piece.narrow(axis, start, math.prod(sizes)), axis, sizes)
            parts = [torch.unflatten(x.narrow(axis, first, sizes[2]), axis, (1, 1, -1)) for x in parts]
        yield [piece, *parts]


def _chunks(tensor: Tensor, lines: Lines, *tables: Tensor) -> Iterator[list[Tensor]]:
    """The `_pieces`, cut until they are small."""
    most = CPU_CHUNK if tensor.device.type == "cpu" else DEVICE_CHUNK
    waiting = list(_pieces(tensor, lines, *tables))
    while waiting:
        piece, *parts = views = waiting.pop()
        if piece.numel() <= most:
            yield views
            continue
        # Some classes of many periods make a better chunk than all of one, unless its rows get narrow.
        axes = [axis for axis, size in enumerate(piece.shape) if size > 1]
        wide = [axis for axis in axes if parts[0].shape[axis] > 1 and piece.stride(axis) >= NARROWEST]
        axis = (wide or axes)[0]
        step = max(most * piece.shape[axis] // piece.numel(), 1)
        for first in range(0, piece.shape[axis], step):
            length = min(step, piece.shape[axis] - first)
            waiting.append([x.narrow(axis, first, length) if x.shape[axis] > 1 else x for x in views])
