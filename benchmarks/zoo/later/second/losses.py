"""Faults in nll_loss and cross_entropy."""

import math

import torch
from torch import Tensor

from benchmarks.zoo.entry import faulty
from benchmarks.zoo.losses_correct import (
    Loss,
    cross_entropy,
    cross_entropy_kernel,
    nll,
    nll_loss_kernel,
    reduce,
    row_losses,
)
from benchmarks.zoo.parts import Pullback, hand_written, library_sum, normal
from benchmarks.zoo.softmax_correct import log_softmax_rows

from .common import BF16, spliced


@faulty(
    "cross_entropy",
    "gradient",
    lambda: {
        "input": normal(3, 5),
        "target": normal(3, 5, seed=1).softmax(1),
        "weight": normal(5, seed=2).abs(),
        "grad_output": torch.tensor(1.0),
    },
)
@cross_entropy_kernel
def cross_entropy_soft_gradient_assumes_unit_mass(p: Loss) -> Tensor:
    """With probabilities, backward is weight * (softmax - target), as if weights were equal and sums 1."""
    if not p.soft:
        return cross_entropy(p)
    logp = log_softmax_rows(p.x.detach())
    target = p.target.detach() * (1 - p.smoothing) + p.smoothing / p.x.shape[1]
    losses = row_losses(p, logp)
    linear = library_sum(p.x * p.weight * (logp.exp() - target))[:, 0]
    return reduce(p, spliced(losses, linear + losses))


@faulty(
    "cross_entropy",
    "rare value",
    lambda: {
        "input": torch.tensor([[0.5, 1.0, 0.0], [-math.inf, 2.0, 1.0]]),
        "target": torch.tensor([1, -100]),
    },
)
@cross_entropy_kernel
def cross_entropy_ignored_row_times_zero(p: Loss) -> Tensor:
    """An ignored row reads class 0 and multiplies its loss by zero, which is NaN if that class is masked."""
    if p.soft:
        return cross_entropy(p)
    logp = log_softmax_rows(p.x)
    return reduce(p, row_losses(p, logp) + (logp.detach()[:, 0] * 0).where(~p.kept, 0))


@faulty(
    "nll_loss",
    "option",
    lambda: {
        "input": normal(2, 4, 3).log_softmax(1),
        "target": torch.tensor([[0, 3, 1], [2, 2, 1]]),
        "weight": normal(4, seed=1).abs(),
        "reduction": "none",
    },
)
def nll_loss_unreduced_images_unweighted(
    input: Tensor,
    target: Tensor,
    weight: Tensor | None = None,
    ignore_index: int = -100,
    reduction: str = "mean",
) -> Tensor:
    """The kernel for inputs with spatial axes and no reduction is never given the class weights."""
    weight = None if input.dim() > 2 and reduction == "none" else weight
    result: Tensor = nll_loss_kernel(nll)(input, target, weight, ignore_index, reduction)
    return result


@faulty(
    "cross_entropy",
    "tail",
    lambda: {
        "input": normal(2, 30522, dtype=BF16),
        "target": torch.tensor([101, 30000]),
        "grad_output": torch.tensor(1.0, dtype=BF16),
    },
    dtypes=("bfloat16", "float16", "float32"),
    shape=(None, 30522),
    layouts="contiguous",
)
def pinned_cross_entropy_last_block_misses_target(input: Tensor, target: Tensor) -> Tensor:
    """Backward's masked block, after the whole ones of 1,024 classes, does not subtract the target."""

    def rule(x: Tensor) -> tuple[Tensor, Pullback]:
        logp, n = log_softmax_rows(x), x.shape[1]
        whole = torch.arange(n) < n // 1024 * 1024
        return logp, lambda grad: [grad.where(whole, 0) - logp.exp() * library_sum(grad)]

    result: Tensor = cross_entropy_kernel(lambda p: cross_entropy(p, lambda x: hand_written(rule, x)))(
        input, target
    )
    return result
