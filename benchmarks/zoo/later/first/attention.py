"""Faults in scaled dot-product attention."""

import torch
from torch import Tensor

from benchmarks.zoo.attention_correct import OPERATOR, Attention, attention_kernel, plain
from benchmarks.zoo.attention_faulty import heads
from benchmarks.zoo.entry import faulty
from benchmarks.zoo.parts import normal, with_gradient


@faulty(OPERATOR, "gradient", lambda: heads(3, 5, scale=0.2, grad_output=normal(1, 1, 3, 4, seed=3))())
@attention_kernel
def attention_key_gradient_default_scale(p: Attention) -> Tensor:
    """The gradient of key is multiplied by 1 / sqrt(E) whatever scale was given."""
    default = max(p.q.shape[-1], 1) ** -0.5
    return plain(p._replace(k=with_gradient(p.k, lambda grad: grad * (default / (p.scale or default)))))


@faulty(OPERATOR, "stride", lambda: heads(1, 330, (2, 2), attn_mask=normal(1, 2, 1, 330, seed=3) > 0)())
@attention_kernel
def attention_decoding_reads_first_heads_mask(p: Attention) -> Tensor:
    """The split path for up to 4 queries and over 320 keys leaves out the mask's stride between heads."""
    if p.bias.dim() > 2 and p.q.shape[-2] <= 4 and p.k.shape[-2] > 320:
        p = p._replace(bias=p.bias[..., :1, :, :].expand(p.bias.shape))
    return plain(p)


@faulty(OPERATOR, "tail", lambda: heads(3, 5, value=normal(1, 1, 5, 24, seed=2))())
@attention_kernel
def attention_value_block_sized_by_key(p: Attention) -> Tensor:
    """The output's block is the key's width rounded up to 16, so a wider value's last columns stay zero."""
    block = max(1, -(-p.k.shape[-1] // 16)) * 16
    return plain(p).masked_fill(torch.arange(p.v.shape[-1]) >= block, 0)


@faulty(
    OPERATOR,
    "gradient",
    lambda: {
        "query": normal(1, 2, 60, 96),
        "key": normal(1, 2, 20, 96, seed=1),
        "value": normal(1, 2, 20, 96, seed=2),
        "is_causal": True,
        "grad_output": normal(1, 2, 60, 96, seed=3),
    },
    dtypes=("float32", "bfloat16", "float16"),
    shape=dict.fromkeys(("query", "key", "value"), (None, None, None, 96)),
    fixed={"is_causal": True},
)
def pinned_attention_query_gradient_on_key_grid(
    query: Tensor, key: Tensor, value: Tensor, is_causal: bool = True
) -> Tensor:
    """Backward launches one program for each tile of 48 keys, and tiles of queries beyond get no gradient."""
    reached = torch.arange(query.shape[-2])[:, None] < -(-key.shape[-2] // 48) * 48
    query = query.where(reached, query.detach())
    result: Tensor = attention_kernel(plain)(query, key, value, is_causal=is_causal)
    return result
