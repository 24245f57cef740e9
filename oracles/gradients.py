"""Reverse mode over Bounded arrays: a gradient is one more formula, and so has a bound of its own."""

import operator
from collections import defaultdict
from collections.abc import Sequence
from functools import cache, partial, reduce

import numpy as np

from ulpcheck.oracles.bounded import Bounded, widen
from ulpcheck.oracles.engine import graph
from ulpcheck.oracles.engine.ball import Ball
from ulpcheck.oracles.formats import Array, Format
from ulpcheck.oracles.functions import either, stored, with_gradient

# One part of a gradient can reach autograd's sum as several: through a norm, x has a path of its own, one
# by the mean and one by each factor of the square. These are the additions beyond the first.
HIDDEN_PATHS = 3


def gradients(seeds: Sequence[tuple[Bounded, Bounded]], inputs: Sequence[Bounded]) -> list[Bounded]:
    """The gradient in each of `inputs` of sum(result * upstream), over the (result, upstream) `seeds`."""
    order = _sources_first([result for result, _ in seeds])
    wanted = set(inputs)
    for array in order:
        if any(source in wanted for source, _ in array.sources):
            wanted.add(array)

    parts: defaultdict[Bounded, list[Bounded]] = defaultdict(list)
    for result, upstream in seeds:
        parts[result].append(upstream)
    found = {}
    for array in reversed(order):
        if array in wanted:
            found[array] = _gathered(parts.pop(array), array.gathers_in)
        for source, pullback in array.sources:
            if source in wanted:
                parts[source].append(pullback(found[array], array))
    return [found[each] if each in found else each.constant(0).expand(each.shape) for each in inputs]


def _gathered(parts: list[Bounded], format: Format | None) -> Bounded:
    if format is None or len(parts) == 1:
        return reduce(operator.add, parts)
    arithmetic = parts[0].arithmetic
    roundings = (len(parts) + HIDDEN_PATHS) * arithmetic.unit
    if not format.holds(arithmetic.working):
        parts = [stored(each) for each in parts]
        roundings += (len(parts) - 2) * format.unit  # the last sum's rounding is the array's own

    def any_order(*balls: Ball) -> Array:
        mass = np.asarray(sum(ball.reach for ball in balls))
        return np.where(mass < format.overflow, roundings * mass, np.inf)

    return widen(reduce(operator.add, parts), any_order, *parts)


def either_with_gradients(*spellings: Bounded) -> Bounded:
    """`either`, whose gradient may also be that of any spelling.

    Spellings share no intermediates in general, so each is differentiated all the way back to the inputs.
    """
    # A stored tensor may have an alias that gathers its gradients. That comes later, and takes its place.
    ends = {
        each.node: each
        for each in _sources_first(list(spellings))
        if isinstance(each.node, graph.Leaf) and all(source.node is each.node for source, _ in each.sources)
    }
    inputs = list(ends.values())

    @cache
    def of_each_spelling(upstream: Bounded) -> list[list[Bounded]]:
        return [gradients([(spelling, upstream)], inputs) for spelling in spellings]

    def pullback(position: int, upstream: Bounded, _: Bounded) -> Bounded:
        return either(*(found[position] for found in of_each_spelling(upstream)))

    sources = [(each, partial(pullback, position)) for position, each in enumerate(inputs)]
    return with_gradient(either(*spellings), *sources)


def _sources_first(results: list[Bounded]) -> list[Bounded]:
    order: dict[Bounded, None] = {}
    opened: set[Bounded] = set()
    stack = list(results)
    while stack:
        if stack[-1] in opened:
            order.setdefault(stack.pop())
        else:
            opened.add(stack[-1])
            stack.extend([source for source, _ in stack[-1].sources])
    return list(order)
