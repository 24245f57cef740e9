"""Simulated runs of a case's formula, each pooled as the kernel's own error is."""

import zlib
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from functools import partial
from typing import NamedTuple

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


@dataclass
class Direction:
    """The errors' products with one array: the exact value, its change from an input, or an input."""

    kind: str  # "slope", "update" or "term", in that order
    name: str = ""  # of the input
    array: Array | None = None
    squares: float = 0
    kernel: float = 0
    simulated: list[float] = field(default_factory=list)  # of each run

    def within(self, region: Region, exact: Array) -> Array:
        if self.array is None:
            return exact
        given = cut(self.array, region).astype(np.float64)
        return np.where(np.isfinite(given), exact - given if self.kind == "update" else given, 0)


class _Tile(NamedTuple):
    exact: Array
    errors: list[Array]  # of the run, before and after its last rounding
    squares: dict[Pool, list[Array]]  # folded for each partition
    own: Array | None  # the kernel's error, in the first run
    left_out: Array | None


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
        self._run, self._products = Pool(got.shape), np.zeros((len(directions), 2))

    def measured(self, ball: Ball, got: Array, left_out: Array) -> _Tile:
        numbers, has_gaps = ball.numbers, self.count_left_out > 0
        if not self.runs:
            left_out = ~(ball.size + np.abs(ball.errors) < self.format.largest / 2)
            has_gaps = bool(left_out.any())

        def kept(values: Array) -> Array:
            return np.where(left_out, 0, values) if has_gaps else values

        exact, error, own = kept(numbers.lower(ball.value)), kept(ball.errors), None
        squares = {self._run: error**2}
        if not self.runs:
            own = kept(numbers.lower(numbers.lift(got) - ball.value))
            last = rounding_error(self.arithmetic, self.format, np.abs(exact), in_range=True)
            squares |= {self.exact: exact**2, self.last_rounding: last**2 / 3}
            squares[self.kernel] = np.where(np.isnan(own), np.inf, own**2)
        folded = {pool: pool.folded(each) for pool, each in squares.items()}
        errors = [error, self.format.round(exact + error) - exact]
        return _Tile(exact, errors, folded, own, left_out if has_gaps and not self.runs else None)

    def add(self, tile: _Tile, region: Region) -> None:
        for pool, squares in tile.squares.items():
            pool.add(squares, region)
        for direction, products in zip(self.directions, self._products, strict=True):
            along = direction.within(region, tile.exact)
            products += [np.vdot(each, along) for each in tile.errors]
            if tile.own is not None:
                direction.squares += float(np.vdot(along, along))
                direction.kernel += float(np.vdot(tile.own, along))
        if tile.left_out is not None:
            if not self.count_left_out:
                self.left_out = np.zeros(self.got.shape, bool, like=asarray(tile.left_out))
            self.left_out[tuple(slice(*span) for span in region)] = tile.left_out
            self.count_left_out += int(tile.left_out.sum())

    def end_run(self) -> None:
        for index, squares in enumerate(self._run.totals):  # not in place, since they may be on a device
            first, second = self.first_moment.totals, self.second_moment.totals
            first[index], second[index] = first[index] + squares, second[index] + squares**2
        for direction, products in zip(self.directions, np.abs(self._products), strict=True):
            # Nearly equal numbers all round the same way, which can make a slope, or by chance hide one.
            direction.simulated.append(products.max() if direction.kind == "slope" else products[0])
        self.runs, self._run, self._products = (
            self.runs + 1,
            Pool(self.got.shape),
            np.zeros_like(self._products),
        )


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
