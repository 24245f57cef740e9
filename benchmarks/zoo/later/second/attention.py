"""Faults in scaled dot-product attention."""

import math

import torch
from torch import Tensor

from benchmarks.zoo.attention_correct import (
    OPERATOR,
    Attention,
    attention_kernel,
    flash,
    flash_backward,
    nonzero,
    plain,
)
from benchmarks.zoo.attention_faulty import heads
from benchmarks.zoo.entry import HALF, faulty
from benchmarks.zoo.parts import normal
from benchmarks.zoo.softmax_correct import finite, row_max

from .common import BF16, spliced


@faulty(
    OPERATOR,
    "stride",
    lambda: {
        "query": normal(2, 2, 3, 4),
        "key": normal(2, 2, 5, 4, seed=1),
        "value": normal(2, 2, 5, 4, seed=2),
        "attn_mask": (torch.arange(5) < torch.tensor([[5], [2]])).view(2, 1, 1, 5),
    },
)
@attention_kernel
def attention_shared_mask_by_remainder(p: Attention) -> Tensor:
    """A mask shared by the heads is picked by program % batch, where it needs program // heads."""
    if p.bias.dim() == 4 and p.bias.stride(1) == 0:
        batch, count = p.bias.shape[:2]
        p = p._replace(bias=p.bias[:, 0][torch.arange(batch * count).view(batch, count) % batch])
    return plain(p)


@faulty(OPERATOR, "gradient", heads(3, 5, scale=0.2, grad_output=normal(1, 1, 3, 4, seed=3)))
@attention_kernel
def attention_key_gradient_default_scale(p: Attention) -> Tensor:
    """The epilogue of key's gradient multiplies by 1 / sqrt(width), whatever scale was given."""

    def backward(p: Attention, width: int, output: Tensor, lse: Tensor, grad: Tensor) -> list[Tensor]:
        found = flash_backward(p, width, output, lse, grad)
        found[1] = found[3].mT @ p.q * max(p.q.shape[-1], 1) ** -0.5
        return found

    return flash(p, backward=backward)


@faulty(OPERATOR, "tail", heads(1, 301))
@attention_kernel
def attention_decode_splits_round_down(p: Attention) -> Tensor:
    """For one query and over 256 keys, each of 4 splits takes keys // 4, and the newest keys are lost."""
    queries, keys = p.bias.shape[-2:]
    if queries == 1 and keys > 256:
        p = p._replace(bias=p.bias.masked_fill(torch.arange(keys) >= keys // 4 * 4, -math.inf))
    return plain(p)


@faulty(
    OPERATOR,
    "gradient",
    lambda: (
        {
            name: normal(1, 2, 160, 96, dtype=BF16, seed=i)
            for i, name in enumerate(("query", "key", "value", "grad_output"))
        }
        | {"is_causal": True}
    ),
    dtypes=HALF,
    shape=(None, None, None, 96),
    fixed={"is_causal": True},
)
def pinned_attention_key_tiles_start_by_rounding_up(
    query: Tensor, key: Tensor, value: Tensor, is_causal: bool = True
) -> Tensor:
    """Backward rounds a 64-key tile's first query up to 128s, so odd tiles miss their diagonal."""

    def body(p: Attention) -> Tensor:
        if not p.causal:
            return plain(p)
        row, column = torch.arange(p.q.shape[-2])[:, None], torch.arange(p.k.shape[-2])
        seen = row >= -(-(column // 64 * 64) // 128) * 128
        scores = p.scores().where(seen, p._replace(k=p.k.detach()).scores())
        weights = (scores - finite(row_max(scores))).exp()
        weights = weights / nonzero(weights.sum(-1, keepdim=True))
        return spliced(plain(p), weights @ p.v.detach() + weights.detach().where(seen, 0) @ p.v)

    result: Tensor = attention_kernel(body)(query, key, value, None, is_causal)
    return result
