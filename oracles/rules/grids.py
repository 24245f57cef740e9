"""The rules of results that may be any of a range: a quantiser's codes and scales.

Such a result has no one exact value. It is given as the middle of its range, with half the range as its
bound, so that nothing outside the range is admitted on either side.
"""

from collections.abc import Callable
from typing import Any

import numpy as np

from ulpcheck.oracles.engine.ball import NO_ERROR, Ball, Machine
from ulpcheck.oracles.engine.tables import Primitive, define, primitive
from ulpcheck.oracles.formats import Array

Ends = tuple[Array, Array]
Monotone = Callable[[Array], Array]

# An end of a range is a usual answer, and must not be a close call for the screen.
_ROOM = 1 + 2.0**-22


def _ranged(ends: Callable[..., Ends]) -> Primitive:
    """The primitive whose result is anywhere between the decorated function's two."""

    def middle(m: Machine, *operands: Ball, **params: Any) -> Array:
        low, high = ends(*operands, **params)
        return m.numbers.lift(np.where(np.isinf(high - low), 0, low / 2 + high / 2))

    def half(m: Machine, y: Ball, *operands: Ball, **params: Any) -> Array:
        low, high = ends(*operands, **params)
        width = np.where(high > low, high - low, 0)
        return width * (_ROOM / 2) if width.any() else NO_ERROR

    return define(ends.__name__, middle, half)


def _ends(a: Ball) -> Ends:
    value, is_open = a.numbers.lower(a.value), np.isinf(a.error)
    return np.where(is_open, -np.inf, value - a.error), np.where(is_open, np.inf, value + a.error)


@_ranged
def between(a: Ball, b: Ball) -> Ends:
    (a_low, a_high), (b_low, b_high) = _ends(a), _ends(b)
    return np.minimum(a_low, b_low), np.maximum(a_high, b_high)


@_ranged
def on_a_grid(a: Ball, *, down: Monotone, up: Monotone) -> Ends:
    """`down` and `up` give the least and the greatest admissible code of a number."""
    low, high = _ends(a)
    return down(low), up(high)


def _middle_code(m: Machine, a: Ball) -> Array:
    cast = m.arithmetic.working.round
    low, high = map(cast, _ends(a))
    is_finite = np.isfinite(a.error + low + high)
    return m.numbers.lift(np.where(is_finite, low / 2 + high / 2, cast(m.numbers.lower(a.value))))


@primitive(_middle_code)
def quantise(m: Machine, y: Ball, a: Ball) -> Array:
    """A cast to the node's format, as part of the meaning. It errs only where `a` may reach another code."""
    if a.is_exact:
        return NO_ERROR
    low, high = map(m.arithmetic.working.round, _ends(a))
    is_certain = (low == high) | (np.isnan(low) & np.isnan(high) & np.isnan(y.size))
    half = np.where(is_certain, 0, (high - low) * (_ROOM / 2))
    return np.where(np.isnan(half) | np.isinf(a.error), np.inf, half)
