"""Attentions with both sides from libraries."""

from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from benchmarks.gate.pairs.libraries import fla_naive
from benchmarks.gate.pairs.parts import BF16, FP32, randn
from benchmarks.gate.pairs.registry import Sides, pair


class Layer(nn.Module):
    """A layer of transformers that takes positional tensors alone and gives its first result."""

    def __init__(self, layer: nn.Module, call: Callable[..., Any]) -> None:
        super().__init__()
        self.layer, self.call = layer, call

    def forward(self, *arguments: Tensor) -> Any:
        return self.call(self.layer, *arguments)[0]


def eager_and_sdpa(
    build: Callable[[str], nn.Module], call: Callable[..., Any], dtype: torch.dtype
) -> tuple[Layer, Layer]:
    eager, sdpa = Layer(build("eager"), call).to(dtype), Layer(build("sdpa"), call).to(dtype)
    sdpa.load_state_dict(eager.state_dict())
    return eager, sdpa


def causal_mask(x: Tensor) -> Tensor:
    return x.new_full((x.shape[1], x.shape[1]), torch.finfo(x.dtype).min).triu(1)[None, None]


def rotary_tables(x: Tensor, width: int) -> tuple[Tensor, Tensor]:
    angles = torch.arange(x.shape[1])[:, None] * 10000 ** (-torch.arange(0, width, 2) / width)
    angles = torch.cat([angles, angles], -1)[None]
    return angles.cos().to(x.dtype), angles.sin().to(x.dtype)


@pair()
def hf_t5_relative_bias() -> Sides:
    """transformers: T5's eager attention layer with a learnt relative bias against its SDPA path."""
    from transformers import T5Config
    from transformers.models.t5.modeling_t5 import T5Attention

    def build(name: str) -> Any:
        config = T5Config(d_model=32, d_kv=8, num_heads=4, dropout_rate=0.0)
        config._attn_implementation = name
        return T5Attention(config, has_relative_attention_bias=True)

    return *eager_and_sdpa(build, lambda layer, x: layer(x), BF16), (randn(BF16, 2, 18, 32),)


@pair()
def hf_deepseek_latent_attention() -> Sides:
    """transformers: DeepSeek V3's eager multi-head latent attention against its SDPA path."""
    from transformers import DeepseekV3Config
    from transformers.models.deepseek_v3.modeling_deepseek_v3 import DeepseekV3Attention

    def build(name: str) -> Any:
        config = DeepseekV3Config(
            hidden_size=32,
            num_attention_heads=2,
            num_key_value_heads=2,
            q_lora_rank=16,
            kv_lora_rank=12,
            qk_rope_head_dim=4,
            qk_nope_head_dim=8,
            v_head_dim=12,
        )
        config._attn_implementation = name
        return DeepseekV3Attention(config, 0)

    def call(layer: nn.Module, x: Tensor) -> Any:
        return layer(x, position_embeddings=rotary_tables(x, 4), attention_mask=causal_mask(x))

    return *eager_and_sdpa(build, call, FP32), (randn(FP32, 2, 14, 32),)


@pair()
def hf_whisper_cross_attention() -> Sides:
    """transformers: Whisper's eager attention to the encoder's states against its SDPA path."""
    from transformers import WhisperConfig
    from transformers.models.whisper.modeling_whisper import WhisperAttention

    def build(name: str) -> Any:
        config = WhisperConfig()
        config._attn_implementation = name
        return WhisperAttention(32, 2, is_decoder=True, layer_idx=0, config=config)

    def call(layer: nn.Module, x: Tensor, audio: Tensor) -> Any:
        return layer(x, key_value_states=audio)

    return *eager_and_sdpa(build, call, BF16), (randn(BF16, 2, 7, 32), randn(BF16, 2, 30, 32))


@pair()
def hf_neox_partial_rotary() -> Sides:
    """transformers: GPT-NeoX's eager causal layer, with a quarter of each head rotated, against SDPA."""
    from transformers import GPTNeoXConfig
    from transformers.models.gpt_neox.modeling_gpt_neox import GPTNeoXAttention

    def build(name: str) -> Any:
        config = GPTNeoXConfig(hidden_size=32, num_attention_heads=2)
        config._attn_implementation = name
        return GPTNeoXAttention(config, 0)

    def call(layer: nn.Module, x: Tensor) -> Any:
        return layer(x, attention_mask=causal_mask(x), position_embeddings=rotary_tables(x, 4))

    return *eager_and_sdpa(build, call, BF16), (randn(BF16, 2, 20, 32),)


@pair()
def fla_window_sdpa() -> Sides:
    """fla's naive_parallel_attn with a window and shared keys against torch's SDPA with a band mask."""
    m, window = fla_naive("attn"), 6

    def reference(q: Tensor, k: Tensor, v: Tensor) -> Any:
        return m.naive_parallel_attn(q, k, v, window_size=window)[0]

    def kernel(q: Tensor, k: Tensor, v: Tensor) -> Tensor:
        band = torch.ones(q.shape[1], k.shape[1], dtype=torch.bool).tril().triu(1 - window)
        q, k, v = (each.transpose(1, 2) for each in (q, k, v))
        return F.scaled_dot_product_attention(q, k, v, band, enable_gqa=True).transpose(1, 2)

    return reference, kernel, (randn(FP32, 2, 18, 4, 8), randn(FP32, 2, 18, 2, 8), randn(FP32, 2, 18, 2, 8))
