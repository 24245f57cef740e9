"""Convolution as one product, by im2col."""

from collections.abc import Callable

import torch.nn.functional as F
from torch import Tensor

from .steps import product


def pad(input: Tensor, padding: int) -> Tensor:
    return F.pad(input.float(), [padding] * 2 * (input.dim() - 2))


def convolve(
    padded: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    stride: int = 1,
    multiply: Callable[[Tensor, Tensor], Tensor] = product,
) -> Tensor:
    """In float32. `multiply` gets one row for each window, and one for each filter."""
    rank, windows = padded.dim() - 2, padded
    for axis in range(2, 2 + rank):
        windows = windows.unfold(axis, weight.shape[axis], stride)
    windows = windows.movedim(1, 1 + rank)
    out = multiply(windows.flatten(1 + rank).flatten(0, rank), weight.float().flatten(1))
    out = out if bias is None else out + bias.float()
    return out.reshape(*windows.shape[: 1 + rank], -1).movedim(-1, 1)
