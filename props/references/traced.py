"""A reference's formula: the trace of one call, in which each dtype is a rounding that a kernel may make."""

import warnings
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, TypeVar

import numpy as np
import torch
from torch.nn.attention import SDPBackend, sdpa_kernel

from ulpcheck.errors import MISUSE, BadValue, OutsideDomain, Undecided, Untraceable
from ulpcheck.oracles.arithmetic import Arithmetic
from ulpcheck.oracles.bounded import Bounded
from ulpcheck.oracles.contracts import STANDARD
from ulpcheck.oracles.formats import FLOATS, Array, narrowest
from ulpcheck.oracles.functions import passed_on, with_gradient
from ulpcheck.props.cases import dtypes
from ulpcheck.props.cases.call_spec import CallSpec
from ulpcheck.props.cases.case import Typed
from ulpcheck.props.cases.states import EARLIER
from ulpcheck.props.kernel import devices
from ulpcheck.props.kernel.passes import recording_gradients
from ulpcheck.props.kernel.problems import raised
from ulpcheck.props.process.torch_state import switched
from ulpcheck.props.references.calling import Called, autocasting
from ulpcheck.props.references.in_a_row import trace_earlier_calls
from ulpcheck.props.references.scans import Proportions
from ulpcheck.props.tracing.custom import NeedsAutograd, intercepted
from ulpcheck.props.tracing.decisions import Answers, Decisions
from ulpcheck.props.tracing.device import OnDevice
from ulpcheck.props.tracing.dropout import Dropout, Dropouts
from ulpcheck.props.tracing.graphs import joined
from ulpcheck.props.tracing.overloads import mapped
from ulpcheck.props.tracing.rounding import before_last_rounding
from ulpcheck.props.tracing.trace import Trace

T = TypeVar("T")


