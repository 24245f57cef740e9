"""Passes over a huge tensor on its own device: writing it from a table, and reading it back into one.

Each torch call here sees one chunk, so that torch's own handling of long offsets is never relied on.
"""

import math
from collections.abc import Callable, Iterator
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from ulpcheck.oracles.formats import Array, Shape
from ulpcheck.props.cases import dtypes
from ulpcheck.props.huge.periods import Line, Lines

# In elements. A CPU's chunk stays in its cache; elsewhere a chunk has to repay a launch.
CPU_CHUNK = 2**20
DEVICE_CHUNK = 2**24
NARROWEST = 2**12  # torch reduces narrower rows several times more slowly
REPEATS = 8  # periods in a chunk, at least, so that the extremes so far are seldom touched
HELD = 2**23  # what a pass over the outermost axis may leave, before another axis goes first

_Place = tuple[slice | None, ...]
_BITS = {2: torch.int16, 4: torch.int32, 8: torch.int64}


class Strays(NamedTuple):
    """Elements outside their limits: how many, and the first and last offset of those in each chunk."""

    number: int
    spans: list[tuple[int, int]]


def written(table: Array, lines: Lines, shape: Shape, strides: Shape, device: torch.device) -> Tensor:
    source = _on(device, table)
    tensor = torch.empty_strided(shape, strides, dtype=source.dtype, device=device)
    sweep = _Sweep(tensor, lines)
    sweep.write(sweep.view, sweep.partly_spread(source), sweep.axes[:1])
    return tensor


def extremes(tensor: Tensor, lines: Lines) -> tuple[Array, Array]:
    """Two tables, between which lie all the elements of each class. One is NaN if any element is."""
    sweep = _Sweep(tensor.detach(), lines)
    # Integers compare four times faster than half-precision floats, and in their order if the signs agree.
    low, high = sweep.extremes(sweep.view.view(_BITS[tensor.element_size()]))
    if tensor.is_floating_point() and bool(((low < 0) & (high >= 0)).any()):
        low, high = sweep.extremes(sweep.view)
    return sweep.table(low.view(tensor.dtype)), sweep.table(high.view(tensor.dtype))


def firsts(tensor: Tensor, lines: Lines) -> Array:
    """The table of each class's first element."""
    sweep = _Sweep(tensor.detach(), lines)
    part = sweep.view
    for axis, line in sweep.axes:
        part = _firsts_along(part, axis, line)
    return sweep.table(part)


def strays(tensor: Tensor, lines: Lines, low: Array, high: Array, watched: Array) -> Strays:
    """The elements of the `watched` classes that are not from `low` to `high`."""
    sweep = _Sweep(tensor.detach(), lines)
    limits = [_on(tensor.device, each).to(tensor.dtype) for each in (low, high)]
    tables = [sweep.partly_spread(each) for each in (*limits, _on(tensor.device, watched))]
    number = 0
    spans: list[tuple[int, int]] = []
    for axis, line in sweep.axes[:1] or [(0, Line(len(sweep.view), len(sweep.view)))]:
        for chunk, place in _chunks(sweep.view, axis, line):
            least, most, asked = (each[place] for each in tables)
            is_stray = ~((chunk >= least) & (chunk <= most)) & asked
            if found := int(is_stray.count_nonzero()):
                start = int(chunk.storage_offset()) - int(tensor.storage_offset())
                first, last = _span(is_stray, chunk.stride())
                number, spans = number + found, [*spans, (start + first, start + last)]
    return Strays(number, spans)


class _Sweep:
    """`view` is the tensor with its axes in memory's order, and `axes` its long ones in a pass's order."""

    def __init__(self, tensor: Tensor, lines: Lines) -> None:
        self._rank = tensor.ndim
        self._order = sorted(range(tensor.ndim), key=lambda axis: -tensor.stride()[axis])
        self.view = self._ordered(tensor)
        self.axes = [(axis, lines[size]) for axis, size in enumerate(self.view.shape) if size in lines]
        if self.axes and self._left_by(self.axes[0]) > HELD:
            self.axes.sort(key=self._left_by)

    def table(self, part: Tensor) -> Array:
        array = dtypes.to_numpy(part)
        return np.array(array.transpose(np.argsort(self._order)) if self._rank else array[0], order="C")

    def partly_spread(self, table: Tensor) -> Tensor:
        """At full length along every axis but the first of a pass."""
        part = self._ordered(table)
        for axis, line in reversed(self.axes[1:]):
            wider = part.new_empty((*part.shape[:axis], line.length, *part.shape[axis + 1 :]))
            self.write(wider, part, [(axis, line)])
            part = wider
        return part

    def write(self, target: Tensor, source: Tensor, along: list[tuple[int, Line]]) -> None:
        if not along:
            target.copy_(source)
        for axis, line in along:
            for chunk, place in _chunks(target, axis, line):
                chunk.copy_(source[place])

    def extremes(self, view: Tensor) -> tuple[Tensor, Tensor]:
        low = high = view
        for axis, line in self.axes:
            if low is high:
                low, high = _folded(low, axis, line, _LOWEST, _HIGHEST)
            else:
                (low,), (high,) = _folded(low, axis, line, _LOWEST), _folded(high, axis, line, _HIGHEST)
        return low, high

    def _ordered(self, tensor: Tensor) -> Tensor:
        return tensor.permute(self._order) if self._rank else tensor[None]

    def _left_by(self, along: tuple[int, Line]) -> int:
        return self.view.numel() // along[1].length * along[1].classes


