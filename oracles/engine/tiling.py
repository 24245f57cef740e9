"""Running a formula's graph, with memory bounded whatever the size of its tensors."""

import itertools
import threading
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any, TypeVar

import numpy as np

from ulpcheck.oracles.engine.ball import Ball
from ulpcheck.oracles.engine.gathering import Gathering
from ulpcheck.oracles.engine.graph import Node, Reduction, Scan, in_order
from ulpcheck.oracles.engine.numbers import DOUBLE, FOR_LARGE, Evaluator
from ulpcheck.oracles.engine.plans import Plan, Request, carried_out, operations, planned, work
from ulpcheck.oracles.engine.readings import Bounds, Values
from ulpcheck.oracles.engine.regions import Region, cut, extent, volume, whole
from ulpcheck.oracles.engine.sweeps import NodeRegion, Sizes, Sweep, sweeps
from ulpcheck.oracles.engine.threads import THREADS, in_threads, share_of_blas
from ulpcheck.oracles.formats import Array

T = TypeVar("T")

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
        self._whole: dict[Node, Ball] = {}  # the reductions that small results stand on
        self._kept: dict[Request, Ball] = {}
        self._kept_volume, self._lock = 0, threading.Lock()
        self._owner = threading.get_ident()

    def pieces(self) -> Iterator[tuple[int, Region, Ball]]:
        """Every element of every node once: the node's position, a region of it, and the ball there."""
        return self.digests(lambda position, ball: ball)

    def digests(self, digest: Callable[..., T], *beside: Sequence[Array]) -> Iterator[tuple[int, Region, T]]:
        """As `pieces`, with `digest(position, ball, *arrays)` in place of each ball.

        It gets that region of each of the node's arrays `beside`, and may run in any thread.
        """
        parts = {position: NodeRegion(node, whole(node.shape)) for position, node in enumerate(self.nodes)}
        if not self._tiled:
            new = [node for node in self.nodes if node not in self._known]
            self._known.update(zip(new, self.balls([(node, whole(node.shape)) for node in new]), strict=True))
            with _computing():
                found = [
                    (
                        position,
                        part.region,
                        digest(position, self._known[part.node], *(np.asarray(x[position]) for x in beside)),
                    )
                    for position, part in parts.items()
                ]
            yield from found
            return
        # A result that is far smaller than the tensors behind it waits for their reductions, which share a
        # pass with the large results.
        to_keep = _reductions_to_keep(self.nodes, self.numbers.scale)
        late = {position: part for position, part in parts.items() if to_keep and _is_small(part.node)}
        early = {position: part for position, part in parts.items() if position not in late}
        yield from self._pass(early, to_keep, digest, beside)
        yield from self._pass(late, [], digest, beside)

    def _pass(
        self,
        parts: dict[int, NodeRegion],
        to_keep: list[Reduction],
        digest: Callable[..., T],
        beside: Sequence[Sequence[Array]],
    ) -> Iterator[tuple[int, Region, T]]:
        gatherings = {
            NodeRegion(node, whole(node.space), True): self._gathering(node, whole(node.shape))
            for node in to_keep
        }
        for sweep in self._sweeps([*gatherings, *dict.fromkeys(parts.values())]):
            positions = [[position for position in parts if parts[position] == part] for part in sweep.parts]
            for tile, results in self._swept(sweep, positions, digest, beside):
                for entire, part, own, result in zip(sweep.parts, tile, positions, results, strict=True):
                    if entire in gatherings:
                        gatherings[entire].add(part, result)
                    else:
                        yield from zip(own, itertools.repeat(part.region), result)
            self._whole |= {part.node: gatherings[part].ball for part in sweep.parts if part in gatherings}

    def balls(self, requests: Sequence[Request]) -> list[Ball]:
        with self._lock:
            plan = planned(requests, self._is_given)
            done = {request: self._kept[request] for request in plan if request in self._kept}
        with _computing():
            return carried_out(plan, requests, done, self._compute)

    def _is_given(self, node: Node, region: Region, limit: int = 0) -> bool:
        """Whether it is found some other way than from its operands."""
        if not volume(region) or not self._tiled:
            return not volume(region)
        return (
            node in self._whole
            or (node, region) in self._kept
            or _is_long(node, region, self.numbers.scale, limit)
        )

    def _compute(self, request: Request, operands: list[Ball]) -> Ball:
        node, region = request
        if not volume(region):
            return Ball(self.numbers, self.numbers.lift(np.zeros(extent(region))))
        if self._tiled and not operands:
            if node in self._whole:
                return self._whole[node].rearranged(lambda array: cut(array, region))
            if isinstance(node, Reduction):
                return self._keep(request, self._streamed(node, region))
        ball = self._read(request, operands)
        is_reused = self._tiled and isinstance(node, Scan) and volume(region) > LONGEST_ROW
        return self._keep(request, ball) if is_reused else ball

    def _streamed(self, node: Reduction, region: Region) -> Ball:
        gathering = self._gathering(node, region)
        (sweep,) = self._sweeps([NodeRegion(node, node.spanned(region), folds=True)])
        for (part,), (result,) in self._swept(sweep, [[]]):
            gathering.add(part, result)
        return gathering.ball

    def _gathering(self, node: Reduction, region: Region) -> Gathering:
        return Gathering(self._reading, node, region, self.balls)

    def _sweeps(self, parts: Sequence[NodeRegion]) -> list[Sweep]:
        sizes = Sizes(*(self.numbers.scale * each for each in (TILE, LONGEST_ROW, 2 * AT_ONCE)))
        return list(sweeps(parts, sizes, lambda node, region: node in self._whole or not volume(region)))

    def _swept(
        self,
        sweep: Sweep,
        positions: Sequence[Sequence[int]],
        digest: Any = None,
        beside: Sequence[Sequence[Array]] = (),
    ) -> Iterator[tuple[list[NodeRegion], list[Any]]]:
        """Each tile's parts, with their digests at `positions`, or with none their tallies or balls."""
        steady = self._steady(sweep)

        def digested(position: int, region: Region, ball: Ball) -> Any:
            return digest(position, ball, *(self.numbers.placed(cut(x[position], region)) for x in beside))

        def computed(number: int) -> tuple[list[NodeRegion], list[Any]]:
            parts = sweep.tile(number)
            with _computing():
                results = zip(parts, positions, self._tile(parts, steady, sweep.size), strict=True)
                return parts, [
                    [digested(position, part.region, result) for position in own] or result
                    for part, own, result in results
                ]

        # The first goes alone, since it finds the long sums that the others need too.
        yield computed(0)
        is_threaded = self.numbers.is_threaded and threading.get_ident() == self._owner
        yield from in_threads(computed, range(1, sweep.tiles), THREADS if is_threaded else 1)

    def _plan(self, parts: Sequence[NodeRegion], steady: dict[Request, Ball], size: int) -> Plan:
        def is_given(node: Node, region: Region) -> bool:
            is_of_a_row = isinstance(node, Scan) and node.whole_rows(region) != region
            return (node, region) in steady or is_of_a_row or self._is_given(node, region, size)

        return planned([each for part in parts for each in part.needs()], is_given)

    def _steady(self, sweep: Sweep) -> dict[Request, Ball]:
        """What the first tile and the last both read, such as weights, is computed once."""
        if sweep.tiles < 2:
            return {}
        first, last = (self._plan(sweep.tile(each), {}, sweep.size) for each in (0, sweep.tiles - 1))
        wanted = [need for part in sweep.tile(0) for need in part.needs()]
        wanted += [need for request, needs in first.items() if request not in last for need in needs]
        shared = [each for each in dict.fromkeys(wanted) if each in last]
        return dict(zip(shared, self.balls(shared), strict=True))

    def _tile(self, parts: list[NodeRegion], steady: dict[Request, Ball], size: int) -> list[Any]:
        """A ball for each part, or a tally for one that folds."""
        plan = self._plan(parts, steady, size)
        asked = [each for each, needs in plan.items() if not needs and each not in steady]
        asked = [(node, region) for node, region in asked if node.operands or not volume(region)]
        done = {each: steady[each] for each in plan if each in steady}
        done.update(zip(asked, self.balls(asked), strict=True))
        wanted = [each for part in parts for each in part.needs()]
        balls = dict(zip(wanted, carried_out(plan, wanted, done, self._read), strict=True))
        self.operations += sum(volume(part.region) for part in parts if part.folds)
        return [
            self._reading.fold(part.node, *(balls[each] for each in part.needs()))
            if part.folds and isinstance(part.node, Reduction)
            else balls[part.node, part.region]
            for part in parts
        ]

    def _read(self, request: Request, operands: list[Ball]) -> Ball:
        node, region = request
        self.operations += operations(node, region)
        self.work += work(node, region)
        return node.read(self._reading, region, *operands)

    def _keep(self, request: Request, ball: Ball) -> Ball:
        """Remembers what took a pass over more than a tile, for the next tiles, dropping the oldest."""
        with self._lock:
            while self._kept and self._kept_volume > KEPT:
                self._kept_volume -= self._kept.pop(next(iter(self._kept))).value.size
            self._kept_volume += 0 if request in self._kept else ball.value.size
            self._kept[request] = ball
        return ball


