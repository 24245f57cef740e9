"""nll_loss, cross_entropy and logsumexp. notebooks/losses.ipynb derives their bounds."""

import math
import operator
from collections.abc import Callable
from functools import cached_property, partial, reduce

import numpy as np

from ulpcheck.errors import BadValue
from ulpcheck.oracles.bounded import Bounded, Dims, Pullback, where, widen
from ulpcheck.oracles.engine.ball import Ball
from ulpcheck.oracles.formats import Array
from ulpcheck.oracles.functions import either, exp, log, with_gradient
from ulpcheck.oracles.parts.loss_rows import Batch, Factors
from ulpcheck.oracles.parts.stages import has_stages, product, staged
from ulpcheck.oracles.softmax import SHIFT_ROUNDINGS, denominator, shift, through_base_two, through_shift

# exp is zero below minus this, in every format, however its argument was rounded.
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
        ways = [product(*scale, *batch.row_weight) for scale in batch.scales(dy)]
        if len(ways) > 1:
            ways[0] = _stored_before_scaling(ways[0], batch.by_row(dy))
        return batch.put(-_any_of(ways))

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
) -> Bounded:
    batch = Batch(input, target, weight, ignore_index, reduction)
    entropy = _CrossEntropy(batch, target, label_smoothing)
    sources: list[tuple[Bounded, Pullback]] = [(input, entropy.input_gradient)]
    if batch.index is None:
        sources.append((target, entropy.target_gradient))
    return with_gradient(batch.or_if_all_ignored(entropy.loss(), all_ignored), *sources)


def logsumexp(input: Bounded, dim: Dims = -1, keepdim: bool = False) -> Bounded:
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
    softmax = _Softmax(x, axis, where(is_infinite, widen(x.constant(0), lambda: math.inf), top))

    def gradient(dy: Bounded, _: Bounded) -> Bounded:
        dx = through_shift(softmax.probabilities * dy, x, axis)
        return either(dx, softmax.saved_probabilities * dy) if has_stages(x) else dx

    result = with_gradient(where(is_infinite, top, softmax.logsumexp), (x, gradient)).reshape(shape)
    return result if keepdim else result.squeeze(axes)


class _CrossEntropy:
    """-sum(a * log_softmax(x)) in each row, where a is the target, smoothed and weighted.

    a is `remaining * row_weight` on the target's class, if there is one, plus `each * spread` on every class.
    """

    def __init__(self, batch: Batch, target: Bounded, label_smoothing: float) -> None:
        x, axis = batch.x, batch.axis
        self.batch, self.softmax = batch, _Softmax(x, axis, shift(x, axis))
        self.remaining: Factors = []
        self.each: Factors = []
        self.spread: Factors | None = None
        if label_smoothing:
            smoothing = x.scalar(label_smoothing)
            self.remaining, self.each = [1 - smoothing], [smoothing / x.count(axis)]
            self.spread = batch.class_weight
        if batch.index is None:
            smoothed = target * self.remaining[0] + self.each[0] if label_smoothing else target
            self.spread, self.each = [product(smoothed, *batch.class_weight)], []

    def loss(self) -> Bounded:
        batch = self.batch
        parts: list[tuple[Factors, Factors]] = []
        if self.spread is not None:
            parts.append(([self.softmax.surprisal(self.spread, batch.index is not None)], self.each))
        if batch.index is not None:
            picked = staged(self.softmax.log_probability(batch.pick(batch.x)))
            parts.append(([-picked, *batch.row_weight], self.remaining))

        def losses(*scale: Bounded) -> Bounded:
            return reduce(operator.add, [product(*rows, *factor, *scale) for rows, factor in parts])

        loss = batch.reduced(losses, is_staged=self.spread is None and not batch.row_weight)
        if len(parts) == 1 or batch.reduction == "none":
            return loss
        # Each part may be reduced before it gets its factor. Its sum over the classes must not overflow.
        apart = [
            product(batch.reduced(partial(product, *rows), overflows=False), *factor)
            for rows, factor in parts
        ]
        return either(loss, reduce(operator.add, apart))

    def input_gradient(self, dy: Bounded, _: Bounded) -> Bounded:
        batch, scales = self.batch, self.batch.scales(dy)
        dx = self._gradient(self.softmax.probabilities, scales[0], lambda each: each)
        dx = self._or_from_the_others(through_shift(dx, batch.x, batch.axis), scales[0])
        if not has_stages(dx):
            return dx
        from_saved = self._gradient(self.softmax.saved_probabilities, scales[-1], staged)
        return either(_stored_before_scaling(dx, batch.by_row(dy)), from_saved)

    def target_gradient(self, dy: Bounded, _: Bounded) -> Bounded:
        factors = [staged(self.softmax.log_probabilities), *self.batch.class_weight, *self.remaining]
        return -_any_of([product(*scale, *factors) for scale in self.batch.scales(dy)])

    def _gradient(self, p: Bounded, scale: Factors, handed_on: Callable[[Bounded], Bounded]) -> Bounded:
        """p * sum(d) - d, where d = scale * a is minus the gradient of the log-probabilities."""
        batch, scale = self.batch, [*scale, self._one]
        peak = product(*scale, *batch.row_weight, *self.remaining)
        if self.spread is None:
            peak = handed_on(peak)
            return product(p, peak) - batch.put(peak)
        d = product(*scale, *self.each, *self.spread).expand(p.shape)
        d = handed_on(d if batch.index is None else d + batch.put(peak))
        return product(p, d.sum(batch.axis)) - d

    def _or_from_the_others(self, dx: Bounded, scale: Factors) -> Bounded:
        """At the target, p - 1 may be -sum(the other classes' weights) / total, which does not cancel.

        The weights' errors are common to both sums, and move p as usual. Each sum's own roundings are not.
        """
        batch, arithmetic, count = self.batch, dx.arithmetic, dx.count(self.batch.axis)
        if batch.index is None:
            return dx
        depth = arithmetic.effective_depth(count)
        # A rescaling comes with an addition, and the average weight meets those of at most half the row.
        rescales = min(depth, (count - 1) / 2) if dx.contract.online else 0
        of_sums = 2 * (depth + rescales) * arithmetic.accumulator.unit
        of_rest = arithmetic.function_error(dx.contract.divide_ulps) + SMOOTHING_ROUNDINGS * arithmetic.unit

        def error(factor: Ball, p: Ball) -> Array:
            # fmax drops a NaN, where the gradient is NaN too.
            return np.asarray(np.fmax((of_sums + of_rest) * factor.size * (1 - p.size), 0))

        return widen(dx, error, batch.put(product(*scale, *batch.row_weight)), self.softmax.probabilities)

    @cached_property
    def _one(self) -> Bounded:
        """One more factor, for the rounding of (p - 1) * scale; and those of going to base 2 and back."""
        x = self.batch.x
        roundings = SHIFT_ROUNDINGS if x.contract.shift_sensitive else 0
        return widen(x.constant(1), lambda: roundings * x.arithmetic.unit)


