"""A reference's formula: the trace of one call, in which each dtype is a rounding that a kernel may make."""

import warnings
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass, field, replace
from functools import cached_property, partial
from typing import Any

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
from ulpcheck.props.cases.case import Case, Typed
from ulpcheck.props.cases.states import EARLIER
from ulpcheck.props.kernel import devices
from ulpcheck.props.kernel.problems import raised
from ulpcheck.props.kernel.training import training_on
from ulpcheck.props.process.internals import without_modes
from ulpcheck.props.process.torch_state import switched
from ulpcheck.props.references.calling import Called, autocasting
from ulpcheck.props.references.scans import Proportions
from ulpcheck.props.tracing.custom import NeedsAutograd, intercepted
from ulpcheck.props.tracing.decisions import Answers, Dropout
from ulpcheck.props.tracing.graphs import Run, joined
from ulpcheck.props.tracing.overloads import mapped
from ulpcheck.props.tracing.rounding import before_last_rounding
from ulpcheck.props.tracing.tensors import Tensors
from ulpcheck.props.tracing.trace import Trace


@dataclass
class Traced:
    """`watch` is given the first trace of each call, with its real arguments, before it runs."""

    called: Called
    call: CallSpec
    watch: Callable[[Trace, Mapping[str, Any]], None] = lambda trace, given: None
    proportions: Proportions | None = None  # of a recurrence that is drawn, and so must not explode
    has_autograd: bool = False
    answers: Answers = field(default_factory=Answers)
    # Why cases that the reference takes were dropped as they were drawn: each error, with its message.
    dropped: dict[tuple[type, str], None] = field(default_factory=dict)

    def __call__(self, /, **arguments: Any) -> dict[str, Bounded]:
        arrays = _arrays(arguments)
        stored = {name: arguments[name] for name, each in arrays.items() if each.dtype.name in FLOATS}
        run = partial(self.run, arguments | {name: _as_input(x, arrays[name]) for name, x in stored.items()})
        try:
            first = run(self.answers)
            if self.proportions and self.proportions.are_exceeded(arrays, _numbers(first)):
                raise OutsideDomain("the recurrence explodes")
            results = joined(first, run, list(stored.values()))
        except (Undecided, Untraceable) as error:
            if all(each.size for each in arrays.values()):
                self.dropped[type(error), str(error).partition("\n")[0]] = None
            raise
        floats = {n: dtypes.name_of(x.dtype) for n, x in first.returned.items() if x.is_floating_point()}
        carrying = floats.keys() & self.call.differentiable
        return {name: Typed(x, floats.get(name, "float64"), name in carrying) for name, x in results.items()}

    def with_masks(
        self, arrays: Mapping[str, Array], options: Mapping[str, Any], masks: Sequence[Array] | None
    ) -> tuple[dict[str, Array], list[Dropout]]:
        """Its results as torch computes them, in float64; and its dropouts."""
        arithmetic = Arithmetic(STANDARD, narrowest(each.dtype.name for each in arrays.values()))
        run = self.run(stored_in(arithmetic, arrays) | dict(options), Answers(masks=masks))
        return _numbers(run), run.decisions.dropouts

    def run(self, arguments: Mapping[str, Any], answers: Answers) -> Run:
        """One trace. The tensors among the `arguments` are stored Bounded arrays."""
        with suppress(NeedsAutograd), _plainly(self.device):
            return self._run(arguments, answers)
        self.has_autograd = True
        return self.run(arguments, answers)

    @cached_property
    def device(self) -> torch.device:
        """A stored case is also judged on a machine that lacks its device."""
        with suppress(BadValue):
            return devices.available(self.call.device)
        return torch.device("cpu")

    def _run(self, arguments: Mapping[str, Any], answers: Answers) -> Run:
        real = self._real(arguments)
        inputs = [arguments[name] for name, each in real.items() if each.is_floating_point()]
        tensors = Tensors(inputs, answers, rounds=True, device=self.device)
        trace = Trace(tensors, self.has_autograd, takes_dropout=self.call.dropouts is not None)
        shown = _entered(tensors, real, arguments)
        # State may broadcast otherwise in later calls.
        if not (answers.turn or answers.moved or EARLIER in arguments):
            self.watch(trace, real)
        try:
            # A trace writes only to its own copies of the modules' tensors.
            with intercepted(trace), self.called.keeping_state(with_values=False):
                if EARLIER in arguments:
                    self._call_earlier(tensors, arguments[EARLIER], shown)
                found = self.called.results({**arguments, **shown}, {})
        except MISUSE:
            raise
        except Exception as error:
            if EARLIER not in arguments and self._runs_untraced(arguments):
                raise Untraceable(raised("tracing the reference", error).message) from error
            raise OutsideDomain(raised("the reference", error).message) from error
        found, self.called.assigned = mapped(tensors.on_device.twin, (found, self.called.assigned))
        found |= {name: real[name] for name in self.call.updated}
        results = {name: _as_result(tensors.result(x), dtypes.name_of(x.dtype)) for name, x in found.items()}
        indices = {name: tensors.indices(tensors.own(each)) for name, each in found.items()}
        tensors.decisions.returned = {name: each for name, each in indices.items() if each}
        return Run(found, results, tensors.decisions, tensors.inputs)

    @without_modes()
    def _real(self, arguments: Mapping[str, Any]) -> dict[str, torch.Tensor]:
        tracked = set(self.call.gradients) - set(self.call.overwrites)
        copies = {n: np.array(x, self.call.integers.get(n), order="C") for n, x in _arrays(arguments).items()}
        return {name: dtypes.to_torch(each).requires_grad_(name in tracked) for name, each in copies.items()}

    def _call_earlier(self, tensors: Tensors, case: Case, own: Mapping[str, torch.Tensor]) -> None:
        """The calls before a case's own, whose state it meets. Its `own` parameters are then as before."""
        leaves = {name: tensors.value_of(own[name]) for name in case.refilled}
        for earlier in case.earlier:
            values = stored_in(tensors.arithmetic, earlier.inputs)
            for name, leaf in leaves.items():  # to autograd it is one leaf, whatever it held at the time
                _refill(tensors, own[name], with_gradient(values[name], (leaf, passed_on)))
            real = self._real({name: each for name, each in values.items() if name not in case.held})
            self.called.results({**own, **_entered(tensors, real, values), **earlier.options}, {})
        for name, leaf in leaves.items():
            _refill(tensors, own[name], leaf)

    def _runs_untraced(self, arguments: Mapping[str, Any]) -> bool:
        with suppress(Exception):
            self.called.results({**arguments, **self._real(arguments)}, {})
            return True
        return False


