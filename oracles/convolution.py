"""Convolution, transposed convolution and linear. notebooks/layers.ipynb derives the allowances."""

import math

import numpy as np

from ulpcheck.errors import BadValue
from ulpcheck.oracles.arithmetic import Arithmetic
from ulpcheck.oracles.arrays import asarray
from ulpcheck.oracles.bounded import Bounded, dot
from ulpcheck.oracles.engine.ball import Ball
from ulpcheck.oracles.engine.simulation import Step, moved, noise_of
from ulpcheck.oracles.formats import Array, Shape
from ulpcheck.oracles.functions import fitted, passed_on, with_gradient
from ulpcheck.oracles.parts.windows import Sizes, Windows, per_axis, slides, sliding, spatial_sizes
from ulpcheck.oracles.rules.allowances import allowance, derived_bound
from ulpcheck.oracles.rules.rounding import rounding_error


def linear(input: Bounded, weight: Bounded, bias: Bounded | None = None) -> Bounded:
    if not input.ndim or weight.ndim not in (1, 2) or input.shape[-1] != weight.shape[-1]:
        shapes = f"input has shape {input.shape} and weight {weight.shape}"
        raise BadValue(f"{shapes}; they must be (..., in) and (out, in)")
    rows, outputs, width = math.prod(input.shape[:-1]), math.prod(weight.shape[:-1]), weight.shape[-1]
    (start,) = fitted(weight.shape[:-1], (1, outputs, 1), bias=bias)
    x, w = input.reshape(rows, 1, width), weight.reshape(1, outputs, width)
    return _product(x, w, start, (2,), blas=True).reshape(input.shape[:-1] + weight.shape[:-1])


def conv(
    input: Bounded,
    weight: Bounded,
    bias: Bounded | None = None,
    stride: Sizes = 1,
    padding: Sizes | str = 0,
    dilation: Sizes = 1,
    groups: int = 1,
) -> Bounded:
    """conv1d, conv2d or conv3d, by the rank of `weight`."""
    filters = _in_groups(weight, groups)
    axes = slides(weight.ndim - 2, weight.shape[2:], stride, padding, dilation)
    if padding == "same" and any(axis.stride != 1 for axis in axes):
        raise BadValue(f'padding="same" needs a stride of 1, not {stride}')
    return _layer(input, filters, bias, sliding(spatial_sizes(input.shape, len(axes)), axes))


def conv_transpose(
    input: Bounded,
    weight: Bounded,
    bias: Bounded | None = None,
    stride: Sizes = 1,
    padding: Sizes = 0,
    output_padding: Sizes = 0,
    groups: int = 1,
    dilation: Sizes = 1,
) -> Bounded:
    """The transpose of the convolution that would take this one's output to its input."""
    filters = _in_groups(weight, groups).transpose(1, 2)
    axes = slides(weight.ndim - 2, weight.shape[2:], stride, padding, dilation)
    counts = spatial_sizes(input.shape, len(axes))
    extras = per_axis("output_padding", output_padding, len(axes))
    if any(extra >= max(axis.stride, axis.dilation) for axis, extra in zip(axes, extras, strict=True)):
        raise BadValue(f"output_padding={output_padding} must be smaller than stride or dilation")
    sizes = tuple(axis.covered(n) + extra for axis, n, extra in zip(axes, counts, extras, strict=True))
    if min(sizes) < 1:
        raise BadValue(f"padding={padding} leaves no output for an input of shape {input.shape}")
    if any(axis.before for axis in axes) and input.shape[-len(axes) - 1] == weight.shape[0]:
        filters = with_gradient(filters, (filters, lambda g, _: _or_cropped_multiplied(g, input, len(axes))))
    return _layer(input, filters, bias, sliding(sizes, axes, counts).transposed())


