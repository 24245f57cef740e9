"""Calling a kernel on a case in this process, forward and backward, with the checks beside the values."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager, nullcontext

import torch

from ulpcheck.props.cases import dtypes
from ulpcheck.props.cases.case import GRADIENT, Case
from ulpcheck.props.kernel import parameters
from ulpcheck.props.kernel.allocations import Allocations
from ulpcheck.props.kernel.guards import Buffer, Poison, stray_write
from ulpcheck.props.kernel.outcome import Outcome, Problem
from ulpcheck.props.kernel.passes import Passes, may_overwrite, recording_gradients
from ulpcheck.props.kernel.problems import misfit, overwritten, raised
from ulpcheck.props.kernel.signature import Kernel, Unsupported


class _KernelRaised(Exception):
    """Carries the direction in which the kernel raised, and what it raised."""


class Call:
    """One call on fresh copies of the case's tensors. `allocations` guards those that the kernel makes."""

    def __init__(
        self,
        case: Case,
        device: torch.device,
        mutates: Sequence[str],
        poison: Poison,
        allocations: Allocations | None,
    ) -> None:
        self._case, self._device, self._mutates, self._allocations = case, device, mutates, allocations
        self._buffers = {
            name: Buffer(array, case.placement(name), device, name in poison.around)
            for name, array in case.tensors.items()
        }
        self._outcome = Outcome()
        self._results: dict[str, torch.Tensor] = {}

    def make(self, kernel: Kernel, begin: Callable[[str], None]) -> Outcome:
        """`begin` is told of each direction before it runs."""
        case, passes = self._case, Passes(self._case, self._mutates, self._running)
        tensors = {name: buffer.tensor for name, buffer in self._buffers.items()}
        try:
            with recording_gradients():
                begin("forward")
                self._collect("forward", passes.forward(kernel, tensors, case.options))
                if self._can_go_back():
                    self._outcome.parameters = parameters.behind(self._results.values(), kernel.function)
                    begin("backward")
                    self._backward(passes, tensors)
        except _KernelRaised as blamed:
            return self._refusal(*blamed.args)
        self._inspect_memory()
        return self._outcome

    @contextmanager
    def _running(self, direction: str) -> Iterator[None]:
        if self._allocations:
            self._allocations.direction = direction
        with _blamed(direction), self._allocations or nullcontext():
            yield

    def _can_go_back(self) -> bool:
        """Judging reports an output that is missing or has the wrong shape."""
        upstream, results = self._case.upstream, self._results
        fits = all(name in results and results[name].shape == each.shape for name, each in upstream.items())
        return bool(upstream) and fits and not self._outcome.problems

    def _backward(self, passes: Passes, tensors: Mapping[str, torch.Tensor]) -> None:
        connected = [name for name in self._case.upstream if self._results[name].requires_grad]
        self._outcome.has_gradient = bool(connected)
        outputs = [self._results[name] for name in connected]
        upstream = [tensors[GRADIENT + name] for name in connected]
        self._collect("backward", passes.backward(outputs, upstream, in_mode=bool(self._allocations)))

    def _collect(self, direction: str, results: Mapping[str, torch.Tensor]) -> None:
        self._results |= results
        with _blamed(direction):  # a device reports its errors when it is next waited for
            if self._device.type == "cuda":
                torch.cuda.synchronize(self._device)
            for name, tensor in results.items():
                if problem := misfit(self._case, name, tensor, self._device):
                    self._outcome.problems.append(problem)
                else:  # a copy, since backward may reuse the output's memory
                    dense = tensor if tensor.layout is torch.strided else tensor.to_dense()
                    self._outcome.outputs[name] = dtypes.to_numpy(dense).copy()

    def _refusal(self, direction: str, error: BaseException) -> Outcome:
        case, outcome, problem = self._case, self._outcome, raised(direction, error)
        if not _responds(self._device):
            outcome.broke_device = True
            remark = "; that left the device unusable, so only isolate=True can shrink the case"
            problem = problem._replace(message=problem.message + remark)
        elif isinstance(error, Unsupported) or _reduces_nothing(case) or case.operator.may_refuse(case):
            return Outcome(skipped=str(error).strip().partition("\n")[0] or "unsupported")
        outcome.problems.append(problem)
        return outcome

    def _inspect_memory(self) -> None:
        problems = self._outcome.problems
        for name, buffer in self._buffers.items():
            array, changed, strays = buffer.read()
            if self._case.operator.updates(name):
                self._outcome.outputs.setdefault(name, array.copy())
            if changed and not may_overwrite(self._case, name, self._mutates):
                problems.append(overwritten(name, f"{changed} of {array.size} elements"))
            if strays:
                problems.append(Problem("stray write", name, stray_write(name, strays)))
        if self._allocations:
            problems += self._allocations.strays(self._results)


def _responds(device: torch.device) -> bool:
    """After an illegal address or a failed assertion, a CUDA context raises for ever."""
    try:
        torch.ones(1, device=device).cpu()
    except Exception:
        return False
    return True


@contextmanager
def _blamed(direction: str) -> Iterator[None]:
    try:
        yield
    except Exception as error:
        raise _KernelRaised(direction, error) from error


def _reduces_nothing(case: Case) -> bool:
    """A maximum or a mean of no elements is undefined, so a kernel is free to refuse one."""
    first = next(iter(case.recipe.tensors.values())) if case.recipe else None
    return first is not None and any(first.shape[axis] == 0 for axis in first.along)
