"""The one way to run a kernel forward and backward, whether to judge it or to time it."""

from collections.abc import Callable, Collection, Mapping, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor
from torch.autograd.graph import GradientEdge, get_gradient_edge

from ulpcheck.errors import BadType
from ulpcheck.props.cases.case import GRADIENT, Case
from ulpcheck.props.cases.operator import base_name, flattened, grouped
from ulpcheck.props.cases.states import OUT
from ulpcheck.props.kernel.signature import Kernel


@dataclass
class Passes:
    """One forward pass and its backward pass. No element is copied.

    `around(direction)` is entered for the kernel's own work, and for nothing else.
    """

    kernel: Kernel
    case: Case
    mutates: Sequence[str]
    around: Callable[[str], AbstractContextManager[Any]]
    absent: tuple[str, ...] = ()  # the gradients that the last backward pass did not give
    _leaves: dict[str, Tensor] = field(default_factory=dict)

    def forward(self, tensors: Mapping[str, Tensor], options: Mapping[str, Any]) -> dict[str, Tensor]:
        """What the kernel returned, by name. It gets the very objects, unless it may overwrite them."""
        inputs = {name: tensors[name] for name in self.case.inputs}
        inputs |= {name: each.detach() for name, each in inputs.items() if base_name(name) in self.mutates}
        for name in self.case.tracked:
            tensor = inputs[name]
            if base_name(name) in self.mutates:  # autograd lets no one write to a leaf
                self._leaves[name] = tensor.new_zeros(()).expand_as(tensor).requires_grad_()
                inputs[name] = _StandIn.apply(self._leaves[name], [tensor])  # type: ignore[no-untyped-call]
            else:
                self._leaves[name] = tensor.requires_grad_()
        arguments = {**grouped(inputs), **options}
        with self.around("forward"):
            returned = _gathered(self.kernel(arguments))
        is_written = self.case.state.has_out or (OUT in options and not isinstance(returned, Tensor))
        return _named(self.case, options[OUT] if is_written and self.kernel.takes_out else returned)

    def backward(
        self, outputs: Sequence[Tensor | GradientEdge], upstream: Sequence[Tensor], retain: bool = False
    ) -> dict[str, Tensor]:
        """The gradients by name; zeros where none arrives."""
        found: Sequence[Tensor | None] = [None] * len(self._leaves)
        if outputs:
            # Given tensors, `grad` would itself go through any TorchFunctionMode, and so run with it off.
            ends = [get_gradient_edge(each) if isinstance(each, Tensor) else each for each in outputs]
            leaves = [get_gradient_edge(each) for each in self._leaves.values()]
            with self.around("backward"):
                found = _gathered(torch.autograd.grad(ends, leaves, upstream, retain, allow_unused=True))
        self.absent = tuple(GRADIENT + n for n, each in zip(self._leaves, found, strict=True) if each is None)
        return {
            GRADIENT + name: leaf.new_zeros(()).expand_as(leaf) if gradient is None else gradient
            for (name, leaf), gradient in zip(self._leaves.items(), found, strict=True)
        }


def may_overwrite(case: Case, name: str, mutates: Collection[str]) -> bool:
    return case.operator.updates(name) or base_name(name) in mutates


class _StandIn(torch.autograd.Function):
    """Gives the kernel a tensor that it may overwrite, and sends that tensor's gradient to `leaf`."""

    @staticmethod
    def forward(ctx: Any, leaf: Tensor, hidden: list[Tensor]) -> Tensor:
        return hidden[0]

    @staticmethod
    def backward(ctx: Any, *gradients: Any) -> Any:
        return gradients[0], None


def _gathered(result: Any) -> Any:
    """With each DTensor whole, and each result of an asynchronous collective waited for."""
    if isinstance(result, Mapping):
        return {name: _gathered(each) for name, each in result.items()}
    if isinstance(result, list | tuple):
        return [_gathered(each) for each in result]
    if isinstance(result, Tensor) and hasattr(result, "full_tensor"):
        result = result.full_tensor()
    return result.clone() if isinstance(result, Tensor) and hasattr(result, "trigger_wait") else result


def _named(case: Case, result: Any) -> dict[str, Tensor]:
    if isinstance(result, Mapping):
        named = flattened(result)
    elif case.operator.judging.decode and isinstance(result, tuple | list):
        named = flattened({str(position): each for position, each in enumerate(result)})
    elif case.operator.updates(case.operator.required[0]):
        named = {}
    else:
        named = {"output": result}
    for name, value in named.items():
        if not isinstance(value, Tensor):
            raise BadType(
                f"the kernel's {name} is a {type(value).__name__}; return a tensor, or a dict of them"
            )
    return named
