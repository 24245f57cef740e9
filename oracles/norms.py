"""Layer, RMS, batch, group and instance norm: one normalisation, over different axes.

notebooks/norms.ipynb and docs/operators/norms.md derive the rules below the formulas.
"""

import math
from collections.abc import Callable, Sequence
from functools import cached_property, reduce

import numpy as np

from ulpcheck.errors import BadValue
from ulpcheck.oracles.arithmetic import Arithmetic
from ulpcheck.oracles.bounded import Bounded, Pullback, widen
from ulpcheck.oracles.engine.ball import Ball
from ulpcheck.oracles.formats import FLOAT32, FLOAT64, Array, Shape
from ulpcheck.oracles.functions import either, saved, with_gradient
from ulpcheck.oracles.moments import Axes, Moments, about_mean, about_zero, total

# x * scale + (bias - mean * rstd * weight) rounds five numbers of the mean's size that x - mean does not.
SHIFT_ROUNDINGS = 5
# The most operations that one term of a gradient passes through, in any arrangement, outside its sum.
TERM_ROUNDINGS = 8
# old + momentum * (new - old) rounds the gap and its product, and from the other end the weight as well.
LERP_ROUNDINGS = 3

Result = Bounded | dict[str, Bounded]


def layer_norm(
    input: Bounded,
    normalized_shape: int | Sequence[int] | None = None,
    weight: Bounded | None = None,
    bias: Bounded | None = None,
    eps: float = 1e-5,
) -> Bounded:
    axes, shape = _trailing(input, normalized_shape)
    affine = _fitted(shape, (1,) * axes[0] + shape, weight=weight, bias=bias)
    return normalise(input, axes, about_mean(input, axes, eps), *affine)


def rms_norm(
    input: Bounded,
    normalized_shape: int | Sequence[int] | None = None,
    weight: Bounded | None = None,
    eps: float | None = None,
) -> Bounded:
    if eps is None:
        eps = 2 * (FLOAT64 if input.arithmetic.storage is FLOAT64 else FLOAT32).unit
    axes, shape = _trailing(input, normalized_shape)
    affine = _fitted(shape, (1,) * axes[0] + shape, weight=weight)
    return normalise(input, axes, about_zero(input, axes, eps), *affine, staged=weight is not None)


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
    affine = _fitted((channels,), (1, *groups, 1), weight=weight, bias=bias)
    return normalise(x, axes, about_mean(x, axes, eps), *affine).reshape(input.shape)


def batch_norm(
    input: Bounded,
    running_mean: Bounded | None = None,
    running_var: Bounded | None = None,
    weight: Bounded | None = None,
    bias: Bounded | None = None,
    training: bool = True,
    momentum: float = 0.1,
    eps: float = 1e-5,
) -> Result:
    """With running statistics, a dict of the output and their new values."""
    axes = (0, *range(2, input.ndim))
    return _by_channel(input, axes, running_mean, running_var, weight, bias, training, momentum, eps)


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
    """With running statistics, a dict of the output and their new values."""
    if input.ndim < 3:
        raise BadValue(f"input must have shape (batch, channels, length, ...), not {input.shape}")
    axes = tuple(range(2, input.ndim))
    return _by_channel(input, axes, running_mean, running_var, weight, bias, use_input_stats, momentum, eps)


def normalise(
    x: Bounded,
    axes: Axes,
    moments: Moments,
    weight: Bounded | None = None,
    bias: Bounded | None = None,
    *,
    frozen: bool = False,
    staged: bool = False,
) -> Bounded:
    """(x - mean) * rstd * weight + bias, in any order. `frozen` moments are not functions of `x`.

    `staged` admits Llama's form: x * rstd is stored, and the weight is a product of its own in that format.
    """
    mean, rstd = _rounded_again(moments.mean, SHIFT_ROUNDINGS), _rounded_again(moments.rstd, 1)
    assert rstd is not None
    y = (x if mean is None else x - mean) * (rstd if weight is None else rstd * weight)
    if staged and weight is not None and saved(y) is not y:
        y = either(y, saved(x * rstd) * weight)
    if (shift := _rounded_again(bias, 1)) is not None:
        y = y + shift
    y = _in_any_order(y, x, mean, rstd, weight)

    backward = _Backward(x, axes, moments, weight, frozen, staged)
    sources: list[tuple[Bounded, Pullback]] = [(x, backward.frozen_input if frozen else backward.input)]
    if weight is not None:
        sources.append((weight, backward.weight))
    if bias is not None:
        sources.append((bias, lambda dy, _: dy.sum(_shared_axes(bias, x), same_terms=True)))
    return with_gradient(y, *sources)


