"""Attention: softmax(query @ key.T * scale + mask) @ value. notebooks/attention.ipynb derives the allowances.

Two families of kernel are admitted beside the plain formula in working precision. The flash algorithm
(`online`) rounds the operands of each matrix product to storage, and recomputes the probabilities from a
saved logsumexp. A chain of library calls (`round_saved`) rounds the result of each call to storage.

`online` also admits a rescale at each new maximum, delta = sum(dO * O) from the stored output, each head's
gradient stored before a group's are added, and ring attention's merge of two outputs. Every contract admits
the scale on the product, on one operand, or split between both.
"""

from functools import partial

import numpy as np

from ulpcheck.errors import BadValue
from ulpcheck.oracles.arithmetic import Arithmetic
from ulpcheck.oracles.arrays import asarray
from ulpcheck.oracles.bounded import Bounded, dot, where
from ulpcheck.oracles.engine.ball import Ball
from ulpcheck.oracles.engine.simulation import Step, moved, noise_of
from ulpcheck.oracles.formats import Array, Shape
from ulpcheck.oracles.functions import either, passed_on, rounded, total, undefined, with_gradient
from ulpcheck.oracles.rules.allowances import allowance, derived_bound
from ulpcheck.oracles.rules.rounding import rounding_error
from ulpcheck.oracles.softmax import Softmax, rescale_error, term_error, through_shift, without_masked_rows

# out - sigmoid(gap) * (out - block) rounds the sum under the sigmoid's quotient, a difference and a product.
LERP_ROUNDINGS = 3


def scaled_dot_product_attention(
    query: Bounded,
    key: Bounded,
    value: Bounded,
    attn_mask: Bounded | None = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    scale: float | None = None,
    enable_gqa: bool = False,
    masked_rows: str = "zero",
    causal_corner: str = "top_left",
    kept: Bounded | None = None,
) -> Bounded:
    """By default as torch's: a row with every key masked gives zeros, and the causal mask starts top left.

    Dropout needs the weights that were `kept`. The others still count in the softmax's denominator.
    """
    if dropout_p and kept is None:
        raise BadValue(f"dropout_p must be 0, not {dropout_p}: a random result has no oracle")
    batch = _batch(query, key, value, enable_gqa)
    query, key, value = (_shared(each, batch) for each in (query, key, value))
    if kept is not None:
        value = value * value.scalar(1 / (1 - dropout_p))
    scores = _scores(query, key, scale)
    if attn_mask is not None:
        scores = _masked(scores, attn_mask)
    if is_causal and 0 not in scores.shape:
        scores = scores + _causal_bias(scores.shape[-2], scores.shape[-1], causal_corner == "bottom_right")
    if masked_rows == "zero" or 0 in scores.shape:
        return _attend(scores, value, kept)
    evened, is_empty = without_masked_rows(scores, -1)
    if masked_rows == "mean":
        return _attend(evened, value, kept)
    # What such a row's NaN does to the gradients differs from kernel to kernel.
    output = _attend(scores, value, kept)
    output = with_gradient(output, (output, lambda g, _: undefined(g, is_empty, "the row is NaN")))
    return with_gradient(where(is_empty, np.nan, output), (output, passed_on))


def _scores(query: Bounded, key: Bounded, scale: float | None) -> Bounded:
    """query @ key.T * scale, with the scale applied to the product, to one operand, or in part to each."""
    head = max(query.shape[-1], 1)
    factor = head**-0.5 if scale is None else scale
    scalar = query.scalar(factor)
    if scale is None:
        scalar = either(query.constant(head) ** -0.5, given_as_a_number=scalar)
    stage = partial(_handed_on, scale=abs(factor) or 1.0)
    q, k = stage(query), stage(key)
    return with_gradient(
        stage(q @ k.T) * scalar,
        (query, lambda g, _: stage(stage(g) @ k) * scalar),
        (key, lambda g, _: stage(stage(g).T @ q) * scalar),
    )


def _masked(scores: Bounded, mask: Bounded) -> Bounded:
    pairs = zip(mask.shape[::-1], scores.shape[::-1], strict=False)
    if mask.ndim > scores.ndim or any(own not in (1, wanted) for own, wanted in pairs):
        raise BadValue(f"attn_mask has shape {mask.shape}, which does not broadcast to {scores.shape}")
    if mask.leaf and mask.leaf.dtype == bool:
        return scores + where(mask, 0, -np.inf).exact()
    summed = scores + mask
    stored = _handed_on(summed)
    return summed if stored.node.format is summed.node.format else with_gradient(stored, (summed, passed_on))


