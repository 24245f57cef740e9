"""Which steps made one element's bound wide, or infinite.

Each claim is tested: the element is evaluated again with some steps' own error left out.
"""

from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from ulpcheck.oracles.engine.ball import Ball
from ulpcheck.oracles.engine.graph import Node
from ulpcheck.oracles.engine.numbers import screen_for
from ulpcheck.oracles.engine.plans import carried_out, operations, planned
from ulpcheck.oracles.engine.readings import Bounds
from ulpcheck.oracles.engine.regions import Region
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
    element = node, tuple((index, index + 1) for index in position)
    plan, read = planned([element]), Bounds(screen_for(node.arithmetic)).read
    described = {each: _described(each) for each, _ in plan}
    steps = dict.fromkeys(described.values())  # nodes that are described alike count as one

    @np.errstate(all="ignore")
    def bound_by(compute: Callable[..., Ball]) -> float:
        return float(carried_out(plan, [element], compute)[0].error.max())

    def without(step: str, node: Node, region: Region, operands: list[Ball]) -> Ball:
        """A node's own error is what it would have if its operands were exact."""
        ball = read(node, region, operands)
        if described[node] != step or ball.is_exact:
            return ball
        own = read(node, region, [each.exact() for each in operands])
        return ball.with_error(np.fmax(ball.error - own.error, 0))

    def infinite_by(step: str, node: Node, region: Region, operands: list[Ball]) -> Ball:
        """No other step makes an infinite bound of finite ones."""
        ball = read(node, region, operands)
        if described[node] == step or ball.is_exact or any(np.isinf(each.error).any() for each in operands):
            return ball
        return ball.with_error(np.where(np.isinf(ball.error), 0, ball.error))

    if sum(operations(*each) for each in plan) > AFFORDABLE or not (bound := bound_by(read)):
        return []
    if np.isinf(bound):
        first = next((step for step in steps if np.isinf(bound_by(partial(infinite_by, step)))), None)
        return [Culprit(first, bound)] if first else []
    found = [Culprit(step, 1 - bound_by(partial(without, step)) / bound) for step in steps]
    return sorted((each for each in found if each.share >= _LEAST_SHARE), key=lambda each: -each.share)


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
