"""Value families: the kinds of numbers that a tensor is filled with.

A token must rebuild the same bits on any machine, so everything here comes from PCG64's raw output by
operations that IEEE 754 rounds correctly. Changing what an existing family returns breaks stored tokens.
"""

import math
import zlib
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import NamedTuple

import numpy as np

from ulpcheck.oracles.formats import Array, Format, Shape


class Stream:
    def __init__(self, seed: int, name: str = "") -> None:
        self._bits = np.random.PCG64([seed, zlib.crc32(name.encode())])

    def uniform(self, *shape: int) -> Array:
        raw: Array = self._bits.random_raw(math.prod(shape)).reshape(shape)
        raw >>= np.uint64(11)
        return np.asarray(raw.view(np.int64) * 2.0**-53)

    def normal(self, *shape: int) -> Array:
        """Near enough: a sum of four uniforms with variance 1, which needs no logarithm."""
        a, b, c, d = self.uniform(4, *shape)
        return np.asarray((a + b - c - d) * math.sqrt(3))

    def integers(self, stop: int, *shape: int) -> Array:
        return np.asarray(self.uniform(*shape) * stop).astype(np.int64)

    def signs(self, *shape: int) -> Array:
        return self.integers(2, *shape) * 2.0 - 1

    def index(self, stop: int) -> int:
        return int(self._bits.random_raw()) % stop


