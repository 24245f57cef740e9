"""Layers of transformers as references, unchanged. Run `pytest examples/outside/transformers_layers.py`.

It needs `pip install transformers`.
"""

import copy
from types import SimpleNamespace

import pytest
import torch
from transformers import LlamaConfig, MixtralConfig
from transformers.models.gemma2.modeling_gemma2 import eager_attention_forward
from transformers.models.llama import modeling_llama as llama
from transformers.models.mixtral.modeling_mixtral import MixtralSparseMoeBlock

import ulpcheck

LLAMA = LlamaConfig(hidden_size=256, intermediate_size=512, num_attention_heads=4, num_key_value_heads=2)
LLAMA._attn_implementation = "sdpa"
MIXTRAL = MixtralConfig(hidden_size=32, intermediate_size=48, num_local_experts=4, num_attention_heads=4)
MIXTRAL._experts_implementation = "eager"


def experts():
    block = MixtralSparseMoeBlock(MIXTRAL)
    for each in block.parameters():  # its constructor leaves them empty
        torch.nn.init.normal_(each, std=0.15)
    return block


def rotation(dtype, head):
    angles = torch.randn(2, 7, head)
    return angles.cos().to(dtype), angles.sin().to(dtype)


def layer(name, dtype):
    """A reference and its example."""

    def normal(*shape):
        return torch.randn(shape).to(dtype)

    if name == "rotary":
        return llama.apply_rotary_pos_emb, {
            "q": normal(2, 4, 7, 16),
            "k": normal(2, 3, 7, 16),
            **dict(zip(("cos", "sin"), rotation(dtype, 16), strict=True)),
        }
    if name == "attention":
        owner = SimpleNamespace(head_dim=16, num_key_value_groups=2, training=False)
        tensors = {"query": normal(3, 4, 7, 16), "key": normal(3, 2, 9, 16), "value": normal(3, 2, 9, 16)}
        return eager_attention_forward, {"module": owner, **tensors, "attention_mask": None, "softcap": 50.0}
    modules = {
        "norm": lambda: (llama.LlamaRMSNorm(256), {}),
        "mlp": lambda: (llama.LlamaMLP(LLAMA), {}),
        "experts": lambda: (experts(), {}),
        "decoder": lambda: (llama.LlamaDecoderLayer(LLAMA, 0), {"position_embeddings": rotation(dtype, 64)}),
    }
    module, others = modules[name]()
    first = "x" if name == "mlp" else "hidden_states"
    return module.to(dtype), {first: normal(2, 7, 32 if name == "experts" else 256), **others}


def with_one_gradient_off(reference, example):
    """A copy in which one gradient is 2% too large: the last parameter's, or else the last tensor's."""

    def off(x):
        return x + (x - x.detach()) * 0.02

    if not isinstance(reference, torch.nn.Module) or not list(reference.parameters()):
        name = [key for key, each in example.items() if torch.is_tensor(each)][-1]
        return lambda **arguments: reference(**arguments | {name: off(arguments[name])})
    twin = copy.deepcopy(reference)
    *path, leaf = list(dict(twin.named_parameters()))[-1].split(".")
    owner = twin.get_submodule(".".join(path))
    twin.register_forward_pre_hook(lambda *_: owner._parameters.update({leaf: off(owner._parameters[leaf])}))
    return twin


@pytest.fixture(params=["float32", "bfloat16"])
def dtype(request):
    return getattr(torch, request.param)


@pytest.fixture(params=["norm", "mlp", "rotary", "attention", "experts", "decoder"])
def subject(request, dtype):
    torch.manual_seed(0)
    return layer(request.param, dtype)


def test_against_itself(subject):
    reference, example = subject
    assert "excused" not in str(ulpcheck.verify(reference, copy.deepcopy(reference), example=example))


def test_against_its_compiled_self(subject):
    reference, example = subject
    ulpcheck.verify(
        reference, torch.compile(reference), example=example, shape="example", layouts="contiguous"
    )


def test_a_gradient_that_is_two_percent_off_fails(subject):
    reference, example = subject
    with pytest.raises(ulpcheck.Failure, match=r"grad_\S+ is wrong"):
        ulpcheck.verify(reference, with_one_gradient_off(reference, example), example=example)