class _Backward:
    def __init__(
        self, x: Bounded, axes: Axes, moments: Moments, weight: Bounded | None, frozen: bool, staged: bool
    ) -> None:
        self.x, self.axes, self.moments, self.gain, self.frozen = x, axes, moments, weight, frozen
        self.count = x.count(axes)
        self.handed_on: Callable[[Bounded], Bounded] = saved if staged else lambda each: each
        depth = x.arithmetic.effective_depth(self.count) * x.arithmetic.accumulator.unit
        self.sum_error = depth + TERM_ROUNDINGS * x.arithmetic.unit

    @cached_property
    def saved(self) -> Moments:
        return self.moments.as_saved()

    @cached_property
    def z(self) -> Bounded:
        """The normalised rows. sum(g * x) - mean * sum(g) adds two sums' errors to the mean's."""
        mean, rstd = self.saved.mean, self.saved.rstd
        if mean is None:
            return self.x * rstd
        return (self.x - widen(mean, lambda mean: 2 * self.sum_error * mean.reach, mean)) * rstd

    def input(self, dy: Bounded, _: Bounded) -> Bounded:
        g = dy if self.gain is None else self.handed_on(dy * self.gain)
        projection = (g * self.z).mean(self.axes)
        across = g - self.z * widen(projection, self._term_error, projection)
        if self.moments.mean is not None:
            # Autograd takes the mean of g - z * projection, and the mean of |z| is at most 1.
            across = across - widen(
                g.mean(self.axes),
                lambda mass, projection: self.sum_error * (mass.size / max(self.count, 1) + projection.reach),
                total(g, self.axes, lambda ball: ball.reach),
                projection,
            )
        dx = across * widen(self.saved.rstd, self._term_error, self.saved.rstd)
        return widen(dx, lambda row: row.error, self._out_of_range(dy))

    def frozen_input(self, dy: Bounded, _: Bounded) -> Bounded:
        rstd = self.saved.rstd
        return _in_any_order(
            dy * (rstd if self.gain is None else rstd * self.gain), dy, None, rstd, self.gain
        )

    def weight(self, dy: Bounded, _: Bounded) -> Bounded:
        assert self.gain is not None
        axes = _shared_axes(self.gain, self.x)
        products = self.handed_on(dy * self.handed_on(self.z))
        terms = _in_any_order(products, self.x, self.saved.mean, self.saved.rstd, dy, self.x.count(axes))
        return terms.sum(axes) if self.count or self.frozen else _unjudged(terms.sum(axes))

    def _term_error(self, ball: Ball) -> Array:
        return np.asarray(TERM_ROUNDINGS * self.x.arithmetic.unit * ball.reach)

    def _out_of_range(self, dy: Bounded) -> Bounded:
        """Zero, with the error of forming x * rstd^3 * sum(dy * weight * x) in any order."""
        zero = self.x.constant(0)

        def error(mean: Ball, variance: Ball, rstd: Ball, mass: Ball, gain: Ball) -> Array:
            x = mean.reach + np.sqrt(self.count * variance.reach)
            return _range_error(self.x.arithmetic, [x, x, *[rstd.reach] * 3, mass.size, gain.reach], 2)

        return widen(
            zero.expand(self.moments.rstd.shape),
            error,
            zero if self.moments.mean is None else self.moments.mean,
            self.moments.variance,
            self.saved.rstd,
            total(dy, self.axes, lambda ball: ball.reach),
            zero if self.gain is None else abs(self.gain).max(self.axes),
        )


def _in_any_order(
    product: Bounded, x: Bounded, mean: Bounded | None, a: Bounded, b: Bounded | None, terms: int = 1
) -> Bounded:
    """`product` is (x - mean) * a * b. A kernel may multiply that out, and sum `terms` before it scales."""

    summands, factors = [x] if mean is None else [x, mean], [a] if b is None else [a, b]

    def error(*balls: Ball) -> Array:
        sizes = [ball.reach for ball in balls]
        return _range_error(
            x.arithmetic, [*sizes[: len(factors)], reduce(np.add, sizes[len(factors) :])], terms
        )

    return widen(product, error, *factors, *summands)


