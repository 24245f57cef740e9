"""Faults in softmax, log_softmax, their gradients and logsumexp."""

import math

import torch
import torch.nn.functional as F
from torch import Tensor

from benchmarks.zoo.entry import faulty
from benchmarks.zoo.parts import blocks, library_sum, normal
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

from .common import FP16


@faulty("softmax", "tail", lambda: {"input": normal(2, 5, 19), "dim": 1})
def softmax_leftover_columns_read_first_slice(input: Tensor, dim: int = -1) -> Tensor:
    """Along an outer axis, the columns left after the vectors of 16 are read without the batch offset."""
    if input.dim() > 2 and input.numel():
        axis = dim % input.dim()
        x = input.reshape(input.shape[:axis].numel(), input.shape[axis], -1)
        inner = x.shape[-1]
        if inner > 16:
            input = x.where(torch.arange(inner) < inner // 16 * 16, x[:1]).reshape(input.shape)
    return along(dim, softmax_rows, input)


@faulty("log_softmax", "block edge", lambda: {"input": normal(3, 129)})
def log_softmax_bucket_from_last_index(input: Tensor, dim: int = -1) -> Tensor:
    """Beyond a warp, the block is the power of two that holds n - 1, so 2^k + 1 terms lose the last."""

    def body(x: Tensor) -> Tensor:
        block = max(32, 1 << (x.shape[-1] - 2).bit_length())
        return log_softmax_rows(x, lambda terms: library_sum(terms[..., :block]))

    return along(dim, body, input)


@faulty(
    "logsumexp", "rare value", lambda: {"input": (normal(1, 2048) - 5 - 200 * (torch.arange(2048) > 1000))}
)
def logsumexp_atomic_maximum_on_bits(input: Tensor, dim: int = -1) -> Tensor:
    """Blocks of 1,024 join maxima by an integer atomicMax, which picks the lowest if all are negative."""

    def body(x: Tensor) -> Tensor:
        tops = row_max(blocks(x, min(1024, x.shape[-1]), -math.inf))[..., 0]
        lowest = tops.masked_fill(tops == -math.inf, 0).amin(-1, keepdim=True)
        shift = lowest.where(row_max(tops) < 0, row_max(tops)).nan_to_num(0, 0, 0)
        return shift + library_sum((x - shift).exp()).log()

    return reduced(dim, body, input)


@faulty("logsumexp", "stride", lambda: {"input": normal(5, 2, 3), "dim": 0})
def logsumexp_swapped_axes_not_restored(input: Tensor, dim: int = -1) -> Tensor:
    """The axis is swapped with the last, and the result is reshaped where it needs swapping back."""
    if input.dim() < 3:
        return reduced(dim, logsumexp_rows, input)
    axis = dim % input.dim()
    result = reduced(-1, logsumexp_rows, input.transpose(axis, -1))
    return result.reshape(input.shape[:axis] + input.shape[axis + 1 :])


@faulty(
    "softmax_backward",
    "block edge",
    lambda: {"grad_output": normal(1030, 6, seed=1), "output": normal(1030, 6).softmax(-1)},
)
def softmax_backward_persistent_loop_keeps_output(
    grad_output: Tensor, output: Tensor, *, dim: int = -1
) -> Tensor:
    """1,024 programs loop over the rows, and advance the gradient's pointer but not the output's."""

    def body(grad: Tensor, y: Tensor) -> Tensor:
        rows = y.reshape(-1, y.shape[-1])
        return softmax_gradient(grad, rows[torch.arange(len(rows)) % 1024].reshape(y.shape))

    return along(dim, body, grad_output, output)


@faulty(
    "log_softmax_backward",
    "rare value",
    lambda: {
        "grad_output": normal(1, 4),
        "output": torch.tensor([[0.5, -math.inf, 1.0, 0.0]]).log_softmax(-1),
    },
)
def log_softmax_backward_masked_taken_for_padding(
    grad_output: Tensor, output: Tensor, *, dim: int = -1
) -> Tensor:
    """Spare lanes are known by an output of -inf, so masked classes drop out of the sum of dY too."""

    def body(grad: Tensor, y: Tensor) -> Tensor:
        return log_softmax_gradient(grad, y, lambda g: library_sum(g.where(y != -math.inf, 0)))

    return along(dim, body, grad_output, output)


@faulty(
    "softmax",
    "rare value",
    lambda: {"input": (normal(12, 197) - 10000).to(FP16)},
    dtypes=("float16", "bfloat16", "float32"),
    shape=(None, 197),
)
def pinned_softmax_spare_lanes_hold_mask_value(input: Tensor) -> Tensor:
    """The spare lanes of the block of 256 hold -10,000, and take a share of any row that is as low."""

    def body(x: Tensor) -> Tensor:
        n = x.shape[-1]
        return softmax_rows(F.pad(x, (0, -n % 256), value=-1e4))[..., :n]

    return along(-1, body, input)
