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
from collections import ChainMap
from collections.abc import Iterator, Mapping, Sequence

import numpy as np

from ulpcheck.oracles.arithmetic import Arithmetic
from ulpcheck.oracles.bounded import Bounded
from ulpcheck.oracles.engine.ball import Ball
from ulpcheck.oracles.engine.graph import Leaf, Node
from ulpcheck.oracles.formats import FLOATS, Array
from ulpcheck.oracles.parts import reordering
from ulpcheck.oracles.parts.rewriting import holds_somewhere, nodes_of, rewritten, screened
from ulpcheck.oracles.rules import elementwise, rounding, selection
from ulpcheck.oracles.rules.allowances import allowance, wider

# A kernel may round to storage the count of ties, its reciprocal, the gradient, and their product.
SHARE_ROUNDINGS = 4
# Two sums are equal if this close. The two sharings may be alike, so others may move a sum 2^14 times more.
_EQUAL, _SLACK = 2.0**-40, 2.0**-26
# Each maximum that is followed, and each pair of gradients, takes a pass over all the gradients.
_MOST_MAXIMA, _MOST_PAIRS = 8, 15

# For each node that holds a maximum's shares: where they are contested, and those that a kernel gives.
Sharing = Mapping[Node, tuple[Array, Array]]


def tied_totals(
    formulas: Mapping[str, Bounded], given: Mapping[str, Array]
) -> Iterator[tuple[str, bool, Bounded, Bounded]]:
    """A gradient's name; whether shares are summed; and at a sum's elements, the kernel's and the exact one.

    `formulas` are the exact gradients, and `given` has the kernel's.
    """
    with np.errstate(all="ignore"):
        if not (sharings := _sharings(gradients := list(formulas.values()))):
            return
        tied = _Tied([_under(each, gradients) for each in sharings], [given[name] for name in formulas])
        for groups, are_shares in tied.proposals():
            tied.claim(groups, are_shares)
    for position, (name, formula) in enumerate(formulas.items()):
        for are_shares, sums in tied.sums.items():
            table, mine = np.zeros((3, *formula.shape)), tied.tensor == position
            table.reshape(3, -1)[:, tied.place[mine]] = sums[:, mine]
            if table.any():
                got, exact, bound = (_exactly(each, formula.arithmetic) for each in table)
                yield name, are_shares, got, exact.admitting(wider, bound, by="its terms' bounds")


def _sharings(gradients: Sequence[Bounded]) -> list[Sharing]:
    """No share; a whole one; two valid ones at random; then for each maximum in turn, its ties' numbers.

    Each tie has its own number, from 2 up, by which to trace where its shares go.
    """
    # As pullbacks.py writes them: a reduction has one `share`, and `maximum` has a `step` each way.
    nodes = nodes_of(gradients)
    steps = {n.operands: n for n in nodes if n.primitive == selection.compare and n.params["tie"] == 0.5}
    pairs = {frozenset(pair): pair for pair in steps if pair[::-1] in steps and pair[0] is not pair[1]}
    maxima = [[steps[pair], steps[pair[::-1]]] for pair in pairs.values()]
    maxima += [[node] for node in nodes if node.primitive == selection.share]
    held = [Bounded(node) for each in maxima for node in each]
    if not held or not holds_somewhere(held, lambda ball: ball.error):
        return []
    (values, bounds), generator = map(iter, screened(held)), np.random.default_rng(0)
    found = []
    for holders in maxima:
        shares, doubt = (np.stack([next(arrays) for _ in holders]) for arrays in (values, bounds))
        if not (contested := doubt > 0).any():
            continue
        kept = holders[0].operands[1].shape if len(holders) == 1 else holders[0].shape
        axes = (0, *(axis + 1 for axis, size in enumerate(holders[0].shape) if size != kept[axis]))
        weights = (1 - generator.random((2, *shares.shape))) * contested
        any_tie = contested.any(axes, keepdims=True)
        numbers = np.cumsum(any_tie).reshape(any_tie.shape) + 1
        tried = [0, 1, *(each / each.sum(axes, keepdims=True) for each in weights), numbers]
        stacks = [np.where(contested, each, shares) for each in tried]
        found.append([{n: (contested[at], x[at]) for at, n in enumerate(holders)} for x in stacks])
    none, whole, first, second = (ChainMap(*(each[at] for each in found)) for at in range(4))
    return [none, whole, first, second, *(whole | each[4] for each in found[:_MOST_MAXIMA])]


