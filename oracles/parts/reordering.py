"""Admitting a kernel that computes a formula in another order. notebooks/another_order.ipynb derives this.

A traced bound follows one order of operations. A kernel with another rounds where the formula does not, so
it may also do these three things.

* Round the factors of a sum of products to storage, as a tensor core needs; merge its parts in any way; read
  a stored log-softmax in backward; compute scalars in float32; and shift a number before scaling it.
* Round any other step, while that costs a few roundings of the element or of its neighbours.
* Along a scan, be a few roundings of the neighbours off even where the formula is exact.
"""

import copy
import math
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from ulpcheck.oracles.arithmetic import Arithmetic
from ulpcheck.oracles.arrays import asarray
from ulpcheck.oracles.bounded import Bounded, apply
from ulpcheck.oracles.engine.ball import Ball, Machine
from ulpcheck.oracles.engine.graph import Leaf, Node, Reduction
from ulpcheck.oracles.engine.simulation import Step, noise_of
from ulpcheck.oracles.engine.tables import JOINS, define, without_error
from ulpcheck.oracles.engine.views import View
from ulpcheck.oracles.formats import FLOAT32, FLOAT64, Array, Format
from ulpcheck.oracles.functions import rounded
from ulpcheck.oracles.parts.rewriting import computing, finite, nodes_of, rewritten, with_operands
from ulpcheck.oracles.rules import elementwise, rounding, sums
from ulpcheck.oracles.rules.allowances import allowance, derived_bound

# What other roundings may cost, in roundings of the result: beside any neighbours, and along a scan.
ROUNDINGS, ALONG_A_SCAN = 16, 8
# Merging two parts as a + t (b - a) loses this many roundings of the product of the operands' norms.
MERGING = 4
# In working precision, each step may be rounded this many times.
REPEATS = 4
# Fewer neighbours than this may all be small by chance, so they get as many times more.
ENOUGH = 16
# The allowance is a worst case. This share of it is simulated.
TYPICAL_SHARE = 1 / 4


def with_rounded_factors(results: Sequence[Bounded]) -> list[Bounded]:
    """The same graph, with the factors of each sum of products rounded, and its scalars less exact."""
    angles, lost, saved = _angles(results), _lost_by_scalars(results), _behind_log_softmax(results)

    def change(node: Node, twin: Node) -> Node:
        storage = node.arithmetic.storage
        if node in angles:
            return twin
        if lost and _is_scalar(node):
            return Bounded(twin).admitting(computed_in_float32, lost=lost).node
        if isinstance(node, Reduction) and node.primitive == sums.dot:
            factors = [rounded(Bounded(each), storage, in_range=True).node for each in twin.operands[:2]]
            product = Bounded(with_operands(twin, [*factors, *twin.operands[2:]]))
            sizes = [rms(Bounded(each), node.axes) for each in twin.operands[:2]]
            return product.admitting(parts_merged, *sizes, count=node.params["count"]).node
        if node.primitive == elementwise.multiply and node.operands[1].origin in saved:
            return Bounded(twin).admitting(exp_of_a_stored_number, saved[node.operands[1].origin]).node
        if node.primitive in (elementwise.add, elementwise.subtract) and _is_affine(node):
            shifted = rounded(Bounded(twin), node.arithmetic.working, scale=1)  # as (x + a) * m + b
            return rounded(shifted, node.arithmetic.working, scale=1).node
        if node.primitive == sums.sum and computing(node.operands[0]).primitive == elementwise.multiply:
            once = rounded(Bounded(twin.operands[0]), storage, scale=1, in_range=True)
            return with_operands(twin, [rounded(once, storage, scale=1, in_range=True).node])
        return twin

    return rewritten(results, change)


@allowance
def parts_merged(arithmetic: Arithmetic, own: Ball, first: Ball, second: Ball, *, count: int) -> Array:
    """In working precision. The product of the factors' norms is `count` times that of their rms."""
    return asarray(MERGING * arithmetic.accumulator.unit * count * first.size * second.size)


def _is_affine(node: Node) -> bool:
    """Whether the sum is x * m + c, with numbers m and c."""
    term, c = map(computing, node.operands)
    return (
        term.primitive == elementwise.multiply and _is_scalar(c) and _is_scalar(computing(term.operands[1]))
    )


def _behind_log_softmax(results: Sequence[Bounded]) -> dict[Node, Bounded]:
    """The exp in each result that is x - log(sum(exp(x))), shifted or not, with that result."""
    found: dict[Node, Bounded] = {}
    for result in results:
        node = computing(result.node)
        steps = [computing(node.operands[1])] if node.primitive == elementwise.subtract else []
        steps += [computing(x) for each in steps if each.primitive == elementwise.add for x in each.operands]
        for kind in (elementwise.log, sums.sum):
            steps = [computing(each.operands[0]) for each in steps if each.primitive == kind]
        found |= {x: Bounded(node) for x in steps if x.primitive == elementwise.exp and x.shape == node.shape}
    return found


@allowance
def exp_of_a_stored_number(arithmetic: Arithmetic, own: Ball, exponent: Ball) -> Array:
    return asarray(np.nan_to_num(arithmetic.storage.unit * exponent.size * own.size))


def _angles(results: Sequence[Bounded]) -> set[Node]:
    """The steps behind a sine or a cosine, whose error is an angle's absolute one. They stay as written."""
    waves = [node for node in nodes_of(results) if node.primitive in (elementwise.sin, elementwise.cos)]
    return set(nodes_of([Bounded(each.operands[0]) for each in waves]))


def _is_scalar(node: Node) -> bool:
    is_number = isinstance(node, Leaf) and not node.name and node.params.get("source") is FLOAT64
    return is_number and math.prod(node.shape) == 1


