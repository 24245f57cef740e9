"""Faults in pooling."""

import math

import torch
from torch import Tensor

from benchmarks.zoo.entry import HALF, faulty
from benchmarks.zoo.parts import Pullback, hand_written, normal, through
from benchmarks.zoo.pooling_correct import (
    Pool,
    adaptive_kernel,
    avg_pool_kernel,
    max_pool_kernel,
    maximum,
    mean,
)

from .common import BF16, FP16


@faulty("avg_pool2d", "option", lambda: {"input": normal(1, 2, 5, 5), "kernel_size": 3})
@avg_pool_kernel(2)
def avg_pool2d_single_output_taken_for_global(p: Pool) -> Tensor:
    """An unpadded pool with one output becomes a global mean, even if its window leaves some input out."""
    if p.divisor is None and all(len(axis.taps) == 1 and axis.inside.all() for axis in p.axes):
        return p.x.mean(-1, keepdim=True)
    return mean(p)


@faulty(
    "adaptive_avg_pool1d",
    "gradient",
    lambda: {"input": normal(1, 2, 3), "output_size": 8, "grad_output": normal(1, 2, 8, seed=1)},
)
@adaptive_kernel(1)
def adaptive_avg_pool1d_backward_two_windows(p: Pool) -> Tensor:
    """Backward gathers from at most two windows an input, which is too few when the output is larger."""
    address, inside = p.table()
    if not len(address):
        return mean(p)
    ends = address.where(inside, -1).amax(-1)
    opening = torch.searchsorted(ends, address.contiguous())
    reached = torch.arange(len(address))[:, None] < opening + 2
    values = p.x[..., address]
    return values.where(reached, values.detach()).where(inside, 0).sum(-1) / p.counts()


@faulty(
    "max_pool3d",
    "precision",
    lambda: {
        "input": ((normal(512).argsort() % 256 - 128) / 64).view(1, 1, 8, 8, 8).to(BF16),
        "kernel_size": (1, 1, 2),
        "grad_output": normal(1, 1, 8, 8, 4, dtype=BF16, seed=1),
    },
    dtypes=HALF,
)
@max_pool_kernel(3)
def max_pool3d_indices_in_storage_format(p: Pool) -> Tensor:
    """The winners' indices are saved in a tensor like the output, which rounds the larger ones."""
    address, inside = p.table()

    def rule(x: Tensor) -> tuple[Tensor, Pullback]:
        values = x[..., address].where(inside, -math.inf)
        top = values.amax(-1, keepdim=True)
        tap = (((values == top) | values.isnan()) & inside).byte().argmax(-1)
        index = address[torch.arange(len(address)), tap]
        saved = through(index.double(), p.storage).clamp(max=x.shape[-1] - 1).long()
        live = inside.any(-1)
        return top[..., 0], lambda grad: [torch.zeros_like(x).scatter_add(-1, saved, grad.where(live, 0))]

    return hand_written(rule, p.x)


@faulty(
    "max_pool2d",
    "tail",
    lambda: {"input": normal(1, 64, 27, 27, dtype=FP16), "kernel_size": 3, "stride": 2, "padding": 1},
    dtypes=("float16", "bfloat16", "float32"),
    shape=(None, 64, 27, 27),
    fixed={"kernel_size": 3, "stride": 2, "padding": 1},
    backward=False,
)
def pinned_max_pool2d_bottom_edge_reads_next_plane(
    input: Tensor, kernel_size: int = 3, stride: int = 2, padding: int = 1
) -> Tensor:
    """The bottom edge is unchecked, as suits an even height, so the last windows read the next plane."""
    below = input.flatten(0, -3)[:, :1].roll(-1, 0)
    below[-1:] = -math.inf
    extended = torch.cat([input, below.reshape(*input.shape[:-2], 1, input.shape[-1])], -2)
    rows = (input.shape[-2] + 2 * padding - kernel_size) // stride + 1
    result: Tensor = max_pool_kernel(2)(maximum)(extended, kernel_size, stride, padding)
    return result[..., :rows, :]
