"""Layer, RMS, batch, group and instance norm: one normalisation, over different axes.

    y = (x - mean) / sqrt(variance + eps) * weight + bias        RMS norm takes the mean to be 0

notebooks/norms.ipynb derives the allowances. Every contract admits a two-pass variance, x * scale + shift,
any arrangement of the analytic gradient, and autograd. `standard` adds Welford's variance, and a backward
that reads the mean, rstd, variance or normalised row from storage. No contract with float32 sums admits
E[x^2] - mean^2.

A running statistic becomes (1 - momentum) * old + momentum * new, where the variance is the unbiased one and
instance norm averages over the batch. Inference must leave it unchanged. RMS norm's eps=None is float32's
machine epsilon, or float64's for a float64 input.

A product's factors may be multiplied in any order. So a row is not judged where its large factors together
could overflow, and in backward those include rstd^3, which autograd forms first.
"""

import math
from collections.abc import Callable, Sequence
from functools import reduce

import numpy as np

from ulpcheck.errors import BadValue
from ulpcheck.oracles.arithmetic import Arithmetic
from ulpcheck.oracles.arrays import asarray
from ulpcheck.oracles.bounded import Bounded, Operand, Pullback
from ulpcheck.oracles.engine.ball import Ball
from ulpcheck.oracles.formats import FLOAT32, FLOAT64, Array
from ulpcheck.oracles.functions import either, fitted, repeated_axes, saved, total, with_gradient
from ulpcheck.oracles.moments import Axes, Moments, about_mean, about_zero
from ulpcheck.oracles.rules.allowances import allowance, more_roundings, range_error, unjudged

# The form x * scale + (bias - mean * rstd * weight) cancels last, so it rounds five more numbers that are as
# large as the mean.
SHIFT_ROUNDINGS = 5
# The most operations that one term of a gradient passes through, in any arrangement, outside its sum.
TERM_ROUNDINGS = 8
# old + momentum * (new - old) rounds the difference and the product. Starting from `new`, as torch does for a
# large momentum, also rounds 1 - momentum.
LERP_ROUNDINGS = 3
_FOLDING, _REARRANGING = "folding into one scale and one shift", "arranging the gradient another way"

Result = Bounded | dict[str, Bounded]
Affine = Sequence[Bounded | None]  # the weight and the bias


def layer_norm(
    input: Bounded,
    normalized_shape: int | Sequence[int] | None = None,
    weight: Bounded | None = None,
    bias: Bounded | None = None,
    eps: float = 1e-5,
) -> Bounded:
    axes, affine = _trailing(input, normalized_shape, weight=weight, bias=bias)
    return _normalised(input, axes, about_mean(input, axes, eps), affine)


def rms_norm(
    input: Bounded,
    normalized_shape: int | Sequence[int] | None = None,
    weight: Bounded | None = None,
    eps: float | None = None,
) -> Bounded:
    if eps is None:
        eps = 2 * (FLOAT64 if input.arithmetic.storage is FLOAT64 else FLOAT32).unit
    axes, affine = _trailing(input, normalized_shape, weight=weight, bias=None)
    return _normalised(input, axes, about_zero(input, axes, eps), affine)


