"""Reading and writing one element of each row, with no rounding and no one-hot array.

An index has the array's rank, with the axis at size 1. An entry outside the axis names no element.
"""

from typing import Any, NamedTuple

import numpy as np

from ulpcheck.oracles.arrays import asarray
from ulpcheck.oracles.engine.ball import NO_ERROR, Ball, Machine
from ulpcheck.oracles.engine.tables import Fold, primitive, without_error
from ulpcheck.oracles.formats import Array


class _Picked(NamedTuple):
    value: Array
    error: Array


def _taken(m: Machine, rows: Array, columns: Ball, index: Ball, axis: int) -> Array:
    here, wanted = columns.value.ravel(), m.numbers.lower(index.value)
    place = np.minimum(np.searchsorted(here, wanted), here.size - 1)
    return np.where(here[place] == wanted, np.take_along_axis(rows, place, axis), 0)


def _picked_value(m: Machine, rows: Ball, columns: Ball, index: Ball, axes: tuple[int]) -> Array:
    return asarray(_taken(m, rows.value, columns, index, *axes) + m.numbers.lift(np.zeros(())))


def _picked(m: Machine, y: Ball, rows: Ball, columns: Ball, index: Ball, axes: tuple[int]) -> _Picked:
    return _Picked(y.value, _taken(m, rows.errors, columns, index, *axes))


@primitive(_picked_value, Fold(_picked))
def pick(m: Machine, y: Ball, picked: _Picked, **params: Any) -> Array:
    return picked.error if picked.error.any() else NO_ERROR


def _is_named(m: Machine, columns: Ball, index: Ball) -> Array:
    return asarray(columns.value == m.numbers.lower(index.value))


@primitive(lambda m, each, *place: np.where(_is_named(m, *place), each.value, m.numbers.lift(np.zeros(()))))
def put(m: Machine, y: Ball, each: Ball, columns: Ball, index: Ball) -> Array:
    """A value that may have overflowed spoils its row, if the kernel multiplies it by a one-hot one."""
    return np.where(_is_named(m, columns, index), each.error, np.where(np.isinf(each.error), np.inf, 0))


@without_error
def is_kept(m: Machine, index: Ball, ignored: float) -> Array:
    """Indices are integers, which no format rounds."""
    return m.numbers.lift(m.numbers.lower(index.value) != ignored)


@without_error
def kept_index(m: Machine, index: Ball, kept: Ball) -> Array:
    """The index where it is kept, and elsewhere -1, which names no element."""
    return asarray((index.value + 1) * kept.value - 1)
