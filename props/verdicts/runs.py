"""Simulated runs of a case's formula, each pooled as the kernel's own error is."""

import zlib
from collections.abc import Iterator, Mapping
from functools import partial

import numpy as np

from ulpcheck.oracles.arithmetic import Arithmetic
from ulpcheck.oracles.bounded import Bounded
from ulpcheck.oracles.engine.ball import Ball
from ulpcheck.oracles.engine.chance import Chance
from ulpcheck.oracles.engine.graph import in_order
from ulpcheck.oracles.engine.numbers import screen_for
from ulpcheck.oracles.engine.regions import Region, cut
from ulpcheck.oracles.engine.simulation import Simulation
from ulpcheck.oracles.engine.tiling import Evaluation
from ulpcheck.oracles.formats import FLOATS, Array
from ulpcheck.oracles.rules.rounding import rounding_error
from ulpcheck.props.cases.case import Case
from ulpcheck.props.verdicts.pools import Pool


class Errors:
    """Of one output: the kernel's, and the simulated ones so far.

    An element of which the first run knows nothing is left out of both. In a later run it is infinite.
    """

    def __init__(self, got: Array, arithmetic: Arithmetic, shared: float) -> None:
        self.got, self.arithmetic, self.format = got, arithmetic, FLOATS[got.dtype.name]
        self.shared = shared  # a relative error that every element may have
        self.exact, self.kernel, self.last_rounding = Pool(got.shape), Pool(got.shape), Pool(got.shape)
        self.along_exact = 0.0  # the sum of the kernel's error times the exact value
        self.left_out: dict[Region, Array] = {}
        self.runs = 0
        # Over the runs: each cell's squared error and its square, summed; and each run's `along_exact`.
        self.first_moment, self.second_moment = Pool(got.shape), Pool(got.shape)
        self.simulated_along: list[float] = []
        self._run, self._along = Pool(got.shape), np.zeros(2)

    def add(self, ball: Ball, region: Region) -> None:
        exact, error = ball.numbers.lower(ball.value), ball.errors
        if not self.runs:
            is_known = ball.size + np.abs(error) < self.format.largest / 2
            if not is_known.all():
                self.left_out[region] = ~is_known

        def kept(values: Array) -> Array:
            return np.where(self.left_out[region], 0, values) if region in self.left_out else values

        exact, error = kept(exact), kept(error)
        if not self.runs:
            own = kept(ball.numbers.lower(ball.numbers.lift(cut(self.got, region)) - ball.value))
            self.exact.add(exact**2, region)
            self.kernel.add(np.where(np.isnan(own), np.inf, own**2), region)
            last = rounding_error(self.arithmetic, self.format, np.abs(exact), in_range=True)
            self.last_rounding.add(last**2 / 3, region)
            self.along_exact += float(np.vdot(own, exact))
        self._run.add(error**2, region)
        # Nearly equal numbers all round the same way, which can make a slope, or by chance hide one.
        self._along += [np.vdot(error, exact), np.vdot(self.format.round(exact + error) - exact, exact)]

    def end_run(self) -> None:
        moments = zip(self.first_moment.totals, self.second_moment.totals, self._run.totals, strict=True)
        for first, second, squares in moments:
            first += squares
            second += squares**2
        self.simulated_along.append(float(np.abs(self._along).max()))
        self.runs, self._run, self._along = self.runs + 1, Pool(self.got.shape), np.zeros(2)


class Runs:
    """Its draws come from the case's own numbers, so that a token and a case file replay alike."""

    def __init__(self, case: Case, formulas: Mapping[str, Bounded]) -> None:
        self._formulas, self.count, self.work = formulas, 0, 0
        self._nodes = in_order([each.node for each in formulas.values()], lambda node: node.operands)
        self._seed = [zlib.crc32(each.flat[:64].tobytes()) for each in list(case.tensors.values())[:8]]

    def run(self, wanted: Mapping[str, Errors]) -> None:
        outputs = list(wanted.values())
        with np.errstate(all="ignore"):
            for position, region, ball in self.pieces(list(wanted)):
                outputs[position].add(ball, region)
            for each in outputs:
                each.end_run()

    def pieces(self, names: list[str]) -> Iterator[tuple[int, Region, Ball]]:
        """One more run of those outputs."""
        draws = np.random.default_rng([self.count, *self._seed]).random(
            (len(self._nodes), len(Chance._fields))
        )
        chances = dict(zip(self._nodes, map(Chance._make, draws.tolist()), strict=True))
        nodes = [self._formulas[name].node for name in names]
        evaluation = Evaluation(screen_for(nodes[0].arithmetic), nodes, partial(Simulation, chances=chances))
        yield from evaluation.pieces()
        self.count, self.work = self.count + 1, self.work + evaluation.work