class _Extreme(NamedTuple):
    along: Callable[..., Tensor]
    of_two: Callable[..., Tensor]


_LOWEST, _HIGHEST = _Extreme(torch.amin, torch.minimum), _Extreme(torch.amax, torch.maximum)


def _folded(tensor: Tensor, axis: int, line: Line, *kinds: _Extreme) -> list[Tensor]:
    """One element of each class along `axis`, for each kind of extreme."""
    results = [_firsts_along(tensor, axis, line) for _ in kinds]
    for chunk, place in _chunks(tensor, axis, line):
        for kind, result in zip(kinds, results, strict=True):
            part, so_far = chunk, result[place]
            for each in (axis, axis + 1):
                part = part if part.shape[each] == 1 else kind.along(part, each, keepdim=True)
            kind.of_two(so_far, part, out=so_far)
    return results


def _firsts_along(tensor: Tensor, axis: int, line: Line) -> Tensor:
    marks = [tensor.narrow(axis, mark, 1) for mark in line.marks]
    return torch.cat([tensor.narrow(axis, 0, line.period), *marks], axis)


def _chunks(tensor: Tensor, axis: int, line: Line) -> Iterator[tuple[Tensor, _Place]]:
    """Views in which `axis` has become (repeats, copies, classes), each with the index of its classes.

    A table at that index broadcasts against the chunk.
    """
    size = CPU_CHUNK if tensor.device.type == "cpu" else DEVICE_CHUNK
    inside = tensor.shape[axis + 1 :]
    copies = max(NARROWEST // (math.prod(inside) * line.period), 1)
    for start, repeats, group, classes in line.pieces(copies):
        sizes = (repeats, group, classes.stop - classes.start)
        piece = tensor.narrow(axis, start, math.prod(sizes))
        for outside in _blocks(piece, axis, size):
            part = piece[outside]
            part = part.view(*part.shape[:axis], *sizes, *inside)
            # Where a period outgrows a chunk, some classes of several periods make a better one.
            span = max(size * repeats * sizes[2] // (part.numel() * min(REPEATS, repeats)), 1)
            for low in range(0, sizes[2], span):
                some = part.narrow(axis + 2, low, min(span, sizes[2] - low))
                own = slice(classes.start + low, classes.start + low + some.shape[axis + 2])
                step = max(size * repeats // some.numel(), 1)
                for first in range(0, repeats, step):
                    yield some.narrow(axis, first, min(step, repeats - first)), (*outside, None, None, own)


def _blocks(piece: Tensor, axis: int, size: int) -> list[tuple[slice, ...]]:
    """Indices of the axes before `axis`, which cut the longest of them into parts of about `size`."""
    if not axis:
        return [()]
    longest = max(range(axis), key=lambda each: piece.shape[each])
    step = max(size * piece.shape[longest] // piece.numel(), 1)
    return [
        tuple(slice(first, first + step) if each == longest else slice(None) for each in range(axis))
        for first in range(0, piece.shape[longest], step)
    ]


def _span(is_stray: Tensor, strides: tuple[int, ...]) -> tuple[int, int]:
    """The least and the greatest offset at which `is_stray` holds, were it laid out with `strides`."""
    ends = []
    for end in (0, -1):
        part, offset = is_stray, 0
        for axis in sorted(range(part.ndim), key=lambda axis: -strides[axis]):
            others = [each for each in range(part.ndim) if each != axis]
            index = int(part.view(torch.uint8).amax(others).nonzero()[end]) if part.shape[axis] > 1 else 0
            part, offset = part.narrow(axis, index, 1), offset + index * strides[axis]
        ends.append(offset)
    return ends[0], ends[1]


def _on(device: torch.device, table: Array) -> Tensor:
    return dtypes.to_torch(np.array(table, order="C")).to(device)
