"""Watching every Nth step of transformers' Trainer. Run `pytest examples/outside/trainer_callback.py`.

It needs `pip install transformers accelerate`.
"""

import torch
import transformers as hf
from transformers.models.llama.modeling_llama import LlamaRMSNorm

import ulpcheck


class WatchCallback(hf.TrainerCallback):
    def __init__(self, watch):
        self.watch = watch

    def on_step_begin(self, args, state, control, **_):
        self.watch.step = state.global_step  # a resumed run does not start at 0
        self.watch.__enter__()

    def on_step_end(self, args, state, control, **_):
        self.watch.__exit__(None, None, None)


class FusedNorm(LlamaRMSNorm):
    """From its fifth call on, its input's gradient is `factor` times the right one."""

    calls, factor = 0, 1

    def forward(self, x):
        self.calls += 1
        return super().forward(x.detach() + (x - x.detach()) * (self.factor if self.calls > 4 else 1))


def trained(folder, factor=1, every=None):
    """Six steps, of two batches each. The weights, and the report if it is watched."""
    torch.manual_seed(0)
    sizes = {"hidden_size": 16, "intermediate_size": 24, "num_hidden_layers": 1, "num_attention_heads": 2}
    model = hf.LlamaForCausalLM(hf.LlamaConfig(**sizes, vocab_size=20, use_cache=False))
    model.model.norm = FusedNorm(16)
    model.model.norm.factor = factor
    data = [dict.fromkeys(["input_ids", "labels"], each) for each in torch.randint(20, (48, 8))]
    arguments = hf.TrainingArguments(
        folder, max_steps=6, per_device_train_batch_size=4, gradient_accumulation_steps=2, save_strategy="no"
    )
    watch = every and ulpcheck.watch(model, {FusedNorm: LlamaRMSNorm.forward}, every=every)
    hf.Trainer(model, arguments, train_dataset=data, callbacks=watch and [WatchCallback(watch)]).train()
    return [each.tolist() for each in model.parameters()], watch and watch.report


def test_a_right_run_passes_and_is_unchanged(tmp_path):
    weights, report = trained(tmp_path, every=4)
    assert report, str(report)
    assert weights == trained(tmp_path)[0]


def test_a_fault_is_found_in_the_first_watched_step_that_has_it(tmp_path):
    (failure,) = trained(tmp_path, 1.01, every=4)[1].failures
    assert failure.message.startswith("step 4: model.norm, backward: FusedNorm")