def _causal_bias(queries: int, keys: int, ends_with_the_keys: bool) -> Array:
    """Each row of the mask is the one before it shifted by one place, so all are views of one array."""
    row = np.full(queries + keys - 1, -np.inf, np.float32)
    row[: keys if ends_with_the_keys else queries] = 0
    return np.lib.stride_tricks.sliding_window_view(row, keys)[::-1]


def _attend(scores: Bounded, value: Bounded, kept: Bounded | None) -> Bounded:
    """softmax(scores) @ value."""
    keys = scores.shape[-1]
    forward, p = (_handed_on(each, is_operand=True) for each in _probabilities(scores))

    def dropped(x: Bounded) -> Bounded:
        return x if kept is None else where(kept, x, 0)

    def score_gradient(dy: Bounded, _: Bounded) -> Bounded:
        """p * (dp - delta), where dp = dy @ value.T and delta = sum(p * dp)."""
        dy = dy.admitting(divided_first, keys=keys)
        weighted = _handed_on(p * dropped(_handed_on(dy @ value.T)))
        delta = either(weighted.sum(-1), from_the_output=dot(dy, _handed_on(output, is_operand=True), -1))
        top, widest = (abs(dy) @ abs(value).T).max(-1), abs(value).sum(-1).max(-2)
        residue = dy.constant(0).expand(p.shape).admitting(through_a_maximum, p, top, widest, keys=keys)
        return _handed_on(weighted - p * delta + through_shift(residue, scores, -1), is_operand=True)

    output = dropped(forward) @ value
    output = output.admitting(merged_by_blocks, abs(value).max(-2), scores.max(-1), keys=keys)
    return with_gradient(output, (scores, score_gradient), (value, lambda dy, _: dropped(p).T @ dy))


def _probabilities(scores: Bounded) -> tuple[Bounded, Bounded]:
    """Those that forward multiplies the values by, and those that backward recomputes."""
    logits, is_empty = without_masked_rows(scores.exact(), -1)
    softmax = Softmax(logits, -1)
    p = where(is_empty, 0, softmax.probabilities)
    if scores.contract.online:
        p = p.admitting(rescaled_with_the_output, keys=scores.shape[-1])
    again = p.admitting(saved_logsumexp, softmax.top, softmax.log_total) if scores.contract.round_saved else p
    return with_errors_of(scores, softmax.top, p, again)


def with_errors_of(logits: Bounded, top: Bounded, p: Bounded, recomputed: Bounded) -> tuple[Bounded, Bounded]:
    """Forward's softmax `p` along the last axis, and backward's. Both come with only their own roundings."""
    row, count = (logits, top, total(p, -1, _up, logits, top)), p.count(-1)
    forward = p.admitting(inexact_logits, *row, count=count, recomputed=False)
    return forward, recomputed.admitting(inexact_logits, *row, count=count, recomputed=True)


def _up(p: Ball, logits: Ball, top: Ball) -> Array:
    """Infinite where nothing is known of the logit, and zero where the whole row must be NaN."""
    if logits.error.max(initial=0) < 1:
        up = p.size * np.expm1(logits.error)
    else:  # a probability that float64 has lost may count again
        below = logits.numbers.lower(top.value - logits.value)
        up = np.exp(logits.error + np.where(p.size > 0, np.log(p.size), -below)) * -np.expm1(-logits.error)
    return np.where(np.isinf(logits.error), np.inf, np.fmax(up, 0))


@derived_bound
def inexact_logits(
    arithmetic: Arithmetic, own: Ball, logits: Ball, top: Ball, row: Ball, *, count: int, recomputed: bool
) -> Array:
    """How far a softmax moves when its logits' own errors are not small.

    A logit's error moves the numerator and the denominator the same way, so it partly cancels. Bounding one
    operation at a time would miss that.

    Let a logit be off by e. Its weight p then grows by at most up = p (exp(e) - 1). Let U be the row's sum of
    up. After normalising, the weight is off by at most (up (1 - p) + p (U - up)) (1 + U), which vanishes
    where one logit dominates. Backward may recompute the weight from a logsumexp, with logits that were
    rounded another way. Nothing cancels then, and it is off by up + (p + up) U.
    """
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


@allowance
def rescaled_with_the_output(arithmetic: Arithmetic, p: Ball, *, keys: int) -> Array:
    """Flash rescales the output so far at each new maximum, as it does the denominator.

    The largest weight is never rescaled, and every other is at most a half.
    """
    return asarray(p.reach * rescale_error(arithmetic, keys) * np.minimum(2 * (1 - p.size + p.error), 1))


