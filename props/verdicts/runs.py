"""Simulated runs of a case's formula, each pooled as the kernel's own error is."""

import zlib
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from ulpcheck.oracles.arithmetic import Arithmetic
from ulpcheck.oracles.arrays import asarray
from ulpcheck.oracles.bounded import Bounded
from ulpcheck.oracles.engine.ball import Ball
from ulpcheck.oracles.engine.chance import Chance
from ulpcheck.oracles.engine.graph import in_order
from ulpcheck.oracles.engine.numbers import Evaluator, screen_for
from ulpcheck.oracles.engine.readings import Values
from ulpcheck.oracles.engine.regions import Region, cut
from ulpcheck.oracles.engine.simulation import Simulation
from ulpcheck.oracles.engine.tiling import Evaluation
from ulpcheck.oracles.formats import FLOATS, Array
from ulpcheck.oracles.rules.rounding import rounding_error
from ulpcheck.props.cases.case import Case
from ulpcheck.props.verdicts.pools import Pool


class _OfTheKernel(NamedTuple):
    """What the first run finds besides. The lists are squares, folded for each partition."""

    left_out: Array | None
    exact: list[Array]
    error: list[Array]
    last_rounding: list[Array]
    along_exact: Array


class _OfARun(NamedTuple):
    error: list[Array]
    along_exact: list[Any]
    kernel: _OfTheKernel | None
    tiles: list[Array]  # of an update: the exact value, the run's error, and in the first run the kernel's


@dataclass
class Direction:
    """The errors' products with one array: an update, which is the exact value less `array`, or an input."""

    name: str
    array: Array
    is_update: bool
    squares: float = 0
    kernel: float = 0
    simulated: list[float] = field(default_factory=lambda: [0.0])  # of each run, the last still being added

    def add(self, region: Region, exact: Array, error: Array, own: Array | None = None) -> None:
        given = cut(self.array, region).astype(np.float64)
        along = np.where(np.isfinite(given), exact - given if self.is_update else given, 0)
        self.simulated[-1] += float(np.vdot(error, along))
        if own is not None:
            self.squares += float(np.vdot(along, along))
            self.kernel += float(np.vdot(own, along))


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
        self.along_exact = 0.0  # the sum of the kernel's error times the exact value
        self.left_out, self.count_left_out = np.broadcast_to(False, got.shape), 0
        self.runs = 0
        # Over the runs: each cell's squared error and its square, summed; and each run's `along_exact`.
        self.first_moment, self.second_moment = Pool(got.shape), Pool(got.shape)
        self.simulated_along: list[float] = []
        self._run, self._along = Pool(got.shape), np.zeros(2)

    def measured(self, ball: Ball, got: Array, left_out: Array) -> _OfARun:
        """Of one tile."""
        numbers, folded = ball.numbers, self._run.folded
        exact, error, has_gaps = numbers.lower(ball.value), ball.errors, self.count_left_out > 0
        if not self.runs:
            left_out = ~(ball.size + np.abs(error) < self.format.largest / 2)
            has_gaps = bool(left_out.any())

        def kept(values: Array) -> Array:
            return np.where(left_out, 0, values) if has_gaps else values

        exact, error, kernel = kept(exact), kept(error), None
        tiles = [exact, error]
        if not self.runs:
            own = kept(numbers.lower(numbers.lift(got) - ball.value))
            last = rounding_error(self.arithmetic, self.format, np.abs(exact), in_range=True)
            squares = map(folded, [exact**2, np.where(np.isnan(own), np.inf, own**2), last**2 / 3])
            kernel = _OfTheKernel(left_out if has_gaps else None, *squares, np.vdot(own, exact))  # type: ignore[call-arg,arg-type]
            tiles.append(own)
        # Nearly equal numbers all round the same way, which can make a slope, or by chance hide one.
        along = [np.vdot(error, exact), np.vdot(self.format.round(exact + error) - exact, exact)]
        return _OfARun(folded(error**2), along, kernel, tiles if self.directions else [])

    def add(self, found: _OfARun, region: Region) -> None:
        self._run.add(found.error, region)
        self._along += found.along_exact
        for direction in self.directions:
            direction.add(region, *found.tiles)
        if not (kernel := found.kernel):
            return
        self.exact.add(kernel.exact, region)
        self.kernel.add(kernel.error, region)
        self.last_rounding.add(kernel.last_rounding, region)
        self.along_exact += float(kernel.along_exact)
        if kernel.left_out is not None:
            if not self.count_left_out:
                self.left_out = np.zeros(self.got.shape, bool, like=asarray(kernel.left_out))
            self.left_out[tuple(slice(*span) for span in region)] = kernel.left_out
            self.count_left_out += int(kernel.left_out.sum())

    def end_run(self) -> None:
        for index, squares in enumerate(self._run.totals):  # not in place, since they may be on a device
            first, second = self.first_moment.totals, self.second_moment.totals
            first[index], second[index] = first[index] + squares, second[index] + squares**2
        for direction in self.directions:
            direction.simulated.append(0.0)
        self.simulated_along.append(float(np.abs(self._along).max()))
        self.runs, self._run, self._along = self.runs + 1, Pool(self.got.shape), np.zeros(2)


class Runs:
    """Its draws come from the case's own numbers, so that a token and a case file replay alike."""

    def __init__(self, case: Case, formulas: Mapping[str, Bounded]) -> None:
        self._formulas, self.count, self.work = formulas, 0, 0
        self._nodes = in_order([each.node for each in formulas.values()], lambda node: node.operands)
        self._seed = [zlib.crc32(each.flat[:64].tobytes()) for each in list(case.tensors.values())[:8]]

    def run(self, wanted: Mapping[str, PooledErrors]) -> None:
        """One more run of those outputs."""
        draws = np.random.default_rng([self.count, *self._seed]).random(
            (len(self._nodes), len(Chance._fields))
        )
        chances = dict(zip(self._nodes, map(Chance._make, draws.tolist()), strict=True))
        self.work += pooled(self._formulas, wanted, partial(Simulation, chances=chances))
        self.count += 1


def pooled(
    formulas: Mapping[str, Bounded],
    wanted: Mapping[str, PooledErrors],
    reading: Callable[[Evaluator], Values],
) -> int:
    """Adds one reading of those outputs to their errors, and gives the operations that it took."""
    nodes, outputs = [formulas[name].node for name in wanted], list(wanted.values())
    evaluation = Evaluation(screen_for(nodes[0].arithmetic), nodes, reading)
    with np.errstate(all="ignore"):
        for position, region, found in evaluation.digests(
            lambda position, *tile: outputs[position].measured(*tile),
            [each.got for each in outputs],
            [each.left_out for each in outputs],
        ):
            outputs[position].add(found, region)
        for each in outputs:
            each.end_run()
    return evaluation.work
