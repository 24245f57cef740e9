"""Admitting a kernel that groups a formula's products another way.

A built-in oracle knows its factors. For any other formula, they are taken to be its arguments.
"""

from collections.abc import Callable, Sequence
from functools import cache, partial

import numpy as np

from ulpcheck.oracles.arithmetic import Arithmetic
from ulpcheck.oracles.bounded import Bounded
from ulpcheck.oracles.engine.ball import Ball
from ulpcheck.oracles.formats import FORMATS, Array
from ulpcheck.oracles.functions import passed_on, with_gradient
from ulpcheck.oracles.rules.allowances import allowance
from ulpcheck.oracles.rules.ranges import range_error


def in_any_grouping(result: Bounded, arguments: Sequence[Bounded]) -> Bounded:
    """`result` of the stored `arguments`, with that range error in its bound and in its gradients'."""
    floating = {each: leaf for each in arguments if (leaf := each.leaf) and leaf.dtype.name in FORMATS}

    @cache
    def largest_arguments() -> list[float]:
        return [_factor(np.abs(leaf.array[np.isfinite(leaf.array)])) for leaf in floating.values()]

    def in_gradient(argument: Bounded, g: Bounded, _: Bounded) -> Bounded:
        upstream = abs(g).max().reshape(())
        return g.constant(0).admitting(any_grouping, upstream, of=largest_arguments).expand(argument.shape)

    sources = [(each, partial(in_gradient, each)) for each in floating]
    return with_gradient(result.admitting(any_grouping, of=largest_arguments), (result, passed_on), *sources)


@allowance
def any_grouping(arithmetic: Arithmetic, own: Ball, *upstream: Ball, of: Callable[[], list[float]]) -> Array:
    return range_error(arithmetic, [1, *of(), *(_factor(each.size) for each in upstream)], 1)


def _factor(sizes: Array) -> float:
    """At least 2, so that the product of two factors covers their sum as well."""
    return max(float(sizes.max()) if sizes.size else 0.0, 2.0)