@allowance
def merged_by_blocks(
    arithmetic: Arithmetic, output: Ball, top_value: Ball, top_score: Ball, *, keys: int
) -> Array:
    """Ring attention merges a block as out - share * (out - block), and `out` may be as large as any value.

    Later merges shrink each error along with its block's share. The final shares add up to 1, so the error
    does not grow with the number of blocks.
    """
    lerp = LERP_ROUNDINGS * arithmetic.unit + arithmetic.division
    merges = arithmetic.contract.online and keys > 1
    error = np.where(merges & (top_score.value != -np.inf), lerp * top_value.size, 0)
    # Until the last division, every weight may be 1.
    return np.where(keys * top_value.size >= arithmetic.accumulator.overflow, np.inf, error)


@allowance
def saved_logsumexp(arithmetic: Arithmetic, p: Ball, top: Ball, log_total: Ball) -> Array:
    """Backward reads it from storage. A row is not judged if that could change its weights e-fold."""
    size = top.size + log_total.size
    exponent = rounding_error(arithmetic, arithmetic.storage, size, scale=1, in_range=True)
    return np.where(exponent < 1, p.reach * np.expm1(exponent), np.inf)


@noise_of(saved_logsumexp)
def _one_rounding_of_each_row(step: Step, p: Ball, top: Ball, log_total: Ball) -> Array:
    most = step.m.arithmetic.storage.unit * (top.size + log_total.size)
    error = step.chance.rounding(moved(top) + moved(log_total), most)
    return step.plus(np.where(most < 1, p.size * np.expm1(error), np.nan))


@allowance
def divided_first(arithmetic: Arithmetic, dy: Ball, *, keys: int) -> Array:
    """Autograd divides dy by the denominator first, where it can underflow."""
    return asarray(np.minimum(dy.size, keys * arithmetic.floor))


@allowance
def through_a_maximum(
    arithmetic: Arithmetic, zero: Ball, p: Ball, top: Ball, widest: Ball, *, keys: int
) -> Array:
    """What autograd leaves on a row's or a tile's maximum if that is not detached.

    The terms of dp may be added before normalising, and their magnitudes add up to at most `top`. In online
    attention, autograd also multiplies dy by the rescaling factor first. If that underflows, the `widest`
    value magnifies the loss: once in the key's own term, and once in its share of the output's.
    """
    underflow = keys * arithmetic.floor if arithmetic.contract.online else 0.0
    fits, term = 2 * keys * top.size < arithmetic.working.overflow, p.reach * top.size
    error = term_error(arithmetic, keys) * term + 2 * np.fmin(term, underflow * widest.size)
    return np.where(fits, error, np.inf)


def _handed_on(x: Bounded, is_operand: bool = False, scale: float = 1) -> Bounded:
    """`x` as one library call hands it to the next, or as flash rounds the operand of a product.

    A kernel may round a multiple of `x` in its place, such as a weight before it is normalised.
    """
    storage, working = x.arithmetic.storage, x.arithmetic.working
    is_admitted = x.contract.round_saved or (is_operand and x.contract.online)
    is_stored = is_admitted and storage.precision <= working.precision
    return rounded(x, storage if is_stored else working, scale=scale)


def _shared(x: Bounded, batch: Shape) -> Bounded:
    """`x` for every head of the batch. Each head's gradient may be stored before they are added."""
    if x.shape[:-2] == batch:
        return x
    if x.ndim > 2 and x.shape[-3] not in (1, batch[-1]):
        x = x.take(np.arange(x.shape[-3]).repeat(batch[-1] // x.shape[-3]), -3)
    x = x.expand((*batch, *x.shape[-2:]))
    return with_gradient(x, (x, lambda g, _: _handed_on(g, is_operand=True)))


def _batch(query: Bounded, key: Bounded, value: Bounded, enable_gqa: bool) -> Shape:
    """The output's leading axes."""
    shapes = f"query has shape {query.shape}, key {key.shape} and value {value.shape}"
    if min(query.ndim, key.ndim, value.ndim) < 2 + enable_gqa:
        axes = "heads, length, head size" if enable_gqa else "length, head size"
        raise BadValue(f"{shapes}; each must be (..., {axes})")
    if query.shape[-1] != key.shape[-1] or key.shape[-2] != value.shape[-2]:
        raise BadValue(f"{shapes}; key needs the head size of query and the length of value")
    leading = [each.shape[:-2] for each in (query, key, value)]
    if enable_gqa:
        heads = query.shape[-3]
        if any(own != heads and (not own or heads % own) for *_, own in leading):
            raise BadValue(f"{shapes}; the heads of key and value must divide those of query")
        leading = [(*each[:-1], heads) for each in leading]
    try:
        return np.broadcast_shapes(*leading)
    except ValueError:
        raise BadValue(f"{shapes}; leading axes must broadcast, or heads need enable_gqa=True") from None
