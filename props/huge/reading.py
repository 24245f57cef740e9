"""Judging one huge output through its tables, and finding where it goes astray."""

import itertools
from dataclasses import dataclass
from functools import cached_property, reduce
from typing import NamedTuple

import numpy as np
from torch import Tensor

from ulpcheck.oracles.bounded import Bounded
from ulpcheck.oracles.formats import Array
from ulpcheck.props.cases import dtypes
from ulpcheck.props.huge import sweeps
from ulpcheck.props.huge.case import HugeCase
from ulpcheck.props.verdicts.scores import measure

# An error of this many bounds is not the same rounding done in another order.
GROSS = 8


class Onset(NamedTuple):
    """Where the longest stretch of right elements ends, and how many are astray in all."""

    offset: int
    position: tuple[int, ...]
    strays: int


@dataclass
class Reading:
    """What is kept of a huge output. `worst` is the table of each class's element furthest from exact."""

    worst: Array
    first: Array
    spread: Array  # how far apart each class's elements are; infinite if any is NaN
    onset: Onset | None = None


class Exact:
    """An output's exact table and bound."""

    def __init__(self, formula: Bounded) -> None:
        self._formula = formula
        self._ball = formula.evaluate()

    @cached_property
    def value(self) -> Array:
        return self._ball.numbers.lower(self._ball.value)

    def measure(self, got: Array) -> tuple[Array, Array, Array]:
        """Each element's error, bound and their ratio."""
        with np.errstate(all="ignore"):
            return measure(got, self._ball, self._formula.arithmetic)


def read(case: HugeCase, tensor: Tensor, formula: Bounded) -> Reading:
    low, high = sweeps.extremes(tensor, case.lines)
    if np.array_equal(dtypes.bits(low), dtypes.bits(high)) and not np.isnan(low).any():
        return Reading(low, low, np.zeros(low.shape))
    exact = Exact(formula)
    worst = np.where(exact.measure(low)[0] >= exact.measure(high)[0], low, high)
    with np.errstate(all="ignore"):
        spread = np.where(low == high, 0, np.abs(high.astype(np.float64) - low.astype(np.float64)))
    return Reading(worst, sweeps.firsts(tensor, case.lines), np.where(np.isnan(spread), np.inf, spread))


def onset(case: HugeCase, tensor: Tensor, reading: Reading, exact: Exact, is_wrong: bool) -> Onset | None:
    """Where equal inputs begin to give outputs far apart, if they do. It takes a pass or two.

    `is_wrong` if the contract itself rejects the output. If it does not, its bound may be much wider than
    `exact`'s, and only a difference as large as the values themselves counts.
    """
    bound, size = exact.measure(reading.worst)[1], np.abs(exact.value)
    slack = GROSS * bound if is_wrong else np.fmax(GROSS * bound, np.fmax(size, np.nanmedian(size)) / 4)
    counts = reduce(np.multiply.outer, [line.counts for line in case.lines_of(size.shape)], np.array(1))
    found: list[tuple[int, Onset]] = []
    # If a row's statistics are wrong then so is all of it, and only its own beginning shows what changes.
    for centre in (exact.value, reading.first.astype(np.float64)):
        watched = (reading.spread > 2 * slack) & np.isfinite(centre)
        if not (watched & (counts > 1)).any():
            continue
        # A mark has no twin to differ from, but it is often the first to go wrong.
        watched |= (counts == 1) & (np.abs(reading.worst.astype(np.float64) - centre) > 2 * slack)
        strays = sweeps.strays(tensor, case.lines, centre - slack, centre + slack, watched)
        if 0 < strays.number < int(counts[watched].sum()):
            gap, offset = _longest_gap(strays.spans)
            found.append((gap, Onset(offset, _index(tensor, offset), strays.number)))
            if gap > tensor.numel() // 16:
                break
    return max(found)[1] if found else None


def _longest_gap(spans: list[tuple[int, int]]) -> tuple[int, int]:
    """Its length and its end. A write that wraps also spoils the start, which is not the place to name."""
    starts, stops = zip(*sorted(spans), strict=True)
    reached = [-1, *itertools.accumulate(stops, max)]
    return max((start - stop, start) for start, stop in zip(starts, reached, strict=False))


def _index(tensor: Tensor, offset: int) -> tuple[int, ...]:
    index = [0] * tensor.ndim
    for axis in sorted(range(tensor.ndim), key=lambda axis: -tensor.stride()[axis]):
        if tensor.shape[axis] > 1 and tensor.stride(axis):
            index[axis], offset = divmod(offset, tensor.stride(axis))
    return tuple(index)
