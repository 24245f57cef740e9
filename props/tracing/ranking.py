"""The elements that a sort, a top-k or an argmax gives to some ranks of each row, where several may tie."""

import itertools
import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from functools import cached_property
from typing import NamedTuple

import numpy as np

from ulpcheck.oracles.arithmetic import Arithmetic
from ulpcheck.oracles.arrays import asarray
from ulpcheck.oracles.bounded import Bounded
from ulpcheck.oracles.engine.ball import Ball
from ulpcheck.oracles.formats import Array
from ulpcheck.oracles.functions import passed_on, undefined, with_gradient
from ulpcheck.oracles.parts.rewriting import found_later, screened
from ulpcheck.oracles.rules.allowances import allowance, derived_bound

TURNED = "rounding or a tie could turn a discrete step round"
# Each other order of a tie takes one more trace. A longer tie whose indices are used leaves everything open.
_LONGEST_TIE = 4
# An exact tie is broken in each way if it has no more than so many.
_MOST_WAYS = 6


class _Sorted(NamedTuple):
    """For each rank. A tie is a run of neighbours that a correct kernel may put in any order."""

    element: Array
    key: Array
    first: Array  # rank of its tie
    length: Array  # of that tie
    widest: Array  # bound in that tie


class _Chosen(NamedTuple):
    """For each index of the result."""

    rank: Array
    element: Array
    is_known: Array  # it is the kernel's answer, or stands in for an answer that is not admissible


