"""A whole training step as a reference. Run `pytest examples/outside/training_steps.py`.

It needs `pip install transformers`.
"""

import statistics

import pytest
import torch
import transformers as hf

import ulpcheck

SIZES = {"hidden_size": 16, "intermediate_size": 24, "num_hidden_layers": 1, "num_attention_heads": 2}
TEXT = SIZES | {"vocab_size": 20, "num_key_value_heads": 1, "head_dim": 8, "use_cache": False}
MODELS = {
    "llama": lambda: hf.LlamaForCausalLM(hf.LlamaConfig(**TEXT)),
    "gemma2": lambda: hf.Gemma2ForCausalLM(hf.Gemma2Config(**TEXT, attn_implementation="eager")),
    "mixtral": lambda: hf.MixtralForCausalLM(hf.MixtralConfig(**TEXT, num_local_experts=3)),
    "gpt2": lambda: hf.GPT2LMHeadModel(
        hf.GPT2Config(vocab_size=20, n_positions=8, n_embd=16, n_layer=1, n_head=2, use_cache=False)
    ).eval(),  # no dropout
    "resnet": lambda: hf.ResNetForImageClassification(
        hf.ResNetConfig(embedding_size=4, hidden_sizes=[4, 8], depths=[1, 1], layer_type="basic")
    ),
    "vit": lambda: hf.ViTForImageClassification(hf.ViTConfig(**SIZES, image_size=32, patch_size=16)),
}


def batch_for(model):
    if model.main_input_name == "input_ids":
        return dict.fromkeys(["input_ids", "labels"], torch.randint(20, (2, 6)))
    return {"pixel_values": torch.randn(3, 3, 32, 32), "labels": torch.tensor([0, 1, 1])}


@pytest.mark.parametrize("name", MODELS)
def test_a_step_passes_and_one_with_another_rate_fails(name):
    torch.manual_seed(0)
    model = MODELS[name]()

    def step(weights, batch, lr=0.01):
        own = {key: each.detach().clone().requires_grad_() for key, each in weights.items()}
        buffers = {key: each.clone() for key, each in model.named_buffers()}
        loss = torch.func.functional_call(model, own | buffers, (), batch).loss
        loss.backward()
        norm = torch.nn.utils.clip_grad_norm_(own.values(), 0.1)
        torch.optim.AdamW(own.values(), lr, eps=1e-3).step()
        return {"loss": loss.detach(), "norm": norm, "new": {key: x.detach() for key, x in own.items()}}

    inputs = {"weights": dict(model.named_parameters()), "batch": batch_for(model)}
    judgement = ulpcheck.judge(step, inputs, step(**inputs))
    assert (judgement.problems, judgement.excused) == ([], {}), str(judgement)
    # Not every output: a key's bias, for one, has no gradient to see an error in.
    assert statistics.median(each.resolution for each in judgement.scores.values()) < 1e-3
    assert ulpcheck.judge(step, inputs, step(**inputs, lr=0.015)).verdict == "fail"
