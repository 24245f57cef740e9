"""Integers with a structure, and valid ones for any sizes: segments, lengths, indices and page tables."""

import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field

import numpy as np

from ulpcheck.oracles.formats import Array, Shape
from ulpcheck.props.cases.sizes import Unfit
from ulpcheck.props.cases.values import Stream

Shapes = Mapping[str, Shape]
Place = tuple[str, int]  # a tensor, and one of its axes
Slots = tuple[tuple[int, ...], tuple[int, ...]]  # some axes, and row-major positions among those

# The simplest first.
EVEN, UNEVEN, AT_EDGES, SINGLE, EMPTY = "even", "uneven", "at edges", "single", "empty"
PATTERNS = (EVEN, UNEVEN, AT_EDGES, SINGLE, EMPTY, AT_EDGES, EMPTY)
_BLOCKS = (2, 4, 8, 16, 32, 64, 128, 256)

LONGEST = "the longest"
# The ways to spell sequences, given their sizes.
SPELLINGS: dict[str, Callable[[Array], Array]] = {
    "offsets": lambda sizes: np.cumsum([0, *sizes]),
    "ends": np.cumsum,
    "sizes": np.asarray,
    "lengths": np.asarray,
    "starts": lambda sizes: np.cumsum(sizes) - sizes,
    "segment numbers": lambda sizes: np.repeat(np.arange(len(sizes)), sizes),
    "positions in segments": lambda sizes: np.concatenate([np.arange(each) for each in sizes]),
    LONGEST: lambda sizes: sizes.max(initial=0),
}


@dataclass(frozen=True)
class Structure:
    """`kinds` names each argument that it decides, a tensor or a number. The first points along `axis`."""

    kinds: Mapping[str, str]
    axis: Place
    pinned: Mapping[Place, str] = field(default_factory=dict, kw_only=True)  # axes, with the reason
    alone: tuple[Place, ...] = field(default=(), kw_only=True)  # axes that equal others only by chance

    @property
    def first(self) -> str:
        return next(iter(self.kinds))

    def drawn(self, shapes: Shapes, pattern: str, stream: Stream) -> dict[str, Array]:
        """Raises Unfit if those shapes have none."""
        found = self._drawn(shapes, shapes[self.axis[0]][self.axis[1]], pattern, stream)
        if any(np.size(each) != math.prod(shapes.get(name, ())) for name, each in found.items()):
            raise Unfit("the arguments that describe one structure do not agree in size")
        return {name: np.asarray(x, np.int64).reshape(shapes.get(name, ())) for name, x in found.items()}

    def _drawn(self, shapes: Shapes, size: int, pattern: str, stream: Stream) -> dict[str, Array]:
        """In any shapes. `size` is that of its axis."""
        raise NotImplementedError

    def _spelt(self, sizes: Array) -> dict[str, Array]:
        return {name: SPELLINGS[kind](sizes) for name, kind in self.kinds.items() if kind in SPELLINGS}

    def unread(self, shapes: Shapes, drawn: Mapping[str, Array]) -> dict[str, Slots]:
        """Of each buffer that it indexes."""
        return {}


