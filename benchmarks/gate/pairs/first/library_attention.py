"""Attentions whose two sides both come from torch, transformers or fla."""

import math
from types import SimpleNamespace
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from benchmarks.gate.pairs.libraries import fla_naive
from benchmarks.gate.pairs.parts import BF16, FP32, randn
from benchmarks.gate.pairs.registry import Sides, pair


@pair(fault="torch adds up the gradients of a group's heads in bfloat16")
def hf_llama_grouped_sdpa() -> Sides:
    """transformers: Llama's eager causal attention with grouped keys against its SDPA path."""
    from transformers.integrations.sdpa_attention import sdpa_attention_forward
    from transformers.models.llama.modeling_llama import eager_attention_forward

    def layer(q: Tensor, k: Tensor) -> Any:
        return SimpleNamespace(num_key_value_groups=q.shape[1] // k.shape[1], training=False, is_causal=True)

    def reference(q: Tensor, k: Tensor, v: Tensor) -> Any:
        mask = q.new_full((q.shape[2], k.shape[2]), torch.finfo(q.dtype).min).triu(1)
        return eager_attention_forward(layer(q, k), q, k, v, mask, scaling=q.shape[-1] ** -0.5)[0]

    def kernel(q: Tensor, k: Tensor, v: Tensor) -> Any:
        if q.shape[2] != k.shape[2]:
            raise ValueError("without a cache there are as many keys as queries")
        if q.shape[1] % k.shape[1]:
            raise ValueError("the query heads must be a multiple of the key heads")
        return sdpa_attention_forward(layer(q, k), q, k, v, None, scaling=q.shape[-1] ** -0.5)[0]

    example = randn(BF16, 2, 6, 18, 16), randn(BF16, 2, 3, 18, 16), randn(BF16, 2, 3, 18, 16)
    return reference, kernel, example


@pair()
def sdpa_padded_cross() -> Sides:
    """torch: SDPA's math backend against its fused CPU kernel, on cross-attention with padded keys."""

    def reference(q: Tensor, k: Tensor, v: Tensor, keep: Tensor) -> Tensor:
        mask = torch.zeros(keep.shape, dtype=q.dtype).masked_fill(~keep, -math.inf)
        return torch._scaled_dot_product_attention_math(q, k, v, mask[:, None, None])[0]

    def kernel(q: Tensor, k: Tensor, v: Tensor, keep: Tensor) -> Tensor:
        return F.scaled_dot_product_attention(q, k, v, keep[:, None, None])

    k, v = randn(FP32, 2, 3, 26, 16), randn(FP32, 2, 3, 26, 16)
    return reference, kernel, (randn(FP32, 2, 3, 10, 16), k, v, torch.arange(26) < torch.tensor([[26], [17]]))


class SelfAttention(nn.Module):
    def __init__(self, need_weights: bool) -> None:
        super().__init__()
        self.attention = nn.MultiheadAttention(32, 4, batch_first=True, dtype=BF16)
        self.need_weights = need_weights

    def forward(self, x: Tensor) -> Any:
        return self.attention(x, x, x, need_weights=self.need_weights)[0]


@pair()
def multihead_attention_fused() -> Sides:
    """torch: nn.MultiheadAttention's bmm and softmax path against its SDPA path."""
    reference, kernel = SelfAttention(need_weights=True), SelfAttention(need_weights=False)
    kernel.load_state_dict(reference.state_dict())
    return reference, kernel, (randn(BF16, 2, 14, 32),)


class FirstResult(nn.Module):
    def __init__(self, layer: nn.Module) -> None:
        super().__init__()
        self.layer = layer

    def forward(self, x: Tensor) -> Any:
        return self.layer(x)[0]


@pair()
def hf_siglip_sdpa() -> Sides:
    """transformers: SigLIP's eager attention layer, projections included, against its SDPA path."""
    from transformers import SiglipVisionConfig
    from transformers.models.siglip.modeling_siglip import SiglipAttention

    def build(implementation: str) -> nn.Module:
        config = SiglipVisionConfig(hidden_size=24, num_attention_heads=3)
        config._attn_implementation = implementation
        return FirstResult(SiglipAttention(config))

    reference, kernel = build("eager"), build("sdpa")
    kernel.load_state_dict(reference.state_dict())
    return reference, kernel, (randn(FP32, 2, 14, 24),)


@pair()
def fla_forgetting_sdpa() -> Sides:
    """fla's naive_forgetting_attn against torch's SDPA with the summed forget gates as a bias."""
    m = fla_naive("forgetting_attn")

    def reference(q: Tensor, k: Tensor, v: Tensor, forget: Tensor) -> Any:
        return m.naive_forgetting_attn(q, k, v, F.logsigmoid(forget))

    def kernel(q: Tensor, k: Tensor, v: Tensor, forget: Tensor) -> Tensor:
        summed = F.logsigmoid(forget).cumsum(1).mT
        future = torch.ones(q.shape[1], q.shape[1], dtype=torch.bool).triu(1)
        bias = (summed[..., None] - summed[..., None, :]).masked_fill(future, -math.inf)
        q, k, v = (each.transpose(1, 2) for each in (q, k, v))
        return F.scaled_dot_product_attention(q, k, v, bias, enable_gqa=True).transpose(1, 2)

    return reference, kernel, (*[randn(FP32, 2, 18, 3, 16) for _ in range(3)], randn(FP32, 2, 18, 3) + 2)
