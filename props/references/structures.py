"""Integers with a structure, and valid ones for any sizes: segments, lengths, indices and page tables."""

import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field

import numpy as np

from ulpcheck.oracles.formats import Array, Shape
from ulpcheck.props.cases.sizes import Unfit
from ulpcheck.props.cases.values import Stream
from ulpcheck.props.references.axes import Place

Shapes = Mapping[str, Shape]
Slots = tuple[tuple[int, ...], tuple[int, ...]]  # some axes, and row-major positions among those

# The simplest first.
EVEN, UNEVEN, AT_EDGES, SINGLE, EMPTY = "even", "uneven", "at edges", "single", "empty"
PATTERNS = (EVEN, UNEVEN, AT_EDGES, SINGLE, EMPTY, AT_EDGES, EMPTY)
_BLOCKS = (2, 4, 8, 16, 32, 64, 128, 256)

# The ways to spell packed sequences, given their sizes.
SPELLINGS: dict[str, Callable[[Array], Array]] = {
    "offsets": lambda sizes: np.cumsum([0, *sizes]),
    "ends": np.cumsum,
    "sizes": np.asarray,
    "starts": lambda sizes: np.cumsum(sizes) - sizes,
    "segment numbers": lambda sizes: np.repeat(np.arange(len(sizes)), sizes),
    "positions in segments": lambda sizes: (
        np.arange(sizes.sum()) - np.repeat(np.cumsum(sizes) - sizes, sizes)
    ),
    "the longest": lambda sizes: sizes.max(initial=0),
}


@dataclass(frozen=True)
class Structure:
    """`kinds` names each argument that it decides, a tensor or a number."""

    kinds: Mapping[str, str]
    pinned: Mapping[Place, str] = field(default_factory=dict, kw_only=True)  # axes, with the reason
    alone: tuple[Place, ...] = field(default=(), kw_only=True)  # axes that equal others only by chance

    def drawn(self, shapes: Shapes, pattern: str, stream: Stream) -> dict[str, Array]:
        """Raises Unfit if those shapes have none."""
        raise NotImplementedError

    def unread(self, shapes: Shapes, drawn: Mapping[str, Array]) -> dict[str, Slots]:
        """Of each buffer that it indexes."""
        return {}


@dataclass(frozen=True)
class Segments(Structure):
    """Sequences that are packed along one axis. The first of its arguments has one number for each."""

    total: Place

    def drawn(self, shapes: Shapes, pattern: str, stream: Stream) -> dict[str, Array]:
        name, kind = next(iter(self.kinds.items()))
        count, total = math.prod(shapes[name]) - (kind == "offsets"), _size(shapes, self.total)
        if count < 1:
            raise Unfit("there is no segment")
        sizes = _segments(total, count, pattern, stream)
        return {
            name: _shaped(SPELLINGS[kind](sizes), shapes.get(name, ())) for name, kind in self.kinds.items()
        }


