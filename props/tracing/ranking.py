"""The elements that a sort, a top-k or an argmax gives to some ranks of each row, where several may tie."""

import itertools
import math
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import numpy as np

from ulpcheck.oracles.arrays import asarray
from ulpcheck.oracles.bounded import Bounded
from ulpcheck.oracles.formats import Array, Shape
from ulpcheck.oracles.functions import passed_on, undefined, with_gradient
from ulpcheck.oracles.parts.rewriting import found_later, screened
from ulpcheck.oracles.rules.allowances import at_least

TURNED = "rounding or a tie could turn a discrete step round"
# Each other order of a tie takes one more trace. A longer tie whose indices are used leaves everything open.
LONGEST_TIE = 4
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
    first: Array  # rank of its tie
    tied: Array  # the length of that tie, or 1 if the kernel's own answer is known


@dataclass(eq=False)
class Ranking:
    """Along the last axis. Nothing is computed until it is used."""

    x: Bounded
    ranks: Array
    given: Array | None  # the kernel's own indices, which break the ties as far as they may; NaN if not known
    descending: bool = True
    stable: bool = False
    in_any_order: bool = False
    labels: Array | None = None  # stand for a row's elements, in place of 0, 1, 2 and so on
    is_used: bool = False

    @property
    def shape(self) -> Shape:
        return *self.x.shape[:-1], len(self.ranks)

    @cached_property
    def ways(self) -> list[Array]:
        """The chosen indices, and then as each tie is rotated."""
        rank, element, first, tied = self.chosen
        return [
            self._labelled(np.where(tied > 1, self._at_rank(first + (rank - first + turn) % tied), element))
            for turn in range(min(tied.max(initial=1), LONGEST_TIE))
        ]

    def values(self) -> Bounded:
        """A tie's values are all alike, but until it is broken, which element gets a gradient is open."""
        x, found, chosen = self.x, self._sorted, self.chosen
        if (chosen.tied > 1).any():
            low, high = (np.where(chosen.tied > 1, chosen.first, end) for end in (x.shape[-1], -1))
            is_open = (low.min(-1, keepdims=True) <= found.first) & (found.length > 1)
            is_open &= found.first <= high.max(-1, keepdims=True)
            mask = _at(is_open, np.argsort(found.element, -1))
            x = with_gradient(x, (x, lambda g, _: undefined(g, mask, TURNED)))
        rows = np.arange(math.prod(x.shape[:-1])).reshape(*x.shape[:-1], 1) * x.shape[-1]
        y = x.reshape(-1).take(rows + self._at_rank(chosen.rank), 0)
        if self.given is not None:
            y = with_gradient(y, (x.reshape(-1).take(rows + chosen.element, 0), passed_on))
        # The number of a given rank moves no further than some number of its tie does.
        others = _at(np.where(found.length > 1, found.widest, 0), chosen.rank)
        return y.admitting(at_least, found_later(y, "ties", others.view), by="a tie") if others.any() else y

    def ties(self, most: int) -> list[list[Array]]:
        """For some exact ties that have few answers, all of those."""
        found, (_, _, firsts, lengths) = self._sorted, self.chosen
        # Those from which some element is left out, and those that are only put in order.
        cut, whole = list[Iterator[Array]](), list[Iterator[Array]]()
        for *index, place in np.argwhere((lengths > 1) & (np.diff(firsts, prepend=-1) != 0)).tolist():
            row = tuple(index)
            ranks = firsts[row][place] + np.arange(lengths[row][place])
            places, keys = np.flatnonzero(firsts[row] == ranks[0]), found.key[row][ranks]
            if (keys == keys[0]).all() and math.perm(len(ranks), len(places)) <= _MOST_WAYS:
                kind = whole if len(places) == len(ranks) else cut
                kind.append(self._broken(row, places, found.element[row][ranks]))
        in_turn = filter(None, itertools.chain.from_iterable(itertools.zip_longest(cut, whole)))
        return [list(ways) for ways in itertools.islice(in_turn, most)]

    def _broken(self, row: tuple[int, ...], places: Array, members: Array) -> Iterator[Array]:
        for elements in itertools.permutations(members, len(places)):
            chosen, way = self.chosen.element.copy(), np.full(self.shape, np.nan)
            chosen[row][places] = elements
            way[row][places] = self._labelled(chosen)[row][places]
            yield way

    @cached_property
    def _sorted(self) -> _Sorted:
        self.is_used = True
        (value,), (bound,) = screened([self.x])
        key = np.where(np.isnan(value), np.inf, value) * (-1 if self.descending else 1)  # NaN is the largest
        order = np.argsort(key, -1, kind="stable")
        key, bound = _at(key, order), _at(bound, order)
        with np.errstate(invalid="ignore"):
            reach = np.maximum.accumulate(np.nan_to_num(key + bound, nan=np.inf), -1)[..., :-1]
            least = np.minimum.accumulate(np.nan_to_num(key - bound, nan=-np.inf)[..., ::-1], -1)[..., -2::-1]
        begins = np.ones(key.shape, bool)
        is_settled = self.stable & (reach == least) & (bound[..., 1:] + bound[..., :-1] == 0)
        begins[..., 1:] = (reach < least) | is_settled
        starts, tie = np.flatnonzero(begins), np.cumsum(begins).reshape(key.shape) - 1
        lengths = np.diff(starts, append=key.size)
        widest = np.maximum.reduceat(bound.ravel(), starts) if key.size else np.zeros(0)
        return _Sorted(order, key, starts[tie] % max(key.shape[-1], 1), lengths[tie], widest[tie])

    @cached_property
    def chosen(self) -> _Chosen:
        """The kernel's index is admissible if it is of its rank's tie, and no repeat."""
        ranks, found, given = np.broadcast_to(self.ranks, self.shape), self._sorted, self.given
        if given is None or given.shape != self.shape or not given.size:
            return _Chosen(ranks, self._at_rank(ranks), _at(found.first, ranks), _at(found.length, ranks))
        elements, is_index = self._elements(given)
        own_ranks = np.where(is_index, _at(np.argsort(found.element, -1), elements), self.x.shape[-1])
        by_rank = np.argsort(own_ranks, -1, kind="stable")
        places = np.argsort(by_rank, -1)
        ranks = _at(ranks, places) if self.in_any_order else ranks
        is_repeat = _at(np.diff(_at(own_ranks, by_rank), prepend=-1) == 0, places)
        first, length = _at(found.first, ranks), _at(found.length, ranks)
        is_admissible = (first <= own_ranks) & (own_ranks < first + length) & ~is_repeat
        # What stands in for any other must differ from it, so that the kernel is seen to be wrong.
        other = self._at_rank(np.where(own_ranks == ranks, first + (ranks - first + 1) % length, ranks))
        tied = np.where(np.isnan(given), length, 1)
        return _Chosen(ranks, np.where(is_admissible, elements, other), first, tied)

    def _at_rank(self, ranks: Array) -> Array:
        return _at(self._sorted.element, ranks)

    def _labelled(self, elements: Array) -> Array:
        return elements if self.labels is None else _at(np.broadcast_to(self.labels, self.x.shape), elements)

    def _elements(self, indices: Array) -> tuple[Array, Array]:
        """The inverse of `_labelled`, and where there is one."""
        if self.labels is None:
            is_index = (indices >= 0) & (indices < self.x.shape[-1]) & (indices == np.rint(indices))
            return np.where(is_index, indices, 0).astype(np.intp), is_index
        matches = self.labels[..., None, :] == indices[..., None]
        return matches.argmax(-1), matches.any(-1)


class Indices(NamedTuple):
    """Some of a ranking's. `places` has the position of each among all of them, flattened."""

    ranking: Ranking
    places: Array

    def ways(self) -> list[Array]:
        return [asarray(each.take(self.places)) for each in self.ranking.ways]

    def tied(self) -> Array:
        """How many elements each could be."""
        return asarray(self.ranking.chosen.tied.take(self.places))


def _at(array: Array, index: Array) -> Array:
    return np.take_along_axis(array, index, -1)
