"""The functions that formulas are written with."""

from collections.abc import Sequence
from functools import partial

import numpy as np

from ulpcheck.errors import BadValue
from ulpcheck.oracles.bounded import Bounded, Operand, Pullback, pointwise, step
from ulpcheck.oracles.engine import graph
from ulpcheck.oracles.engine.ball import Ball, Machine
from ulpcheck.oracles.rules import elementwise, selection


def exp(x: Bounded) -> Bounded:
    return pointwise(elementwise.exp, [x], lambda g, y: g * y)


def expm1(x: Bounded) -> Bounded:
    return pointwise(elementwise.expm1, [x], lambda g, y: g * (y + 1))


def log(x: Bounded) -> Bounded:
    return pointwise(elementwise.log, [x], lambda g, _: g / x)


def log1p(x: Bounded) -> Bounded:
    return pointwise(elementwise.log1p, [x], lambda g, _: g / (1 + x))


def sqrt(x: Bounded) -> Bounded:
    return x**0.5


def tanh(x: Bounded) -> Bounded:
    return pointwise(elementwise.tanh, [x], lambda g, y: g * (1 - y * y))


def erf(x: Bounded) -> Bounded:
    return pointwise(elementwise.erf, [x], lambda g, _: g * (2 / sqrt(pi(x))) * exp(-(x * x)))


def pi(like: Bounded) -> Bounded:
    """Pi itself, not the float64 nearest to it, in the arithmetic of `like`."""
    parts = np.array([np.pi, 1.2246467991473532e-16, -2.9947698097183397e-33])

    def rule(m: Machine, _: object) -> Ball:
        return Ball(m.numbers, m.numbers.lift(parts).sum(), np.asarray(np.pi * m.arithmetic.unit))

    return Bounded(graph.Leaf(like.arithmetic, np.zeros(()), rule))


def maximum(a: Operand, b: Operand) -> Bounded:
    return pointwise(selection.maximum, [a, b], lambda g, _: g * step(a, b), lambda g, _: g * step(b, a))


def minimum(a: Operand, b: Operand) -> Bounded:
    return -maximum(-a, -b)


def concatenate(parts: Sequence[Bounded], dim: int) -> Bounded:
    (axis,) = parts[0].axes(dim)
    if len({(part.shape[:axis], part.shape[axis + 1 :], part.ndim) for part in parts}) > 1:
        raise BadValue(f"shapes {[part.shape for part in parts]} may differ only along dim {dim}")
    node = graph.Concatenate([part.node for part in parts], axis)

    def piece(position: int, g: Bounded, _: Bounded) -> Bounded:
        return g.take(np.arange(*node.edges[position : position + 2]), axis)

    return Bounded(node, [(part, partial(piece, position)) for position, part in enumerate(parts)])


def either(formula: Bounded, *alternatives: Bounded) -> Bounded:
    """Admits several algorithms for one exact value. The gradient is that of the first."""
    return pointwise(selection.either, [formula, *alternatives], lambda g, _: g)


def stored(x: Bounded) -> Bounded:
    """`x` written to a tensor and read again, as between two kernels. Its gradient goes the same way."""
    storage = x.arithmetic.storage
    if storage.holds(x.arithmetic.working):
        return x
    return pointwise(partial(elementwise.store, target=storage), [x], lambda g, _: stored(g))


def saved(x: Bounded) -> Bounded:
    """A result that forward keeps for backward: `stored`, if the contract admits that."""
    return stored(x) if x.contract.round_saved else x


def with_gradient(result: Bounded, *sources: tuple[Bounded, Pullback]) -> Bounded:
    """`result`, with an analytic gradient for each source in place of the derived one."""
    return Bounded(result.node, sources)
