"""Scaled dot-product attention. docs/operators/attention.md derives the rules below the formula.

Two families of kernel are admitted beside the plain formula in working precision. The flash algorithm
(`online`) rounds the operands of each matrix product to storage, and recomputes the probabilities from a
saved logsumexp. A chain of library calls (`round_saved`) rounds the result of each call to storage.
"""

import math
from functools import partial

import numpy as np

from ulpcheck.errors import BadValue
from ulpcheck.oracles.arithmetic import Arithmetic
from ulpcheck.oracles.bounded import Bounded, dot, widen
from ulpcheck.oracles.engine import graph
from ulpcheck.oracles.engine.ball import Ball, Machine
from ulpcheck.oracles.formats import Array, Format, Shape
from ulpcheck.oracles.functions import either, with_gradient
from ulpcheck.oracles.softmax import SHIFT_ROUNDINGS, TERM_ROUNDINGS, join_error, through_shift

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
) -> Bounded:
    """As torch's: a row with every key masked gives zeros, and the causal mask starts at the top left."""
    if dropout_p:
        raise BadValue(f"dropout_p must be 0, not {dropout_p}: a random result has no oracle")
    batch = _batch(query, key, value, enable_gqa)
    query, key, value = (_shared(each, batch) for each in (query, key, value))
    scores = _scores(query, key, scale)
    if attn_mask is not None:
        scores = _masked(scores, attn_mask)
    if is_causal and 0 not in scores.shape:
        scores = scores + _causal_bias(*scores.shape[-2:])
    return _attend(scores, value)


def _scores(query: Bounded, key: Bounded, scale: float | None) -> Bounded:
    """query @ key.T * scale, with the scale applied to the product, to one operand, or in part to each."""
    head = max(query.shape[-1], 1)
    factor = head**-0.5 if scale is None else scale
    scalar = query.scalar(factor)
    if scale is None:
        scalar = either(query.constant(head) ** -0.5, scalar)
    stage = partial(_rounded, format=_between_stages(query.arithmetic), scale=abs(factor) or 1.0)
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
    if isinstance(mask.node, graph.Leaf) and mask.node.array.dtype == bool:
        return scores + Bounded(graph.Leaf(mask.arithmetic, mask.node.array, _bias))
    format = _between_stages(scores.arithmetic)
    return scores + mask if format.holds(scores.arithmetic.working) else _rounded(scores + mask, format)


def _bias(m: Machine, allowed: Array) -> Ball:
    return Ball(m.numbers, m.numbers.lift(np.where(allowed, 0, -np.inf)))


def _causal_bias(queries: int, keys: int) -> Array:
    """Each row is the last one moved along, so one row's memory serves them all."""
    row = np.concatenate([np.zeros(queries, np.float32), np.full(keys - 1, -np.inf, np.float32)])
    return np.lib.stride_tricks.sliding_window_view(row, keys)[::-1]


def _attend(scores: Bounded, value: Bounded) -> Bounded:
    """softmax(scores) @ value."""
    arithmetic, keys = scores.arithmetic, scores.shape[-1]
    operand, stage = _before_products(arithmetic), _between_stages(arithmetic)

    def probabilities(recomputed: bool) -> Bounded:
        rule = partial(_probabilities, recomputed=recomputed)
        return _rounded(Bounded(graph.Scan(rule, scores.node, scores.ndim - 1)), operand)

    def by_blocks(top: Ball, score: Ball) -> Array:
        # A lerp takes the block's share off the output so far, which may hold any value at full weight.
        # What later blocks leave of each share adds up to 1, so the number of blocks does not count.
        lerp = LERP_ROUNDINGS * arithmetic.unit + arithmetic.function_error(arithmetic.contract.divide_ulps)
        merges = arithmetic.contract.online and keys > 1
        error = np.where(merges & (score.value != -np.inf), lerp * top.size, 0)
        # Until the last division, every weight may be 1.
        return np.where(keys * top.size >= arithmetic.accumulator.overflow, np.inf, error)

    output = widen(probabilities(False) @ value, by_blocks, abs(value).max(-2), scores.max(-1))
    p = probabilities(True)

    def score_gradient(dy: Bounded, _: Bounded) -> Bounded:
        # Autograd divides dy by the denominator first, where it can underflow.
        dy = widen(dy, lambda own: np.minimum(own.size, keys * arithmetic.floor), dy)
        weighted = _rounded(p * _rounded(dy @ value.T, stage), stage)
        delta = either(weighted.sum(-1), dot(dy, _rounded(output, operand), -1))
        gradient = weighted - p * delta + _shift_residue(scores, p, abs(dy), abs(value))
        return _rounded(gradient, operand)

    return with_gradient(output, (scores, score_gradient), (value, lambda dy, _: p.T @ dy))


