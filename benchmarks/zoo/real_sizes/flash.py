"""The correct halves of flash attention, in float32. Rows with every key masked give zeros."""

import math
from collections.abc import Callable

import torch
from torch import Tensor

from ..parts import Pullback, hand_written, through
from .steps import finite, tiles

Forward = Callable[[Tensor, Tensor], tuple[Tensor, Tensor]]


def scale_of(query: Tensor, scale: float | None) -> float:
    return 1 / math.sqrt(query.shape[-1]) if scale is None else scale


def scores(q: Tensor, k: Tensor, scale: float | None, mask: Tensor | None = None) -> Tensor:
    s = q @ k.mT * scale_of(q, scale)
    if mask is None:
        return s
    if mask.dtype == torch.bool:
        return s.masked_fill(~mask, -math.inf)
    return (s + mask.detach().float()).masked_fill(mask == -math.inf, -math.inf)


def causal_mask(query: Tensor, key: Tensor, is_causal: bool) -> Tensor | None:
    return torch.ones(query.shape[-2], key.shape[-2], dtype=torch.bool).tril() if is_causal else None


def online(
    s: Tensor, v: Tensor, width: int = 128, operands: torch.dtype = torch.float32
) -> tuple[Tensor, Tensor]:
    """The output and the logsumexp, a tile of keys at a time."""
    top, total, out = torch.tensor(-math.inf), torch.tensor(0.0), torch.tensor(0.0)
    for tile in tiles(s.shape[-1], width):
        old, top = top, torch.maximum(top, s[..., tile].amax(-1, keepdim=True))
        p, rescale = (s[..., tile] - finite(top)).exp(), (old - finite(top)).exp()
        total = total * rescale + p.sum(-1, keepdim=True)
        out = out * rescale + through(p, operands) @ v[..., tile, :]
    return out / total.masked_fill(total == 0, 1), top + total.log()


def each_split(s: Tensor, v: Tensor, width: int) -> tuple[Tensor, Tensor]:
    """The outputs and logsumexps of separate ranges of keys, stacked."""
    outs, lses = zip(*(online(s[..., t], v[..., t, :]) for t in tiles(s.shape[-1], width)), strict=True)
    return torch.stack(outs), torch.stack(lses)


def recomputed(s: Tensor, v: Tensor, out: Tensor, lse: Tensor, g: Tensor) -> tuple[Tensor, Tensor]:
    """P and dS."""
    p = (s - finite(lse)).exp()
    return p, p * (g @ v.mT - (g * out).sum(-1, keepdim=True))


def attend(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    scale: float | None,
    forward: Forward,
    mask: Tensor | None = None,
    operands: torch.dtype = torch.float32,
) -> Tensor:
    """`forward` of the scores and values, with a backward from its logsumexp and its stored output."""

    def rule(q: Tensor, k: Tensor, v: Tensor) -> tuple[Tensor, Pullback]:
        out, lse = forward(scores(q, k, scale, mask), v)

        def pullback(g: Tensor) -> list[Tensor]:
            p, ds = recomputed(scores(q, k, scale, mask), v, through(out, query.dtype), lse, g)
            p, ds, factor = through(p, operands), through(ds, operands), scale_of(q, scale)
            return [ds @ k * factor, ds.mT @ q * factor, p.mT @ g]

        return out, pullback

    return hand_written(rule, query.float(), key.float(), value.float()).to(query.dtype)
