"""How far sizes may grow, by what the kernel took on smaller cases.

A kernel may hold what its reference does not, such as a state of the head size squared. So a case runs only
if an earlier one shows that it will fit, even should the kernel's tensors grow as the square of one axis.
"""

import math
import statistics
from collections.abc import Iterator
from typing import NamedTuple

from ulpcheck.props.cases.plan import Draw, Space, redraw
from ulpcheck.props.kernel.outcome import Outcome
from ulpcheck.props.search.examiner import Examiner

Sizes = dict[str, int]

# Of one call: the elements of all the tensors that it makes, and its time beyond that of a small case.
_MOST_ELEMENTS, _MOST_SECONDS = 2**27, 20
_SMALL = 256  # an axis may be so long whatever the kernel took
_LEFT_OUT = "the largest sizes were left out, since the kernel would take too much "


class _Measured(NamedTuple):
    sizes: Sizes
    elements: float
    seconds: float


class Growth:
    def __init__(self, space: Space, examiner: Examiner) -> None:
        self._space, self._notes = space, examiner.notes
        self._measured: dict[object, _Measured] = {}  # the latest of each order of sizes

    def enter(self, draw: Draw, outcome: Outcome) -> None:
        """A call whose tensors were not counted is taken to be in proportion to the nearest that was."""
        sizes = draw.sizes
        scaled = (each.elements * math.prod(_ratios(sizes, each.sizes)) for each in self._measured.values())
        elements = outcome.elements_made or min(scaled, default=0)
        key = tuple((name, size.bit_length()) for name, size in sizes.items())
        self._measured[key] = _Measured(sizes, elements, outcome.seconds)

    def up_to(self, draw: Draw) -> Iterator[Draw]:
        """The draw if it fits, after any smaller ones that it takes to show that. Enter each in turn."""
        wanted, tried = draw.sizes, list[Sizes]()
        while limit := self._limit(wanted):
            sizes = dict(wanted)
            while self._limit(sizes):
                longest = max(sizes, key=sizes.__getitem__)
                sizes[longest] = (sizes[longest] + 1) // 2  # one past a block, if it was
            if sizes in tried:
                self._notes[limit] = _LEFT_OUT + limit
                return
            tried.append(sizes)
            if smaller := redraw(self._space, draw.values | sizes):
                yield smaller
        yield draw

    def _limit(self, sizes: Sizes) -> str | None:
        """What a case of those sizes might take too much of."""
        if not self._measured or max(sizes.values(), default=0) <= _SMALL:
            return None
        earlier = [(each, _ratios(sizes, each.sizes)) for each in self._measured.values()]
        if any(max(ratios) == 1 for _, ratios in earlier):
            return None
        # The user has asked for the first case's sizes, and a few times as much must be tried.
        most = max(_MOST_ELEMENTS, 16 * earlier[0][0].elements)
        if min(x.elements * math.prod(ratios) * max(ratios) for x, ratios in earlier) > most:
            return "memory"
        # Compiling and tuning take as long for a small case, and do not grow.
        usual = statistics.median_low(each.seconds for each, _ in earlier)
        nearest, ratios = min(earlier, key=lambda each: math.prod(each[1]))
        return "time" if (nearest.seconds - usual) * math.prod(ratios) > _MOST_SECONDS else None


def _ratios(sizes: Sizes, earlier: Sizes) -> list[float]:
    """An axis that is shorter counts for nothing, since the kernel's cost may not depend on that one."""
    return [1, *(max(size / max(earlier.get(name, 1), 1), 1) for name, size in sizes.items())]
