"""A formula as a graph, in which any box of a node's elements can be computed from boxes of its operands'.

That one property lets the screen work through a huge tensor in cache-sized tiles, and lets mpmath compute
a single element and only what it depends on, for every formula alike.
"""

import itertools
import math
from collections.abc import Callable, Sequence
from functools import lru_cache
from typing import Any, Generic, TypeVar

import numpy as np

from ulpcheck.oracles.arithmetic import Arithmetic
from ulpcheck.oracles.engine.ball import Ball, Machine
from ulpcheck.oracles.formats import Array, Shape

Region = tuple[tuple[int, int], ...]  # a start and a stop for each axis
Rule = Callable[..., Ball]
Part = TypeVar("Part")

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
    return np.asarray(array[tuple(slice(*span) for span in region)])


def with_span(region: Region, axis: int, span: tuple[int, int]) -> Region:
    return (*region[:axis], span, *region[axis + 1 :])


@_recent
def _broadcast_from(region: Region, shape: Shape) -> Region:
    return tuple((0, 1) if size == 1 else span for span, size in zip(region, shape, strict=True))


class Node:
    """Operands have their node's rank, except across a Reshape."""

    def __init__(self, arithmetic: Arithmetic, shape: Shape, operands: Sequence["Node"] = ()) -> None:
        self.arithmetic, self.shape, self.operands = arithmetic, shape, tuple(operands)
        self.largest: int = max([math.prod(shape), *(operand.largest for operand in operands)])

    def needs(self, region: Region) -> list[tuple["Node", Region]]:
        return [(operand, _broadcast_from(region, operand.shape)) for operand in self.operands]

    def compute(self, m: Machine, region: Region, *operands: Ball) -> Ball:
        raise NotImplementedError


class Leaf(Node):
    def __init__(self, arithmetic: Arithmetic, array: Array, rule: Rule) -> None:
        super().__init__(arithmetic, array.shape)
        self.array, self.rule = array, rule

    def compute(self, m: Machine, region: Region, *operands: Ball) -> Ball:
        return self.rule(m, cut(self.array, region))


class Pointwise(Node):
    def __init__(self, rule: Rule, operands: Sequence[Node], shape: Shape) -> None:
        super().__init__(operands[0].arithmetic, shape, operands)
        self.rule = rule

    def compute(self, m: Machine, region: Region, *operands: Ball) -> Ball:
        ball, shape = self.rule(m, *operands), extent(region)
        return ball if ball.value.shape == shape else ball.rearranged(lambda a: np.broadcast_to(a, shape))


class Reduction(Node, Generic[Part]):
    """Folds `axes` of `space`, the shape that its operands broadcast to, in pieces if need be.

    `fold` makes a Part (a tuple of arrays) from the operands, `merge` joins two Parts that lie along a
    folded axis, and `finish` makes the result from the last Part and from `extras`.
    """

    def __init__(
        self,
        operands: Sequence[Node],
        axes: tuple[int, ...],
        fold: Callable[..., Part],
        merge: Callable[[Machine, Part, Part], Part],
        finish: Rule,
        extras: Sequence[Node] = (),
    ) -> None:
        self.space = broadcast_shapes(*(operand.shape for operand in operands))
        shape = tuple(1 if axis in axes else size for axis, size in enumerate(self.space))
        super().__init__(operands[0].arithmetic, shape, [*operands, *extras])
        self.axes, self.fold, self.merge, self.finish, self.folded = axes, fold, merge, finish, len(operands)

    def spanned(self, region: Region) -> Region:
        return tuple((0, self.space[axis]) if axis in self.axes else span for axis, span in enumerate(region))

    def needs(self, region: Region) -> list[tuple[Node, Region]]:
        return super().needs(self.spanned(region))

    def needs_to_fold(self, space: Region) -> list[tuple[Node, Region]]:
        return super().needs(space)[: self.folded]

    def compute(self, m: Machine, region: Region, *operands: Ball) -> Ball:
        return self.finish(m, self.fold(m, *operands[: self.folded]), *operands[self.folded :])


class Scan(Node):
    """Any rule that reads whole rows along `axis` and gives a result of the same shape."""

    def __init__(self, rule: Rule, operand: Node, axis: int) -> None:
        super().__init__(operand.arithmetic, operand.shape, [operand])
        self.rule, self.axis = rule, axis

    def whole_rows(self, region: Region) -> Region:
        return with_span(region, self.axis, (0, self.shape[self.axis]))

    def needs(self, region: Region) -> list[tuple[Node, Region]]:
        rows = self.whole_rows(region)
        return [(self.operands[0] if rows == region else self, rows)]

    def compute(self, m: Machine, region: Region, *operands: Ball) -> Ball:
        if self.whole_rows(region) == region:
            return self.rule(m, *operands)
        part = with_span(whole(extent(region)), self.axis, region[self.axis])
        return operands[0].rearranged(lambda array: cut(array, part))


