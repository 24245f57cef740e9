"""Pieces that these pairs share."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

FP16 = torch.float16


def decomposition(name: str, overload: str = "default") -> Callable[..., Any]:
    from torch._decomp import decomposition_table

    return decomposition_table[getattr(getattr(torch.ops.aten, name), overload)]


def fresh(*tensors: Tensor) -> list[Tensor]:
    """Copies for a step that works in place."""
    return [each.clone(memory_format=torch.contiguous_format) for each in tensors]


def column_sums(x: Tensor) -> Tensor:
    """A parameter's gradient: each of four programs sums its rows, and a second launch adds them."""
    rows = x.float().reshape(-1, x.shape[-1])
    return torch.stack([part.sum(0) for part in rows.tensor_split(4)]).sum(0)
