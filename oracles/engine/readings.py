"""Two readings of a node: its exact value, and that value with its worst-case bound.

A reading interprets one node from its operands' results. tiling.py chooses the nodes and their regions.
"""

from collections.abc import Sequence
from typing import Any, ClassVar, NamedTuple

import numpy as np

from ulpcheck.oracles.engine.ball import Ball, Machine
from ulpcheck.oracles.engine.graph import Node, Reduction
from ulpcheck.oracles.engine.numbers import Evaluator
from ulpcheck.oracles.engine.regions import Region, extent, volume
from ulpcheck.oracles.engine.tables import BOUNDS, JOINS, SUM_BOUNDS, VALUES, Primitive, Summing, added, plus


class Tally(NamedTuple):
    """Some of a reduction's terms: their result, and if it rounds, what its error depends on."""

    ball: Ball
    measures: Any


class Values:
    """Exact values alone, as balls with no error."""

    sums: ClassVar[dict[Primitive, Summing]] = {}

    def __init__(self, numbers: Evaluator) -> None:
        self.numbers = numbers

    def read(self, node: Node, region: Region, operands: Sequence[Ball]) -> Ball:
        if volume(region):
            return node.read(self, region, *operands)
        return Ball(self.numbers, self.numbers.lift(np.zeros(extent(region))))

    def step(self, node: Node, *operands: Any) -> Ball:
        return self._applied(self._machine(node), node.primitive, operands, node.params)

    def fold(self, node: Reduction, *terms: Ball) -> Tally:
        m, summing = self._machine(node), self.sums.get(node.primitive)
        measures = summing.measure(m, *terms, **node.params) if summing else None
        return Tally(self._applied(m, node.primitive, terms, node.params), measures)

    def join(self, node: Reduction, first: Tally, second: Tally) -> Tally:
        ball = self._applied(self._machine(node), JOINS.get(node.primitive, plus), (first[0], second[0]), {})
        return Tally(ball, first.measures and added(first.measures, second.measures))

    def finish(self, node: Reduction, tally: Tally, *start: Ball) -> Ball:
        y = self._applied(self._machine(node), plus, (tally.ball, *start), {}) if start else tally.ball
        return self._summed(node, y, tally.measures, start) if tally.measures else y

    def _machine(self, node: Node) -> Machine:
        return Machine(self.numbers, node.arithmetic.within(node.format))

    def _value(self, m: Machine, primitive: Primitive, operands: Sequence[Any], params: Any) -> Ball:
        value, first = VALUES[primitive](m, *operands, **params), operands[0]
        # An operand's magnitudes take a pass to find, so a result that equals it shares them.
        return first if type(first) is Ball and value is first.value else Ball(self.numbers, value)

    def _applied(self, m: Machine, primitive: Primitive, operands: Sequence[Any], params: Any) -> Ball:
        return self._value(m, primitive, operands, params).exact()

    def _summed(self, node: Node, y: Ball, measures: Any, start: tuple[Ball, ...]) -> Ball:
        summing = self.sums[node.primitive]
        return y.with_error(summing.error(self._machine(node), y, measures, *start, **node.params))


class Bounds(Values):
    """Exact values, each with the furthest that a kernel within the contract can be from it."""

    sums = SUM_BOUNDS

    def _applied(self, m: Machine, primitive: Primitive, operands: Sequence[Any], params: Any) -> Ball:
        y = self._value(m, primitive, operands, params)
        return y.with_error(BOUNDS[primitive](m, y, *operands, **params))