def edges(width: int) -> list[int]:
    """Where kernels lose elements: the two ends, and each side of the last whole block of every size."""
    blocks = [(width - 1) >> power << power for power in range(width.bit_length() - 1, 1, -1)]
    found = [width - 1, 0, *(edge + side for edge in blocks for side in (0, -1)), width - 2, width // 2]
    return [position for position in dict.fromkeys(found) if 0 <= position < width]


@dataclass(frozen=True)
class Grid:
    """What a family fills: rows that the operator reduces along. Each family reads `level` its own way."""

    stream: Stream
    rows: int
    width: int
    format: Format
    level: int
    first: int = 0  # the number of its first row, if it is a chunk of a large tensor

    @property
    def numbers(self) -> Array:
        return np.arange(self.first, self.first + self.rows)

    @property
    def shape(self) -> Shape:
        return self.rows, self.width

    def normal(self) -> Array:
        return self.stream.normal(*self.shape)

    def uniform(self) -> Array:
        return self.stream.uniform(*self.shape)

    def at_edges(self) -> tuple[Array, Array]:
        """An index of one edge in each row, the tail first."""
        return np.arange(self.rows), np.take(found := edges(self.width), self.numbers % len(found))

    def anywhere(self) -> tuple[Array, Array]:
        return np.arange(self.rows), self.stream.integers(self.width, self.rows)


def _normal(g: Grid) -> Array:
    return np.ldexp(g.normal(), g.level)


def _uniform(g: Grid) -> Array:
    return np.ldexp(g.uniform(), g.level)


def _in_binades(g: Grid, exponents: Array) -> Array:
    return np.asarray(np.ldexp(g.stream.signs(*g.shape) * (1 + g.uniform()), exponents))


def _wide(g: Grid) -> Array:
    span = min(abs(g.level), g.format.max_exponent - 1)
    return _in_binades(g, g.stream.integers(2 * span + 1, *g.shape) - span)


def _large_mean(g: Grid) -> Array:
    """Rows alternate in sign. The spread is 1, or an ulp of the mean where 1 would be rounded away."""
    size = np.ldexp(1 + g.stream.uniform(g.rows, 1) / 2, min(g.level, g.format.max_exponent - 1))
    sign = np.where((g.numbers[:, None] + g.stream.index(2)) % 2, -1, 1)
    return np.asarray(sign * size + g.normal() * np.maximum(g.format.spacing(size), 1))


def _constant(g: Grid) -> Array:
    return np.full(g.shape, g.level / 10)


def _ties(g: Grid) -> Array:
    return g.stream.normal(8)[g.stream.integers(min(max(g.level, 1), 8), *g.shape)]


def _confident(g: Grid) -> Array:
    values = g.normal() / 2
    values[g.anywhere()] += g.level
    return values


def _near_zero(g: Grid) -> Array:
    return np.ldexp(g.normal(), max(g.level, -g.format.max_exponent))


def _subnormal(g: Grid) -> Array:
    """`level` quarters of the elements, among ordinary ones."""
    tiny = np.ldexp(g.normal() * g.format.smallest_normal, -g.stream.integers(g.format.precision, *g.shape))
    return np.where(g.uniform() * 4 < g.level, tiny, g.normal())


def _cancelling(g: Grid) -> Array:
    """Large terms whose partners, half a row away, take all but a small remainder back."""
    half = g.width // 2
    large = np.ldexp(g.stream.normal(g.rows, half), min(g.level, g.format.max_exponent - 3))
    return np.asarray(g.normal() + np.concatenate([large, -large, np.zeros((g.rows, g.width % 2))], axis=1))


def _near_overflow(g: Grid) -> Array:
    """Near the `level`-th root of the largest number: where sums overflow, or squares."""
    exponent = (g.format.max_exponent + 1) // max(g.level, 1)
    return _in_binades(g, exponent - 1 - g.stream.integers(3, *g.shape))


def _masked(g: Grid) -> Array:
    """|level| tenths of each row, but never all of it. A negative level masks with the lowest number."""
    hidden = g.uniform() * 10 < abs(g.level)
    hidden[g.anywhere()] = False
    return np.where(hidden, -np.inf if g.level > 0 else -g.format.largest, g.normal())


def _masked_block(g: Grid) -> Array:
    """Everything before an edge, or with a negative level everything after it."""
    edge, column = g.at_edges()[1][:, None], np.arange(g.width)
    return np.where(column < edge if g.level > 0 else column > g.width - 1 - edge, -np.inf, g.normal())


def _masked_rows(g: Grid) -> Array:
    return np.where(g.numbers[:, None] % 2, _masked(g), -np.inf)


def _exact(g: Grid) -> Array:
    """Small integers, about `level` to a row, so that sums are exact and a lost term shows in any format."""
    present = g.uniform() * g.width < min(g.level, g.width / 2)
    present[g.at_edges()] = True
    return np.where(present, g.stream.signs(*g.shape) * (1 + g.stream.integers(3, *g.shape)), 0.0)


def _needle(g: Grid) -> Array:
    """One element of each row carries it, as a term or as a logit."""
    values = np.zeros(g.shape)
    values[g.at_edges()] = g.level * (1 + g.stream.uniform(g.rows) / 8)
    return values


def _ramp(g: Grid) -> Array:
    return (np.arange(g.width) + g.uniform() / 2) * (g.level / g.width)


Member = tuple[str, int]  # a family, and its level


def _assorted(members: tuple[Member, ...], g: Grid) -> Array:
    """The rows take the members in turn, starting from the one that `level` numbers."""
    values = np.empty(g.shape)
    for start, number in enumerate(g.numbers[: len(members)].tolist()):
        (turn, member), rows = divmod(number + g.level, len(members)), values[start :: len(members)]
        name, level = members[member]
        rows[:] = FAMILIES[name].fill(Grid(g.stream, len(rows), g.width, g.format, level, turn))
    return values


class Family(NamedTuple):
    fill: Callable[[Grid], Array]
    levels: tuple[int, ...]  # the plainest first
    masks: bool = False
    scales: bool = True  # or else its sizes are set by the format
    is_spread: bool = False  # it stays so within narrow limits, where the others gather at the ends
    members: tuple[Member, ...] = ()  # of an assortment


def _assortment(*members: Member, **traits: bool) -> Family:
    return Family(partial(_assorted, members), tuple(range(len(members))), members=members, **traits)


# The only family that the statistical rule for long sums may judge.
WELL_MIXED = "mixed"
# Families that share a case, a row each. Those of one assortment are alike in size, and none overflows, so
# that a sum over the rows still shows them.
ASSORTED, MODERATE, LARGE = "assorted", "assorted_moderate", "assorted_large"
SMALL, MASKED = "assorted_small", "assorted_masked"

FAMILIES = {
    "normal": Family(_normal, (0, 2, 4, 6, -3, -8), is_spread=True),
    "constant": Family(_constant, (10, 0, 1, -37, 10000)),
    WELL_MIXED: Family(_normal, (0,), is_spread=True),
    "uniform": Family(_uniform, (0, 4), is_spread=True),
    "exact": Family(_exact, (8, 64), scales=False),
    "ties": Family(_ties, (2, 3, 8)),
    "needle": Family(_needle, (48, 120, 1000)),
    "confident": Family(_confident, (6, 12, 20, 100)),
    "ramp": Family(_ramp, (16, -16, 1, 300), is_spread=True),
    "large_mean": Family(_large_mean, (4, 7, 10, 13, 16, 20, 27)),
    "wide": Family(_wide, (4, 10, 30)),
    "cancelling": Family(_cancelling, (6, 12)),
    "near_zero": Family(_near_zero, (-12, -20, -30, -70), scales=False),
    "subnormal": Family(_subnormal, (2, 4), scales=False),
    "near_overflow": Family(_near_overflow, (4, 2, 1), scales=False),
    "masked": Family(_masked, (3, 9, -5), masks=True, scales=False),
    "masked_block": Family(_masked_block, (1, -1), masks=True),
    "masked_rows": Family(_masked_rows, (3,), masks=True),
    ASSORTED: _assortment(
        *[("normal", 0), ("normal", 4), ("normal", -8), ("constant", 10), ("constant", 0), ("needle", 48)],
        *[("ties", 3), ("confident", 20), ("ramp", 16), ("large_mean", 7), ("cancelling", 6), ("exact", 8)],
        ("near_zero", -12),
        is_spread=True,
    ),
    MODERATE: _assortment(
        *[("normal", 0), ("uniform", 0), ("ties", 2), ("constant", 1), ("confident", 6), ("ramp", -16)],
        *[("exact", 64), ("normal", 2), ("constant", -37), ("confident", 12), ("large_mean", 4), ("wide", 4)],
        *[("uniform", 4), ("ramp", 1), ("ties", 8), ("normal", -3)],
        is_spread=True,
    ),
    LARGE: _assortment(
        *[("normal", 6), ("large_mean", 10), ("needle", 120), ("confident", 100), ("large_mean", 13)],
        *[("wide", 10), ("ramp", 300), ("constant", 10000), ("cancelling", 12), ("needle", 1000)],
        *[("large_mean", 16), ("large_mean", 20), ("large_mean", 27), ("wide", 30)],
    ),
    SMALL: _assortment(
        *[("normal", -8), ("near_zero", -12), ("subnormal", 2), ("near_zero", -20), ("constant", 0)],
        *[("near_zero", -30), ("subnormal", 4), ("near_zero", -70)],
        scales=False,
    ),
    MASKED: _assortment(
        ("masked", 3), ("masked_block", 1), ("masked", 9), ("masked_block", -1), ("normal", 0), masks=True
    ),
}


def special_values(format: Format) -> tuple[float, ...]:
    """Single elements at which formulas change branch, saturate or overflow."""
    sizes = (0.0, 1.0, 20.0, 89.0, 104.0, 750.0, 1e4, format.smallest_normal, format.smallest, format.largest)
    return tuple(sign * size for size in sizes for sign in (1, -1))


_LN2 = 0.6931471805599453


def portable_exp(x: Array) -> Array:
    """exp to about 1e-14, with the same bits everywhere, which a library's does not promise."""
    x = np.clip(x, -1000, 700)
    power = np.rint(x / _LN2)
    reduced, total = x - power * _LN2, np.ones_like(x)
    for term in range(13, 0, -1):
        total = 1 + total * reduced / term
    return np.asarray(np.ldexp(total, power.astype(np.int32)))


def portable_log(x: Array) -> Array:
    """Likewise log, of positive numbers."""
    power = np.frexp(x * math.sqrt(2))[1]
    fraction = np.ldexp(x, 1 - power)
    ratio, total = (fraction - 1) / (fraction + 1), np.zeros_like(x)
    for term in range(21, 0, -2):
        total = 1 / term + total * ratio * ratio
    return np.asarray(2 * ratio * total + (power - 1) * _LN2)
