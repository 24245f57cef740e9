"""What each of torch's tensors stands for in the graph.

A value belongs to a storage, and a tensor is read from it by its strides. So no view needs a rule, and a
write through one view shows in all the others.
"""

import itertools
from typing import NamedTuple

import numpy as np
import torch

from ulpcheck.oracles.bounded import Bounded, UnsupportedFormula
from ulpcheck.oracles.formats import Array, Shape
from ulpcheck.oracles.functions import concatenate
from ulpcheck.props.tracing.ranking import Indices

# With None, the storage's real numbers are its value, as for most integers. An error is raised if it is read.
Content = Bounded | Indices | UnsupportedFormula | None


class Geometry(NamedTuple):
    shape: Shape
    strides: Shape
    offset: int

    @staticmethod
    def of(tensor: torch.Tensor) -> "Geometry":
        return Geometry(tuple(tensor.shape), tensor.stride(), int(tensor.storage_offset()))

    @property
    def axes(self) -> list[int]:
        """Those that move through memory, the outermost first."""
        moving = [axis for axis, size in enumerate(self.shape) if size > 1 and self.strides[axis]]
        return sorted(moving, key=lambda axis: -self.strides[axis])

    @property
    def may_repeat(self) -> bool:
        """Whether it is expanded, or an axis starts again inside the others' reach, as `unfold`'s does."""
        reaches = [(self.shape[axis] - 1) * self.strides[axis] for axis in self.axes]
        overlaps = (self.strides[axis] <= sum(reaches[at + 1 :]) for at, axis in enumerate(self.axes))
        return 0 in self.strides or any(overlaps)

    def places(self) -> Array:
        steps = [np.arange(size) * stride for size, stride in zip(self.shape, self.strides, strict=True)]
        return np.asarray(sum(np.ix_(*steps), self.offset))


class Memory:
    """Of one tensor's storage, which `base` fills."""

    def __init__(self, tensor: torch.Tensor, varies: bool) -> None:
        own = Geometry.of(tensor)
        is_packed = tensor.is_contiguous() or not own.may_repeat
        fills = not tensor.numel() or (is_packed and tensor.nbytes == tensor.untyped_storage().nbytes())
        self.base = tensor.as_strided(*own) if fills else whole_storage(tensor)
        self.geometry = Geometry.of(self.base)
        self.content: Content = None
        self.views: dict[Geometry, Bounded] = {}
        self.varies = varies  # with the case's floating-point inputs
        self.is_users = False  # it is a copy of one that the code holds, and is not given
        self.was_written = False

    def seen_as(self, value: Bounded, view: Geometry) -> Bounded:
        """`value` has the base's shape."""
        if view == self.geometry:
            return value
        if 0 in view.shape:
            return value.constant(0).expand((1,) * len(view.shape)).expand(view.shape)
        packed, axes = self._packed(value), view.axes
        steps = [self.base.numel(), *(view.strides[axis] for axis in axes), 1]
        if not any(outer % inner for outer, inner in itertools.pairwise(steps)):
            grid = [outer // inner for outer, inner in itertools.pairwise(steps)]
            starts, sizes = np.unravel_index(view.offset, grid), [*(view.shape[axis] for axis in axes), 1]
            if all(start + size <= room for start, size, room in zip(starts, sizes, grid, strict=True)):
                x = packed.reshape(grid)
                for axis, (start, size) in enumerate(zip(starts, sizes, strict=True)):
                    x = x if size == grid[axis] else x.take(np.arange(start, start + size), axis)
                x = x.permute(*np.argsort(axes).tolist(), len(axes))
                kept = [size if axis in axes else 1 for axis, size in enumerate(view.shape)]
                return x.reshape(kept).expand(view.shape)
        return packed.reshape(-1).take(view.places(), 0)

    def overwritten(self, old: Bounded, view: Geometry, new: Bounded) -> Bounded:
        """The base's value once `new` has been written through `view`."""
        if view == self.geometry:
            return new
        count = self.base.numel()
        sources = np.arange(count)
        sources[view.places().ravel()] = count + np.arange(np.prod(view.shape, dtype=int))
        both = concatenate([self._packed(old).reshape(count), new.reshape(-1)], 0)
        return both.take(sources[self.geometry.places()], 0)

    def _packed(self, value: Bounded) -> Bounded:
        axes = self.geometry.axes
        return value.permute(*(axis for axis in range(value.ndim) if axis not in axes), *axes)


def whole_storage(tensor: torch.Tensor) -> torch.Tensor:
    return tensor.detach().as_strided((tensor.untyped_storage().nbytes() // tensor.element_size(),), (1,), 0)
