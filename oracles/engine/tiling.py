"""Running a formula's graph, with memory bounded whatever the size of its tensors."""

import itertools
import math
import os
import threading
from collections import Counter, deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor

import numpy as np

from ulpcheck.oracles.engine.ball import Ball
from ulpcheck.oracles.engine.graph import Node, Reduction, Scan, in_order
from ulpcheck.oracles.engine.numbers import Evaluator, Screen
from ulpcheck.oracles.engine.readings import Bounds, Values
from ulpcheck.oracles.engine.regions import Region, extent, volume, whole, with_span
from ulpcheck.oracles.engine.tables import Tally
from ulpcheck.oracles.formats import Shape

Request = tuple[Node, Region]
Piece = tuple[int, Region, Ball]

# In elements. A formula with nothing larger than AT_ONCE is not tiled. A tile stays in the cache, but a
# row is not cut below LONGEST_ROW, since each sum along a cut row costs one more pass over it.
AT_ONCE = 2**19
TILE = 2**17
LONGEST_ROW = 2**18
KEPT = 2**21
# numpy copies a broadcast operand into its buffer if a row is shorter than that, which doubles the time.
BUFFER = 512
# numpy's loops release the GIL and the rules' own Python does not, so more threads than this gain little.
THREADS = min(os.cpu_count() or 1, 4)

# glibc gives freed memory back to the system until it has seen a block this large freed. Every tile would
# then fault its pages in again, which costs as much as its arithmetic.
np.empty(2**24, np.uint8)


