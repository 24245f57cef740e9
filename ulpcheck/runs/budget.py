"""What a pinned shape costs: its memory, which may refuse it, and its work, which buys fewer cases."""

import math
from contextlib import suppress
from dataclasses import replace

from ulpcheck.oracles.engine.graph import in_order
from ulpcheck.oracles.engine.plans import work
from ulpcheck.oracles.engine.regions import whole
from ulpcheck.props.cases import dtypes
from ulpcheck.props.cases.plan import Space, resketch
from ulpcheck.props.cases.sizes import Unfit
from ulpcheck.props.kernel.guards import COPIES
from ulpcheck.props.process import machine

# Up to so many elements in its smallest case, a run has all its cases. Past that it has this many in all.
_USUAL, _IN_ALL = 2**18, 2**26
_LEAST_CASES, _ELEMENTS_A_CASE = 4, 2**16
# So many terms of a matrix product cost as much as one element of a norm.
_PRODUCTS = 256


def afforded(space: Space) -> Space:
    """Raises BadValue before anything is allocated."""
    least = [[each[0] if each else 1 for each in pin] for pin in space.pins.values()]
    shape = max(least, key=math.prod, default=[])
    if (elements := math.prod(shape)) > _USUAL:
        ours = elements * dtypes.NUMPY[space.dtypes[""]].itemsize * COPIES
        remedy = "pin fewer rows, or for a built-in operator use `ulpcheck large`"
        machine.require_bytes(2 * ours, f"a case of shape {tuple(shape)}", remedy)  # half is the kernel's own
    if (elements := max(elements, _of_the_formula(space))) <= _USUAL:
        return space
    cases = max(_IN_ALL // elements, _LEAST_CASES)
    return replace(space, stride=max(elements // _ELEMENTS_A_CASE, 1), most_cases=cases)


def _of_the_formula(space: Space) -> int:
    """Attention's scores outnumber its tensors' elements. A reference's cost is in its stride already."""
    if space.pins and not space.operator.call:
        with suppress(Unfit):
            for graph in resketch(space, {}).graphs:
                nodes = in_order([each.node for each in graph.outputs.values()], lambda node: node.operands)
                return max(max(each.largest, work(each, whole(each.shape)) // _PRODUCTS) for each in nodes)
    return 0
