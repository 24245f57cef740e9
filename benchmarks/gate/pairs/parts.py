"""Pieces that the pairs share."""

from collections.abc import Callable

import torch
from torch import Tensor

BF16, FP32 = torch.bfloat16, torch.float32


def randn(dtype: torch.dtype, *shape: int, scale: float = 1.0) -> Tensor:
    return (torch.randn(shape) * scale).to(dtype)


def mm32(a: Tensor, b: Tensor) -> Tensor:
    """A tensor-core product: operands as stored, the sum and the result in float32."""
    return a.float() @ b.float()


def apply(function: type[torch.autograd.Function], *arguments: Tensor | bool) -> Tensor:
    """`function.apply`, which torch leaves without types."""
    call: Callable[..., Tensor] = function.apply
    return call(*arguments)
