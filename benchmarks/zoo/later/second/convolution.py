"""Faults in convolution and linear."""

import math

import torch
import torch.nn.functional as F
from torch import Tensor

from benchmarks.zoo.convolution_correct import (
    Conv,
    col2im,
    conv_kernel,
    conv_transpose_kernel,
    im2col,
    linear_kernel,
)
from benchmarks.zoo.entry import faulty
from benchmarks.zoo.parts import normal, widen

from .common import FP16, spliced


@faulty(
    "conv2d",
    "option",
    lambda: {
        "input": normal(1, 16, 7, 7),
        "weight": normal(2, 16, 3, 3, seed=1),
        "padding": 2,
        "dilation": 2,
    },
)
@conv_kernel
def conv2d_winograd_chosen_despite_dilation(p: Conv) -> Tensor:
    """The Winograd path, for unstrided 3x3 kernels on 16 channels or more, does not check the dilation."""
    if p.weight.shape[2:] != (3, 3) or p.stride != (1, 1) or p.weight.shape[1] < 16:
        return im2col(p)
    rows, columns = (
        n + sum(sides) - span + 1 for n, sides, span in zip(p.x.shape[2:], p.padding, p.spans, strict=True)
    )
    return im2col(p._replace(dilation=(1, 1)))[..., :rows, :columns]


@faulty(
    "conv_transpose1d",
    "option",
    lambda: {"input": normal(1, 2, 5), "weight": normal(2, 3, 3, seed=1), "stride": 2, "dilation": 2},
)
@conv_transpose_kernel
def conv_transpose1d_phases_assume_coprime_dilation(p: Conv) -> Tensor:
    """Each output phase steps over its taps by the stride, too far if the dilation shares a factor."""
    stride = p.stride[0]
    visited = torch.arange(p.weight.shape[-1]) % stride < stride // math.gcd(stride, p.dilation[0])
    return col2im(p._replace(weight=p.weight.where(visited, 0)))


@faulty("linear", "stride", lambda: {"input": normal(1, 12)[:, ::2], "weight": normal(3, 6, seed=1)})
def linear_single_row_unit_increment(input: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    """A single row goes to gemv with an increment of 1, whatever its stride."""
    if input.numel() == input.shape[-1] > 1 and input.stride(-1) > 1:
        seen = input.detach().as_strided(input.shape, (1,) * input.dim())
        input = spliced(seen, input)
    result: Tensor = linear_kernel(lambda x, w, b, _: x @ w.mT + b)(input, weight, bias)
    return result


@faulty(
    "conv1d",
    "block edge",
    lambda: {
        "input": normal(1, 80, 1000, dtype=FP16),
        "weight": normal(8, 80, 3, dtype=FP16, seed=1) / 16,
        "padding": 1,
        "grad_output": normal(1, 8, 1000, dtype=FP16, seed=2),
    },
    dtypes=("float16", "bfloat16", "float32"),
    shape=(1, 80, 1000),
    fixed={"padding": 1},
)
def pinned_conv1d_input_gradient_halo_overwritten(
    input: Tensor, weight: Tensor, bias: Tensor | None = None, padding: int = 1
) -> Tensor:
    """Tiles of 256 outputs store their input gradient, so each erases the halo of the one before."""
    x, w = F.pad(widen(input), (padding, padding)), widen(weight)
    taps, tiles = w.shape[-1], []
    outputs = x.shape[-1] - taps + 1
    for start in range(0, outputs, 256):
        piece = x[..., start : start + 255 + taps]
        if start + 256 < outputs:
            piece = torch.cat([piece[..., :256], piece[..., 256:].detach()], -1)
        tiles.append(F.conv1d(piece, w, None if bias is None else widen(bias)))
    return torch.cat(tiles, -1).to(input.dtype)
