"""Imitations of fused GPU kernels for norms."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from benchmarks.gate.pairs.parts import BF16, FP32, apply, randn
from benchmarks.gate.pairs.registry import Sides, pair

from .shared import column_sums

EPS = 1e-5


class DropoutAddNorm(torch.autograd.Function):
    """As in flash-attn: the sum stays in float32, as with residual_in_fp32."""

    KEEP = 0.9

    @staticmethod
    def forward(ctx: Any, x: Tensor, residual: Tensor, weight: Tensor, bias: Tensor, keep: Tensor) -> Tensor:
        assert x.shape == residual.shape == keep.shape
        h = torch.where(keep, x.float() / DropoutAddNorm.KEEP, 0.0) + residual
        mean = h.mean(-1, keepdim=True)
        rstd = 1 / torch.sqrt((h - mean).square().mean(-1, keepdim=True) + EPS)
        ctx.save_for_backward(h, mean, rstd, weight, keep)
        return ((h - mean) * rstd * weight + bias).to(x.dtype)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        h, mean, rstd, weight, keep = ctx.saved_tensors
        normal, d = (h - mean) * rstd, grad.float() * weight
        dh = (d - normal * (normal * d).mean(-1, keepdim=True) - d.mean(-1, keepdim=True)) * rstd
        dx = torch.where(keep, dh / DropoutAddNorm.KEEP, 0.0)
        grads = dx, dh, column_sums(grad * normal), column_sums(grad)
        return *(each.to(grad.dtype) for each in grads), None


@pair()
def dropout_add_layer_norm() -> Sides:
    """A given dropout mask, a residual add and F.layer_norm against flash-attn's fused kernel."""

    def reference(x: Tensor, residual: Tensor, weight: Tensor, bias: Tensor, keep: Tensor) -> Tensor:
        return F.layer_norm(x * keep / DropoutAddNorm.KEEP + residual, x.shape[-1:], weight, bias, EPS)

    def kernel(x: Tensor, residual: Tensor, weight: Tensor, bias: Tensor, keep: Tensor) -> Tensor:
        return apply(DropoutAddNorm, x, residual, weight, bias, keep)

    parameters = 1 + randn(BF16, 64, scale=0.1), randn(BF16, 64, scale=0.1)
    keep = torch.rand(14, 64) < DropoutAddNorm.KEEP
    return reference, kernel, (randn(BF16, 14, 64), randn(BF16, 14, 64), *parameters, keep)


class GroupNormSwish(torch.autograd.Function):
    GROUPS = 4

    @staticmethod
    def mean(x: Tensor) -> Tensor:
        """Each group's mean, repeated for its channels, which come last."""
        means = torch.unflatten(x.flatten(1, 2), -1, (GroupNormSwish.GROUPS, -1)).mean((1, 3))
        return means.repeat_interleave(x.shape[-1] // GroupNormSwish.GROUPS, 1)[:, None, None]

    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, bias: Tensor) -> Tensor:
        assert x.shape[-1] % GroupNormSwish.GROUPS == 0
        mean = GroupNormSwish.mean(x.float())
        rstd = torch.rsqrt(GroupNormSwish.mean((x - mean).square()) + EPS)
        y = (x - mean) * rstd * weight + bias
        ctx.save_for_backward(x, weight, bias, mean, rstd)
        return (y * y.sigmoid()).to(x.dtype)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, ...]:
        x, weight, bias, mean, rstd = ctx.saved_tensors
        normal = (x - mean) * rstd
        y = normal * weight + bias
        s = y.sigmoid()
        dy = grad * s * (1 + y * (1 - s))
        d = dy * weight
        dx = (d - GroupNormSwish.mean(d) - normal * GroupNormSwish.mean(d * normal)) * rstd
        return tuple(each.to(x.dtype) for each in (dx, column_sums(dy * normal), column_sums(dy)))


@pair()
def group_norm_swish() -> Sides:
    """A diffusion U-Net's F.group_norm and SiLU against one channels-last kernel, as in Apex."""

    def reference(x: Tensor, weight: Tensor, bias: Tensor) -> Tensor:
        # Three dimensions are never channels-last, a layout on which the CPU's backward can crash.
        return F.silu(F.group_norm(x.flatten(2), GroupNormSwish.GROUPS, weight, bias, EPS)).reshape(x.shape)

    def kernel(x: Tensor, weight: Tensor, bias: Tensor) -> Tensor:
        return apply(GroupNormSwish, x.permute(0, 2, 3, 1), weight, bias).permute(0, 3, 1, 2)

    parameters = 1 + randn(BF16, 16, scale=0.1), randn(BF16, 16, scale=0.1)
    return reference, kernel, (randn(BF16, 2, 16, 6, 7), *parameters)


