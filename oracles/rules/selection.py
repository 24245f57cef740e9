"""The rules of primitives that choose and do not round: comparisons, selection, maxima and indexing."""

from collections.abc import Callable
from functools import reduce

import numpy as np

from ulpcheck.oracles.arrays import asarray
from ulpcheck.oracles.engine.ball import NO_ERROR, Ball, Machine
from ulpcheck.oracles.engine.tables import JOINS, define, primitive, unchanged, without_error
from ulpcheck.oracles.formats import Array


@primitive(lambda m, a, b, tie: m.numbers.lift(np.where(a.value == b.value, tie, a.value > b.value)))
def compare(m: Machine, y: Ball, a: Ball, b: Ball, tie: float) -> Array:
    """1 where a > b, 0 where a < b, and `tie` where they are equal. A tie of 1/2 is anything in [0, 1]."""
    slack, gap = a.error + b.error, _gap(m, a, b)
    undecided = (gap <= slack) & ((slack > 0) | (tie == 0.5)) | np.isinf(slack)
    error = np.where(undecided, np.maximum(y.size, 1 - y.size), 0) if undecided.any() else NO_ERROR
    if tie == 0.5 and np.isnan(gap.max(initial=0)):  # kernels agree on no slope at a NaN
        return np.where(np.isnan(gap), np.inf, error)
    return error


@primitive(lambda m, condition, a, b: np.where(condition.size > 0.5, a.value, b.value))
def select(m: Machine, y: Ball, condition: Ball, a: Ball, b: Ball) -> Array:
    chosen = condition.size > 0.5
    error = NO_ERROR if a.is_exact and b.is_exact else np.where(chosen, a.error, b.error)
    if condition.is_exact:
        return error
    other = _gap(m, a, b) + np.where(chosen, b.error, a.error)
    return np.where(condition.error > 0, np.maximum(error, np.where(np.isnan(other), np.inf, other)), error)


@primitive(lambda m, a, test: m.numbers.lift(test(np.where(m.numbers.is_finite(a.value), 0, a.size))))
def is_special(m: Machine, y: Ball, a: Ball, test: Callable[[Array], Array]) -> Array:
    """`test` is numpy's isnan, isinf or isfinite. Only a number that may have overflowed is in doubt."""
    return np.isinf(a.error) * 1.0 if np.isinf(a.error).any() else NO_ERROR


@primitive(lambda m, a, where, because: np.where(where.size > 0, m.numbers.lift(np.array(np.nan)), a.value))
def undefined(m: Machine, y: Ball, a: Ball, where: Ball, because: str) -> Array:
    """The formula gives these elements no one value, so they are neither judged nor missed."""
    return np.where(where.size > 0, np.inf, a.error)


@primitive(unchanged)
def either(m: Machine, y: Ball, first: Ball, *others: Ball, admits: str | None) -> Array:
    """One exact value by several algorithms: the largest of their bounds."""
    return reduce(np.maximum, [other.error for other in others], first.error)


exact = define("exact", unchanged)


@primitive(lambda m, a, b: m.numbers.apply("maximum", a.value, b.value))
def maximum(m: Machine, y: Ball, a: Ball, b: Ball) -> Array:
    return NO_ERROR if a.is_exact and b.is_exact else np.maximum(_overshoot(m, a, y), _overshoot(m, b, y))


@primitive(lambda m, a, axes: m.numbers.max(a.value, axes))
def largest(m: Machine, y: Ball, a: Ball, axes: tuple[int, ...]) -> Array:
    error = NO_ERROR if a.is_exact else _overshoot(m, a, y).max(axes, keepdims=True, initial=0)
    return error if error.any() else NO_ERROR


JOINS[largest] = maximum


@without_error
def could_be(m: Machine, a: Ball, top: Ball) -> Array:
    """1 where the kernel may find `a` to be the maximum `top`, and 0 elsewhere."""
    return m.numbers.lift(~(_gap(m, a, top) > a.error + top.error))


def _is_contested(candidate: Ball, candidates: Ball) -> Array:
    return asarray((candidate.size > 0) & (candidates.size > 1))


@primitive(lambda m, one, all: m.numbers.lift(np.where(_is_contested(one, all), 0.5, one.size)))
def share(m: Machine, y: Ball, candidate: Ball, candidates: Ball) -> Array:
    """A candidate's share of a maximum's gradient: all of it if alone, and otherwise anything in [0, 1]."""
    contested = _is_contested(candidate, candidates)
    return np.where(contested, 0.5, 0) if contested.any() else NO_ERROR


def _gap(m: Machine, a: Ball, b: Ball) -> Array:
    """|a - b|, and 0 between equal infinities."""
    return np.where(a.value == b.value, 0, m.numbers.size(a.value - b.value))


def _overshoot(m: Machine, a: Ball, top: Ball) -> Array:
    """How far above `top` the kernel's `a` can be. For the maximum itself, that is also how far below."""
    return np.where(np.isinf(a.error), np.inf, np.fmax(a.error - _gap(m, a, top), 0))


# One element of each row, with no one-hot array. `columns` numbers the elements along the axis. An index has
# the array's rank, with that axis at size 1. An entry outside the axis names no element.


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
