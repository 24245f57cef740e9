"""Imitations of GPU kernels for attention and matrix products."""

import math
from typing import Any

import torch
from torch import Tensor

from .parts import BF16, FP32, apply, mm32, randn
from .registry import Sides, pair

LOG2E = math.log2(math.e)


class Flash2(torch.autograd.Function):
    BLOCK = 64

    @staticmethod
    def forward(ctx: Any, q: Tensor, k: Tensor, v: Tensor) -> Tensor:
        scale = q.shape[-1] ** -0.5
        top = torch.full((*q.shape[:-1], 1), -math.inf)
        total, out = torch.zeros_like(top), torch.zeros(*q.shape[:-1], v.shape[-1])
        for at in range(0, k.shape[-2], Flash2.BLOCK):
            s = mm32(q, k[..., at : at + Flash2.BLOCK, :].mT) * (scale * LOG2E)
            new = torch.maximum(top, s.amax(-1, keepdim=True))
            p, shrink = torch.exp2(s - new), torch.exp2(top - new)
            total = total * shrink + p.sum(-1, keepdim=True)
            out = out * shrink + mm32(p.to(q.dtype), v[..., at : at + Flash2.BLOCK, :])
            top = new
        out = (out / total).to(q.dtype)
        ctx.save_for_backward(q, k, v, out, top + torch.log2(total))
        return out

    @staticmethod
    def backward(ctx: Any, do: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        q, k, v, out, lse = ctx.saved_tensors
        scale = q.shape[-1] ** -0.5
        delta = (do.float() * out.float()).sum(-1, keepdim=True)
        p = torch.exp2(mm32(q, k.mT) * (scale * LOG2E) - lse)
        ds = (p * (mm32(do, v.mT) - delta)).to(q.dtype)
        dq, dk, dv = mm32(ds, k) * scale, mm32(ds.mT, q) * scale, mm32(p.to(q.dtype).mT, do)
        return dq.to(q.dtype), dk.to(q.dtype), dv.to(q.dtype)


def spelt_attention(q: Tensor, k: Tensor, v: Tensor) -> Tensor:
    scores = q @ k.transpose(-1, -2) / math.sqrt(q.shape[-1])
    return torch.softmax(scores.float(), -1).to(q.dtype) @ v


@pair()
def flash2() -> Sides:
    """Plain attention against FlashAttention 2: exp2, P and dS in bfloat16, delta = rowsum(dO * O)."""

    def kernel(q: Tensor, k: Tensor, v: Tensor) -> Tensor:
        return apply(Flash2, q, k, v)

    return spelt_attention, kernel, tuple(randn(BF16, 2, 3, 80, 16) for _ in range(3))


@pair()
def scale_in_q() -> Sides:
    """Scores scaled after the product against q scaled before it, as in BART, Whisper and timm."""

    def kernel(q: Tensor, k: Tensor, v: Tensor) -> Tensor:
        scores = (q * q.shape[-1] ** -0.5) @ k.transpose(-1, -2)
        return torch.softmax(scores.float(), -1).to(q.dtype) @ v

    return spelt_attention, kernel, tuple(randn(BF16, 2, 3, 20, 32) for _ in range(3))


class SplitK(torch.autograd.Function):
    @staticmethod
    def product(a: Tensor, b: Tensor) -> Tensor:
        pieces = zip(a.tensor_split(4, 1), b.tensor_split(4, 0), strict=True)
        return sum((mm32(x, y) for x, y in pieces), torch.zeros(())).to(a.dtype)

    @staticmethod
    def forward(ctx: Any, a: Tensor, b: Tensor) -> Tensor:
        ctx.save_for_backward(a, b)
        return SplitK.product(a, b)

    @staticmethod
    def backward(ctx: Any, dc: Tensor) -> tuple[Tensor, Tensor]:
        a, b = ctx.saved_tensors
        return SplitK.product(dc, b.T), SplitK.product(a.T, dc)


@pair()
def split_k() -> Sides:
    """a @ b against four partial products, added in float32."""

    def reference(a: Tensor, b: Tensor) -> Tensor:
        return a @ b

    def kernel(a: Tensor, b: Tensor) -> Tensor:
        return apply(SplitK, a, b)

    return reference, kernel, (randn(BF16, 16, 256), randn(BF16, 256, 24))


@pair()
def matrix_chain() -> Sides:
    """(q k^T) v against q (k^T v), as in linear attention."""

    def reference(q: Tensor, k: Tensor, v: Tensor) -> Tensor:
        return (q @ k.mT) @ v

    def kernel(q: Tensor, k: Tensor, v: Tensor) -> Tensor:
        return q @ (k.mT @ v)

    return reference, kernel, tuple(randn(FP32, 2, 40, 16) for _ in range(3))
