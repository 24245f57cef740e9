"""Correct AdamW."""

import math

import torch
from torch import Tensor

from .problems import ADAMW, SINGLE_ADAMW
from .registry import correct


@correct(ADAMW)
def adamw_fused_chunks(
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
    maximize: bool = False,
) -> None:
    """Chunks of 64 rows are widened, updated and rounded once."""
    b1, b2 = betas
    for tensors in zip(params, grads, exp_avgs, exp_avg_sqs, strict=True):
        for w, g, m, v in zip(*(torch.split(each, 64) for each in tensors), strict=True):
            wide = -g.float() if maximize else g.float()
            mean, square = b1 * m.float() + (1 - b1) * wide, b2 * v.float() + (1 - b2) * wide * wide
            direction = mean / (1 - b1**step) / ((square / (1 - b2**step)).sqrt() + eps)
            w.copy_(w.float() * (1 - lr * weight_decay) - lr * direction)
            m.copy_(mean)
            v.copy_(square)


@correct(SINGLE_ADAMW)
def adamw_in_place_passes(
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
    b1, b2 = betas
    for w, g, m, v in zip(params, grads, exp_avgs, exp_avg_sqs, strict=True):
        w.mul_(1 - lr * weight_decay)
        m.lerp_(g, 1 - b1)
        v.mul_(b2).addcmul_(g, g, value=1 - b2)
        w.sub_(m / v.sqrt().div_(math.sqrt(1 - b2**step)).add_(eps), alpha=lr / (1 - b1**step))
