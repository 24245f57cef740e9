"""A reduction's result, put together from tiles."""

from collections.abc import Callable
from typing import Any

import numpy as np

from ulpcheck.oracles.engine.ball import Ball
from ulpcheck.oracles.engine.graph import Reduction
from ulpcheck.oracles.engine.plans import Request
from ulpcheck.oracles.engine.readings import Values
from ulpcheck.oracles.engine.regions import Region, cut, extent, volume, within
from ulpcheck.oracles.engine.sweeps import NodeRegion
from ulpcheck.oracles.engine.tables import Tally


class Gathering:
    """Of one `region` of the result."""

    def __init__(
        self, reading: Values, node: Reduction, region: Region, balls: Callable[[list[Request]], list[Ball]]
    ) -> None:
        self._reading, self._node, self._region, self._balls = reading, node, region, balls
        self._tallies: dict[Region, list[tuple[int, Tally]]] = {}  # each with its count of terms
        self.ball: Ball

    def add(self, part: NodeRegion, result: Any) -> None:
        """`result` is the part's tally, or if it is finished its ball."""
        if not part.folds:
            self._place(part.region, result)
            return
        node, region = self._node, self._node.result_of(part.region)
        with np.errstate(all="ignore"):
            if (tally := self._joined(part.region, result)) is not None:
                start = self._balls(node.needs(region)[node.folded :])
                self._place(region, self._reading.finish(node, tally, *start))

    def _joined(self, space: Region, tally: Tally) -> Tally | None:
        """The tally of all the terms of those results, once this is the last of them.

        Tallies of like size are joined first, which keeps the screen's own rounding that of a pairwise sum.
        """
        region = self._node.result_of(space)
        stack, terms = self._tallies.setdefault(region, []), volume(space)
        is_last = terms + sum(count for count, _ in stack) == volume(self._node.spanned(region))
        while stack and (is_last or stack[-1][0] <= terms):
            count, earlier = stack.pop()
            terms, tally = terms + count, self._reading.join(self._node, earlier, tally)
        if not is_last:
            stack.append((terms, tally))
        return tally if is_last else None

    def _place(self, region: Region, ball: Ball) -> None:
        if region == self._region:
            self.ball = ball
            return
        shape, part = extent(self._region), within(region, self._region)
        if not hasattr(self, "ball"):
            self.ball = Ball(ball.numbers, np.zeros(shape, ball.value.dtype, like=ball.value))
        if self.ball.is_exact and not ball.is_exact:
            self.ball = self.ball.with_error(np.zeros(shape, like=ball.value))
        cut(self.ball.value, part)[...] = ball.value
        if not ball.is_exact:
            cut(self.ball.error, part)[...] = ball.error
