"""Reading and writing one element of each row, with no rounding and no one-hot array.

An index has the array's rank, with `axis` at size 1. An entry outside the axis names no element.
"""

from typing import NamedTuple

import numpy as np

from ulpcheck.oracles.bounded import Bounded, pointwise
from ulpcheck.oracles.engine import graph
from ulpcheck.oracles.engine.ball import NO_ERROR, Ball, Machine
from ulpcheck.oracles.formats import Array, Shape


def pick(x: Bounded, index: Bounded, axis: int) -> Bounded:
    """The element of each row that `index` names, or else zero. `x` may broadcast. It has no gradient."""

    def fold(m: Machine, rows: Ball, columns: Ball, wanted: Ball) -> _Picked:
        here, classes = columns.value.ravel(), m.numbers.lower(wanted.value)
        place = np.minimum(np.searchsorted(here, classes), here.size - 1)

        def taken(array: Array) -> Array:
            return np.where(here[place] == classes, np.take_along_axis(array, place, axis), 0)

        return _Picked(taken(rows.value), taken(rows.errors))

    def merge(m: Machine, first: _Picked, second: _Picked) -> _Picked:
        return _Picked(first.value + second.value, first.error + second.error)

    def finish(m: Machine, picked: _Picked) -> Ball:
        value = picked.value + m.numbers.lift(np.zeros(()))
        return Ball(m.numbers, value, picked.error if picked.error.any() else NO_ERROR)

    operands = [x.node, _Columns(x, x.shape, axis), index.node]
    return Bounded(graph.Reduction(operands, (axis,), fold, merge, finish))


def put(values: Bounded, index: Bounded, axis: int, shape: Shape) -> Bounded:
    """Zeros, with each row's value where `index` says: the transpose of `pick`."""

    def rule(m: Machine, each: Ball, columns: Ball, wanted: Ball) -> Ball:
        hit = columns.value == m.numbers.lower(wanted.value)
        # A value that may have overflowed spoils its row, if the kernel multiplies it by a one-hot one.
        error = np.where(hit, each.error, np.where(np.isinf(each.error), np.inf, 0))
        return Ball(m.numbers, np.where(hit, each.value, m.numbers.lift(np.zeros(()))), error)

    return pointwise(rule, [values, Bounded(_Columns(values, shape, axis)), index])


class _Picked(NamedTuple):
    value: Array
    error: Array


class _Columns(graph.Node):
    """0, 1, 2, ... along one axis, made a region at a time. They stay in float64 under every evaluator."""

    def __init__(self, like: Bounded, shape: Shape, axis: int) -> None:
        super().__init__(like.arithmetic, tuple(n if each == axis else 1 for each, n in enumerate(shape)))
        self.axis = axis

    def compute(self, m: Machine, region: graph.Region, *operands: Ball) -> Ball:
        return Ball(m.numbers, np.arange(*region[self.axis], dtype=np.float64).reshape(graph.extent(region)))
