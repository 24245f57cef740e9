"""Losses of precision that several faulty kernels share."""

from collections.abc import Iterable

import torch
from torch import Tensor

from ..parts import through


def with_bits(x: Tensor, bits: int) -> Tensor:
    """Rounded to `bits` significant bits, as by a narrow format under ideal scaling."""
    mantissa, exponent = torch.frexp(x.double())
    return torch.ldexp((mantissa * 2**bits).round(), exponent.double() - bits).float()


def chopped(x: Tensor) -> Tensor:
    """float32 cut to its upper half, which is bfloat16 rounded towards zero."""
    return (x.contiguous().view(torch.int32) & -65536).view(torch.float32)


def summed_in(dtype: torch.dtype, terms: Iterable[Tensor]) -> Tensor:
    total = torch.tensor(0.0)
    for term in terms:
        total = through(total + term, dtype)
    return total
