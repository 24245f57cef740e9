"""Each operator at one dtype and one real shape, with ordinary random inputs for it."""

import copy
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

import numpy as np
import torch

from ..parts import normal
from . import formulas

Shape = tuple[int, ...]
Arguments = dict[str, Any]
BF16, FP16, FP32 = "bfloat16", "float16", "float32"


@dataclass(frozen=True, eq=False)
class Problem:
    """`shapes` and `fixed` are pinned in `verify`. The other fields only make the witness.

    Its tensors are normal, times their `scales`. `upstream` has the shape of each output that has a
    gradient, and `others()` gives any further arguments.
    """

    operator: str
    dtype: str
    shapes: Mapping[str, Shape]
    upstream: Mapping[str, Shape] = field(default_factory=dict)
    scales: Mapping[str, float] = field(default_factory=dict)
    fixed: Mapping[str, Any] = field(default_factory=dict)
    others: Callable[[], Arguments] = dict

    @property
    def settings(self) -> Arguments:
        return {"shape": dict(self.shapes)} | ({"fixed": dict(self.fixed)} if self.fixed else {})

    def witness(self) -> Arguments:
        return copy.deepcopy(self._arguments)

    @cached_property
    def _arguments(self) -> Arguments:
        shapes = {**self.shapes, **{f"grad_{name}": shape for name, shape in self.upstream.items()}}
        tensors = {
            name: (normal(*shape, seed=seed) * self.scales.get(name, 1)).to(getattr(torch, self.dtype))
            if shape
            else torch.ones((), dtype=getattr(torch, self.dtype))
            for seed, (name, shape) in enumerate(shapes.items())
        }
        return tensors | dict(self.fixed) | self.others()


def _attention(dtype: str, query: Shape, key: Shape, **rest: Any) -> Problem:
    shapes = {"query": query, "key": key, "value": key}
    return Problem("scaled_dot_product_attention", dtype, shapes, {"output": query}, **rest)


def _layer(operator: str, dtype: str, input: Shape, weight: Shape, output: Shape, **fixed: int) -> Problem:
    shapes = {"input": input, "weight": weight, "bias": weight[:1]}
    return Problem(operator, dtype, shapes, {"output": output}, {"weight": 0.02, "bias": 0.1}, fixed)


def _targets(rows: int, classes: int) -> Arguments:
    target = torch.from_numpy(np.random.default_rng(7).integers(classes, size=rows))
    target[1] = -100
    return {"target": target}


def _cross_entropy(dtype: str, rows: int, classes: int, **options: float) -> Problem:
    shapes = {"input": (rows, classes)}
    return Problem(
        "cross_entropy", dtype, shapes, {"output": ()}, others=lambda: _targets(rows, classes) | options
    )


def _norm(operator: str, dtype: str, shape: Shape, **fixed: int) -> Problem:
    affine = dict.fromkeys(["weight"] if operator == "rms_norm" else ["weight", "bias"], shape[1:2])
    return Problem(
        operator,
        dtype,
        {"input": shape} | affine,
        {"output": shape},
        {"bias": 0.1},
        fixed,
        lambda: {"eps": 1e-5},
    )


def _adamw(dtype: str, shape: Shape) -> Problem:
    def state() -> Arguments:
        w, g, m, v = (normal(*shape, seed=seed) for seed in range(4))
        lists = {"params": w * 0.02, "grads": g, "exp_avgs": m * 0.2, "exp_avg_sqs": v.square() / 4 + 0.5}
        options = {"step": 200, "lr": 0.01, "betas": (0.9, 0.95), "eps": 1e-8, "weight_decay": 0.1}
        return {name: [x.to(getattr(torch, dtype))] for name, x in lists.items()} | options

    return Problem("adamw", dtype, {"params": shape}, others=state)


CAUSAL = _attention(BF16, (1, 2, 512, 64), (1, 2, 512, 64), fixed={"is_causal": True})
LONG = _attention(BF16, (1, 1, 64, 128), (1, 1, 2048, 128))
GROUPED = _attention(FP16, (1, 4, 64, 64), (1, 2, 1024, 64), fixed={"enable_gqa": True})
MASKED = _attention(
    BF16, (1, 2, 96, 64), (1, 2, 1500, 64), others=lambda: {"attn_mask": normal(96, 1500, seed=7) > -1}
)
DECODING = _attention(FP32, (1, 2, 8, 128), (1, 2, 1024, 128))

