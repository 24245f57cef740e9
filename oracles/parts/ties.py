"""Checking that tied maxima share out the whole gradient, anywhere in a formula.

A kernel may give each tied element any share from 0 to 1, but the shares must add up to 1. The bound of one
element cannot check that. So we look for sums of gradient elements that no valid sharing changes, and hold
the kernel to them. Likely sums are tried on two random sharings. The gradients are polynomials in the shares,
so a sum that is equal for those two is equal for all.

Where only views, elementwise steps and other maxima lie between an argument and its maximum, that recovers
each maximum's shares. Behind overlapping windows or a matrix product, it gives totals over a row, a channel
or the tensor. Where no such sum exists, each share is only held between 0 and 1. That is so for a tie with a
constant, as in relu, and with the upper limit of a clamp between two tensors, where torch may give none.
"""

import itertools
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from ulpcheck.oracles.arithmetic import Arithmetic
from ulpcheck.oracles.bounded import Bounded, widen
from ulpcheck.oracles.engine.ball import Ball
from ulpcheck.oracles.engine.graph import Leaf, Node
from ulpcheck.oracles.formats import FLOATS, Array, Shape
from ulpcheck.oracles.parts import reordering
from ulpcheck.oracles.parts.rewriting import holds_somewhere, nodes_of, rewritten, screened
from ulpcheck.oracles.rules import elementwise, rounding, selection
from ulpcheck.oracles.rules.allowances import allowance

# A kernel may round to storage the count of ties, its reciprocal, the gradient, and their product.
SHARE_ROUNDINGS = 4
# Two sums in float64 are equal if this close. A share's weight may be off by as much, which the bound admits.
_EQUAL = 2.0**-36
# Each maximum that is followed, and each pair of gradients, takes a pass over all the gradients.
_MOST_MAXIMA, _MOST_PAIRS = 8, 15


class Totals(NamedTuple):
    """Each sum stands at the place of its first element in the gradient `name`. The rest is zero."""

    name: str
    are_shares: bool  # or else the elements themselves
    got: Bounded
    exact: Bounded


def tied_totals(formulas: Mapping[str, Bounded], given: Mapping[str, Array]) -> Iterator[Totals]:
    """`formulas` are the exact gradients, and `given` has the kernel's."""
    maxima = _tied_maxima(list(formulas.values()))
    if not maxima:
        return
    with np.errstate(all="ignore"):
        tied = _Tied(list(formulas.values()), [given[name] for name in formulas], maxima)
        sums = [found for groups, are_shares in tied.proposals() if (found := tied.claim(groups, are_shares))]
    for (position, (name, formula)), are_shares in itertools.product(
        enumerate(formulas.items()), (True, False)
    ):
        table = np.zeros((3, *formula.shape))
        for each in [each for each in sums if each.are_shares == are_shares]:
            mine = np.flatnonzero((each.groups >= 0) & (tied.tensor == position))
            groups, first = np.unique(each.groups[mine], return_index=True)
            table.reshape(3, -1)[:, tied.place[mine[first]]] = each.table[:, groups]
        if table.any():
            got, exact, bound = (_exactly(each, formula.arithmetic) for each in table)
            yield Totals(name, are_shares, got, widen(exact, lambda ball: ball.size, bound))


@dataclass(frozen=True)
class _Maximum:
    """`nodes` hold the shares of its candidates. The arrays stack them, and one maximum spans `axes`."""

    nodes: Sequence[Node]
    axes: tuple[int, ...]
    shares: Array
    contested: Array

    def at_random(self, generator: np.random.Generator) -> Array:
        weights = (1 - generator.random(self.contested.shape)) * self.contested
        return np.asarray(weights / weights.sum(self.axes, keepdims=True))

    def numbers(self) -> Array:
        """A different number for each tied maximum, starting at 2, by which to trace where its shares go."""
        any_tie = self.contested.any(self.axes, keepdims=True)
        return np.cumsum(any_tie).reshape(any_tie.shape) + 1.0


