"""Nodes that only move elements. They need no rule, since every reading moves its results the same way."""

import itertools
import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from ulpcheck.oracles.engine.ball import Ball
from ulpcheck.oracles.engine.graph import Node
from ulpcheck.oracles.engine.readings import Values
from ulpcheck.oracles.engine.regions import (
    Region,
    broadcast_shapes,
    cut,
    extent,
    flat_positions,
    volume,
    whole,
    with_span,
)
from ulpcheck.oracles.engine.tables import Primitive
from ulpcheck.oracles.formats import Array, Shape

WITH_GRADIENT, EXPAND, PIECE = Primitive("with_gradient"), Primitive("expand"), Primitive("piece")
PERMUTE, TAKE = Primitive("permute"), Primitive("take")
CONCATENATE, RESHAPE = Primitive("concatenate"), Primitive("reshape")


class View(Node):
    def __init__(self, primitive: Primitive, operands: Sequence[Node], shape: Shape, **params: Any) -> None:
        super().__init__(primitive, operands, shape, params, operands[0].format)


class WithGradient(View):
    """Its operand as it is. The gradient goes to `sources` instead, each a node and a pullback."""

    def __init__(self, operand: Node, sources: Sequence[tuple[Node, Any]]) -> None:
        super().__init__(WITH_GRADIENT, [operand.origin], operand.shape)
        self.sources = sources

    @property
    def origin(self) -> Node:
        return self.operands[0]

    def read(self, reading: Values, region: Region, *operands: Ball) -> Ball:
        return operands[0]


class Held(WithGradient):
    """A tensor of torch's. Each part of its gradient is in `gathers_in`, and each sum of them is rounded."""


class Expand(View):
    def __init__(self, operand: Node, shape: Shape) -> None:
        super().__init__(EXPAND, [operand], broadcast_shapes(operand.shape, shape))

    def read(self, reading: Values, region: Region, *operands: Ball) -> Ball:
        return operands[0].expanded(extent(region))


class Piece(View):
    """A run of a short flat array, reshaped. Each asks for all of that array, which is so computed once."""

    def __init__(self, operand: Node, start: int, shape: Shape) -> None:
        super().__init__(PIECE, [operand], shape, start=start)
        self.span = slice(start, start + math.prod(shape))

    def needs(self, region: Region) -> list[tuple[Node, Region]]:
        return [(self.operands[0], whole(self.operands[0].shape))]

    def read(self, reading: Values, region: Region, *operands: Ball) -> Ball:
        return operands[0].rearranged(lambda array: cut(array[self.span].reshape(self.shape), region))


class Permute(View):
    def __init__(self, operand: Node, order: tuple[int, ...]) -> None:
        super().__init__(PERMUTE, [operand], tuple(operand.shape[axis] for axis in order), order=order)
        self.order = order

    def needs(self, region: Region) -> list[tuple[Node, Region]]:
        return [(self.operands[0], tuple(region[self.order.index(axis)] for axis in range(len(region))))]

    def read(self, reading: Values, region: Region, *operands: Ball) -> Ball:
        return operands[0].rearranged(lambda array: array.transpose(self.order))


class Take(View):
    def __init__(self, operand: Node, index: Array, axis: int) -> None:
        shape = (*operand.shape[:axis], len(index), *operand.shape[axis + 1 :])
        super().__init__(TAKE, [operand], shape, index=index, axis=axis)
        self.index, self.axis = index, axis

    def needs(self, region: Region) -> list[tuple[Node, Region]]:
        index = self.index[slice(*region[self.axis])]
        return [(self.operands[0], with_span(region, self.axis, (int(index.min()), int(index.max()) + 1)))]

    def read(self, reading: Values, region: Region, *operands: Ball) -> Ball:
        index = self.index[slice(*region[self.axis])]
        return operands[0].rearranged(lambda array: array.take(index - index.min(), self.axis))


class Concatenate(View):
    def __init__(self, operands: Sequence[Node], axis: int) -> None:
        self.axis, self.edges = axis, np.cumsum([0, *(operand.shape[axis] for operand in operands)]).tolist()
        first = operands[0]
        shape = (*first.shape[:axis], self.edges[-1], *first.shape[axis + 1 :])
        super().__init__(CONCATENATE, operands, shape, axis=axis)

    def needs(self, region: Region) -> list[tuple[Node, Region]]:
        start, stop = region[self.axis]
        return [
            (operand, with_span(region, self.axis, (max(start, low) - low, min(stop, high) - low)))
            for operand, low, high in zip(self.operands, self.edges, self.edges[1:], strict=False)
            if max(start, low) < min(stop, high)
        ]

    def read(self, reading: Values, region: Region, *operands: Ball) -> Ball:
        joined = Ball(reading.numbers, np.concatenate([ball.value for ball in operands], self.axis))
        if all(ball.is_exact for ball in operands):
            return joined
        return joined.with_error(np.concatenate([ball.errors for ball in operands], self.axis))


class Reshape(View):
    def __init__(self, operand: Node, shape: Shape) -> None:
        super().__init__(RESHAPE, [operand], shape)

    def needs(self, region: Region) -> list[tuple[Node, Region]]:
        source = self.operands[0]
        if extent(region) == self.shape:
            return [(source, whole(source.shape))]
        groups = self._groups()
        boxes = [_cover(region[mine], self.shape[mine], source.shape[theirs]) for mine, theirs in groups]
        return [(source, sum(boxes, ()))]

    def read(self, reading: Values, region: Region, *operands: Ball) -> Ball:
        ball = operands[0]
        if ball.value.size != volume(region):
            (source, box), groups = self.needs(region)[0], self._groups()
            offsets = [
                flat_positions(region[mine], self.shape[mine])
                - flat_positions(box[theirs], source.shape[theirs])[0]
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
