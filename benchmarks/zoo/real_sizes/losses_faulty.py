"""Faulty cross entropy and softmax."""

import math

import torch
from torch import Tensor

from ..parts import Pullback, hand_written, through, with_gradient, without_tail
from .problems import LARGE_VOCABULARY, LOG_SOFTMAX, SINGLE_LOSS, SMOOTHED, SOFTMAX
from .registry import faulty
from .steps import one_hot, picked, reduced, row_losses


def _smoothed(logp: Tensor, target: Tensor, smoothing: float) -> Tensor:
    losses = -picked(logp, target) * (1 - smoothing)
    return losses - (logp * (smoothing / logp.shape[1])).sum(-1) if smoothing else losses


@faulty(LARGE_VOCABULARY, "tail")
def cross_entropy_partial_block_unsummed(input: Tensor, target: Tensor, ignore_index: int = -100) -> Tensor:
    """The sum of exponentials covers whole blocks of 4,096, and misses the last 1,280 classes."""

    def logsumexp(x: Tensor) -> Tensor:
        top = x.amax(-1, keepdim=True)
        return top + without_tail(x - top, 4096).exp().sum(-1, keepdim=True).log()

    kept = target != ignore_index
    return reduced(row_losses(input.float(), target, kept, logsumexp), kept).to(input.dtype)


@faulty(SMOOTHED, "gradient")
def cross_entropy_gradient_lacks_uniform_term(
    input: Tensor, target: Tensor, ignore_index: int = -100, label_smoothing: float = 0.0
) -> Tensor:
    """Backward lowers the target's share by the smoothing, but gives none of it to the other classes."""
    kept = target != ignore_index

    def rule(x: Tensor) -> tuple[Tensor, Pullback]:
        logp = x.log_softmax(-1)
        gradient = logp.exp() - one_hot(target, x.shape[1]) * (1 - label_smoothing)
        return _smoothed(logp, target, label_smoothing), lambda g: [gradient * g[:, None]]

    return reduced(hand_written(rule, input.float().where(kept[:, None], 0)), kept).to(input.dtype)


@faulty(SMOOTHED, "gradient")
def cross_entropy_backward_counts_shifted_targets(
    input: Tensor, target: Tensor, ignore_index: int = -100, label_smoothing: float = 0.0
) -> Tensor:
    """Backward shifts the targets a second time before it counts them, and so misses the first."""
    kept = target != ignore_index
    losses = _smoothed(input.float().where(kept[:, None], 0).log_softmax(-1), target, label_smoothing)
    losses = with_gradient(losses, lambda g: g * (kept.sum() / kept[1:].sum().clamp(min=1)))
    return reduced(losses, kept).to(input.dtype)


@faulty(SINGLE_LOSS, "precision")
def cross_entropy_logsumexp_in_autocast_buffer(
    input: Tensor, target: Tensor, ignore_index: int = -100
) -> Tensor:
    """A float32 loss saves its logsumexp for backward in a bfloat16 buffer."""
    kept = target != ignore_index

    def rule(x: Tensor) -> tuple[Tensor, Pullback]:
        saved = through(x.logsumexp(-1, keepdim=True), torch.bfloat16)
        gradient = (x - saved).exp() - one_hot(target, x.shape[1])
        return -picked(x.log_softmax(-1), target), lambda g: [gradient * g[:, None]]

    return reduced(hand_written(rule, input.where(kept[:, None], 0)), kept)


@faulty(SOFTMAX, "block edge")
def softmax_last_block_reads_own_sum_twice(input: Tensor) -> Tensor:
    """Four blocks share a row and exchange sums, and the last takes its own in place of the first's."""

    def rule(x: Tensor) -> tuple[Tensor, Pullback]:
        weights = (x - x.amax(-1, keepdim=True)).exp().reshape(len(x), 4, -1)
        sums = weights.sum(-1, keepdim=True)
        totals = sums.sum(1, keepdim=True).repeat(1, 4, 1)
        totals[:, 3] = (sums[:, 1:].sum(1) + sums[:, 3]).clamp(min=1e-30)
        y = (weights / totals).flatten(1)
        return y, lambda g: [y * (g - (g * y).sum(-1, keepdim=True))]

    return hand_written(rule, input.float()).to(input.dtype)


@faulty(LOG_SOFTMAX, "precision")
def log_softmax_linear_exp(input: Tensor) -> Tensor:
    """The sum uses the bit trick for exp, which is linear between powers of two and 4% high on average."""

    def rule(x: Tensor) -> tuple[Tensor, Pullback]:
        shifted = x - x.amax(-1, keepdim=True)
        bits = (shifted * math.log2(math.e)).clamp(min=-126)
        y = shifted - (bits.floor().exp2() * (1 + bits - bits.floor())).sum(-1, keepdim=True).log()
        return y, lambda g: [g - y.exp() * g.sum(-1, keepdim=True)]

    return hand_written(rule, input.float()).to(input.dtype)
