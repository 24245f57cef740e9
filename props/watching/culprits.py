"""In a kernel that is made of torch's calls: the first that is wrong, or that loses the bits.

Either is named only if it could be the cause. One that errs by rounding is so if the kernel passes once
every call computes in float64.
"""

from contextlib import suppress
from dataclasses import replace
from typing import Any

import numpy as np
import torch

from ulpcheck.errors import MISUSE
from ulpcheck.oracles.formats import FLOATS
from ulpcheck.props.cases import dtypes
from ulpcheck.props.kernel.outcome import Conditions, Outcome
from ulpcheck.props.kernel.signature import Kernel
from ulpcheck.props.kernel.training import perform
from ulpcheck.props.process import internals
from ulpcheck.props.tracing.overloads import described, mapped
from ulpcheck.props.verdicts import harm
from ulpcheck.props.verdicts.judge import Judgement, judge
from ulpcheck.props.verdicts.verdict import PRECISION
from ulpcheck.props.watching.calls import CallJudge, Checked
from ulpcheck.props.watching.lossy import Loss, widened
from ulpcheck.props.watching.places import Place
from ulpcheck.props.watching.watcher import Event, Watcher

_MOST_CALLS = 2000  # a loop in Python, which would take seconds to follow further


class _Enough(BaseException):
    pass


class Calls:
    """Calls a kernel once, and holds what that showed."""

    def __init__(self, kernel: Kernel, judgement: Judgement, conditions: Conditions) -> None:
        self.wrong: list[tuple[Place, Checked]] = []
        self.losses: list[tuple[Place, Loss]] = []
        self.first_narrowed, self._count = "", 0
        if not internals.WATCHING.loss:
            watcher = Watcher(judgement.contract, self._hear, CallJudge())
            with suppress(_Enough), kernel.context():
                device = torch.device(conditions.device)
                perform(kernel, judgement.case, device, conditions.mutates, within=watcher)
            self.first_narrowed = watcher.losses.first_narrowed

    def _hear(self, place: Place, event: Event) -> None:
        if isinstance(event, Loss):
            self.losses.append((place, event))
        elif isinstance(event, Checked):
            self._count += 1
            self.wrong += [(place, event)] if event.is_wrong or event.known else []
            if self._count > _MOST_CALLS:
                raise _Enough

    @property
    def known(self) -> list[str]:
        return list(dict.fromkeys(fault.label for _, checked in self.wrong for fault in checked.known))


def culprit(
    kernel: Kernel, judgement: Judgement, conditions: Conditions, rounds_its_steps: bool
) -> str | None:
    calls = Calls(kernel, judgement, conditions)
    is_gross = harm.of(judgement).rank != PRECISION
    if any(judgement.case.direction(name) == "forward" for name, x in judgement.scores.items() if x.is_wrong):
        calls.wrong = [(place, each) for place, each in calls.wrong if place.direction == "forward"]
        calls.losses = [each for each in calls.losses if each[0].direction == "forward"]
    if not (calls.wrong or calls.losses or (calls.first_narrowed and rounds_its_steps)):
        return None
    is_of_rounding = _passes_in_float64(kernel, judgement, conditions)
    graded = [(place, each, harm.of(each.judgement).rank != PRECISION) for place, each in calls.wrong]
    for place, checked, is_gross_too in sorted(graded, key=lambda each: is_gross and not each[2]):
        is_by_rounding = is_of_rounding and (is_gross_too or not (is_gross and calls.losses))
        if is_by_rounding or (is_gross_too and not any(fault.within for fault in checked.known)):
            inherited = "".join(f"; it inherits torch's known fault {x}" for x in checked.known)
            return f"first wrong call: {place.site}, in {place.direction}{inherited}"
    if is_of_rounding and calls.losses:
        place, loss = max(calls.losses, key=lambda each: each[1].bits)
        return f"loses it at: {place.site}, in {place.direction}, which {loss.what}; {loss.remedy}"
    if is_of_rounding and rounds_its_steps and calls.first_narrowed:
        return f"first rounds at: {calls.first_narrowed}"
    return None


class _InFloat64(internals.Onlooker):  # type: ignore[no-untyped-call]
    def __torch_dispatch__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        narrow = [key for key, x in kwargs.items() if isinstance(x, torch.dtype) and x.is_floating_point]
        if not described(function).is_view and not described(function).functional:
            args = mapped(widened, args)
        return function(*args, **kwargs | dict.fromkeys(narrow, torch.float64))


def _passes_in_float64(kernel: Kernel, judgement: Judgement, conditions: Conditions) -> bool:
    case = judgement.case
    assert case.recipe is not None
    tensors = {n: x.astype(np.float64) if x.dtype.name in FLOATS else x for n, x in case.tensors.items()}
    wide = replace(case, tensors=tensors, output_dtype="float64", recipe=replace(case.recipe, outputs={}))
    widening = _InFloat64()  # type: ignore[no-untyped-call]
    with suppress(*MISUSE), kernel.context():
        found = perform(kernel, wide, torch.device(conditions.device), conditions.mutates, within=widening)
        outputs = {
            name: FLOATS[case.dtype_of(name)].round(each).astype(dtypes.NUMPY[case.dtype_of(name)])
            for name, each in found.outputs.items()
        }
        outcome = Outcome(outputs, found.problems, found.skipped)
        return not (found.skipped or judge(case, outcome, judgement.contract, confirm=False).problems)
    return False
