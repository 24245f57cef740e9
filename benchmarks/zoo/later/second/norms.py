"""Faults in the norms."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from benchmarks.zoo.entry import faulty
from benchmarks.zoo.norms_correct import (
    Norm,
    batch_norm_kernel,
    composed,
    fused,
    group_norm_kernel,
    input_gradient,
    instance_norm_kernel,
    layer_norm_kernel,
    mean_square,
    rms_norm_kernel,
    two_pass,
)
from benchmarks.zoo.parts import library_sum, memory_order, normal, through

from .common import FP16, spliced


def running(**options: Any) -> dict[str, Any]:
    return {
        "input": normal(4, 3, 5),
        "running_mean": normal(3, seed=1),
        "running_var": normal(3, seed=2).abs() + 0.5,
        "weight": normal(3, seed=3),
        "bias": normal(3, seed=4),
    } | options


@faulty(
    "layer_norm",
    "stride",
    lambda: {"input": normal(2, 3, 4), "normalized_shape": (3, 4), "weight": normal(4, 3, seed=1).t()},
)
def layer_norm_parameters_in_memory_order(
    input: Tensor,
    normalized_shape: Sequence[int] | None = None,
    weight: Tensor | None = None,
    bias: Tensor | None = None,
    eps: float = 1e-5,
) -> Tensor:
    """The copy of a weight or bias with several axes keeps its layout, and is then read as row-major."""
    weight, bias = (None if x is None else memory_order(x) for x in (weight, bias))
    result: Tensor = layer_norm_kernel(fused)(input, normalized_shape, weight, bias, eps)
    return result


@faulty(
    "rms_norm",
    "gradient",
    lambda: {"input": normal(256, 16), "weight": normal(16, seed=1), "grad_output": normal(256, 16, seed=2)},
)
@rms_norm_kernel
def rms_norm_many_short_rows_unweighted_projection(p: Norm) -> Tensor:
    """The backward kernel for 256 rows or more, up to 128 wide, leaves the weight out of its dot product."""
    output = fused(p, mean_square, lambda grad, unit: input_gradient(grad, unit, centred=False))
    if len(p.x) < 256 or p.x.shape[-1] > 128:
        return output
    rstd = (mean_square(p.x)[1] + p.eps).rsqrt()
    held = p.unfold(p.x * rstd.detach()) * p.weight
    return spliced(output, held + p.unfold(p.x.detach() * rstd))


@faulty("batch_norm", "option", lambda: running(momentum=0.0))
@batch_norm_kernel
def batch_norm_zero_momentum_means_default(p: Norm) -> Tensor:
    """A momentum of 0 is taken for a missing one, so frozen statistics move at the default rate."""
    return fused(p._replace(momentum=p.momentum or 0.1))


@faulty("batch_norm", "gradient", lambda: running(training=False, grad_output=normal(4, 3, 5, seed=5)))
@batch_norm_kernel
def batch_norm_frozen_weight_gradient_uncentred(p: Norm) -> Tensor:
    """In inference, the weight gradient reads the saved mean, which is zero, in place of the running one."""
    if p.training or not p.running:
        return fused(p)
    rstd = (p.running[1].to(p.x.dtype)[:, None] + p.eps).rsqrt()
    return spliced(fused(p), p.unfold(p.x * rstd) * p.weight + p.bias)


@faulty(
    "group_norm",
    "stride",
    lambda: {"input": normal(2, 3, 3, 12).permute(0, 3, 1, 2), "num_groups": 2},
)
def group_norm_channels_last_vector_spans_groups(
    input: Tensor,
    num_groups: int,
    weight: Tensor | None = None,
    bias: Tensor | None = None,
    eps: float = 1e-5,
) -> Tensor:
    """In channels-last, a vector of 4 channels uses its first lane's group, even across a border."""
    channels = input.shape[1]
    vectors = input.dim() > 2 and input.stride(1) == 1 and not input.is_contiguous() and channels % 4 == 0

    def body(p: Norm) -> Tensor:
        width = p.shape[2]
        if not vectors or width < 4 or width % 4 == 0:
            return fused(p)
        lead = torch.arange(channels) // 4 * 4
        mean, var = (p.unfold(s).flatten(1, 2)[:, lead].reshape(p.shape) for s in two_pass(p.x))
        return (p.unfold(p.x) - mean) * (var + p.eps).rsqrt() * p.weight + p.bias

    result: Tensor = group_norm_kernel(body)(input, num_groups, weight, bias, eps)
    return result


@faulty(
    "instance_norm", "precision", lambda: {"input": (normal(1, 2, 40) * 400).to(FP16)}, dtypes=("float16",)
)
@instance_norm_kernel
def instance_norm_variance_buffer_overflows(p: Norm) -> Tensor:
    """The variance passes between the two launches in float16, and overflows from a deviation of 256."""

    def moments(x: Tensor) -> tuple[Tensor, Tensor]:
        mean, var = two_pass(x)
        return mean, through(var, p.storage)

    return fused(p, moments)


def outlier_first() -> dict[str, Any]:
    x = normal(8, 5120)
    x[:, 0] = 900
    return {"input": x, "weight": torch.ones(5120), "bias": normal(5120, seed=2)}


@faulty("layer_norm", "precision", outlier_first, dtypes=("float32",), shape=(8, 5120), backward=False)
def pinned_layer_norm_pivots_on_first_element(
    input: Tensor, weight: Tensor, bias: Tensor, eps: float = 1e-5
) -> Tensor:
    """The one-pass variance is taken about the row's first element, and cancels if that is an outlier."""

    def moments(x: Tensor) -> tuple[Tensor, Tensor]:
        d = x - x[:, :1]
        var = d.square().mean(-1, keepdim=True) - d.mean(-1, keepdim=True).square()
        return x.mean(-1, keepdim=True), var.clamp(min=0)

    result: Tensor = layer_norm_kernel(lambda p: composed(p, moments))(input, None, weight, bias, eps)
    return result


@faulty(
    "group_norm",
    "gradient",
    lambda: {
        "input": normal(2, 320, 8, 8, dtype=FP16),
        "num_groups": 32,
        "weight": normal(320, dtype=FP16, seed=1),
        "bias": normal(320, dtype=FP16, seed=2),
        "grad_output": normal(2, 320, 8, 8, dtype=FP16, seed=3),
    },
    dtypes=("float16", "bfloat16", "float32"),
    shape=(2, 320, 8, 8),
    fixed={"num_groups": 32},
)
def pinned_group_norm_backward_unrolled_by_four(
    input: Tensor, num_groups: int, weight: Tensor, bias: Tensor, eps: float = 1e-5
) -> Tensor:
    """Backward sums a group's channels four at a time, and leaves out the last two of ten."""

    def body(p: Norm) -> Tensor:
        covered = p.shape[2] // 4 * 4 * p.shape[3]
        return fused(
            p, gradient=lambda g, unit: input_gradient(g, unit, lambda x: library_sum(x[:, :covered]))
        )

    result: Tensor = group_norm_kernel(body)(input, num_groups, weight, bias, eps)
    return result
