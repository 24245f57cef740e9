"""Running a formula's graph, with memory bounded whatever the size of its tensors."""

import threading
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from itertools import chain
from typing import Any, TypeVar

import numpy as np

from ulpcheck.oracles.engine.ball import Ball
from ulpcheck.oracles.engine.gathering import Gathering
from ulpcheck.oracles.engine.graph import Node, Reduction, Scan, in_order
from ulpcheck.oracles.engine.numbers import DOUBLE, FOR_LARGE, Evaluator
from ulpcheck.oracles.engine.plans import Plan, Request, carried_out, operations, planned, work
from ulpcheck.oracles.engine.readings import Bounds, Values
from ulpcheck.oracles.engine.regions import Region, cut, volume, whole
from ulpcheck.oracles.engine.sweeps import Cut, Sweep, sweeps
from ulpcheck.oracles.engine.threads import THREADS, in_threads, share_of_blas
from ulpcheck.oracles.formats import Array

T = TypeVar("T")
Given = dict[Request, Ball]

# In elements. A formula with nothing larger than AT_ONCE is not tiled. A tile stays in the cache, but a
# row is not cut below LONGEST_ROW, since each sum along a cut row costs one more pass over it. A matrix
# product reuses its operands, so its tiles grow up to twice AT_ONCE.
AT_ONCE = 2**19
TILE = 2**17
LONGEST_ROW = 2**18
KEPT = 2**25
# numpy copies a broadcast operand into its buffer if a row is shorter than that, which doubles the time.
BUFFER = 512

# glibc gives freed memory back to the system until it has seen a block this large freed. Every tile would
# then fault its pages in again, which costs as much as its arithmetic.
np.empty(2**25 - 2**16, np.uint8)