class SyncBatchNorm(torch.autograd.Function):
    AXES = (0, 2)

    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, bias: Tensor) -> Tensor:
        count, mean, squares = 0, torch.zeros(()), torch.zeros(())
        for shard in x.chunk(4):
            size = shard.shape[0] * shard.shape[2]
            variance, centre = torch.var_mean(shard, SyncBatchNorm.AXES, correction=0, keepdim=True)
            gap, share = centre - mean, size / (count + size)
            squares = squares + variance * size + gap * (count * share) * gap
            count, mean = count + size, mean + gap * share
        rstd = torch.rsqrt(squares / count + EPS)
        ctx.save_for_backward(x, weight, mean, rstd)
        return (x - mean) * rstd * weight[:, None] + bias[:, None]

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        x, weight, mean, rstd = ctx.saved_tensors
        count, centred = x.shape[0] * x.shape[2], x - mean
        total, moment = (
            torch.stack([shard.sum(SyncBatchNorm.AXES, keepdim=True) for shard in each.chunk(4)]).sum(0)
            for each in (grad, grad * centred)
        )
        dx = (grad - total / count - centred * (moment / count * rstd * rstd)) * (rstd * weight[:, None])
        return dx, (moment * rstd).flatten(), total.flatten()


@pair()
def sync_batch_norm() -> Sides:
    """F.batch_norm on the whole batch against Apex's SyncBatchNorm, which merges four ranks' moments."""

    def reference(x: Tensor, weight: Tensor, bias: Tensor) -> Tensor:
        return F.batch_norm(x, None, None, weight, bias, training=True, eps=EPS)

    def kernel(x: Tensor, weight: Tensor, bias: Tensor) -> Tensor:
        return apply(SyncBatchNorm, x, weight, bias)

    parameters = 1 + randn(FP32, 12, scale=0.1), randn(FP32, 12, scale=0.1)
    return reference, kernel, (randn(FP32, 8, 12, 20) + 0.5, *parameters)


class PolyNorm(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, w3: Tensor, w2: Tensor, w1: Tensor, bias: Tensor) -> Tensor:
        powers = x * x * x, x * x, x
        r3, r2, r1 = (torch.rsqrt((p * p).sum(-1, keepdim=True) / x.shape[-1] + EPS) for p in powers)
        ctx.save_for_backward(x, w3, w2, w1, r3, r2, r1)
        return w3 * (powers[0] * r3) + w2 * (powers[1] * r2) + w1 * (x * r1) + bias

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, ...]:
        x, *rest = ctx.saved_tensors
        powers, slopes = (x * x * x, x * x, x), (3 * x * x, 2 * x, 1.0)
        dx, dw = torch.zeros_like(grad), []
        for power, slope, weight, rstd in zip(powers, slopes, rest[:3], rest[3:], strict=True):
            normal = power * rstd
            dot = (grad * normal).sum(-1, keepdim=True)
            dx += weight * slope * rstd * (grad - normal * dot / x.shape[-1])
            dw.append(dot.sum())
        return dx, *dw, grad.sum(-1).sum()


@pair()
def poly_norm() -> Sides:
    """PolyNorm's three normalised powers, spelt out, against one kernel with a closed-form backward."""

    def norm(x: Tensor) -> Tensor:
        return x / torch.sqrt(x.pow(2).mean(-1, keepdim=True) + EPS)

    def reference(x: Tensor, w3: Tensor, w2: Tensor, w1: Tensor, bias: Tensor) -> Tensor:
        return w3 * norm(x**3) + w2 * norm(x**2) + w1 * norm(x) + bias

    def kernel(x: Tensor, w3: Tensor, w2: Tensor, w1: Tensor, bias: Tensor) -> Tensor:
        return apply(PolyNorm, x, w3, w2, w1, bias)

    return reference, kernel, (randn(FP32, 12, 72), *(torch.tensor(w) for w in (0.31, 0.36, 0.33, 0.05)))