class Evaluation:
    """Computes regions of `nodes` in one evaluator's numbers. `work` counts the operations so far."""

    def __init__(
        self, numbers: Evaluator, nodes: Sequence[Node], reading: Callable[[Evaluator], Values] = Bounds
    ) -> None:
        self.numbers, self.nodes, self.work, self._reading = numbers, nodes, 0, reading(numbers)
        self._tiled = any(node.largest > AT_ONCE for node in nodes)
        self._kept: dict[Request, Ball] = {}
        self._kept_volume, self._lock = 0, threading.Lock()
        self._threads = THREADS if self._tiled and isinstance(numbers, Screen) else 1
        self._owner = threading.get_ident()

    def pieces(self) -> Iterator[Piece]:
        """Every element of every node once: the node's position, a region of it, and the ball there."""
        batches = self._batches()
        # The first goes alone, since it finds the long sums that the others need too.
        for batch in itertools.islice(batches, 1 if self._threads > 1 else None):
            yield from self._pieces(batch)
        with ThreadPoolExecutor(self._threads) as pool:
            ahead: deque[Future[list[Piece]]] = deque()
            for batch in batches:
                ahead.append(pool.submit(self._pieces, batch))
                if len(ahead) > self._threads:
                    yield from ahead.popleft().result()
            while ahead:
                yield from ahead.popleft().result()

    def balls(self, requests: Sequence[Request]) -> list[Ball]:
        with self._lock:
            plan = planned(requests, self._is_given)
            done = {request: self._kept[request] for request in plan if request in self._kept}
        uses = Counter(itertools.chain(requests, *plan.values()))
        with np.errstate(all="ignore"):
            np.setbufsize(BUFFER)  # until the block ends
            for request, needs in plan.items():
                if request not in done:
                    done[request] = self._compute(*request, [done[need] for need in needs])
                for need in needs:
                    uses[need] -= 1
                    if not uses[need]:
                        del done[need]
        return [done[request] for request in requests]

    def _pieces(self, batch: list[tuple[int, Region]]) -> list[Piece]:
        balls = self.balls([(self.nodes[position], region) for position, region in batch])
        return [(position, region, ball) for (position, region), ball in zip(batch, balls, strict=True)]

    def _batches(self) -> Iterator[list[tuple[int, Region]]]:
        if not self._tiled:
            yield [(position, whole(node.shape)) for position, node in enumerate(self.nodes)]
            return
        for shape in dict.fromkeys(node.shape for node in self.nodes):
            alike = [position for position, node in enumerate(self.nodes) if node.shape == shape]
            for region in tiles(shape):
                yield [(position, region) for position in alike]

    def _is_given(self, node: Node, region: Region) -> bool:
        return (node, region) in self._kept or not volume(region) or self._is_streamed(node, region)

    def _compute(self, node: Node, region: Region, operands: list[Ball]) -> Ball:
        if not volume(region):
            return Ball(self.numbers, self.numbers.lift(np.zeros(extent(region))))
        self.work += work(node, region)
        if isinstance(node, Reduction) and self._is_streamed(node, region):
            extras = self.balls(node.needs(region)[node.folded :])
            threads = self._threads if threading.get_ident() == self._owner else 1
            folded = self._fold(node, node.spanned(region), threads)
            return self._keep((node, region), self._reading.finish(node, folded, *extras))
        ball = node.read(self._reading, region, *operands)
        is_reused = self._tiled and isinstance(node, Scan) and not _is_tile(region)
        return self._keep((node, region), ball) if is_reused else ball

    def _is_streamed(self, node: Node, region: Region) -> bool:
        return (
            self._tiled and isinstance(node, Reduction) and _too_large(node, node.spanned(region)) is not None
        )

    def _fold(self, node: Reduction, space: Region, threads: int) -> Tally:
        large = _too_large(node, space)
        if large is None:
            return self._reading.fold(node, *self.balls(node.needs_to_fold(space)))
        axis = next(axis for axis, size in enumerate(extent(large)) if size > 1)
        start, stop = space[axis]
        middle = (start + stop) // 2
        low, high = with_span(space, axis, (start, middle)), with_span(space, axis, (middle, stop))
        if threads > 1:
            with ThreadPoolExecutor(1, initializer=np.seterr, initargs=("ignore",)) as pool:
                other = pool.submit(self._fold, node, high, threads // 2)
                first, second = self._fold(node, low, threads - threads // 2), other.result()
        else:
            first, second = self._fold(node, low, 1), self._fold(node, high, 1)
        if axis in node.axes:
            return self._reading.join(node, first, second)
        return type(first)(*(np.concatenate(pair, axis) for pair in zip(first, second, strict=True)))

    def _keep(self, request: Request, ball: Ball) -> Ball:
        """Remembers what took a pass over more than a tile, for the next tiles, dropping the oldest."""
        with self._lock:
            while self._kept and self._kept_volume > KEPT:
                self._kept_volume -= self._kept.pop(next(iter(self._kept))).value.size
            self._kept_volume += 0 if request in self._kept else ball.value.size
            self._kept[request] = ball
        return ball


def planned(
    requests: Sequence[Request], is_given: Callable[[Node, Region], bool]
) -> dict[Request, list[Request]]:
    """Each request, with those that it needs, and after them."""
    needs: dict[Request, list[Request]] = {}

    def before(request: Request) -> Iterable[Request]:
        needs[request] = [] if is_given(*request) else request[0].needs(request[1])
        return reversed(needs[request])

    return {request: needs[request] for request in in_order(reversed(requests), before)}


def work(node: Node, region: Region) -> int:
    """The operations that those elements take, once their operands are known."""
    if node.origin is not node:
        return 0
    return volume(node.spanned(region) if isinstance(node, Reduction) else region)


def tiles(shape: Shape) -> Iterator[Region]:
    """Row-major boxes that cover `shape`."""
    if _is_tile(whole(shape)):
        yield whole(shape)
        return
    axis = next(axis for axis in range(len(shape)) if _is_tile(whole(shape[axis + 1 :])))
    step = max(TILE // math.prod(shape[axis + 1 :]), 1)
    for outer in itertools.product(*map(range, shape[:axis])):
        for start in range(0, shape[axis], step):
            span = (start, min(start + step, shape[axis]))
            yield (*((index, index + 1) for index in outer), span, *whole(shape[axis + 1 :]))


def _is_tile(region: Region) -> bool:
    size = volume(region)
    return size <= TILE or (size <= LONGEST_ROW and size == extent(region)[-1])


def _too_large(node: Reduction, space: Region) -> Region | None:
    """The region of an operand that is too large to fold at once, if there is one."""
    largest = max((region for _, region in node.needs_to_fold(space)), key=volume)
    # A matrix product reuses its operands, so larger pieces repay leaving the cache.
    fits = volume(largest) <= AT_ONCE if node.folded > 1 else _is_tile(largest)
    return None if fits else largest
