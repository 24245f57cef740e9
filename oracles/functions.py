"""The functions that formulas are written with."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from ulpcheck.errors import BadValue
from ulpcheck.oracles.bounded import Bounded, Operand, Pullback, apply
from ulpcheck.oracles.engine import views
from ulpcheck.oracles.engine.graph import Leaf, Positions, Reduction
from ulpcheck.oracles.engine.numbers import MP
from ulpcheck.oracles.formats import Format, Shape
from ulpcheck.oracles.rules import elementwise, indexing, rounding, selection


def exp(x: Bounded) -> Bounded:
    return apply(elementwise.exp, x)


def expm1(x: Bounded) -> Bounded:
    return apply(elementwise.expm1, x)


def log(x: Bounded) -> Bounded:
    return apply(elementwise.log, x)


def log1p(x: Bounded) -> Bounded:
    return apply(elementwise.log1p, x)


def sqrt(x: Bounded) -> Bounded:
    return apply(elementwise.sqrt, x)


def tanh(x: Bounded) -> Bounded:
    return apply(elementwise.tanh, x)


def erf(x: Bounded) -> Bounded:
    return apply(elementwise.erf, x)


def number(like: Bounded, exact: Any, error: float) -> Bounded:
    """One of mpmath's numbers, not the float64 nearest to it. A kernel's own is within `error`."""
    nearest = np.full((1,) * like.ndim, float(exact))
    return Bounded(Leaf(rounding.number, like.arithmetic, nearest, exact=exact, error=error))


def pi(like: Bounded) -> Bounded:
    """Pi itself, in the arithmetic of `like`."""
    return number(like.constant(0), +MP.pi, np.pi * like.arithmetic.unit)


def maximum(a: Operand, b: Operand) -> Bounded:
    return apply(selection.maximum, a, b)


def minimum(a: Operand, b: Operand) -> Bounded:
    return -maximum(-a, -b)


def concatenate(parts: Sequence[Bounded], dim: int) -> Bounded:
    (axis,) = parts[0].axes(dim)
    if len({(part.shape[:axis], part.shape[axis + 1 :], part.ndim) for part in parts}) > 1:
        raise BadValue(f"shapes {[part.shape for part in parts]} may differ only along dim {dim}")
    return Bounded(views.Concatenate([part.node for part in parts], axis))


def pick(x: Bounded, index: Bounded, axis: int) -> Bounded:
    """The element of each row that `index` names, or else zero. `index` has `axis` at size 1."""
    return Bounded(
        Reduction(indexing.pick, [x.node, Positions(x.arithmetic, x.shape, axis), index.node], (axis,))
    )


def put(values: Bounded, index: Bounded, axis: int, shape: Shape) -> Bounded:
    """Zeros, with each row's value where `index` says: the transpose of `pick`. It has no gradient."""
    return apply(indexing.put, values, Bounded(Positions(values.arithmetic, shape, axis)), index)


def either(formula: Bounded, *alternatives: Bounded, **named: Bounded | None) -> Bounded:
    """Admits several algorithms for one exact value. The gradient is that of the first.

    An algorithm that is None does not apply here.
    """
    applying = {name: each for name, each in named.items() if each is not None}
    others = [*alternatives, *applying.values()]
    return (
        apply(selection.either, formula, *others, admits=" or ".join(applying) or None) if others else formula
    )


def rounded(x: Bounded, format: Format, **how: Any) -> Bounded:
    """`x` after one rounding to `format`, and its gradient likewise. rules/rounding.py has the keywords."""
    return apply(rounding.round, x, format=format, **how)


def stored(x: Bounded) -> Bounded:
    """`x` written to a tensor and read again, as between two kernels. Its gradient goes the same way."""
    storage = x.arithmetic.storage
    return x if storage.holds(x.arithmetic.working) else rounded(x, storage)


def saved(x: Bounded) -> Bounded:
    """A result that forward keeps for backward: `stored`, if the contract admits that."""
    return stored(x) if x.arithmetic.rounds_between_stages() else x


def with_gradient(result: Bounded, *sources: tuple[Bounded, Pullback]) -> Bounded:
    """`result`, with an analytic gradient for each source in place of the derived one."""
    return Bounded(result.node, sources) if sources else result.detach()


def passed_on(gradient: Bounded, result: Bounded) -> Bounded:
    """The pullback that changes nothing."""
    return gradient
