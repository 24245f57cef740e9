"""Imitations of GPU kernels for activations and rotary embeddings."""

import math
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from .parts import BF16, FP32, apply, randn
from .registry import Sides, pair


class SigmoidGelu(torch.autograd.Function):
    C = 2 * math.sqrt(2 / math.pi)

    @staticmethod
    def forward(ctx: Any, x: Tensor) -> Tensor:
        ctx.save_for_backward(x)
        return x * torch.sigmoid(SigmoidGelu.C * x * (1 + 0.044715 * x * x))

    @staticmethod
    def backward(ctx: Any, dy: Tensor) -> Tensor:
        x: Tensor = ctx.saved_tensors[0]
        s = torch.sigmoid(SigmoidGelu.C * x * (1 + 0.044715 * x * x))
        return dy * (s + x * s * (1 - s) * SigmoidGelu.C * (1 + 3 * 0.044715 * x * x))


@pair()
def gelu_sigmoid() -> Sides:
    """F.gelu's tanh form against the identity (1 + tanh(u)) / 2 = sigmoid(2u)."""

    def reference(x: Tensor) -> Tensor:
        return F.gelu(x, approximate="tanh")

    def kernel(x: Tensor) -> Tensor:
        return apply(SigmoidGelu, x)

    return reference, kernel, (randn(FP32, 8, 64),)


class SwiGLU(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, a: Tensor, b: Tensor) -> Tensor:
        ctx.save_for_backward(a, b)
        return (a.float() * torch.sigmoid(a.float())).to(b.dtype) * b

    @staticmethod
    def backward(ctx: Any, dc: Tensor) -> tuple[Tensor, Tensor]:
        a, b = ctx.saved_tensors
        s = torch.sigmoid(a.float())
        silu = a.float() * s
        return (dc.float() * (silu * (1 - s) + s) * b.float()).to(a.dtype), (dc.float() * silu).to(b.dtype)


@pair()
def swiglu() -> Sides:
    """silu(a) * b against Liger's formulas, recomputed in backward."""

    def reference(a: Tensor, b: Tensor) -> Tensor:
        return F.silu(a) * b

    def kernel(a: Tensor, b: Tensor) -> Tensor:
        return apply(SwiGLU, a, b)

    return reference, kernel, (randn(BF16, 8, 64), randn(BF16, 8, 64))


class Rope(torch.autograd.Function):
    @staticmethod
    def turn(x: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
        (x1, x2), cos, sin = x.float().chunk(2, -1), cos.float(), sin.float()
        return torch.cat([x1 * cos - x2 * sin, x2 * cos + x1 * sin], -1).to(x.dtype)

    @staticmethod
    def forward(ctx: Any, x: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
        ctx.save_for_backward(cos, sin)
        return Rope.turn(x, cos, sin)

    @staticmethod
    def backward(ctx: Any, dy: Tensor) -> tuple[Tensor, None, None]:
        cos, sin = ctx.saved_tensors
        return Rope.turn(dy, cos, -sin), None, None


@pair()
def rope() -> Sides:
    """transformers' apply_rotary_pos_emb against Liger's: it reads half of each table, with no gradient."""
    from transformers.models.llama.modeling_llama import apply_rotary_pos_emb

    def kernel(q: Tensor, k: Tensor, cos: Tensor, sin: Tensor) -> tuple[Tensor, Tensor]:
        cos, sin = (each[:, None, :, : q.shape[-1] // 2] for each in (cos, sin))
        return apply(Rope, q, cos, sin), apply(Rope, k, cos, sin)

    angles = (torch.arange(12.0)[:, None] * 10000 ** -(torch.arange(8) / 8)).repeat(1, 2)[None]
    tables = angles.cos().to(BF16), angles.sin().to(BF16)
    return apply_rotary_pos_emb, kernel, (randn(BF16, 3, 4, 12, 16), randn(BF16, 3, 2, 12, 16), *tables)
