"""nll_loss, cross_entropy and logsumexp. notebooks/losses.ipynb derives the allowances.

With class weights w, smoothing e, C classes and the target as a distribution q, a row's loss and gradient are

    a = w (q (1 - e) + e/C)        loss = -sum(a log p)        gradient = s (p sum(a) - a)

Here p is the softmax and s the upstream gradient, which a mean divides by the summed weight of the targets
that are not ignored. As in torch, a row of probabilities need not sum to 1, and then a mean divides by the
rows. An infinite loss with a weight of 0 is not judged, and nor is a mean whose weights sum to 0.

Beside what softmax.py admits, a kernel may

* multiply its factors in any order, and divide for a mean before or after it sums;
* with smoothing, reduce the two parts of the loss apart, or form logsumexp(x) * sum(a) - sum(a * x). That
  cancels, so `strict` does not admit it;
* form the target's p - 1 from the other classes, as Liger's kernel does;
* under `round_saved`, store each of these once in half precision: the log-probabilities or the logsumexp, and
  the p that backward recomputes from them; each row's loss; s and s a; the gradient, before the upstream one
  multiplies it; and the totals of the losses and of the weights. Only the totals must not overflow there,
  since a finite mean must not become infinite just because the batch is large.

A reference that widens its logits first means its gradient to be good to a few roundings. It admits none of
the stored logarithms, and no stored p before 1 is subtracted.

A running sum in half precision, and a rounded sum of exponentials, need `loose`.
"""

import math
import operator
from collections.abc import Callable
from functools import partial, reduce

import numpy as np

from ulpcheck.errors import BadValue
from ulpcheck.oracles.arithmetic import Arithmetic
from ulpcheck.oracles.arrays import asarray
from ulpcheck.oracles.bounded import Bounded, Dims, Pullback, where
from ulpcheck.oracles.engine.ball import Ball
from ulpcheck.oracles.engine.simulation import Step, moved, noise_of
from ulpcheck.oracles.formats import Array
from ulpcheck.oracles.functions import either, exp, rounded, with_gradient
from ulpcheck.oracles.parts.loss_rows import Batch, Factors, product, staged
from ulpcheck.oracles.rules.allowances import allowance, more_roundings, unjudged
from ulpcheck.oracles.rules.rounding import rounding_error
from ulpcheck.oracles.softmax import (
    SHIFT_ROUNDINGS,
    Softmax,
    shift,
    through_base_two,
    through_shift,
)

# exp(x) is zero for x below -VANISHES, in every format, however x was rounded.
VANISHES = 1024.0
# (p - 1) - smoothing / C + smoothing rounds two numbers of the size of p - 1, however small the result.
SMOOTHING_ROUNDINGS = 2


def nll_loss(
    input: Bounded,
    target: Bounded,
    weight: Bounded | None = None,
    ignore_index: int = -100,
    reduction: str = "mean",
    all_ignored: str = "nan",
) -> Bounded:
    batch = Batch(input, target, weight, ignore_index, reduction)
    if batch.index is None:
        raise BadValue("nll_loss takes class indices as its target; for probabilities, use cross_entropy")

    def gradient(dy: Bounded, _: Bounded) -> Bounded:
        direct, from_stored_scale = batch.scaled(dy, *batch.row_weight)
        if from_stored_scale is not None:
            direct = _stored_before_scaling(direct, batch.by_row(dy))
        return batch.put(-either(direct, from_stored_scale=from_stored_scale))

    loss = batch.reduced(partial(product, -batch.pick(input), *batch.row_weight), same_terms=weight is None)
    return with_gradient(batch.or_if_all_ignored(loss, all_ignored), (input, gradient))


def cross_entropy(
    input: Bounded,
    target: Bounded,
    weight: Bounded | None = None,
    ignore_index: int = -100,
    reduction: str = "mean",
    label_smoothing: float = 0.0,
    all_ignored: str = "nan",
    is_upcast: bool = False,
) -> Bounded:
    """`is_upcast` if a reference widens the logits first, so that p - 1 is formed before it is stored."""
    batch = Batch(input, target, weight, ignore_index, reduction)
    softmax, wanted = Softmax(input, batch.axis), _Wanted(batch, target, label_smoothing)
    sources: list[tuple[Bounded, Pullback]] = [(input, partial(_input_gradient, softmax, wanted, is_upcast))]
    if batch.index is None:
        sources.append((target, partial(_target_gradient, softmax, wanted)))
    return with_gradient(batch.or_if_all_ignored(_loss(softmax, wanted), all_ignored), *sources)


