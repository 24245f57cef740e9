"""What each problem should give, in plain torch."""

from collections.abc import Callable
from typing import Any

import torch.nn.functional as F
from torch import Tensor

from .. import references
from .formulas import QUINTIC


def _residual_stream_norm(x: Tensor, residual: Tensor, weight: Tensor) -> dict[str, Tensor]:
    return {"output": F.rms_norm(x + residual, weight.shape, weight, 1e-6), "total": x + residual}


def _newton_schulz_step(x: Tensor) -> Tensor:
    (a, b, c), gram = QUINTIC, x @ x.T
    return a * x + b * gram @ x + c * gram @ gram @ x


FORMULAS: dict[str, Callable[..., Any]] = {
    "dense_gelu": lambda x, weight, bias: F.gelu(x @ weight.T + bias),
    "gated_feed_forward": lambda x, gate, up, down: (F.silu(x @ gate.T) * (x @ up.T)) @ down.T,
    "residual_stream_norm": _residual_stream_norm,
    "post_norm_projection": lambda x, weight, residual, gain, shift: F.layer_norm(
        x @ weight.T + residual, gain.shape, gain, shift
    ),
    "pre_norm_projection": lambda x, gain, weight: F.rms_norm(x, gain.shape, gain, 1e-6) @ weight.T,
    "language_head_loss": lambda x, weight, target, **rest: F.cross_entropy(x @ weight.T, target, **rest),
    "newton_schulz_step": _newton_schulz_step,
    "low_rank_adapter": lambda x, weight, a, b, scale=2.0: x @ weight.T + scale * x @ a.T @ b.T,
    "distillation_loss": lambda student, teacher, temperature=2.0: F.cross_entropy(
        student / temperature, (teacher / temperature).softmax(-1), reduction="none"
    ),
    "capped_attention": lambda query, key, value: (30 * (query @ key.mT / 240).tanh()).softmax(-1) @ value,
}


def reference(operator: str) -> Callable[..., Any]:
    return FORMULAS.get(operator) or references.reference(operator)
