"""The rules of primitives that choose and do not round: comparisons, selection and maxima."""

from functools import reduce
from typing import NamedTuple

import numpy as np

from ulpcheck.oracles.engine import graph
from ulpcheck.oracles.engine.ball import NO_ERROR, Ball, Machine
from ulpcheck.oracles.formats import Array


def compare(m: Machine, a: Ball, b: Ball, tie: float) -> Ball:
    """1 where a > b, 0 where a < b, and `tie` where they are equal. A tie of 1/2 is anything in [0, 1]."""
    value = np.where(a.value == b.value, tie, a.value > b.value)
    slack = a.error + b.error
    undecided = (_gap(m, a, b) <= slack) & ((slack > 0) | (tie == 0.5)) | np.isinf(slack)
    error = np.where(undecided, np.maximum(value, 1 - value), 0) if undecided.any() else NO_ERROR
    return Ball(m.numbers, m.numbers.lift(value), error)


def select(m: Machine, condition: Ball, a: Ball, b: Ball) -> Ball:
    chosen = condition.size > 0.5
    value = np.where(chosen, a.value, b.value)
    error = NO_ERROR if a.is_exact and b.is_exact else np.where(chosen, a.error, b.error)
    if not condition.is_exact:
        other = _gap(m, a, b) + np.where(chosen, b.error, a.error)
        error = np.where(
            condition.error > 0, np.maximum(error, np.where(np.isnan(other), np.inf, other)), error
        )
    return Ball(m.numbers, value, error)


def either(m: Machine, first: Ball, *others: Ball) -> Ball:
    """One exact value by several algorithms: the largest of their bounds."""
    return first.with_error(reduce(np.maximum, [other.error for other in others], first.error))


def maximum(m: Machine, a: Ball, b: Ball) -> Ball:
    top = Ball(m.numbers, m.numbers.apply("maximum", a.value, b.value))
    if a.is_exact and b.is_exact:
        return top
    return top.with_error(np.maximum(_overshoot(m, a, top), _overshoot(m, b, top)))


def largest(m: Machine, a: Ball, axes: tuple[int, ...]) -> Ball:
    top = Ball(m.numbers, m.numbers.max(a.value, axes))
    return top if a.is_exact else top.with_error(_overshoot(m, a, top).max(axes, keepdims=True, initial=0))


def could_be(m: Machine, a: Ball, top: Ball) -> Ball:
    """1 where the kernel may find `a` to be the maximum `top`, and 0 elsewhere."""
    return Ball(m.numbers, m.numbers.lift(~(_gap(m, a, top) > a.error + top.error)))


def share(m: Machine, candidate: Ball, candidates: Ball) -> Ball:
    """A candidate's share of a maximum's gradient: all of it if alone, and otherwise anything in [0, 1]."""
    contested = (candidate.size > 0) & (candidates.size > 1)
    value = np.where(contested, 0.5, candidate.size)
    return Ball(
        m.numbers, m.numbers.lift(value), np.where(contested, 0.5, 0) if contested.any() else NO_ERROR
    )


def _gap(m: Machine, a: Ball, b: Ball) -> Array:
    """|a - b|, and 0 between equal infinities."""
    return np.where(a.value == b.value, 0, m.numbers.size(a.value - b.value))


def _overshoot(m: Machine, a: Ball, top: Ball) -> Array:
    """How far above `top` the kernel's `a` can be. For the maximum itself, that is also how far below."""
    return np.where(np.isinf(a.error), np.inf, np.fmax(a.error - _gap(m, a, top), 0))


class _Top(NamedTuple):
    value: Array
    error: Array


def largest_node(operand: graph.Node, axes: tuple[int, ...]) -> graph.Node:
    def part(ball: Ball) -> _Top:
        return _Top(ball.value, ball.errors)

    def ball(m: Machine, top: _Top) -> Ball:
        return Ball(m.numbers, top.value, top.error if top.error.any() else NO_ERROR)

    return graph.Reduction(
        [operand],
        axes,
        lambda m, a: part(largest(m, a, axes)),
        lambda m, first, second: part(maximum(m, ball(m, first), ball(m, second))),
        ball,
    )