@contextmanager
def _computing() -> Iterator[None]:
    with np.errstate(all="ignore"), share_of_blas:
        np.setbufsize(BUFFER)  # until the block ends
        yield


def _is_long(node: Node, region: Region, scale: int, limit: int = 0) -> bool:
    """Whether it is a reduction with an operand that is too large to fold at once."""
    if not isinstance(node, Reduction):
        return False
    limit = max(limit, scale * (AT_ONCE if node.reuses else LONGEST_ROW))
    return node.largest > limit and any(
        volume(each) > limit for _, each in node.needs_to_fold(node.spanned(region))
    )


def _is_small(node: Node) -> bool:
    return 4 * volume(whole(node.shape)) <= node.largest


def _reductions_to_keep(nodes: Sequence[Node], scale: int) -> list[Reduction]:
    """The long reductions that the small `nodes` are computed from; none, if their results are too large."""

    def is_long(node: Node) -> bool:
        return _is_long(node, whole(node.shape), scale)

    def before(node: Node) -> Sequence[Node]:
        return () if is_long(node) else [each for each in node.operands if _is_small(each)]

    reached = in_order(filter(_is_small, nodes), before)
    to_keep = [node for node in reached if isinstance(node, Reduction) and is_long(node)]
    volumes = [volume(whole(node.shape)) for node in to_keep]
    return to_keep if all(volumes) and sum(volumes) <= KEPT else []
