"""Reverse mode, as a reading of the graph: a gradient is one more formula, and so has a bound of its own."""

import math
import operator
from collections import defaultdict
from collections.abc import Callable, Sequence
from functools import cache, partial, reduce
from typing import Any

import numpy as np

from ulpcheck.oracles import pullbacks
from ulpcheck.oracles.arithmetic import Arithmetic
from ulpcheck.oracles.arrays import asarray
from ulpcheck.oracles.bounded import Bounded, Pullback
from ulpcheck.oracles.engine.ball import Ball
from ulpcheck.oracles.engine.graph import Node, in_order
from ulpcheck.oracles.engine.simulation import Step, moved, noise_of
from ulpcheck.oracles.engine.views import Held
from ulpcheck.oracles.formats import Array, Format
from ulpcheck.oracles.functions import either, stored, with_gradient
from ulpcheck.oracles.rules.allowances import allowance

# A built-in oracle gives its input one gradient, where autograd may add up several. In a norm, x has a direct
# path, one through the mean, and one through each factor of the square. That is three more additions.
HIDDEN_PATHS = 3


def gradients(seeds: Sequence[tuple[Bounded, Bounded]], inputs: Sequence[Bounded]) -> list[Bounded]:
    """The gradient in each of `inputs` of sum(result * upstream), over the (result, upstream) `seeds`."""
    sources = _sources([result for result, _ in seeds])
    wanted = {each.node for each in inputs}
    for node, own in sources.items():
        if any(source in wanted for source, _ in own):
            wanted.add(node)

    parts: defaultdict[Node, list[Bounded]] = defaultdict(list)
    for result, upstream in seeds:
        parts[result.node].append(upstream)
    found = {}
    for node in reversed(sources):
        if node in wanted:
            found[node] = _gathered(parts.pop(node), node)
        for source, pullback in sources[node]:
            if source in wanted:
                parts[source].append(pullback(found[node], Bounded(node)))
    return [found[x.node] if x.node in found else x.constant(0).expand(x.shape) for x in inputs]


def _gathered(parts: list[Bounded], node: Node) -> Bounded:
    format = node.gathers_in
    if format is None or len(parts) == 1:
        return reduce(operator.add, parts)
    arithmetic = parts[0].arithmetic
    roundings, each = (len(parts) + HIDDEN_PATHS) * arithmetic.unit, 0.0
    if not format.holds(arithmetic.working):
        if isinstance(node, Held):
            each = format.unit
        else:
            parts = [stored(part) for part in parts]
            roundings += (len(parts) - 2) * format.unit  # the last sum's rounding is the array's own
    total: Bounded = reduce(operator.add, parts)
    return total.admitting(parts_in_any_order, *parts, roundings=roundings, held_in=format, each=each or None)


@allowance
def parts_in_any_order(
    arithmetic: Arithmetic, own: Ball, *parts: Ball, roundings: float, held_in: Format, each: float | None
) -> Array:
    """`each` is lost by every addition but that of a zero, which is all that most slices add."""
    mass = asarray(sum(part.reach for part in parts))
    additions = np.maximum(sum(part.reach > held_in.smallest for part in parts) - 1, 0) if each else 0
    return np.where(mass < held_in.overflow, (roundings + additions * (each or 0)) * mass, np.inf)


@noise_of(parts_in_any_order)
def _roundings_of_partial_sums(step: Step, own: Ball, *parts: Ball, **params: Any) -> Array:
    return step.plus(step.chance.scattered(moved(own), step.own_bound() / math.sqrt(len(parts))))


def with_gradients_of(
    result: Bounded,
    spellings: Sequence[Bounded],
    inputs: Sequence[Bounded],
    combine: Callable[..., Bounded] = either,
) -> Bounded:
    """`result`, whose gradient in each input is the spellings' gradients combined.

    Spellings share no intermediates in general, so each is differentiated all the way back to the inputs.
    """

    @cache
    def of_each_spelling(upstream: Bounded) -> list[list[Bounded]]:
        return [gradients([(spelling, upstream)], inputs) for spelling in spellings]

    def pullback(position: int, upstream: Bounded, _: Bounded) -> Bounded:
        return combine(*(found[position] for found in of_each_spelling(upstream)))

    reached = _sources(spellings)
    sources = [(each, partial(pullback, at)) for at, each in enumerate(inputs) if each.node in reached]
    return with_gradient(result, *sources)


def depends_on(result: Bounded, inputs: Sequence[Bounded]) -> bool:
    """Whether a gradient would reach any of them."""
    return not _sources([result]).keys().isdisjoint(each.node for each in inputs)


def _sources(results: Sequence[Bounded]) -> dict[Node, Sequence[tuple[Node, Pullback]]]:
    """Each node that a gradient can reach, with its sources, and after them."""
    of = cache(pullbacks.sources)
    order = in_order([each.node for each in results], lambda node: [source for source, _ in of(node)])
    return {node: of(node) for node in order}
