"""Reading and writing one element of each row, with no rounding and no one-hot array.

`columns` numbers the elements along the axis. An index has the array's rank, with that axis at size 1. An
entry outside the axis names no element.
"""

import numpy as np

from ulpcheck.oracles.arrays import asarray
from ulpcheck.oracles.engine.ball import NO_ERROR, Ball, Machine
from ulpcheck.oracles.engine.tables import primitive
from ulpcheck.oracles.formats import Array


def _taken(m: Machine, rows: Array, columns: Ball, index: Ball, axis: int) -> Array:
    here, wanted = columns.size.ravel(), m.numbers.lower(index.value)
    place = np.minimum(np.searchsorted(here, wanted), here.size - 1)
    return np.where(here[place] == wanted, np.take_along_axis(rows, place, axis), 0)


def _picked_value(m: Machine, rows: Ball, columns: Ball, index: Ball, axes: tuple[int]) -> Array:
    return asarray(_taken(m, rows.value, columns, index, *axes) + m.numbers.lift(np.zeros(())))


@primitive(_picked_value)
def pick(m: Machine, y: Ball, rows: Ball, columns: Ball, index: Ball, axes: tuple[int]) -> Array:
    error = _taken(m, rows.errors, columns, index, *axes)
    return error if error.any() else NO_ERROR


def _is_named(m: Machine, columns: Ball, index: Ball) -> Array:
    return asarray(columns.size == m.numbers.lower(index.value))


@primitive(lambda m, each, *place: np.where(_is_named(m, *place), each.value, m.numbers.lift(np.zeros(()))))
def put(m: Machine, y: Ball, each: Ball, columns: Ball, index: Ball) -> Array:
    """A value that may have overflowed spoils its row, if the kernel multiplies it by a one-hot one."""
    return np.where(_is_named(m, columns, index), each.error, np.where(np.isinf(each.error), np.inf, 0))
