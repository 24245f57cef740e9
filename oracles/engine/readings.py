"""Two readings of a node: its exact value, and that value with its worst-case bound.

A reading interprets one node from its operands' results. tiling.py chooses the nodes and their regions.
"""

from typing import Any

from ulpcheck.oracles.engine.ball import Ball, Machine
from ulpcheck.oracles.engine.graph import Node, Reduction
from ulpcheck.oracles.engine.numbers import Evaluator
from ulpcheck.oracles.engine.tables import BOUNDS, FOLDS, VALUES, Tally, Total


class Values:
    """Exact values alone, as balls with no error."""

    def __init__(self, numbers: Evaluator) -> None:
        self.numbers = numbers

    def step(self, node: Node, *operands: Any) -> Ball:
        return self._value(self._machine(node), node, operands).exact()

    def fold(self, node: Reduction, *terms: Ball) -> Tally:
        return Total(self._value(self._machine(node), node, terms).value)

    def join(self, node: Reduction, first: Tally, second: Tally) -> Tally:
        return Total(FOLDS[node.primitive].join_values(self._machine(node), first[0], second[0]))

    def finish(self, node: Reduction, tally: Tally, *start: Ball) -> Ball:
        return Ball(self.numbers, sum((each.value for each in start), tally[0]))

    def _machine(self, node: Node) -> Machine:
        return Machine(self.numbers, node.arithmetic.within(node.format))

    def _value(self, m: Machine, node: Node, operands: tuple[Any, ...]) -> Ball:
        value, first = VALUES[node.primitive](m, *operands, **node.params), operands[0]
        # An operand's magnitudes take a pass to find, so a result that equals it shares them.
        return first if type(first) is Ball and value is first.value else Ball(self.numbers, value)


class Bounds(Values):
    """Exact values, each with the furthest that a kernel within the contract can be from it."""

    def step(self, node: Node, *operands: Any) -> Ball:
        m = self._machine(node)
        return self._bounded(m, node, self._value(m, node, operands), operands)

    def fold(self, node: Reduction, *terms: Ball) -> Tally:
        m = self._machine(node)
        return FOLDS[node.primitive].tally(m, self._value(m, node, terms), *terms, **node.params)

    def join(self, node: Reduction, first: Tally, second: Tally) -> Tally:
        return FOLDS[node.primitive].join(self._machine(node), first, second)

    def finish(self, node: Reduction, tally: Tally, *start: Ball) -> Ball:
        return self._bounded(self._machine(node), node, super().finish(node, tally, *start), (tally, *start))

    def _bounded(self, m: Machine, node: Node, exact: Ball, operands: tuple[Any, ...]) -> Ball:
        return exact.with_error(BOUNDS[node.primitive](m, exact, *operands, **node.params))
