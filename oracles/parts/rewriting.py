"""Copies of a graph with some nodes changed, to ask what its results would be then."""

import copy
from collections.abc import Callable, Iterator, Sequence
from functools import cached_property
from typing import Any

import numpy as np

from ulpcheck.oracles.bounded import Bounded
from ulpcheck.oracles.engine.ball import Ball
from ulpcheck.oracles.engine.graph import Leaf, Node, in_order
from ulpcheck.oracles.engine.numbers import screen_for
from ulpcheck.oracles.engine.readings import Bounds, Values
from ulpcheck.oracles.engine.tables import VALUES, unchanged
from ulpcheck.oracles.engine.tiling import Evaluation
from ulpcheck.oracles.engine.views import View
from ulpcheck.oracles.formats import Array
from ulpcheck.oracles.rules import rounding


def nodes_of(results: Sequence[Bounded]) -> list[Node]:
    """Each after its operands."""
    return in_order([each.node for each in results], lambda node: node.operands)


def computing(node: Node) -> Node:
    """The step that computes a node's values, behind any that only move them or change their bound."""
    while node.operands and (isinstance(node, View) or VALUES.get(node.primitive) is unchanged):
        node = node.operands[0]
    return node


def with_operands(node: Node, operands: Sequence[Node]) -> Node:
    """The same step on other operands of the same shapes."""
    if tuple(operands) == node.operands:
        return node
    twin = copy.copy(node)
    twin.operands = tuple(operands)
    return twin


def rewritten(results: Sequence[Bounded], change: Callable[[Node, Node], Node]) -> list[Bounded]:
    """`change` is given each node and its copy on the changed operands, and gives what takes its place."""
    done: dict[Node, Node] = {}
    for node in nodes_of(results):
        done[node] = change(node, with_operands(node, [done[each] for each in node.operands]))
    return [Bounded(done[each.node]) for each in results]


def _pieces(results: Sequence[Bounded], reading: type[Values]) -> Iterator[tuple[int, Any, Ball]]:
    """Each with its result's position, and its index in that. What the results share is computed once."""
    evaluation = Evaluation(screen_for(results[0].arithmetic), [each.node for each in results], reading)
    for position, region, ball in evaluation.pieces():
        yield position, tuple(slice(*span) for span in region), ball


@np.errstate(all="ignore")
def screened(results: Sequence[Bounded], reading: type[Values] = Bounds) -> tuple[list[Array], list[Array]]:
    """Their values in float64, and their bounds, on the host."""
    values, bounds = ([np.empty(each.shape) for each in results] for _ in range(2))
    for position, box, ball in _pieces(results, reading):
        values[position][box], bounds[position][box] = ball.numbers.lower(ball.value), ball.error
    return values, bounds


def holds_somewhere(results: Sequence[Bounded], condition: Callable[[Ball], Array]) -> bool:
    with np.errstate(all="ignore"):
        return any(condition(ball).any() for _, _, ball in _pieces(results, Bounds))


def bounds_of(results: Sequence[Bounded]) -> list[Array]:
    """They stay where they were computed."""
    bounds: dict[int, Array] = {}
    for position, box, ball in _pieces(results, Bounds):
        if position not in bounds:
            bounds[position] = np.zeros(results[position].shape, like=ball.value)
        bounds[position][box] = ball.error
    return [bounds[position] for position in range(len(results))]


@np.errstate(all="ignore")
def largest_of(results: Sequence[Bounded]) -> float:
    """The largest finite magnitude in any of them, or 0."""
    return float(max((finite(x.size).max(initial=0) for _, _, x in _pieces(results, Values)), default=0))


def finite(sizes: Array) -> Array:
    """With zero in place of each that is not."""
    return sizes if np.isfinite(sizes.max(initial=0)) else np.where(np.isfinite(sizes), sizes, 0)


def values_of(results: Sequence[Bounded]) -> list[Array]:
    return screened(results, Values)[0]


class _Later(Leaf):
    def __init__(self, like: Bounded, name: str, find: Callable[[], Array]) -> None:
        super().__init__(rounding.load, like.arithmetic, np.broadcast_to(0.0, like.shape), name, source=None)
        self._find = find

    @cached_property
    def array(self) -> Array:
        return np.broadcast_to(self._find(), self.shape)


def found_later(like: Bounded, name: str, find: Callable[[], Array]) -> Bounded:
    """Exact numbers that are found when first read, since a graph may be built before it has values."""
    return Bounded(_Later(like, name, find))