def logsumexp(input: Bounded, dim: Dims = -1, keepdim: bool = False, is_upcast: bool = False) -> Bounded:
    """`is_upcast` if a reference widens the logits first, so that the result is saved as wide."""
    axes = input.axes(dim)
    shape = [1 if axis in axes else size for axis, size in enumerate(input.shape)]
    if len(axes) == 1:
        x, axis = input, axes[0]
    else:
        others = [each for each in range(input.ndim) if each not in axes]
        x, axis = input.permute(*others, *axes).reshape(math.prod(shape), input.count(axes)), 1
    # An infinite maximum is the result. Its row has no softmax, and libraries differ on the gradient there.
    top = shift(x, axis)
    is_infinite = abs(top.exact()) >= math.inf
    no_softmax = x.constant(0).admitting(unjudged, because="the maximum is infinite")
    softmax = Softmax(x, axis, where(is_infinite, no_softmax, top))

    def gradient(dy: Bounded, _: Bounded) -> Bounded:
        p = exp(softmax.log_probabilities)
        recomputed = staged(p) if is_upcast else _recomputed(p, softmax)
        from_saved = recomputed * dy if x.arithmetic.rounds_between_stages() else None
        return either(through_shift(p * dy, x, axis), from_saved_logarithms=from_saved)

    result = with_gradient(where(is_infinite, top, softmax.logsumexp), (x, gradient)).reshape(shape)
    return result if keepdim else result.squeeze(axes)


class _Wanted:
    """The target, smoothed and weighted: what multiplies each log-probability.

    It is `remaining * row_weight` on the target's class, if it has one, plus `each * spread` on every class.
    """

    def __init__(self, batch: Batch, target: Bounded, label_smoothing: float) -> None:
        self.batch = batch
        self.remaining: Factors = []
        self.each: Factors = []
        self.spread: Factors | None = None
        if label_smoothing:
            smoothing = batch.x.scalar(label_smoothing)
            self.remaining, self.each = [1 - smoothing], [smoothing / batch.x.count(batch.axis)]
            self.spread = batch.class_weight
        if batch.index is None:
            smoothed = target * self.remaining[0] + self.each[0] if label_smoothing else target
            self.spread, self.each = [product(smoothed, *batch.class_weight)], []


# Cross entropy, forward.

_Part = tuple[Factors, Factors]  # of a loss: what differs from row to row, and what the rows share


def _loss(softmax: Softmax, wanted: _Wanted) -> Bounded:
    batch, parts = wanted.batch, list[_Part]()
    if wanted.spread is not None:
        parts.append(([_over_all_classes(softmax, wanted.spread, batch.index is not None)], wanted.each))
    if batch.index is not None:
        parts.append(([_at_the_target(softmax, batch), *batch.row_weight], wanted.remaining))
    is_one_logarithm = wanted.spread is None and not batch.row_weight
    by_rows = batch.reduced(partial(_row_losses, parts), is_staged=is_one_logarithm)
    has_two_totals = len(parts) > 1 and batch.reduction != "none"
    return either(by_rows, parts_reduced_apart=_parts_reduced_apart(parts, batch) if has_two_totals else None)


def _at_the_target(softmax: Softmax, batch: Batch) -> Bounded:
    logit = batch.pick(softmax.x)
    return -staged(through_base_two(logit - softmax.top - softmax.log_total, logit))


def _over_all_classes(softmax: Softmax, weights: Factors, are_shared: bool) -> Bounded:
    """-sum(weights * log-probabilities)."""
    direct = -product(staged(softmax.log_probabilities), *weights).sum(softmax.dim)
    is_fused = softmax.x.contract.shift_sensitive
    return either(
        direct, from_the_logits=_from_the_logits(softmax, weights, are_shared) if is_fused else None
    )


def _from_the_logits(softmax: Softmax, weights: Factors, are_shared: bool) -> Bounded:
    """The same sum as a fused kernel forms it. It may store the total of weights that all rows share."""
    x, axis = softmax.x, softmax.dim
    mass = product(*weights).sum(axis) if weights else x.constant(x.count(axis))
    if weights and are_shared:
        mass = staged(mass, overflows=False)
    return product(softmax.logsumexp, mass) - product(x, *weights).sum(axis)


def _row_losses(parts: list[_Part], *scale: Bounded) -> Bounded:
    return reduce(operator.add, [product(*rows, *shared, *scale) for rows, shared in parts])


def _parts_reduced_apart(parts: list[_Part], batch: Batch) -> Bounded:
    """Each part is reduced before it gets its factor. Its sum over the classes must not overflow."""
    totals = [
        product(batch.reduced(partial(product, *rows), overflows=False), *shared) for rows, shared in parts
    ]
    return reduce(operator.add, totals)


# Cross entropy, backward.


