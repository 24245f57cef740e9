"""softmax, log_softmax and their gradients. notebooks/softmax.ipynb derives the allowances.

    softmax = exp(x - max(x)) / sum(exp(x - max(x)))        its gradient = y (dy - sum(y dy))

Beside the plain formula, `standard` admits online and split softmax, exp(x - logsumexp(x)), exp2 of logits
that were multiplied by log2(e), a running logsumexp over blocks of 32 or more, a gradient from the output as
it was stored, and autograd through any of these. The "shift" is the largest logit, which kernels subtract.
"""

import math

import numpy as np

from ulpcheck.oracles.arithmetic import TREE_LEAF, Arithmetic
from ulpcheck.oracles.arrays import asarray
from ulpcheck.oracles.bounded import Bounded, Dims, where
from ulpcheck.oracles.engine.ball import Ball, Machine
from ulpcheck.oracles.engine.graph import Scan
from ulpcheck.oracles.engine.simulation import Step, moved, noise_of
from ulpcheck.oracles.engine.tables import without_error
from ulpcheck.oracles.formats import Array
from ulpcheck.oracles.functions import either, exp, log, saved, with_gradient
from ulpcheck.oracles.rules.allowances import allowance, more_roundings

# A kernel that works in base 2 rounds a number as large as a logit up to six times. The shift's error reaches
# both the numerator and the denominator, so giving it three roundings covers all six.
SHIFT_ROUNDINGS = 3
# Autograd takes each term of the gradient back to the shift by two paths, of four roundings each.
TERM_ROUNDINGS = 8
# In base 2, a gradient is multiplied by ln(2) and later by log2(e). Both products round, and so do both
# constants. The first product comes before the row's sum.
BASE_ROUNDINGS = 4


def softmax(input: Bounded, dim: int = -1, masked_rows: str = "nan") -> Bounded:
    x, masked = (input, None) if masked_rows == "nan" else without_masked_rows(input, dim)
    y = Softmax(x, dim).probabilities

    def gradient(dy: Bounded, _: Bounded) -> Bounded:
        from_saved = softmax_backward(dy, saved(y), dim) if y.arithmetic.rounds_between_stages() else None
        dx = either(through_shift(softmax_backward(dy, y, dim), x, dim), from_saved_output=from_saved)
        return dx.admitting(summed_before_normalising, y, abs(dy).max(dim), count=y.count(dim))

    result = with_gradient(y, (x, gradient))
    return result if masked is None else where(masked, 0, result)


def log_softmax(input: Bounded, dim: int = -1) -> Bounded:
    y = Softmax(input, dim).log_probabilities

    def gradient(dy: Bounded, _: Bounded) -> Bounded:
        dx = log_softmax_backward(dy.admitting(gradient_in_base_two, roundings=1), y, dim)
        dx = dx.admitting(gradient_in_base_two, roundings=BASE_ROUNDINGS - 1)
        from_saved = log_softmax_backward(dy, saved(y), dim) if y.arithmetic.rounds_between_stages() else None
        return either(through_shift(dx, input, dim), from_saved_output=from_saved)

    return with_gradient(y, (input, gradient))


def softmax_backward(grad_output: Bounded, output: Bounded, dim: int = -1) -> Bounded:
    weighted = output * grad_output
    projection = weighted.sum(dim)
    return either(weighted - output * projection, factored=output * (grad_output - projection))


def log_softmax_backward(grad_output: Bounded, output: Bounded, dim: int = -1) -> Bounded:
    return grad_output - exp(output) * grad_output.sum(dim)


class Softmax:
    """What follows from each row's shift and denominator. The losses and attention build on it too."""

    def __init__(self, x: Bounded, dim: int, top: Bounded | None = None) -> None:
        self.top = top = shift(x, dim) if top is None else top
        contract, count, centred = x.contract, x.count(dim), x - top
        # A simulated run puts the shift's roundings on each logit: an error common to a row would cancel.
        is_rounded_apart = x.arithmetic.simulated and contract.shift_sensitive
        if is_rounded_apart:
            centred = centred.admitting(roundings_of_the_shift, top, 1)
        weights = exp(centred)
        total = weights.sum(dim)
        if contract.online and count > 1:
            total = total.admitting(online_sum, top, count=count)
        if contract.shift_sensitive:
            total = either(total, by_logsumexp=exp(log(total)))
        if is_rounded_apart:
            total = total.admitting(roundings_of_the_shift, top, total)
        self.probabilities, self.log_total = weights / total, log(total)
        self.logsumexp = top + self.log_total
        self.log_probabilities = (centred - self.log_total).admitting(base_two, x)


def without_masked_rows(x: Bounded, dim: int) -> tuple[Bounded, Bounded]:
    """For the convention that a row of -inf gives zeros: harmless logits for those rows, and the rows."""
    masked = (x.max(dim).exact() <= -math.inf).exact()
    return where(masked, 0, x), masked


# Forward: logits that are rounded before the shift, and online algorithms.


def shift(x: Bounded, dim: Dims) -> Bounded:
    """The largest logit. A shift-sensitive kernel rounds numbers of this size, as x - logsumexp(x) does."""
    top = x.max(dim).exact()  # any shift gives the same result, so an error in finding it does not count
    if not x.contract.shift_sensitive:
        return top
    return top.admitting(more_roundings, times=SHIFT_ROUNDINGS, by="rounding logits before the shift")


