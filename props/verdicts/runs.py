"""Simulated runs of a case's formula, each pooled as the kernel's own error is."""

import math
import zlib
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from functools import lru_cache, partial
from typing import NamedTuple

import numpy as np

from ulpcheck.oracles.arithmetic import Arithmetic
from ulpcheck.oracles.arrays import asarray
from ulpcheck.oracles.bounded import Bounded
from ulpcheck.oracles.engine.ball import Ball
from ulpcheck.oracles.engine.numbers import Evaluator, screen_for
from ulpcheck.oracles.engine.readings import Values
from ulpcheck.oracles.engine.regions import Region, cut, subscript
from ulpcheck.oracles.engine.simulation import Chance, Simulation
from ulpcheck.oracles.engine.tiling import Evaluation
from ulpcheck.oracles.formats import FLOATS, Array, Shape
from ulpcheck.oracles.parts.rewriting import nodes_of
from ulpcheck.oracles.rules.rounding import rounding_error
from ulpcheck.props.cases.case import Case

Reading = Callable[[Evaluator], Values]

# A smaller part has too few errors to pool.
LEAST_PART = 16
_TILE = 16


class Partition(NamedTuple):
    """Equal boxes that cover an output of `shape`."""

    name: str
    box: Shape
    shape: Shape

    @property
    def cells(self) -> Shape:
        return tuple(-(-size // side) for size, side in zip(self.shape, self.box, strict=True))

    def add(self, totals: Array, values: Array, region: Region) -> None:
        """Adds the values in a region of the output to the `totals` of their cells."""
        if spanned := tuple(axis for axis, side in enumerate(self.box) if side >= self.shape[axis]):
            values = asarray(values.sum(spanned, keepdims=True))
        for axis, ((start, stop), side) in enumerate(zip(region, self.box, strict=True)):
            if side == 1 or values.shape[axis] == 1:
                continue
            if start % side or stop % side:
                edges = np.arange(start // side * side, stop, side)
                values = np.add.reduceat(values, np.maximum(edges - start, 0), axis)
            else:  # several times as fast
                blocks = (*values.shape[:axis], -1, side, *values.shape[axis + 1 :])
                values = values.reshape(*blocks).sum(axis + 1)
        spans = zip(region, self.box, strict=True)
        totals[tuple(slice(start // side, -(-stop // side)) for (start, stop), side in spans)] += values

    def subscript(self, cell: int) -> str:
        """Of one cell, as in `[3, :]`. Nothing for the whole."""
        sides = zip(map(int, np.unravel_index(cell, self.cells)), self.box, self.shape, strict=True)
        region = tuple((index * side, min((index + 1) * side, size)) for index, side, size in sides)
        return subscript(region, self.shape) if self.box != self.shape else ""


@lru_cache(256)
def partitions(shape: Shape) -> list[Partition]:
    """The whole output first."""
    ones = (1,) * len(shape)
    side = _TILE if math.prod(shape[-2:-1]) >= _TILE else _TILE**2 // math.prod(shape[-2:-1])
    boxes = {
        "row": (*ones[:-1], *shape[-1:]),
        "column": (*shape[:-1], *ones[-1:]),
        "tile": tuple(map(min, (*ones, _TILE, side)[2:], shape)),
        "channel": (*shape[:1], *ones[1:2], *shape[2:]),
    }
    found = {shape: "whole"}
    for name, box in boxes.items():
        if math.prod(box) >= LEAST_PART:
            found.setdefault(box, name)
    return [Partition(name, box, shape) for box, name in found.items()]


class Pool:
    """Sums over an output, and over its rows, columns, tiles and channels: `totals` of each partition."""

    def __init__(self, shape: Shape) -> None:
        self.partitions = partitions(shape)
        self.totals = [np.zeros(each.cells) for each in self.partitions]

    def add(self, values: Array, region: Region) -> None:
        for index, partition in enumerate(self.partitions):
            self.totals[index] = np.asarray(self.totals[index], like=asarray(values))  # on their device
            partition.add(self.totals[index], values, region)

    @property
    def whole(self) -> float:
        return float(self.totals[0].sum())


@dataclass
class Direction:
    """The errors' products with one array: the exact value, its change from an input, or an input."""

    kind: str  # "slope", "update" or "term", in that order
    name: str = ""  # of the input
    array: Array | None = None
    squares: float = 0
    kernel: float = 0
    simulated: list[float] = field(default_factory=list)  # of each run
    running: Array = field(default_factory=lambda: np.zeros(2))  # before and after this run's last rounding

    def within(self, region: Region, exact: Array) -> Array:
        if self.array is None:
            return exact
        given = cut(self.array, region).astype(np.float64)
        return np.where(np.isfinite(given), exact - given if self.kind == "update" else given, 0)


class PooledErrors:
    """Of one output: the kernel's, and the simulated ones so far.

    An element of which the first run knows nothing is left out of both. In a later run it is infinite.
    """

    def __init__(
        self, got: Array, arithmetic: Arithmetic, shared: float, directions: list[Direction], quietest: float
    ) -> None:
        self.quietest = quietest  # the least share of the usual part's error that any part is held to
        self.directions = directions
        self.got, self.arithmetic, self.format = got, arithmetic, FLOATS[got.dtype.name]
        self.shared = shared  # a relative error that every element may have
        self.exact, self.kernel, self.last_rounding = Pool(got.shape), Pool(got.shape), Pool(got.shape)
        self.left_out, self.count_left_out = np.broadcast_to(False, got.shape), 0
        self.runs = 0
        # Over the runs: each cell's squared error and its square, summed.
        self.first_moment, self.second_moment = Pool(got.shape), Pool(got.shape)
        self._run = Pool(got.shape)

    def add(self, ball: Ball, region: Region) -> None:
        """One tile of the run. The first run also takes the kernel's own error."""
        numbers, is_first = ball.numbers, not self.runs
        if is_first:
            self._leave_out(asarray(~(ball.size + np.abs(ball.errors) < self.format.largest / 2)), region)

        def kept(values: Array) -> Array:
            return np.where(cut(self.left_out, region), 0, values) if self.count_left_out else values

        exact, error = kept(numbers.lower(ball.value)), kept(ball.errors)
        rounded = self.format.round(exact + error) - exact
        self._run.add(error**2, region)
        if is_first:
            own = kept(numbers.lower(numbers.lift(cut(self.got, region)) - ball.value))
            last = rounding_error(self.arithmetic, self.format, np.abs(exact), in_range=True)
            self.exact.add(exact**2, region)
            self.last_rounding.add(last**2 / 3, region)
            self.kernel.add(np.where(np.isnan(own), np.inf, own**2), region)
        for direction in self.directions:
            along = direction.within(region, exact)
            direction.running += [np.vdot(error, along), np.vdot(rounded, along)]
            if is_first:
                direction.squares += float(np.vdot(along, along))
                direction.kernel += float(np.vdot(own, along))

    def _leave_out(self, elements: Array, region: Region) -> None:
        if elements.any():
            if not self.count_left_out:
                self.left_out = np.zeros(self.got.shape, bool, like=elements)
            self.left_out[tuple(slice(*span) for span in region)] = elements
            self.count_left_out += int(elements.sum())

    def end_run(self) -> None:
        first, second = self.first_moment.totals, self.second_moment.totals
        for index, squares in enumerate(self._run.totals):  # not in place, since they may be on a device
            first[index], second[index] = first[index] + squares, second[index] + squares**2
        for direction in self.directions:
            # Nearly equal numbers all round the same way, which can make a slope, or by chance hide one.
            products, direction.running = np.abs(direction.running), np.zeros(2)
            direction.simulated.append(products.max() if direction.kind == "slope" else products[0])
        self.runs, self._run = self.runs + 1, Pool(self.got.shape)


class Runs:
    """Its draws come from the case's own numbers, so that a token and a case file replay alike."""

    def __init__(self, case: Case, formulas: Mapping[str, Bounded]) -> None:
        self._formulas, self.count, self.work = formulas, 0, 0
        self._nodes = nodes_of([*formulas.values()])
        self._seed = [zlib.crc32(each.flat[:64].tobytes()) for each in list(case.tensors.values())[:8]]

    def run(self, wanted: Mapping[str, PooledErrors]) -> None:
        """One more run of those outputs."""
        random = np.random.default_rng([self.count, *self._seed])
        draws = random.random((len(self._nodes), len(Chance._fields))).tolist()
        chances = dict(zip(self._nodes, map(Chance._make, draws), strict=True))
        self.work += pooled(self._formulas, wanted, partial(Simulation, chances=chances))
        self.count += 1


@np.errstate(all="ignore")
def pooled(formulas: Mapping[str, Bounded], wanted: Mapping[str, PooledErrors], reading: Reading) -> int:
    """Adds one reading of those outputs to their errors, and gives the operations that it took."""
    nodes, outputs = [formulas[name].node for name in wanted], list(wanted.values())
    evaluation = Evaluation(screen_for(nodes[0].arithmetic), nodes, reading)
    for position, region, ball in evaluation.pieces():
        outputs[position].add(ball, region)
    for each in outputs:
        each.end_run()
    return evaluation.work
