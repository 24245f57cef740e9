"""One call of a kernel in this process, forward and backward, with the checks beside the values."""

from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any

import numpy as np
import torch

from ulpcheck.errors import BadType, BadValue
from ulpcheck.oracles.formats import FLOATS, Array
from ulpcheck.props.cases import dtypes
from ulpcheck.props.cases.case import GRADIENT, Case
from ulpcheck.props.cases.layouts import Placement, place
from ulpcheck.props.cases.states import OUT, OUTPUT, USUAL
from ulpcheck.props.kernel import devices, problems
from ulpcheck.props.kernel.allocations import Allocations
from ulpcheck.props.kernel.guards import FRESH, LARGE, Buffer, has_changed, share_memory
from ulpcheck.props.kernel.outcome import Outcome, Problem
from ulpcheck.props.kernel.passes import Passes, may_overwrite
from ulpcheck.props.kernel.seeding import seed_all
from ulpcheck.props.kernel.signature import Kernel, Unsupported


class KernelRaised(Exception):
    """Carries the direction in which the kernel raised, and what it raised."""


@dataclass(eq=False)
class Call:
    """A call on fresh copies of the case's tensors. `training.perform` takes it through its steps."""

    kernel: Kernel
    case: Case
    device: torch.device
    mutates: Sequence[str]
    large: Collection[str] = ()  # the tensors around which the poison is LARGE
    allocations: Allocations | None = None  # guards what the kernel makes
    begin: Callable[[str], None] = lambda direction: None  # is told of each pass
    within: AbstractContextManager[Any] = field(default_factory=nullcontext)  # is entered for each
    shared: Mapping[str, Buffer] = field(default_factory=dict)  # with another call

    def __post_init__(self) -> None:
        self._buffers = {name: self.shared.get(name) or self._buffer(name) for name in self.case.tensors}
        self._tensors = {name: buffer.tensor for name, buffer in self._buffers.items()}
        # No method of this call, since that cycle would keep its tensors until Python's next collection.
        running = partial(_running, self.case.state.mode, self.allocations, self.begin, self.within)
        self._passes = Passes(self.kernel, self.case, self.mutates, running)
        self._outcome = Outcome(device=str(self.device))
        self._results: dict[str, torch.Tensor] = {}

    def _buffer(self, name: str) -> Buffer:
        """What needs no gradient under inference_mode is, as a rule, made within it."""
        case = self.case
        with torch.inference_mode(case.state.mode == "inference_mode" and name not in case.tracked):
            return Buffer(case.tensors[name], case.placement(name), self.device, name in self.large)

    def beside(self, case: Case, shared: Iterable[str]) -> "Call":
        """Another call, which has some of the same tensors, as two uses of a layer have its weights."""
        return replace(self, case=case, shared={name: self._buffers[name] for name in shared})

    def refill(self, case: Case, names: Iterable[str]) -> None:
        with _blamed("forward"):  # it may have resized one
            for name in names:
                self._buffers[name].refill(case.tensors[name])

    @contextmanager
    def keeping_state(self) -> Iterator[None]:
        """Within it the kernel's modules keep what each pass leaves in them."""
        with self.kernel.stateful.keeping_state() if self.kernel.stateful else ExitStack() as kept:
            yield
            with _blamed("forward"), _mode(self.case.state.mode):
                kept.close()

    def forward(self) -> None:
        case, options = self.case, self.case.options | self.case.state_keywords
        if case.state.has_out or self.kernel.needs_out:
            if not case.state.alias:
                array, placement = out_buffer(case, LARGE if FRESH in self.large else np.nan)
                self._buffers[OUT] = Buffer(array, placement, self.device, FRESH in self.large)
            options[OUT] = self._buffers[case.state.alias or OUT].tensor
        if case.recipe and case.recipe.is_seeded and not case.repeats:
            seed_all(case.recipe.seed)
        returned = self._passes.forward(self._tensors, options)
        with _blamed("forward"):
            try:
                self._collect(case.decoded(returned))
            except BadValue as error:
                self._outcome.problems.append(Problem("dtype", "forward", str(error)))

    def backward(self, unseen: "Call | None" = None) -> None:
        """With `unseen`, one on that call's upstream gradients, which keeps the graph and nothing else."""
        case, outcome, results = self.case, self._outcome, self._results
        # Judging reports an output that is missing or has the wrong shape.
        fits = all(name in results and results[name].shape == x.shape for name, x in case.upstream.items())
        if outcome.problems or not (fits and case.differentiated):
            return
        connected = [name for name in case.upstream if results[name].requires_grad]
        # In another state a cut graph is no misuse: the gradient is then zero, and is judged.
        outcome.has_gradient = bool(connected) or case.state != USUAL
        outcome.cut = tuple(name for name in case.upstream if name not in connected and connected)
        outcome.warning = problems.own_parameters(results.values(), self.kernel.function)
        upstream = [(unseen or self)._tensors[GRADIENT + name] for name in connected]
        gradients = self._passes.backward([results[name] for name in connected], upstream, bool(unseen))
        if not unseen:
            outcome.absent = self._passes.absent
            with _blamed("backward"):
                self._collect(gradients)

    def resume(self) -> None:
        """The backward pass, after another call has used the kernel's modules."""
        with self.kernel.stateful.holding(self._tensors) if self.kernel.stateful else nullcontext():
            self.backward()

    def _collect(self, results: Mapping[str, torch.Tensor]) -> None:
        self._results |= results
        devices.synchronize(self.device)  # a device reports its errors when it is next waited for
        for name, tensor in results.items():
            if problem := problems.misfit(self.case, name, tensor, self.device):
                self._outcome.problems.append(problem)
            else:  # a copy, since a later pass may reuse its memory
                dense = tensor if tensor.layout is torch.strided else tensor.to_dense()
                self._outcome.outputs[name] = dtypes.to_numpy(dense).copy()

    def changed_results(self, direction: str) -> list[str]:
        """Those that no longer hold what they held when that pass returned."""
        return [
            name
            for name, copy in self._outcome.outputs.items()
            if name in self._results
            and self.case.direction(name) == direction
            and has_changed(self._results[name], copy)
        ]

    def shares_results(self, other: "Call") -> bool:
        return any(share_memory(a, b) for a in self._results.values() for b in other._results.values())

    def refusal(self, direction: str, error: BaseException) -> Outcome:
        case, outcome, problem = self.case, self._outcome, problems.raised(direction, error)
        is_empty = case.recipe and not case.first_recipe.width  # a maximum or a mean is then undefined
        if not devices.is_usable(self.device):
            outcome.broke_device = True
            remark = "; that left the device unusable, so only isolate=True can shrink the case"
            problem = problem._replace(message=problem.message + remark)
        elif isinstance(error, Unsupported) or is_empty or case.operator.judging.may_refuse(case):
            return Outcome(skipped=str(error).strip().partition("\n")[0] or "unsupported")
        outcome.problems.append(problem)
        outcome.is_refused = problems.states_a_limit(error) and not outcome.broke_device
        return outcome

    def finish(self) -> Outcome:
        """With whatever the kernel did to memory."""
        case, found = self.case, self._outcome.problems
        if case.differentiated and OUTPUT not in self.mutates:
            changed = [name for name in self.changed_results("forward") if not self._lies_in_an_input(name)]
            found += map(problems.overwritten_output, changed)
        for name, buffer in self._buffers.items():
            array, count = buffer.read()
            if case.operator.updates(name):
                # Integers and masks are judged in float64, as those that it returns are.
                dtype = array.dtype if array.dtype.name in FLOATS else float
                self._outcome.outputs.setdefault(name, array.astype(dtype))
            is_out = name not in case.tensors or name == case.state.alias
            if count and not (is_out or may_overwrite(case, name, self.mutates)):
                found.append(problems.overwritten(name, f"{count} of {array.size} elements"))
            found += buffer.stray_writes(name, name)
        if self.allocations:
            found += self.allocations.stray_writes(self._results)
        return self._outcome

    def _lies_in_an_input(self, output: str) -> bool:
        """Then `mutates` decides by that input's name. So too for the dense copy of one that it names."""
        result = self._results[output]
        for name in self.case.inputs:
            tensor, is_named = self._tensors[name], may_overwrite(self.case, name, self.mutates)
            is_copied = tensor.shape == result.shape and not tensor.is_contiguous()
            if share_memory(tensor, result) or (is_copied and is_named):
                return True
        return False


def out_buffer(case: Case, filler: float = np.nan) -> tuple[Array, Placement]:
    shape, state = case.output_shapes[OUTPUT], case.state
    array = np.full(shape, filler, dtypes.NUMPY[case.output_dtype])
    return array, place(state.out or "contiguous", shape, state.variant)


@contextmanager
def _running(
    mode: str, allocations: Allocations | None, begin: Callable[[str], None], within: Any, direction: str
) -> Iterator[None]:
    begin(direction)
    if allocations:
        allocations.direction = direction
    with _blamed(direction), _mode(mode), allocations or nullcontext(), within:
        yield


def _mode(name: str) -> AbstractContextManager[Any]:
    return getattr(torch, name)() if name else nullcontext()


@contextmanager
def _blamed(direction: str) -> Iterator[None]:
    try:
        yield
    except BadType:  # such as a reference's results that the kernel's do not match
        raise
    except (Exception, SystemExit) as error:
        raise KernelRaised(direction, error) from error
