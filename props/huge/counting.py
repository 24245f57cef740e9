"""A formula over tables, made to give the results of the huge tensors that the tables stand for.

Elementwise steps need no change. Each reduction has to count a class as often as it occurs.
"""

import itertools
import math
from collections.abc import Mapping, Sequence
from functools import partial, reduce

import numpy as np

from ulpcheck.errors import BadValue
from ulpcheck.oracles.arithmetic import Arithmetic
from ulpcheck.oracles.bounded import Bounded
from ulpcheck.oracles.engine.ball import Ball
from ulpcheck.oracles.engine.graph import Node, Reduction
from ulpcheck.oracles.engine.readings import Tally, Values
from ulpcheck.oracles.engine.regions import Region
from ulpcheck.oracles.engine.tables import added
from ulpcheck.oracles.engine.views import Reshape
from ulpcheck.oracles.formats import Array
from ulpcheck.oracles.parts.rewriting import rewritten
from ulpcheck.oracles.rules.sums import Terms
from ulpcheck.props.huge.periods import Lines


def counted(formulas: Mapping[str, Bounded], lines: Lines) -> dict[str, Bounded]:
    """A Scan stays as it is, since it meets the classes in the order of their first positions."""
    counts = {line.classes: line.counts for line in lines.values()}

    def long(node: Node) -> list[int]:
        return [size for size in node.shape if size in counts]

    def counting(_: Node, node: Node) -> Node:
        if isinstance(node, Reshape) and long(node) != long(node.operands[0]):
            raise BadValue("the formula merges or splits a long axis, so a table cannot stand for it")
        if isinstance(node, Reduction) and (axes := [x for x in node.axes if node.space[x] in counts]):
            return _Counted(node, {axis: counts[node.space[axis]] for axis in axes})
        return node

    return dict(zip(formulas, rewritten(list(formulas.values()), counting), strict=True))


class _Counted(Node):
    """A reduction in which each element along some axes stands for several, or for none."""

    def __init__(self, reduction: Reduction, counts: Mapping[int, Array]) -> None:
        super().__init__(reduction.primitive, reduction.operands, reduction.shape, reduction.params)
        self._reduction = reduction
        self._groups = [
            [(axis, np.flatnonzero(each == count), int(count)) for count in np.unique(each) if count]
            for axis, each in counts.items()
        ]

    def needs(self, region: Region) -> list[tuple[Node, Region]]:
        return self._reduction.needs(region)

    def read(self, reading: Values, region: Region, *operands: Ball) -> Ball:
        reduction, parts = self._reduction, []
        for group in itertools.product(*self._groups):
            balls = operands[: reduction.folded]
            for axis, members, _ in group:
                balls = tuple(_taken(ball, members, axis) for ball in balls)
            parts.append((reading.fold(reduction, *balls), math.prod(count for *_, count in group)))
        repeated = [self._repeated(reading, part._replace(measures=None), count) for part, count in parts]
        total = reduce(partial(reading.join, reduction), repeated)
        if isinstance(parts[0][0].measures, Terms):
            total = total._replace(measures=_all_terms(self.arithmetic, parts))
        return reading.finish(reduction, total, *operands[reduction.folded :])

    def _repeated(self, reading: Values, part: Tally, count: int) -> Tally:
        total = part
        for bit in bin(count)[3:]:
            total = reading.join(self._reduction, total, total)
            if bit == "1":
                total = reading.join(self._reduction, total, part)
        return total


def _taken(ball: Ball, members: Array, axis: int) -> Ball:
    return ball if ball.value.shape[axis] == 1 else ball.rearranged(lambda array: array.take(members, axis))


def _all_terms(arithmetic: Arithmetic, parts: Sequence[tuple[Tally, int]]) -> Terms:
    """The needle rule holds for any split into large terms and small, so split against the whole sum."""
    scaled = [Terms(*(field * count for field in part.measures)) for part, count in parts]
    negligible = 2 * arithmetic.accumulator.unit * sum(part.mass for part in scaled)

    def split(part: Terms) -> Terms:
        is_small = part.mass <= negligible * part.large
        return part._replace(
            large=np.where(is_small, 0, part.large), small=np.where(is_small, part.mass, part.small)
        )

    return reduce(added, map(split, scaled))
