"""The tables that give a primitive its meaning. rules/ fills most of them, and each family adds its own.

A primitive is only a name. Its entries are functions of a node's operands, then of its parameters by keyword.
"""

from collections.abc import Callable
from typing import Any, NamedTuple, NewType

from ulpcheck.oracles.engine.ball import NO_ERROR, Ball, Machine
from ulpcheck.oracles.formats import Array

Primitive = NewType("Primitive", str)
Rule = Callable[..., Array]
Tally = Any  # a named tuple of arrays, the first of which is a value


class Total(NamedTuple):
    """The tally of a reduction whose value is all that matters."""

    value: Array


def added(first: Tally, second: Tally) -> Tally:
    return type(first)(*(mine + theirs for mine, theirs in zip(first, second, strict=True)))


class Fold(NamedTuple):
    """How a reduction is read in pieces. Its bound is given the joined tally, not the operands."""

    tally: Callable[..., Tally]  # (machine, value, *operands): what the bound needs to know of one piece
    join: Callable[[Machine, Tally, Tally], Tally] = lambda m, first, second: added(first, second)
    join_values: Callable[[Machine, Array, Array], Array] = lambda m, first, second: first + second


VALUES: dict[Primitive, Rule] = {}  # (machine, *operands) to the exact value
BOUNDS: dict[Primitive, Rule] = {}  # (machine, exact result, *operands) to the result's bound
FOLDS: dict[Primitive, Fold] = {}
PULLBACKS: dict[Primitive, Any] = {}  # pullbacks.py says what an entry is


def define(name: str, value: Rule, bound: Rule, fold: Fold | None = None) -> Primitive:
    defined = Primitive(name)
    if defined in VALUES:
        raise RuntimeError(f"there is a primitive called {name} already")
    VALUES[defined], BOUNDS[defined] = value, bound
    if fold:
        FOLDS[defined] = fold
    return defined


def primitive(value: Rule, fold: Fold | None = None) -> Callable[[Rule], Primitive]:
    """Defines the primitive that has this value, and the decorated function's name and bound."""
    return lambda bound: define(bound.__name__, value, bound, fold)


def without_error(value: Rule, join: Rule = lambda m, first, second: first + second) -> Primitive:
    """Defines the primitive that has the decorated function's name and value, and a bound of zero.

    If it is a reduction, `join` gives its value from those of two pieces.
    """
    fold = Fold(lambda m, y, *_, **__: Total(y.value), lambda m, a, b: Total(join(m, a.value, b.value)), join)
    return define(value.__name__, value, lambda *_, **__: NO_ERROR, fold)


def unchanged(m: Machine, first: Ball, *others: Ball, **params: Any) -> Array:
    """The value of a primitive that changes only the bound of its first operand."""
    return first.value
