"""A reduction's result, put together from tiles of its terms."""

from typing import Any

import numpy as np

from ulpcheck.oracles.engine.ball import Ball
from ulpcheck.oracles.engine.graph import Node, Reduction
from ulpcheck.oracles.engine.readings import Tally, Values
from ulpcheck.oracles.engine.regions import Region, cut, extent


class Gathering(Node):
    """The terms of one `region` of a reduction, as a node. Tiles of it are read, and then added in order."""

    def __init__(self, reduction: Reduction, region: Region) -> None:
        super().__init__(reduction.primitive, reduction.operands, reduction.space, reduction.params)
        self.reduction, self.region, self.reuses = reduction, region, reduction.reuses
        self.terms = reduction.spanned(region)
        self._tallies: dict[Region, Tally] = {}
        self._ball: Ball

    def read(self, reading: Values, region: Region, *operands: Ball) -> Any:
        folded = self.reduction.folded
        return reading.fold(self.reduction, *operands[:folded]), operands[folded:]

    @np.errstate(all="ignore")
    def add(self, reading: Values, terms: Region, found: Any) -> None:
        """`found` is what was read of those terms."""
        node, region, (tally, start) = self.reduction, self.reduction.result_of(terms), found
        if region in self._tallies:
            tally = reading.join(node, self._tallies.pop(region), tally)
        if all(terms[axis][1] == node.space[axis] for axis in node.axes):  # they are the last
            self._place(region, reading.finish(node, tally, *start))
        else:
            self._tallies[region] = tally

    def result(self) -> Ball:
        return self._ball if self._ball.error.any() else self._ball.exact()

    def _place(self, region: Region, ball: Ball) -> None:
        if not hasattr(self, "_ball"):
            values = np.zeros(extent(self.region), ball.value.dtype, like=ball.value)
            self._ball = Ball(ball.numbers, values, np.zeros(values.shape, like=values))
        part = tuple((a - low, b - low) for (a, b), (low, _) in zip(region, self.region, strict=True))
        cut(self._ball.value, part)[...], cut(self._ball.error, part)[...] = ball.value, ball.error