def _lost_by_scalars(results: Sequence[Bounded]) -> float:
    """The relative error of 1 - beta, if beta is rounded first. It spreads to whatever is made of beta.

    Python's 1 - 0.999 is known by its last bits, which are zero: taking it from 1 is exact.
    """
    nodes = [node for node in nodes_of(results) if isinstance(node, Leaf) and _is_scalar(node)]
    sizes = {abs(float(node.array.item())) for node in nodes}
    differences = [x for x in sizes if 0 < x < 1 / 2 and 1 - (1 - x) == x and FLOAT32.round(x) != x]
    return results[0].arithmetic.unit / min(differences) if differences else 0.0


@allowance
def computed_in_float32(arithmetic: Arithmetic, own: Ball, *, lost: float) -> Array:
    """A factor near 1, as of a weight decay, errs by a share of its distance from 1."""
    error = lost * np.minimum(own.size, np.abs(1 - own.size))
    return np.where(FLOAT32.round(own.size) == own.size, 0, error)


def with_rounded_steps(results: Sequence[Bounded]) -> list[Bounded]:
    """The same graph, with the result of each step rounded to storage."""
    angles = _angles(results)

    def change(node: Node, twin: Node) -> Node:
        is_a_step = node.operands and not isinstance(node, View) and node.primitive != rounding.round
        if not is_a_step or node in angles or node.format is not node.arithmetic.working:
            return twin
        if node.primitive in (sums.dot, sums.sum):  # its terms have been rounded already
            return rounded(Bounded(twin), node.arithmetic.storage).node
        twin = copy.copy(twin)
        twin.format = node.arithmetic.storage
        return twin

    return rewritten(results, change)


def of_other_steps(results: Sequence[Bounded], formats: Sequence[Format]) -> Iterator[Bounded]:
    """Results whose bounds are only what rounding other steps adds. Each is stored in its format."""
    working = results[0].arithmetic.working
    narrow = [each for each, format in zip(results, formats, strict=True) if not format.holds(working)]
    stepwise = iter(with_rounded_steps(narrow))
    for x, format in zip(results, formats, strict=True):
        in_storage = [] if format.holds(working) else [next(stepwise)]
        yield x.admitting(other_steps, neighbours(x, []), *in_storage, stored_in=format)


@derived_bound
def other_steps(
    arithmetic: Arithmetic, own: Ball, near: Ball, stepwise: Ball | None = None, *, stored_in: Format
) -> Array:
    most = ROUNDINGS * near.size
    extra = np.fmin((REPEATS - 1) * own.error, most * arithmetic.working.unit)
    if stepwise is not None:
        extra = np.fmax(extra, np.fmin(stepwise.error - own.error, most * stored_in.unit))
    return asarray(extra)


def neighbours(x: Bounded, axes: Sequence[int]) -> Bounded:
    """For each element, the rms along `axes` and along its row, or its own size if that is more."""
    pooled = tuple(sorted({*axes, *range(x.ndim)[-1:]}))
    count = math.prod(x.shape[axis] for axis in pooled)
    return apply(larger_size, x, rms(x, pooled), times=max(ENOUGH / max(count, 1), 1))


@without_error
def larger_size(m: Machine, a: Ball, b: Ball, times: float) -> Array:
    # An underflow costs a rounding of the least normal number. This size admits REPEATS of them.
    least = m.arithmetic.storage.smallest_normal * REPEATS / ROUNDINGS
    return m.numbers.lift(np.maximum(np.maximum(finite(a.size), b.size) * times, least))


def rms(x: Bounded, axes: tuple[int, ...], times: float = 1) -> Bounded:
    """What is not finite counts as zero."""
    count = max(math.prod(x.shape[axis] for axis in axes), 1)
    return Bounded(Reduction(scaled_norm, [x.node], axes, times=times / math.sqrt(count)))


@without_error
def scaled_norm(m: Machine, a: Ball, axes: tuple[int, ...], times: float) -> Array:
    """Of numbers whose squares could leave the range. It is for rules to read; no kernel computes it."""
    sizes = finite(a.size)
    top = sizes.max(axes, keepdims=True, initial=FLOAT64.smallest_normal)
    return m.numbers.lift(top * (times * np.sqrt(((sizes / top) ** 2).sum(axes, keepdims=True))))


JOINS[scaled_norm] = define("hypot", lambda m, a, b: m.numbers.lift(np.hypot(a.size, b.size)))


def decays(results: Sequence[Bounded]) -> tuple[set[str], list[Bounded]]:
    """The inputs that reach an exp by no sum, as a recurrence's gates do; and those exps' arguments."""
    sources: dict[Node, frozenset[str]] = {}
    for node in nodes_of(results):
        own = [node.name] if isinstance(node, Leaf) and node.name and node.params.get("source") else []
        operands = () if isinstance(node, Reduction) else node.operands
        sources[node] = frozenset(own).union(*(sources[each] for each in operands))
    exps = [node for node, names in sources.items() if names and node.primitive == elementwise.exp]
    return {name for node in exps for name in sources[node]}, [Bounded(node.operands[0]) for node in exps]


@allowance
def another_order(arithmetic: Arithmetic, own: Ball, extra: Ball) -> Array:
    return extra.size


@allowance
def within_neighbours(arithmetic: Arithmetic, own: Ball, extra: Ball, near: Ball) -> Array:
    return np.minimum(extra.size, ROUNDINGS * arithmetic.storage.unit * near.size)


@noise_of(another_order)
def _independent(step: Step, own: Ball, extra: Ball, **params: Any) -> Array:
    """It has no part that the elements share, so an error of scale still shows."""
    return step.plus(step.chance.by_position(TYPICAL_SHARE * np.broadcast_to(extra.size, own.value.shape)))
