"""A reading of a node as one correct kernel might compute it, with a random error at each admitted rounding.

Its balls hold the exact value, and in `error` the signed distance of this run from it. NaN there says that
the run knows nothing of the element. A node's own error is sized by its bound on exact operands, so a new
primitive needs no rule here. rules/noise.py has those that are modelled more closely.
"""

from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from ulpcheck.oracles.arrays import asarray
from ulpcheck.oracles.engine.ball import NO_ERROR, Ball, Machine
from ulpcheck.oracles.engine.graph import Node
from ulpcheck.oracles.engine.numbers import Evaluator
from ulpcheck.oracles.engine.readings import Values
from ulpcheck.oracles.engine.tables import BOUNDS, VALUES, Primitive, Summing
from ulpcheck.oracles.formats import FLOAT64, Array

# A kernel may be this many times as noisy as the simulation. An allowance is a worst case already, so it is
# simulated at that much less.
MARGIN = 3
# A grid is up to this much coarser than the format's, which moves every number far enough along it.
_STRETCH = 0.25


class Chance(NamedTuple):
    """The random errors of one node in one run. Each field is uniform on [0, 1).

    A rounding error is a function of the number, and not of its position. So equal numbers round alike, as
    they do in a kernel, and an element gets the same error in whichever tile it is computed.
    """

    stretch: float
    phase: float
    coin: float
    pattern: float

    def again(self) -> "Chance":
        """For a second error of the same node: the digits of these draws that have not been used."""
        return Chance(*(each * 1024 % 1 for each in self))

    @property
    def sign(self) -> float:
        return 1.0 if self.coin < 0.5 else -1.0

    def rounding(self, value: Array, most: Array | float, phase: float = 0) -> Array:
        """That of rounding to nearest, on a random grid whose half step is about `most`."""
        step = FLOAT64.spacing(asarray(most)) * ((1 + _STRETCH * self.stretch) / FLOAT64.unit)
        steps = value / step + phase
        error = asarray((np.rint(steps) - steps) * step, dtype=np.float64)
        if np.isfinite(error.sum()):
            return error
        return np.where(np.less(most, FLOAT64.smallest_normal), 0, error)

    def scattered(self, value: Array, most: Array | float) -> Array:
        """Likewise, but as large for a value of zero as for any other."""
        return self.rounding(value, most, self.phase)

    def by_position(self, size: Array) -> Array:
        """Up to `size`, and different even for equal numbers, as where a sum's order follows its place."""
        seed = int(self.stretch * 2**53)
        return asarray(size * np.random.default_rng(seed).uniform(-1, 1, size.shape))

    def shared(self, value: Array, size: Array | float) -> Array:
        """The same way in every element: up or down, or else towards zero or away from it."""
        signed = np.multiply(size, self.sign)
        return asarray(signed if self.pattern < 0.5 else signed * np.copysign(1.0, value))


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


NOISES: dict[Primitive, Callable[..., Array]] = {}  # (step, *operands) to the result's whole error
SUM_NOISES: dict[Primitive, Summing] = {}  # the error is from (step, totals)


def noise_of(*primitives: Primitive) -> Callable[[Callable[..., Array]], Callable[..., Array]]:
    def register(rule: Callable[..., Array]) -> Callable[..., Array]:
        NOISES.update(dict.fromkeys(primitives, rule))
        return rule

    return register


def moved(ball: Ball) -> Array:
    """The run's own number."""
    return ball.value if ball.is_exact else asarray(ball.value + ball.error)


class Simulation(Values):
    sums = SUM_NOISES

    def __init__(self, numbers: Evaluator, chances: Mapping[Node, Chance]) -> None:
        super().__init__(numbers)
        self._chances = chances

    def step(self, node: Node, *operands: Any) -> Ball:
        m = self._machine(node)
        y = self._carried(m, node.primitive, operands, node.params)
        noise: Callable[..., Array] = NOISES.get(node.primitive, _by_its_bound)
        return _settled(y, noise(Step(m, self._chances[node], node, y, operands), *operands, **node.params))

    def _applied(self, m: Machine, primitive: Primitive, operands: Sequence[Any], params: Any) -> Ball:
        y = self._carried(m, primitive, operands, params)
        return _settled(y, y.error)

    def _summed(self, node: Node, y: Ball, measures: Any, start: tuple[Ball, ...]) -> Ball:
        step = Step(self._machine(node), self._chances[node], node, y, start)
        return _settled(y, SUM_NOISES[node.primitive].error(step, measures, **node.params))

    def _carried(self, m: Machine, primitive: Primitive, operands: Sequence[Any], params: Any) -> Ball:
        """The exact result, with the error that the run's operands carry into it."""
        first, y = operands[0], self._value(m, primitive, list(map(_exact, operands)), params)
        if type(first) is Ball and y.value is first.value:
            return first
        if all(type(each) is not Ball or each.is_exact for each in operands):
            return y
        runs = (each if each.is_exact else Ball(self.numbers, moved(each)) for each in operands)
        return y.with_error(self.numbers.lower(VALUES[primitive](m, *runs, **params) - y.value))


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
