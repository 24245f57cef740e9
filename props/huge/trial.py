"""Running one huge case: build, call, judge, free the output, and the same for backward."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.autograd.graph import get_gradient_edge

from ulpcheck.errors import BadType
from ulpcheck.props.cases import dtypes
from ulpcheck.props.cases.case import Case
from ulpcheck.props.huge import sweeps
from ulpcheck.props.huge.case import UPSTREAM, HugeCase
from ulpcheck.props.huge.verdicts import Assessor, Result
from ulpcheck.props.kernel import allocations, devices
from ulpcheck.props.kernel.outcome import Conditions, Problem
from ulpcheck.props.kernel.passes import Passes, may_overwrite
from ulpcheck.props.kernel.problems import misfit, misshapen, overwritten, raised
from ulpcheck.props.kernel.signature import Kernel, Unsupported
from ulpcheck.props.kernel.training import training_on
from ulpcheck.props.search.examiner import Examiner
from ulpcheck.props.verdicts.judge import Judgement
from ulpcheck.props.verdicts.known import KnownFault

_EXHAUSTION = ("out of memory", "can't allocate memory", "bad_alloc", "not enough memory")


class Phase(NamedTuple):
    direction: str
    activity: str  # "building", "running" or "checking"


class _Ended(Exception):
    """Carries the direction, verdict, message and kind of a result whose values are not judged."""


@dataclass
class Trial:
    kernel: Kernel
    case: HugeCase
    conditions: Conditions
    known: Sequence[KnownFault]
    tell: Callable[[Phase | Result], object]

    def run(self) -> None:
        self._device, self._tensors = devices.available(self.conditions.device), dict[str, Tensor]()
        self._assessor = Assessor(self.case, self.conditions.contract, self.known, self._control)
        try:
            with self.kernel.context(), training_on(self._device):
                self._both_directions()
        except _Ended as ended:
            self.tell(Result(self.case.source, *ended.args))

    def _both_directions(self) -> None:
        case, tensors = self.case, self._tensors
        passes = Passes(self.kernel, case, self.conditions.mutates, partial(self._phase, activity="running"))
        with self._phase("forward", "building"):
            tensors |= {name: case.written(name, self._device) for name in case.inputs}
        outputs = passes.forward(tensors, case.arguments)
        outputs |= {n: each for n, each in tensors.items() if case.operator.updates(n) and n not in outputs}
        if self._checked("forward", outputs).verdict == "fail" or not case.upstream:
            return
        if not outputs["output"].requires_grad:
            raise BadType("the kernel's output has no gradient; pass backward=False, or --no-backward")
        # A view's node keeps the graph, even a custom function's, and lets the output's memory go.
        edge: Any = get_gradient_edge(outputs.pop("output")[...])
        with self._phase("backward", "building"):
            first, is_shared = tensors[case.first].detach(), case.source.upstream == "shared"
            tensors[UPSTREAM] = first if is_shared else case.written(UPSTREAM, self._device)
        self._checked("backward", passes.backward([edge], [tensors[UPSTREAM]]))

    def _checked(self, direction: str, outputs: Mapping[str, Tensor]) -> Result:
        with self._phase(direction, "checking"):
            if problem := next(filter(None, self._problems(direction, outputs)), None):
                raise _Ended(direction, "fail", problem.message, problem.cause)
            result = self._assessor.result(outputs)
        self.tell(result)
        return result

    def _problems(self, direction: str, outputs: Mapping[str, Tensor]) -> Iterator[Problem | None]:
        case, formulas = self.case, self.case.expected(self.conditions.contract)
        shapes = {n: case.full(x.shape) for n, x in formulas.items() if case.direction(n) == direction}
        case.operator.check_names(outputs, "the result", shapes)
        for name, shape in shapes.items():
            yield misshapen(name, tuple(outputs[name].shape) if name in outputs else None, shape)
            yield misfit(case, name, outputs[name], self._device)
        for name, tensor in self._tensors.items():  # a write that wraps may land in another tensor
            is_alias = name == UPSTREAM and case.source.upstream == "shared"
            if not (is_alias or may_overwrite(case, name, self.conditions.mutates)):
                before, ends = dtypes.bits(case.contents(name)), sweeps.extremes(tensor, case.lines)
                if not all(np.array_equal(dtypes.bits(each), before) for each in ends):
                    yield overwritten(name, "some")

    def _control(self) -> Judgement:
        case = self.case
        small = Case(case.operator, case.tensors, case.options, case.output_dtype, case.placements)
        with Examiner(self.kernel, replace(self.conditions, isolate=False)) as examiner:
            return examiner.examine(small)[0]

    @contextmanager
    def _phase(self, direction: str, activity: str) -> Iterator[None]:
        self.tell(Phase(direction, activity))
        is_kernel = activity == "running"
        try:
            with allocations.native_poison(self._device) if is_kernel else nullcontext():
                with torch.set_grad_enabled(is_kernel):
                    yield
                devices.synchronize(self._device)
        except Unsupported as error:
            raise _Ended(direction, "skipped", str(error) or "unsupported") from None
        except Exception as error:
            is_exhaustion = any(each in str(error) for each in _EXHAUSTION)
            if is_exhaustion or isinstance(error, MemoryError | torch.OutOfMemoryError):
                message = f"memory ran out while {activity}; allow more"
                raise _Ended(direction, "refused", message, "memory") from None
            if is_kernel:
                raise _Ended(direction, "fail", raised(direction, error).message, "exception") from None
            raise
