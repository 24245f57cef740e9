"""What some regions of some nodes depend on, and the work that they take."""

import itertools
from collections import Counter
from collections.abc import Callable, Iterable, Sequence

from ulpcheck.oracles.engine.ball import Ball
from ulpcheck.oracles.engine.graph import Node, Reduction, in_order
from ulpcheck.oracles.engine.regions import Region, volume

Request = tuple[Node, Region]
Plan = dict[Request, list[Request]]

# Building and reading a node takes as long as so many operations, and BLAS does so many in the time of one.
_A_NODE, _BY_BLAS = 4000, 16


def planned(requests: Sequence[Request], is_given: Callable[[Node, Region], bool]) -> Plan:
    """Each request, with those that it needs, and after them."""
    needs: Plan = {}

    def before(request: Request) -> Iterable[Request]:
        needs[request] = [] if is_given(*request) else request[0].needs(request[1])
        return reversed(needs[request])

    return {request: needs[request] for request in in_order(reversed(requests), before)}


def carried_out(
    plan: Plan,
    wanted: Sequence[Request],
    done: dict[Request, Ball],
    compute: Callable[[Request, list[Ball]], Ball],
) -> list[Ball]:
    """Each result is dropped after its last use."""
    uses = Counter(itertools.chain(wanted, *plan.values()))
    for request, needs in plan.items():
        if request not in done:
            done[request] = compute(request, [done[need] for need in needs])
        for need in needs:
            uses[need] -= 1
            if not uses[need]:
                del done[need]
    return [done[request] for request in wanted]


def operations(node: Node, region: Region) -> int:
    """Those that the elements take, once their operands are known."""
    if node.origin is not node:
        return 0
    return volume(node.spanned(region) if isinstance(node, Reduction) else region)


def work(node: Node, region: Region) -> int:
    """The time that they take the screen, in operations on one element."""
    is_a_product = isinstance(node, Reduction) and node.reuses
    return _A_NODE + operations(node, region) // (_BY_BLAS if is_a_product else 1)