LINEAR = _layer("linear", BF16, (64, 4096), (128, 4096), (64, 128))
DEEP_LINEAR = _layer("linear", FP16, (32, 8192), (48, 8192), (32, 48))
SINGLE_LINEAR = _layer("linear", FP32, (48, 2560), (64, 2560), (48, 64))
TALL_LINEAR = _layer("linear", BF16, (4096, 96), (64, 96), (4096, 64))
CONV2D = _layer("conv2d", BF16, (2, 256, 14, 14), (32, 256, 3, 3), (2, 32, 14, 14), padding=1)
CONV1D = _layer("conv1d", FP16, (2, 512, 150), (48, 512, 3), (2, 48, 75), stride=2, padding=1)

LARGE_VOCABULARY = _cross_entropy(BF16, 4, 128_256)
SMOOTHED = _cross_entropy(BF16, 16, 32_000, label_smoothing=0.1)
SINGLE_LOSS = _cross_entropy(FP32, 8, 50_257)
SOFTMAX = Problem("softmax", BF16, {"input": (16, 8192)}, {"output": (16, 8192)})
LOG_SOFTMAX = Problem("log_softmax", FP16, {"input": (4, 50_000)}, {"output": (4, 50_000)})

WIDE_RMS = _norm("rms_norm", BF16, (32, 4096))
TALL_RMS = _norm("rms_norm", BF16, (2048, 192))
WIDE_LAYER = _norm("layer_norm", FP16, (24, 5120))
TALL_LAYER = _norm("layer_norm", BF16, (4096, 128))
GROUP = _norm("group_norm", BF16, (2, 320, 24, 24), num_groups=32)
BATCH = _norm("batch_norm", FP32, (16, 32, 14, 14))

ADAMW = _adamw(BF16, (256, 1024))
SINGLE_ADAMW = _adamw(FP32, (300, 768))

DENSE_GELU = Problem(
    formulas.dense_gelu.name,
    FP16,
    {"x": (32, 4096), "weight": (96, 4096), "bias": (96,)},
    {"output": (32, 96)},
    {"weight": 0.02, "bias": 0.1},
)
GATED = Problem(
    formulas.gated_feed_forward.name,
    BF16,
    {"x": (16, 2048), "gate": (256, 2048), "up": (256, 2048), "down": (64, 256)},
    {"output": (16, 64)},
    dict.fromkeys(["gate", "up", "down"], 0.02),
)
RESIDUAL = Problem(
    formulas.residual_stream_norm.name,
    BF16,
    {"x": (16, 7168), "residual": (16, 7168), "weight": (7168,)},
    {"output": (16, 7168), "total": (16, 7168)},
)
POST_NORM = Problem(
    formulas.post_norm_projection.name,
    BF16,
    {"x": (24, 3072), "weight": (128, 3072), "residual": (24, 128), "gain": (128,), "shift": (128,)},
    {"output": (24, 128)},
    {"weight": 0.02, "shift": 0.1},
)
PRE_NORM = Problem(
    formulas.pre_norm_projection.name,
    BF16,
    {"x": (16, 2048), "gain": (2048,), "weight": (128, 2048)},
    {"output": (16, 128)},
    {"weight": 0.02},
)
HEAD = Problem(
    formulas.language_head_loss.name,
    BF16,
    {"x": (16, 32), "weight": (32_000, 32)},
    {"output": ()},
    {"weight": 0.2},
    others=lambda: _targets(16, 32_000),
)
NEWTON_SCHULZ = Problem(formulas.newton_schulz_step.name, BF16, {"x": (64, 2048)}, scales={"x": 0.015})
ADAPTER = Problem(
    formulas.low_rank_adapter.name,
    BF16,
    {"x": (32, 4096), "weight": (64, 4096), "a": (16, 4096), "b": (64, 16)},
    {"output": (32, 64)},
    {"weight": 0.02, "a": 0.02, "b": 0.01},
)
DISTILLATION = Problem(
    formulas.distillation_loss.name,
    FP32,
    {"student": (6, 32_000), "teacher": (6, 32_000)},
    {"output": (6,)},
    {"student": 3, "teacher": 3},
)
CAPPED = Problem(
    formulas.capped_attention.name,
    BF16,
    {"query": (2, 48, 64), "key": (2, 1024, 64), "value": (2, 1024, 64)},
    {"output": (2, 48, 64)},
    {"query": 2, "key": 1.5},
)
