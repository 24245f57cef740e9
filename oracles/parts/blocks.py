"""Which elements of a tensor share a scale."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from ulpcheck.errors import BadValue
from ulpcheck.oracles.bounded import Bounded
from ulpcheck.oracles.formats import Shape

Block = str | int | Sequence[int]  # "tensor", "row", a length along the last axis, or rows and columns


class Blocks(NamedTuple):
    """Those at the end of an axis may be partial."""

    shape: Shape
    sizes: Shape  # of one block, along each axis

    @staticmethod
    def of(shape: Shape, block: Block) -> "Blocks":
        if isinstance(block, str):
            last = shape if block == "tensor" else shape[-1:]
        else:
            last = (block,) if isinstance(block, int) else tuple(block)
        if len(last) > len(shape):
            raise BadValue(f"block={block!r} does not fit shape {shape}, which has too few axes")
        return Blocks(shape, (1,) * (len(shape) - len(last)) + tuple(max(each, 1) for each in last))

    @property
    def counts(self) -> Shape:
        """The shape of the scales."""
        return tuple(-(-length // size) for length, size in zip(self.shape, self.sizes, strict=True))

    def fit(self, scales: Shape) -> bool:
        """Whether scales of that shape are one for each block. They may lack axes of size 1."""
        if len(scales) == len(self.counts):
            return scales == self.counts
        return [each for each in scales if each != 1] == [each for each in self.counts if each != 1]

    def maxima(self, x: Bounded) -> Bounded:
        for axis, (length, size, count) in enumerate(zip(self.shape, self.sizes, self.counts, strict=True)):
            if count == 1:
                x = x.max(axis)
            elif size > 1:  # a partial block repeats its last element
                index = np.minimum(np.arange(count * size), length - 1).reshape(count, size)
                x = x.take(index, axis).max(axis + 1, keepdim=False)
        return x

    def spread(self, scales: Bounded) -> Bounded:
        """Each element's own, in a shape that broadcasts to the tensor's."""
        scales = scales.reshape(self.counts)
        for axis, (length, size, count) in enumerate(zip(self.shape, self.sizes, self.counts, strict=True)):
            if count != 1 and size > 1:
                scales = scales.take(np.arange(length) // size, axis)
        return scales
