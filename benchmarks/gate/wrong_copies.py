"""A copy of a kernel that is 2% off in one gradient, or in one result."""

import copy
import functools
from typing import Any

import torch
from torch import Tensor

from benchmarks.zoo.entry import Kernel

from .pairs.parts import apply

FACTOR = 1.02


class _ScaledGradient(torch.autograd.Function):
    """Unlike the zoo's `with_gradient` it makes no copy, so the kernel sees the same strides and offset."""

    @staticmethod
    def forward(ctx: Any, x: Tensor) -> Tensor:
        return x.detach()

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> Tensor:
        return grad * FACTOR


def _scale_first_gradient(arguments: tuple[Tensor, ...]) -> tuple[Tensor, ...]:
    at = next(at for at, each in enumerate(arguments) if each.is_floating_point())
    return (*arguments[:at], apply(_ScaledGradient, arguments[at]), *arguments[at + 1 :])


def with_wrong_gradient(kernel: Kernel) -> Kernel:
    """The gradient of its first floating-point argument is too large. Forward is unchanged."""
    if isinstance(kernel, torch.nn.Module):
        # It stays a module with the same names, so that `verify` gives it the reference's parameters.
        module = copy.deepcopy(kernel)
        module.register_forward_pre_hook(lambda _, arguments: _scale_first_gradient(arguments))
        return module

    @functools.wraps(kernel)
    def wrong(*arguments: Tensor) -> Any:
        return kernel(*_scale_first_gradient(arguments))

    return wrong


def with_wrong_result(kernel: Kernel) -> Kernel:
    """Its first result is too large."""

    @functools.wraps(kernel)
    def wrong(*arguments: Tensor) -> Any:
        result = kernel(*arguments)
        return (result[0] * FACTOR, *result[1:]) if isinstance(result, tuple) else result * FACTOR

    return wrong