@allowance
def roundings_of_the_shift(arithmetic: Arithmetic, own: Ball, top: Ball, slope: Ball) -> Array:
    """`slope` is how far the result moves with the shift."""
    return asarray(SHIFT_ROUNDINGS * arithmetic.unit * top.size * slope.size)


@noise_of(roundings_of_the_shift)
def _scattered_roundings(step: Step, own: Ball, top: Ball, slope: Ball) -> Array:
    return step.plus(step.chance.scattered(moved(own), step.own_bound() / math.sqrt(SHIFT_ROUNDINGS)))


@allowance
def online_sum(arithmetic: Arithmetic, total: Ball, top: Ball, *, count: int) -> Array:
    s = total.size
    # Online softmax rescales a weight whenever a larger one comes after it. That never happens to the
    # largest weight, and happens to the average one at most half as often as the row is long.
    rescaled = rescale_error(arithmetic, count) * np.clip(s - 1, 0, s / 2)
    # A running logsumexp rounds each time that it takes in a block. It cannot lose more than the block
    # adds, which caps the sum's error at twice the weights other than the largest.
    joins = arithmetic.effective_depth(-(-count // TREE_LEAF)) if arithmetic.contract.shift_sensitive else 0
    joined = s * joins * arithmetic.running.unit * (top.size + np.log(np.maximum(s, 1)))
    return asarray(np.fmax(rescaled, np.minimum(joined, 2 * (s - 1))))


def rescale_error(arithmetic: Arithmetic, count: int) -> float:
    """The relative error of a weight that has met every new maximum: an exp and a product each time."""
    running = arithmetic.running
    return arithmetic.rescales(count) * (running.function_error(running.contract.exp_ulps) + running.unit)


@allowance
def base_two(arithmetic: Arithmetic, y: Ball, x: Ball) -> Array | float:
    """In base 2, the log-probability `y` is rounded three more times, and x * log2(e) can overflow."""
    if not arithmetic.contract.shift_sensitive:
        return 0
    fits = np.maximum(y.size, x.size) < arithmetic.working.largest * math.log(2)
    return np.where(fits, SHIFT_ROUNDINGS * arithmetic.unit * y.size, np.inf)


# Backward: what autograd makes of those forward algorithms.


def through_shift(dx: Bounded, x: Bounded, dim: int) -> Bounded:
    """Admits autograd through the shift, whose gradient is the row's sum: zero, but for rounding."""
    if not x.ndim:
        return dx
    shares = Bounded(Scan(running_maxima, x.node, *x.axes(dim)))
    return dx.admitting(residue_of_the_shift, shares, dx.sum(dim), count=x.count(dim))


@allowance
def residue_of_the_shift(arithmetic: Arithmetic, dx: Ball, share: Ball, row: Ball, *, count: int) -> Array:
    """The rounding error of the row's sum, which autograd adds to each logit that was the maximum so far.

    Autograd also divides by the denominator before it sums, so that each of the n terms can underflow.
    """
    underflow = count * arithmetic.floor
    return np.where(share.size > 0, share.size * (row.error + count * underflow), 0) + underflow


@noise_of(residue_of_the_shift)
def _the_rows_error(step: Step, dx: Ball, share: Ball, row: Ball, *, count: int) -> Array:
    return step.plus(np.where(share.size > 0, -share.size * row.error, 0) + step.allowed(step.own_bound()))


@without_error
def running_maxima(m: Machine, x: Ball, axis: int) -> Array:
    """1 at each new maximum of a row. Logits that only equal the maximum so far share 1 between them."""
    value = m.numbers.lower(x.value)
    so_far, least = np.full_like(value, -np.inf), np.moveaxis(value - x.error, axis, 0)
    np.moveaxis(so_far, axis, 0)[1:] = np.maximum.accumulate(least[:-1])
    tied = (value + x.error == so_far) & (so_far > -np.inf)
    return m.numbers.lift((value + x.error > so_far) + tied / np.maximum(tied.sum(axis, keepdims=True), 1))


@allowance
def summed_before_normalising(arithmetic: Arithmetic, dx: Ball, y: Ball, top: Ball, *, count: int) -> Array:
    """Autograd through weights * (1 / total) sums dy * weights, which can overflow where dy * y does not.

    A kernel that works in blocks also sends each block's rounding error to that block's maximum, which may be
    any logit. No term of its block exceeds its y times `top`, the largest |dy|.
    """
    roundings = term_error(arithmetic.running, count) * arithmetic.contract.online
    return y.size * np.where(count * top.size < arithmetic.working.overflow, roundings * top.size, np.inf)


def term_error(arithmetic: Arithmetic, count: int) -> float:
    """The relative error of one term of autograd's gradient, on its way through a sum to a maximum."""
    return arithmetic.effective_depth(count) * arithmetic.running.unit + TERM_ROUNDINGS * arithmetic.unit


@allowance
def gradient_in_base_two(arithmetic: Arithmetic, own: Ball, *, roundings: int) -> Array | float:
    """Autograd through base 2 multiplies by ln(2) and later by log2(e), which magnifies an underflow."""
    if not arithmetic.contract.shift_sensitive:
        return 0
    return asarray(roundings * arithmetic.unit * own.size + arithmetic.floor / math.log(2))
