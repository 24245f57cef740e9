"""Liger's modules against those of transformers and torch. Run `pytest examples/outside/liger_modules.py`.

It needs `pip install --no-deps triton liger-kernel`, and transformers.
"""

import interpreter
import pytest
import torch
from liger_kernel import transformers as liger
from transformers import GemmaConfig, LlamaConfig
from transformers.models.gemma.modeling_gemma import GemmaMLP
from transformers.models.llama import modeling_llama as llama

import ulpcheck

SIZES = {"hidden_size": 32, "intermediate_size": 48, "num_attention_heads": 2}


@pytest.fixture
def check(device, rows):
    def check(reference, kernel, *example, **keywords):
        first = (rows, *[None] * (example[0].ndim - 1))
        ulpcheck.verify(reference, kernel, example=example, device=device, **{"shape": first} | keywords)

    torch.manual_seed(0)
    return check


def test_rms_norm(check):
    check(llama.LlamaRMSNorm(64), liger.LigerRMSNorm(64), torch.randn(3, 64), mutates=["grad_output"])


def test_layer_norm(check):
    check(torch.nn.LayerNorm(64, 1e-6), liger.LigerLayerNorm(64, bias=True), torch.randn(3, 64))


@pytest.mark.skipif(interpreter.IS_ON, reason="the interpreter cannot cast a float argument")
def test_swiglu(check):
    config = LlamaConfig(**SIZES)
    check(llama.LlamaMLP(config), liger.LigerSwiGLUMLP(config), torch.randn(3, 32), mutates=["workspace"])


def test_geglu(check):
    config = GemmaConfig(**SIZES)
    check(GemmaMLP(config), liger.LigerGEGLUMLP(config), torch.randn(3, 32), mutates=["workspace"])


def test_cross_entropy(check):
    example = torch.randn(3, 50), torch.tensor([7, 0, 49])
    settings = {"mutates": ["input", "workspace"], "layouts": "contiguous", "shape": "example"}
    check(torch.nn.CrossEntropyLoss(), liger.LigerCrossEntropyLoss(), *example, **settings)


def test_kl_divergence(check):
    example = torch.randn(3, 50).log_softmax(-1), torch.randn(3, 50).softmax(-1)
    check(
        lambda log_q, p: torch.nn.KLDivLoss(reduction="batchmean")(log_q, p.detach()),
        liger.LigerKLDIVLoss(reduction="batchmean"),
        *example,
        values={"p": (0, 1)},
    )
