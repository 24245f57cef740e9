"""What the kernels are made of, written without ulpcheck's formats."""

from collections.abc import Callable

import torch
import torch.nn.functional as F
from torch import Tensor

E4M3, E5M2 = torch.float8_e4m3fn, torch.float8_e5m2
FP4 = torch.tensor([0, 0.5, 1, 1.5, 2, 3, 4, 6])
FP6_E3M2 = torch.tensor([m / 16 if e == 0 else (4 + m) * 2.0 ** (e - 5) for e in range(8) for m in range(4)])
FP8 = torch.arange(127, dtype=torch.uint8).view(E4M3).float()

Rounding = Callable[[Tensor, Tensor], Tensor]  # from the lower code, and how far past it: whether to go up


def to_even(low: Tensor, past: Tensor) -> Tensor:
    return (past > 0.5) | ((past == 0.5) & (low % 2 == 1))


def at_random(low: Tensor, past: Tensor) -> Tensor:
    return torch.rand(past.shape, generator=torch.Generator().manual_seed(past.numel())) < past


def encoded(x: Tensor, sizes: Tensor, up: Rounding = to_even) -> Tensor:
    """Bytes, with the sign above the index of the size. It saturates, and a NaN becomes zero."""
    size = x.nan_to_num().abs().clamp(max=float(sizes[-1])).contiguous()
    low = (torch.bucketize(size, sizes, right=True) - 1).clamp(max=len(sizes) - 2)
    index = low + up(low, (size - sizes[low]) / (sizes[low + 1] - sizes[low]))
    return (index + x.signbit() * (1 << (len(sizes) - 1).bit_length())).to(torch.uint8)


def packed(nibbles: Tensor) -> Tensor:
    even = F.pad(nibbles, (0, nibbles.shape[-1] % 2))
    return even[..., 0::2] | even[..., 1::2] << 4


def unpacked(data: Tensor) -> Tensor:
    """Along the last axis."""
    nibbles = torch.stack([data & 15, data >> 4], -1).flatten(-2).long()
    return torch.cat([FP4, -FP4])[nibbles]


def in_blocks(x: Tensor, block: int) -> Tensor:
    return torch.unflatten(F.pad(x, (0, -x.shape[-1] % block)), -1, (-1, block))


def amax(x: Tensor, block: int) -> Tensor:
    return in_blocks(x.float().abs(), block).amax(-1)


def spread(scales: Tensor, block: int, length: int, dim: int = -1) -> Tensor:
    return scales.repeat_interleave(block, dim).narrow(dim, 0, length)


def over(x: Tensor, scales: Tensor, block: int) -> Tensor:
    return x.float() / spread(scales, block, x.shape[-1])


def saturated(x: Tensor, dtype: torch.dtype = E4M3) -> Tensor:
    return x.clamp(-torch.finfo(dtype).max, torch.finfo(dtype).max).to(dtype)


def biased(exponents: Tensor, largest: Tensor) -> Tensor:
    """e8m0 bytes. A block that is not finite gets the NaN."""
    return (exponents.clamp(-127, 127) + 127).masked_fill(~largest.isfinite(), 255).to(torch.uint8)


def powers(scales: Tensor) -> Tensor:
    bits = scales.view(torch.uint8)
    return (bits.double() - 127).exp2().float().masked_fill(bits == 255, torch.nan)


def swizzled(scales: Tensor) -> Tensor:
    """By each scale's offset, as a kernel stores it."""
    rows, columns = scales.shape
    row, column, across = torch.arange(rows)[:, None], torch.arange(columns), -(-columns // 4)
    offset = (row // 128 * across + column // 4) * 512 + row % 32 * 16 + row % 128 // 32 * 4 + column % 4
    flat = torch.zeros(-(-rows // 128) * across * 512, dtype=torch.uint8)
    flat[offset] = scales.view(torch.uint8)
    return flat


def _exponents(x: Tensor, least: float) -> Tensor:
    """The power of two at which each number is aligned, or 0 for a zero."""
    return torch.ldexp(torch.ones_like(x), x.abs().clamp(min=least).frexp()[1] - 1) * (x != 0)


def tensor_core(a: Tensor, b: Tensor, bits: int = 13, step: int = 32, promote: int | None = 128) -> Tensor:
    """a @ b by the model of NVIDIA's fp8 units in MMA-Sim (arXiv 2511.10909). `promote` counts terms."""
    least = [torch.finfo(each.dtype).smallest_normal for each in (a, b)]
    run = promote or a.shape[1] + -a.shape[1] % step
    x, y = (in_blocks(each.double(), run) for each in (a, b.T))
    at_x, at_y = _exponents(x, least[0]), _exponents(y, least[1])
    total = torch.zeros(len(x), len(y), x.shape[1], dtype=torch.float64)  # of every run at once
    for start in range(0, run, step):
        part = slice(start, start + step)
        top = (at_x[:, None, :, part] * at_y[..., part]).amax(-1).maximum(_exponents(total, 0))
        unit = top.clamp(min=2.0**-126) * 2.0**-bits
        terms = torch.cat([x[:, None, :, part] * y[..., part], total[..., None]], -1)
        total = (terms / unit[..., None]).trunc().sum(-1) * unit
        unit = _exponents(total, 0).clamp(min=2.0**-126) * 2.0 ** -min(bits, 23)
        total = (total / unit).trunc() * unit
    return total.float().sum(-1)
