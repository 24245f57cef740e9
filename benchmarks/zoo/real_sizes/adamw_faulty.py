"""Faulty AdamW."""

import torch
from torch import Tensor

from .problems import ADAMW, SINGLE_ADAMW
from .registry import faulty


@faulty(ADAMW, "formula")
def adamw_squares_the_lerp_difference(
    params: list[Tensor],
    grads: list[Tensor],
    exp_avgs: list[Tensor],
    exp_avg_sqs: list[Tensor],
    *,
    step: int,
    lr: float,
    betas: tuple[float, float],
    eps: float,
    weight_decay: float,
) -> None:
    """The first moment's lerp leaves g - m in the gradient's register, and the second squares that."""
    b1, b2 = betas
    for w, g, m, v in zip(params, grads, exp_avgs, exp_avg_sqs, strict=True):
        gap = g.float() - m.float()
        mean = m.float() + (1 - b1) * gap
        square = b2 * v.float() + (1 - b2) * gap * gap
        direction = mean / (1 - b1**step) / ((square / (1 - b2**step)).sqrt() + eps)
        w.copy_(w.float() * (1 - lr * weight_decay) - lr * direction)
        m.copy_(mean)
        v.copy_(square)


@faulty(SINGLE_ADAMW, "tail")
def adamw_last_chunk_reads_old_variance(
    params: list[Tensor],
    grads: list[Tensor],
    exp_avgs: list[Tensor],
    exp_avg_sqs: list[Tensor],
    *,
    step: int,
    lr: float,
    betas: tuple[float, float],
    eps: float,
    weight_decay: float,
) -> None:
    """After the first step, the partial last chunk of 65,536 divides by v as it was before the update."""
    b1, b2 = betas
    for w, g, m, v in zip(params, grads, exp_avgs, exp_avg_sqs, strict=True):
        old = v.clone()
        m.mul_(b1).add_(g, alpha=1 - b1)
        v.mul_(b2).addcmul_(g, g, value=1 - b2)
        tail = torch.arange(v.numel()).view(v.shape) >= v.numel() // 65536 * 65536
        seen = old.where(tail, v) if step > 1 else v
        w.mul_(1 - lr * weight_decay).sub_(
            m / ((seen / (1 - b2**step)).sqrt() + eps), alpha=lr / (1 - b1**step)
        )
