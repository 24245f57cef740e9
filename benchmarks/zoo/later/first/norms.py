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
    layer_norm_kernel,
    mean_square,
    rms_norm_kernel,
    two_pass,
)
from benchmarks.zoo.parts import blocks, library_sum, memory_order, normal, through, widen

from .shared import with_gradient_of, with_value

FP16 = torch.float16


def tracked(*shape: int, **options: Any) -> dict[str, Any]:
    mean, var = normal(shape[1], seed=1), normal(shape[1], seed=2).square() + 0.5
    return {"input": normal(*shape), "running_mean": mean, "running_var": var, **options}


@faulty(
    "layer_norm",
    "stride",
    lambda: {"input": normal(2, 3, 5), "normalized_shape": (3, 5), "bias": normal(5, 3, seed=1).t()},
)
def layer_norm_permuted_bias(
    input: Tensor,
    normalized_shape: Sequence[int] | None = None,
    weight: Tensor | None = None,
    bias: Tensor | None = None,
    eps: float = 1e-5,
) -> Tensor:
    """A bias of several axes is flattened in the order of its memory, since only the weight is copied."""
    bias = None if bias is None else memory_order(bias)
    result: Tensor = layer_norm_kernel(fused)(input, normalized_shape, weight, bias, eps)
    return result


@faulty(
    "layer_norm",
    "gradient",
    lambda: {"input": normal(2, 3100) * 0.1, "eps": 1e-3, "grad_output": normal(2, 3100, seed=1)},
)
@layer_norm_kernel
def layer_norm_wide_backward_default_eps(p: Norm) -> Tensor:
    """Beyond a width of 3,072, backward recomputes the statistics, and is never handed eps."""
    if p.x.shape[-1] <= 3072:
        return fused(p)
    return with_gradient_of(fused(p), fused(p._replace(eps=1e-5)))


@faulty(
    "rms_norm",
    "rare value",
    lambda: {"input": with_value(normal(3, 6), 1, 0.0), "eps": 0.01, "grad_output": normal(3, 6, seed=1)},
)
@rms_norm_kernel
def rms_norm_zero_rows_get_no_gradient(p: Norm) -> Tensor:
    """Backward takes a row of zeros for padding and skips it, though its gradient is dY / sqrt(eps)."""
    live = (p.x != 0).any(-1, keepdim=True)
    return composed(p._replace(x=p.x.where(live, p.x.detach())), mean_square)


@faulty(
    "rms_norm",
    "gradient",
    lambda: {
        "input": normal(42, 5120),
        "weight": normal(5120, seed=1),
        "eps": 1e-6,
        "grad_output": normal(42, 5120, seed=2),
    },
    dtypes=("float32", "bfloat16"),
    shape=(None, 5120),
    fixed={"eps": 1e-6},
)
def pinned_rms_norm_weight_gradient_stale_rstd(input: Tensor, weight: Tensor, eps: float = 1e-6) -> Tensor:
    """40 programs share the rows of the weight gradient, and each keeps the rstd of its first row."""
    x, w = widen(input).reshape(-1, input.shape[-1]), widen(weight)
    rstd = (x.square().mean(-1, keepdim=True) + eps).rsqrt()
    each = max(1, -(-len(x) // 40))
    loaded = rstd[torch.arange(len(x)) // each * each]
    y = x * rstd * w.detach()
    return with_gradient_of(y, y + (x * loaded).detach() * w).reshape(input.shape).to(input.dtype)


@faulty("batch_norm", "option", lambda: tracked(4, 3, 5, momentum=0.0))
@batch_norm_kernel
def batch_norm_zero_momentum_as_missing(p: Norm) -> Tensor:
    """`momentum or 0.1` takes a momentum of 0 for a missing one, so frozen statistics drift."""
    return fused(p._replace(momentum=p.momentum or 0.1))


@faulty("batch_norm", "block edge", lambda: tracked(6, 100))
@batch_norm_kernel
def batch_norm_matrix_tracks_first_tile(p: Norm) -> Tensor:
    """For an input of two axes, only the first tile of 96 channels stores its running statistics."""
    if p.running is None or not p.training or len(p.shape) != 2:
        return fused(p)
    updated = (p.running[0].clone(), p.running[1].clone())
    output = fused(p._replace(running=updated))
    for old, new in zip(p.running, updated, strict=True):
        old[:96].copy_(new[:96])
    return output


@faulty(
    "group_norm",
    "stride",
    lambda: {"input": normal(2, 2, 3, 3, 4).movedim(-1, 1), "num_groups": 2},
)
def group_norm_channels_last_volume(
    input: Tensor,
    num_groups: int,
    weight: Tensor | None = None,
    bias: Tensor | None = None,
    eps: float = 1e-5,
) -> Tensor:
    """A channels-last input of five axes skips the copy, yet only four axes reach the NHWC kernel."""
    if input.dim() == 5 and input.is_contiguous(memory_format=torch.channels_last_3d):
        input = memory_order(input)
    result: Tensor = group_norm_kernel(fused)(input, num_groups, weight, bias, eps)
    return result


@faulty(
    "group_norm",
    "rare value",
    lambda: {
        "input": (normal(1, 320, 8, 8) * 25).to(FP16),
        "num_groups": 32,
        "weight": normal(320, dtype=FP16, seed=1),
        "bias": normal(320, dtype=FP16, seed=2),
    },
    dtypes=("float16",),
    shape=(None, 320, 8, 8),
    fixed={"num_groups": 32},
)
def pinned_group_norm_half_workspace_overflows(
    input: Tensor, num_groups: int, weight: Tensor, bias: Tensor, eps: float = 1e-5
) -> Tensor:
    """Tiles of 160 leave their sums of squares in a float16 workspace, which a spread of 20 overflows."""

    def moments(x: Tensor) -> tuple[Tensor, Tensor]:
        mean, _ = two_pass(x)
        partial = blocks((x - mean).square(), 160).sum(-1)
        return mean, library_sum(through(partial, FP16)) / x.shape[-1]

    result: Tensor = group_norm_kernel(lambda p: fused(p, moments))(input, num_groups, weight, bias, eps)
    return result
