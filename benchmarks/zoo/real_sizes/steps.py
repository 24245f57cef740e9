"""Correct steps that the kernels of several families share. All work in float32."""

import math
from collections.abc import Callable, Iterable

import torch
from torch import Tensor

from ..parts import Pullback, hand_written

Matmul = Callable[[Tensor, Tensor], Tensor]


def tiles(length: int, width: int) -> list[slice]:
    return [slice(start, min(start + width, length)) for start in range(0, length, width)]


def in_sequence(terms: Iterable[Tensor]) -> Tensor:
    first, *rest = terms
    return sum(rest, first)


def partial_products(a: Tensor, b: Tensor, width: int) -> list[Tensor]:
    """The terms of `a @ b`, one for each tile of the shared axis."""
    return [x @ y for x, y in zip(torch.split(a, width, -1), torch.split(b, width, -2), strict=True)]


def product(
    x: Tensor,
    weight: Tensor,
    forward: Matmul = torch.matmul,
    for_input: Matmul = torch.matmul,
    for_weight: Matmul = torch.matmul,
) -> Tensor:
    """`x @ weight.T`, with a matmul of its own for the output and for each gradient."""

    def rule(x: Tensor, w: Tensor) -> tuple[Tensor, Pullback]:
        return forward(x, w.T), lambda g: [for_input(g, w), for_weight(g.T, x)]

    return hand_written(rule, x.float(), weight.float())


def finite(top: Tensor) -> Tensor:
    """A maximum that can be subtracted: 0 where all was masked."""
    return top.masked_fill(top == -math.inf, 0)


def online_statistics(pieces: Iterable[Tensor]) -> tuple[Tensor, Tensor]:
    """The maximum of rows that come in pieces, and their sum of exp(x - maximum)."""
    top, total = torch.tensor(-math.inf), torch.tensor(0.0)
    for piece in pieces:
        old, top = top, torch.maximum(top, piece.amax(-1, keepdim=True))
        total = total * (old - finite(top)).exp() + (piece - finite(top)).exp().sum(-1, keepdim=True)
    return top, total


def running_logsumexp(pieces: Iterable[Tensor]) -> Tensor:
    top, total = online_statistics(pieces)
    return top + total.log()


def inverse_rms(x: Tensor, eps: float) -> Tensor:
    return (x.square().mean(-1, keepdim=True) + eps).rsqrt()


def standardised(x: Tensor, eps: float) -> tuple[Tensor, Tensor]:
    """The normalised rows and their rstd, in two passes."""
    centred = x - x.mean(-1, keepdim=True)
    rstd = inverse_rms(centred, eps)
    return centred * rstd, rstd


def rms_gradient(g: Tensor, unit: Tensor, rstd: Tensor) -> Tensor:
    return (g - unit * (g * unit).mean(-1, keepdim=True)) * rstd


def norm_gradient(g: Tensor, unit: Tensor, rstd: Tensor) -> Tensor:
    return (g - g.mean(-1, keepdim=True) - unit * (g * unit).mean(-1, keepdim=True)) * rstd


def rms_normalise(x: Tensor, eps: float) -> Tensor:
    def rule(x: Tensor) -> tuple[Tensor, Pullback]:
        rstd = inverse_rms(x, eps)
        return x * rstd, lambda g: [rms_gradient(g, x * rstd, rstd)]

    return hand_written(rule, x)


def normalise(
    x: Tensor, eps: float, forward: Callable[[Tensor, float], tuple[Tensor, Tensor]] = standardised
) -> Tensor:
    def rule(x: Tensor) -> tuple[Tensor, Pullback]:
        unit, rstd = forward(x, eps)
        return unit, lambda g: [norm_gradient(g, unit, rstd)]

    return hand_written(rule, x)


def picked(x: Tensor, target: Tensor) -> Tensor:
    """Each row's element at its target. That of an ignored row is any."""
    return x.gather(1, target.clamp(0, x.shape[1] - 1)[:, None])[:, 0]


def one_hot(target: Tensor, classes: int) -> Tensor:
    return (torch.arange(classes) == target[:, None]).float()


def reduced(losses: Tensor, kept: Tensor, reduction: str = "mean") -> Tensor:
    losses = losses.where(kept, 0)
    if reduction == "none":
        return losses
    return losses.sum() / kept.sum() if reduction == "mean" else losses.sum()


def row_losses(x: Tensor, target: Tensor, kept: Tensor, logsumexp: Callable[[Tensor], Tensor]) -> Tensor:
    """Cross entropy whose backward recomputes the softmax from the saved logsumexp."""

    def rule(x: Tensor) -> tuple[Tensor, Pullback]:
        lse = logsumexp(x)
        return lse[:, 0] - picked(x, target), lambda g: [
            (((x - lse).exp() - one_hot(target, x.shape[1])) * g[:, None]).where(kept[:, None], 0)
        ]

    return hand_written(rule, x)