def _range_error(arithmetic: Arithmetic, factors: Sequence[Array], terms: int) -> Array:
    """No partial product exceeds that of the factors above 1, and nor does what multiplies an underflow."""
    leverage = reduce(np.multiply, [np.maximum(factor, 1) for factor in factors])
    limit = arithmetic.working.largest / max(terms, 1) / (1 + TERM_ROUNDINGS * arithmetic.unit)
    error = leverage * (TERM_ROUNDINGS * arithmetic.floor)
    return np.asarray(error if leverage.max(initial=0) < limit else np.where(leverage < limit, error, np.inf))


def _unjudged(x: Bounded) -> Bounded:
    """For what reads the statistics of no values. They are 0/0, which a kernel may skip, or may not."""
    return widen(x, lambda: math.inf)


def _rounded_again(x: Bounded | None, times: int) -> Bounded | None:
    return None if x is None else widen(x, lambda ball: times * x.arithmetic.unit * ball.reach, x)


def _by_channel(
    x: Bounded,
    axes: Axes,
    running_mean: Bounded | None,
    running_var: Bounded | None,
    weight: Bounded | None,
    bias: Bounded | None,
    training: bool,
    momentum: float,
    eps: float,
) -> Result:
    shape = (_channels(x),)
    mean, variance, *affine = _fitted(
        shape,
        (1, *shape, *[1] * (x.ndim - 2)),
        running_mean=running_mean,
        running_var=running_var,
        weight=weight,
        bias=bias,
    )
    if mean is None and variance is None and training:
        return normalise(x, axes, about_mean(x, axes, eps), *affine)
    if mean is None or variance is None:
        raise BadValue("running_mean and running_var come together, and inference needs them; pass both")
    moments = about_mean(x, axes, eps) if training else Moments.given(mean, variance, eps)
    y = normalise(x, axes, moments, *affine, frozen=not training)
    if training and 0 not in x.shape:
        count = x.count(axes)
        if count == 1:
            raise BadValue(f"a running variance needs two values or more, and shape {x.shape} gives it one")
        assert moments.mean is not None
        mean = _moving_average(mean, moments.mean, momentum)
        variance = _moving_average(variance, moments.variance * count / (count - 1), momentum)
    elif training:
        mean, variance = _unjudged(mean), _unjudged(variance)
    running = {"running_mean": mean, "running_var": variance}
    return {"output": y} | {name: each.reshape(shape).detach() for name, each in running.items()}


def _moving_average(old: Bounded, new: Bounded, momentum: float) -> Bounded:
    """By weights or by lerp. Where `new` has a row for each instance, their mean comes before or after."""
    share, arithmetic = old.scalar(momentum), old.arithmetic
    kept = (1 - share) * old

    def by_lerp(old: Ball, new: Ball) -> Array:
        gap = old.reach + new.reach
        return np.where(
            gap < arithmetic.working.largest, LERP_ROUNDINGS * arithmetic.unit * abs(momentum) * gap, np.inf
        )

    def moved(new: Bounded) -> Bounded:
        return widen(kept + share * new, by_lerp, old, new)

    return moved(new) if new.shape == old.shape else either(moved(new.mean(0)), moved(new).mean(0))


def _trailing(x: Bounded, normalized_shape: int | Sequence[int] | None) -> tuple[Axes, Shape]:
    given = x.shape[-1:] if normalized_shape is None else normalized_shape
    shape = (given,) if isinstance(given, int) else tuple(given)
    if not shape or x.shape[-len(shape) :] != shape:
        raise BadValue(f"normalized_shape={shape} must be one or more last sizes of input's shape {x.shape}")
    return tuple(range(x.ndim - len(shape), x.ndim)), shape


def _channels(x: Bounded) -> int:
    if x.ndim < 2:
        raise BadValue(f"input must have shape (batch, channels, ...), not {x.shape}")
    return x.shape[1]


def _fitted(shape: Shape, aligned: Shape, **tensors: Bounded | None) -> list[Bounded | None]:
    """Tensors that must have `shape`, viewed so that they broadcast against the input."""
    for name, tensor in tensors.items():
        if tensor is not None and tensor.shape != shape:
            raise BadValue(f"{name} has shape {tensor.shape}, but these arguments need {shape}")
    return [None if tensor is None else tensor.reshape(aligned) for tensor in tensors.values()]


def _shared_axes(parameter: Bounded, x: Bounded) -> Axes:
    return tuple(axis for axis, size in enumerate(parameter.shape) if size != x.shape[axis])
