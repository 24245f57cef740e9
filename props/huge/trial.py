"""Running one huge case, in a worker: build, call, judge, free the output, and the same for backward."""

import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager, nullcontext
from dataclasses import replace
from functools import cache, partial
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from ulpcheck.errors import BadType
from ulpcheck.props.cases import dtypes
from ulpcheck.props.cases.operator import Operator
from ulpcheck.props.huge import sweeps
from ulpcheck.props.huge.budget import confine, is_exhaustion
from ulpcheck.props.huge.case import UPSTREAM, HugeCase, HugeRecipe, build
from ulpcheck.props.huge.verdicts import Assessor, Result
from ulpcheck.props.kernel import allocations, devices
from ulpcheck.props.kernel.devices import synchronize
from ulpcheck.props.kernel.outcome import Conditions, Problem
from ulpcheck.props.kernel.passes import Passes, may_overwrite
from ulpcheck.props.kernel.problems import misfit, misshapen, overwritten, raised
from ulpcheck.props.kernel.signature import Kernel, Unsupported
from ulpcheck.props.kernel.training import training_on
from ulpcheck.props.process import worker
from ulpcheck.props.search.examiner import Examiner
from ulpcheck.props.verdicts.judge import Judgement
from ulpcheck.props.verdicts.known import KnownFault
from ulpcheck.props.verdicts.verdict import UNJUDGED


class Phase(NamedTuple):
    direction: str
    activity: str  # "building", "running" or "checking"


def run(
    kernel: Kernel,
    operator: Operator,
    recipe: HugeRecipe,
    conditions: Conditions,
    known: Sequence[KnownFault],
    budget: int,
) -> None:
    """Reports each Stage and Result as progress, so that what is done outlives a crash."""
    confine(devices.available(conditions.device), budget)
    Trial(kernel, build(operator, recipe), conditions, known, worker.progress).run()


class _Ended(Exception):
    """Carries the verdict, kind and message of a direction whose values are not judged."""


def _failed(problem: Problem) -> _Ended:
    return _Ended("fail", problem.cause, problem.message)


class Trial:
    def __init__(
        self,
        kernel: Kernel,
        case: HugeCase,
        conditions: Conditions,
        known: Sequence[KnownFault],
        tell: Callable[[Phase | Result], object],
    ) -> None:
        self._kernel, self._conditions, self._tell = kernel, conditions, tell
        self._case, self._device = case, devices.available(conditions.device)
        self._assessor = Assessor(self._case, conditions.contract, known, cache(self._control))
        self._tensors: dict[str, Tensor] = {}
        self._passes = Passes(case, conditions.mutates, partial(self._stage, activity="running"))
        self._handle: Tensor | None = None
        self._times: dict[str, float] = {}

    def run(self) -> None:
        steps = {"forward": self._forward, **({"backward": self._backward} if self._case.upstream else {})}
        with self._kernel.context(), training_on(self._device):
            for direction, step in steps.items():
                try:
                    result = step()
                    result.kernel_time, result.check_time = self._times["running"], self._times["checking"]
                except _Ended as ended:
                    verdict, kind, message = ended.args
                    result = Result(self._case.source, direction, verdict, message, kind)
                self._tell(result)
                if result.verdict in ("fail", *UNJUDGED):
                    return

    def _forward(self) -> Result:
        case, tensors = self._case, self._tensors
        with self._stage("forward", "building"):
            tensors |= {name: case.written(name, self._device) for name in case.inputs}
        outputs = self._passes.forward(self._kernel, tensors, case.arguments)
        outputs |= {n: each for n, each in tensors.items() if case.operator.updates(n) and n not in outputs}
        result = self._checked("forward", outputs)
        if case.upstream and outputs["output"].requires_grad:
            self._handle = _Handle.apply(outputs["output"], tensors)  # type: ignore[no-untyped-call]
        return result

    def _backward(self) -> Result:
        case, tensors = self._case, self._tensors
        if self._handle is None:
            raise BadType("the kernel's output has no gradient; pass backward=False, or --no-backward")
        with self._stage("backward", "building"):
            is_shared = case.source.upstream == "shared"
            tensors[UPSTREAM] = (
                tensors[case.first].detach() if is_shared else case.written(UPSTREAM, self._device)
            )
        return self._checked("backward", self._passes.backward([self._handle], None))

    def _checked(self, direction: str, outputs: Mapping[str, Tensor]) -> Result:
        case = self._case
        with self._stage(direction, "checking"):
            formulas = case.expected(self._conditions.contract)
            wanted = {name: each for name, each in formulas.items() if case.direction(name) == direction}
            case.operator.check_names(outputs, "the result", wanted)
            for name, formula in wanted.items():
                shape = tuple(outputs[name].shape) if name in outputs else None
                problem = misshapen(name, shape, case.full(formula.shape))
                if problem := problem or misfit(case, name, outputs[name], self._device):
                    raise _failed(problem)
            self._check_inputs()
            return self._assessor.result(direction, outputs)

    def _check_inputs(self) -> None:
        """A write that wraps may land in another tensor."""
        case = self._case
        for name, tensor in self._tensors.items():
            is_alias = name == UPSTREAM and case.source.upstream == "shared"
            if is_alias or may_overwrite(case, name, self._conditions.mutates):
                continue
            before = dtypes.bits(case.contents(name))
            if not all(np.array_equal(dtypes.bits(e), before) for e in sweeps.extremes(tensor, case.lines)):
                raise _failed(overwritten(name, "some"))

    def _control(self) -> Judgement:
        with Examiner(self._kernel, replace(self._conditions, isolate=False)) as examiner:
            return examiner.examine(self._case.miniature())[0]

    @contextmanager
    def _stage(self, direction: str, activity: str) -> Iterator[None]:
        self._tell(Phase(direction, activity))
        clock = time.process_time if self._device.type == "cpu" else time.perf_counter
        is_kernel, start = activity == "running", clock()
        try:
            with allocations.native_poison(self._device) if is_kernel else nullcontext():
                with torch.set_grad_enabled(is_kernel):
                    yield
                synchronize(self._device)
        except Exception as error:
            if is_exhaustion(error):
                raise _Ended("refused", "memory", f"memory ran out while {activity}; allow more") from None
            if isinstance(error, Unsupported):
                raise _Ended("skipped", "", str(error) or "unsupported") from None
            if is_kernel:
                raise _failed(raised(direction, error)) from None
            raise
        self._times[activity] = clock() - start


class _Handle(torch.autograd.Function):
    """A scalar that keeps an output's graph and lets its memory go. Its gradient is the upstream one."""

    @staticmethod
    def forward(ctx: Any, output: Tensor, tensors: Mapping[str, Tensor]) -> Tensor:
        ctx.tensors = tensors
        return output.new_zeros(())

    @staticmethod
    def backward(ctx: Any, *gradients: Any) -> Any:
        return ctx.tensors[UPSTREAM], None