def _input_gradient(softmax: Softmax, wanted: _Wanted, is_upcast: bool, dy: Bounded, _: Bounded) -> Bounded:
    batch, p = wanted.batch, exp(softmax.log_probabilities)
    scales = batch.scales(dy)
    dx = through_shift(_from_probabilities(p, wanted, scales[0], lambda each: each), batch.x, batch.axis)
    if batch.index is not None:
        at_target = batch.put(product(*scales[0], *batch.row_weight))
        dx = dx.admitting(target_from_the_others, at_target, p, count=dx.count(batch.axis))
    if not dx.arithmetic.rounds_between_stages():
        return dx
    if is_upcast:  # a stored scale still costs only one more rounding of the result
        return _stored_before_scaling(
            rounded(dx, dx.arithmetic.storage, scale=1, in_range=True), batch.by_row(dy)
        )
    in_stages = _from_probabilities(_recomputed(p, softmax), wanted, scales[-1], staged)
    return either(_stored_before_scaling(dx, batch.by_row(dy)), in_stages=in_stages)


def _target_gradient(softmax: Softmax, wanted: _Wanted, dy: Bounded, _: Bounded) -> Bounded:
    factors = [staged(softmax.log_probabilities), *wanted.batch.class_weight, *wanted.remaining]
    direct, from_stored_scale = wanted.batch.scaled(dy, *factors)
    return -either(direct, from_stored_scale=from_stored_scale)


def _from_probabilities(
    p: Bounded, wanted: _Wanted, scale: Factors, handed_on: Callable[[Bounded], Bounded]
) -> Bounded:
    """p * sum(d) - d, where d = scale * wanted is minus the gradient of the log-probabilities."""
    # One more factor stands for the rounding of (p - 1) * scale.
    in_base_two = SHIFT_ROUNDINGS if p.contract.shift_sensitive else 0
    one = p.constant(1).admitting(more_roundings, times=in_base_two, by="going to base 2 and back")
    batch, scale = wanted.batch, [*scale, one]
    peak = product(*scale, *batch.row_weight, *wanted.remaining)
    if wanted.spread is None:
        peak = handed_on(peak)
        return product(p, peak) - batch.put(peak)
    d = product(*scale, *wanted.each, *wanted.spread).expand(p.shape)
    d = handed_on(d if batch.index is None else d + batch.put(peak))
    return product(p, d.sum(batch.axis)) - d


@allowance
def target_from_the_others(arithmetic: Arithmetic, dx: Ball, factor: Ball, p: Ball, *, count: int) -> Array:
    """At the target, p - 1 may be -sum(the other classes' weights) / total, which does not cancel.

    Both sums add the same weights, whose errors are already in the bound of p. This adds the roundings that
    each sum makes by itself.
    """
    contract, depth = arithmetic.contract, arithmetic.effective_depth(count)
    # An online sum rescales at most once for each addition, and the average weight meets at most half of a
    # row's rescalings.
    rescales = min(depth, (count - 1) / 2) if contract.online else 0
    of_sums = 2 * (depth + rescales) * arithmetic.accumulator.unit
    of_rest = arithmetic.function_error(contract.divide_ulps) + SMOOTHING_ROUNDINGS * arithmetic.unit
    # fmax drops a NaN, where the gradient is NaN too.
    return asarray(np.fmax((of_sums + of_rest) * factor.size * (1 - p.size), 0))


def _recomputed(p: Bounded, softmax: Softmax) -> Bounded:
    """Probabilities that backward recomputes from stored logarithms, and may then store in turn."""
    return staged(p.admitting(saved_logarithms, softmax.log_probabilities, softmax.logsumexp))


@allowance
def saved_logarithms(arithmetic: Arithmetic, p: Ball, y: Ball, logsumexp: Ball) -> Array:
    size = np.fmax(np.fmin(y.reach, VANISHES), logsumexp.reach)
    return asarray(p.reach * np.expm1(rounding_error(arithmetic, arithmetic.storage, size, in_range=True)))


@noise_of(saved_logarithms)
def _roundings_of_both(step: Step, p: Ball, y: Ball, logsumexp: Ball) -> Array:
    half_ulp, chance = step.m.arithmetic.storage.rounding_error, step.chance
    of_own = chance.rounding(np.maximum(moved(y), -VANISHES), half_ulp(np.fmin(y.size, VANISHES)))
    of_row = chance.again().rounding(moved(logsumexp), half_ulp(logsumexp.size))
    return step.plus(p.size * np.expm1(of_own + of_row))


def _stored_before_scaling(dx: Bounded, dy: Bounded) -> Bounded:
    """A fused forward stores the gradient before it knows `dy`."""
    return rounded(dx, dx.arithmetic.storage, scale=1, in_range=True).admitting(underflow_before_scaling, dy)


@allowance
def underflow_before_scaling(arithmetic: Arithmetic, dx: Ball, dy: Ball) -> Array:
    return asarray(dy.size * (arithmetic.storage.smallest / 2))
