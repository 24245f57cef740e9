"""What torch code can do beside ATen calls: an autograd.Function, a backward pass, or leaving torch."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, nullcontext
from functools import cache, partial
from typing import Any

import torch
from torch.overrides import TorchFunctionMode
from torch.utils.checkpoint import CheckpointFunction

from ulpcheck.oracles.bounded import Bounded, UnsupportedFormula
from ulpcheck.oracles.functions import with_gradient
from ulpcheck.props.process import internals
from ulpcheck.props.process.places import stack, users_place
from ulpcheck.props.tracing.trace import Trace, active

_AS_NUMBERS = frozenset([torch.Tensor.tolist, torch.Tensor.numpy, torch.Tensor.__array__])
_AUTOGRAD = frozenset([torch.autograd.grad, torch.autograd.backward, torch.Tensor.backward])


class NeedsAutograd(BaseException):
    """The code runs a backward pass, so it is traced again with autograd on. No `except` may stop that."""


@contextmanager
def intercepted(trace: Trace) -> Iterator[None]:
    with ExitStack() as entered:
        entered.enter_context(trace.running())
        entered.enter_context(trace.tensors.on_device or nullcontext())
        if not trace.has_autograd:
            entered.enter_context(internals.custom_functions_hooked(_is_followed, _applying))
            entered.enter_context(_Escapes(trace))
        yield


class _Escapes(TorchFunctionMode):
    def __init__(self, trace: Trace) -> None:
        super().__init__()
        self._trace = trace

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if function in _AUTOGRAD or function is torch.Tensor.register_hook:
            raise NeedsAutograd
        if function in _AS_NUMBERS or function is torch.Tensor.data_ptr:
            with self._trace.paused():
                tensors = self._trace.tensors
                tensor = tensors.settled(tensors.own(args[0]))
                if not tensors.varies(tensor):
                    self._trace.observe("item", None, [tensors.twin(args[0])], None)
                    return function(tensor.detach(), *args[1:], **kwargs or {})
            raise UnsupportedFormula(
                f"{function.__name__}() takes computed numbers out of torch{users_place(stack())}, where "
                "they cannot be followed; write that step with torch's own calls"
            )
        return function(*args, **kwargs or {})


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
    context.needs_input_grad = tuple(isinstance(x, torch.Tensor) and x.is_floating_point() for x in arguments)
    with trace.paused():
        given = [
            trace.tensors.read(trace.tensors.own(x)) for x, is_given in _pairs(arguments, context) if is_given
        ]
    with torch.no_grad():
        if not internals.has_setup_context(cls):
            returned = cls.forward(context, *arguments, **keywords)
        else:
            cls.setup_context(context, arguments, returned := cls.forward(*arguments, **keywords))
        outputs = list(returned) if isinstance(returned, tuple) else [returned]
        constant = [
            not _is_floating(x) or any(x is each for each in context.non_differentiable) for x in outputs
        ]
        outputs = [x if is_constant else x.clone() for x, is_constant in zip(outputs, constant, strict=True)]
    for position in [at for at, is_constant in enumerate(constant) if not is_constant]:
        backward = cache(partial(_backward, trace, cls, context, arguments, outputs, position))
        sources = [(x, lambda g, _, at=at, back=backward: back(g)[at]) for at, x in enumerate(given)]
        with trace.paused():
            own = trace.tensors.twin(outputs[position])
            trace.tensors.bind(own, with_gradient(trace.tensors.read(own), *sources), varies=True)
    return tuple(outputs) if isinstance(returned, tuple) else outputs[0]


def _backward(
    trace: Trace, cls: Any, context: Any, arguments: Any, outputs: list[Any], position: int, g: Bounded
) -> list[Bounded]:
    """The gradients that come of one output's. A backward is linear, so the others' are zero."""
    upstream = [torch.zeros_like(x, device="cpu") if isinstance(x, torch.Tensor) else None for x in outputs]
    for at, each in enumerate(upstream):
        if each is not None:
            trace.tensors.bind(each, g if at == position else None, varies=True)
            upstream[at] = trace.tensors.shown(each)
    with intercepted(trace), torch.no_grad():
        found = cls.backward(context, *upstream)
        pairs = zip(_pairs(arguments, context), found if isinstance(found, tuple) else [found], strict=False)
        fitted = [
            torch.zeros_like(x) if gradient is None else gradient.sum_to_size(x.shape).to(x.dtype)
            for (x, is_given), gradient in pairs
            if is_given
        ]
    return [trace.tensors.read(trace.tensors.own(each)) for each in fitted]


def _pairs(arguments: Any, context: Any) -> list[tuple[Any, bool]]:
    return list(zip(arguments, context.needs_input_grad, strict=True))


def _is_floating(value: Any) -> bool:
    return isinstance(value, torch.Tensor) and value.is_floating_point()
