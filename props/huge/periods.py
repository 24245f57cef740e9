"""A long axis as a few classes of positions: a prime period that repeats, and some marks that stand alone.

A huge tensor is a small table with one entry for each class, so equal inputs lie at many offsets. No power
of two is a multiple of the period, so a wrapped offset lands in another class. Stored tokens depend on this.
"""

import math
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from ulpcheck.errors import BadValue
from ulpcheck.oracles.formats import Array, Shape

LONG = 128  # a shorter axis is kept whole
TABLE = 2**16  # entries, if the short axes allow
# None divides 2**16 - 1 or 2**32 - 1, which are limits of launch grids.
PRIMES = (1021, 509, 251, 127, 61, 31, 13, 11, 7)
# The four highest powers of two in a tensor: as far down as 2**31 bytes in one of 2**32 elements.
POWERS = 4


class Stretch(NamedTuple):
    """From position `start`, `repeats` times: `copies` times the classes in `classes`."""

    start: int
    repeats: int
    copies: int
    classes: slice


@dataclass(frozen=True)
class Line:
    """Position i is in class i % period, unless it is a mark. The marks are the last classes, in order.

    `horizon` states a fault: from that position on, the marks read as the period does.
    """

    length: int
    period: int
    marks: tuple[int, ...] = ()
    horizon: float = math.inf

    @property
    def classes(self) -> int:
        return self.period + len(self.marks)

    @property
    def firsts(self) -> Array:
        """The first position in each class."""
        return np.array([*range(self.period), *self.marks], dtype=np.int64)

    @property
    def counts(self) -> Array:
        """How many positions each class has."""
        counts = np.zeros(self.classes, dtype=np.int64)
        counts[: self.period] = self.length // self.period + (
            np.arange(self.period) < self.length % self.period
        )
        for index, mark in enumerate(self.marks):
            if mark < min(self.length, self.horizon):
                counts[mark % self.period] -= 1
                counts[self.period + index] = 1
        return counts

    def pieces(self, copies: int = 1) -> Iterator[Stretch]:
        """Every position once, in order, with whole periods grouped by `copies` where they can be."""
        start, period = 0, self.period
        for index, stop in enumerate((*self.marks, self.length)):
            while start < stop:
                phase, whole = start % period, (stop - start) // period
                if phase or not whole:
                    width = min(period - phase, stop - start)
                    yield Stretch(start, 1, 1, slice(phase, phase + width))
                    start += width
                else:
                    group = min(copies, whole)
                    yield Stretch(start, whole // group, group, slice(0, period))
                    start += whole // group * group * period
            if stop < self.length:
                yield Stretch(stop, 1, 1, slice(period + index, period + index + 1))
                start += 1


Lines = Mapping[int, Line]  # by length: in one case, long axes of the same length repeat alike


def line_of(lines: Lines, length: int) -> Line:
    return lines.get(length) or Line(length, length)


def table_shape(lines: Lines, shape: Shape) -> Shape:
    return tuple(line_of(lines, length).classes for length in shape)


def lines_for(shape: Shape, strides: Shape, short: Iterable[int] = ()) -> dict[int, Line]:
    """Each long axis gets a period of its own, and marks where its offset passes a power of two.

    A table's size tells which axis it is, so it equals no other line's, and none of the `short` sizes.
    """
    long = {length: stride for length, stride in zip(shape, strides, strict=True) if length > LONG}
    room = TABLE / math.prod(length for length in shape if length <= LONG)
    axes = sum(length > LONG for length in shape)
    share = room ** (1 / max(axes, 1)) / max(axes, 1)
    lines: dict[int, Line] = {}
    for length, stride in sorted(long.items(), key=lambda each: each[1]):
        top = ((length - 1) * stride).bit_length()
        passing = {-(-(1 << power) // stride) for power in range(max(top - POWERS, 0), top)} | {length - 1}
        sizes = {*shape, *short, *(line.classes for line in lines.values())}
        candidates = [
            Line(length, period, tuple(sorted(mark for mark in passing if 2 * period <= mark < length)))
            for period in PRIMES
            if period <= length / 4 and all(period != line.period for line in lines.values())
        ]
        free = [line for line in candidates if line.classes not in sizes]
        if not free:
            raise BadValue(f"shape {shape} has too many axes longer than {LONG}; use at most three")
        lines[length] = next((line for line in free if line.period <= share), free[-1])
    return lines
