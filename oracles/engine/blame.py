"""Which steps made one element's bound wide, or infinite.

Each claim is tested: the element is evaluated again with some steps' own error left out.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from ulpcheck.oracles.engine.ball import Ball
from ulpcheck.oracles.engine.graph import Node
from ulpcheck.oracles.engine.numbers import screen_for
from ulpcheck.oracles.engine.plans import operations, planned
from ulpcheck.oracles.engine.readings import Bounds
from ulpcheck.oracles.engine.regions import Region, extent, volume
from ulpcheck.oracles.formats import Format

# Operations for one element. It is evaluated once for each kind of step, with all its operands in memory.
AFFORDABLE = 4_000_000
# A smaller share is not worth naming.
_LEAST_SHARE = 0.05


class Culprit(NamedTuple):
    """`share` of the bound goes with the step's own error. Where it magnifies another's, both count that."""

    step: str
    share: float

    def __str__(self) -> str:
        return self.step if np.isinf(self.share) else f"{self.share:.0%} from {self.step}"


def culprits(node: Node, position: tuple[int, ...]) -> list[Culprit]:
    """The greatest first; or for an infinite bound, the first step to make it so.

    There are none for an exact element, or for one that depends on too many others.
    """
    element = _Element(node, tuple((index, index + 1) for index in position))
    if element.work > AFFORDABLE or not (bound := element.bound()):
        return []
    if np.isinf(bound):
        first = next(filter(element.is_infinite_by, element.overflowing()), None)
        return [Culprit(first, bound)] if first else []
    found = [Culprit(step, 1 - element.bound_without(step) / bound) for step in element.steps]
    return sorted((each for each in found if each.share >= _LEAST_SHARE), key=lambda each: -each.share)


class _Element:
    """One element and all that it depends on. Nodes that are described alike count as one step."""

    def __init__(self, node: Node, region: Region) -> None:
        self._reading = Bounds(screen_for(node.arithmetic))
        self._plan = planned([(node, region)], lambda node, region: not volume(region))
        self._steps = {each: _described(each) for each, _ in self._plan}
        self.work = sum(operations(*request) for request in self._plan)
        self.steps = list(dict.fromkeys(self._steps.values()))

    def bound(self, change: Callable[[Node, Region, list[Ball], Ball], Ball] | None = None) -> float:
        done: dict[tuple[Node, Region], Ball] = {}
        with np.errstate(all="ignore"):
            for (node, region), needs in self._plan.items():
                operands = [done[need] for need in needs]
                ball = self._read(node, region, operands)
                ball = done[node, region] = change(node, region, operands, ball) if change else ball
        return float(ball.error.max())

    def bound_without(self, step: str) -> float:
        """A node's own error is what it would have if its operands were exact."""

        def carried(node: Node, region: Region, operands: list[Ball], ball: Ball) -> Ball:
            if self._steps[node] != step or ball.is_exact:
                return ball
            own = self._read(node, region, [each.exact() for each in operands])
            return ball.with_error(np.fmax(ball.error - own.error, 0))

        return self.bound(carried)

    def overflowing(self) -> list[str]:
        """The steps that make an infinite bound of finite ones."""
        found = []

        def noted(node: Node, region: Region, operands: list[Ball], ball: Ball) -> Ball:
            if np.isinf(ball.error).any():
                found.append(self._steps[node])
            return _made_finite(ball)

        self.bound(noted)
        return list(dict.fromkeys(found))

    def is_infinite_by(self, step: str) -> bool:
        """Whether that step's infinity reaches the element, with no other step making one."""

        def only(node: Node, region: Region, operands: list[Ball], ball: Ball) -> Ball:
            if self._steps[node] == step or any(np.isinf(each.error).any() for each in operands):
                return ball
            return _made_finite(ball)

        return bool(np.isinf(self.bound(only)))

    def _read(self, node: Node, region: Region, operands: list[Ball]) -> Ball:
        if volume(region):
            return node.read(self._reading, region, *operands)
        return Ball(self._reading.numbers, self._reading.numbers.lift(np.zeros(extent(region))))


def _made_finite(ball: Ball) -> Ball:
    return ball if ball.is_exact else ball.with_error(np.where(np.isinf(ball.error), 0, ball.error))


def _described(node: Node) -> str:
    """Such as "sum(axes=(1,), count=8) in float32". A parameter that is off is left out."""
    on = {name: each for name, each in node.params.items() if each is not None and each is not False}
    params = ", ".join(f"{name}={_spelt(each)}" for name, each in on.items())
    call = f"{node.primitive}({params})" if params else node.primitive
    return f"{call} in {node.format.name}"


def _spelt(value: Any) -> str:
    if isinstance(value, np.ndarray):
        return f"<{value.size} numbers>"
    if isinstance(value, Format):
        return value.name
    if isinstance(value, float):
        return f"{value:.6g}"
    return getattr(value, "__name__", None) or str(value)
