"""The work of one tile, as a function of its arrays alone, so that it can be recorded and compiled."""

import itertools
from collections import Counter
from collections.abc import Callable, Hashable, Mapping, Sequence
from typing import Any

from ulpcheck.oracles.engine.ball import NO_ERROR, Ball
from ulpcheck.oracles.engine.graph import Reduction, Source
from ulpcheck.oracles.engine.plans import Plan, Request
from ulpcheck.oracles.engine.readings import Values
from ulpcheck.oracles.engine.sweeps import NodeRegion
from ulpcheck.oracles.formats import Array

Compute = Callable[[Request, list[Ball]], Ball]


def carried_out(
    plan: Plan, wanted: Sequence[Request], done: dict[Request, Ball], compute: Compute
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


class Tile:
    """`steady` balls are the same in every tile of the sweep, and `given` ones are inputs as leaves are."""

    def __init__(
        self,
        reading: Values,
        parts: Sequence[NodeRegion],
        plan: Plan,
        steady: Mapping[Request, Ball],
        given: Mapping[Request, Ball],
    ) -> None:
        self._reading, self._parts, self._plan, self._steady = reading, parts, plan, steady
        self.inputs: list[Array] = []
        self._places: dict[Request, slice] = {}
        numbers, key = {request: index for index, request in enumerate(plan)}, list[Hashable]()
        for request, needs in plan.items():
            node, region = request
            arrays = []
            if request in given:
                arrays = list(flat(given[request]))[: 1 if given[request].is_exact else 2]
            elif isinstance(node, Source) and request not in steady:
                arrays = [node.at(region)]
            if arrays:
                self._places[request] = slice(len(self.inputs), len(self.inputs) + len(arrays))
                self.inputs += arrays
            place = region if request in steady else request in given if arrays else node.place(region)
            key.append((node, place, len(arrays), *map(numbers.get, needs)))
        self._given = set(given)
        self._needs = [part.needs() for part in parts]
        self.key = (*key, *(numbers[need] for needs in self._needs for need in needs))

    def results(self, inputs: Sequence[Array]) -> list[Any]:
        """A ball for each part, or a tally for one that folds."""
        reading, places = self._reading, self._places
        done = {request: self._steady[request] for request in self._plan if request in self._steady}
        done |= {request: Ball(reading.numbers, *inputs[places[request]]) for request in self._given}

        def compute(request: Request, operands: list[Ball]) -> Ball:
            node, region = request
            if isinstance(node, Source):
                return node.read_from(reading, *inputs[places[request]])
            return node.read(reading, region, *operands)

        balls = iter(
            carried_out(self._plan, [each for needs in self._needs for each in needs], done, compute)
        )
        found = [list(itertools.islice(balls, len(needs))) for needs in self._needs]
        return [
            reading.fold(part.node, *each) if part.folds and isinstance(part.node, Reduction) else each[0]
            for part, each in zip(self._parts, found, strict=True)
        ]


def flat(ball: Ball) -> tuple[Array, Array]:
    return ball.value, NO_ERROR if ball.is_exact else ball.error
