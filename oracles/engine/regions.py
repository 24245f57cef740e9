"""Regions: boxes of an array's elements."""

import math
from functools import lru_cache

import numpy as np

from ulpcheck.oracles.arrays import asarray
from ulpcheck.oracles.formats import Array, Shape

Region = tuple[tuple[int, int], ...]  # a start and a stop for each axis

# A formula's nodes share a few shapes, and in a small case working these out costs more than the rules.
_recent = lru_cache(1024)
broadcast_shapes = _recent(np.broadcast_shapes)


@_recent
def whole(shape: Shape) -> Region:
    return tuple((0, size) for size in shape)


@_recent
def extent(region: Region) -> Shape:
    return tuple(stop - start for start, stop in region)


@_recent
def volume(region: Region) -> int:
    return math.prod(extent(region))


def cut(array: Array, region: Region) -> Array:
    return asarray(array[tuple(slice(*span) for span in region)])


def subscript(region: Region, shape: Shape) -> str:
    """As Python would index it, such as `[3, :, 16:32]`."""

    def spelt(span: tuple[int, int], size: int) -> str:
        start, stop = span
        return str(start) if stop - start == 1 else ":" if stop - start == size else f"{start}:{stop}"

    return f"[{', '.join(map(spelt, region, shape))}]"


def with_span(region: Region, axis: int, span: tuple[int, int]) -> Region:
    return (*region[:axis], span, *region[axis + 1 :])


@_recent
def broadcast_from(region: Region, shape: Shape) -> Region:
    return tuple((0, 1) if size == 1 else span for span, size in zip(region, shape, strict=True))


def flat_positions(region: Region, shape: Shape) -> Array:
    """The row-major positions of a region's elements."""
    positions: Array = np.zeros(1, dtype=np.intp)
    for span, size in zip(region, shape, strict=True):
        positions = (positions[:, None] * size + np.arange(*span)).ravel()
    return positions
