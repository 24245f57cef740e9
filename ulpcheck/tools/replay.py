"""Running a recorded case again, perhaps with another kernel or on another device."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import replace
from typing import Any

import torch

from ulpcheck.errors import BadType, BadValue, warn
from ulpcheck.oracles.contracts import Contract
from ulpcheck.props.cases.case import Case
from ulpcheck.props.kernel import devices
from ulpcheck.props.kernel.autotuning import substitutions
from ulpcheck.props.kernel.outcome import Conditions
from ulpcheck.props.kernel.signature import Kernel, bind
from ulpcheck.props.records.casefiles import Recording
from ulpcheck.props.references.traced import Traced
from ulpcheck.props.search.examiner import Examiner, confirmed
from ulpcheck.props.verdicts.judge import Judgement, judge
from ulpcheck.runs.jobs import must_isolate


def replayed(
    recording: Recording, kernel: Callable[..., Any] | None, device: str | torch.device | None
) -> Judgement:
    with examiner(recording, kernel, device) as ready:
        case = recording.case if device is None else _traced_on(ready.conditions.device, recording.case)
        judgement = confirmed(examined(ready, case)[-1])
    warn(recording.case.operator.name, substitutions(recording.case, judgement.case), 2)
    return judgement


def _traced_on(device: str, case: Case) -> Case:
    """A reference follows its kernel to another device, whose autocast may differ."""
    if not isinstance(formula := case.operator.formula, Traced):
        return case
    moved_formula = replace(formula, call=replace(formula.call, device=device))
    return replace(case, operator=replace(case.operator, formula=moved_formula))


@contextmanager
def examiner(
    recording: Recording, kernel: Callable[..., Any] | None, device: str | torch.device | None
) -> Iterator[Examiner]:
    """With torch's precision flags as the case had them."""
    bound, conditions = kernel_for(recording, kernel), moved(recording.conditions, device)
    if device is None and not devices.is_usable(conditions.device):
        raise BadValue(
            f"the case was found on {conditions.device}, which is not available here. Pass --device cpu "
            '(device="cpu"), or give its case file to `ulpcheck judge`, which judges the saved output'
        )
    devices.available(conditions.device)
    isolate = conditions.isolate or must_isolate(bound, conditions.device)
    with (
        devices.flags_of(conditions.contract, conditions.device),
        Examiner(bound, replace(conditions, isolate=isolate)) as ready,
    ):
        yield ready


def kernel_for(recording: Recording, kernel: Callable[..., Any] | None) -> Kernel:
    """With no `kernel`, that one of torch's that the case was found with, or else the first."""
    case, conditions = recording.case, recording.conditions
    own = case.operator.reference(conditions.reference)
    bound = bind(case.operator, own) if kernel is None else _bound(recording, kernel)
    if reason := bound.cannot_take(case, () if bound.reference else conditions.fixed):
        raise BadType(f"this kernel cannot replay the case: {reason}")
    return bound


def examined(examiner: Examiner, case: Case) -> list[Judgement]:
    judgements = examiner.examine(case)
    if not judgements[-1].outcome.has_gradient:
        raise BadType("this kernel cannot replay the case's backward pass: its output has no gradient")
    return judgements


def moved(conditions: Conditions, device: str | torch.device | None) -> Conditions:
    if device is None:
        return conditions
    place, contract = devices.named(device), conditions.contract
    if place.type != conditions.device.partition(":")[0]:
        contract = devices.resolved(devices.unresolved(contract), place)
    return replace(conditions, device=str(place), contract=contract)


def _bound(recording: Recording, kernel: Callable[..., Any]) -> Kernel:
    """The first kernel's `vary` is of no concern to another, which may not take those keywords."""
    try:
        return bind(recording.case.operator, kernel, recording.conditions.vary)
    except TypeError:
        return bind(recording.case.operator, kernel)


def rejudged(recording: Recording, contract: Contract | None = None) -> Judgement:
    """A case file's saved output, judged with no kernel and no device."""
    if recording.outcome is None:
        raise BadValue("this holds no output to judge, only the inputs; use `ulpcheck replay`")
    own = recording.conditions.contract
    contract = contract or own
    # What the device decided then, it still decides.
    switches = {name: getattr(own, name) for name, value in vars(contract).items() if value is None}
    return judge(recording.case, recording.outcome, contract.replace(name=contract.name, **switches))
