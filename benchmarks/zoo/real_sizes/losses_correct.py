"""Correct cross entropy and softmax."""

import torch
from torch import Tensor

from ..parts import Pullback, hand_written, pairwise_sum, through, warp_sum
from .problems import LARGE_VOCABULARY, LOG_SOFTMAX, SINGLE_LOSS, SMOOTHED, SOFTMAX
from .registry import correct
from .steps import finite, online_statistics, picked, reduced, row_losses, running_logsumexp


@correct(LARGE_VOCABULARY)
def cross_entropy_online(
    input: Tensor, target: Tensor, ignore_index: int = -100, reduction: str = "mean"
) -> Tensor:
    kept = target != ignore_index
    losses = row_losses(input.float(), target, kept, lambda x: running_logsumexp(torch.split(x, 4096, -1)))
    return reduced(losses, kept, reduction).to(input.dtype)


@correct(LARGE_VOCABULARY)
def cross_entropy_sharded_vocabulary(input: Tensor, target: Tensor, ignore_index: int = -100) -> Tensor:
    """Eight shards each find a logsumexp, and those are joined."""

    def logsumexp(x: Tensor) -> Tensor:
        return torch.stack([shard.logsumexp(-1) for shard in x.chunk(8, -1)], -1).logsumexp(-1, keepdim=True)

    kept = target != ignore_index
    return reduced(row_losses(input.float(), target, kept, logsumexp), kept).to(input.dtype)


@correct(SMOOTHED)
def cross_entropy_smoothed_autograd(
    input: Tensor,
    target: Tensor,
    ignore_index: int = -100,
    reduction: str = "mean",
    label_smoothing: float = 0.0,
) -> Tensor:
    kept = target != ignore_index
    logp = input.float().where(kept[:, None], 0).log_softmax(-1)
    losses = -picked(logp, target) * (1 - label_smoothing)
    if label_smoothing:
        losses = losses - (logp * (label_smoothing / logp.shape[1])).sum(-1)
    return reduced(losses, kept, reduction).to(input.dtype)


@correct(SINGLE_LOSS)
def cross_entropy_pairwise_one_pass(input: Tensor, target: Tensor, ignore_index: int = -100) -> Tensor:
    """Forward leaves the gradient ready, and backward only scales it."""
    kept = target != ignore_index

    def rule(x: Tensor) -> tuple[Tensor, Pullback]:
        shifted = x - x.amax(-1, keepdim=True)
        weights = shifted.exp()
        total = pairwise_sum(weights)
        gradient = weights / total
        gradient[kept, target[kept]] -= 1
        gradient = (gradient / kept.sum()).where(kept[:, None], 0)
        return reduced(total.log()[:, 0] - picked(shifted, target), kept), lambda g: [gradient * g]

    return hand_written(rule, input)


@correct(SOFTMAX)
def softmax_warp_per_row(input: Tensor) -> Tensor:
    """Lanes sum in sequence, a reciprocal multiplies, and backward reads the stored output."""

    def rule(x: Tensor) -> tuple[Tensor, Pullback]:
        weights = (x - finite(x.amax(-1, keepdim=True))).exp()
        y = through(weights * warp_sum(weights).reciprocal(), input.dtype)
        return y, lambda g: [y * (g - warp_sum(g * y))]

    return hand_written(rule, input.float()).to(input.dtype)


@correct(LOG_SOFTMAX)
def log_softmax_running_maximum(input: Tensor) -> Tensor:
    def rule(x: Tensor) -> tuple[Tensor, Pullback]:
        top, total = online_statistics(torch.split(x, 1024, -1))
        y = x - top - total.log()
        return y, lambda g: [g - y.exp() * g.sum(-1, keepdim=True)]

    return hand_written(rule, input.float()).to(input.dtype)
