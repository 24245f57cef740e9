"""Norms, activations and layers with both sides from libraries."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from benchmarks.gate.pairs.parts import BF16, FP32, randn
from benchmarks.gate.pairs.registry import Sides, pair

from .shared import FP16, decomposition, fresh


@pair()
def hf_channels_first_norm() -> Sides:
    """transformers: ViTDet's layer norm over channels, spelt out, against ConvNeXt's permuted native one."""
    from transformers.models.convnext.modeling_convnext import ConvNextLayerNorm
    from transformers.models.vitdet.modeling_vitdet import VitDetLayerNorm

    reference, kernel = VitDetLayerNorm(24), ConvNextLayerNorm(24, data_format="channels_first")
    for each in (reference, kernel):
        each.load_state_dict({"weight": torch.linspace(0.5, 1.5, 24), "bias": torch.linspace(0.2, -0.2, 24)})
    return reference, kernel, (randn(FP32, 2, 24, 5, 6),)


@pair(fault="torch adds up the bias gradient in bfloat16, which stops at 256")
def decomp_image_layer_norm() -> Sides:
    """torch: the decomposition of native_layer_norm over two dimensions against the native kernel."""
    decomposed = decomposition("native_layer_norm")

    def reference(x: Tensor, weight: Tensor, bias: Tensor) -> Any:
        return decomposed(x, x.shape[-2:], weight, bias, 1e-5)[0]

    def kernel(x: Tensor, weight: Tensor, bias: Tensor) -> Tensor:
        return F.layer_norm(x, x.shape[-2:], weight, bias, 1e-5)

    parameters = 1 + randn(BF16, 6, 20, scale=0.1), randn(BF16, 6, 20, scale=0.1)
    return reference, kernel, (randn(BF16, 10, 6, 20), *parameters)


@pair()
def weight_standardisation() -> Sides:
    """torch: a filter standardised by torch.var_mean against F.batch_norm, as BiT and timm do it."""

    def reference(weight: Tensor) -> Tensor:
        variance, mean = torch.var_mean(weight, (1, 2, 3), correction=0, keepdim=True)
        return (weight - mean) / torch.sqrt(variance + 1e-6)

    def kernel(weight: Tensor) -> Tensor:
        rows = weight.reshape(1, len(weight), -1)
        return F.batch_norm(rows, None, None, training=True, momentum=0.0, eps=1e-6).reshape_as(weight)

    return reference, kernel, (randn(FP32, 16, 8, 3, 3, scale=0.1),)


@pair()
def hf_gpt_oss_experts() -> Sides:
    """transformers: gpt-oss's loop over experts, with biases and a clamped gate, against grouped_mm."""
    from transformers import GptOssConfig
    from transformers.models.gpt_oss.modeling_gpt_oss import GptOssExperts

    def build(name: str) -> Any:
        config = GptOssConfig(hidden_size=32, intermediate_size=16, num_local_experts=4)
        config._experts_implementation = name
        return GptOssExperts(config).to(BF16)

    reference, kernel = build("eager"), build("grouped_mm")
    for each in reference.parameters():
        nn.init.normal_(each, std=0.15)
    kernel.load_state_dict(reference.state_dict())
    logits, index = torch.randn(12, 4).topk(2)
    return reference, kernel, (randn(BF16, 12, 32), index, logits.softmax(-1).to(BF16))


@pair()
def hf_complex_rotary() -> Sides:
    """transformers: GPT-J's interleaved rotary embedding against Llama 4's complex product in float32."""
    from transformers.models.gptj.modeling_gptj import apply_rotary_pos_emb
    from transformers.models.llama4.modeling_llama4 import apply_rotary_emb

    def angles(q: Tensor, positions: Tensor) -> Tensor:
        return positions[..., None] * torch.pow(10000, -torch.arange(0, q.shape[-1], 2) / q.shape[-1])

    def reference(q: Tensor, k: Tensor, positions: Tensor) -> tuple[Tensor, Tensor]:
        turn = angles(q, positions)
        sin, cos = turn.sin().to(q.dtype), turn.cos().to(q.dtype)
        return apply_rotary_pos_emb(q, sin, cos), apply_rotary_pos_emb(k, sin, cos)

    def kernel(q: Tensor, k: Tensor, positions: Tensor) -> Any:
        turn = angles(q, positions)
        # A complex view wants the two parts side by side.
        return apply_rotary_emb(*fresh(q, k), torch.polar(torch.ones_like(turn), turn))

    positions = torch.arange(10) + torch.tensor([[0], [37]])
    return reference, kernel, (randn(BF16, 2, 10, 4, 16), randn(BF16, 2, 10, 2, 16), positions)


