"""Recognising a torch.optim.Optimizer class, and taking one step. Scripts get a copy of this file."""

import functools
from collections.abc import Sequence

from torch import Tensor
from torch.optim import Optimizer

from ulpcheck.props.kernel.signature import Unsupported


def is_optimizer_class(maker: object) -> bool:
    """Or a partial of one."""
    maker = maker.func if isinstance(maker, functools.partial) else maker
    return isinstance(maker, type) and issubclass(maker, Optimizer)


def take_step(optimizer: Optimizer, weights: Sequence[Tensor], grads: Sequence[Tensor | None]) -> None:
    for weight, grad in zip(weights, grads, strict=True):
        if grad is not None and grad.dtype != weight.dtype:
            if not hasattr(weight, "grad_dtype"):
                raise Unsupported("a gradient of another dtype than its weight needs torch 2.10")
            weight.grad_dtype = grad.dtype
        weight.grad = grad
    optimizer.step()
