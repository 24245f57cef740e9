"""Admitting a kernel that groups a formula's products another way.

a * (b * c) and (a * b) * c round equally often, so one bound serves both, except at the ends of the range.
There one partial product can overflow, or underflow and then be multiplied by the remaining factors. A
built-in oracle knows its factors. For any other formula, they are taken to be its arguments.
"""

import math
from collections.abc import Sequence
from functools import cache, partial

import numpy as np

from ulpcheck.oracles.bounded import Bounded, widen
from ulpcheck.oracles.engine import graph
from ulpcheck.oracles.engine.ball import Ball
from ulpcheck.oracles.formats import FORMATS, Array
from ulpcheck.oracles.functions import with_gradient


def in_any_grouping(result: Bounded, arguments: Sequence[Bounded]) -> Bounded:
    """`result` of the stored `arguments`, with that range error in its bound and in its gradients'."""
    arithmetic = result.arithmetic
    arrays = {each: each.node.array for each in arguments if isinstance(each.node, graph.Leaf)}
    floating = {each: array for each, array in arrays.items() if array.dtype.name in FORMATS}

    @cache
    def largest_product() -> float:
        return math.prod(_factor(np.abs(array[np.isfinite(array)])) for array in floating.values())

    def error(upstream: Ball | None = None) -> float:
        product = largest_product() * (1 if upstream is None else _factor(upstream.size))
        return product * arithmetic.floor if product < arithmetic.working.largest else math.inf

    def in_gradient(argument: Bounded, g: Bounded, _: Bounded) -> Bounded:
        return widen(g.constant(0), error, abs(g).max().reshape(())).expand(argument.shape)

    sources = [(each, partial(in_gradient, each)) for each in floating]
    return with_gradient(widen(result, error), (result, lambda g, _: g), *sources)


def _factor(sizes: Array) -> float:
    """At least 2, so that the product of two factors covers their sum as well."""
    return max(float(sizes.max()) if sizes.size else 0.0, 2.0)
