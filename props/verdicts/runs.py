"""Simulated runs of a case's formula, each pooled as the kernel's own error is."""

import zlib
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from functools import partial

import numpy as np

from ulpcheck.oracles.arithmetic import Arithmetic
from ulpcheck.oracles.arrays import asarray
from ulpcheck.oracles.bounded import Bounded
from ulpcheck.oracles.engine.ball import Ball
from ulpcheck.oracles.engine.chance import Chance
from ulpcheck.oracles.engine.numbers import Evaluator, screen_for
from ulpcheck.oracles.engine.readings import Values
from ulpcheck.oracles.engine.regions import Region, cut
from ulpcheck.oracles.engine.simulation import Simulation
from ulpcheck.oracles.engine.tiling import Evaluation
from ulpcheck.oracles.formats import FLOATS, Array
from ulpcheck.oracles.parts.rewriting import nodes_of
from ulpcheck.oracles.rules.rounding import rounding_error
from ulpcheck.props.cases.case import Case
from ulpcheck.props.verdicts.pools import Pool

Reading = Callable[[Evaluator], Values]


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
