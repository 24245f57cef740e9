"""Recognising the structure of an example's integers: from their values, and from what the reference does
when they change, or when the elements that they point at do.
"""

import itertools
import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import partial

import numpy as np
import torch

from ulpcheck.errors import MISUSE
from ulpcheck.oracles.formats import FLOATS, Array
from ulpcheck.props.cases.case import with_nan_in
from ulpcheck.props.kernel.training import training_on
from ulpcheck.props.references import structures
from ulpcheck.props.references.example_run import ExampleRun
from ulpcheck.props.references.structures import LONGEST, SPELLINGS, Lengths, Place, Structure, read_slots
from ulpcheck.props.references.values import distinctness

Changes = Mapping[str, Array]  # tensors in the place of the example's

_MOST_PLACES = 12  # that are tried for one tensor


class Recogniser:
    def __init__(self, run: ExampleRun) -> None:
        self._run, self._call, self.arrays, self._taken = run, run.call, run.arrays, set[str]()
        self._shapes = {name: x.shape for name, x in run.arrays.items() if x.dtype.name in FLOATS and x.size}
        self._numbers = {name: each for name, each in run.call.options.items() if type(each) is int}

    def structures(self, unknown: Sequence[str], kept: Sequence[str]) -> list[Structure]:
        """`unknown` tensors cannot be drawn as plain indices, and the user wants the `kept` as they are."""
        # Integers that the reference changes are state, and those of a module its own.
        others = [*self._call.buffers, *self._call.updated]
        integers = [n for n, x in self.arrays.items() if x.dtype == np.int64 and x.size and n not in others]
        names = [name for name in integers if name in unknown and name not in kept]
        tables, found = [*names, *(name for name in integers if name not in unknown)], []
        for recognise in (partial(self._pages, tables), self._segments, self._lengths, self._indices):
            for name in names:
                if name not in self._taken and (structure := recognise(name)):
                    found.append(structure)
                    self._taken.update(structure.kinds)
        # One that stays as it is may describe the same sequences, though the reference does not read it.
        is_understood = all(name in self._taken or self.arrays[name].size == 1 for name in names)
        return [each for each in found if is_understood and not each.kinds.keys() & kept]

    def _results(self, changes: Changes) -> dict[str, Array] | None:
        """Traced, so that every dropout keeps the same elements, and no index can end a GPU's context."""
        with suppress(*MISUSE):
            results, _ = self._run.formula().with_masks({**self.arrays, **changes}, self._call.options, None)
            return {name: each for name, each in results.items() if name not in self._call.updated}
        return None

    def _reads(self, changes: Changes, name: str, is_changed: Array, axes: Sequence[int]) -> bool | None:
        """Whether those elements along a tensor's `axes` reach a result. None if it raises."""
        array = self.arrays[name]
        is_changed = np.expand_dims(is_changed, [axis for axis in range(array.ndim) if axis not in axes])
        other = np.where(is_changed, (array.astype(np.float64) * 2 + 1).astype(array.dtype), array)
        usual, changed = self._results(changes), self._results({**changes, name: other})
        if usual is None or changed is None:
            return None
        return not all(np.array_equal(x, changed.get(key, ()), equal_nan=True) for key, x in usual.items())

    def _stays_finite(self, changes: Changes) -> bool:
        """In its gradients too."""
        call = self._call
        if self._results(changes) is None or not (found := self._run.natively(changes, call.gradients)):
            return False
        results = [each for name, each in found.items() if name not in self.arrays]
        if tracked := [each for each in results if each.requires_grad]:
            with training_on(torch.device(call.device)):
                leaves, ones = [found[name] for name in call.gradients], list(map(torch.ones_like, tracked))
                results += torch.autograd.grad(tracked, leaves, ones, allow_unused=True)
        return bool(results) and all(each.isfinite().all() for each in results if each is not None)

    def _with_unread_buffers(self, found: Lengths, lengths: Array) -> Lengths:
        """With only those of its buffers that may hold NaN past such `lengths`."""
        short, buffers = {found.first: lengths}, {}
        for name, slots in found.unread(self._shapes, self.arrays | short).items():
            if self._stays_finite(short | {name: with_nan_in(self.arrays[name], *slots)}):
                buffers[name] = found.buffers[name]
        return replace(found, buffers=buffers)

    def _places(self, is_wanted: Callable[[int], bool]) -> list[Place]:
        """The last axis comes last, since it is seldom the one that is indexed."""
        places = [(n, at) for n, x in self._shapes.items() for at, size in enumerate(x) if is_wanted(size)]
        return sorted(places, key=lambda place: place[1] == len(self._shapes[place[0]]) - 1)[:_MOST_PLACES]

    def _kinds(self, name: str, kind: str, sizes: Array) -> dict[str, str]:
        """With the arguments that give the longest of those sizes. A block size may equal it by chance."""
        singles = {n: x.item() for n, x in self.arrays.items() if x.dtype == np.int64 and x.size == 1}
        equal = [n for n, x in (singles | self._numbers).items() if x == sizes.max() and n not in self._taken]
        return {name: kind} | {n: LONGEST for n in equal if n != name and re.search("max|longest", n, re.I)}

    def _segments(self, name: str) -> Structure | None:
        values = self.arrays[name].ravel()
        if not 1 < values.size == max(self.arrays[name].shape, default=0):
            return None
        readings = {"offsets": np.diff(values), "ends": np.diff([0, *values]), "sizes": values}
        for kind, sizes in readings.items():
            is_valid = sizes.min() >= 0 and sizes.any() and np.array_equal(SPELLINGS[kind](sizes), values)
            for tensor, axis in self._places(int(sizes.sum()).__eq__) if is_valid else ():
                is_padded = kind != "offsets" and len(sizes) in self._shapes[tensor][:axis]
                if not is_padded and (found := self._packed(name, kind, sizes, (tensor, axis))):
                    return found
        return None

    def _packed(self, name: str, kind: str, sizes: Array, total: Place) -> Structure | None:
        kinds = self._kinds(name, kind, sizes)
        for other, array in self.arrays.items():
            alike = (k for k, spelt in SPELLINGS.items() if np.array_equal(spelt(sizes), array.ravel()))
            if array.dtype == np.int64 and other not in kinds and (its_kind := next(alike, None)):
                kinds[other] = its_kind

        def runs(sizes: Array) -> bool:
            spelt = {n: SPELLINGS[k](sizes) for n, k in kinds.items() if k != LONGEST}
            shapes = {name: [-1 if size > 1 else 1 for size in self.arrays[name].shape] for name in spelt}
            return self._results({name: x.reshape(shapes[name]) for name, x in spelt.items()}) is not None

        at, numbers = int(sizes.argmax()), np.arange(len(sizes))
        if not runs(sizes + (numbers == sizes.argmin()) - (numbers == at)):
            return None
        counted = [n for n, k in kinds.items() if k in ("offsets", "ends", "sizes", "starts")]
        places = [(n, int(np.argmax(self.arrays[n].shape))) for n in counted]
        takes_more = runs(np.array([*sizes[:at], sizes[at] // 2, -(-sizes[at] // 2), *sizes[at + 1 :]]))
        if takes_more and len(counted) == 1 and len(sizes) not in self._numbers.values():
            return structures.Segments(kinds, total, alone=tuple(places))
        # Another tensor has a row for each segment, which only an axis of the same size can follow.
        is_tied = len({self.arrays[n].size for n in counted}) == 1 and (kind != "offsets" or takes_more)
        pinned = [] if is_tied else places + self._places(len(sizes).__eq__)
        return structures.Segments(kinds, total, pinned=dict.fromkeys(pinned, "it may count the segments"))

    def _lengths(self, name: str) -> Structure | None:
        values = self.arrays[name]
        if values.min() < 0 or max(values.shape, default=1) < values.size:
            return None
        for tensor, axis in self._places(lambda size: size >= max(values.max(), 3)):
            size = self._shapes[tensor][axis]
            short, nearly, full = ({name: np.full_like(values, each)} for each in (1, size - 1, size))
            last = tensor, np.arange(size) == size - 1, [axis]
            if values.size not in (1, *self._shapes[tensor][:axis]) or self._reads(short, *last) is not False:
                continue
            before = self._reads(nearly, *last)
            appends = before is False and tensor in self._call.updated and self._results(full) is None
            if (spare := int(before or appends)) or self._reads(full, *last):
                # Of a tensor's axes of that size, the same one comes last, and so counts.
                alike = sorted(self._places(size.__eq__), key=lambda place: place[1] == axis)
                rows = {(n, at): self.arrays[n].shape[:at] for n, at in alike}
                buffers = {n: (x.index(values.size), at) for (n, at), x in rows.items() if values.size in x}
                kinds, least = self._kinds(name, "lengths", values), min(int(values.min()), 1)
                found = Lengths(kinds, (tensor, axis), least, spare, buffers, table="")
                return self._with_unread_buffers(found, np.full_like(values, 2 - spare))
        return None

    def _pages(self, tables: Sequence[str], name: str) -> Structure | None:
        lengths = self.arrays[name]
        for table, spare in itertools.product([x for x in tables if x not in {name, *self._taken}], (0, 1)):
            entries = np.atleast_2d(self.arrays[table])
            has_rows = self.arrays[table].ndim in (1, 2) and len(entries) == lengths.size and lengths.ndim < 2
            if has_rows and lengths.min() >= 0 and (pools := dict(self._pools(name, entries, spare))):
                return self._paged(name, table, spare, pools)
        return None

    def _pools(self, name: str, entries: Array, spare: int) -> Iterator[tuple[str, tuple[int, int]]]:
        """Each tensor in which the slots that the lengths and a table describe are all that it reads."""
        given = self.arrays[name]
        for tensor, shape in self._shapes.items():
            for axes in [each for each in itertools.combinations(range(len(shape)), 2) if each[0] < 2]:
                pages, slots = (shape[axis] for axis in axes)
                if entries.max() >= pages or given.max() + spare > entries.shape[1] * slots:
                    continue
                read = partial(read_slots, entries, pages=pages, slots=slots)
                trials = (given, np.minimum(given, 1), np.minimum(given, 2))
                others = (self._reads({name: each}, tensor, ~read(each + spare), axes) for each in trials)
                if all(x is False for x in others) and self._reads({}, tensor, read(given + spare), axes):
                    yield tensor, axes
                    break

    def _paged(self, name: str, table: str, spare: int, pools: dict[str, tuple[int, int]]) -> Lengths | None:
        entries, given = np.atleast_2d(self.arrays[table]), self.arrays[name]
        places = [(tensor, axis) for tensor, axes in pools.items() for axis in axes]
        pages, slots, *others = (self.arrays[tensor].shape[axis] for tensor, axis in places)
        if others != [pages, slots] * (len(pools) - 1):
            return None
        is_written = any(each in self._call.updated for each in pools)
        spare = max(spare, is_written)
        is_used = np.arange(entries.shape[1]) * slots < given.reshape(-1, 1) + spare
        used, unused = entries[is_used], entries[~is_used]
        filler = int(unused.min()) if unused.size and (unused.min() < 0 or not unused.any()) else None
        may_share = not is_written and (len(np.unique(used)) < used.size or pages < entries.size)
        kinds = {name: "lengths", table: "a page table"} | self._kinds(name, "lengths", given)
        pinned = dict.fromkeys([*places, (table, self.arrays[table].ndim - 1)], "a page table indexes it")
        of_lengths = kinds, places[1], min(int(given.min()), 1), spare, pools, table
        found = structures.Pages(*of_lengths, pages, filler, may_share, pinned=pinned)
        return self._with_unread_buffers(found, np.minimum(given, 1))

    def _indices(self, name: str) -> Structure | None:
        """A permutation, or other indices that the reference reads one at a time or writes to."""
        values = self.arrays[name]
        if values.size < 2 or values.min() < 0:
            return None
        has_no_repeats = values.shape[-1] > 1 and bool(distinctness(values))
        is_sorted = values.shape[-1] > 3 and bool((np.diff(values) >= 0).all())
        if is_sorted and has_no_repeats:  # such as positions, which a kernel may take to be consecutive
            return None

        def takes(index: int) -> bool:
            return self._results({name: np.where(values == values.max(), index, values)}) is not None

        for tensor, axis in self._places(lambda size: size > values.max()):
            size = self.arrays[tensor].shape[axis]
            if takes(size - 1) and not takes(size):
                distinct = values.ndim if len(np.unique(values)) == values.size else int(has_no_repeats)
                kind = "a permutation" if has_no_repeats and values.shape[-1] == size else "indices"
                return structures.Indices({name: kind}, (tensor, axis), distinct, is_sorted)
        return None