class Segments(Structure):
    """Sequences that are packed along the axis."""

    def _drawn(self, shapes: Shapes, size: int, pattern: str, stream: Stream) -> dict[str, Array]:
        count = math.prod(shapes[self.first]) - (self.kinds[self.first] == "offsets")
        if count < 1:
            raise Unfit("there is no segment")
        if pattern == EVEN:
            return self._spelt(np.diff(np.arange(count + 1) * size // count))
        if pattern == AT_EDGES:
            sizes = np.zeros(count, np.int64)
            for at in range(count - 1):  # a segment's length lies beside an edge, or else its end does
                start = int(sizes.sum())
                origin = start * stream.index(2)
                ends = [each for each in _edges(size - start + origin - 1) if each > origin] or [origin]
                sizes[at] = ends[stream.index(len(ends))] - origin
            sizes[-1] = size - sizes.sum()
            return self._spelt(sizes)
        least = min(size // count, 1)
        cuts = np.sort(stream.integers(size - least * count + 1, count - 1))
        sizes = np.diff([0, *cuts, size - least * count]) + least
        if pattern != UNEVEN and count > 1:
            taker, *givers = np.argsort(stream.uniform(count))[: 2 + stream.index(count - 1)]
            sizes[givers] = least if pattern == SINGLE else 0
            sizes[taker] += size - sizes.sum()
        return self._spelt(sizes)


@dataclass(frozen=True)
class Lengths(Structure):
    """How much of a padded axis each row uses."""

    least: int
    spare: int  # slots past its length that a sequence uses, as where the reference appends a token
    buffers: Mapping[str, tuple[int, int]]  # those whose other slots it never reads, with their two axes
    table: str  # of each sequence's pages; with none, each row of a buffer is one

    def _drawn(self, shapes: Shapes, size: int, pattern: str, stream: Stream) -> dict[str, Array]:
        return self._spelt(self._lengths(shapes[self.first], size - self.spare, _BLOCKS, pattern, stream))

    def _lengths(self, shape: Shape, most: int, blocks: Shape, pattern: str, stream: Stream) -> Array:
        if most < self.least:
            raise Unfit("there is no room for a sequence")
        anywhere = self.least + stream.integers(most - self.least + 1, *shape)
        if pattern == UNEVEN:
            return anywhere
        special = {EVEN: [most], AT_EDGES: [*_edges(most, blocks), most], SINGLE: [1, most], EMPTY: [0]}
        chosen = np.take(special[pattern], stream.integers(len(special[pattern]), *shape))
        if pattern == EMPTY:
            chosen = np.where(stream.integers(2, *shape), chosen, anywhere)
        return np.asarray(np.clip(chosen, self.least, most))

    def unread(self, shapes: Shapes, drawn: Mapping[str, Array]) -> dict[str, Slots]:
        found, lengths = {}, drawn[self.first] + self.spare
        table = drawn[self.table] if self.table else np.arange(lengths.size)[:, None]
        for name, axes in self.buffers.items():
            is_read = read_slots(table, lengths, *(shapes[name][axis] for axis in axes))
            found[name] = tuple(axes), tuple(np.flatnonzero(~is_read).tolist())
        return found


@dataclass(frozen=True)
class Pages(Lengths):
    """A length for each sequence, and a table of its pages. The axis is that of the slots in a page."""

    pages: int
    filler: int | None  # of the table's unused entries
    may_share: bool  # two sequences may have one page

    def _drawn(self, shapes: Shapes, size: int, pattern: str, stream: Stream) -> dict[str, Array]:
        rows, width = math.prod(shapes[self.first]), shapes[self.table][-1]
        most = size * min(width, self.pages if self.may_share else self.pages // max(rows, 1))
        blocks = tuple(range(size, most + 1, size))
        lengths = self._lengths(shapes[self.first], most - self.spare, blocks, pattern, stream)
        is_used = np.arange(width) * size < lengths.reshape(-1, 1) + self.spare
        # The pages in use come first, so that only the others repeat in a small pool.
        turns = np.argsort(np.argsort(~is_used.ravel(), kind="stable"))
        entries = np.argsort(stream.uniform(self.pages))[turns % self.pages].reshape(rows, width)
        entries = entries if self.filler is None else np.where(is_used, entries, self.filler)
        return self._spelt(lengths) | {self.table: entries}


@dataclass(frozen=True)
class Indices(Structure):
    """Positions along the axis. They repeat, or are in order, only as the example's do."""

    distinct_axes: int  # so many of their last axes have no repeats
    is_sorted: bool

    def _drawn(self, shapes: Shapes, size: int, pattern: str, stream: Stream) -> dict[str, Array]:
        shape = shapes[self.first]
        width = math.prod(shape[len(shape) - self.distinct_axes :])
        if width > size:
            raise Unfit(f"{self.first} cannot have so many distinct indices")
        if self.distinct_axes:
            found = np.argsort(stream.uniform(math.prod(shape) // max(width, 1), size))[:, :width]
        else:
            found = stream.integers(size, *shape)
        return {self.first: np.sort(found.reshape(shape)) if self.is_sorted else found}


def read_slots(table: Array, lengths: Array, pages: int, slots: int) -> Array:
    """Whether the sequences reach each slot of each page."""
    is_read, table = np.zeros((pages, slots), bool), np.atleast_2d(table)
    rows, tokens = np.nonzero(np.arange(table.shape[1] * slots) < lengths.reshape(-1, 1))
    is_read[table[rows, tokens // slots], tokens % slots] = True
    return is_read


def _edges(most: int, blocks: Shape = _BLOCKS) -> list[int]:
    return [each for block in blocks for each in (block - 1, block, block + 1) if 0 < each <= most]
