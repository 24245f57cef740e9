"""The user formulas. Once this module is imported, `verify` finds each by its name."""

from typing import Any

import torch
import torch.nn.functional as F

from ulpcheck import formula
from ulpcheck.formula import stored

QUINTIC = (3.4445, -4.775, 2.0315)  # Muon's coefficients


@formula.operator(x="tokens hidden", weight="features hidden", bias="features")
def dense_gelu(x: Any, weight: Any, bias: Any) -> Any:
    return F.gelu(stored(F.linear(x, weight, bias)))


@formula.operator(x="tokens hidden", gate="inner hidden", up="inner hidden", down="features inner")
def gated_feed_forward(x: Any, gate: Any, up: Any, down: Any) -> Any:
    return stored(F.silu(stored(x @ gate.T)) * stored(x @ up.T)) @ down.T


@formula.operator(x="tokens width", residual="tokens width", weight="width", eps=[1e-5])
def residual_stream_norm(x: Any, residual: Any, weight: Any, eps: float = 1e-6) -> Any:
    total = stored(x + residual)
    return {"output": formula.rms_norm(total, weight=weight, eps=eps), "total": total}


@formula.operator(
    x="tokens inner", weight="width inner", residual="tokens width", gain="width", shift="width"
)
def post_norm_projection(x: Any, weight: Any, residual: Any, gain: Any, shift: Any) -> Any:
    return formula.layer_norm(x @ weight.T + residual, weight=gain, bias=shift, eps=1e-5)


@formula.operator(x="tokens hidden", gain="hidden", weight="features hidden")
def pre_norm_projection(x: Any, gain: Any, weight: Any) -> Any:
    return stored(formula.rms_norm(x, weight=gain, eps=1e-6)) @ weight.T


@formula.operator(
    x="tokens hidden",
    weight="classes hidden",
    target=formula.indices("tokens", below="classes", ignored="ignore_index"),
    ignore_index=[-1],
)
def language_head_loss(x: Any, weight: Any, target: Any, ignore_index: int = -100) -> Any:
    return F.cross_entropy(stored(x @ weight.T), target, ignore_index=ignore_index)


@formula.operator(x=formula.tensor("rows columns", gradient=False))
def newton_schulz_step(x: Any) -> Any:
    a, b, c = QUINTIC
    gram = stored(x @ x.T)
    return a * x + stored(b * gram + c * (gram @ gram)) @ x


@formula.operator(
    x="tokens hidden",
    weight=formula.tensor("features hidden", gradient=False),
    a="rank hidden",
    b="features rank",
    scale=[0.5],
)
def low_rank_adapter(x: Any, weight: Any, a: Any, b: Any, scale: float = 2.0) -> Any:
    return formula.either(x @ weight.T + stored(x @ a.T) @ b.T * scale, x @ (weight + b @ a * scale).T)


@formula.operator(
    student="tokens classes", teacher=formula.tensor("tokens classes", gradient=False), temperature=[1.0]
)
def distillation_loss(student: Any, teacher: Any, temperature: float = 2.0) -> Any:
    return -(F.softmax(teacher / temperature, -1) * F.log_softmax(student / temperature, -1)).sum(-1)


@formula.operator(query="heads queries head", key="heads keys head", value="heads keys head")
def capped_attention(query: Any, key: Any, value: Any, scale: float = 0.125, cap: float = 30.0) -> Any:
    return F.softmax(torch.tanh(query @ key.mT * scale / cap) * cap, -1) @ value
