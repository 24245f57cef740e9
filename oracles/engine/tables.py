"""The tables that give a primitive its meaning. rules/ fills most of them, and each family adds its own.

A primitive is only a name. Its entries are functions of a node's operands, then of its parameters by keyword.
"""

from collections.abc import Callable
from typing import Any, NamedTuple, NewType

from ulpcheck.oracles.engine.ball import NO_ERROR, Ball, Machine, sum_of_errors
from ulpcheck.oracles.formats import Array

Primitive = NewType("Primitive", str)
Rule = Callable[..., Array]


class Summing(NamedTuple):
    """A reduction that rounds. What `measure` gives of each piece adds, and `error` gets the totals."""

    measure: Callable[..., Any]  # (machine, *terms) to a named tuple of arrays
    error: Rule


VALUES: dict[Primitive, Rule] = {}  # (machine, *operands) to the exact value
BOUNDS: dict[Primitive, Rule] = {}  # (machine, exact result, *operands) to the result's bound
SUM_BOUNDS: dict[Primitive, Summing] = {}  # in place of that: (machine, exact result, totals, *start)
JOINS: dict[Primitive, Primitive] = {}  # what joins two pieces of a reduction, if not `plus`
PULLBACKS: dict[Primitive, Any] = {}  # pullbacks.py says what an entry is


def define(name: str, value: Rule, bound: Rule = lambda *_, **__: NO_ERROR) -> Primitive:
    defined = Primitive(name)
    if defined in VALUES:
        raise RuntimeError(f"there is a primitive called {name} already")
    VALUES[defined], BOUNDS[defined] = value, bound
    return defined


def primitive(value: Rule) -> Callable[[Rule], Primitive]:
    """Defines the primitive that has this value, and the decorated function's name and bound."""
    return lambda bound: define(bound.__name__, value, bound)


def without_error(value: Rule) -> Primitive:
    """Defines the primitive that has the decorated function's name and value, and a bound of zero."""
    return define(value.__name__, value)


def unchanged(m: Machine, first: Ball, *others: Ball, **params: Any) -> Array:
    """The value of a primitive that changes only the bound of its first operand."""
    return first.value


def added(first: Any, second: Any) -> Any:
    return type(first)(*(mine + theirs for mine, theirs in zip(first, second, strict=True)))


# An addition that no kernel makes, and so does not round.
plus = define("plus", lambda m, a, b: a.value + b.value, lambda m, y, a, b: sum_of_errors(a.error, b.error))