def _probabilities(m: Machine, scores: Ball, recomputed: bool) -> Ball:
    """softmax along the last axis, of scores whose own errors need not be small.

    Let score j be off by e, and up = p (exp(e) - 1), with U the row's sum of these. Normalised weights are
    off by at most (up (1 - p) + p (U - up)) (1 + U), which vanishes where one key dominates. Those that
    backward recomputes from a logsumexp, and from scores rounded another way, are off by up + (p + up) U.
    """
    numbers, last = m.numbers, (scores.value.ndim - 1,)
    top = numbers.max(scores.value, last)
    is_empty = top == -np.inf
    top = np.where(is_empty, numbers.lift(np.zeros(1)), top)
    weights = numbers.apply("exp", scores.value - top)
    total = numbers.sum(weights, last) + numbers.lift(is_empty)
    exact = Ball(numbers, weights / total)

    p, below, log_total = exact.size, numbers.lower(top - scores.value), np.log(numbers.lower(total))
    is_open = below < np.inf
    own, common = _softmax_errors(m.arithmetic, scores.value.shape[-1], numbers.size(top), log_total)
    slack = scores.error + own + np.where(is_open, below, 0) * _exp_growth(m.arithmetic)
    up = np.exp(slack - below - log_total) * -np.expm1(-slack)
    all_up = up.sum(last, keepdims=True)
    if recomputed:
        moved = up + (p + up) * all_up
        if m.arithmetic.contract.round_saved:
            common = common + m.arithmetic.storage.unit * (numbers.size(top) + log_total)
    else:
        absorbed = 2.0**-50 * all_up  # what the two differences can lose in float64
        moved = np.minimum((up * (1 - p) + p * (all_up - up) + absorbed) * (1 + all_up), 1)
    error = moved + (p + moved) * np.expm1(common) + is_open * m.arithmetic.floor
    error = np.where((common < 1) & ~np.isnan(error), error, np.inf)
    is_certain = np.isfinite(scores.errors).all(last, keepdims=True)
    return exact.with_error(np.where(is_certain, np.where(np.isnan(p), 0, error), np.inf))


def _softmax_errors(arithmetic: Arithmetic, keys: int, top: Array, log_total: Array) -> tuple[float, Array]:
    """The relative errors of one weight, which normalising sees, and of a whole row, which it does not."""
    contract, unit = arithmetic.contract, arithmetic.unit
    exp = arithmetic.function_error(contract.exp_ulps)
    rescales = arithmetic.rescales(keys)
    summing = math.expm1(min(arithmetic.depth(keys) * arithmetic.accumulator.unit, 1))
    common = np.full_like(
        top, summing + 2 * rescales * unit + arithmetic.function_error(contract.divide_ulps)
    )
    if contract.shift_sensitive:
        common += join_error(arithmetic, keys, top + log_total)
        common += (
            2 * SHIFT_ROUNDINGS * unit * top + 2 * contract.log_absolute_ulps * arithmetic.registers.unit
        )
        common += log_total * (arithmetic.function_error(contract.log_ulps) + _exp_growth(arithmetic) + unit)
    return (1 + rescales) * exp, common


def _exp_growth(arithmetic: Arithmetic) -> float:
    """The error of exp(score - top) for each unit of its argument: the subtraction's, and a fast exp's."""
    return arithmetic.unit + 2 * arithmetic.contract.exp_ulps_per_unit * arithmetic.registers.unit


def _shift_residue(scores: Bounded, p: Bounded, dy: Bounded, value: Bounded) -> Bounded:
    """Zero, with the error that autograd leaves on a row's or a tile's maximum if that is not detached.

    `dy` and `value` are magnitudes. The terms of dy @ value.T may be added before normalising. Through a
    rescale, dy is multiplied by it first, and the value magnifies what underflows there: once in
    the key's own term, and once in its share of the output's.
    """
    arithmetic, keys = scores.arithmetic, scores.shape[-1]
    roundings = (arithmetic.effective_depth(keys) + TERM_ROUNDINGS) * arithmetic.unit
    underflow = keys * arithmetic.floor if arithmetic.contract.online else 0.0

    def noise(p: Ball, top: Ball, widest: Ball) -> Array:
        fits, term = 2 * keys * top.size < arithmetic.working.overflow, p.reach * top.size
        return np.where(fits, roundings * term + 2 * np.fmin(term, underflow * widest.size), np.inf)

    zero, widest = scores.constant(0).expand(p.shape), value.sum(-1).max(-2)
    return through_shift(widen(zero, noise, p, (dy @ value.T).max(-1), widest), scores, -1)


def _between_stages(arithmetic: Arithmetic) -> Format:
    return _narrowest(arithmetic) if arithmetic.contract.round_saved else arithmetic.working


def _before_products(arithmetic: Arithmetic) -> Format:
    return _narrowest(arithmetic) if arithmetic.contract.online else _between_stages(arithmetic)


def _narrowest(arithmetic: Arithmetic) -> Format:
    return min(arithmetic.storage, arithmetic.working, key=lambda format: format.precision)


def _rounded(x: Bounded, format: Format, scale: float = 1.0) -> Bounded:
    """`x` rounded to `format`, perhaps as a multiple: x * scale, or a weight before it is normalised.

    So the error is u |x| and not half an ulp of x, and it is in range only if x * scale is too.
    """
    floor, limit = x.arithmetic.underflow(format) / min(scale, 1), format.overflow / max(scale, 1)

    def error(own: Ball) -> Array:
        reach = own.reach
        return np.where(reach < limit, format.unit * reach + np.minimum(reach, floor), np.inf)

    return widen(x, error, x)


def _shared(x: Bounded, batch: Shape) -> Bounded:
    """`x` for every head of the batch. Each head's gradient may be stored before they are added."""
    if x.shape[:-2] == batch:
        return x
    if x.ndim > 2 and x.shape[-3] not in (1, batch[-1]):
        x = x.take(np.arange(x.shape[-3]).repeat(batch[-1] // x.shape[-3]), -3)
    x = x.expand((*batch, *x.shape[-2:]))
    return with_gradient(x, (x, lambda g, _: _rounded(g, _before_products(x.arithmetic))))


def _batch(query: Bounded, key: Bounded, value: Bounded, enable_gqa: bool) -> Shape:
    """The output's leading axes."""
    shapes = f"query has shape {query.shape}, key {key.shape} and value {value.shape}"
    if min(query.ndim, key.ndim, value.ndim) < 2 + enable_gqa:
        raise BadValue(f"{shapes}; each must be (..., {'heads, ' * enable_gqa}length, head size)")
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
