"""Imitations of fused GPU kernels for normalisation."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from benchmarks.gate.pairs.parts import BF16, FP32, apply, randn
from benchmarks.gate.pairs.registry import Sides, pair

EPS = 1e-5


def column_sums(x: Tensor) -> Tensor:
    """A parameter's gradient: each of four programs sums its own rows, and the partial sums are added."""
    return torch.stack([rows.sum(0) for rows in x.reshape(-1, x.shape[-1]).chunk(4)]).sum(0)


class GemmaNorm(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor) -> Tensor:
        assert weight.shape == x.shape[-1:]
        wide = x.float()
        rstd = torch.rsqrt((wide * wide).sum(-1, keepdim=True) / x.shape[-1] + EPS)
        ctx.save_for_backward(x, weight, rstd)
        return (wide * rstd * (weight.float() + 1)).to(x.dtype)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, Tensor]:
        x, weight, rstd = ctx.saved_tensors
        width, normed, scaled = x.shape[-1], x.float() * rstd, grad.float() * (weight.float() + 1)
        dx = rstd / width * (width * scaled - normed * (scaled * normed).sum(-1, keepdim=True))
        return dx.to(x.dtype), column_sums(grad.float() * normed).to(weight.dtype)


@pair()
def unsloth_gemma_norm() -> Sides:
    """transformers' GemmaRMSNorm formula against Unsloth's kernel, with a gradient for the weight too."""

    def reference(x: Tensor, weight: Tensor) -> Tensor:
        h = x.float()
        return (h * torch.rsqrt(h.pow(2).mean(-1, keepdim=True) + EPS) * (1 + weight.float())).to(x.dtype)

    def kernel(x: Tensor, weight: Tensor) -> Tensor:
        return apply(GemmaNorm, x, weight)

    return reference, kernel, (randn(BF16, 2, 10, 96, scale=2), randn(BF16, 96, scale=0.2))


class GatedNorm(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, z: Tensor, weight: Tensor) -> Tensor:
        assert x.shape == z.shape
        assert weight.shape == x.shape[-1:]
        h = x.float() * (z.float() * torch.sigmoid(z.float()))
        rstd = 1 / torch.sqrt((h * h).sum(-1, keepdim=True) / x.shape[-1] + EPS)
        ctx.save_for_backward(x, z, weight, rstd)
        return (h * rstd * weight.float()).to(x.dtype)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, ...]:
        x, z, weight, rstd = (each.float() for each in ctx.saved_tensors)
        gate = torch.sigmoid(z)
        normed, scaled = x * z * gate * rstd, grad.float() * weight
        dh = (scaled - normed * (normed * scaled).mean(-1, keepdim=True)) * rstd
        grads = dh * z * gate, dh * x * gate * (1 + z * (1 - gate)), column_sums(grad.float() * normed)
        return tuple(each.to(grad.dtype) for each in grads)


@pair()
def mamba_gated_norm() -> Sides:
    """Mamba 2's eager gated RMS norm, which rounds before the weight, against its fused kernel."""

    def reference(x: Tensor, z: Tensor, weight: Tensor) -> Tensor:
        h = x.float() * F.silu(z.float())
        return weight * (h * torch.rsqrt(h.pow(2).mean(-1, keepdim=True) + EPS)).to(x.dtype)

    def kernel(x: Tensor, z: Tensor, weight: Tensor) -> Tensor:
        return apply(GatedNorm, x, z, weight)

    return reference, kernel, (randn(BF16, 18, 64), randn(BF16, 18, 64), 1 + randn(BF16, 64, scale=0.1))


class ModulatedNorm(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, scale: Tensor, shift: Tensor) -> Tensor:
        assert scale.shape == shift.shape == (x.shape[0], x.shape[2])
        mean = x.float().sum(-1, keepdim=True) / x.shape[-1]
        centred = x.float() - mean
        rstd = torch.rsqrt((centred * centred).sum(-1, keepdim=True) / x.shape[-1] + EPS)
        ctx.save_for_backward(x, scale, mean, rstd)
        return (centred * rstd * (1 + scale.float()[:, None]) + shift.float()[:, None]).to(x.dtype)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, ...]:
        x, scale, mean, rstd = ctx.saved_tensors
        normed, dy = (x.float() - mean) * rstd, grad.float()
        scaled = dy * (1 + scale.float()[:, None])
        along = normed * (normed * scaled).mean(-1, keepdim=True) + scaled.mean(-1, keepdim=True)
        return tuple(each.to(x.dtype) for each in ((scaled - along) * rstd, (dy * normed).sum(1), dy.sum(1)))


@pair()
def ada_layer_norm() -> Sides:
    """DiT's layer norm followed by a scale and a shift for each sample, against one fused kernel."""

    def reference(x: Tensor, scale: Tensor, shift: Tensor) -> Tensor:
        return F.layer_norm(x, x.shape[-1:], eps=EPS) * (1 + scale[:, None]) + shift[:, None]

    def kernel(x: Tensor, scale: Tensor, shift: Tensor) -> Tensor:
        return apply(ModulatedNorm, x, scale, shift)

    x = randn(BF16, 3, 10, 48) + 0.3
    return reference, kernel, (x, randn(BF16, 3, 48, scale=0.3), randn(BF16, 3, 48, scale=0.3))


class DynamicTanh(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, alpha: Tensor, weight: Tensor, bias: Tensor) -> Tensor:
        assert alpha.shape == (1,)
        assert weight.shape == bias.shape == x.shape[-1:]
        ctx.save_for_backward(x, alpha, weight)
        return torch.addcmul(bias, torch.tanh(alpha * x), weight)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, Tensor, Tensor, Tensor]:
        x, alpha, weight = ctx.saved_tensors
        squashed = torch.tanh(alpha * x)
        inner = (1 - squashed * squashed) * grad * weight
        dalpha = column_sums(inner * x).sum(0, keepdim=True)
        return inner * alpha, dalpha, column_sums(grad * squashed), column_sums(grad)


@pair()
def dynamic_tanh() -> Sides:
    """DyT spelt out against Liger's formulas, with partial sums for the three parameters."""

    def reference(x: Tensor, alpha: Tensor, weight: Tensor, bias: Tensor) -> Tensor:
        return weight * torch.tanh(alpha * x) + bias

    def kernel(x: Tensor, alpha: Tensor, weight: Tensor, bias: Tensor) -> Tensor:
        return apply(DynamicTanh, x, alpha, weight, bias)

    parameters = torch.tensor([0.5]), 1 + randn(FP32, 64, scale=0.1), randn(FP32, 64, scale=0.1)
    return reference, kernel, (randn(FP32, 2, 11, 64, scale=2), *parameters)


class L2Norm(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor) -> Tensor:
        rstd = 1 / torch.sqrt((x * x).sum(-1, keepdim=True) + 1e-6)
        y = x * rstd
        ctx.save_for_backward(y, rstd)
        return y

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> Tensor:
        y, rstd = ctx.saved_tensors
        dx: Tensor = grad * rstd - (grad * y).sum(-1, keepdim=True) * y * rstd
        return dx


@pair()
def l2_norm_from_output() -> Sides:
    """The L2 norm of queries and keys against fla's kernel, whose backward reads the output."""

    def reference(x: Tensor) -> Tensor:
        return x * torch.rsqrt(x.square().sum(-1, keepdim=True) + 1e-6)

    def kernel(x: Tensor) -> Tensor:
        return apply(L2Norm, x)

    return reference, kernel, (randn(FP32, 2, 9, 3, 32),)
