"""Choosing tiles, so that each is small and little is computed twice.

A tile's size is that of the largest array on the way to it. In attention that is a block of scores, whichever
output is wanted, so all of them are cut along the queries and share one pass.
"""

import itertools
from collections.abc import Callable, Sequence
from typing import NamedTuple

from ulpcheck.oracles.engine.gathering import Gathering
from ulpcheck.oracles.engine.graph import Node
from ulpcheck.oracles.engine.plans import Request, planned
from ulpcheck.oracles.engine.regions import Region, extent, volume, with_span

# Halving an axis can save half of the work. The first that saves this much is cut, since earlier axes lie
# further apart in memory.
_WELL_CUT = 0.4
# The typical-error test pools blocks of so many rows, which is quicker if a tile holds whole ones.
_ROUND = 16


class Sweep(NamedTuple):
    """Some requests, cut alike. Each tile has a part of each."""

    tiles: list[list[Request]]
    size: int  # that a tile's arrays are meant to stay within


class _Halving(NamedTuple):
    axis: int
    saved: float  # a share of the elements that are computed
    per_index: int  # the largest array that shrinks, at one index of the axis
    reused: int  # the largest operand or result of a product that does not, and so is read by every tile


class Cut:
    """How a request is cut: one index at a time along its `axes`, but `step` at a time along the last.

    The sizes are in elements: of a usual tile, of a row that is not worth cutting, and of the largest tile.
    """

    def __init__(self, request: Request, is_given: Callable[..., bool], tile: int, row: int, most: int):
        self.node, self.region = request
        self._is_given, self.size, self.step, self.axes = is_given, tile, 1, list[int]()
        self.arrays, region = self._arrays(self.region), self.region
        while halving := self._best_halving(region):
            self.axes.append(halving.axis)
            self.size = max(self.size, min(2 * halving.reused, most))
            self.step = max(self.size // halving.per_index, 1)
            if halving.per_index <= max(self.size, row):
                self.size = max(self.size, halving.per_index)
                break
            region = _narrowed(region, halving.axis, 0, 1)
        self.lengths = tuple(extent(self.region)[axis] for axis in self.axes)

    def parts(self, step: int) -> list[Request]:
        steps, regions = [*[1] * len(self.axes), step][1:], [self.region]
        for axis, length, step in zip(self.axes, self.lengths, steps, strict=True):
            step = step // _ROUND * _ROUND if _ROUND < step < length else step
            starts = itertools.product(regions, range(0, length, step))
            regions = [_narrowed(region, axis, start, step) for region, start in starts]
        return [(self.node, region) for region in regions]

    def _best_halving(self, region: Region) -> _Halving | None:
        """None if no axis makes any array smaller that is too large."""
        before, found = self._arrays(region), []
        largest = dict(sorted(before, key=lambda each: each[1]))
        for axis, length in enumerate(extent(region)):
            if length < 2 or max(largest.values()) <= self.size:
                continue
            after = self._arrays(_narrowed(region, axis, 0, length // 2))
            shrunk = {node: elements for node, elements in after if 4 * elements <= 3 * largest[node]}
            if not any(largest[node] > self.size for node in shrunk):
                continue
            of_products = {each for node, _ in after if node.reuses for each in (node, *node.operands)}
            reused = max((n for node, n in after if node in of_products and node not in shrunk), default=0)
            saved = 1 - sum(n for _, n in after) / sum(n for _, n in before)
            found.append(_Halving(axis, saved, -(-max(shrunk.values()) // (length // 2)), reused))
            if saved >= _WELL_CUT:
                break
        return max(found, key=lambda each: each.saved, default=None)

    def _arrays(self, region: Region) -> list[tuple[Node, int]]:
        """Each that is held on the way to the region, by its node and its count of elements."""
        return [
            (node, volume(node.reduction.result_of(box) if isinstance(node, Gathering) else box))
            for node, box in planned([(self.node, region)], self._is_given)
        ]


def sweeps(cuts: Sequence[Cut]) -> list[Sweep]:
    """Like cuts share a sweep if they have a large array in common, as the tensors of a list do not."""
    groups: dict[Cut, list[Cut]] = {}
    first_with: dict[tuple[Node, tuple[int, ...]], Cut] = {}
    for cut in cuts:
        most = max(elements for _, elements in cut.arrays)
        keys = [(node, cut.lengths) for node, elements in cut.arrays if 4 * elements >= most]
        first = next((first_with[key] for key in keys if key in first_with), cut)
        groups.setdefault(first, []).append(cut)
        first_with |= {key: first for key in keys if key not in first_with}
    return list(map(_shared, groups.values()))


def _shared(cuts: list[Cut]) -> Sweep:
    """One that reuses a large operand needs its long step more than the others need a short one."""
    size = max(each.size for each in cuts)
    step = min(each.step * size // each.size for each in cuts)
    return Sweep(list(map(list, zip(*(each.parts(step) for each in cuts), strict=True))), size)


def _narrowed(region: Region, axis: int, start: int, length: int) -> Region:
    low, high = region[axis]
    return with_span(region, axis, (low + start, min(low + start + length, high)))
