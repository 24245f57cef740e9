"""softmax, log_softmax and their gradients. notebooks/softmax.ipynb derives the rules below the formulas."""

import math
from functools import partial

import numpy as np

from ulpcheck.oracles.arithmetic import TREE_LEAF, Arithmetic
from ulpcheck.oracles.bounded import Bounded, Dims, where, widen
from ulpcheck.oracles.engine import graph
from ulpcheck.oracles.engine.ball import Ball, Machine
from ulpcheck.oracles.formats import Array
from ulpcheck.oracles.functions import either, exp, log, saved, with_gradient

# Going through base 2 and back rounds a number the size of a logit up to six times. The rule below acts on
# the numerator and on the denominator, so each gets half.
SHIFT_ROUNDINGS = 3
# The roundings of one term of autograd's gradient: down to the shift by two paths, of four operations each.
TERM_ROUNDINGS = 8
# Into base 2 and out again, a gradient meets two products and their two constants. One comes before the sum.
BASE_ROUNDINGS = 4


def softmax(input: Bounded, dim: int = -1, masked_rows: str = "nan") -> Bounded:
    x, masked = _without_masked_rows(input, dim, masked_rows)
    top = shift(x, dim)
    weights = exp(x - top)
    y = weights / denominator(weights, top, dim)

    def gradient(dy: Bounded, _: Bounded) -> Bounded:
        dx = through_shift(softmax_backward(dy, y, dim), x, dim)
        return _before_normalising(_or_from_saved(dx, y, partial(softmax_backward, dy, dim=dim)), dy, y, dim)

    result = with_gradient(y, (x, gradient))
    return result if masked is None else where(masked, 0, result)


def log_softmax(input: Bounded, dim: int = -1) -> Bounded:
    top = shift(input, dim)
    centred = input - top
    y = through_base_two(centred - log(denominator(exp(centred), top, dim)), input)

    def gradient(dy: Bounded, _: Bounded) -> Bounded:
        dx = _rebased(log_softmax_backward(_rebased(dy, 1), y, dim), BASE_ROUNDINGS - 1)
        dx = through_shift(dx, input, dim)
        return _or_from_saved(dx, y, partial(log_softmax_backward, dy, dim=dim))

    return with_gradient(y, (input, gradient))


def softmax_backward(grad_output: Bounded, output: Bounded, dim: int = -1) -> Bounded:
    weighted = output * grad_output
    projection = weighted.sum(dim)
    return either(weighted - output * projection, output * (grad_output - projection))


def log_softmax_backward(grad_output: Bounded, output: Bounded, dim: int = -1) -> Bounded:
    return grad_output - exp(output) * grad_output.sum(dim)


def shift(x: Bounded, dim: Dims) -> Bounded:
    """The largest logit. Any shift gives the same softmax, so an error in finding it does not count.

    A shift-sensitive kernel rounds numbers of this size, as x - logsumexp(x) does, and that counts.
    """
    top = x.max(dim).exact()
    if not x.contract.shift_sensitive:
        return top
    return widen(top, lambda ball: SHIFT_ROUNDINGS * x.arithmetic.unit * ball.size, top)


def denominator(weights: Bounded, top: Bounded, dim: Dims) -> Bounded:
    """The sum of exp(x - top), as online softmax, a running logsumexp and exp(x - lse) also form it."""
    arithmetic, count = weights.arithmetic, weights.count(dim)
    total = weights.sum(dim)
    if weights.contract.online and count > 1:
        # A weight is rescaled at most once for each larger one: never the largest, and on average by half
        # of the row.
        rescales = arithmetic.rescales(count)
        each = arithmetic.function_error(weights.contract.exp_ulps) + arithmetic.unit

        def error(s: Ball, top: Ball) -> Array:
            rescaled = rescales * each * np.clip(s.size - 1, 0, s.size / 2)
            # A join's rounding is also no larger than what it adds, or twice that in the sum.
            joined = s.size * join_error(arithmetic, count, top.size + np.log(np.maximum(s.size, 1)))
            return np.asarray(np.fmax(rescaled, np.minimum(joined, 2 * (s.size - 1))))

        total = widen(total, error, total, top)
    return either(total, exp(log(total))) if weights.contract.shift_sensitive else total


