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


def planned(requests: Sequence[Request], is_given: Callable[[Node, Region], bool] | None = None) -> Plan:
    """Each request, with those that it needs, and after them. An empty or a given one needs none."""
    needs: Plan = {}

    def before(request: Request) -> Iterable[Request]:
        node, region = request
        needs[request] = [] if not volume(region) or (is_given and is_given(*request)) else node.needs(region)
        return reversed(needs[request])

    return {request: needs[request] for request in in_order(reversed(requests), before)}


def carried_out(plan: Plan, wanted: Sequence[Request], compute: Callable[..., Ball]) -> list[Ball]:
    """`compute` takes a node, a region and what those need. Each result is dropped after its last use."""
    done: dict[Request, Ball] = {}
    uses = Counter(itertools.chain(wanted, *plan.values()))
    for request, needs in plan.items():
        done[request] = compute(*request, [done[need] for need in needs])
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
    return _A_NODE + operations(node, region) // (_BY_BLAS if node.reuses else 1)
