"""Allowances: named primitives that keep a value, and add to its bound what some other algorithm can lose.

A family defines its own beside its formula, and applies them with `Bounded.admitting`. These serve several.
"""

from collections.abc import Callable, Sequence
from functools import reduce
from typing import Any

import numpy as np

from ulpcheck.oracles.arithmetic import Arithmetic
from ulpcheck.oracles.arrays import asarray
from ulpcheck.oracles.engine.ball import Ball, Machine
from ulpcheck.oracles.engine.tables import PULLBACKS, Primitive, define, unchanged
from ulpcheck.oracles.formats import Array
from ulpcheck.oracles.rules.rounding import widened

# From the arithmetic, the ball whose bound changes, any others, and then parameters by keyword.
Term = Callable[..., Array | float]


def allowance(term: Term) -> Primitive:
    """The primitive that adds the decorated function's result to a bound."""
    return _defined(term, widened)


def derived_bound(term: Term) -> Primitive:
    """The primitive whose whole bound is the decorated function's result, where composition is not enough."""
    return _defined(term, lambda own, error: asarray(error))


def _defined(term: Term, bound: Callable[[Ball, Array | float], Array]) -> Primitive:
    def rule(m: Machine, y: Ball, own: Ball, *others: Ball, **params: Any) -> Array:
        return bound(own, term(m.arithmetic, own, *others, **params))

    family = term.__module__.rpartition(".")[2]
    defined = define(f"{family}.{term.__name__}".removeprefix("allowances."), unchanged, rule)
    PULLBACKS[defined] = (lambda g, *_, **__: g,)
    return defined


@allowance
def more_roundings(arithmetic: Arithmetic, own: Ball, *, times: float, by: str) -> Array:
    """`by` names the algorithm that makes them."""
    return asarray(times * arithmetic.unit * own.reach)


@allowance
def underflows(arithmetic: Arithmetic, own: Ball, *, times: float, by: str) -> float:
    return times * arithmetic.floor


@allowance
def unjudged(arithmetic: Arithmetic, own: Ball, *, because: str) -> float:
    return np.inf


def range_error(
    arithmetic: Arithmetic, factors: Sequence[Array | float], underflows: float, headroom: Array | float = 1
) -> Array:
    """No partial product exceeds that of the factors above 1, and nor does what multiplies an underflow.

    a * (b * c) and (a * b) * c round equally often, so one bound serves every order, but for this: a partial
    product can overflow, or underflow and then be multiplied by the remaining factors.

    `underflows` is how many operations can underflow. A partial product must still fit `headroom` times over.
    """
    leverage = reduce(np.multiply, [np.maximum(factor, 1) for factor in factors])
    error, fits = leverage * (underflows * arithmetic.floor), leverage * headroom < arithmetic.working.largest
    return asarray(error if np.all(fits) else np.where(fits, error, np.inf))


@allowance
def factors_in_any_order(arithmetic: Arithmetic, own: Ball, *factors: Ball, terms: int = 0) -> Array:
    """A factor may move into a sum of `terms` or out of it, so each may underflow, or all add up first."""
    return range_error(arithmetic, [each.reach for each in factors], terms or len(factors), terms or 1)


@allowance
def wider(arithmetic: Arithmetic, own: Ball, extra: Ball, *, by: str, times: float = 1) -> Array:
    """By an error that was found some other way."""
    return asarray(times * extra.size)


@derived_bound
def at_least(arithmetic: Arithmetic, own: Ball, *sizes: Ball, by: str, times: float = 1) -> Array:
    return reduce(np.maximum, [times * each.size for each in sizes], own.error)
