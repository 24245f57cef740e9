"""Choosing tiles, so that each is small and little is computed twice.

A tile's size is that of the largest array on the way to it. In attention that is a block of scores, whichever
output is wanted, so all of them are cut along the queries and share one pass.
"""

import itertools
import math
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

from ulpcheck.oracles.engine.graph import Node, Reduction
from ulpcheck.oracles.engine.plans import Request, planned
from ulpcheck.oracles.engine.regions import Region, extent, volume, with_span

# Halving an axis can save half of the work. The first that saves this much is cut, since earlier axes lie
# further apart in memory.
_WELL_CUT = 0.4
# The typical-error test pools blocks of so many rows, which is quicker if a tile holds whole ones.
_ROUND = 16


class NodeRegion(NamedTuple):
    """A region of a node's elements; or with `folds`, of the space of a reduction's terms."""

    node: Node
    region: Region
    folds: bool = False

    def needs(self) -> list[Request]:
        if self.folds and isinstance(self.node, Reduction):
            return self.node.needs_to_fold(self.region)
        return [(self.node, self.region)]

    def finished(self) -> "NodeRegion":
        """A reduction that has all its terms in a tile is finished there, and other parts can share it."""
        node, region = self.node, self.region
        if self.folds and isinstance(node, Reduction) and node.spanned(region) == region:
            return NodeRegion(node, node.result_of(region))
        return self

    def cut(self, axis: int, start: int, length: int) -> "NodeRegion":
        low, high = self.region[axis]
        return self._replace(
            region=with_span(self.region, axis, (low + start, min(low + start + length, high)))
        )


class Sizes(NamedTuple):
    """In elements: of a usual tile; of a row that is not worth cutting; and of the largest tile."""

    tile: int
    row: int
    most: int


class Sweep(NamedTuple):
    """Parts that are cut alike: one index at a time along their `axes`, but for `step` along the last."""

    parts: list[NodeRegion]
    axes: list[tuple[int, ...]]  # of each part
    lengths: tuple[int, ...]
    step: int
    size: int  # that a tile's arrays are meant to stay within

    @property
    def tiles(self) -> int:
        return math.prod(self.lengths[:-1]) * -(-math.prod(self.lengths[-1:]) // self.step)

    def tile(self, number: int) -> list[NodeRegion]:
        parts, steps = self.parts, [*[1] * len(self.lengths), self.step][1:]
        for level in reversed(range(len(self.lengths))):
            number, index = divmod(number, -(-self.lengths[level] // steps[level]))
            parts = [
                part.cut(axes[level], index * steps[level], steps[level])
                for part, axes in zip(parts, self.axes, strict=True)
            ]
        return [each.finished() if self.tiles > 1 else each for each in parts]


def sweeps(
    parts: Sequence[NodeRegion], sizes: Sizes, is_given: Callable[[Node, Region], bool]
) -> Iterator[Sweep]:
    for group in _sharing([_alone(part, sizes, is_given) for part in parts], is_given):
        lengths = group[0].lengths
        # A part that reuses a large operand needs its long step more than the others need a short one.
        size = max(each.size for each in group)
        step = min(each.step * size // each.size for each in group)
        axes = list(itertools.chain.from_iterable(each.axes for each in group))
        yield Sweep(
            [each.parts[0] for each in group], axes, lengths, _rounded(step, math.prod(lengths[-1:])), size
        )


def _sharing(alone: list[Sweep], is_given: Callable[[Node, Region], bool]) -> list[list[Sweep]]:
    """Groups that are cut alike and have a large array in common, as the tensors of a list do not."""
    groups: dict[tuple[Node, tuple[int, ...]], list[Sweep]] = {}
    found: list[list[Sweep]] = []
    for sweep in alone:
        arrays = _arrays(sweep.parts[0], is_given) if len(alone) > 1 else []
        most = max((elements for _, elements in arrays), default=0)
        keys = [(node, sweep.lengths) for node, elements in arrays if 4 * elements >= most]
        group = next((groups[key] for key in keys if key in groups), [])
        found += [] if group else [group]
        group.append(sweep)
        groups |= {key: group for key in keys if key not in groups}
    return found


def _alone(whole: NodeRegion, sizes: Sizes, is_given: Callable[[Node, Region], bool]) -> Sweep:
    part, lengths, size = whole, extent(whole.region), sizes.tile
    axes, step = list[int](), 1
    while halving := _best_halving(part, size, is_given):
        axes.append(halving.axis)
        size = max(size, min(2 * halving.reused, sizes.most))
        step = max(size // halving.per_index, 1)
        if halving.per_index <= max(size, sizes.row):
            size = max(size, halving.per_index)
            break
        part = part.cut(halving.axis, 0, 1)
    return Sweep([whole], [tuple(axes)], tuple(lengths[axis] for axis in axes), step, size)


class _Halving(NamedTuple):
    axis: int
    saved: float  # a share of the elements that are computed
    per_index: int  # the largest array that shrinks, at one index of the axis
    reused: int  # the largest operand or result of a product that does not, and so is read by every tile


def _best_halving(part: NodeRegion, size: int, is_given: Callable[[Node, Region], bool]) -> _Halving | None:
    """None if no axis makes any array smaller that is above `size`."""
    before, largest = _arrays(part, is_given), defaultdict[Node, int](int)
    for node, elements in before:
        largest[node] = max(largest[node], elements)
    if max(largest.values()) <= size:
        return None
    found = []
    for axis, length in enumerate(extent(part.region)):
        if length < 2:
            continue
        after = _arrays(part.cut(axis, 0, length // 2), is_given)
        shrunk = {node: elements for node, elements in after if 4 * elements <= 3 * largest[node]}
        if not any(largest[node] > size for node in shrunk):
            continue
        products = [node for node, _ in after if isinstance(node, Reduction) and node.reuses]
        beside = {each for node in products for each in (node, *node.operands)}
        reused = max((n for node, n in after if node in beside and node not in shrunk), default=0)
        saved = 1 - sum(n for _, n in after) / sum(n for _, n in before)
        found.append(_Halving(axis, saved, -(-max(shrunk.values()) // (length // 2)), reused))
        if saved >= _WELL_CUT:
            break
    return max(found, key=lambda each: each.saved, default=None)


def _arrays(part: NodeRegion, is_given: Callable[[Node, Region], bool]) -> list[tuple[Node, int]]:
    """Each that the part takes, by its node and its count of elements."""
    found = [(node, volume(region)) for node, region in planned(part.needs(), is_given)]
    if part.folds and isinstance(part.node, Reduction):
        found.append((part.node, volume(part.node.result_of(part.region))))
    return found


def _rounded(step: int, length: int) -> int:
    return step if step >= length or step < _ROUND else step // _ROUND * _ROUND
