"""One call of a kernel in this process, forward and backward, with the checks beside the values."""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from dataclasses import dataclass, replace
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
from ulpcheck.props.kernel import handed, parameters
from ulpcheck.props.kernel.allocations import Allocations
from ulpcheck.props.kernel.guards import LARGE, Buffer, Poison, stray_write
from ulpcheck.props.kernel.outcome import Outcome, Problem
from ulpcheck.props.kernel.passes import Passes, kept_inputs, may_overwrite
from ulpcheck.props.kernel.problems import misfit, overwritten, overwritten_output, raised, states_a_limit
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
    poison: Poison
    allocations: Allocations | None
    begin: Callable[[str], None]
    within: AbstractContextManager[Any]

    def __post_init__(self) -> None:
        self._buffers = {name: self._buffer(self.case, name) for name in self.case.tensors}
        self._start()

    def _start(self) -> None:
        # No method of this call, since that cycle would keep its tensors until Python's next collection.
        running = partial(_running, self.case.state.mode, self.allocations, self.within)
        self._passes = Passes(self.case, self.mutates, running)
        self._outcome = Outcome(device=str(self.device))
        self._results: dict[str, torch.Tensor] = {}

    def _buffer(self, case: Case, name: str) -> Buffer:
        """What needs no gradient under inference_mode is, as a rule, made within it."""
        is_inference = case.state.mode == "inference_mode" and name not in case.tracked
        with torch.inference_mode() if is_inference else nullcontext():
            return Buffer(case.tensors[name], case.placement(name), self.device, name in self.poison.around)

    def beside(self, case: Case) -> "Call":
        """Another call, which shares the inputs that do not differ, as two uses of a layer share weights."""
        other = replace(self, case=case)
        if not self.case.state.other:
            other._buffers |= {name: self._buffers[name] for name in kept_inputs(self.case, self.mutates)}
        return other

    def call_earlier(self, earlier: Case) -> None:
        """A whole call on the numbers of `earlier`, after which the same tensors get the case's own."""
        changing = self._buffers.keys() - kept_inputs(self.case, self.mutates)
        self._refill(earlier, changing)
        self.forward()
        self.backward()
        self._refill(self.case, changing)
        torch.clear_autocast_cache()  # torch's own stale copy, if the whole run is under autocast
        self._start()

    @contextmanager
    def keeping_state(self) -> Iterator[None]:
        """Within it the kernel's modules keep what each pass leaves in them."""
        with self.kernel.stateful.keeping_state() if self.kernel.stateful else ExitStack() as kept:
            yield
            with _blamed("forward"), _mode(self.case.state.mode):
                kept.close()

    def call_in_a_row(self) -> None:
        """The calls before this one. Each has arguments of its own, and the module's tensors of this one."""
        case = self.case
        for earlier in case.earlier:
            other = replace(self, case=earlier)
            other._buffers |= {name: self._buffers[name] for name in case.held}
            self._refill(earlier, case.refilled)
            other.forward()
            other.backward()
        self._refill(case, case.refilled)

    def _refill(self, case: Case, names: Iterable[str]) -> None:
        with _blamed("forward"):  # it may have resized one
            for name in names:
                self._buffers[name].refill(case.tensors[name])

    def forward(self) -> None:
        case, out = self.case, self._out()
        if case.recipe and case.recipe.is_seeded and not case.repeats:
            seed_all(case.recipe.seed)
        tensors = {name: buffer.tensor for name, buffer in self._buffers.items()}
        options = case.options | case.state_keywords | ({} if out is None else {OUT: out})
        written = {"output": out.detach()} if out is not None and case.state.has_out else {}
        self.begin("forward")
        returned = self._passes.forward(self.kernel, tensors, options, as_given=True)
        self._collect("forward", self._decoded(written or returned))

    def _decoded(self, results: dict[str, torch.Tensor]) -> dict[str, torch.Tensor]:
        try:
            with _blamed("forward", BadValue):
                return self.case.decoded(results)
        except BadValue as error:
            self._outcome.problems.append(Problem("dtype", "forward", str(error)))
            return {}

    def _out(self) -> torch.Tensor | None:
        case, state = self.case, self.case.state
        if not (state.has_out or self.kernel.needs_out):
            return None
        if not state.alias:
            array, placement = out_buffer(case, LARGE if self.poison.fresh else np.nan)
            self._buffers[OUT] = Buffer(array, placement, self.device, self.poison.fresh)
        return self._buffers[state.alias or OUT].tensor

    def backward(self) -> None:
        if self._can_go_back():
            self._outcome.parameters = parameters.behind(self._results.values(), self.kernel.function)
            self._collect("backward", self._gradients(self._buffers))
            self._outcome.absent = self._passes.absent

    def resume(self) -> None:
        """The backward pass, after another call has used the kernel's modules."""
        tensors = {name: buffer.tensor for name, buffer in self._buffers.items()}
        with self.kernel.stateful.holding(tensors) if self.kernel.stateful else nullcontext():
            self.backward()

    def retaining_backward(self, other: Case) -> None:
        """With the upstream gradients of `other`, and no look at what comes of it."""
        if self._can_go_back():
            names = [GRADIENT + name for name in other.upstream]
            self._gradients({name: self._buffer(other, name) for name in names}, retain=True)

    def _gradients(self, upstream: Mapping[str, Buffer], retain: bool = False) -> dict[str, torch.Tensor]:
        self.begin("backward")
        connected = [name for name in self.case.upstream if self._results[name].requires_grad]
        # In another state a cut graph is no misuse: the gradient is then zero, and is judged.
        self._outcome.has_gradient = bool(connected) or self.case.state != USUAL
        self._outcome.cut = tuple(x for x in self.case.upstream if x not in connected and connected)
        outputs = [self._results[name] for name in connected]
        seeds = [upstream[GRADIENT + name].tensor for name in connected]
        return self._passes.backward(outputs, seeds, bool(self.allocations), retain)

    def _can_go_back(self) -> bool:
        """Judging reports an output that is missing or has the wrong shape."""
        upstream, results = self.case.upstream, self._results
        fits = all(name in results and results[name].shape == each.shape for name, each in upstream.items())
        return bool(self.case.differentiated) and fits and not self._outcome.problems

    def _collect(self, direction: str, results: Mapping[str, torch.Tensor]) -> None:
        self._results |= results
        with _blamed(direction):  # a device reports its errors when it is next waited for
            if self.device.type == "cuda":
                torch.cuda.synchronize(self.device)
            for name, tensor in results.items():
                if problem := misfit(self.case, name, tensor, self.device):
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
            and handed.has_changed(self._results[name], copy)
        ]

    def shares_results(self, other: "Call") -> bool:
        return any(handed.share_memory(a, b) for a in self._results.values() for b in other._results.values())

    def refusal(self, direction: str, error: BaseException) -> Outcome:
        case, outcome, problem = self.case, self._outcome, raised(direction, error)
        if not _responds(self.device):
            outcome.broke_device = True
            remark = "; that left the device unusable, so only isolate=True can shrink the case"
            problem = problem._replace(message=problem.message + remark)
        elif (
            isinstance(error, Unsupported) or _reduces_nothing(case) or case.operator.judging.may_refuse(case)
        ):
            return Outcome(skipped=str(error).strip().partition("\n")[0] or "unsupported")
        outcome.problems.append(problem)
        outcome.is_refused = states_a_limit(error) and not outcome.broke_device
        return outcome

    def finish(self) -> Outcome:
        """With whatever the kernel did to memory."""
        case, problems = self.case, self._outcome.problems
        if case.differentiated and OUTPUT not in self.mutates:
            changed = self.changed_results("forward")
            problems += [overwritten_output(name) for name in changed if not self._lies_in_an_input(name)]
        for name, buffer in self._buffers.items():
            array, count, strays = buffer.read()
            if case.operator.updates(name):
                # Integers and masks are judged in float64, as those that it returns are.
                self._outcome.outputs.setdefault(
                    name, array.astype(array.dtype if array.dtype.name in FLOATS else float)
                )
            is_out = name not in case.tensors or name == case.state.alias
            if count and not (is_out or may_overwrite(case, name, self.mutates)):
                problems.append(overwritten(name, f"{count} of {array.size} elements"))
            if strays:
                problems.append(Problem("stray write", name, stray_write(name, strays)))
        if self.allocations:
            problems += self.allocations.strays(self._results)
        return self._outcome

    def _lies_in_an_input(self, output: str) -> bool:
        """Then `mutates` decides by that input's name. So too for the dense copy of one that it names."""
        result = self._results[output]
        for name in self.case.inputs:
            tensor = self._buffers[name].tensor
            is_copied = tensor.shape == result.shape and not tensor.is_contiguous()
            if handed.share_memory(tensor, result) or (
                is_copied and may_overwrite(self.case, name, self.mutates)
            ):
                return True
        return False


