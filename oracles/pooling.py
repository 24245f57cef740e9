"""Max, average and adaptive pooling over `rank` axes. notebooks/layers.ipynb derives the allowances."""

import math
from collections.abc import Sequence

import numpy as np

from ulpcheck.errors import BadValue
from ulpcheck.oracles.arithmetic import Arithmetic
from ulpcheck.oracles.arrays import asarray
from ulpcheck.oracles.bounded import Bounded
from ulpcheck.oracles.engine.ball import Ball
from ulpcheck.oracles.formats import Array, Shape
from ulpcheck.oracles.functions import with_gradient
from ulpcheck.oracles.parts.windows import (
    Sizes,
    Slide,
    Windows,
    adaptive_windows,
    slides,
    sliding,
    spatial_sizes,
)
from ulpcheck.oracles.rules.allowances import allowance


def max_pool(
    input: Bounded,
    kernel_size: Sizes,
    stride: Sizes | None = None,
    padding: Sizes = 0,
    dilation: Sizes = 1,
    ceil_mode: bool = False,
    *,
    rank: int,
) -> Bounded:
    axes = slides(rank, kernel_size, stride, padding, dilation, ceil_mode)
    return _largest(input, sliding_windows(input.shape, axes))


def avg_pool(
    input: Bounded,
    kernel_size: Sizes,
    stride: Sizes | None = None,
    padding: Sizes = 0,
    ceil_mode: bool = False,
    count_include_pad: bool = True,
    divisor_override: int | None = None,
    *,
    rank: int,
) -> Bounded:
    axes = slides(rank, kernel_size, stride, padding, 1, ceil_mode)
    windows = counted = sliding_windows(input.shape, axes)
    if count_include_pad:  # but not an overhang beyond the padding
        padded = tuple(size + 2 * axis.before for size, axis in zip(windows.inputs, axes, strict=True))
        counted = sliding(padded, [axis._replace(before=0) for axis in axes], windows.outputs)
    return _average(input, windows, asarray(divisor_override or counted.inside.sum(1)))


def adaptive_max_pool(input: Bounded, output_size: Sizes, *, rank: int) -> Bounded:
    return _largest(input, adaptive_windows(input.shape, output_size, rank))


def adaptive_avg_pool(input: Bounded, output_size: Sizes, *, rank: int) -> Bounded:
    windows = adaptive_windows(input.shape, output_size, rank)
    return _average(input, windows, windows.inside.sum(1))


def sliding_windows(shape: Shape, axes: Sequence[Slide]) -> Windows:
    for axis in axes:
        if axis.before > axis.taps // 2:
            raise BadValue(f"a padding of {axis.before} must be at most half of kernel_size, {axis.taps}")
    return sliding(spatial_sizes(shape, len(axes)), axes)


def _largest(input: Bounded, windows: Windows) -> Bounded:
    """Padding is -inf, so in a window of nothing else it ties, and may take the gradient."""
    channels = input.shape[: -len(windows.inputs)]
    x = input.reshape(*channels, math.prod(windows.inputs))
    return windows.gather(x, -math.inf).max(-1, keepdim=False).reshape(channels + windows.outputs)


def _average(input: Bounded, windows: Windows, divisors: Array) -> Bounded:
    channels = input.shape[: -len(windows.inputs)]
    sizes = {"rank": len(windows.inputs), "divisor": float(np.abs(divisors).max(initial=0))}
    x = input.reshape(*channels, math.prod(windows.inputs)).admitting(divided_early, summed=1, **sizes)
    y = windows.gather(x, 0).sum(-1, keepdim=False) / divisors
    y = with_gradient(y, (y, lambda g, _: g.admitting(divided_early, summed=windows.overlap, **sizes)))
    return y.reshape(channels + windows.outputs)


@allowance
def divided_early(arithmetic: Arithmetic, term: Ball, *, summed: int, rank: int, divisor: float) -> Array:
    """A kernel may divide before it adds or after, and at once or along one axis after another."""
    fits = term.reach * summed < arithmetic.accumulator.overflow
    return np.where(fits, term.reach * (rank * arithmetic.division) + divisor * arithmetic.floor, np.inf)
