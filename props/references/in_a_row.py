"""Tracing the calls that come before a case's own, so that its formula follows the state that they leave."""

from collections.abc import Mapping

import numpy as np
import torch

from ulpcheck.oracles.bounded import Bounded
from ulpcheck.oracles.formats import FLOATS, Array
from ulpcheck.oracles.functions import passed_on, with_gradient
from ulpcheck.props.cases import dtypes
from ulpcheck.props.cases.case import Case
from ulpcheck.props.references.calling import Called
from ulpcheck.props.tracing.trace import Trace


def trace_earlier_calls(trace: Trace, called: Called, case: Case, real: Mapping[str, torch.Tensor]) -> None:
    """`real` has the case's own tensors, whose parameters are as before when it returns."""
    with trace.paused():
        own = {name: trace.tensors.read(trace.tensors.twin(real[name])) for name in case.refilled}
    for earlier in case.earlier:
        with trace.paused():
            arguments = {
                n: _argument(trace, x, real[n]) for n, x in earlier.inputs.items() if n not in case.held
            }
            for name, leaf in own.items():  # to autograd it is one leaf, whatever it held at the time
                value = Bounded.stored(earlier.tensors[name], trace.tensors.arithmetic)
                _refill(trace, real[name], earlier.tensors[name], with_gradient(value, (leaf, passed_on)))
        called.results({**real, **arguments, **earlier.options}, {})
    with trace.paused():
        for name, leaf in own.items():
            _refill(trace, real[name], case.tensors[name], leaf)


def _argument(trace: Trace, array: Array, like: torch.Tensor) -> torch.Tensor:
    tensor = dtypes.to_torch(np.array(array, order="C")).to(like.dtype)
    value = Bounded.stored(array, trace.tensors.arithmetic) if array.dtype.name in FLOATS else None
    trace.tensors.bind(tensor, value, varies=value is not None)
    return trace.tensors.shown(tensor).requires_grad_(like.requires_grad)


def _refill(trace: Trace, parameter: torch.Tensor, array: Array, value: Bounded) -> None:
    """In place, as an optimiser does. Below autograd, a write does not count as a new version by itself."""
    twin = trace.tensors.twin(parameter)
    twin.detach().copy_(dtypes.to_torch(np.array(array)))
    torch.autograd.graph.increment_version(parameter)
    trace.tensors.bind(twin, value, varies=True)