class _Softmax:
    """What the losses need of a softmax, from one maximum and one denominator for each row."""

    def __init__(self, x: Bounded, axis: int, top: Bounded) -> None:
        self.x, self.axis, self.top, self.centred = x, axis, top, x - top
        self.log_total = log(denominator(exp(self.centred), top, axis))

    @cached_property
    def logsumexp(self) -> Bounded:
        return self.top + self.log_total

    @cached_property
    def log_probabilities(self) -> Bounded:
        return through_base_two(self.centred - self.log_total, self.x)

    @cached_property
    def probabilities(self) -> Bounded:
        return exp(self.log_probabilities)

    @cached_property
    def saved_probabilities(self) -> Bounded:
        """Probabilities recomputed from stored log-probabilities or a stored logsumexp, and stored too."""
        storage, p = self.x.arithmetic.storage, self.probabilities

        def extra(p: Ball, y: Ball, lse: Ball) -> Array:
            rounding = storage.rounding_error(np.fmax(np.fmin(y.reach, VANISHES), lse.reach))
            return np.asarray(p.reach * np.expm1(rounding))

        return staged(widen(p, extra, p, self.log_probabilities, self.logsumexp))

    def log_probability(self, logit: Bounded) -> Bounded:
        return through_base_two(logit - self.top - self.log_total, logit)

    def surprisal(self, weights: Factors, are_shared: bool) -> Bounded:
        """-sum(weights * log-probabilities), which a fused kernel forms from the logits themselves.

        Weights that all rows share may be summed beforehand, into a tensor.
        """
        x, axis = self.x, self.axis
        result = -product(staged(self.log_probabilities), *weights).sum(axis)
        if not x.contract.shift_sensitive:
            return result
        mass = product(*weights).sum(axis) if weights else x.constant(x.count(axis))
        if weights and are_shared:
            mass = staged(mass, overflows=False)
        return either(result, product(self.logsumexp, mass) - product(x, *weights).sum(axis))


def _any_of(ways: list[Bounded]) -> Bounded:
    return either(*ways) if len(ways) > 1 else ways[0]


def _stored_before_scaling(dx: Bounded, dy: Bounded) -> Bounded:
    """A fused forward stores the gradient before it knows `dy`, which magnifies what underflowed there."""
    storage = dx.arithmetic.storage
    return widen(dx, lambda dx, dy: storage.unit * dx.reach + dy.size * (storage.smallest / 2), dx, dy)
