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
from collections.abc import Callable

import numpy as np

from ulpcheck.errors import BadValue
from ulpcheck.oracles.arithmetic import Arithmetic
from ulpcheck.oracles.arrays import asarray
from ulpcheck.oracles.bounded import Bounded, Dims, where
from ulpcheck.oracles.engine.ball import Ball
from ulpcheck.oracles.engine.simulation import Step, moved, noise_of
from ulpcheck.oracles.formats import Array
from ulpcheck.oracles.functions import either, exp, saved, with_gradient
from ulpcheck.oracles.parts.loss_rows import Batch, Factors, product, staged
from ulpcheck.oracles.rules.allowances import allowance, more_roundings, unjudged, wider
from ulpcheck.oracles.rules.rounding import rounding_error
from ulpcheck.oracles.softmax import SHIFT_ROUNDINGS, Softmax, base_two, shift, through_shift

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
        scale, stored_scale = batch.scales(dy)
        dx = product(*scale, *batch.row_weight)
        if stored_scale:
            in_stages = product(*stored_scale, *batch.row_weight)
            dx = either(_stored_before_scaling(dx, batch.by_row(dy)), from_stored_scale=in_stages)
        return batch.put(-dx)

    loss = batch.reduced([-batch.pick(input), *batch.row_weight], same_terms=weight is None)
    return with_gradient(batch.or_if_all_ignored(loss, all_ignored), (input, gradient))


def cross_entropy(
    input: Bounded,
    target: Bounded,
    weight: Bounded | None = None,
    ignore_index: int = -100,
    reduction: str = "mean",
    label_smoothing: float = 0.0,
    all_ignored: str = "nan",
    target_kind: str = "auto",
    is_upcast: bool = False,
) -> Bounded:
    """`is_upcast` if a reference widens the logits first, so that p - 1 is formed before it is stored."""
    if target_kind != "auto" and target.shape != input.shape:
        raise BadValue(f"target_kind={target_kind!r} needs a target of input's shape, not {target.shape}")
    batch = Batch(input, target, weight, ignore_index, reduction)
    entropy = _CrossEntropy(batch, target, label_smoothing, is_upcast)
    sources = [(input, entropy.input_gradient)]
    if batch.index is None and target_kind != "detached":
        sources.append((target, entropy.target_gradient))
    return with_gradient(batch.or_if_all_ignored(entropy.loss(), all_ignored), *sources)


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


class _CrossEntropy:
    """Its `a` is `remaining * row_weight` on the target's class, if any, plus `each * spread` on all."""

    def __init__(self, batch: Batch, target: Bounded, label_smoothing: float, is_upcast: bool) -> None:
        self.batch, self.softmax, self.is_upcast = batch, Softmax(batch.x, batch.axis), is_upcast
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

    def loss(self) -> Bounded:
        batch = self.batch
        if self.spread is None:
            return batch.reduced(self._at_the_target(), is_staged=not batch.row_weight)
        everywhere = [self._over_all_classes(self.spread)]
        if batch.index is None:
            return batch.reduced(everywhere)
        at_target = self._at_the_target()
        by_rows = batch.reduced(everywhere + self.each, at_target + self.remaining)
        if batch.reduction == "none":
            return by_rows
        # Each part may be reduced before it gets its factor. Its sum over the classes must not overflow.
        smooth, sharp = (batch.reduced(part, overflows=False) for part in (everywhere, at_target))
        apart = product(smooth, *self.each) + product(sharp, *self.remaining)
        return either(by_rows, parts_reduced_apart=apart)

    def _at_the_target(self) -> Factors:
        logit = self.batch.pick(self.batch.x)
        y = (logit - self.softmax.top - self.softmax.log_total).admitting(base_two, logit)
        return [-staged(y), *self.batch.row_weight]

    def _over_all_classes(self, weights: Factors) -> Bounded:
        """-sum(weights * log p). A fused kernel may store the total of weights that all rows share."""
        x, axis = self.batch.x, self.batch.axis
        direct = -product(staged(self.softmax.log_probabilities), *weights).sum(axis)
        mass = product(*weights).sum(axis) if weights else x.constant(x.count(axis))
        if weights and self.batch.index is not None:
            mass = staged(mass, overflows=False)
        fused = product(self.softmax.logsumexp, mass) - product(x, *weights).sum(axis)
        return either(direct, from_the_logits=fused if x.contract.shift_sensitive else None)

    def input_gradient(self, dy: Bounded, _: Bounded) -> Bounded:
        batch, p = self.batch, exp(self.softmax.log_probabilities)
        scale, stored_scale = batch.scales(dy)
        dx = through_shift(self._from_probabilities(p, scale, lambda each: each), batch.x, batch.axis)
        if batch.index is not None:
            at_target = batch.put(product(*scale, *batch.row_weight))
            dx = dx.admitting(target_from_the_others, at_target, p, count=dx.count(batch.axis))
        if not dx.arithmetic.rounds_between_stages():
            return dx
        if self.is_upcast:  # a stored scale still costs only one more rounding of the result
            return _stored_before_scaling(saved(dx, scale=1, in_range=True), batch.by_row(dy))
        in_stages = self._from_probabilities(_recomputed(p, self.softmax), stored_scale or scale, staged)
        return either(_stored_before_scaling(dx, batch.by_row(dy)), in_stages=in_stages)

    def target_gradient(self, dy: Bounded, _: Bounded) -> Bounded:
        factors = [staged(self.softmax.log_probabilities), *self.batch.class_weight, *self.remaining]
        scale, stored_scale = self.batch.scales(dy)
        in_stages = product(*stored_scale, *factors) if stored_scale else None
        return -either(product(*scale, *factors), from_stored_scale=in_stages)

    def _from_probabilities(self, p: Bounded, scale: Factors, stage: Callable[[Bounded], Bounded]) -> Bounded:
        """p * sum(d) - d, where d = scale * a is minus the gradient of the log-probabilities."""
        # One more factor stands for the rounding of (p - 1) * scale.
        in_base_two = SHIFT_ROUNDINGS if p.contract.shift_sensitive else 0
        one = p.constant(1).admitting(more_roundings, times=in_base_two, by="going to base 2 and back")
        batch, scale = self.batch, [*scale, one]
        peak = product(*scale, *batch.row_weight, *self.remaining)
        if self.spread is None:
            peak = stage(peak)
            return product(p, peak) - batch.put(peak)
        d = product(*scale, *self.each, *self.spread).expand(p.shape)
        d = stage(d if batch.index is None else d + batch.put(peak))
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
    of_rest = arithmetic.division + SMOOTHING_ROUNDINGS * arithmetic.unit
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
    lost = dx.arithmetic.storage.smallest / 2
    return saved(dx, scale=1, in_range=True).admitting(wider, dy, times=lost, by="underflow before scaling")
