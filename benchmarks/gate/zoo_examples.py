"""An ordinary example for each kernel of the zoo: small usual sizes, and contiguous normal values.

A faulty kernel's witness decides the options, the optional tensors and the number of axes, since a user who
supports those passes them. Its sizes, strides and values are not used: `verify` has to find such ones itself.
"""

import itertools
import re
from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import Tensor

from benchmarks.zoo import Entry
from benchmarks.zoo.parts import normal
from benchmarks.zoo.references import reference

Arguments = dict[str, Any]

IMAGES = {1: (2, 4, 16), 2: (2, 4, 12, 12), 3: (2, 4, 6, 6, 6)}  # by the number of spatial axes


class Draft:
    """The choices for one entry's example. A correct kernel has no witness, and gets the usual ones."""

    def __init__(self, entry: Entry, dtype: torch.dtype) -> None:
        self.operator, self.dtype = entry.operator, dtype
        self.witness = entry.witness() if entry.witness else {}
        pins = entry.settings.get("shape")
        self._pin = next(iter(pins.values())) if isinstance(pins, Mapping) else pins
        self._seeds = itertools.count()

    def normal(self, *shape: int, scale: float = 1.0) -> Tensor:
        return (normal(*shape, seed=next(self._seeds)) * scale).to(self.dtype)

    def positive(self, *shape: int) -> Tensor:
        return self.normal(*shape).abs() + 0.1

    def shape(self, *usual: tuple[int, ...]) -> tuple[int, ...]:
        """Of `usual`, the one with the witness's number of axes, or else the first. Pinned sizes win."""
        rank = self.witness["input"].dim() if "input" in self.witness else None
        shape = next((each for each in usual if len(each) == rank), usual[0])
        pins = self._pin or [None] * len(shape)
        return tuple(pin or size for pin, size in zip(pins, shape, strict=True))

    def optional(self, **tensors: Any) -> Arguments:
        """Those that the witness has; all of them for a correct kernel."""
        return {name: each for name, each in tensors.items() if not self.witness or name in self.witness}

    def options(self, **usual: Any) -> Arguments:
        """The witness's; `usual` for a correct kernel."""
        if not self.witness:
            return usual
        return {name: each for name, each in self.witness.items() if not isinstance(each, Tensor | list)}


def _rows(draft: Draft) -> Arguments:
    return {"input": draft.normal(*draft.shape((8, 64))), **draft.options()}


def _softmax_backward(draft: Draft) -> Arguments:
    shape, forward = draft.shape((8, 64)), reference(draft.operator.removesuffix("_backward"))
    output = forward(draft.normal(*shape), **draft.options())
    return {"grad_output": draft.normal(*shape), "output": output, **draft.options()}


def _concat(draft: Draft) -> Arguments:
    options = draft.options(dim=-1)
    shapes = [(8, 32), (12, 32)] if options["dim"] == 0 else [(8, 32), (8, 16)]
    return {"tensors": [draft.normal(*shape) for shape in shapes], **options}


def _loss(draft: Draft) -> Arguments:
    logits = draft.normal(*draft.shape((8, 32), (8, 32, 6)))
    scores = draft.normal(*logits.shape)
    has_probabilities = "target" in draft.witness and draft.witness["target"].is_floating_point()
    example = {
        "input": logits.log_softmax(1) if draft.operator == "nll_loss" else logits,
        "target": scores.softmax(1) if has_probabilities else scores.argmax(1),
    }
    if "weight" in draft.witness:
        example["weight"] = draft.positive(logits.shape[1])
    return example | draft.options()


def _last_axis_norm(draft: Draft) -> Arguments:
    x = draft.normal(*draft.shape((8, 64), (2, 8, 64)))
    example = {"input": x} | draft.optional(weight=draft.normal(x.shape[-1]))
    if draft.operator == "rms_norm":  # its kernels differ in their default eps, so a user would name it
        return example | {"eps": 1e-6} | draft.options()
    return example | draft.optional(bias=draft.normal(x.shape[-1])) | draft.options()