def _under(sharing: Sharing, gradients: Sequence[Bounded]) -> list[Bounded]:
    """The gradients of a kernel that shares so."""

    def change(node: Node, twin: Node) -> Node:
        if node.primitive == elementwise.multiply and node.operands[1] in sharing:
            contested = _exactly(sharing[node.operands[1]][0], node.arithmetic)
            return Bounded(twin).admitting(shared_out, Bounded(twin.operands[0]), contested).node
        if node.primitive == reordering.another_order:  # its allowance was found with half shares
            x, extra = map(Bounded, twin.operands)
            return x.admitting(reordering.within_neighbours, extra, reordering.neighbours(x, [])).node
        return _exactly(sharing[node][1], node.arithmetic).node if node in sharing else twin

    return rewritten(gradients, change)


@allowance
def shared_out(arithmetic: Arithmetic, own: Ball, whole: Ball, contested: Ball) -> Array:
    """Both a share and its part of the `whole` gradient may also underflow in storage."""
    storage = arithmetic.storage
    relative = SHARE_ROUNDINGS * storage.unit + arithmetic.division
    lost = own.reach * relative + (1 + whole.reach) * arithmetic.underflow(storage)
    return np.where(contested.size > 0, lost, 0)


def _exactly(array: Array, arithmetic: Arithmetic) -> Bounded:
    return Bounded(Leaf(rounding.load, arithmetic, np.asarray(array, np.float64), source=None))


class _Tied:
    """The gradient elements that depend on a tie, in one flat list. Each is used in at most one sum."""

    def __init__(self, under_each: Sequence[Sequence[Bounded]], given: Sequence[Array]) -> None:
        results = screened([gradient for each in under_each for gradient in each])
        values, bounds = (_flat(arrays).reshape(len(under_each), -1) for arrays in results)
        is_tied = np.isfinite(values[:4]).all(0) & (values[1:4] != values[0]).any(0)
        values, self._bounds = values[:, is_tied], bounds[:2, is_tied]

        self._rest, self._whole = values[0], values[1] - values[0]  # with no share, and what a whole one adds
        self._valid, self._numbered = values[2:4] - values[0], values[4:] - values[0]
        self._got = _flat(given)[is_tied]
        last_roundings = [FLOATS[each.dtype.name].spacing(np.abs(_flat([each]))) / 2 for each in given]
        self._last_rounding = _flat(last_roundings)[is_tied]
        self._shapes = [each.shape for each in given]
        self.tensor = np.repeat(np.arange(len(given)), [each.size for each in given])[is_tied]
        self.place = np.concatenate([np.arange(each.size) for each in given])[is_tied]
        self._is_free = np.ones(len(self.place), bool)
        # By whether it is one of shares, each element's sum: the kernel's, the exact one, and the bound.
        self.sums = {are_shares: np.zeros((3, len(self.place))) for are_shares in (True, False)}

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

    def claim(self, proposed: Array, are_shares: bool) -> None:
        """Records those of the proposed sums that no valid sharing changes, and takes their elements."""
        members = np.flatnonzero(self._is_free & (proposed >= 0))
        if not members.size:
            return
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
        slack = _SLACK * (mass(self._whole) + mass(self._rest))
        bound = 2 * (at_none + at_whole) + mass(self._last_rounding) + slack
        got = total(self._got - self._rest)
        shown = 0 if are_shares else total(self._rest)

        is_taken = (holds & np.isfinite(bound + got))[group]
        taken, sums = members[is_taken], np.stack([got + shown, exact + shown, bound])
        self._is_free[taken], self.sums[are_shares][:, taken] = False, sums[:, group[is_taken]]


def _flat(arrays: Sequence[Array]) -> Array:
    return np.concatenate([np.asarray(each, np.float64).ravel() for each in arrays])
