"""Imitations of fused GPU kernels for losses."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from .parts import BF16, apply, mm32, randn
from .registry import Sides, pair


class LinearCrossEntropy(torch.autograd.Function):
    """As in Liger: logits a chunk at a time, and gradients made in forward. grad_weight adds in float32."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, target: Tensor) -> Tensor:
        rows = len(x)
        chunk = max(8, -(-rows // 4))
        loss, dx, dw = torch.zeros(rows), torch.zeros_like(x), torch.zeros(weight.shape)
        for at in range(0, rows, chunk):
            part, wanted = x[at : at + chunk], target[at : at + chunk, None]
            logits = (part @ weight.T).float()
            top = logits.amax(-1, keepdim=True)
            e = (logits - top).exp()
            total = e.sum(-1, keepdim=True)
            loss[at : at + chunk] = (top + total.log() - logits.gather(1, wanted)).squeeze(1)
            d = (e / total).scatter_add(1, wanted, -torch.ones_like(total))
            d = (d / rows).to(x.dtype)
            dx[at : at + chunk] = d @ weight
            dw += mm32(d.T, part)
        ctx.save_for_backward(dx, dw.to(weight.dtype))
        return loss.mean().to(x.dtype)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, Tensor, None]:
        dx, dw = ctx.saved_tensors
        return dx * grad, dw * grad, None


def linear_cross_entropy(x: Tensor, weight: Tensor, target: Tensor) -> Tensor:
    return apply(LinearCrossEntropy, x, weight, target)


@pair()
def flce_vs_f() -> Sides:
    """F.cross_entropy(F.linear) against chunked fused linear cross entropy."""

    def reference(x: Tensor, weight: Tensor, target: Tensor) -> Tensor:
        return F.cross_entropy(F.linear(x, weight), target)

    example = randn(BF16, 24, 32), randn(BF16, 100, 32, scale=0.2), torch.randint(100, (24,))
    return reference, linear_cross_entropy, example


class ZLoss(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, logits: Tensor, target: Tensor) -> Tensor:
        lse = logits.float().logsumexp(-1)
        ctx.save_for_backward(logits, target, lse)
        return (lse - logits.float().gather(1, target[:, None]).squeeze(1) + 1e-4 * lse * lse).mean()

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None]:
        logits, target, lse = ctx.saved_tensors
        p = (logits.float() - lse[:, None]).exp()
        d = (p + 2e-4 * lse[:, None] * p).scatter_add(1, target[:, None], -torch.ones_like(lse[:, None]))
        return (d * (grad / len(logits))).to(logits.dtype), None


@pair()
def z_loss() -> Sides:
    """Cross entropy plus PaLM's z-loss against flash-attn's fused form."""

    def reference(logits: Tensor, target: Tensor) -> Tensor:
        logits = logits.float()
        return F.cross_entropy(logits, target) + 1e-4 * logits.logsumexp(-1).pow(2).mean()

    def kernel(logits: Tensor, target: Tensor) -> Tensor:
        return apply(ZLoss, logits, target)

    return reference, kernel, (randn(BF16, 12, 100), torch.randint(100, (12,)))
