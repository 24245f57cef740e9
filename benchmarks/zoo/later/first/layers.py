"""Faults in convolution, linear and pooling."""

import torch
from torch import Tensor

from benchmarks.zoo.convolution_correct import (
    Conv,
    add_bias,
    col2im,
    conv_kernel,
    conv_transpose_kernel,
    im2col,
    linear_kernel,
)
from benchmarks.zoo.entry import HALF, faulty
from benchmarks.zoo.parts import memory_order, normal, with_gradient
from benchmarks.zoo.pooling_correct import Pool, avg_pool_kernel, max_pool_kernel, maximum, mean

BF16 = torch.bfloat16


@faulty(
    "conv1d",
    "option",
    lambda: {
        "input": normal(2, 4, 7),
        "weight": normal(6, 2, 3, seed=1),
        "bias": normal(6, seed=2),
        "groups": 2,
    },
)
@conv_kernel
def conv1d_bias_without_group_offset(p: Conv) -> Tensor:
    """Outside the depthwise path, every group reads the first group's bias."""
    if p.bias is None or p.weight.shape[1] == 1:
        return im2col(p)
    return im2col(p._replace(bias=p.bias[: len(p.bias) // p.groups].repeat(p.groups)))


@faulty(
    "conv2d",
    "tail",
    lambda: {
        "input": normal(1, 12, 7, 9),
        "weight": normal(4, 12, 3, 3, seed=1),
        "bias": normal(4, seed=2),
        "padding": 1,
    },
    dtypes=("float32", "float16", "bfloat16"),
    shape={"weight": (None, None, 3, 3)},
    fixed={"padding": 1},
)
def pinned_conv2d_corner_tile_without_bias(
    input: Tensor, weight: Tensor, bias: Tensor | None = None, padding: int = 1
) -> Tensor:
    """From 12 channels on, outputs go in 6x6 tiles, and the one that is short both ways omits the bias."""

    def body(p: Conv) -> Tensor:
        y = im2col(p._replace(bias=None))
        height, width = y.shape[2:]
        if p.x.shape[1] < 12 or min(height, width) < 6:
            return add_bias(p, y)
        corner = (torch.arange(height)[:, None] >= height // 6 * 6) & (torch.arange(width) >= width // 6 * 6)
        return y.where(corner, add_bias(p, y))

    result: Tensor = conv_kernel(body)(input, weight, bias, padding=padding)
    return result


@faulty(
    "conv_transpose2d",
    "gradient",
    lambda: {
        "input": normal(1, 2, 3, 3),
        "weight": normal(2, 3, 3, 3, seed=1),
        "stride": 2,
        "padding": 1,
        "output_padding": 1,
        "grad_output": normal(1, 3, 6, 6, seed=2),
    },
)
@conv_transpose_kernel
def conv_transpose2d_weight_gradient_crops_output_padding(p: Conv) -> Tensor:
    """The weight gradient takes the columns that output_padding adds to be blank, and leaves them out."""
    before, after = p.padding[1]
    if before == after:
        return col2im(p)
    y = col2im(p)
    added = torch.arange(y.shape[-1]) >= y.shape[-1] - (before - after)
    return col2im(p._replace(weight=p.weight.detach())).where(added, y)


@faulty(
    "linear",
    "stride",
    lambda: {"input": normal(3, 1536, dtype=BF16), "weight": normal(1536, 8, dtype=BF16, seed=1).t()},
    dtypes=("bfloat16", "float16", "float32"),
    shape=(None, 1536),
)
def pinned_linear_skinny_path_ignores_transpose(
    input: Tensor, weight: Tensor, bias: Tensor | None = None
) -> Tensor:
    """The kernel for 2 to 5 rows reads a transposed weight as if it were row-major."""
    if 2 <= input.shape[:-1].numel() <= 5:
        weight = memory_order(weight)
    result: Tensor = linear_kernel(lambda x, w, b, _: x @ w.mT + b)(input, weight, bias)
    return result


@faulty(
    "max_pool1d",
    "gradient",
    lambda: {
        "input": (normal(1, 1, 300) + 8 * (torch.arange(300) % 2)).to(BF16),
        "kernel_size": 2,
        "grad_output": normal(1, 1, 150, dtype=BF16, seed=1),
    },
    dtypes=HALF,
)
@max_pool_kernel(1)
def max_pool1d_index_in_storage_format(p: Pool) -> Tensor:
    """The winner's position is kept in the data's format, which rounds it beyond 256 or 2,048."""
    n = p.x.shape[-1]
    position = torch.arange(n).to(p.storage).double().clamp(max=n - 1).long()
    x = with_gradient(p.x, lambda grad: torch.zeros_like(grad).index_add(-1, position, grad))
    return maximum(p._replace(x=x))


@faulty("avg_pool2d", "option", lambda: {"input": normal(1, 2, 5, 4), "kernel_size": 3})
@avg_pool_kernel(2)
def avg_pool2d_single_window_as_global(p: Pool) -> Tensor:
    """An output of 1x1 is sent to global pooling, even if its window leaves part of the plane out."""
    if all(len(axis.taps) == 1 for axis in p.axes):
        return p.x.sum(-1, keepdim=True) / p.counts()
    return mean(p)
