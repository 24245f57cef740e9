"""Liger's layers against those of transformers and torch. Run `pytest examples/outside/liger_modules.py`.

It needs `pip install --no-deps triton liger-kernel`, and transformers.
"""

from functools import partial
from unittest import mock

import interpreter  # noqa: F401
import pytest
import torch
import torch.nn.functional as F
import transformers as hf
from liger_kernel import transformers as liger
from liger_kernel.ops.rope import LigerStridedRopeFunction
from liger_kernel.ops.swiglu import LigerFusedGateUpSiLUMulFunction
from liger_kernel.transformers import functional, mlp, rms_norm, rope, swiglu
from liger_kernel.transformers.experimental.embedding import LigerEmbedding
from liger_kernel.transformers.qwen2vl_mrope import liger_multimodal_rotary_pos_emb
from torch import randn
from transformers.activations import ReLUSquaredActivation
from transformers.models.falcon_h1.modeling_falcon_h1 import FalconH1MLP
from transformers.models.gemma import modeling_gemma as gemma
from transformers.models.gpt_oss import modeling_gpt_oss as gpt_oss
from transformers.models.llama import modeling_llama as llama
from transformers.models.llama4 import modeling_llama4 as llama4
from transformers.models.mixtral.modeling_mixtral import MixtralExperts
from transformers.models.phi3.modeling_phi3 import Phi3MLP
from transformers.models.qwen2_vl import modeling_qwen2_vl as qwen2_vl

import ulpcheck

fault = partial(pytest.mark.xfail, raises=ulpcheck.Failure, strict=True)
trained = partial(randn, requires_grad=True)  # beside these, a plain `randn` need get no gradient
SIZES = {"hidden_size": 32, "intermediate_size": 48, "num_attention_heads": 2}
LLAMA, GEMMA = hf.LlamaConfig(**SIZES), hf.GemmaConfig(**SIZES)
WIDTHS = range(1, 65_537)  # Liger refuses longer rows


# Norms. By default, their backward passes overwrite the upstream gradient.


def normalised(x):
    return x * torch.rsqrt(x.square().mean(-1, keepdim=True) + 1e-6)


def test_rms_norm(check):
    check(llama.LlamaRMSNorm(64), liger.LigerRMSNorm(64), randn(3, 64), mutates=["grad_output"])


def test_gemma_rms_norm(check):
    check(gemma.GemmaRMSNorm(64).half(), rms_norm.LigerRMSNormForGemma2(64).half(), randn(3, 64).half())


def test_layer_norm(check):
    check(torch.nn.LayerNorm(64, 1e-6), liger.LigerLayerNorm(64, bias=True), randn(3, 64))


def test_add_rms_norm(check, rows):
    def reference(x, residual, weight):
        total = x + residual
        return weight * normalised(total), total

    kernel = partial(functional.liger_fused_add_rms_norm, eps=1e-6, in_place=False)
    check(reference, kernel, randn(3, 40), randn(3, 40), randn(40), shape=(rows, WIDTHS))


def test_modulated_rms_norm(check, rows):
    def reference(x, weight, scale, shift):
        return weight * normalised(x) * (1 + scale[:, None]) + shift[:, None]

    kernel = partial(functional.liger_modulated_rms_norm, in_place=False)
    example = randn(2, 3, 40), randn(40), randn(2, 40), randn(2, 40)
    check(reference, kernel, *example, shape=(rows, rows, WIDTHS))


def test_poly_norm(check, rows):
    def reference(x, w, bias):
        return w[0] * normalised(x**3) + w[1] * normalised(x**2) + w[2] * normalised(x) + bias

    kernel = partial(functional.liger_poly_norm, in_place=False)
    check(reference, kernel, randn(2, 40), randn(3), randn(()), shape={"x": (rows, WIDTHS), "w": (3,)})


# Activations and MLPs. Their backward passes overwrite what was saved.


def test_relu_squared(check, rows):
    check(ReLUSquaredActivation(), functional.liger_relu_squared, randn(3, 40).half(), shape=(rows, WIDTHS))


def test_sparsemax(check, rows):
    def reference(x):
        ranks = torch.arange(1, x.shape[-1] + 1, device=x.device)
        thresholds = (x.sort(descending=True).values.cumsum(-1) - 1) / ranks
        return (x - thresholds.amax(-1, keepdim=True)).relu()

    check(reference, functional.liger_sparsemax, randn(3, 40), shape=(rows, WIDTHS))


def test_silu_of_two_halves(check, rows):
    def reference(x):
        gate, up = x.chunk(2, -1)
        return F.silu(gate) * up

    check(reference, LigerFusedGateUpSiLUMulFunction.apply, randn(3, 40), shape=(rows, WIDTHS))


