"""A formula as a graph of named primitives.

A node's class says which of its operands' elements each of its own depends on, and so gives its shape. Any
box of a node can then be computed from boxes of its operands. That lets the screen work through a huge tensor
in tiles, and lets mpmath compute a single element from only what it depends on, for every formula alike.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable, Sequence
from typing import TYPE_CHECKING, Any, TypeVar

from ulpcheck.oracles.arithmetic import Arithmetic
from ulpcheck.oracles.engine.ball import Ball
from ulpcheck.oracles.engine.regions import (
    Region,
    broadcast_from,
    broadcast_shapes,
    cut,
    extent,
    whole,
    with_span,
)
from ulpcheck.oracles.engine.tables import Primitive
from ulpcheck.oracles.formats import Array, Format, Shape

if TYPE_CHECKING:
    from ulpcheck.oracles.engine.readings import Values

T = TypeVar("T")


class Node:
    """A primitive applied to operands, which have its rank except across a Reshape.

    `format` is what a kernel holds the result in, and what the primitive's rule rounds to.
    """

    # If set, the gradients that reach this node may be added in any order, each rounded to this format.
    gathers_in: Format | None = None
    reuses = False  # its operands' elements, as a matrix product does

    def __init__(
        self,
        primitive: Primitive,
        operands: Sequence[Node],
        shape: Shape,
        params: dict[str, Any],
        format: Format | None = None,
        arithmetic: Arithmetic | None = None,
    ) -> None:
        self.primitive, self.operands, self.shape, self.params = primitive, tuple(operands), shape, params
        self.arithmetic: Arithmetic = arithmetic or operands[0].arithmetic
        self.format: Format = format or self.arithmetic.working
        self.largest: int = max([math.prod(shape), *(operand.largest for operand in operands)])
        self.longest_sum: int = max([1, *(operand.longest_sum for operand in operands)])

    @property
    def origin(self) -> Node:
        """The node that computes this one's elements: another only behind a change of gradient."""
        return self

    def needs(self, region: Region) -> list[tuple[Node, Region]]:
        return [(operand, broadcast_from(region, operand.shape)) for operand in self.operands]

    def read(self, reading: Values, region: Region, *operands: Ball) -> Ball:
        """Its elements in `region`, given those that it `needs`."""
        raise NotImplementedError


class Leaf(Node):
    """An array that the formula is given."""

    def __init__(
        self, primitive: Primitive, arithmetic: Arithmetic, array: Array, name: str = "", **params: Any
    ) -> None:
        super().__init__(primitive, (), array.shape, params, arithmetic=arithmetic)
        self._array, self.dtype, self.name = array, array.dtype, name

    @property
    def array(self) -> Array:
        """A subclass may find it only when it is read."""
        return self._array

    def read(self, reading: Values, region: Region, *operands: Ball) -> Ball:
        return reading.step(self, cut(self.array, region))


class Pointwise(Node):
    def __init__(
        self, primitive: Primitive, operands: Sequence[Node], format: Format | None = None, **params: Any
    ) -> None:
        shape = broadcast_shapes(*(operand.shape for operand in operands))
        super().__init__(primitive, operands, shape, params, format)

    def read(self, reading: Values, region: Region, *operands: Ball) -> Ball:
        return reading.step(self, *operands).expanded(extent(region))


class Reduction(Node):
    """Folds `axes` of `space`, the shape that its terms broadcast to. `start` is added to the result."""

    def __init__(
        self,
        primitive: Primitive,
        terms: Sequence[Node],
        axes: tuple[int, ...],
        start: Sequence[Node] = (),
        **params: Any,
    ) -> None:
        self.space: Shape = broadcast_shapes(*(each.shape for each in terms))
        shape = tuple(1 if axis in axes else size for axis, size in enumerate(self.space))
        super().__init__(primitive, [*terms, *start], shape, {"axes": axes, **params})
        self.axes, self.folded = axes, len(terms)
        self.reuses = all(each.shape != self.space for each in terms)
        self.longest_sum = max(self.longest_sum, params.get("count", 1))

    def spanned(self, region: Region) -> Region:
        return tuple((0, self.space[axis]) if axis in self.axes else span for axis, span in enumerate(region))

    def result_of(self, space: Region) -> Region:
        return tuple((0, 1) if axis in self.axes else span for axis, span in enumerate(space))

    def needs(self, region: Region) -> list[tuple[Node, Region]]:
        return super().needs(self.spanned(region))

    def read(self, reading: Values, region: Region, *operands: Ball) -> Ball:
        return reading.finish(self, reading.fold(self, *operands[: self.folded]), *operands[self.folded :])


class Scan(Node):
    """Reads whole rows along `axis`, and gives a result of the same shape."""

    def __init__(self, primitive: Primitive, operand: Node, axis: int) -> None:
        super().__init__(primitive, [operand], operand.shape, {"axis": axis})
        self.axis = axis

    def whole_rows(self, region: Region) -> Region:
        return with_span(region, self.axis, (0, self.shape[self.axis]))

    def needs(self, region: Region) -> list[tuple[Node, Region]]:
        rows = self.whole_rows(region)
        return [(self.operands[0] if rows == region else self, rows)]

    def read(self, reading: Values, region: Region, *operands: Ball) -> Ball:
        if self.whole_rows(region) == region:
            return reading.step(self, *operands)
        part = with_span(whole(extent(region)), self.axis, region[self.axis])
        return operands[0].rearranged(lambda array: cut(array, part))


def in_order(results: Iterable[T], before: Callable[[T], Iterable[T]]) -> list[T]:
    """Each once, after those that come `before` it. Not recursive, since a chain of layers runs deep."""
    order: dict[T, None] = {}
    opened: set[T] = set()
    stack = list(results)
    while stack:
        if stack[-1] in opened:
            order.setdefault(stack.pop())
        else:
            opened.add(stack[-1])
            stack.extend(before(stack[-1]))
    return list(order)
