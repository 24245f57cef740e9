"""The table of pullbacks: for each primitive, the gradient of each operand, as one more formula.

An entry has a function for each operand, or None for one that gets no gradient. Each takes the result's
gradient `g`, the result `y`, the operands and the parameters. Where the number of operands varies, the entry
is a function from the node to those. A primitive with no entry has no gradient.
"""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import numpy as np

from ulpcheck.oracles.bounded import Bounded, Pullback, apply, dot, shared, step, where
from ulpcheck.oracles.engine import views
from ulpcheck.oracles.engine.graph import Node
from ulpcheck.oracles.engine.tables import PULLBACKS
from ulpcheck.oracles.functions import (
    cos,
    cumsum,
    exp,
    flip,
    log,
    passed_on,
    pi,
    repeated_axes,
    rounded,
    scattered,
    sin,
    sqrt,
    undefined,
)
from ulpcheck.oracles.rules import elementwise, rounding, selection, sums


def sources(node: Node) -> Sequence[tuple[Node, Pullback]]:
    """The nodes that get a part of this one's gradient, each with its pullback."""
    if isinstance(node, views.WithGradient):
        return node.sources
    entry = PULLBACKS.get(node.primitive, ())
    pairs = zip(node.operands, entry(node) if callable(entry) else entry, strict=False)
    return [(operand, partial(_applied, rule, node, operand)) for operand, rule in pairs if rule]


def _applied(rule: Callable[..., Bounded], node: Node, operand: Node, g: Bounded, y: Bounded) -> Bounded:
    gradient = rule(g, y, *map(Bounded, node.operands), **node.params)
    repeated = repeated_axes(operand.shape, gradient.shape)
    return gradient.sum(repeated, same_terms=True) if repeated else gradient


def _of_largest(g: Bounded, top: Bounded, x: Bounded, axes: tuple[int, ...]) -> Bounded:
    candidate = apply(selection.could_be, x, top)
    found = shared(g, apply(selection.share, candidate, candidate.sum(axes)))
    if not g.arithmetic.nonfinite:
        return found
    return undefined(found, apply(selection.is_special, top, test=np.isnan), "the maximum is NaN")


def _of_factor(g: Bounded, own: Bounded, other: Bounded, axes: object, count: int, **kind: Any) -> Bounded:
    repeated = repeated_axes(own.shape, np.broadcast_shapes(own.shape, other.shape))
    return dot(g, other, repeated, **kind).expand(own.shape)


def _of_base(g: Bounded, y: Bounded, a: Bounded, b: Bounded) -> Bounded:
    return where(abs(b) > 0, g * (b * apply(elementwise.power, a, b - 1)), 0)


def _of_exponent(g: Bounded, y: Bounded, a: Bounded, b: Bounded) -> Bounded:
    """A power of zero does not change with its exponent."""
    return g * where(where(a > 0, 0, b >= 0), 0, y * log(a))


def _of_parts(node: views.Concatenate) -> list[Callable[..., Bounded]]:
    def part(start: int, stop: int, g: Bounded, *others: Bounded, axis: int) -> Bounded:
        return g.take(np.arange(start, stop), axis)

    return [partial(part, *span) for span in zip(node.edges, node.edges[1:], strict=False)]


PULLBACKS.update(
    {
        elementwise.add: (passed_on, passed_on),
        elementwise.subtract: (passed_on, lambda g, y, a, b: -g),
        elementwise.multiply: (lambda g, y, a, b, **_: g * b, lambda g, y, a, b, **_: g * a),
        elementwise.divide: (lambda g, y, a, b: g / b, lambda g, y, a, b: -(g * y / b)),
        elementwise.negate: (lambda g, y, x: -g,),
        elementwise.absolute: (lambda g, y, x: g * (2 * step(x, 0) - 1),),
        elementwise.exp: (lambda g, y, x: g * y,),
        elementwise.expm1: (lambda g, y, x: g * (y + 1),),
        elementwise.log: (lambda g, y, x: g / x,),
        elementwise.log1p: (lambda g, y, x: g / (1 + x),),
        elementwise.sqrt: (lambda g, y, x: g / (2 * y),),
        elementwise.tanh: (lambda g, y, x: g * (1 - y * y),),
        elementwise.erf: (lambda g, y, x: g * (2 / sqrt(pi(x))) * exp(-(x * x)),),
        elementwise.sin: (lambda g, y, x: g * cos(x),),
        elementwise.cos: (lambda g, y, x: -(g * sin(x)),),
        elementwise.arctan2: (
            lambda g, y, a, b: g * b / (a * a + b * b),
            lambda g, y, a, b: -(g * a / (a * a + b * b)),
        ),
        elementwise.power: (_of_base, _of_exponent),
        sums.running_sum: (lambda g, y, x, axis: flip(cumsum(flip(g, axis), axis), axis),),
        selection.undefined: (passed_on,),
        rounding.round: (lambda g, y, x, **how: rounded(g, y.node.format, **how),),
        selection.select: (None, lambda g, y, c, a, b: where(c, g, 0), lambda g, y, c, a, b: where(c, 0, g)),
        selection.maximum: (
            lambda g, y, a, b: shared(g, step(a, b)),
            lambda g, y, a, b: shared(g, step(b, a)),
        ),
        selection.largest: (_of_largest,),
        selection.either: (passed_on,),
        sums.sum: (lambda g, y, x, **_: g.expand(x.shape),),
        sums.dot: (
            lambda g, y, a, b, *_, **params: _of_factor(g, a, b, **params),
            lambda g, y, a, b, *_, **params: _of_factor(g, b, a, **params),
            passed_on,
        ),
        selection.pick: (lambda g, y, x, columns, index, axes: apply(selection.put, g, columns, index),),
        views.EXPAND: (passed_on,),
        views.RESHAPE: (lambda g, y, x: g.reshape(x.shape),),
        views.PERMUTE: (lambda g, y, x, order: g.permute(*np.argsort(order).tolist()),),
        views.TAKE: (lambda g, y, x, index, axis: scattered(g, index, x.shape[axis], axis),),
        views.CONCATENATE: _of_parts,
    }
)