def out_buffer(case: Case, filler: float = np.nan) -> tuple[Array, Placement]:
    shape, state = case.output_shapes[OUTPUT], case.state
    array = np.full(shape, filler, dtypes.NUMPY[case.output_dtype])
    return array, place(state.out or "contiguous", shape, state.variant)


@contextmanager
def _running(
    mode: str, allocations: Allocations | None, within: AbstractContextManager[Any], direction: str
) -> Iterator[None]:
    if allocations:
        allocations.direction = direction
    with _blamed(direction), _mode(mode), allocations or nullcontext(), within:
        yield


def _mode(name: str) -> AbstractContextManager[Any]:
    return getattr(torch, name)() if name else nullcontext()


def _responds(device: torch.device) -> bool:
    """After an illegal address or a failed assertion, a CUDA context raises for ever."""
    try:
        torch.ones(1, device=device).cpu()
    except Exception:
        return False
    return True


@contextmanager
def _blamed(direction: str, spared: type[Exception] = BadType) -> Iterator[None]:
    try:
        yield
    except (BadType, spared):  # such as a reference's results that the kernel's do not match
        raise
    except (Exception, SystemExit) as error:
        raise KernelRaised(direction, error) from error


def _reduces_nothing(case: Case) -> bool:
    """A maximum or a mean of no elements is undefined, so a kernel is free to refuse one."""
    return case.recipe is not None and not case.first_recipe.width
