"""A reading of a node as one correct kernel might compute it, with a random error at each admitted rounding.

Its balls hold the exact value, and in `error` the signed distance of this run from it. NaN there says that
the run knows nothing of the element. A node's own error is sized by its bound on exact operands, so a new
primitive needs no rule here. rules/noise.py has those that are modelled more closely.
"""

from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import numpy as np

from ulpcheck.oracles.arrays import asarray
from ulpcheck.oracles.engine.ball import NO_ERROR, Ball, Machine
from ulpcheck.oracles.engine.chance import Chance
from ulpcheck.oracles.engine.graph import Node, Reduction
from ulpcheck.oracles.engine.numbers import Evaluator
from ulpcheck.oracles.engine.readings import Values
from ulpcheck.oracles.engine.tables import BOUNDS, FOLDS, VALUES, Primitive, Tally, added
from ulpcheck.oracles.formats import Array

# A kernel may be this many times as noisy as the simulation. An allowance is a worst case already, so it is
# simulated at that much less.
MARGIN = 3


class Step(NamedTuple):
    """One node in one run. `y` is its exact result, with the error that its operands carry into it."""

    m: Machine
    chance: Chance
    node: Node
    y: Ball
    operands: tuple[Any, ...]

    def own_bound(self, **params: Any) -> Array:
        """Its bound if its operands were exact, with any of its parameters changed."""
        exact = map(_exact, self.operands)
        return BOUNDS[self.node.primitive](self.m, self.y.exact(), *exact, **self.node.params | params)

    def allowed(self, bound: Array) -> Array:
        """An error that is known only by its bound: it may differ between elements, or be common to them."""
        value, size = moved(self.y), bound / MARGIN
        return asarray(self.chance.scattered(value, size) + self.chance.shared(value, size))

    def plus(self, error: Array) -> Array:
        return error if self.y.is_exact else asarray(self.y.error + error)


class SumNoise(NamedTuple):
    """A reduction that rounds. What `measure` gives of each piece adds, and `error` gets the totals."""

    measure: Callable[..., Tally]  # (machine, *operands)
    error: Callable[..., Array]  # (step, totals)


NOISES: dict[Primitive, Callable[..., Array]] = {}  # (step, *operands) to the result's whole error
SUM_NOISES: dict[Primitive, SumNoise] = {}


def noise_of(*primitives: Primitive) -> Callable[[Callable[..., Array]], Callable[..., Array]]:
    def register(rule: Callable[..., Array]) -> Callable[..., Array]:
        NOISES.update(dict.fromkeys(primitives, rule))
        return rule

    return register


def moved(ball: Ball) -> Array:
    """The run's own number."""
    return ball.value if ball.is_exact else asarray(ball.value + ball.error)


class _Folded(NamedTuple):
    value: Array
    moved: Array
    measures: Tally | None


class Simulation(Values):
    def __init__(self, numbers: Evaluator, chances: Mapping[Node, Chance]) -> None:
        super().__init__(numbers)
        self._chances = chances

    def step(self, node: Node, *operands: Any) -> Ball:
        m = self._machine(node)
        y = self._value(m, node, tuple(map(_exact, operands)))
        if type(operands[0]) is Ball and y.value is operands[0].value:
            y = operands[0]
        elif any(type(each) is Ball and not each.is_exact for each in operands):
            y = self._carrying(y.value, self._moved_value(m, node, operands))
        step = Step(m, self._chances[node], node, y, operands)
        noise: Callable[..., Array] = NOISES.get(node.primitive, _by_its_bound)
        return _settled(y, noise(step, *operands, **node.params))

    def fold(self, node: Reduction, *terms: Ball) -> Tally:
        m = self._machine(node)
        value = self._value(m, node, tuple(map(_exact, terms))).value
        run = value if all(each.is_exact for each in terms) else self._moved_value(m, node, terms)
        noise = SUM_NOISES.get(node.primitive)
        return _Folded(value, run, noise.measure(m, *terms, **node.params) if noise else None)

    def join(self, node: Reduction, first: Tally, second: Tally) -> Tally:
        m, join = self._machine(node), FOLDS[node.primitive].join_values
        measures = first.measures and added(first.measures, second.measures)
        return _Folded(join(m, first.value, second.value), join(m, first.moved, second.moved), measures)

    def finish(self, node: Reduction, tally: Tally, *start: Ball) -> Ball:
        value = sum((each.value for each in start), tally.value)
        y = self._carrying(value, sum(map(moved, start), tally.moved))
        if node.primitive not in SUM_NOISES:
            return _settled(y, y.error)
        step = Step(self._machine(node), self._chances[node], node, y, start)
        return _settled(y, SUM_NOISES[node.primitive].error(step, tally.measures, **node.params))

    def _moved_value(self, m: Machine, node: Node, operands: tuple[Ball, ...]) -> Array:
        runs = (each if each.is_exact else Ball(self.numbers, moved(each)) for each in operands)
        return VALUES[node.primitive](m, *runs, **node.params)

    def _carrying(self, value: Array, run: Array) -> Ball:
        return Ball(self.numbers, value, NO_ERROR if run is value else self.numbers.lower(run - value))


def _by_its_bound(step: Step, *operands: Any, **params: Any) -> Array:
    bound = step.own_bound()
    return step.plus(step.allowed(bound)) if bound.any() else step.y.error


def _exact(operand: Any) -> Any:
    return operand.exact() if type(operand) is Ball and not operand.is_exact else operand


def _settled(y: Ball, error: Array) -> Ball:
    """A NaN or an infinity that the kernel must produce, such as a masked logit, is the same in every run."""
    if error is not NO_ERROR and not np.isfinite(error.sum()):
        error = np.where(y.numbers.is_finite(y.value), np.where(np.isinf(error), np.nan, error), 0)
    return y.with_error(error)
