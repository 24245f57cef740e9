"""How far a softmax moves when its logits' own errors are not small. notebooks/attention.ipynb derives it.

A logit's error moves the numerator and the denominator the same way, so it partly cancels. Bounding one
operation at a time would miss that.

Let a logit be off by e. Its weight p then grows by at most up = p (exp(e) - 1). Let U be the row's sum of up.
After normalising, the weight is off by at most (up (1 - p) + p (U - up)) (1 + U), which vanishes where one
logit dominates. Backward may recompute the weight from a logsumexp, with logits that were rounded another
way. Nothing cancels then, and it is off by up + (p + up) U.
"""

import numpy as np

from ulpcheck.oracles.arithmetic import Arithmetic
from ulpcheck.oracles.bounded import Bounded
from ulpcheck.oracles.engine.ball import Ball
from ulpcheck.oracles.formats import Array
from ulpcheck.oracles.functions import total
from ulpcheck.oracles.rules.allowances import derived_bound


def with_errors_of(logits: Bounded, top: Bounded, p: Bounded, recomputed: Bounded) -> tuple[Bounded, Bounded]:
    """Forward's softmax `p` along the last axis, and backward's. Both come with only their own roundings."""
    row, count = (logits, top, total(p, -1, _up, logits, top)), p.count(-1)
    forward = p.admitting(moved, *row, count=count, recomputed=False)
    return forward, recomputed.admitting(moved, *row, count=count, recomputed=True)


def _up(p: Ball, logits: Ball, top: Ball) -> Array:
    """Infinite where nothing is known of the logit, and zero where the whole row must be NaN."""
    if logits.error.max(initial=0) < 1:
        up = p.size * np.expm1(logits.error)
    else:  # a probability that float64 has lost may count again
        below = logits.numbers.lower(top.value - logits.value)
        up = np.exp(logits.error + np.where(p.size > 0, np.log(p.size), -below)) * -np.expm1(-logits.error)
    return np.where(np.isinf(logits.error), np.inf, np.fmax(up, 0))


@derived_bound
def moved(
    arithmetic: Arithmetic, own: Ball, logits: Ball, top: Ball, row: Ball, *, count: int, recomputed: bool
) -> Array:
    p, up, all_up = own.size, _up(own, logits, top), row.size
    if recomputed:
        shift = up + (p + up) * all_up
    else:
        absorbed = 2.0**-50 * all_up  # what the two differences can lose in float64
        shift = np.minimum((up * (1 - p) + p * (all_up - up) + absorbed) * (1 + all_up), 1)
    # The kernel sums the weights as moved. That sum can lose more than the exact one, up to all they moved.
    lost = np.minimum(all_up, arithmetic.depth(count) * arithmetic.accumulator.unit)
    error = own.error + shift * (1 + own.error / (p + arithmetic.floor)) + (p + shift) * lost
    is_masked = logits.numbers.lower(logits.value) == -np.inf
    error = np.where(np.isnan(p), own.error, np.where(is_masked, 0, np.where(np.isnan(error), np.inf, error)))
    return np.where(np.isinf(all_up), np.inf, error)
