"""Faults in softmax and its relatives."""

import math

import torch
from torch import Tensor

from benchmarks.zoo.entry import faulty
from benchmarks.zoo.parts import Pullback, blocks, hand_written, library_sum, normal
from benchmarks.zoo.softmax_correct import (
    along,
    log_softmax_gradient,
    log_softmax_rows,
    logsumexp_rows,
    reduced,
    row_max,
    softmax_gradient,
    softmax_rows,
)

from .shared import is_dense, with_value


@faulty("softmax", "rare value", lambda: {"input": with_value(normal(270, 5), (2, 1), 200.0)})
def softmax_persistent_program_keeps_maximum(input: Tensor, dim: int = -1) -> Tensor:
    """Each of 264 persistent programs carries its maximum into its next row, which may then underflow."""

    def rule(x: Tensor) -> tuple[Tensor, Pullback]:
        top = row_max(x)
        turns = blocks(top.flatten(), 264, -math.inf)
        turns = turns.cummax(0).values
        weights = (x - turns.flatten()[: top.numel()].view(top.shape)).exp()
        y = weights / library_sum(weights)
        return y, lambda grad: [softmax_gradient(grad, y)]

    return along(dim, lambda x: hand_written(rule, x), input)


@faulty(
    "softmax",
    "rare value",
    lambda: {"input": with_value(normal(2, 1500), (0, 7), 20.0)},
    dtypes=("float32", "bfloat16"),
    shape=(None, 1500),
    backward=False,
)
def pinned_softmax_exp_table_ends(input: Tensor) -> Tensor:
    """The argument of exp is clamped at -10, where its table ends, so far and masked logits keep weight."""

    def body(x: Tensor) -> Tensor:
        weights = (x - row_max(x)).clamp(min=-10).exp()
        return weights / library_sum(weights)

    return along(-1, body, input)


@faulty("log_softmax", "block edge", lambda: {"input": normal(2, 1400)}, layouts="contiguous")
def pinned_log_softmax_bucket_launches_narrower_kernel(input: Tensor) -> Tensor:
    """The dispatch for widths of 1,281 to 1,536 names the kernel for 1,280, whose sum stops there."""

    def total(weights: Tensor) -> Tensor:
        return library_sum(weights[..., :1280] if 1280 < weights.shape[-1] <= 1536 else weights)

    return along(-1, lambda x: log_softmax_rows(x, total), input)


@faulty(
    "log_softmax",
    "gradient",
    lambda: {"input": normal(200, 3), "dim": 0, "grad_output": normal(200, 3, seed=1)},
)
def log_softmax_outer_slabs_not_joined(input: Tensor, dim: int = -1) -> Tensor:
    """Along an outer axis, backward works in slabs of 192, and each uses only its own sum of dY."""
    outer = input.dim() > 1 and input.shape[dim % input.dim() + 1 :].numel() > 1

    def total(grad: Tensor) -> Tensor:
        if not outer:
            return library_sum(grad)
        return blocks(grad, 192).sum(-1).repeat_interleave(192, -1)[..., : grad.shape[-1]]

    def rule(x: Tensor) -> tuple[Tensor, Pullback]:
        y = log_softmax_rows(x)
        return y, lambda grad: [log_softmax_gradient(grad, y, total)]

    return along(dim, lambda x: hand_written(rule, x), input)


@faulty("logsumexp", "rare value", lambda: {"input": torch.full((2, 320), 0.5)})
def logsumexp_equal_splits_count_once(input: Tensor, dim: int = -1) -> Tensor:
    """Splits of 160 merge in pairs, and the guard for two infinities returns one of any two equal results."""

    def rule(x: Tensor) -> tuple[Tensor, Pullback]:
        parts = logsumexp_rows(blocks(x, min(160, x.shape[-1]), -math.inf))[..., 0]
        while parts.shape[-1] > 1:
            a, b = blocks(parts, 2, -math.inf).unbind(-1)
            parts = a.where(a == b, torch.logaddexp(a, b))
        return parts, lambda grad: [grad * softmax_rows(x)]

    return reduced(dim, lambda x: hand_written(rule, x), input)


@faulty(
    "softmax_backward",
    "stride",
    lambda: {"grad_output": normal(5, 3, seed=1).t(), "output": normal(3, 5).softmax(-1)},
)
def softmax_backward_shares_gradient_strides(grad_output: Tensor, output: Tensor, *, dim: int = -1) -> Tensor:
    """When both tensors are dense, the saved output is read with the upstream gradient's strides."""
    if output.numel() and is_dense(output) and is_dense(grad_output):
        output = output.as_strided(output.shape, grad_output.stride())
    return along(dim, softmax_gradient, grad_output, output)


@faulty(
    "log_softmax_backward",
    "rare value",
    lambda: {"grad_output": -torch.eye(3, 6), "output": normal(3, 6).log_softmax(-1)},
)
def log_softmax_backward_zero_test_without_abs(
    grad_output: Tensor, output: Tensor, *, dim: int = -1
) -> Tensor:
    """Rows with no gradient are skipped, but the test is max(dY) == 0 where it should be max|dY| == 0."""

    def body(grad: Tensor, y: Tensor) -> Tensor:
        return log_softmax_gradient(grad, y).masked_fill(row_max(grad) == 0, 0)

    return along(dim, body, grad_output, output)
