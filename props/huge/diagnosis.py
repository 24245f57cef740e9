"""Why a huge output is wrong: indexing, accuracy lost in a long sum, or a fault that needs no size."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from ulpcheck.oracles.contracts import LOOSE, Contract
from ulpcheck.props.huge.case import HugeCase
from ulpcheck.props.huge.periods import Line
from ulpcheck.props.huge.reading import GROSS, Exact, Onset, Reading


class Diagnosis(NamedTuple):
    kind: str  # "indexing", "accuracy", "any size" or "size"
    message: str
    offset: int | None = None  # in the first tensor's memory, in elements


def indexing(case: HugeCase, name: str, reading: Reading, contracts: Sequence[Contract]) -> Diagnosis | None:
    """Evidence that no order of summation explains, by the bounds of any of the `contracts`."""
    if reading.onset:
        return _from_onset(case, name, reading.onset, reading.worst.shape)
    return next(
        filter(None, (_misread(case, name, reading, each) for each in dict.fromkeys(contracts))), None
    )


def _misread(case: HugeCase, name: str, reading: Reading, tight: Contract) -> Diagnosis | None:
    ratio = Exact(case.expected(tight)[name]).measure(reading.first)[2]
    for length, line, what, position in _misreadings(case) if ratio.max() > 4 * GROSS else ():
        misread = replace(case, lines={**case.lines, length: line})
        live = np.ix_(*(each.counts > 0 for each in misread.lines_of(ratio.shape))) if ratio.ndim else ()
        # The fault must account for a large error, and for all of it.
        if ratio[live].max() > 4 * GROSS:
            _, bound, remaining = Exact(misread.expected(tight)[name]).measure(reading.first)
            if remaining[live].max() <= 1 and np.isfinite(bound[live]).all():
                stride = _stride(case, length)
                where = f"offset {_offset(position * stride, stride)} of {case.first}"
                message = f"{name} is what it would be if {what}: from {where} on"
                return Diagnosis("indexing", message, position * stride)
    return None


def otherwise(case: HugeCase, name: str, reading: Reading, contract: Contract) -> Diagnosis:
    """For an output that is wrong only at this size, though nothing that it holds is out of place."""
    halved = contract.replace(accumulator=LOOSE.accumulator, intermediates=LOOSE.intermediates)
    ratio = Exact(case.expected(halved.replace(sum_depth="tree"))[name]).measure(reading.worst)[2]
    lines, wrong = case.lines_of(ratio.shape), np.argwhere(ratio > GROSS)
    is_marked = wrong >= np.array([line.period for line in lines])
    if len(wrong) and is_marked.any(1).all():
        index = tuple(int(line.firsts[each]) for line, each in zip(lines, wrong[0], strict=True))
        offset, stride = _input_offset(case, index, ratio.shape)
        message = f"{name} is wrong only at the last position of an axis or at powers of two, first at "
        return Diagnosis("indexing", f"{message}{list(index)}: offset {_offset(offset, stride)}", offset)
    if Exact(case.expected(halved.replace(sum_depth="any"))[name]).measure(reading.worst)[2].max() <= 1:
        return Diagnosis("accuracy", "rounding in a long sum can explain it, and no lost position does")
    return Diagnosis("size", "the same values pass in a small tensor, and no lost position explains it")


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


def _from_onset(case: HugeCase, name: str, onset: Onset, table: tuple[int, ...]) -> Diagnosis:
    offset, stride = _input_offset(case, onset.position, table)
    elements = math.prod(case.source.shape)
    kept = [
        bits for bits in range(elements.bit_length()) if 0 <= offset - elements % 2**bits < max(stride, 2)
    ]
    note = f", which is {elements:,} kept in {kept[-1]} bits" if kept and 2 ** kept[-1] > offset else ""
    message = (
        f"equal inputs give different results: {name} goes wrong at {list(onset.position)}, "
        f"offset {_offset(offset, stride)} of {case.first}{note}; {onset.strays:,} elements are astray"
    )
    return Diagnosis("indexing", message, offset)


def _input_offset(case: HugeCase, index: tuple[int, ...], table: tuple[int, ...]) -> tuple[int, int]:
    """Where in the first tensor an output's element comes from, and the longest stride on the way there."""
    shape = case.full(table)
    same = shape == case.source.shape
    strides = case.strides(case.first) if same else [_stride(case, length) for length in shape]
    moved = [(each, stride) for each, stride, n in zip(index, strides, shape, strict=True) if n > 1]
    return sum(each * stride for each, stride in moved), max((stride for _, stride in moved), default=1)


def _stride(case: HugeCase, length: int) -> int:
    return dict(zip(case.source.shape, case.strides(case.first), strict=True)).get(length, 0)


def _offset(offset: int, stride: int) -> str:
    """A row may straddle the power of two, and the next few may be right by chance or be ignored."""
    power = round(math.log2(max(offset, 1)))
    is_near = offset and abs(offset - 2**power) <= min(max(3 * stride, 16), 2**power / 8)
    return f"{offset:,} ({'' if offset == 2**power else 'about '}2^{power})" if is_near else f"{offset:,}"