@pair()
def hf_gelu_python() -> Sides:
    """transformers: BERT's GELU spelt with erf against F.gelu."""
    from transformers.activations import GELUActivation

    return GELUActivation(use_gelu_python=True), GELUActivation(), (randn(FP32, 16, 96, scale=1.5),)


@pair()
def decomp_glu() -> Sides:
    """torch: the decomposition of glu over channels, as in a Conformer, against the native kernel."""
    decomposed = decomposition("glu")

    def reference(x: Tensor) -> Any:
        return decomposed(x, 1)

    def kernel(x: Tensor) -> Tensor:
        return F.glu(x, 1)

    return reference, kernel, (randn(BF16, 2, 32, 25),)


@pair(fault="torch saves exp(-x) in float16, where it underflows")
def decomp_log_sigmoid() -> Sides:
    """torch: the decomposition of log_sigmoid_forward against the native kernel."""
    decomposed = decomposition("log_sigmoid_forward")

    def reference(x: Tensor) -> Any:
        return decomposed(x)[0]

    def kernel(x: Tensor) -> Tensor:
        return F.logsigmoid(x)

    return reference, kernel, (randn(FP16, 16, 80, scale=2),)


@pair()
def decomp_bicubic_warp() -> Sides:
    """torch: the decomposition of grid_sampler_2d in bicubic mode against the native kernel."""
    decomposed = decomposition("grid_sampler_2d")

    def reference(image: Tensor, grid: Tensor) -> Any:
        return decomposed(image, grid, 2, 0, False)

    def kernel(image: Tensor, grid: Tensor) -> Tensor:
        return F.grid_sample(image, grid, mode="bicubic", align_corners=False)

    return reference, kernel, (randn(FP32, 2, 3, 9, 10), torch.rand(2, 6, 7, 2) * 2 - 1)


@pair()
def decomp_adaptive_pool() -> Sides:
    """torch: the decomposition of _adaptive_avg_pool2d, with uneven windows, against the native kernel."""
    decomposed = decomposition("_adaptive_avg_pool2d")

    def reference(x: Tensor) -> Any:
        return decomposed(x, (3, 3))

    def kernel(x: Tensor) -> Tensor:
        return F.adaptive_avg_pool2d(x, (3, 3))

    return reference, kernel, (randn(BF16, 2, 6, 10, 11),)


@pair()
def compile_layer_scale_block() -> Sides:
    """ConvNeXt's norm, GELU, layer scale and residual, without the products, against torch.compile."""

    def reference(x: Tensor, residual: Tensor, weight: Tensor, bias: Tensor, scale: Tensor) -> Tensor:
        return residual + scale * F.gelu(F.layer_norm(x, x.shape[-1:], weight, bias, 1e-6))

    parameters = 1 + randn(BF16, 48, scale=0.1), randn(BF16, 48, scale=0.1), randn(BF16, 48, scale=0.3)
    example = randn(BF16, 20, 48), randn(BF16, 20, 48), *parameters
    return reference, torch.compile(reference, dynamic=True), example


@pair()
def transposed_conv_fold() -> Sides:
    """torch: F.conv_transpose2d with a stride of two against one product and F.fold."""

    def reference(x: Tensor, weight: Tensor) -> Tensor:
        return F.conv_transpose2d(x, weight, stride=2)

    def kernel(x: Tensor, weight: Tensor) -> Tensor:
        taps = weight.shape[2], weight.shape[3]
        size = 2 * (x.shape[2] - 1) + taps[0], 2 * (x.shape[3] - 1) + taps[1]
        return F.fold(weight.flatten(1).T @ x.flatten(2), size, taps, stride=2)

    return reference, kernel, (randn(FP32, 2, 8, 5, 6), randn(FP32, 8, 5, 4, 4, scale=0.15))


@pair()
def torchao_fake_quantise() -> Sides:
    """torchao's affine fake quantiser for int8 rows against torch.fake_quantize_per_channel_affine."""
    from torchao.quantization.quant_primitives import _fake_quantize_affine

    def grid(weight: Tensor) -> tuple[Tensor, Tensor]:
        scale = (weight.detach().abs().amax(1) / 127).clamp(min=torch.finfo(FP32).eps)
        return scale, torch.zeros(len(weight), dtype=torch.int32)

    def reference(weight: Tensor) -> Any:
        return _fake_quantize_affine(weight, (1, weight.shape[1]), *grid(weight), torch.int8, -128, 127)

    def kernel(weight: Tensor) -> Tensor:
        return torch.fake_quantize_per_channel_affine(weight, *grid(weight), 0, -128, 127)

    return reference, kernel, (randn(FP32, 24, 48, scale=0.05),)
