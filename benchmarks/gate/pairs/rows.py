"""Imitations of GPU kernels that reduce or scan along one axis."""

import math
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from .parts import BF16, FP32, apply, randn
from .registry import Sides, pair


class OnlineSoftmax(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor) -> Tensor:
        top = torch.full((*x.shape[:-1], 1), -math.inf)
        total = torch.zeros_like(top)
        for block in torch.split(x, max(32, -(-x.shape[-1] // 16)), -1):
            new = torch.maximum(top, block.amax(-1, keepdim=True))
            total = total * (top - new).exp() + (block - new).exp().sum(-1, keepdim=True)
            top = new
        y = (x - top).exp() * (1 / total)
        ctx.save_for_backward(y)
        return y

    @staticmethod
    def backward(ctx: Any, dy: Tensor) -> Tensor:
        y: Tensor = ctx.saved_tensors[0]
        return y * (dy - (dy * y).sum(-1, keepdim=True))


@pair()
def online_softmax() -> Sides:
    """The Triton tutorial's naive_softmax against an online softmax with the usual backward."""

    def reference(x: Tensor) -> Tensor:
        z = x - x.max(dim=1)[0][:, None]
        numerator = torch.exp(z)
        return numerator / numerator.sum(dim=1)[:, None]

    def kernel(x: Tensor) -> Tensor:
        return apply(OnlineSoftmax, x)

    return reference, kernel, (randn(FP32, 8, 100),)


class LayerNorm(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, bias: Tensor, welford: bool) -> Tensor:
        h, n = x.float(), x.shape[-1]
        if welford:  # blocks merged by Chan's formula
            mean, m2, count = h.new_zeros(()), h.new_zeros(()), 0
            for block in torch.split(h, max(16, -(-n // 16)), -1):
                size, centre = block.shape[-1], block.mean(-1, keepdim=True)
                gap, share = centre - mean, size / max(count + size, 1)
                m2 = m2 + (block - centre).square().sum(-1, keepdim=True) + gap * (gap * (count * share))
                mean, count = mean + gap * share, count + size
            var = m2 / n
        else:  # as in flax's default, FasterTransformer and onnxruntime
            mean = h.mean(-1, keepdim=True)
            var = (h.square().mean(-1, keepdim=True) - mean.square()).clamp_min(0)
        rstd = torch.rsqrt(var + 1e-5)
        ctx.save_for_backward(x, weight, mean, rstd)
        return ((h - mean) * rstd * weight.float() + bias.float()).to(x.dtype)

    @staticmethod
    def backward(ctx: Any, dy: Tensor) -> tuple[Tensor, Tensor, Tensor, None]:
        x, weight, mean, rstd = ctx.saved_tensors
        xhat, dy = (x.float() - mean) * rstd, dy.float()
        wdy = weight.float() * dy
        dx = (wdy - (xhat * (xhat * wdy).mean(-1, keepdim=True) + wdy.mean(-1, keepdim=True))) * rstd
        return dx.to(x.dtype), (dy * xhat).sum(0).to(x.dtype), dy.sum(0).to(x.dtype), None


@pair()
def layer_norm_welford() -> Sides:
    """F.layer_norm against Welford's variance with the Triton tutorial's backward."""

    def reference(x: Tensor, weight: Tensor, bias: Tensor) -> Tensor:
        return F.layer_norm(x, weight.shape, weight, bias, 1e-5)

    def kernel(x: Tensor, weight: Tensor, bias: Tensor) -> Tensor:
        return apply(LayerNorm, x, weight, bias, True)

    return reference, kernel, (randn(BF16, 8, 64), randn(BF16, 64), randn(BF16, 64))


@pair(fault="the variance cancels when the mean is large")
def layer_norm_squares() -> Sides:
    """Layer norm spelt out against E[x^2] - mean^2 with the Triton tutorial's backward."""

    def reference(x: Tensor, weight: Tensor, bias: Tensor) -> Tensor:
        mean, var = x.mean(-1, keepdim=True), x.var(-1, keepdim=True, unbiased=False)
        return (x - mean) / torch.sqrt(var + 1e-5) * weight + bias

    def kernel(x: Tensor, weight: Tensor, bias: Tensor) -> Tensor:
        return apply(LayerNorm, x, weight, bias, False)

    return reference, kernel, (randn(FP32, 8, 64), randn(FP32, 64), randn(FP32, 64))


class Scan(torch.autograd.Function):
    @staticmethod
    def scan(a: Tensor, b: Tensor) -> Tensor:
        step = 1
        while step < a.shape[1]:
            b = torch.cat([b[:, :step], a[:, step:] * b[:, :-step] + b[:, step:]], 1)
            a = torch.cat([a[:, :step], a[:, step:] * a[:, :-step]], 1)
            step *= 2
        return b

    @staticmethod
    def forward(ctx: Any, a: Tensor, b: Tensor) -> Tensor:
        h = Scan.scan(a, b).clone()
        ctx.save_for_backward(a, h)
        return h

    @staticmethod
    def backward(ctx: Any, dh: Tensor) -> tuple[Tensor, Tensor]:
        a, h = ctx.saved_tensors
        zero = torch.zeros_like(a[:, :1])
        db = Scan.scan(torch.cat([a[:, 1:], zero], 1).flip(1), dh.flip(1)).flip(1)
        return db * torch.cat([zero, h[:, :-1]], 1), db


@pair()
def parallel_scan() -> Sides:
    """h = a * h + b in a loop against a doubling scan, with the reversed scan as its backward."""

    def reference(a: Tensor, b: Tensor) -> Tensor:
        h, out = torch.zeros_like(b[:, 0]), []
        for t in range(a.shape[1]):
            h = a[:, t] * h + b[:, t]
            out.append(h)
        return torch.stack(out, 1)

    def kernel(a: Tensor, b: Tensor) -> Tensor:
        return apply(Scan, a, b)

    return reference, kernel, (randn(FP32, 2, 16, 8).sigmoid(), randn(FP32, 2, 16, 8))


class Cosine(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, a: Tensor, b: Tensor) -> Tensor:
        x, y = a.float(), b.float()
        rx, ry = (1 / each.square().sum(-1, keepdim=True).sqrt().clamp_min(1e-8) for each in (x, y))
        c = (x * y).sum(-1, keepdim=True) * rx * ry
        ctx.save_for_backward(a, b, rx, ry, c)
        return c.squeeze(-1).to(a.dtype)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, Tensor]:
        a, b, rx, ry, c = ctx.saved_tensors
        x, y, grad = a.float() * rx, b.float() * ry, grad.float()[..., None]
        return (grad * rx * (y - c * x)).to(a.dtype), (grad * ry * (x - c * y)).to(b.dtype)


@pair()
def cosine() -> Sides:
    """F.cosine_similarity against one pass for the three sums, with a closed-form backward."""

    def reference(a: Tensor, b: Tensor) -> Tensor:
        return F.cosine_similarity(a, b, dim=-1)

    def kernel(a: Tensor, b: Tensor) -> Tensor:
        return apply(Cosine, a, b)

    return reference, kernel, (randn(BF16, 12, 64), randn(BF16, 12, 64))