def _in_groups(weight: Bounded, groups: int) -> Bounded:
    if weight.ndim < 3 or weight.shape[0] % groups or 0 in weight.shape[2:]:
        raise BadValue(
            f"weight has shape {weight.shape}; it must have two channel axes, the first a multiple of "
            f"groups={groups}, and then the kernel's sizes"
        )
    return weight.reshape(groups, weight.shape[0] // groups, weight.shape[1], math.prod(weight.shape[2:]))


def _layer(input: Bounded, filters: Bounded, bias: Bounded | None, windows: Windows) -> Bounded:
    groups, outputs, inputs, _ = filters.shape
    *batch, channels = input.shape[: -len(windows.inputs)]
    if channels != groups * inputs:
        raise BadValue(f"input has {channels} channels, but weight and groups need {groups * inputs}")
    x = input.reshape(math.prod(batch), groups, inputs, math.prod(windows.inputs))
    return _correlate(x, filters, bias, windows).reshape(*batch, groups * outputs, *windows.outputs)


def _correlate(x: Bounded, filters: Bounded, bias: Bounded | None, windows: Windows) -> Bounded:
    """(batch, group, in, position) with (group, out, in, tap) gives (batch, group, out, position).

    The gradient in `x` is the same operation over the transposed windows. Reverse mode would sum over the
    channels and then over the taps, and that bound is too tight for a kernel that makes one sum of both.
    """
    (batch, groups, inputs, _), (positions, taps) = x.shape, windows.table.shape
    outputs, has_holes = filters.shape[1], not windows.inside.all()
    columns = windows.gather(x.detach(), 0).reshape(batch, groups, 1, inputs, positions, taps)
    (start,) = fitted((groups * outputs,), (1, groups, outputs, 1, 1, 1), bias=bias)
    weights = filters.reshape(1, groups, outputs, inputs, 1, taps)
    if has_holes:
        weights = with_gradient(weights, (weights, lambda g, _: g.admitting(holes_skipped)))
    y = _product(columns, weights, start, (3, 5), convolution=True).reshape(batch, groups, outputs, positions)

    def input_gradient(g: Bounded, _: Bounded) -> Bounded:
        return _correlate(g, filters.transpose(1, 2), None, windows.transposed())

    y = with_gradient(y.admitting(holes_skipped) if has_holes else y, (y, passed_on), (x, input_gradient))
    return _or_by_transform(y, x, filters) if y.contract.transform_ulps else y


def _or_by_transform(y: Bounded, x: Bounded, filters: Bounded) -> Bounded:
    """Winograd's method and the FFT mix whole images with whole filters, so their error follows the norms."""
    (_, groups, inputs, _), outputs = x.shape, filters.shape[1]

    def in_weight_gradient(g: Bounded, _: Bounded) -> Bounded:
        of_x = (x * x).sum((0, 3)).reshape(groups, 1, inputs, 1)
        of_g = (g * g).sum((0, 3)).reshape(groups, outputs, 1, 1)
        return x.constant(0).expand(filters.shape).admitting(by_transform, of_x, of_g)

    of_filters = (filters * filters).sum((2, 3)).reshape(1, groups, outputs, 1)
    mixed = y.admitting(by_transform, (x * x).sum((2, 3)), of_filters)
    return with_gradient(mixed, (y, passed_on), (filters, in_weight_gradient))


@allowance
def by_transform(arithmetic: Arithmetic, own: Ball, *squared_norms: Ball) -> Array:
    format = arithmetic.cut_to(convolution=True) or arithmetic.storage
    first, second = (each.numbers.size(each.numbers.apply("sqrt", each.value)) for each in squared_norms)
    underflow = arithmetic.underflow(format) * (1 + first + second)
    return asarray(arithmetic.contract.transform_ulps * (2 * format.unit * first * second + underflow))


def _product(x: Bounded, weight: Bounded, bias: Bounded | None, axes: Shape, **kind: bool) -> Bounded:
    y = dot(x, weight, axes, start=bias, same_terms=True, **kind)
    is_one_stage = not y.arithmetic.rounds_between_stages()
    return y if bias is None or is_one_stage else y.admitting(bias_added_later, bias)


@allowance
def bias_added_later(arithmetic: Arithmetic, y: Ball, bias: Ball) -> Array:
    """A kernel may store the product and add the bias in a second pass, as torch does after cuDNN."""
    return rounding_error(arithmetic, arithmetic.storage, y.numbers.size(y.value - bias.value) + y.error)


@noise_of(bias_added_later)
def _rounding_of_the_product(step: Step, y: Ball, bias: Ball) -> Array:
    return step.plus(step.chance.rounding(moved(y) - moved(bias), step.own_bound()))


@derived_bound
def holes_skipped(arithmetic: Arithmetic, own: Ball) -> Array:
    """A kernel may skip the padding, or multiply its zeros by an infinity. So an exact NaN is not judged."""
    return np.where(np.isnan(own.size), np.inf, own.error)


def _or_cropped_multiplied(gradient: Bounded, input: Bounded, rank: int) -> Bounded:
    """A transposed layer's weight gradient may multiply a cropped input by zero: NaN, if TF32 overflows."""
    if not input.arithmetic.cut_to(convolution=True) or 0 in input.shape:
        return gradient
    others = tuple(axis for axis in range(input.ndim) if axis != input.ndim - rank - 1)
    largest = abs(input).max(others).reshape(gradient.shape[0], 1, gradient.shape[2], 1)
    return gradient.admitting(cropped_times_zero, largest)


@allowance
def cropped_times_zero(arithmetic: Arithmetic, own: Ball, largest: Ball) -> Array:
    format = arithmetic.cut_to(convolution=True) or arithmetic.storage
    return np.where(largest.size >= format.overflow, np.inf, 0)
