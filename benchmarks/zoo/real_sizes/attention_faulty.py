"""Faulty attention."""

import math

import torch
from torch import Tensor

from ..parts import Pullback, hand_written, through
from .flash import attend, causal_mask, each_split, online, recomputed, scale_of, scores
from .problems import CAUSAL, DECODING, GROUPED, LONG, MASKED
from .registry import faulty
from .slips_faulty import with_bits
from .steps import product, tiles


@faulty(CAUSAL, "gradient")
def attention_query_gradient_lacks_diagonal(
    query: Tensor, key: Tensor, value: Tensor, is_causal: bool, scale: float | None = None
) -> Tensor:
    """Past the first tile of 128 queries, the query's gradient leaves out each query's own key."""
    mask, factor = causal_mask(query, key, is_causal), scale_of(query, scale)

    def rule(q: Tensor, k: Tensor, v: Tensor) -> tuple[Tensor, Pullback]:
        s = scores(q, k, scale, mask)
        out, lse = online(s, v)

        def pullback(g: Tensor) -> list[Tensor]:
            p, ds = recomputed(s, v, out, lse, g)
            seen = torch.cat([ds[..., :128, :], ds.tril(-1)[..., 128:, :]], -2)
            return [seen @ k * factor, ds.mT @ q * factor, p.mT @ g]

        return out, pullback

    return hand_written(rule, query.float(), key.float(), value.float()).to(query.dtype)


@faulty(LONG, "formula")
def attention_small_rescales_skipped(
    query: Tensor, key: Tensor, value: Tensor, scale: float | None = None
) -> Tensor:
    """A rescale by more than 0.85 is skipped as not worth it, but the maximum moves all the same."""

    def forward(s: Tensor, v: Tensor) -> tuple[Tensor, Tensor]:
        top, total, out = torch.tensor(-math.inf), torch.tensor(0.0), torch.tensor(0.0)
        for tile in tiles(s.shape[-1], 128):
            old, top = top, torch.maximum(top, s[..., tile].amax(-1, keepdim=True))
            p, rescale = (s[..., tile] - top).exp(), (old - top).exp()
            rescale = rescale.masked_fill(rescale > 0.85, 1)
            total, out = total * rescale + p.sum(-1, keepdim=True), out * rescale + p @ v[..., tile, :]
        return out / total, top + total.log()

    return attend(query, key, value, scale, forward)


@faulty(LONG, "precision")
def attention_output_accumulated_in_storage(
    query: Tensor, key: Tensor, value: Tensor, scale: float | None = None
) -> Tensor:
    """The output's accumulator is bfloat16, and is rounded after every 16 keys."""

    def forward(s: Tensor, v: Tensor) -> tuple[Tensor, Tensor]:
        p, out = s.softmax(-1), torch.tensor(0.0)
        for tile in tiles(s.shape[-1], 16):
            out = through(out + p[..., tile] @ v[..., tile, :], query.dtype)
        return out, s.logsumexp(-1, keepdim=True)

    return attend(query, key, value, scale, forward)


@faulty(GROUPED, "precision")
def attention_value_gradient_from_fp8(
    query: Tensor, key: Tensor, value: Tensor, enable_gqa: bool, scale: float | None = None
) -> Tensor:
    """The value's gradient is formed from a copy of P with the four significant bits of e4m3."""
    q = query.float().reshape(*key.shape[:2], -1, query.shape[-1])
    p = scores(q, key.float(), scale).softmax(-1)
    heads = [
        product(weights, v.T, for_weight=lambda g, p: g @ with_bits(p, 4))
        for weights, v in zip(p.flatten(0, 1), value.float().flatten(0, 1), strict=True)
    ]
    return torch.stack(heads).reshape(query.shape).to(query.dtype)


@faulty(MASKED, "tail")
def attention_last_tile_mask_shifted(
    query: Tensor, key: Tensor, value: Tensor, attn_mask: Tensor, scale: float | None = None
) -> Tensor:
    """In the partial last tile of 64 keys, the mask is read one column early."""
    keys = key.shape[-2]
    mask, start = attn_mask.expand(*query.shape[:-1], keys), keys // 64 * 64
    return attend(
        query, key, value, scale, online, torch.cat([mask[..., :start], mask[..., start - 1 : -1]], -1)
    )


@faulty(DECODING, "formula")
def attention_splits_merged_in_wrong_base(
    query: Tensor, key: Tensor, value: Tensor, scale: float | None = None
) -> Tensor:
    """The splits are weighted by exp2 of logsumexps that are natural logarithms."""

    def forward(s: Tensor, v: Tensor) -> tuple[Tensor, Tensor]:
        outs, lses = each_split(s, v, 256)
        weights = (lses - lses.amax(0)).exp2()
        return (weights / weights.sum(0) * outs).sum(0), lses.logsumexp(0)

    return attend(query, key, value, scale, forward)
