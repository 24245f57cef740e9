"""Recognising the structure of an example's integers: from their values, and from what the reference does
when they change, or when the elements that they point at do.
"""

import itertools
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from ulpcheck.oracles.formats import FLOATS, Array
from ulpcheck.props.cases.case import with_nan_in
from ulpcheck.props.references.axes import Place
from ulpcheck.props.references.structures import (
    SPELLINGS,
    Indices,
    Lengths,
    Pages,
    Segments,
    Structure,
    read_slots,
)

Arguments = Mapping[str, Any]

_MOST_PLACES = 12  # that are tried for one tensor
_OF_PAGES = "a page table indexes it"


@dataclass
class Recogniser:
    arrays: Mapping[str, Array]  # the example's
    numbers: Mapping[str, int]  # its integer options
    # Given some arguments in the place of the example's: what the reference returns, or None if it raises.
    run: Callable[[Arguments], Mapping[str, Array] | None]
    stays_finite: Callable[[Arguments], bool]  # in its gradients too
    updated: Sequence[str]
    _taken: set[str] = field(default_factory=set)

    def structures(self, unknown: Sequence[str], free: Sequence[str]) -> list[Structure]:
        """`unknown` integer tensors cannot be drawn as plain indices, and `free` ones can."""
        found: list[Structure] = []
        names = [name for name in unknown if self.arrays[name].size]
        tables = [*names, *free]
        for recognise in (
            lambda name: self._pages(name, tables),
            self._segments,
            self._lengths,
            self._indices,
        ):
            for name in names:
                if name not in self._taken and (structure := recognise(name)):
                    found.append(structure)
                    self._taken.update(structure.kinds)
        # One that stays as it is may describe the same sequences, though the reference does not read it.
        is_understood = all(name in self._taken or self.arrays[name].size == 1 for name in names)
        return found if is_understood else []

    def _places(self, is_wanted: Callable[[int], bool]) -> list[Place]:
        """The last axis comes last, since it is seldom the one that is indexed."""
        floating = {name: x for name, x in self.arrays.items() if x.dtype.name in FLOATS and x.size}
        places = [
            (n, axis) for n, x in floating.items() for axis, size in enumerate(x.shape) if is_wanted(size)
        ]
        return sorted(places, key=lambda place: place[1] == floating[place[0]].ndim - 1)[:_MOST_PLACES]

    def _reads(self, arguments: Arguments, name: str, is_changed: Any) -> bool | None:
        """Whether those elements of a tensor reach a result. None if it raises."""
        array = self.arrays[name]
        other = np.where(is_changed, (array.astype(np.float64) * 2 + 1).astype(array.dtype), array)
        usual, changed = self.run(arguments), self.run({**arguments, name: other})
        if usual is None or changed is None:
            return None
        return not all(np.array_equal(x, changed.get(key, ()), equal_nan=True) for key, x in usual.items())

    def _longest(self, sizes: Array) -> dict[str, str]:
        singles = {n: x.item() for n, x in self.arrays.items() if x.dtype == np.int64 and x.size == 1}
        equal = [name for name, each in {**singles, **self.numbers}.items() if each == sizes.max()]
        # A block size may equal it by chance.
        is_named = [name for name in equal if "max" in name.lower() or "longest" in name.lower()]
        return {name: "the longest" for name in is_named if name not in self._taken}

    # Packed sequences

    def _segments(self, name: str) -> Segments | None:
        values = self.arrays[name].ravel()
        if max(self.arrays[name].shape, default=0) < values.size:
            return None
        readings = {"offsets": np.diff(values), "ends": np.diff([0, *values]), "sizes": values}
        for kind, sizes in readings.items():
            is_valid = (
                values.size > 1 and (sizes >= 0).all() and np.array_equal(SPELLINGS[kind](sizes), values)
            )
            for tensor, axis in self._places(int(sizes.sum()).__eq__) if is_valid and sizes.any() else ():
                is_padded = kind != "offsets" and len(sizes) in self.arrays[tensor].shape[:axis]
                if not is_padded and (found := self._packed(name, kind, sizes, (tensor, axis))):
                    return found
        return None

    def _packed(self, name: str, kind: str, sizes: Array, total: Place) -> Segments | None:
        kinds = {name: kind} | self._longest(sizes)
        for other, array in self.arrays.items():
            alike = (k for k, spelt in SPELLINGS.items() if np.array_equal(spelt(sizes), array.ravel()))
            if array.dtype == np.int64 and other not in kinds and (its_kind := next(alike, None)):
                kinds[other] = its_kind

        def runs(sizes: Array) -> bool:
            spelt = {n: SPELLINGS[k](sizes) for n, k in kinds.items() if k != "the longest"}
            shaped = {
                n: x.reshape([-1 if s > 1 else 1 for s in self.arrays[n].shape]) for n, x in spelt.items()
            }
            return self.run(shaped) is not None

        longest = int(sizes.argmax())
        moved = sizes + (np.arange(len(sizes)) == sizes.argmin()) - (np.arange(len(sizes)) == longest)
        if not runs(moved):
            return None
        counted = [n for n, k in kinds.items() if k in ("offsets", "ends", "sizes", "starts")]
        places = [(n, int(np.argmax(self.arrays[n].shape))) for n in counted]
        halved = np.array(
            [*sizes[:longest], sizes[longest] // 2, -(-sizes[longest] // 2), *sizes[longest + 1 :]]
        )
        if len(counted) == 1 and len(sizes) not in self.numbers.values() and runs(halved):
            return Segments(kinds, total, alone=tuple(places))
        # Another tensor has a row for each segment, which only an axis of the same size can follow.
        is_tied = len({self.arrays[n].size for n in counted}) == 1 and (kind != "offsets" or runs(halved))
        places += self._places(len(sizes).__eq__)
        pinned = {} if is_tied else dict.fromkeys(places, "another tensor has a row for each segment")
        return Segments(kinds, total, pinned=pinned)

    # Padded sequences

    def _lengths(self, name: str) -> Lengths | None:
        values = self.arrays[name]
        if values.min() < 0 or max(values.shape, default=1) < values.size:
            return None
        for tensor, axis in self._places(lambda size: size >= max(values.max(), 3)):
            shape = self.arrays[tensor].shape
            is_last = _along(np.arange(shape[axis]) == shape[axis] - 1, [axis], len(shape))
            short, nearly, full = ({name: np.full_like(values, n)} for n in (1, shape[axis] - 1, shape[axis]))
            if values.size > 1 and values.size not in shape[:axis]:
                continue
            if self._reads(short, tensor, is_last) is not False:
                continue
            before = self._reads(nearly, tensor, is_last)
            appends = before is False and tensor in self.updated and self.run(full) is None
            if before or appends or self._reads(full, tensor, is_last):
                spare = int(bool(before) or appends)
                buffers = dict(self._padded(name, shape[axis], spare))
                kinds = {name: "lengths"} | {n: k for n, k in self._longest(values).items() if n != name}
                return Lengths(kinds, (tensor, axis), min(int(values.min()), 1), spare, buffers)
        return None

    def _padded(self, name: str, capacity: int, spare: int) -> Iterator[tuple[str, tuple[int, int]]]:
        lengths = np.full_like(self.arrays[name], 2 - spare)
        slots = tuple(np.flatnonzero(np.tile(np.arange(capacity) >= 2, lengths.size)).tolist())
        for tensor, axis in self._places(capacity.__eq__):
            array = self.arrays[tensor]
            rows = next((at for at in range(axis) if array.shape[at] == lengths.size), None)
            if rows is not None and self.stays_finite(
                {name: lengths, tensor: with_nan_in(array, (rows, axis), slots)}
            ):
                yield tensor, (rows, axis)

    # Paged sequences

    def _pages(self, name: str, tables: Sequence[str]) -> Pages | None:
        lengths = self.arrays[name]
        for table, spare in itertools.product(
            [x for x in tables if x != name and x not in self._taken], (0, 1)
        ):
            entries = self.arrays[table]
            has_rows = entries.ndim in (1, 2) and len(np.atleast_2d(entries)) == lengths.size
            if not (has_rows and entries.size and lengths.ndim < 2 and lengths.min() >= 0):
                continue
            if pools := dict(self._pools(name, table, spare)):
                return self._paged(name, table, spare, pools)
        return None

    def _pools(self, name: str, table: str, spare: int) -> Iterator[tuple[str, tuple[int, int]]]:
        """Each tensor in which the slots that the two describe are all that it reads."""
        entries, given = self.arrays[table], self.arrays[name]
        trials = [given, np.minimum(given, 1), np.minimum(given, 2)]
        for tensor, array in self.arrays.items():
            pairs = itertools.combinations(range(array.ndim if array.dtype.name in FLOATS else 0), 2)
            for axes in [each for each in pairs if each[0] < 2]:
                pages, slots = (array.shape[axis] for axis in axes)
                if entries.max() >= pages or given.max() + spare > entries.shape[-1] * slots:
                    continue
                read = [
                    _along(read_slots(entries, x + spare, pages, slots), axes, array.ndim) for x in trials
                ]
                others = (self._reads({name: x}, tensor, ~each) for x, each in zip(trials, read, strict=True))
                if all(each is False for each in others) and self._reads({}, tensor, read[0]):
                    yield tensor, axes
                    break

    def _paged(self, name: str, table: str, spare: int, pools: Mapping[str, tuple[int, int]]) -> Pages | None:
        entries, given = np.atleast_2d(self.arrays[table]), self.arrays[name]
        sizes = {tuple(self.arrays[tensor].shape[axis] for axis in axes) for tensor, axes in pools.items()}
        if len(sizes) > 1:
            return None
        ((pages, slots),) = sizes
        is_written = any(each in self.updated for each in pools)
        short = np.minimum(given, 1)
        unread = tuple(np.flatnonzero(~read_slots(entries, short + spare, pages, slots)).tolist())
        buffers = tuple(
            tensor
            for tensor, axes in pools.items()
            if self.stays_finite({name: short, tensor: with_nan_in(self.arrays[tensor], axes, unread)})
        )
        spare = max(spare, is_written)
        is_used = np.arange(entries.shape[1]) * slots < given.reshape(-1, 1) + spare
        used, unused = entries[is_used], entries[~is_used]
        filler = int(unused.min()) if unused.size and (unused.min() < 0 or not unused.any()) else None
        may_share = not is_written and (len(np.unique(used)) < used.size or pages < entries.size)
        kinds = {name: "lengths", table: "a page table"} | {
            n: k for n, k in self._longest(given).items() if n != name
        }
        places = [(tensor, axis) for tensor, axes in pools.items() for axis in axes]
        pinned = dict.fromkeys([*places, (table, self.arrays[table].ndim - 1)], _OF_PAGES)
        return Pages(kinds, pools, min(int(given.min()), 1), spare, filler, may_share, buffers, pinned=pinned)

    # Permutations, and other indices that the reference reads one at a time or writes to

    def _indices(self, name: str) -> Indices | None:
        values = self.arrays[name]
        if values.ndim < 1 or values.size < 2 or values.min() < 0:
            return None
        rows = values.reshape(-1, values.shape[-1])
        has_no_repeats = bool(np.diff(np.sort(rows)).all()) and rows.shape[1] > 1
        is_sorted = rows.shape[1] > 3 and bool((np.diff(rows) >= 0).all())
        if is_sorted and has_no_repeats:  # such as positions, which a kernel may take to be consecutive
            return None

        def takes(index: int) -> bool:
            return self.run({name: np.where(values == values.max(), index, values)}) is not None

        for tensor, axis in self._places(lambda size: size > values.max()):
            size = self.arrays[tensor].shape[axis]
            if takes(size - 1) and not takes(size):
                distinct = values.ndim if len(np.unique(values)) == values.size else int(has_no_repeats)
                kind = "a permutation" if has_no_repeats and rows.shape[1] == size else "indices"
                return Indices({name: kind}, (tensor, axis), distinct, is_sorted)
        return None


def _along(array: Array, axes: Sequence[int], rank: int) -> Array:
    return np.expand_dims(array, [axis for axis in range(rank) if axis not in axes])
