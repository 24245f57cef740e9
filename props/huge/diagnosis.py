"""Why a huge output is wrong: indexing, accuracy lost in a long sum, or something else about its size."""

import itertools
import math
import operator
from collections.abc import Iterator
from dataclasses import replace
from functools import reduce
from typing import NamedTuple

import numpy as np
from torch import Tensor

from ulpcheck.oracles.contracts import LOOSE, Contract
from ulpcheck.oracles.formats import Array, Shape
from ulpcheck.props.cases import dtypes
from ulpcheck.props.huge import sweeps
from ulpcheck.props.huge.case import HugeCase
from ulpcheck.props.huge.periods import Line, Lines
from ulpcheck.props.verdicts.scores import Tile, measured

# An error of this many bounds is not the same rounding done in another order.
GROSS = 8


class Diagnosis(NamedTuple):
    message: str
    kind: str  # as for a Result
    offset: int | None = None


class Output:
    """A huge output, read back into tables. `worst` has each class's element that is furthest from exact."""

    @np.errstate(all="ignore")
    def __init__(self, case: HugeCase, name: str, tensor: Tensor, contract: Contract) -> None:
        self.case, self.name, self.tensor = case, name, tensor.detach()
        low, high = sweeps.extremes(tensor, case.lines)
        self.worst, self.lines = low, case.lines.of_table(low.shape)
        self.counts = reduce(np.multiply.outer, [line.counts for line in self.lines], np.array(1))
        self._first = dtypes.to_numpy(sweeps.firsts(self.tensor, case.lines))
        gaps = np.abs(high.astype(np.float64) - low.astype(np.float64))
        self._spread = np.where(low == high, 0, np.where(np.isnan(gaps), np.inf, gaps))
        if self._spread.any():
            is_lower = self._measured(low, contract).error >= self._measured(high, contract).error
            self.worst = np.where(is_lower, low, high)

    def index(self, entry: tuple[int, ...]) -> list[int]:
        """Of the first element that an entry of its table stands for."""
        return [int(line.firsts[each]) for line, each in zip(self.lines, entry, strict=True)]

    @np.errstate(all="ignore")
    def onset(self, contract: Contract, is_wrong: bool) -> Diagnosis | None:
        """Where equal inputs begin to give outputs far apart, if they do. It takes a pass or two.

        `is_wrong` if the user's contract rejects the output. If it does not, its bound may be much wider than
        this `contract`'s, and only a difference as large as the values themselves counts.
        """
        tile = self._measured(self.worst, contract)
        exact, bound = tile.ball.numbers.lower(tile.ball.value), tile.bound
        size, onsets = np.fmax(np.abs(exact), np.nanmedian(np.abs(exact))), []
        slack = GROSS * bound if is_wrong else np.fmax(GROSS * bound, size / 4)
        # If a row's statistics are wrong then so is all of it, and only its own beginning shows what changes.
        for centre in (exact, self._first.astype(np.float64)):
            watched = (self._spread > 2 * slack) & np.isfinite(centre)
            if not (watched & (self.counts > 1)).any():
                continue
            # A mark has no twin to differ from, but it is often the first to go wrong.
            watched |= (self.counts == 1) & (np.abs(self.worst.astype(np.float64) - centre) > 2 * slack)
            low, high = centre - slack, centre + slack
            spans = sorted(sweeps.strays(self.tensor, self.case.lines, low, high, watched))
            if 0 < (strays := sum(count for *_, count in spans)) < self.counts[watched].sum():
                # A write that wraps also spoils the start, so it is the longest right stretch that counts.
                reached = [-1, *itertools.accumulate((last for _, last, _ in spans), max)]
                onsets += [(x[0] - end, x[0], strays) for x, end in zip(spans, reached, strict=False)]
                if max(onsets)[0] > self.tensor.numel() // 16:
                    break
        return self._from_onset(*max(onsets)[1:]) if onsets else None

    def misreading(self, contract: Contract) -> Diagnosis | None:
        """A lost or misread part of a long axis that accounts for a large error, and for all of it."""
        case, ratio = self.case, self._measured(self._first, contract).ratio
        for length, line, what, position in _misreadings(case) if ratio.max() > 4 * GROSS else ():
            misread = replace(case, lines=Lines(case.lines | {length: line}))
            live = np.ix_(*((line if each.length == length else each).counts > 0 for each in self.lines))
            if ratio[live].max() > 4 * GROSS:
                left = self._measured(self._first, contract, misread)
                if left.ratio[live].max() <= 1 and np.isfinite(left.bound[live]).all():
                    what = f"{self.name} is what it would be if {what}"
                    return self._indexing(what, [position], (length,))
        return None

    def otherwise(self, contract: Contract) -> Diagnosis:
        """For an output that is wrong only at this size, though nothing that it holds is out of place."""
        halved = contract.replace(accumulator=LOOSE.accumulator, intermediates=LOOSE.intermediates)
        wrong = np.argwhere(self._measured(self.worst, halved.replace(sum_depth="tree")).ratio > GROSS)
        if len(wrong) and (wrong >= np.array([line.period for line in self.lines])).any(1).all():
            index = self.index(wrong[0])
            what = f"{self.name} is wrong only at the last position of an axis or at powers of two, first at"
            return self._indexing(f"{what} {index}", index, self.tensor.shape)
        if self._measured(self.worst, halved.replace(sum_depth="any")).ratio.max() <= 1:
            return Diagnosis("rounding in a long sum can explain it, and no lost position does", "accuracy")
        return Diagnosis("the same values pass in a small tensor, and no lost position explains it", "size")

    @np.errstate(all="ignore")
    def _measured(self, got: Array, contract: Contract, case: HugeCase | None = None) -> Tile:
        formula = (case or self.case).expected(contract)[self.name]
        return measured(got, formula.evaluate(), formula.arithmetic)

    def _from_onset(self, offset: int, strays: int) -> Diagnosis:
        """`offset` is in its own memory."""
        index, strides = [0] * self.tensor.ndim, self.tensor.stride()
        for axis in sorted(range(len(index)), key=lambda axis: -strides[axis]):
            if self.tensor.shape[axis] > 1 and strides[axis]:
                index[axis], offset = divmod(offset, strides[axis])
        what = f"equal inputs give different results in {strays:,} elements"
        return self._indexing(f"{what}: {self.name} goes wrong at {index}", index, self.tensor.shape)

    def _indexing(self, what: str, index: list[int], shape: Shape) -> Diagnosis:
        """Says where in the first tensor that element of a tensor of that `shape` comes from."""
        own, strides = self.case.source.shape, self.case.strides(self.case.first)
        if shape != own:
            strides = tuple(dict(zip(own, strides, strict=True)).get(length, 0) for length in shape)
        offset, elements = sum(map(operator.mul, index, strides)), math.prod(own)
        stride = max((each for each, length in zip(strides, shape, strict=True) if length > 1), default=1)
        where, power = f"offset {offset:,}", round(math.log2(max(offset, 1)))
        # A row may straddle the power of two, and the next few may be right by chance or be ignored.
        if abs(offset - 2**power) <= min(max(3 * stride, 16), 2**power / 8):
            where += f" ({'' if offset == 2**power else 'about '}2^{power})"
        kept = [n for n in range(elements.bit_length()) if 0 <= offset - elements % 2**n < max(stride, 2)]
        note = f", which is {elements:,} kept in {kept[-1]} bits" if kept and 2 ** kept[-1] > offset else ""
        return Diagnosis(f"{what}; that is {where} of {self.case.first}{note}", "indexing", offset)


def _misreadings(case: HugeCase) -> Iterator[tuple[int, Line, str, int]]:
    """A long axis's length; the axis as a faulty kernel sees it; that in words; and where it goes wrong."""
    for length, line in case.lines.items():
        axis = case.source.shape.index(length)
        for mark in reversed(line.marks):
            yield length, replace(line, horizon=mark), f"axis {axis} were misread from index {mark:,}", mark
        cuts = {mark: f"axis {axis} ended at {mark:,}, and not at {length:,}" for mark in line.marks}
        for bits in range(max(length.bit_length() - 3, 1), length.bit_length()):
            cuts[length % 2**bits] = f"the length {length:,} of axis {axis} were kept in {bits} bits"
        for cut, what in sorted(cuts.items(), key=lambda each: "bits" not in each[1]):
            if cut > 1:
                yield length, replace(line, length=cut), what, cut
