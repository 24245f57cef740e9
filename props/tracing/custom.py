"""What torch code can do beside ATen calls: an autograd.Function, a backward pass, or leaving torch."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from functools import cache, partial
from typing import Any

import torch
from torch.overrides import TorchFunctionMode
from torch.utils.checkpoint import CheckpointFunction

from ulpcheck.oracles.bounded import Bounded
from ulpcheck.oracles.functions import with_gradient
from ulpcheck.props.process import internals
from ulpcheck.props.tracing.overloads import is_floating
from ulpcheck.props.tracing.tensors import refusal
from ulpcheck.props.tracing.trace import ACTIVE, Trace, active

_AS_NUMBERS = {torch.Tensor.tolist, torch.Tensor.numpy, torch.Tensor.__array__, torch.Tensor.data_ptr}
_AUTOGRAD = {torch.autograd.grad, torch.autograd.backward, torch.Tensor.backward, torch.Tensor.register_hook}


class NeedsAutograd(BaseException):
    """The code runs a backward pass, so it is traced again with autograd on. No `except` may stop that."""


@contextmanager
def intercepted(trace: Trace) -> Iterator[None]:
    """Within it, this thread's torch code is traced."""
    with ExitStack() as entered:
        entered.callback(ACTIVE.reset, ACTIVE.set(trace))
        entered.enter_context(torch.enable_grad() if trace.has_autograd else internals.below_autograd())
        entered.enter_context(trace)
        if trace.tensors.on_device.is_needed:
            entered.enter_context(trace.tensors.on_device)
        if not trace.has_autograd:
            entered.enter_context(internals.custom_functions_hooked(_is_followed, _applying))
            entered.enter_context(_Escapes(trace))
        yield


class _Escapes(TorchFunctionMode):
    def __init__(self, trace: Trace) -> None:
        super().__init__()
        self._trace = trace

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if function in _AUTOGRAD:
            raise NeedsAutograd
        if function not in _AS_NUMBERS:
            return function(*args, **kwargs or {})
        with internals.without_modes():
            tensors = self._trace.tensors
            if tensors.varies(tensor := tensors.settled(tensors.own(args[0]))):
                what = f"{function.__name__}() takes computed numbers out of torch"
                raise refusal(what, "to have them followed, write that step with torch's own calls")
            self._trace.observe("item", None, [tensors.on_device.twin(args[0])], None)
            return function(tensor.detach(), *args[1:], **kwargs or {})


class _Context(torch.autograd.function.FunctionCtx):
    to_save: tuple[Any, ...] = ()
    non_differentiable: tuple[Any, ...] = ()

    @property
    def saved_tensors(self) -> tuple[Any, ...]:
        return self.to_save


def _is_followed() -> bool:
    return (trace := active()) is not None and not trace.has_autograd


def _applying(cls: Any, /, *arguments: Any, **keywords: Any) -> Any:
    """A Function's gradient is what its own backward computes, so that is traced as well."""
    trace = active()
    assert trace is not None
    if cls is CheckpointFunction:
        return arguments[0](*arguments[2:])
    context: Any = _Context()
    context.needs_input_grad = tuple(map(is_floating, arguments))
    given = [trace.tensors.value_of(each) for each in filter(is_floating, arguments)]
    with torch.no_grad():
        if not internals.has_setup_context(cls):
            returned = cls.forward(context, *arguments, **keywords)
        else:
            cls.setup_context(context, arguments, returned := cls.forward(*arguments, **keywords))
    outputs = _as_list(returned)

    def backward(position: int, g: Bounded) -> list[Bounded]:
        """The gradients that come of one output's. A backward is linear, so the others' are zero."""
        upstream = [
            trace.tensors.enter(torch.zeros_like(y, device="cpu"), g if at == position else None)
            if isinstance(y, torch.Tensor)
            else None
            for at, y in enumerate(outputs)
        ]
        with intercepted(trace), torch.no_grad():
            found = _as_list(cls.backward(context, *upstream))
            fitted = [
                torch.zeros_like(x) if gradient is None else gradient.sum_to_size(x.shape).to(x.dtype)
                for x, gradient in zip(arguments, found, strict=False)
                if is_floating(x)
            ]
        return list(map(trace.tensors.value_of, fitted))

    for position, y in enumerate(outputs):
        if is_floating(y) and not any(y is each for each in context.non_differentiable):
            of_its_own = cache(partial(backward, position))
            sources = [(x, lambda g, _, at=at, back=of_its_own: back(g)[at]) for at, x in enumerate(given)]
            value = with_gradient(trace.tensors.value_of(y), *sources)
            outputs[position] = trace.tensors.enter(y.detach().clone(), value)
    return tuple(outputs) if isinstance(returned, tuple) else outputs[0]


def _as_list(returned: Any) -> list[Any]:
    return list(returned) if isinstance(returned, tuple) else [returned]
