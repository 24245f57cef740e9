"""Calling a kernel on a case in this process, forward and backward, with the checks beside the values."""

import traceback
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager, nullcontext
from typing import Any

import torch
from torch import Tensor
from torch.autograd.graph import get_gradient_edge

from ulpcheck.errors import BadType
from ulpcheck.props.cases import dtypes
from ulpcheck.props.cases.case import GRADIENT, Case
from ulpcheck.props.cases.operator import base_name, flattened, grouped
from ulpcheck.props.kernel.allocations import Allocations
from ulpcheck.props.kernel.guards import Buffer, Poison, stray_write
from ulpcheck.props.kernel.outcome import Outcome, Problem
from ulpcheck.props.kernel.signature import Kernel, Unsupported
from ulpcheck.props.process.places import users_place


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
        try:
            with torch.inference_mode(False), torch.enable_grad():
                begin("forward")
                leaves = self._forward(kernel)
                if self._can_go_back():
                    begin("backward")
                    self._backward(leaves)
        except _KernelRaised as raised:
            return self._refusal(*raised.args)
        self._inspect_memory()
        return self._outcome

    def _forward(self, kernel: Kernel) -> dict[str, torch.Tensor]:
        """Returns the tensors whose gradients are wanted."""
        case = self._case
        arguments, leaves = {name: self._buffers[name].tensor for name in case.inputs}, {}
        for name in case.differentiated:
            tensor = arguments[name]
            if base_name(name) in self._mutates:  # autograd lets no one write to a leaf
                leaves[name] = tensor.new_zeros(tensor.shape).requires_grad_()
                arguments[name] = StandIn.apply(leaves[name], [tensor])  # type: ignore[no-untyped-call]
            else:
                leaves[name] = tensor.requires_grad_()
        with _blamed("forward"), self._allocations or nullcontext():
            result = kernel(grouped(arguments) | case.options)
        self._collect("forward", named_results(case, result))
        return leaves

    def _can_go_back(self) -> bool:
        """Judging reports an output that is missing or has the wrong shape."""
        upstream, results = self._case.upstream, self._results
        fits = all(name in results and results[name].shape == each.shape for name, each in upstream.items())
        return bool(upstream) and fits and not self._outcome.problems

    def _backward(self, leaves: Mapping[str, torch.Tensor]) -> None:
        connected = [name for name in self._case.upstream if self._results[name].requires_grad]
        self._outcome.has_gradient = bool(connected)
        found: Sequence[torch.Tensor | None] = [None] * len(leaves)
        if connected:
            ends: list[Any] = [[self._results[name] for name in connected], list(leaves.values())]
            if self._allocations:
                self._allocations.direction = "backward"
                # Given tensors, `grad` would itself go through the mode, and so run with it switched off.
                ends = [list(map(get_gradient_edge, tensors)) for tensors in ends]
            upstream = [self._buffers[GRADIENT + name].tensor for name in connected]
            with _blamed("backward"), self._allocations or nullcontext():
                found = torch.autograd.grad(ends[0], ends[1], upstream, allow_unused=True)
        pairs = zip(leaves.items(), found, strict=True)
        self._collect(
            "backward", {GRADIENT + n: torch.zeros_like(x) if g is None else g for (n, x), g in pairs}
        )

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
        case, outcome, message = self._case, self._outcome, describe_exception(direction, error)
        if not _responds(self._device):
            outcome.broke_device = True
            message += "; that left the device unusable, so only isolate=True can shrink the case"
        elif isinstance(error, Unsupported) or _reduces_nothing(case) or case.operator.may_refuse(case):
            return Outcome(skipped=str(error).strip().partition("\n")[0] or "unsupported")
        outcome.problems.append(Problem("exception", direction, message))
        return outcome

    def _inspect_memory(self) -> None:
        problems = self._outcome.problems
        for name, buffer in self._buffers.items():
            array, changed, strays = buffer.read()
            spec = self._case.operator.tensors.get(base_name(name))
            if spec and spec.updated:
                self._outcome.outputs.setdefault(name, array.copy())
            elif changed and base_name(name) not in self._mutates:
                remedy = f"if that is meant, pass mutates=[{base_name(name)!r}]"
                message = f"the kernel overwrote {changed} of {array.size} elements of {name}; {remedy}"
                problems.append(Problem("input changed", name, message))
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


class StandIn(torch.autograd.Function):
    """Gives the kernel a tensor that it may overwrite, and sends that tensor's gradient to `leaf`."""

    @staticmethod
    def forward(ctx: Any, leaf: torch.Tensor, hidden: list[torch.Tensor]) -> torch.Tensor:
        return hidden[0]

    @staticmethod
    def backward(ctx: Any, *gradients: Any) -> Any:
        return gradients[0], None


@contextmanager
def _blamed(direction: str) -> Iterator[None]:
    try:
        yield
    except Exception as error:
        raise _KernelRaised(direction, error) from error


def named_results(case: Case, result: Any) -> dict[str, torch.Tensor]:
    if isinstance(result, Mapping):
        named = flattened(result)
    elif case.operator.tensors[case.operator.required[0]].updated:
        named = {}
    else:
        named = {"output": result}
    for name, value in named.items():
        if not isinstance(value, torch.Tensor):
            raise BadType(
                f"the kernel's {name} is a {type(value).__name__}; return a tensor, or a dict of them"
            )
    return named


def misfit(case: Case, name: str, tensor: torch.Tensor, device: torch.device) -> Problem | None:
    dtype, wanted = dtypes.name_of(tensor.dtype), case.dtype_of(name)
    if tensor.device != device:
        return Problem("device", name, f"{name} is on {tensor.device}, not {device}")
    if dtype != wanted:
        remedy = f"; if that is meant, pass dtype={{{name!r}: {dtype!r}, ...}}" if name == "output" else ""
        return Problem("dtype", name, f"{name} is {dtype}, not {wanted}{remedy}")
    return None


def _reduces_nothing(case: Case) -> bool:
    """A maximum or a mean of no elements is undefined, so a kernel is free to refuse one."""
    first = next(iter(case.recipe.tensors.values())) if case.recipe else None
    return first is not None and any(first.shape[axis] == 0 for axis in first.along)


def describe_exception(direction: str, error: BaseException) -> str:
    frames = reversed(traceback.extract_tb(error.__traceback__))
    place = users_place((each.filename, each.lineno) for each in frames)
    remedy = "; if the kernel has no gradient, pass backward=False" if "requires grad" in str(error) else ""
    return f"{direction} raised {type(error).__name__}: {str(error).strip()[:500]}{place}{remedy}"


def with_leaves(
    case: Case, tensors: Mapping[str, Tensor], mutates: Sequence[str]
) -> tuple[dict[str, Tensor], dict[str, Tensor]]:
    """The kernel's tensor arguments, and the leaves that their gradients reach. No element is copied."""
    arguments, leaves = {name: tensors[name].detach() for name in case.inputs}, {}
    for name in case.differentiated:
        tensor = arguments[name]
        if base_name(name) in mutates:  # autograd lets no one write to a leaf
            leaves[name] = tensor.new_zeros(()).expand_as(tensor).requires_grad_()
            arguments[name] = StandIn.apply(leaves[name], [tensor])  # type: ignore[no-untyped-call]
        else:
            leaves[name] = tensor.requires_grad_()
    return arguments, leaves