@dataclass
class Traced:
    """`watch` is given the first trace of each call, with its real arguments, before it runs."""

    called: Called
    call: CallSpec
    watch: Callable[[Trace, Mapping[str, Any]], None] = lambda trace, given: None
    proportions: Proportions | None = None  # of a recurrence that is drawn, and so must not explode
    masks: Sequence[Array] | None = None  # of its dropouts; by default they keep everything
    has_autograd: bool = False
    answers: Answers = field(default_factory=Answers)
    # Why cases that the reference takes were dropped as they were drawn: each error, with its message.
    dropped: dict[tuple[type, str], None] = field(default_factory=dict)

    def __call__(self, /, **arguments: Any) -> dict[str, Bounded]:
        return self._tracing(self._results, arguments)

    def decisions(self, arguments: Mapping[str, Any]) -> Decisions:
        """Those of the first trace alone."""

        def first(arguments: Mapping[str, Any]) -> Decisions:
            self._trace(arguments, _inputs(arguments), decisions := Decisions())
            return decisions

        return self._tracing(first, arguments)

    def with_masks(
        self, arrays: Mapping[str, Array], options: Mapping[str, Any], masks: Sequence[Array] | None
    ) -> tuple[dict[str, Array], list[Dropout]]:
        """Its results as torch computes them, in float64; and its dropouts."""
        arithmetic = Arithmetic(STANDARD, narrowest(each.dtype.name for each in arrays.values()))
        stored = {name: Bounded.stored(each, arithmetic, name) for name, each in arrays.items()}

        def numbers(arguments: Mapping[str, Any]) -> tuple[dict[str, Array], list[Dropout]]:
            trace, real = self._begun(arguments, _inputs(arguments), Decisions(), masks)
            found = self._returned(trace, arguments, real) | {name: real[name] for name in self.call.updated}
            results = {name: dtypes.to_numpy(each.double()) for name, each in found.items()}
            return results, trace.dropouts.met if trace.dropouts else []

        return self._tracing(numbers, stored | dict(options))

    @cached_property
    def device(self) -> torch.device:
        """A stored case is also judged on a machine that lacks its device."""
        with suppress(BadValue):
            return devices.available(self.call.device)
        return torch.device("cpu")

    def _tracing(self, work: Callable[[Mapping[str, Any]], T], arguments: Mapping[str, Any]) -> T:
        try:
            with _plainly(self.device):
                return work(arguments)
        except NeedsAutograd:
            self.has_autograd = True
            return self._tracing(work, arguments)
        except (Undecided, Untraceable) as error:
            if all(0 not in each.shape for each in _stored(arguments).values()):
                self.dropped[type(error), str(error).partition("\n")[0]] = None
            raise

    def _results(self, arguments: Mapping[str, Any]) -> dict[str, Bounded]:
        inputs, dtype_of = _inputs(arguments), dict[str, str]()

        def run(decisions: Decisions) -> dict[str, Bounded]:
            found = self._trace(arguments, inputs, decisions)
            dtype_of.update({name: dtype for name, (_, dtype) in found.items()})
            return {name: result for name, (result, _) in found.items()}

        results = joined(run, list(inputs.values()), [arguments[name] for name in inputs], self.answers)
        return {
            name: Typed(each, dtype_of[name], name in self.call.differentiable)
            if dtype_of[name] in FLOATS
            else Typed(each, "float64", False)
            for name, each in results.items()
        }

    def _trace(
        self, arguments: Mapping[str, Any], inputs: Mapping[str, Bounded], decisions: Decisions
    ) -> dict[str, tuple[Bounded, str]]:
        """Each result, with its dtype."""
        trace, real = self._begun(arguments, inputs, decisions, self.masks)
        tensors = trace.tensors
        if decisions.is_first and EARLIER not in arguments:  # state may broadcast otherwise in later calls
            self.watch(trace, real)
        found = self._returned(trace, arguments, real) | {name: real[name] for name in self.call.updated}
        if self.proportions and decisions.is_first:
            given = {name: _array(each) for name, each in _stored(arguments).items()}
            if self.proportions.are_exceeded(given, {n: dtypes.to_numpy(x) for n, x in found.items()}):
                raise OutsideDomain("the recurrence explodes")
        results = {}
        for name, tensor in found.items():
            own, dtype = tensors.own(tensor), dtypes.name_of(tensor.dtype)
            if indices := tensors.indices(own):
                decisions.returned[name] = indices
            results[name] = _as_result(tensors.result(own), dtype), dtype
        return results

    def _begun(
        self,
        arguments: Mapping[str, Any],
        inputs: Mapping[str, Bounded],
        decisions: Decisions,
        masks: Sequence[Array] | None,
    ) -> tuple[Trace, dict[str, torch.Tensor]]:
        trace, real = (
            Trace(next(iter(inputs.values())).arithmetic, decisions, rounds=True),
            self._real(arguments),
        )
        trace.has_autograd = self.has_autograd
        trace.dropouts = None if self.call.dropouts is None else Dropouts(masks)
        trace.tensors.on_device = None if self.device.type == "cpu" else OnDevice(self.device)
        trace.tensors.inputs += inputs.values()
        for name, tensor in real.items():
            trace.tensors.bind(tensor, inputs.get(name), varies=name in inputs)
        return trace, real

    def _real(self, arguments: Mapping[str, Any]) -> dict[str, torch.Tensor]:
        tracked = set(self.call.gradients) - set(self.call.overwrites)
        arrays = {
            name: np.array(_array(each), self.call.integers.get(name), order="C")
            for name, each in _stored(arguments).items()
        }
        return {name: dtypes.to_torch(each).requires_grad_(name in tracked) for name, each in arrays.items()}

    def _returned(
        self, trace: Trace, arguments: Mapping[str, Any], real: Mapping[str, torch.Tensor]
    ) -> dict[str, torch.Tensor]:
        shown = {n: trace.tensors.shown(x).requires_grad_(x.requires_grad) for n, x in real.items()}
        try:
            with intercepted(trace), self.called.keeping_state():
                if EARLIER in arguments:
                    trace_earlier_calls(trace, self.called, arguments[EARLIER], shown)
                results = self.called.results({**arguments, **shown}, {})
        except MISUSE:
            raise
        except Exception as error:
            if EARLIER not in arguments and self._runs_untraced(arguments):
                raise Untraceable(raised("tracing the reference", error).message) from error
            raise OutsideDomain(raised("the reference", error).message) from error
        self.called.assigned = mapped(trace.tensors.twin, self.called.assigned)
        return {name: trace.tensors.twin(each) for name, each in results.items()}

    def _runs_untraced(self, arguments: Mapping[str, Any]) -> bool:
        with suppress(Exception):
            self.called.results({**arguments, **self._real(arguments)}, {})
            return True
        return False


@contextmanager
def _plainly(device: torch.device) -> Iterator[None]:
    with recording_gradients(), autocasting("cpu", None), warnings.catch_warnings(), ExitStack() as more:
        warnings.simplefilter("ignore")  # of odd cases, which are not the user's doing
        if device.type != "cpu":
            more.enter_context(autocasting(device.type, None))
            more.enter_context(devices.current_device(device))
            # For code that runs a backward pass: on this thread, and by calls that the CPU has too.
            more.enter_context(torch.autograd.set_multithreading_enabled(False))
            more.enter_context(sdpa_kernel(SDPBackend.MATH))
            more.enter_context(switched(cudnn=False))
        yield


def _stored(arguments: Mapping[str, Any]) -> dict[str, Bounded]:
    return {name: each for name, each in arguments.items() if isinstance(each, Bounded)}


def _inputs(arguments: Mapping[str, Any]) -> dict[str, Bounded]:
    return {n: _as_input(each) for n, each in _stored(arguments).items() if _array(each).dtype.name in FLOATS}


def _array(stored: Bounded) -> Array:
    assert stored.leaf is not None
    return stored.leaf.array


def _as_input(stored: Bounded) -> Bounded:
    format, stored.gathers_in = FLOATS[_array(stored).dtype.name], stored.arithmetic.working
    return with_gradient(stored, (stored, lambda g, _: before_last_rounding(g, format)))


def _as_result(x: Bounded, dtype: str) -> Bounded:
    return with_gradient(before_last_rounding(x, FLOATS[dtype]), (x, passed_on)) if dtype in FLOATS else x
