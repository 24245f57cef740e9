"""A long axis as a few classes of positions: a prime period that repeats, and some marks that stand alone.

A huge tensor is a small table with one entry for each class, so equal inputs lie at many offsets. No power
of two is a multiple of the period, so a wrapped offset lands in another class. Stored tokens depend on this.
"""

import math
from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from ulpcheck.errors import BadValue
from ulpcheck.oracles.formats import Array, Shape

LONG = 128  # a shorter axis is kept whole
TABLE = 2**16  # entries, if the short axes allow
# None divides 2**16 - 1 or 2**32 - 1, which are limits of launch grids.
PRIMES = (1021, 509, 251, 127, 61, 31, 13, 11, 7)
# The four highest powers of two in a tensor: as far down as 2**31 bytes in one of 2**32 elements.
POWERS = 4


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
        counts[: self.period] = self.length // self.period
        counts[: self.length % self.period] += 1
        for index, mark in enumerate(self.marks):
            if mark < min(self.length, self.horizon):
                counts[mark % self.period] -= 1
                counts[self.period + index] = 1
        return counts

    def stretches(self, copies: int) -> Iterator[tuple[int, int, Shape]]:
        """Every position once: a stretch's start, its first class, and its shape as repeats, copies, classes.

        Whole periods are grouped by `copies` where they can be.
        """
        start, period = 0, self.period
        for index, stop in enumerate((*self.marks, self.length)):
            while start < stop:
                phase, whole = start % period, (stop - start) // period
                if phase or not whole:
                    shape = (1, 1, min(period - phase, stop - start))
                else:
                    shape = (max(whole // copies, 1), min(copies, whole), period)
                yield start, phase, shape
                start += math.prod(shape)
            if stop < self.length:
                yield stop, period + index, (1, 1, 1)
                start += 1


class Lines(dict[int, Line]):
    """A case's long axes by length, since those of one length repeat alike. A short one is kept whole."""

    def __missing__(self, length: int) -> Line:
        return Line(length, length)

    def table_shape(self, shape: Shape) -> Shape:
        return tuple(self[length].classes for length in shape)

    def of_table(self, table: Shape) -> list[Line]:
        lengths = {line.classes: length for length, line in self.items()}
        return [self[lengths.get(size, size)] for size in table]


def lines_for(shape: Shape, strides: Shape) -> Lines:
    """Each long axis gets a period of its own, and marks where its offset passes a power of two.

    A table's size tells which axis it is, so it equals no other line's, and no short axis's.
    """
    long = {length: stride for length, stride in zip(shape, strides, strict=True) if length > LONG}
    room = TABLE / math.prod(length for length in shape if length <= LONG)
    axes = sum(length > LONG for length in shape)
    share = room ** (1 / max(axes, 1)) / max(axes, 1)
    lines = Lines()
    for length, stride in sorted(long.items(), key=lambda each: each[1]):
        top = ((length - 1) * stride).bit_length()
        passing = {-(-(1 << power) // stride) for power in range(max(top - POWERS, 0), top)} | {length - 1}
        sizes = {*shape, *(line.classes for line in lines.values())}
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
