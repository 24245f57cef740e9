"""Correct attention."""

import math
from functools import partial

import torch
from torch import Tensor

from ..parts import Pullback, hand_written
from .flash import attend, causal_mask, each_split, online, scale_of, scores
from .problems import CAUSAL, DECODING, GROUPED, LONG, MASKED
from .registry import correct
from .steps import tiles


@correct(CAUSAL)
def attention_tensor_core_flash(
    query: Tensor, key: Tensor, value: Tensor, is_causal: bool, scale: float | None = None
) -> Tensor:
    """P and dS are rounded to storage before their products."""
    forward = partial(online, width=64, operands=query.dtype)
    return attend(query, key, value, scale, forward, causal_mask(query, key, is_causal), query.dtype)


@correct(LONG)
def attention_base_two(query: Tensor, key: Tensor, value: Tensor, scale: float | None = None) -> Tensor:
    """exp2 of pre-multiplied scores, and a backward that walks the tiles of keys."""
    factor = scale_of(query, scale)
    in_bits, keys = factor * math.log2(math.e), tiles(key.shape[-2], 128)

    def rule(q: Tensor, k: Tensor, v: Tensor) -> tuple[Tensor, Pullback]:
        top, total, out = torch.tensor(-math.inf), torch.tensor(0.0), torch.tensor(0.0)
        for tile in keys:
            s = q @ k[..., tile, :].mT * in_bits
            old, top = top, torch.maximum(top, s.amax(-1, keepdim=True))
            p, rescale = (s - top).exp2(), (old - top).exp2()
            total, out = total * rescale + p.sum(-1, keepdim=True), out * rescale + p @ v[..., tile, :]
        out, lse = out / total, top + total.log2()

        def pullback(g: Tensor) -> list[Tensor]:
            dq, dk, dv = torch.zeros(q.shape), torch.zeros(k.shape), torch.zeros(v.shape)
            delta = (g * out).sum(-1, keepdim=True)
            for tile in keys:
                p = (q @ k[..., tile, :].mT * in_bits - lse).exp2()
                ds = p * (g @ v[..., tile, :].mT - delta)
                dq += ds @ k[..., tile, :]
                dk[..., tile, :], dv[..., tile, :] = ds.mT @ q, p.mT @ g
            return [dq * factor, dk * factor, dv]

        return out, pullback

    return hand_written(rule, query.float(), key.float(), value.float()).to(query.dtype)


@correct(LONG)
def attention_query_chunks(query: Tensor, key: Tensor, value: Tensor, scale: float | None = None) -> Tensor:
    """A whole softmax for 16 scaled queries at a time, and autograd."""
    q, k, v = query.float() * scale_of(query, scale), key.float(), value.float()
    return torch.cat([(chunk @ k.mT).softmax(-1) @ v for chunk in torch.split(q, 16, -2)], -2).to(query.dtype)


@correct(GROUPED)
def attention_packed_groups(
    query: Tensor, key: Tensor, value: Tensor, enable_gqa: bool, scale: float | None = None
) -> Tensor:
    """The query heads that share a key head become more rows of one head."""
    q = query.float().reshape(*key.shape[:2], -1, query.shape[-1])
    return (scores(q, key.float(), scale).softmax(-1) @ value.float()).reshape(query.shape).to(query.dtype)


@correct(MASKED)
def attention_masked_online(
    query: Tensor, key: Tensor, value: Tensor, attn_mask: Tensor | None = None, scale: float | None = None
) -> Tensor:
    return attend(query, key, value, scale, online, attn_mask)


@correct(DECODING)
def attention_flash_decoding(query: Tensor, key: Tensor, value: Tensor, scale: float | None = None) -> Tensor:
    """Ranges of keys are finished apart, and merged by their logsumexps."""

    def forward(s: Tensor, v: Tensor) -> tuple[Tensor, Tensor]:
        outs, lses = each_split(s, v, 256)
        return (lses.softmax(0) * outs).sum(0), lses.logsumexp(0)

    return attend(query, key, value, scale, forward)