class Ranking:
    """Along the last axis. `given` has the kernel's own indices, which break the ties as far as they may.

    It is NaN where one is not known. `labels` stand for a row's elements, in place of 0, 1, 2 and so on.
    """

    def __init__(
        self,
        x: Bounded,
        ranks: Array,
        given: Array | None,
        *,
        descending: bool = True,
        stable: bool = False,
        in_any_order: bool = False,
        labels: Array | None = None,
    ) -> None:
        self._x, self._ranks, self._sign, self._stable = x, ranks, -1 if descending else 1, stable
        self._in_any_order, self._labels = in_any_order, labels
        self.shape, self.elements = (*x.shape[:-1], len(ranks)), math.prod(x.shape)
        self._given = given if given is not None and given.shape == self.shape else None
        self.is_used = False  # its indices or its gradient, which depend on how its ties are broken

    def indices(self) -> list[Bounded]:
        """The chosen ones, and then as each tie is rotated."""
        self.is_used, chosen = True, self._chosen
        first, length = _at(self._sorted.first, chosen.rank), self._open_lengths
        rotated = [
            np.where(length > 1, self._at_rank(first + (chosen.rank - first + turn) % length), chosen.element)
            for turn in range(min(length.max(initial=1), _LONGEST_TIE))
        ]
        own, *others = (self._x.constant(self._labelled(each)) for each in rotated)
        doubt = np.where(length > _LONGEST_TIE, np.inf, length > 1)
        return [own.admitting(any_of_its_tie, found_later(own, "ties", lambda: doubt)), *others]

    def values(self) -> Bounded:
        """A tie's values are all alike, but until it is broken, which element gets a gradient is open."""
        self.is_used, x, found, chosen = True, self._x, self._sorted, self._chosen
        firsts, is_open = _at(found.first, chosen.rank), np.zeros(x.shape)
        if (is_tied := self._open_lengths > 1).any():
            low, high = (np.where(is_tied, firsts, end) for end in (x.shape[-1], -1))
            is_touched = (low.min(-1, keepdims=True) <= found.first) & (found.length > 1)
            is_touched &= found.first <= high.max(-1, keepdims=True)
            np.put_along_axis(is_open, found.element, is_touched, -1)
            mask = found_later(x, "ties", lambda: is_open)
            x = with_gradient(x, (x, lambda g, _: undefined(g, mask, TURNED)))
        rows = np.arange(math.prod(x.shape[:-1])).reshape(*x.shape[:-1], 1) * x.shape[-1]
        y = x.reshape(-1).take(rows + self._at_rank(chosen.rank), 0)
        if chosen.is_known.any():
            y = with_gradient(y, (x.reshape(-1).take(rows + chosen.element, 0), passed_on))
        others = _at(np.where(found.length > 1, found.widest, 0), chosen.rank)
        return y.admitting(as_its_neighbours, found_later(y, "ties", lambda: others)) if others.any() else y

    def places(self) -> Bounded:
        """0, 1, 2 and so on, in the shape of its indices."""
        return self._x.constant(np.arange(math.prod(self.shape)).reshape(self.shape))

    def ties(self, most: int) -> list[list[Array]]:
        """For some exact ties that have few answers, all of those."""
        if self._in_any_order:
            return []
        found, lengths = self._sorted, self._open_lengths
        firsts = _at(found.first, self._chosen.rank)
        # Those from which some element is left out, and those that are only put in order.
        cut, whole = list[Iterator[Array]](), list[Iterator[Array]]()
        for *index, place in np.argwhere((lengths > 1) & (np.diff(firsts, prepend=-1) != 0)).tolist():
            row = tuple(index)
            ranks = firsts[row][place] + np.arange(lengths[row][place])
            places, keys = np.flatnonzero(firsts[row] == ranks[0]), found.key[row][ranks]
            if (keys == keys[0]).all() and math.perm(len(ranks), len(places)) <= _MOST_WAYS:
                kind = whole if len(places) == len(ranks) else cut
                kind.append(self._ways(row, places, found.element[row][ranks]))
        in_turn = filter(None, itertools.chain.from_iterable(itertools.zip_longest(cut, whole)))
        return [list(ways) for ways in itertools.islice(in_turn, most)]

    def _ways(self, row: tuple[int, ...], places: Array, members: Array) -> Iterator[Array]:
        for elements in itertools.permutations(members, len(places)):
            chosen, way = self._chosen.element.copy(), np.full(self.shape, np.nan)
            chosen[row][places] = elements
            way[row][places] = self._labelled(chosen)[row][places]
            yield way

    @cached_property
    def _open_lengths(self) -> Array:
        return np.where(self._chosen.is_known, 1, _at(self._sorted.length, self._chosen.rank))

    @cached_property
    def _sorted(self) -> _Sorted:
        (value,), (bound,) = screened([self._x])
        key = self._sign * np.where(np.isnan(value), np.inf, value)  # torch puts NaN above everything
        order = np.argsort(key, -1, kind="stable")
        key, bound = _at(key, order), _at(bound, order)
        with np.errstate(invalid="ignore"):
            reach = np.maximum.accumulate(np.nan_to_num(key + bound, nan=np.inf), -1)[..., :-1]
            least = np.minimum.accumulate(np.nan_to_num(key - bound, nan=-np.inf)[..., ::-1], -1)[..., -2::-1]
        begins = np.ones(key.shape, bool)
        is_settled = self._stable & (reach == least) & (bound[..., 1:] + bound[..., :-1] == 0)
        begins[..., 1:] = (reach < least) | is_settled
        starts, tie = np.flatnonzero(begins), np.cumsum(begins).reshape(key.shape) - 1
        lengths = np.diff(starts, append=key.size)
        widest = np.maximum.reduceat(bound.ravel(), starts) if key.size else np.zeros(0)
        return _Sorted(order, key, starts[tie] % max(key.shape[-1], 1), lengths[tie], widest[tie])

    @cached_property
    def _chosen(self) -> _Chosen:
        """The kernel's index is admissible if it is of its rank's tie, and no repeat."""
        ranks, found = np.broadcast_to(self._ranks, self.shape), self._sorted
        if self._given is None or not ranks.size:
            return _Chosen(ranks, self._at_rank(ranks), np.zeros(self.shape, bool))
        elements, is_index = self._elements(self._given)
        own_ranks = np.where(is_index, _at(np.argsort(found.element, -1), elements), self._x.shape[-1])
        by_rank = np.argsort(own_ranks, -1, kind="stable")
        places = np.argsort(by_rank, -1)
        ranks = _at(ranks, places) if self._in_any_order else ranks
        is_repeat = _at(np.diff(_at(own_ranks, by_rank), prepend=-1) == 0, places)
        first, length = _at(found.first, ranks), _at(found.length, ranks)
        is_admissible = (first <= own_ranks) & (own_ranks < first + length) & ~is_repeat
        # What stands in for any other must differ from it, so that the kernel is seen to be wrong.
        other = self._at_rank(np.where(own_ranks == ranks, first + (ranks - first + 1) % length, ranks))
        return _Chosen(ranks, np.where(is_admissible, elements, other), ~np.isnan(self._given))

    def _at_rank(self, ranks: Array) -> Array:
        return _at(self._sorted.element, ranks)

    def _labelled(self, elements: Array) -> Array:
        if self._labels is None:
            return elements
        return _at(np.broadcast_to(self._labels, self._x.shape), elements)

    def _elements(self, indices: Array) -> tuple[Array, Array]:
        """The inverse of `_labelled`, and where there is one."""
        if self._labels is None:
            is_index = (indices >= 0) & (indices < self._x.shape[-1]) & (indices == np.rint(indices))
            return np.where(is_index, indices, 0).astype(np.intp), is_index
        matches = self._labels[..., None, :] == indices[..., None]
        return matches.argmax(-1), matches.any(-1)


@dataclass(frozen=True)
class Indices:
    """A ranking's indices as a tensor holds them. It is made only if they are used."""

    step: int  # its number among the trace's rankings
    ranking: Callable[[], Ranking]
    arranged: Callable[[Bounded], Bounded]  # from the ranking's shape to the tensor's

    def __call__(self) -> list[Bounded]:
        return list(map(self.arranged, self.ranking().indices()))

    def rearranged(self, change: Callable[[Bounded], Bounded]) -> "Indices":
        return replace(self, arranged=lambda each: change(self.arranged(each)))


def _at(array: Array, index: Array) -> Array:
    return np.take_along_axis(array, index, -1)


@allowance
def any_of_its_tie(arithmetic: Arithmetic, own: Ball, doubt: Ball) -> Array:
    return doubt.size


@derived_bound
def as_its_neighbours(arithmetic: Arithmetic, own: Ball, widest: Ball) -> Array:
    """The number of a given rank moves no further than some number of its tie does."""
    return asarray(np.maximum(own.error, widest.size))