class Evaluation:
    """Computes regions of `nodes` in one evaluator's numbers. It counts its `operations`, and their `work`.

    `known` has the whole balls of some of them from earlier, and gets those of the others if they are small.
    """

    def __init__(
        self,
        numbers: Evaluator,
        nodes: Sequence[Node],
        reading: Callable[[Evaluator], Values] = Bounds,
        known: dict[Node, Ball] | None = None,
    ) -> None:
        self._tiled = any(node.largest > AT_ONCE for node in nodes)
        if self._tiled and numbers is DOUBLE:
            numbers = FOR_LARGE.get()()
        self.numbers, self.nodes, self._reading = numbers, nodes, reading(numbers)
        self.operations = self.work = 0
        self._known = {} if known is None else known
        self._kept: Given = {}  # it is replaced and never changed, so threads need no lock
        self._owner = threading.get_ident()

    def pieces(self) -> Iterator[tuple[int, Region, Ball]]:
        """Every element of every node once: the node's position, a region of it, and the ball there."""
        return self.digests(lambda position, ball: ball)

    def digests(self, digest: Callable[..., T], *beside: Sequence[Array]) -> Iterator[tuple[int, Region, T]]:
        """As `pieces`, with `digest(position, ball, *arrays)` in place of each ball.

        It gets that region of each of the node's arrays `beside`, and may run in any thread.
        """
        positions: dict[Node, list[int]] = {}
        for position, node in enumerate(self.nodes):
            positions.setdefault(node, []).append(position)

        def digested(node: Node, region: Region, ball: Ball) -> Iterator[tuple[int, Region, T]]:
            for position in positions[node]:
                arrays = [self.numbers.placed(cut(each[position], region)) for each in beside]
                yield position, region, digest(position, ball, *arrays)

        if not self._tiled:
            new = [node for node in positions if node not in self._known]
            self._known.update(zip(new, self.balls(list(map(_all_of, new))), strict=True))
            with _computing():
                found = [each for node in positions for each in digested(*_all_of(node), self._known[node])]
            yield from found
            return
        # A result that is far smaller than the tensors behind it waits for their reductions, which share a
        # pass with the large results.
        gatherings = [Gathering(node, whole(node.shape)) for node in self._reductions_to_keep()]
        late = dict.fromkeys(filter(_is_small, positions) if gatherings else ())
        early = [node for node in positions if node not in late]
        yield from self._swept(list(map(_all_of, [*gatherings, *early])), digested)
        yield from self._swept(list(map(_all_of, late)), digested)

    def balls(self, requests: Sequence[Request], steady: Given | None = None, size: int = 0) -> list[Ball]:
        """A tile gives the `steady` balls of its sweep, and the `size` up to which no reduction is long."""
        given = self._kept | (steady or {})
        with _computing():
            return carried_out(self._plan(requests, given, size), requests, partial(self._ball, given))

    def _plan(self, requests: Sequence[Request], given: Given, size: int) -> Plan:
        def is_given(node: Node, region: Region) -> bool:
            return (node, region) in given or _all_of(node) in given or self._is_long(node, region, size)

        return planned(requests, is_given if self._tiled else None)

    def _ball(self, given: Given, node: Node, region: Region, operands: list[Ball]) -> Ball:
        if (node, region) in given:
            return given[node, region]
        if given and _all_of(node) in given:
            return given[_all_of(node)].rearranged(lambda array: cut(array, region))
        if isinstance(node, Reduction) and volume(region) and not operands:  # it is long
            gathering = Gathering(node, region)
            list(self._swept([(gathering, gathering.terms)]))
            return gathering.result()
        self.operations += operations(node, region)
        self.work += work(node, region)
        ball = self._reading.read(node, region, operands)
        is_reused = self._tiled and isinstance(node, Scan) and volume(region) > LONGEST_ROW
        return self._keep(node, region, ball) if is_reused else ball

    def _keep(self, node: Node, region: Region, ball: Ball) -> Ball:
        """Remembers what took a pass over more than a tile, for the next tiles, dropping the oldest."""
        kept = dict(self._kept)
        while sum(each.value.size for each in kept.values()) > KEPT:
            del kept[next(iter(kept))]
        self._kept = kept | {(node, region): ball}
        return ball

    def _swept(self, requests: Sequence[Request], digested: Any = None) -> Iterator[Any]:
        """Tile by tile, adds to each Gathering, and yields what is `digested` of each other node."""
        sizes = [self.numbers.scale * each for each in (TILE, LONGEST_ROW, 2 * AT_ONCE)]
        threads = THREADS if self.numbers.is_threaded and threading.get_ident() == self._owner else 1
        cuts = [Cut(each, lambda node, _: _all_of(node) in self._kept, *sizes) for each in requests]
        for sweep in sweeps(cuts):
            computed = partial(self._tile, self._steady(sweep), sweep.size, digested)
            for node, region, found in chain.from_iterable(in_threads(computed, sweep.tiles, threads)):
                if isinstance(node, Gathering):
                    node.add(self._reading, region, found)
                else:
                    yield from found
            for node, _ in sweep.tiles[0]:
                if isinstance(node, Gathering):
                    self._keep(node.reduction, node.region, node.result())

    def _steady(self, sweep: Sweep) -> Given:
        """What the first tile and the last both read, such as weights, is computed once."""
        first, last = (self._plan(sweep.tiles[at], self._kept, sweep.size) for at in (0, -1))
        read = [need for request, needs in first.items() if request not in last for need in needs]
        shared = [each for each in dict.fromkeys(read) if each in last]
        return dict(zip(shared, self.balls(shared), strict=True))

    def _tile(self, steady: Given, size: int, digested: Any, tile: list[Request]) -> list[Any]:
        with _computing():
            return [
                (node, box, found if isinstance(node, Gathering) else list(digested(node, box, found)))
                for (node, box), found in zip(tile, self.balls(tile, steady, size), strict=True)
            ]

    def _is_long(self, node: Node, region: Region, size: int = 0) -> bool:
        """Whether it is a reduction with an operand that is too large to fold at once."""
        limit = max(size, self.numbers.scale * (AT_ONCE if node.reuses else LONGEST_ROW))
        if not isinstance(node, Reduction) or node.largest <= limit:
            return False
        return any(volume(each) > limit for _, each in node.needs(region)[: node.folded])

    def _reductions_to_keep(self) -> list[Reduction]:
        """The long reductions that small results are computed from; none, if their own are too large."""

        def before(node: Node) -> Sequence[Node]:
            return () if self._is_long(*_all_of(node)) else list(filter(_is_small, node.operands))

        reached = in_order(filter(_is_small, self.nodes), before)
        to_keep = [node for node in reached if isinstance(node, Reduction) and self._is_long(*_all_of(node))]
        volumes = [volume(whole(node.shape)) for node in to_keep]
        return to_keep if all(volumes) and sum(volumes) <= KEPT else []


@contextmanager
def _computing() -> Iterator[None]:
    with np.errstate(all="ignore"), share_of_blas():
        np.setbufsize(BUFFER)  # until the block ends
        yield


def _all_of(node: Node) -> Request:
    return node, whole(node.shape)


def _is_small(node: Node) -> bool:
    return 4 * volume(whole(node.shape)) <= node.largest