def traced_of(case: Case) -> Traced:
    assert isinstance(case.operator.formula, Traced)
    return case.operator.formula


def answered(case: Case, **changes: Any) -> Case:
    """A reference's case, whose trace has other `Answers`."""
    formula = replace(traced_of(case), answers=replace(traced_of(case).answers, **changes))
    return replace(case, operator=replace(case.operator, formula=formula))


def stored_in(arithmetic: Arithmetic, arrays: Mapping[str, Array]) -> dict[str, Bounded]:
    return {name: Bounded.stored(each, arithmetic, name) for name, each in arrays.items()}


@contextmanager
def _plainly(device: torch.device) -> Iterator[None]:
    with training_on(device), autocasting("cpu", None), warnings.catch_warnings(), ExitStack() as more:
        warnings.simplefilter("ignore")  # of odd cases, which are not the user's doing
        if device.type != "cpu":
            more.enter_context(autocasting(device.type, None))
            # For code that runs a backward pass: on this thread, and by calls that the CPU has too.
            more.enter_context(torch.autograd.set_multithreading_enabled(False))
            more.enter_context(sdpa_kernel(SDPBackend.MATH))
            more.enter_context(switched(cudnn=False))
        yield


def _entered(tensors: Tensors, real: Mapping[str, torch.Tensor], values: Mapping[str, Any]) -> dict[str, Any]:
    return {n: tensors.enter(x, values[n] if x.is_floating_point() else None) for n, x in real.items()}


@without_modes()
def _refill(tensors: Tensors, parameter: torch.Tensor, value: Bounded) -> None:
    """In place, as an optimiser does. Below autograd, a write does not count as a new version by itself."""
    assert value.leaf is not None
    twin = tensors.on_device.twin(parameter)
    twin.detach().copy_(dtypes.to_torch(np.array(value.leaf.array)))
    torch.autograd.graph.increment_version(parameter)
    tensors.bind(twin, value, varies=True)


def _arrays(arguments: Mapping[str, Any]) -> dict[str, Array]:
    return {name: x.leaf.array for name, x in arguments.items() if isinstance(x, Bounded) and x.leaf}


def _numbers(run: Run) -> dict[str, Array]:
    return {name: dtypes.to_numpy(each.double()) for name, each in run.returned.items()}


def _as_input(stored: Bounded, array: Array) -> Bounded:
    format, stored.node.gathers_in = FLOATS[array.dtype.name], stored.arithmetic.working
    return with_gradient(stored, (stored, lambda g, _: before_last_rounding(g, format)))


def _as_result(x: Bounded, dtype: str) -> Bounded:
    return with_gradient(before_last_rounding(x, FLOATS[dtype]), (x, passed_on)) if dtype in FLOATS else x