def _segments(total: int, count: int, pattern: str, stream: Stream) -> Array:
    if pattern == EVEN:
        return np.diff(np.arange(count + 1) * total // count)
    if pattern == AT_EDGES:
        sizes = np.zeros(count, np.int64)
        for at in range(count - 1):  # a segment's length lies beside an edge, or else its end does
            start = int(sizes.sum())
            origin = start * stream.index(2)
            ends = [each for each in _edges(total - start + origin - 1) if each > origin] or [origin]
            sizes[at] = ends[stream.index(len(ends))] - origin
        sizes[-1] = total - sizes.sum()
        return sizes
    least = min(total // count, 1)
    cuts = np.sort(stream.integers(total - least * count + 1, count - 1))
    sizes = np.diff([0, *cuts, total - least * count]) + least
    if pattern != UNEVEN and count > 1:
        taker, *givers = np.argsort(stream.uniform(count))[: 2 + stream.index(count - 1)]
        sizes[givers] = least if pattern == SINGLE else 0
        sizes[taker] += total - sizes.sum()
    return np.asarray(sizes)


@dataclass(frozen=True)
class Lengths(Structure):
    """How much of a padded axis each row uses. The first of its arguments has them."""

    capacity: Place
    least: int
    spare: int  # of the capacity, as where the reference appends a token
    buffers: Mapping[str, tuple[int, int]]  # those whose padding it never reads, with their two axes

    def drawn(self, shapes: Shapes, pattern: str, stream: Stream) -> dict[str, Array]:
        shape, most = shapes[next(iter(self.kinds))], _size(shapes, self.capacity) - self.spare
        return _with_longest(self.kinds, shapes, _lengths(shape, self.least, most, _BLOCKS, pattern, stream))

    def unread(self, shapes: Shapes, drawn: Mapping[str, Array]) -> dict[str, Slots]:
        is_unread = (
            np.arange(_size(shapes, self.capacity))
            >= drawn[next(iter(self.kinds))].reshape(-1, 1) + self.spare
        )
        return {name: (axes, _positions(is_unread)) for name, axes in self.buffers.items()}


def _lengths(
    shape: Shape, least: int, most: int, blocks: tuple[int, ...], pattern: str, stream: Stream
) -> Array:
    if most < least:
        raise Unfit("there is no room for a sequence")
    anywhere = least + stream.integers(most - least + 1, *shape)
    special = {EVEN: [most], AT_EDGES: [*_edges(most, blocks), most], SINGLE: [1, most], EMPTY: [least]}
    if pattern == UNEVEN:
        return anywhere
    chosen = np.take(special[pattern], stream.integers(len(special[pattern]), *shape))
    if pattern == EMPTY:
        chosen = np.where(stream.integers(2, *shape), chosen, anywhere)
    return np.asarray(np.clip(chosen, least, most))


@dataclass(frozen=True)
class Pages(Structure):
    """A length for each sequence, and then a table of its pages in some pools."""

    pools: Mapping[str, tuple[int, int]]  # each one's axis of pages, and of the slots in a page
    least: int
    spare: int  # slots past its length that a sequence uses
    filler: int | None  # of the table's unused entries
    may_share: bool  # two sequences may have one page
    buffers: tuple[str, ...]  # the pools whose other slots it never reads

    def _sizes(self, shapes: Shapes) -> tuple[int, int]:
        name, (pages, slots) = next(iter(self.pools.items()))
        return shapes[name][pages], shapes[name][slots]

    def drawn(self, shapes: Shapes, pattern: str, stream: Stream) -> dict[str, Array]:
        (lengths, table, *_), (pages, slots) = self.kinds, self._sizes(shapes)
        rows, width = math.prod(shapes[lengths]), shapes[table][-1]
        most = slots * min(width, pages if self.may_share else pages // max(rows, 1))
        blocks = tuple(range(slots, most + 1, slots))
        found = _lengths(shapes[lengths], self.least, most - self.spare, blocks, pattern, stream)
        is_used = np.arange(width) * slots < found.reshape(-1, 1) + self.spare
        order = np.argsort(stream.uniform(pages))
        # The pages in use come first, so that only the others repeat in a small pool.
        turns = np.argsort(np.argsort(~is_used.ravel(), kind="stable"))
        entries = order[turns % pages].reshape(rows, width)
        entries = entries if self.filler is None else np.where(is_used, entries, self.filler)
        return _with_longest(self.kinds, shapes, found) | {table: _shaped(entries, shapes[table])}

    def unread(self, shapes: Shapes, drawn: Mapping[str, Array]) -> dict[str, Slots]:
        lengths, table, *_ = self.kinds
        is_read = read_slots(drawn[table], drawn[lengths] + self.spare, *self._sizes(shapes))
        return {name: (self.pools[name], _positions(~is_read)) for name in self.buffers}


def read_slots(table: Array, lengths: Array, pages: int, slots: int) -> Array:
    is_read = np.zeros((pages, slots), bool)
    for entries, length in zip(np.atleast_2d(table), lengths.ravel(), strict=True):
        tokens = np.arange(length)
        is_read[entries[tokens // slots], tokens % slots] = True
    return is_read


@dataclass(frozen=True)
class Indices(Structure):
    """Positions along an axis. They repeat, or are in order, only as the example's do."""

    below: Place
    distinct_axes: int  # so many of their last axes have no repeats
    is_sorted: bool

    def drawn(self, shapes: Shapes, pattern: str, stream: Stream) -> dict[str, Array]:
        (name,), below = self.kinds, _size(shapes, self.below)
        shape = shapes[name]
        width = math.prod(shape[len(shape) - self.distinct_axes :])
        if width > below:
            raise Unfit(f"{name} cannot have so many distinct indices")
        if self.distinct_axes:
            found = np.argsort(stream.uniform(math.prod(shape) // max(width, 1), below))[:, :width]
        else:
            found = stream.integers(below, *shape)
        return {name: np.sort(found.reshape(shape)) if self.is_sorted else found.reshape(shape)}


def _edges(most: int, blocks: tuple[int, ...] = _BLOCKS) -> list[int]:
    return [each for block in blocks for each in (block - 1, block, block + 1) if 0 < each <= most]


def _with_longest(kinds: Mapping[str, str], shapes: Shapes, lengths: Array) -> dict[str, Array]:
    longest = [name for name, kind in kinds.items() if kind == "the longest"]
    return {next(iter(kinds)): lengths} | {
        x: _shaped(lengths.max(initial=0), shapes.get(x, ())) for x in longest
    }


def _size(shapes: Shapes, place: Place) -> int:
    return shapes[place[0]][place[1]]


def _shaped(array: Array, shape: Shape) -> Array:
    if np.size(array) != math.prod(shape):
        raise Unfit("the arguments that describe one structure do not agree in size")
    return np.asarray(array, np.int64).reshape(shape)


def _positions(is_chosen: Array) -> tuple[int, ...]:
    return tuple(np.flatnonzero(is_chosen).tolist())
