"""Faults in the losses."""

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
from benchmarks.zoo.parts import blocks, library_sum, memory_order, normal, with_gradient
from benchmarks.zoo.softmax_correct import log_softmax_rows, logsumexp_rows

from .shared import with_value


@faulty(
    "cross_entropy",
    "option",
    lambda: {"input": normal(4, 5), "target": torch.tensor([0, 3, 0, 1]), "ignore_index": 0},
)
@cross_entropy_kernel
def cross_entropy_zero_ignore_index_as_missing(p: Loss) -> Tensor:
    """The mask is compiled in only if ignore_index is true, so a padding class of 0 is never ignored."""
    return cross_entropy(p._replace(ignore_index=p.ignore_index or -100))


@faulty(
    "cross_entropy",
    "option",
    lambda: {"input": normal(3, 5), "target": normal(3, 5, seed=1).softmax(1), "label_smoothing": 0.1},
    fixed={"target_kind": "probabilities"},
)
@cross_entropy_kernel
def cross_entropy_soft_targets_keep_full_mass(p: Loss) -> Tensor:
    """With probabilities, smoothing adds its uniform share but does not scale the targets down."""
    if not p.soft:
        return cross_entropy(p)
    smoothed = p.target + p.smoothing / p.x.shape[1]
    return cross_entropy(p._replace(target=smoothed, smoothing=0.0))


@faulty(
    "cross_entropy",
    "stride",
    lambda: {
        "input": normal(2, 5, 3),
        "target": torch.tensor([[0, 4, 2], [1, 1, 3]]),
        "reduction": "none",
        "grad_output": normal(3, 2, seed=1).t(),
    },
)
def cross_entropy_permuted_upstream_map(
    input: Tensor,
    target: Tensor,
    weight: Tensor | None = None,
    ignore_index: int = -100,
    reduction: str = "mean",
    label_smoothing: float = 0.0,
) -> Tensor:
    """The upstream gradient of an unreduced map of losses is flattened in the order of its memory."""
    kernel = cross_entropy_kernel(cross_entropy)
    return with_gradient(
        kernel(input, target, weight, ignore_index, reduction, label_smoothing), memory_order
    )


@faulty(
    "cross_entropy",
    "tail",
    lambda: {"input": normal(2, 6150), "target": torch.tensor([3, 6149]), "label_smoothing": 0.2},
)
@cross_entropy_kernel
def cross_entropy_smooths_spare_lanes(p: Loss) -> Tensor:
    """Beyond 6,144 classes, the lanes that fill the last vector of 96 enter smoothing as logits of 0."""
    classes = p.x.shape[1]
    if p.soft or not p.smoothing or classes <= 6144:
        return cross_entropy(p)
    spare = -classes % 96
    extra = logsumexp_rows(p.x)[:, 0] * (spare * p.smoothing / classes)
    return reduce(p, row_losses(p, log_softmax_rows(p.x)) + extra.where(p.kept, 0))


@faulty(
    "cross_entropy",
    "gradient",
    lambda: {
        "input": normal(2, 128256),
        "target": torch.tensor([17, 128009]),
        "grad_output": torch.tensor(1.0),
    },
    dtypes=("float32", "bfloat16"),
    shape=(None, 128256),
    layouts="contiguous",
)
def pinned_cross_entropy_tail_loop_forgets_target(input: Tensor, target: Tensor) -> Tensor:
    """Backward's loop for what follows the last whole block of 2,048 never subtracts 1 at the target."""

    def body(p: Loss) -> Tensor:
        shifted = p.x - p.x.detach().amax(-1, keepdim=True)
        in_blocks = torch.arange(p.x.shape[1]) < p.x.shape[1] // 2048 * 2048
        logp = shifted.where(in_blocks, shifted.detach()) - library_sum(shifted.exp()).log()
        return reduce(p, row_losses(p, logp))

    result: Tensor = cross_entropy_kernel(body)(input, target)
    return result


@faulty(
    "nll_loss",
    "rare value",
    lambda: {
        "input": normal(150, 4).log_softmax(1),
        "target": with_value(torch.arange(150) % 4, slice(40, 100), -100),
    },
)
@nll_loss_kernel
def nll_loss_ignored_block_ends_loop(p: Loss) -> Tensor:
    """A block of 48 rows that are all ignored breaks out of the reduction, where it should continue."""
    if p.reduction == "none":
        return nll(p)
    empty = blocks(p.kept.long(), 48).sum(-1) == 0
    stopped = (empty.cumsum(0) > 0).repeat_interleave(48)[: len(p.x)]
    return nll(p._replace(target=p.target.masked_fill(stopped, p.ignore_index)))