def test_swiglu(check):
    check(llama.LlamaMLP(LLAMA), liger.LigerSwiGLUMLP(LLAMA), randn(3, 32), mutates=["workspace"])


def test_geglu(check):
    check(gemma.GemmaMLP(GEMMA), liger.LigerGEGLUMLP(GEMMA), randn(3, 32), mutates=["workspace"])


def test_phi3_swiglu(check):
    config = hf.Phi3Config(**SIZES)
    check(Phi3MLP(config), liger.LigerPhi3SwiGLUMLP(config), randn(3, 32), mutates=["workspace"])


def test_tiled_swiglu(check):
    check(llama.LlamaMLP(LLAMA), liger.LigerTiledSwiGLUMLP(LLAMA, num_shards=2), randn(3, 32))


@fault(reason="backward raises for a transposed upstream gradient")
def test_fused_mlp(check):
    class OnAnyDevice(mlp.LigerFalconH1MLP):
        def forward(self, x):
            not_capturing = mock.patch("torch.cuda.is_current_stream_capturing", bool)
            with mock.patch.object(torch.Tensor, "is_cuda", True), not_capturing:  # it asserts the first
                return super().forward(x)

    config = hf.FalconH1Config(**SIZES, mlp_multipliers=[0.7, 1.3])
    example, shape = randn(1, 5, 32), (range(1, 3), range(1, 140), None)
    check(FalconH1MLP(config), OnAnyDevice(config), example, shape=shape, mutates=["workspace"])


def test_experts(check):
    config = hf.MixtralConfig(**SIZES, num_local_experts=4, experts_implementation="eager")
    reference = MixtralExperts(config)
    for each in reference.parameters():  # its constructor leaves them empty
        torch.nn.init.normal_(each, std=0.15)
    weights, chosen = randn(3, 4).softmax(-1).topk(2)
    check(reference, swiglu.LigerExperts(config), randn(3, 32), chosen, weights)


@fault(reason="it gives zeros for `padding_idx`, where torch gives that row of the weight")
def test_embedding(check):
    reference, kernel = torch.nn.Embedding(11, 40, padding_idx=0), LigerEmbedding(11, 40, padding_idx=0)
    check(reference, kernel, torch.tensor([3, 0, 10, 3, 7]), shape=(range(1, 600),))


# Rotary embeddings. Most work in place, forward and backward.

IN_PLACE = ["q", "k", "grad_output"]
HEADS, HEAD_SIZES = range(1, 10), range(2, 300, 2)


def with_halves(rotate):
    """transformers repeats each angle in the second half of a head, and Liger reads only the first."""
    return lambda q, k, cos, sin: rotate(q, k, torch.cat([cos, cos], -1), torch.cat([sin, sin], -1))


def test_rope(check, rows):
    pair = with_halves(llama.apply_rotary_pos_emb), with_halves(rope.liger_rotary_pos_emb)
    example = trained(2, 4, 3, 16), trained(2, 5, 3, 16), randn(2, 3, 8), randn(2, 3, 8)
    check(*pair, *example, shape=(rows, HEADS, rows, HEAD_SIZES), mutates=IN_PLACE)


def test_gpt_oss_rope(check, rows):
    pair = gpt_oss.apply_rotary_pos_emb, rope.liger_rotary_pos_emb_gpt_oss
    example = trained(2, 4, 3, 16), trained(2, 5, 3, 16), randn(1, 3, 8), randn(1, 3, 8)
    check(*pair, *example, shape=(rows, HEADS, rows, HEAD_SIZES), mutates=IN_PLACE)


def test_vision_rope(check):
    pair = with_halves(qwen2_vl.apply_rotary_pos_emb_vision), with_halves(rope.liger_rotary_pos_emb_vision)
    check(*pair, trained(3, 4, 16), trained(3, 5, 16), randn(3, 8), randn(3, 8), mutates=IN_PLACE)


def test_strided_rope(check, rows):
    def reference(q, k, cos, sin):
        return gpt_oss.apply_rotary_pos_emb(q, k, cos[:, None], sin[:, None])

    example = trained(3, 2, 4, 16), trained(3, 2, 5, 16), randn(3, 8), randn(3, 8)
    check(reference, LigerStridedRopeFunction.apply, *example, shape=(rows, rows, HEADS, HEAD_SIZES))


