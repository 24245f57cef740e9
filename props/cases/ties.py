"""The case with more tied maxima than float16 can count."""

import math
from collections.abc import Mapping
from functools import partial
from typing import Any

from ulpcheck.oracles.engine.graph import Reduction, in_order
from ulpcheck.oracles.rules.selection import largest
from ulpcheck.props.cases.case import Graph
from ulpcheck.props.cases.plan import Scenario
from ulpcheck.props.cases.sizes import BUDGET

_MANY = 66_000
_FEW = 257  # of the pilot, which shows whether the work grows as the square of that


def many_ties(size: str, prefer: Mapping[str, Any]) -> Scenario:
    """Equal numbers along the axis whose choice is `size`, if the formula takes a maximum along that one."""

    def scenario(count: int, pilot: Scenario | None = None) -> Scenario:
        wishes, test = {**prefer, size: count}, partial(_has_ties, count)
        return Scenario(1, 1, "constant", 10, "constant", prefer=wishes, only_if=test, pilot=pilot)

    return scenario(_MANY, scenario(_FEW))


def _has_ties(count: int, graph: Graph) -> bool:
    results = [each.node for each in graph.outputs.values()]
    return max(each.largest for each in results) <= BUDGET * count // _MANY and any(
        isinstance(node, Reduction)
        and node.primitive is largest
        and math.prod(node.space[axis] for axis in node.axes) >= count
        for node in in_order(results, lambda node: node.operands)
    )