def group_norm(
    input: Bounded,
    num_groups: int,
    weight: Bounded | None = None,
    bias: Bounded | None = None,
    eps: float = 1e-5,
) -> Bounded:
    channels = _channels(input)
    if num_groups < 1 or channels % num_groups:
        raise BadValue(f"num_groups={num_groups} must divide the {channels} channels of shape {input.shape}")
    groups = (num_groups, channels // num_groups)
    x, axes = input.reshape(input.shape[0], *groups, math.prod(input.shape[2:])), (2, 3)
    affine = fitted((channels,), (1, *groups, 1), weight=weight, bias=bias)
    return _normalised(x, axes, about_mean(x, axes, eps), affine).reshape(input.shape)


def batch_norm(
    input: Bounded,
    running_mean: Bounded | None = None,
    running_var: Bounded | None = None,
    weight: Bounded | None = None,
    bias: Bounded | None = None,
    training: bool = True,
    momentum: float = 0.1,
    eps: float = 1e-5,
    by_instance: bool = False,
) -> Result:
    """With running statistics, a dict of the output and their new values."""
    x, shape, space = input, (_channels(input),), tuple(range(2, input.ndim))
    axes, aligned = space if by_instance else (0, *space), (1, *shape, *[1] * len(space))
    mean, variance = fitted(shape, aligned, running_mean=running_mean, running_var=running_var)
    affine = fitted(shape, aligned, weight=weight, bias=bias)
    if mean is None and variance is None and training:
        return _normalised(x, axes, about_mean(x, axes, eps), affine)
    if mean is None or variance is None:
        raise BadValue("running_mean and running_var come together, and inference needs them; pass both")
    moments = about_mean(x, axes, eps) if training else Moments.given(mean, variance, eps)
    if training and 0 in x.shape:
        mean, variance = _of_no_values(mean), _of_no_values(variance)
    elif training:
        if (count := x.count(axes)) == 1:
            raise BadValue(f"a running variance needs two values or more, and shape {x.shape} gives it one")
        assert moments.mean is not None
        mean = _moving_average(mean, moments.mean, momentum)
        variance = _moving_average(variance, moments.variance * count / (count - 1), momentum)
    return {
        "output": _normalised(x, axes, moments, affine, frozen=not training),
        "running_mean": mean.reshape(shape).detach(),
        "running_var": variance.reshape(shape).detach(),
    }


def instance_norm(
    input: Bounded,
    running_mean: Bounded | None = None,
    running_var: Bounded | None = None,
    weight: Bounded | None = None,
    bias: Bounded | None = None,
    use_input_stats: bool = True,
    momentum: float = 0.1,
    eps: float = 1e-5,
) -> Result:
    """Batch norm, but each instance of the batch has statistics of its own."""
    if input.ndim < 3:
        raise BadValue(f"input must have shape (batch, channels, length, ...), not {input.shape}")
    tensors = input, running_mean, running_var, weight, bias
    return batch_norm(*tensors, use_input_stats, momentum, eps, by_instance=True)


def _normalised(x: Bounded, axes: Axes, moments: Moments, affine: Affine, frozen: bool = False) -> Bounded:
    """(x - mean) * rstd * weight + bias, in any order. `frozen` moments are not functions of `x`."""
    (weight, bias), rstd = affine, _rounded(moments.rstd, 1, _FOLDING)
    mean = None if moments.mean is None else _rounded(moments.mean, SHIFT_ROUNDINGS, _FOLDING)
    y = (x if mean is None else x - mean) * (rstd if weight is None else rstd * weight)
    if mean is None and weight is not None and x.arithmetic.rounds_between_stages():
        y = either(y, stored_before_the_weight=saved(x * rstd) * weight)  # as in Llama's RMS norm
    y = y if bias is None else y + _rounded(bias, 1, _FOLDING)
    y = _in_any_order(y, [x, mean], [rstd, weight], bias=0 if bias is None else bias)

    backward = _Backward(x, axes, moments, weight, frozen)
    sources: list[tuple[Bounded, Pullback]] = [(x, backward.input)]
    if weight is not None:
        sources.append((weight, backward.weight))
    if bias is not None:
        sources.append((bias, lambda dy, _: dy.sum(repeated_axes(bias.shape, x.shape), same_terms=True)))
    return with_gradient(y, *sources)


class _Backward:
    """The gradients, from what forward saved. `z` is the normalised rows."""

    def __init__(self, x: Bounded, axes: Axes, moments: Moments, gain: Bounded | None, frozen: bool) -> None:
        self.x, self.axes, self.moments, self.gain, self.frozen = x, axes, moments, gain, frozen
        self.count, (self.mean, self.rstd) = x.count(axes), moments.as_saved()
        # sum(g * x) - mean * sum(g) adds two sums' errors to the mean's.
        sums = 2 * _sum_error(x.arithmetic, self.count) / x.arithmetic.unit
        centred = x if self.mean is None else x - _rounded(self.mean, sums, "centring after summing")
        self.z = centred * self.rstd
        # In Llama's RMS norm, the weight is a product of its own between tensors.
        self.handed_on: Callable[[Bounded], Bounded] = saved if self.mean is None else lambda each: each

    def input(self, dy: Bounded, _: Bounded) -> Bounded:
        """(g - mean(g) - z * mean(g * z)) * rstd, where g = dy * weight."""
        axes, gain, rstd = self.axes, self.gain, self.rstd
        if self.frozen:
            return _in_any_order(dy * (rstd if gain is None else rstd * gain), [dy], [rstd, gain])
        g = dy if gain is None else self.handed_on(dy * gain)
        projection = (g * self.z).mean(axes)
        across = g - self.z * _rounded(projection, TERM_ROUNDINGS, _REARRANGING)
        if self.mean is not None:
            mass = total(g, axes, _reach)
            across = across - g.mean(axes).admitting(mean_taken_last, mass, projection, count=self.count)
        moments = 0 if self.moments.mean is None else self.moments.mean, self.moments.variance, rstd
        of_g = total(dy, axes, _reach), 0 if gain is None else abs(gain).max(axes)
        dx = across * _rounded(rstd, TERM_ROUNDINGS, _REARRANGING)
        return dx.admitting(gradient_multiplied_out, *moments, *of_g, count=self.count)

    def weight(self, dy: Bounded, _: Bounded) -> Bounded:
        assert self.gain is not None
        axes = repeated_axes(self.gain.shape, self.x.shape)
        products = self.handed_on(dy * self.handed_on(self.z))
        terms = _in_any_order(products, [self.x, self.mean], [self.rstd, dy], self.x.count(axes))
        return terms.sum(axes) if self.count or self.frozen else _of_no_values(terms.sum(axes))


def _rounded(x: Bounded, times: float, by: str) -> Bounded:
    return x.admitting(more_roundings, times=times, by=by)


def _of_no_values(x: Bounded) -> Bounded:
    return x.admitting(unjudged, because="a kernel may skip the statistics of no values, which are 0/0")


def _reach(ball: Ball) -> Array:
    return ball.reach


def _sum_error(arithmetic: Arithmetic, count: int) -> float:
    return arithmetic.effective_depth(count) * arithmetic.accumulator.unit + TERM_ROUNDINGS * arithmetic.unit


@allowance
def mean_taken_last(arithmetic: Arithmetic, own: Ball, mass: Ball, projection: Ball, *, count: int) -> Array:
    """Autograd takes the mean of g - z * projection, and the mean of |z| is at most 1."""
    return asarray(_sum_error(arithmetic, count) * (mass.size / max(count, 1) + projection.reach))


@allowance
def gradient_multiplied_out(arithmetic: Arithmetic, own: Ball, *balls: Ball, count: int) -> Array:
    """What overflow and underflow can do to x * rstd^3 * sum(dy * weight * x), multiplied in any order."""
    mean, variance, rstd, mass, gain = map(_reach, balls)
    x = mean + np.sqrt(count * variance)
    return _range_error(arithmetic, [x, x, rstd, rstd, rstd, mass, gain], 2)


def _in_any_order(y: Bounded, parts: Affine, factors: Affine, terms: int = 1, bias: Operand = 0) -> Bounded:
    """`y` is the sum of `parts` times `factors`. A kernel may multiply that out, and sum `terms` first."""
    parts, factors = ([each for each in some if each is not None] for some in (parts, factors))
    return y.admitting(multiplied_out, bias, *factors, *parts, factors=len(factors), terms=terms)


@allowance
def multiplied_out(arithmetic: Arithmetic, own: Ball, *balls: Ball, factors: int, terms: int) -> Array:
    bias, *sizes = (ball.reach for ball in balls)
    room = np.maximum(1 - bias / arithmetic.working.largest, 0)  # bias - mean * rstd * weight must fit too
    return _range_error(arithmetic, [*sizes[:factors], reduce(np.add, sizes[factors:])], max(terms, 1) / room)


def _range_error(arithmetic: Arithmetic, factors: Sequence[Array], headroom: Array | float) -> Array:
    return range_error(arithmetic, factors, TERM_ROUNDINGS, headroom * (1 + TERM_ROUNDINGS * arithmetic.unit))


def _moving_average(old: Bounded, new: Bounded, momentum: float) -> Bounded:
    """By weights or by lerp. Where `new` has a row for each instance, their mean comes before or after."""
    share = old.scalar(momentum)
    kept = (1 - share) * old

    def moved(new: Bounded) -> Bounded:
        return (kept + share * new).admitting(by_lerp, old, new, momentum=momentum)

    if new.shape == old.shape:
        return moved(new)
    return either(moved(new.mean(0)), mean_taken_last=moved(new).mean(0))


@allowance
def by_lerp(arithmetic: Arithmetic, own: Ball, old: Ball, new: Ball, *, momentum: float) -> Array:
    gap = old.reach + new.reach
    error = LERP_ROUNDINGS * arithmetic.unit * abs(momentum) * gap
    return np.where(gap < arithmetic.working.largest, error, np.inf)


def _trailing(x: Bounded, sizes: int | Sequence[int] | None, **affine: Bounded | None) -> tuple[Axes, Affine]:
    given = x.shape[-1:] if sizes is None else sizes
    shape = (given,) if isinstance(given, int) else tuple(given)
    if not shape or x.shape[-len(shape) :] != shape:
        raise BadValue(f"normalized_shape={shape} must be one or more last sizes of input's shape {x.shape}")
    first = x.ndim - len(shape)
    return tuple(range(first, x.ndim)), fitted(shape, (1,) * first + shape, **affine)


def _channels(x: Bounded) -> int:
    if x.ndim < 2:
        raise BadValue(f"input must have shape (batch, channels, ...), not {x.shape}")
    return x.shape[1]