def test_multimodal_rope(check, rows):
    sections = [2, 3, 3]

    def reference(q, k, cos, sin):
        def chosen(table):
            return torch.cat([part[i % 3] for i, part in enumerate(table.split(sections * 2, -1))], -1)

        return llama.apply_rotary_pos_emb(q, k, chosen(cos), chosen(sin))

    kernel = partial(liger_multimodal_rotary_pos_emb, mrope_section=sections)
    example = trained(2, 4, 5, 16), trained(2, 6, 5, 16), randn(3, 2, 5, 8), randn(3, 2, 5, 8)
    shape = {"q": (rows, HEADS, range(1, 6), 16), "cos": (3, None, None, 8)}
    check(with_halves(reference), with_halves(kernel), *example, shape=shape, mutates=IN_PLACE)


def turns(*shape):
    return torch.polar(torch.ones(shape), randn(shape))


@fault(reason="every sequence gets the positions of the batch's first")
def test_llama4_rope(check):
    pair = llama4.apply_rotary_emb, liger.liger_llama4_text_rotary_pos_emb
    example = trained(2, 3, 4, 16), trained(2, 3, 5, 16), turns(2, 3, 8)
    check(*pair, *example, shape=(2, 3, HEADS, 16), mutates=["xq", "xk", "grad_output"])


def test_llama4_vision_rope(check, rows):
    pair = llama4.vision_apply_rotary_emb, liger.liger_llama4_vision_rotary_pos_emb
    example = trained(2, 3, 4, 16), trained(2, 3, 4, 16), turns(3, 1, 8)
    check(*pair, *example, shape=(rows, 3, HEADS, 16), mutates=["query", "key", "grad_output"])


# Attention, and mixtures of residual streams


def test_neighbourhood_attention(check):
    def reference(q, k, v):
        at = torch.arange(q.shape[2], device=q.device)
        scores = q @ k.mT / q.shape[-1] ** 0.5
        return scores.masked_fill((at[:, None] - at).abs() > 3, -torch.inf).softmax(-1) @ v

    example, shape = randn(3, 1, 2, 9, 16), (1, range(1, 3), range(1, 70), range(1, 130))
    check(reference, functional.liger_fused_neighborhood_attention, *example, shape=shape)


def test_multi_token_attention(check, rows):
    def reference(scores, weight, bias):
        future = torch.ones_like(scores, dtype=torch.bool).triu(1)
        shares = scores.masked_fill(future, -torch.inf).softmax(-1)
        return F.conv2d(F.pad(shares, (1, 1, 2, 0)), weight, bias).masked_fill(future, 0)

    kernel = partial(functional.liger_multi_token_attention, padding=1)
    example, shape = (randn(1, 2, 5, 5), randn(2, 2, 3, 3), randn(2)), (1, rows, range(1, 20), range(1, 20))
    check(reference, kernel, *example, shape=shape)


def test_attention_over_depth(check, rows):
    def reference(blocks, query, weight):
        shares = (weight * normalised(blocks) @ query).softmax(0)
        return (shares[..., None] * blocks).sum(0)

    example = randn(4, 1, 2, 24), randn(24), randn(24)
    check(reference, functional.liger_attn_res, *example, shape=(range(1, 10), 1, rows, None))


def test_streams_in(check, rows):
    def reference(x, shares):
        return (shares[..., None] * x).sum(-2)

    check(reference, functional.liger_mhc_pre, randn(3, 4, 24), randn(3, 4), shape=(rows, range(1, 9), None))


@fault(reason="it does not compile unless the number of streams is a power of two")
def test_streams_out(check, rows):
    def reference(x, update, shares, mixture):
        return mixture @ x + shares[..., None] * update[..., None, :]

    example = randn(3, 4, 24), randn(3, 24), randn(3, 4), randn(3, 4, 4)
    check(reference, functional.liger_mhc_post_res, *example, shape=(rows, range(1, 6), None))


def test_stream_coefficients(check, rows):
    def reference(x, phi, b, alpha_in, alpha_out, alpha_mix):
        parts = (normalised(x.flatten(-2)) @ phi).split([4, 4, 16], -1)
        alphas, biases = (alpha_in, alpha_out, alpha_mix), b.split([4, 4, 16])
        ins, outs, mix = (
            part * alpha + bias for part, alpha, bias in zip(parts, alphas, biases, strict=True)
        )
        mix = mix.unflatten(-1, (4, 4)).softmax(-1) + 1e-6
        for axis in (-2, -1, -2, -1, -2):  # three rounds of Sinkhorn's
            mix = mix / (mix.sum(axis, keepdim=True) + 1e-6)
        return ins.sigmoid(), 2 * outs.sigmoid(), mix

    kernel = partial(functional.liger_mhc_coeffs, allow_fp32=True, tmax=3)
    example = randn(3, 4, 10), randn(40, 24) / 6, randn(24), *randn(3)
    check(reference, kernel, *example, shape=(rows, 4, None))
