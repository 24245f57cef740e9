"""Rules for a kernel's freedom to reorder factors, and to hand results from stage to stage in tensors."""

from functools import partial, reduce

import numpy as np

from ulpcheck.oracles.bounded import Bounded, pointwise
from ulpcheck.oracles.engine.ball import Ball, Machine
from ulpcheck.oracles.rules import elementwise


def product(*factors: Bounded) -> Bounded:
    """The factors multiplied in any order. It has no gradient.

    The order decides only what leaves the format's range. No partial product exceeds that of the factors
    above 1, and one that underflows is then magnified by no more than that.
    """

    def rule(m: Machine, *balls: Ball) -> Ball:
        balls = tuple(sorted(balls, key=lambda ball: ball.value.size))  # the fewest passes over large ones
        result = reduce(partial(_multiply, m), balls)
        if len(balls) == 2:
            return result
        growth = reduce(np.multiply, [np.maximum(ball.reach, 1) for ball in balls])
        underflow = len(balls) * m.arithmetic.floor * growth
        return elementwise.widened(result, np.where(growth < m.arithmetic.working.largest, underflow, np.inf))

    return pointwise(rule, factors) if len(factors) > 1 else factors[0]


def _multiply(m: Machine, a: Ball, b: Ball) -> Ball:
    """Zero times an infinity or a NaN is not judged: a kernel may skip what has no weight, or may not."""
    ball = elementwise.multiply(m, a, b)
    if not np.isnan(ball.size.max(initial=0)):
        return ball
    is_open = np.isnan(ball.size) & ((a.size == 0) | (b.size == 0))
    return ball.with_error(np.where(is_open, np.inf, ball.error))


def has_stages(x: Bounded) -> bool:
    """Whether a result that is handed on in a tensor may lose precision there."""
    return x.contract.round_saved and not x.arithmetic.storage.holds(x.arithmetic.working)


def staged(x: Bounded, overflows: bool = True) -> Bounded:
    """`x` handed to the next stage in a tensor, if the contract admits that. It has no gradient.

    A total that merely grows with the sizes must not overflow there, so it gets `overflows=False`.
    """
    storage = x.arithmetic.storage

    def rule(m: Machine, ball: Ball) -> Ball:
        reach = ball.reach
        error = np.minimum(storage.rounding_error(reach), reach)  # zero is always near enough
        if not ball.error.any():  # the kernel has this very number, so its rounding is known
            error = np.fmin(error, np.abs(storage.round(reach) - reach))
        if overflows and not reach.max(initial=0) < storage.overflow:
            error = np.where(reach < storage.overflow, error, np.inf)
        return elementwise.widened(ball, error)

    return pointwise(rule, [x]) if has_stages(x) else x