def _channel_norm(draft: Draft) -> Arguments:
    x = draft.normal(*draft.shape((4, 8, 6, 6), (4, 8, 16), (16, 8)))
    channels = x.shape[1]
    example = {"input": x} | draft.optional(weight=draft.normal(channels), bias=draft.normal(channels))
    if draft.operator == "batch_norm":
        example |= draft.optional(running_mean=draft.normal(channels), running_var=draft.positive(channels))
    return example | (draft.options(num_groups=2) if draft.operator == "group_norm" else draft.options())


def _linear(draft: Draft) -> Arguments:
    x = draft.normal(*draft.shape((8, 64)))
    weight = draft.normal(32, x.shape[-1], scale=x.shape[-1] ** -0.5)
    return {"input": x, "weight": weight} | draft.optional(bias=draft.normal(32))


def _convolution(draft: Draft) -> Arguments:
    rank, options = int(draft.operator[-2]), draft.options(padding=1)
    x = draft.normal(*draft.shape(IMAGES[rank]))
    inputs, outputs, groups = x.shape[1], 8, options.get("groups", 1)
    channels = (inputs, outputs // groups) if "transpose" in draft.operator else (outputs, inputs // groups)
    weight = draft.normal(*channels, *[3] * rank, scale=0.2)
    return {"input": x, "weight": weight} | draft.optional(bias=draft.normal(outputs)) | options


def _pooling(draft: Draft) -> Arguments:
    usual = {"output_size": 3} if "adaptive" in draft.operator else {"kernel_size": 3, "stride": 2}
    return {"input": draft.normal(*draft.shape(IMAGES[int(draft.operator[-2])])), **draft.options(**usual)}


def _attention(draft: Draft) -> Arguments:
    batch, heads, length, width = draft.shape((3, 4, 16, 32))
    options = draft.options()
    key_heads = heads // 2 if options.get("enable_gqa") else heads
    example = {"query": draft.normal(batch, heads, length, width)}
    example |= {name: draft.normal(batch, key_heads, length, width) for name in ("key", "value")}
    if "attn_mask" in draft.witness:
        bias = draft.normal(length, length)
        example["attn_mask"] = bias if draft.witness["attn_mask"].is_floating_point() else bias > -1
    return example | options


def _adamw(draft: Draft) -> Arguments:
    shapes = [(8, 16), (8,)]  # a layer's weight and bias
    example = {name: [draft.normal(*each) for each in shapes] for name in ("params", "grads", "exp_avgs")}
    example["exp_avg_sqs"] = [draft.positive(*each) for each in shapes]
    if "max_exp_avg_sqs" in draft.witness:
        example["max_exp_avg_sqs"] = [each + draft.positive(*each.shape) for each in example["exp_avg_sqs"]]
    return example | draft.options(step=10, lr=1e-3, betas=(0.9, 0.999), eps=1e-8, weight_decay=0.01)


# The first pattern that is found in the operator's name decides.
_FAMILIES: dict[str, Callable[[Draft], Arguments]] = {
    "softmax_backward": _softmax_backward,
    "softmax|logsumexp|relu|gelu|silu|sigmoid|tanh|softplus": _rows,
    "concat": _concat,
    "nll_loss|cross_entropy": _loss,
    "layer_norm|rms_norm": _last_axis_norm,
    "batch_norm|group_norm|instance_norm": _channel_norm,
    "linear": _linear,
    "conv": _convolution,
    "pool": _pooling,
    "attention": _attention,
    "adamw": _adamw,
}


def example_for(entry: Entry, dtype: torch.dtype) -> Arguments:
    family = next(each for pattern, each in _FAMILIES.items() if re.search(pattern, entry.operator))
    return family(Draft(entry, dtype))
