"""Admitting a kernel that computes a * (b * c) where the formula has (a * b) * c.

The grouping matters only at the ends of the range. A partial product may overflow, or may underflow and then
be multiplied by something large. So we need to know how large a partial product can be. A built-in oracle
knows its factors. For any other formula there are two estimates, and the smaller one is used.

* From the arguments: no partial product exceeds the product of the arguments' largest magnitudes. This is
  cheap, and is all that is done when it adds next to nothing to the bound.
* From the graph: an element's "leverage" is the product of those of its own factors that exceed 1. Each step
  that could be regrouped is allowed what overflow and underflow can do at that leverage.
"""

import math
from collections.abc import Sequence
from functools import cache, partial, reduce

import numpy as np

from ulpcheck.oracles.bounded import Bounded, apply
from ulpcheck.oracles.engine.ball import Ball, Machine
from ulpcheck.oracles.engine.graph import Node, Reduction
from ulpcheck.oracles.engine.tables import VALUES, unchanged, without_error
from ulpcheck.oracles.engine.views import View
from ulpcheck.oracles.formats import FLOATS, Array
from ulpcheck.oracles.functions import passed_on, with_gradient
from ulpcheck.oracles.gradients import gradients
from ulpcheck.oracles.parts.rewriting import (
    bounds_of,
    found_later,
    largest_of,
    nodes_of,
    rewritten,
    with_operands,
)
from ulpcheck.oracles.rules import elementwise, selection, sums
from ulpcheck.oracles.rules.allowances import factors_in_any_order, range_error, wider

# A leverage below this root of the largest number is not worth tracing: in float32 it admits 5e-29 at most.
_NEGLIGIBLE_ROOT = 4
_LEAST_FACTOR = 2  # so that the product of two factors covers their sum as well

_PRODUCTS = (elementwise.multiply, sums.dot)
_REGROUPED = (*_PRODUCTS, elementwise.divide, elementwise.add, elementwise.subtract, sums.sum)
_CHOOSING = (selection.select, selection.either, selection.maximum, selection.largest)
_OF_SIGNS = (elementwise.negate, elementwise.absolute)


def in_any_grouping(result: Bounded, arguments: Sequence[Bounded]) -> Bounded:
    """`result` of the stored `arguments`, with that range error in its bound and in its gradients'."""
    floating = [each for each in arguments if each.leaf and each.leaf.dtype.name in FLOATS]
    arithmetic = result.arithmetic

    @cache
    def largest_arguments() -> list[float]:
        return [largest_of([each]) for each in floating]

    @cache
    @np.errstate(all="ignore")
    def losses(g: Bounded | None) -> list[Array]:
        """What regrouping adds to the result's bound; or given its gradient, to that of each argument's."""
        sizes = largest_arguments() if g is None else [*largest_arguments(), largest_of([g])]
        factors = [max(each, _LEAST_FACTOR) for each in sizes]
        by_arguments = range_error(arithmetic, [1, *factors], 1)
        if math.prod(factors) <= arithmetic.working.largest ** (1 / _NEGLIGIBLE_ROOT):
            return [by_arguments] * max(len(floating), 1)
        plain = [result] if g is None else gradients([(result, g)], floating)
        bounds = bounds_of([*plain, *_regrouped(plain)])
        pairs = zip(bounds[: len(plain)], bounds[len(plain) :], strict=True)
        return [np.fmin(by_arguments, np.maximum(wide - own, 0)) for own, wide in pairs]

    def with_loss(x: Bounded, g: Bounded | None, position: int) -> Bounded:
        return x.admitting(wider, found_later(x, "regrouping", lambda: losses(g)[position]), by="regrouping")

    def in_gradient(position: int, argument: Bounded, g: Bounded, _: Bounded) -> Bounded:
        return with_loss(g.constant(0).expand(argument.shape), g, position)

    sources = [(each, partial(in_gradient, position, each)) for position, each in enumerate(floating)]
    return with_gradient(with_loss(result, None, 0), (result, passed_on), *sources)


def _regrouped(results: Sequence[Bounded]) -> list[Bounded]:
    """The same graph, in which each step that could be regrouped has the range error of its leverage."""
    steps = sum(node.primitive in _REGROUPED for node in nodes_of(results))
    terms = max(each.node.longest_sum for each in results) * (1 + steps)
    leverages: dict[Node, Bounded] = {}

    def change(node: Node, twin: Node) -> Node:
        leverages[node] = _leverage(node, [leverages[each] for each in node.operands])
        if node.primitive not in _REGROUPED:
            return twin
        return Bounded(twin).admitting(factors_in_any_order, leverages[node], terms=terms).node

    return rewritten(results, change)


def _leverage(node: Node, operands: list[Bounded]) -> Bounded:
    """A node's leverage, from its operands'. A number, or the result of a function, is a single factor."""
    if isinstance(node, View):
        return Bounded(with_operands(node, [each.node for each in operands]))
    kind = node.primitive
    if kind == elementwise.divide:
        return apply(of_a_quotient, Bounded(node.operands[1]), *operands)
    if kind not in (*_REGROUPED, *_CHOOSING, *_OF_SIGNS):
        operands = operands[:1] if VALUES.get(kind) is unchanged else []
    elif isinstance(node, Reduction):
        operands = [each.max(node.axes) for each in operands[: node.folded]] + operands[node.folded :]
    return apply(greatest, Bounded(node), *operands, is_product=kind in _PRODUCTS)


@without_error
def greatest(m: Machine, own: Ball, *leverages: Ball, is_product: bool) -> Array:
    """Of its own size and its operands' leverages, of which a product's two multiply."""
    sizes = [each.size for each in leverages]
    if is_product:
        sizes[:2] = [sizes[0] * sizes[1]]
    as_a_factor = np.where(np.isfinite(own.size), np.maximum(own.size, 1), 1)
    return m.numbers.lift(reduce(np.maximum, sizes, as_a_factor))


@without_error
def of_a_quotient(m: Machine, divisor: Ball, above: Ball, below: Ball) -> Array:
    """A divisor's factors may meet either way up, and twice each, as in autograd's gradient of a / (b * c).

    Those below 1 multiply to its size over its leverage.
    """
    return m.numbers.lift(above.size * (below.size * np.fmax(below.size / divisor.size, 1)) ** 2)