def join_error(arithmetic: Arithmetic, count: int, logsumexp: Array) -> Array:
    """Of a running logsumexp, which is rounded each time that logaddexp joins a block of terms to it."""
    is_admitted = arithmetic.contract.online and arithmetic.contract.shift_sensitive
    joins = arithmetic.effective_depth(-(-count // TREE_LEAF)) if is_admitted else 0
    return joins * arithmetic.unit * logsumexp


def through_shift(dx: Bounded, x: Bounded, dim: int) -> Bounded:
    """Admits autograd through the shift, whose gradient is the row's sum: zero, but for its rounding error.

    That residue lands on whichever logit was the maximum, or a running maximum. Autograd also divides by
    the denominator before it sums, so that each of the n terms can underflow.
    """
    if not x.ndim:
        return dx
    (axis,) = x.axes(dim)
    shares = Bounded(graph.Scan(partial(_running_maxima, axis=axis), x.node, axis))
    underflow = x.count(dim) * x.arithmetic.floor

    def residue(share: Ball, row: Ball) -> Array:
        return np.where(share.size > 0, share.size * (row.error + x.count(dim) * underflow), 0) + underflow

    return widen(dx, residue, shares, dx.sum(dim))


def _running_maxima(m: Machine, x: Ball, axis: int) -> Ball:
    """1 at each new maximum of a row. Logits that only equal the maximum so far share 1 between them."""
    value = m.numbers.lower(x.value)
    so_far = np.roll(np.maximum.accumulate(value - x.error, axis), 1, axis)
    np.moveaxis(so_far, axis, 0)[0] = -np.inf
    tied = (value + x.error == so_far) & (so_far > -np.inf)
    shares = (value + x.error > so_far) + tied / np.maximum(tied.sum(axis, keepdims=True), 1)
    return Ball(m.numbers, m.numbers.lift(shares))


def _before_normalising(dx: Bounded, dy: Bounded, y: Bounded, dim: int) -> Bounded:
    """Autograd through weights * (1 / total) sums dy * weights, which can overflow where dy * y does not.

    A block's own maximum, which any logit may be, gets a residue. No term there exceeds y max|dy|.
    """
    arithmetic, count = y.arithmetic, y.count(dim)
    roundings = (arithmetic.effective_depth(count) + TERM_ROUNDINGS) * arithmetic.unit * y.contract.online

    def error(y: Ball, top: Ball) -> Array:
        return y.size * np.where(count * top.size < arithmetic.working.overflow, roundings * top.size, np.inf)

    return widen(dx, error, y, abs(dy).max(dim))


def _or_from_saved(dx: Bounded, y: Bounded, backward: "partial[Bounded]") -> Bounded:
    rounded = saved(y)
    return dx if rounded is y else either(dx, backward(rounded))


def through_base_two(y: Bounded, x: Bounded) -> Bounded:
    """A log-probability formed in base 2 is rounded more often, and x * log2(e) can overflow."""
    if not y.contract.shift_sensitive:
        return y
    limit, roundings = y.arithmetic.working.largest * math.log(2), SHIFT_ROUNDINGS * y.arithmetic.unit
    return widen(
        y, lambda y, x: np.where(np.maximum(y.size, x.size) < limit, roundings * y.size, np.inf), y, x
    )


def _rebased(gradient: Bounded, roundings: int) -> Bounded:
    """Autograd through base 2 multiplies by ln(2) and later by log2(e), which magnifies an underflow."""
    if not gradient.contract.shift_sensitive:
        return gradient
    unit, floor = gradient.arithmetic.unit, gradient.arithmetic.floor / math.log(2)
    return widen(gradient, lambda own: roundings * unit * own.size + floor, gradient)


def _without_masked_rows(x: Bounded, dim: int, convention: str) -> tuple[Bounded, Bounded | None]:
    """Under the "zero" convention: logits with each row of -inf made harmless, and those rows."""
    if convention == "nan":
        return x, None
    masked = (x.max(dim).exact() <= -math.inf).exact()
    return where(masked, 0, x), masked