def _tied_maxima(gradients: Sequence[Bounded]) -> list[_Maximum]:
    """As pullbacks.py writes them: a reduction has one `share`, and `maximum` has a `step` each way."""
    nodes = nodes_of(gradients)
    steps = {n.operands: n for n in nodes if n.primitive == selection.compare and n.params["tie"] == 0.5}
    pairs = {frozenset(pair): pair for pair in steps if pair[::-1] in steps and pair[0] is not pair[1]}
    holders = [[steps[pair], steps[pair[::-1]]] for pair in pairs.values()]
    holders += [[node] for node in nodes if node.primitive == selection.share]
    held = [Bounded(node) for each in holders for node in each]
    if not held or not holds_somewhere(held, lambda ball: ball.error):
        return []
    values, bounds = map(iter, screened(held))
    found = []
    for each in holders:
        kept = each[0].operands[1].shape if len(each) == 1 else each[0].shape
        axes = (0, *(axis + 1 for axis, size in enumerate(each[0].shape) if size != kept[axis]))
        shares, doubt = (np.stack([next(arrays) for _ in each]) for arrays in (values, bounds))
        if doubt.any():
            found.append(_Maximum(each, axes, shares, doubt > 0))
    return found


def _sharing(
    gradients: Sequence[Bounded], maxima: Sequence[_Maximum], shares: Callable[[_Maximum], Array | float]
) -> list[Bounded]:
    """The gradients of a kernel that gives the contested candidates just those shares."""
    arithmetic = gradients[0].arithmetic
    known = {
        node: (_exactly(values, arithmetic), _exactly(contested, arithmetic))
        for each in maxima
        for node, values, contested in zip(
            each.nodes, np.where(each.contested, shares(each), each.shares), each.contested, strict=True
        )
    }

    def change(node: Node, twin: Node) -> Node:
        if node.primitive == elementwise.multiply and node.operands[1] in known:
            return (
                Bounded(twin)
                .admitting(shared_out, Bounded(twin.operands[0]), known[node.operands[1]][1])
                .node
            )
        if node.primitive == reordering.another_order:  # its allowance was found with half shares
            x, extra = map(Bounded, twin.operands)
            return x.admitting(reordering.within_neighbours, extra, reordering.neighbours(x, [])).node
        return known[node][0].node if node in known else twin

    return rewritten(gradients, change)


@allowance
def shared_out(arithmetic: Arithmetic, own: Ball, whole: Ball, contested: Ball) -> Array:
    """Both a share and its part of the `whole` gradient may also underflow in storage."""
    storage = arithmetic.storage
    relative = SHARE_ROUNDINGS * storage.unit + arithmetic.function_error(arithmetic.contract.divide_ulps)
    lost = own.reach * relative + (1 + whole.reach) * arithmetic.underflow(storage)
    return np.where(contested.size > 0, lost, 0)


def _exactly(array: Array, arithmetic: Arithmetic) -> Bounded:
    return Bounded(Leaf(rounding.load, arithmetic, np.asarray(array, np.float64), source=None))


class _Sums(NamedTuple):
    groups: Array  # for each tied element, the sum that it is in, or -1
    are_shares: bool
    table: Array  # for each sum: the kernel's, the exact one, and the bound


