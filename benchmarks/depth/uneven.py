"""Data that is not well mixed, as real data often is not. Each function changes a tensor of normal values."""

from collections.abc import Callable

import torch
from torch import Tensor


def _padded(x: Tensor) -> Tensor:
    """The last three quarters of the rows are one and the same, and the rest end in zeros."""
    rows = x.clone().reshape(-1, x.shape[-1])
    rows[len(rows) // 4 :] = rows[-1].clone()
    rows[: len(rows) // 4, x.shape[-1] // 2 :] = 0
    return rows.reshape(x.shape)


def _with_outliers(x: Tensor) -> Tensor:
    return x * torch.where(torch.arange(x.shape[-1]) % 61 == 3, 30, 1)


def _one_large(x: Tensor) -> Tensor:
    return torch.where(torch.arange(x.shape[-1]) == 1, -1, x.abs() * 2.0**-18)


UNEVEN: dict[str, Callable[[Tensor], Tensor]] = {
    "constant": lambda x: torch.full_like(x, 0.1),
    "nearly constant": lambda x: 0.3 + x / 256,
    "sorted": lambda x: x.sort(-1).values,
    "sorted down the rows": lambda x: x.sort(-min(x.ndim, 2)).values,
    "padded": _padded,
    "outlier channels": _with_outliers,
    "one large term": _one_large,
    "positive": torch.abs,
    "few values": lambda x: (2 * x).round() * 0.3,
    "large mean": lambda x: x + 20,
    "small": lambda x: x / 1024,
}
