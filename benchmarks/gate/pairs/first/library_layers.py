"""Norms, activations and layers whose two sides both come from torch or transformers."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from benchmarks.gate.pairs.parts import BF16, FP32, randn
from benchmarks.gate.pairs.registry import Sides, pair


def decomposed(name: str) -> Any:
    from torch._decomp import decomposition_table

    return decomposition_table[getattr(torch.ops.aten, name).default]


def with_one_weight(reference: nn.Module, kernel: nn.Module, x: Tensor) -> Sides:
    state = {"weight": 1 + randn(FP32, x.shape[-1], scale=0.2)}
    for each in (reference, kernel):
        each.load_state_dict(state)
    return reference.to(x.dtype), kernel.to(x.dtype), (x,)


@pair()
def hf_llama_rms_norm() -> Sides:
    """transformers' LlamaRMSNorm against nn.RMSNorm."""
    from transformers.models.llama.modeling_llama import LlamaRMSNorm

    return with_one_weight(LlamaRMSNorm(80, eps=1e-6), nn.RMSNorm(80, eps=1e-6), randn(BF16, 2, 11, 80))


@pair(fault="torch adds up the weight gradient in bfloat16")
def hf_cohere_layer_norm() -> Sides:
    """transformers' CohereLayerNorm, spelt out in float32, against nn.LayerNorm without a bias."""
    from transformers.models.cohere.modeling_cohere import CohereLayerNorm

    return with_one_weight(CohereLayerNorm(72), nn.LayerNorm(72, bias=False), randn(BF16, 2, 9, 72) + 0.2)


@pair(fault="backward ignores the stride of the weight")
def decomp_batch_norm() -> Sides:
    """torch: the decomposition of native_batch_norm in training against the native kernel."""
    plain = decomposed("native_batch_norm")

    def reference(x: Tensor, weight: Tensor, bias: Tensor) -> Any:
        return plain(x, weight, bias, None, None, True, 0.1, 1e-5)[0]

    def kernel(x: Tensor, weight: Tensor, bias: Tensor) -> Tensor:
        return F.batch_norm(x, None, None, weight, bias, training=True)

    parameters = 1 + randn(FP32, 10, scale=0.2), randn(FP32, 10, scale=0.2)
    return reference, kernel, (randn(FP32, 4, 10, 30, scale=1.5) + 0.5, *parameters)


@pair(fault="an empty weight ends the process")
def decomp_weight_norm() -> Sides:
    """torch: the decomposition of _weight_norm_interface against the fused kernel."""
    plain = decomposed("_weight_norm_interface")

    def reference(direction: Tensor, length: Tensor) -> Any:
        return plain(direction, length[:, None], 0)[0]

    def kernel(direction: Tensor, length: Tensor) -> Tensor:
        assert length.shape == direction.shape[:1]
        return torch._weight_norm(direction, length[:, None], 0)

    return reference, kernel, (randn(FP32, 24, 56, scale=0.1), 1 + randn(FP32, 24, scale=0.2))


@pair()
def compile_norm_rotary() -> Sides:
    """Qwen3's RMS norm of each head and rotary embedding against torch.compile of the same."""
    from transformers.models.qwen3.modeling_qwen3 import rotate_half

    def reference(q: Tensor, weight: Tensor, cos: Tensor, sin: Tensor) -> Any:
        q = F.rms_norm(q, q.shape[-1:], weight, 1e-6)
        return q * cos + rotate_half(q) * sin

    angles = torch.outer(torch.arange(10.0), 1e4 ** -(torch.arange(16) / 16)).repeat(1, 2)
    q, weight = randn(BF16, 2, 3, 10, 32), 1 + randn(BF16, 32, scale=0.1)
    example = q, weight, angles.cos().to(BF16), angles.sin().to(BF16)
    return reference, torch.compile(reference, dynamic=True), example


@pair()
def hf_gelu_new() -> Sides:
    """transformers: GPT-2's gelu_new, rounded at each step, against gelu_pytorch_tanh's single kernel."""
    from transformers.activations import ACT2FN

    return ACT2FN["gelu_new"], ACT2FN["gelu_pytorch_tanh"], (randn(BF16, 2, 10, 96, scale=1.5),)


@pair()
def hf_mish() -> Sides:
    """transformers' Mish in Python against F.mish."""
    from transformers.activations import MishActivation

    plain = MishActivation()._mish_python

    def reference(x: Tensor) -> Any:
        return plain(x)

    def kernel(x: Tensor) -> Tensor:
        return F.mish(x)

    return reference, kernel, (randn(FP32, 2, 8, 9, 11, scale=2),)


@pair()
def hf_qwen3_experts_batched() -> Sides:
    """transformers: Qwen3-MoE's loop over experts against batched_mm."""
    from transformers import Qwen3MoeConfig
    from transformers.models.qwen3_moe.modeling_qwen3_moe import Qwen3MoeExperts

    def build(implementation: str) -> nn.Module:
        config = Qwen3MoeConfig(hidden_size=24, moe_intermediate_size=16, num_experts=6)
        config._experts_implementation = implementation
        module: nn.Module = Qwen3MoeExperts(config)
        return module

    reference, kernel = build("eager"), build("batched_mm")
    for each in reference.parameters():
        nn.init.normal_(each, std=0.2)
    kernel.load_state_dict(reference.state_dict())
    logits, index = torch.randn(14, 6).topk(3)
    return reference, kernel, (randn(FP32, 14, 24), index, logits.softmax(-1))


@pair(fault="torch adds up the table's gradient in bfloat16")
def embedding_bag_weighted() -> Sides:
    """torch: F.embedding and a weighted sum against F.embedding_bag."""

    def reference(table: Tensor, index: Tensor, shares: Tensor) -> Tensor:
        return (F.embedding(index, table) * shares[..., None]).sum(1)

    def kernel(table: Tensor, index: Tensor, shares: Tensor) -> Tensor:
        return F.embedding_bag(index, table, mode="sum", per_sample_weights=shares)

    shares = torch.randn(12, 5).softmax(-1).to(BF16)
    return reference, kernel, (randn(BF16, 50, 32, scale=0.5), torch.randint(50, (12, 5)), shares)


@pair()
def decomp_bilinear_upsample() -> Sides:
    """torch: the decomposition of upsample_bilinear2d, to twice the size, against the native kernel."""
    plain = decomposed("upsample_bilinear2d")

    def reference(x: Tensor) -> Any:
        return plain(x, [2 * x.shape[2], 2 * x.shape[3]], False)

    def kernel(x: Tensor) -> Tensor:
        return F.interpolate(x, scale_factor=2, mode="bilinear")

    return reference, kernel, (randn(FP32, 2, 5, 9, 11),)


@pair()
def patch_embedding_linear() -> Sides:
    """torch: ViT's patch embedding as a strided F.conv2d against F.unfold and one F.linear."""

    def reference(image: Tensor, weight: Tensor, bias: Tensor) -> Tensor:
        return F.conv2d(image, weight, bias, stride=weight.shape[2:]).flatten(2).mT

    def kernel(image: Tensor, weight: Tensor, bias: Tensor) -> Tensor:
        patch = weight.shape[2], weight.shape[3]
        return F.linear(F.unfold(image, patch, stride=patch).mT, weight.flatten(1), bias)

    parameters = randn(BF16, 24, 3, 4, 4, scale=0.15), randn(BF16, 24, scale=0.1)
    return reference, kernel, (randn(BF16, 2, 3, 16, 20), *parameters)