class _Tied:
    """The gradient elements that depend on a tie, in one flat list. Each is used in at most one sum."""

    def __init__(
        self, gradients: Sequence[Bounded], given: Sequence[Array], maxima: Sequence[_Maximum]
    ) -> None:
        generator = np.random.default_rng(0)
        sharings: list[Callable[[_Maximum], Array | float]] = [lambda each: 0.0, lambda each: 1.0]
        sharings += [lambda each: each.at_random(generator)] * 2
        sharings += [
            lambda each, one=one: each.numbers() if each is one else 1.0 for one in maxima[:_MOST_MAXIMA]
        ]
        results = [each for shares in sharings for each in _sharing(gradients, maxima, shares)]
        values, bounds = (_flat(arrays).reshape(len(sharings), -1) for arrays in screened(results))
        is_tied = np.isfinite(values[:4]).all(0) & (values[1:4] != values[0]).any(0)
        values, self._bounds = values[:, is_tied], bounds[:2, is_tied]

        self._rest, self._whole = values[0], values[1] - values[0]  # with no share, and what a whole one adds
        self._valid, self._numbered = values[2:4] - values[0], values[4:] - values[0]
        self._got = _flat(given)[is_tied]
        last_roundings = [FLOATS[each.dtype.name].spacing(np.abs(_flat([each]))) / 2 for each in given]
        self._last_rounding = _flat(last_roundings)[is_tied]
        self._shapes: list[Shape] = [each.shape for each in given]
        self.tensor = np.repeat(np.arange(len(given)), [each.size for each in given])[is_tied]
        self.place = np.concatenate([np.arange(each.size) for each in given])[is_tied]
        self._is_free = np.ones(len(self.place), bool)

    def proposals(self) -> Iterator[tuple[Array, bool]]:
        """A group for each element, or -1; and whether to add up shares. The smallest groups come first."""
        tensors = np.unique(self.tensor).tolist()
        yield np.arange(len(self.place)), False
        # Where one candidate alone leads to an element, dividing by the whole gives back its share.
        pairs = itertools.islice(itertools.combinations(tensors, 2), _MOST_PAIRS)
        for together in [*([each] for each in tensors), *pairs, tensors]:
            for numbers in self._numbered / self._whole:
                fits = (np.abs(numbers - np.rint(numbers)) < 2.0**-20) & (numbers > 1.5) & (numbers < 2**53)
                yield np.where(fits & np.isin(self.tensor, together), np.rint(numbers), -1), True
        # Where several do, as in overlapping windows, a whole row, channel or tensor may still be conserved.
        for each in tensors:
            for width in np.cumprod(self._shapes[each][::-1]):
                yield np.where(self.tensor == each, self.place // width, -1), False
        yield np.zeros(len(self.place)), False

    def claim(self, proposed: Array, are_shares: bool) -> _Sums | None:
        """Those of the proposed sums that no valid sharing changes. Their elements are then taken."""
        members = np.flatnonzero(self._is_free & (proposed >= 0))
        if not members.size:
            return None
        _, group = np.unique(proposed[members], return_inverse=True)
        weight = 1 / self._whole[members] if are_shares else np.ones(len(members))

        def total(array: Array) -> Array:
            return np.bincount(group, array[members] * weight)

        def mass(array: Array) -> Array:
            return np.bincount(group, np.abs(array[members] * weight))

        exact, other = map(total, self._valid)
        holds = np.abs(exact - other) < _EQUAL * mass(self._valid[0])
        # An element's rounding error is largest at a share of 0 or of 1, to within a factor of 2.
        at_none, at_whole = mass(self._bounds[0]), mass(self._bounds[1])
        if are_shares:  # which add up to `exact`, so that only so many can be whole
            worst = np.zeros(len(exact))
            np.maximum.at(worst, group, np.abs(self._bounds[1][members] * weight))
            at_whole = np.minimum(at_whole, worst * np.maximum(np.abs(exact), 1))
        slack = _EQUAL * (mass(self._whole) + mass(self._rest))
        bound = 2 * (at_none + at_whole) + mass(self._last_rounding) + slack
        got = total(self._got - self._rest)
        shown = 0 if are_shares else total(self._rest)

        groups = np.full(len(proposed), -1)
        groups[members] = np.where((holds & np.isfinite(bound + got))[group], group, -1)
        self._is_free &= groups < 0
        return _Sums(groups, are_shares, np.stack([got + shown, exact + shown, bound]))


def _flat(arrays: Sequence[Array]) -> Array:
    return np.concatenate([np.asarray(each, np.float64).ravel() for each in arrays])
