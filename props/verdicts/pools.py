"""Sums of squared errors over a whole output, and over each of its rows, columns, tiles and channels."""

import math
from functools import lru_cache
from typing import NamedTuple

import numpy as np

from ulpcheck.oracles.arrays import asarray
from ulpcheck.oracles.engine.regions import Region, subscript
from ulpcheck.oracles.formats import Array, Shape

# A smaller part has too few errors to pool.
LEAST_PART = 16
_TILE = 16


class Partition(NamedTuple):
    """Equal boxes that cover an output of `shape`."""

    name: str
    box: Shape
    shape: Shape

    @property
    def cells(self) -> Shape:
        return tuple(-(-size // side) for size, side in zip(self.shape, self.box, strict=True))

    def add(self, totals: Array, values: Array, region: Region) -> None:
        """Adds the values in a region of the output to the `totals` of their cells."""
        if spanned := tuple(axis for axis, side in enumerate(self.box) if side >= self.shape[axis]):
            values = asarray(values.sum(spanned, keepdims=True))
        for axis, ((start, stop), side) in enumerate(zip(region, self.box, strict=True)):
            if side == 1 or values.shape[axis] == 1:
                continue
            if start % side or stop % side:
                edges = np.arange(start // side * side, stop, side)
                values = np.add.reduceat(values, np.maximum(edges - start, 0), axis)
            else:  # several times as fast
                blocks = (*values.shape[:axis], -1, side, *values.shape[axis + 1 :])
                values = values.reshape(*blocks).sum(axis + 1)
        spans = zip(region, self.box, strict=True)
        totals[tuple(slice(start // side, -(-stop // side)) for (start, stop), side in spans)] += values

    def subscript(self, cell: int) -> str:
        """Of one cell, as in `[3, :]`. Nothing for the whole."""
        sides = zip(map(int, np.unravel_index(cell, self.cells)), self.box, self.shape, strict=True)
        region = tuple((index * side, min((index + 1) * side, size)) for index, side, size in sides)
        return subscript(region, self.shape) if self.box != self.shape else ""


@lru_cache(256)
def partitions(shape: Shape) -> list[Partition]:
    """The whole output first."""
    ones = (1,) * len(shape)
    side = _TILE if math.prod(shape[-2:-1]) >= _TILE else _TILE**2 // math.prod(shape[-2:-1])
    boxes = {
        "row": (*ones[:-1], *shape[-1:]),
        "column": (*shape[:-1], *ones[-1:]),
        "tile": tuple(map(min, (*ones, _TILE, side)[2:], shape)),
        "channel": (*shape[:1], *ones[1:2], *shape[2:]),
    }
    found = {shape: "whole"}
    for name, box in boxes.items():
        if math.prod(box) >= LEAST_PART:
            found.setdefault(box, name)
    return [Partition(name, box, shape) for box, name in found.items()]


class Pool:
    """`totals` has an array of cells for each partition."""

    def __init__(self, shape: Shape) -> None:
        self.partitions = partitions(shape)
        self.totals = [np.zeros(each.cells) for each in self.partitions]

    def add(self, values: Array, region: Region) -> None:
        for index, partition in enumerate(self.partitions):
            self.totals[index] = np.asarray(self.totals[index], like=asarray(values))  # on their device
            partition.add(self.totals[index], values, region)

    @property
    def whole(self) -> float:
        return float(self.totals[0].sum())