class Permute(Node):
    def __init__(self, operand: Node, order: tuple[int, ...]) -> None:
        super().__init__(operand.arithmetic, tuple(operand.shape[axis] for axis in order), [operand])
        self.order = order

    def needs(self, region: Region) -> list[tuple[Node, Region]]:
        return [(self.operands[0], tuple(region[self.order.index(axis)] for axis in range(len(region))))]

    def compute(self, m: Machine, region: Region, *operands: Ball) -> Ball:
        return operands[0].rearranged(lambda array: array.transpose(self.order))


class Take(Node):
    def __init__(self, operand: Node, index: Array, axis: int) -> None:
        shape = (*operand.shape[:axis], len(index), *operand.shape[axis + 1 :])
        super().__init__(operand.arithmetic, shape, [operand])
        self.index, self.axis = index, axis

    def needs(self, region: Region) -> list[tuple[Node, Region]]:
        index = self.index[slice(*region[self.axis])]
        return [(self.operands[0], with_span(region, self.axis, (int(index.min()), int(index.max()) + 1)))]

    def compute(self, m: Machine, region: Region, *operands: Ball) -> Ball:
        index = self.index[slice(*region[self.axis])]
        return operands[0].rearranged(lambda array: array.take(index - index.min(), self.axis))


class Concatenate(Node):
    def __init__(self, operands: Sequence[Node], axis: int) -> None:
        self.axis, self.edges = axis, np.cumsum([0, *(operand.shape[axis] for operand in operands)]).tolist()
        first = operands[0]
        super().__init__(
            first.arithmetic, (*first.shape[:axis], self.edges[-1], *first.shape[axis + 1 :]), operands
        )

    def needs(self, region: Region) -> list[tuple[Node, Region]]:
        start, stop = region[self.axis]
        return [
            (operand, with_span(region, self.axis, (max(start, low) - low, min(stop, high) - low)))
            for operand, low, high in zip(self.operands, self.edges, self.edges[1:], strict=False)
            if max(start, low) < min(stop, high)
        ]

    def compute(self, m: Machine, region: Region, *operands: Ball) -> Ball:
        joined = Ball(m.numbers, np.concatenate([ball.value for ball in operands], self.axis))
        if all(ball.is_exact for ball in operands):
            return joined
        return joined.with_error(np.concatenate([ball.errors for ball in operands], self.axis))


class Reshape(Node):
    def __init__(self, operand: Node, shape: Shape) -> None:
        super().__init__(operand.arithmetic, shape, [operand])

    def needs(self, region: Region) -> list[tuple[Node, Region]]:
        source = self.operands[0]
        if extent(region) == self.shape:
            return [(source, whole(source.shape))]
        boxes = [
            _cover(region[mine], self.shape[mine], source.shape[theirs]) for mine, theirs in self._groups()
        ]
        return [(source, sum(boxes, ()))]

    def compute(self, m: Machine, region: Region, *operands: Ball) -> Ball:
        ball = operands[0]
        if ball.value.size != volume(region):
            (source, box), groups = self.needs(region)[0], self._groups()
            offsets = [
                _flat(region[mine], self.shape[mine]) - _flat(box[theirs], source.shape[theirs])[0]
                for mine, theirs in groups
            ]
            sizes = [volume(box[theirs]) for _, theirs in groups]
            ball = ball.rearranged(lambda array: array.reshape(sizes)[np.ix_(*offsets)])
        return ball.rearranged(lambda array: array.reshape(extent(region)))

    def _groups(self) -> list[tuple[slice, slice]]:
        """The shortest runs of this node's axes and of its operand's that hold the same elements."""
        mine, theirs = _ends(self.shape), _ends(self.operands[0].shape)
        ends = [(0, 0), *((mine[count], theirs[count]) for count in mine if count in theirs)]
        return [(slice(a, c), slice(b, d)) for (a, b), (c, d) in itertools.pairwise(ends)]


def _ends(shape: Shape) -> dict[int, int]:
    return {math.prod(shape[:end]): end for end in range(len(shape) + 1)}


def _flat(region: Region, shape: Shape) -> Array:
    """The row-major positions of a region's elements."""
    positions: Any = np.zeros(1, dtype=np.intp)
    for span, size in zip(region, shape, strict=True):
        positions = (positions[:, None] * size + np.arange(*span)).ravel()
    return np.asarray(positions)


def _cover(region: Region, shape: Shape, other: Shape) -> Region:
    """A row-major run of `other`, as a box, that holds the elements of `region` in `shape`."""
    first = last = 0
    for (start, stop), size in zip(region, shape, strict=True):
        first, last = first * size + start, last * size + stop - 1
    box: list[tuple[int, int]] = []
    for axis, size in enumerate(other):
        stride = math.prod(other[axis + 1 :])
        spread = any(stop - start > 1 for start, stop in box)
        box.append((0, size) if spread else (first // stride % size, last // stride % size + 1))
    return tuple(box)
