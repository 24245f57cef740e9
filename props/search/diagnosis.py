"""What a failure depends on: the same case again, with one thing changed."""

from collections.abc import Iterator
from dataclasses import replace
from typing import Any

import numpy as np

from ulpcheck.oracles.contracts import STANDARD, Contract
from ulpcheck.props.cases.case import Case
from ulpcheck.props.cases.layouts import place
from ulpcheck.props.cases.operator import base_name
from ulpcheck.props.cases.plan import Space, resketch
from ulpcheck.props.cases.sizes import Unfit
from ulpcheck.props.cases.states import OVERLAPPING, USUAL
from ulpcheck.props.kernel.outcome import Conditions
from ulpcheck.props.kernel.problems import ONE_AT_A_TIME, ONE_BACKWARD
from ulpcheck.props.kernel.signature import bind
from ulpcheck.props.process import worker
from ulpcheck.props.search.examiner import Examiner
from ulpcheck.props.verdicts.judge import Judgement, judge

_AS_NOISY = 1 / 5


def passes_when(examiner: Examiner, judgement: Judgement) -> list[str]:
    if judgement.case.state != USUAL:
        return [*_state(examiner, judgement), *_layouts(examiner, judgement)]
    causes = [
        *_stages(examiner, judgement),
        *_layouts(examiner, judgement),
        *_masks(examiner, judgement),
        *_built_in(examiner, judgement),
        *_assumptions(examiner, judgement),
    ]
    has_raised = any(problem.cause == "exception" for problem in judgement.problems)
    if has_raised and not causes and not examiner.kernel.reference:
        return ["the case is left out (if the kernel is not meant for it, pin shape= or raise Unsupported)"]
    return causes


def torchs_verdict(examiner: Examiner, judgement: Judgement) -> str | None:
    """How torch's own kernel does on the case, if there is one that takes it."""
    case = judgement.case
    if examiner.kernel.reference or case.operator.call or not case.operator.references:
        return None
    kernel = bind(case.operator, None)
    if kernel.cannot_take(case):
        return None
    if judgement.outcome.broke_device and not examiner.conditions.isolate:
        return None
    can_crash = examiner.conditions.device.startswith("cuda") or any(
        each.isolate for each in case.operator.references
    )
    if can_crash and not worker.IS_AVAILABLE:
        return None
    timeout = max(examiner.conditions.timeout, Conditions.timeout)
    conditions = replace(
        examiner.conditions, isolate=examiner.conditions.isolate or can_crash, timeout=timeout
    )
    with Examiner(kernel, conditions) as torchs:
        verdict = judge(case, torchs.run(case), judgement.contract, confirm=False).verdict
    return {"pass": "passes", "fail": "fails too"}.get(verdict)


def _state(examiner: Examiner, judgement: Judgement) -> Iterator[str]:
    usual, order = judgement.case.in_state(USUAL), judgement.case.state.order
    if judge(usual, examiner.run(usual), judgement.contract, confirm=False).verdict == "pass":
        remedy = ONE_AT_A_TIME if order in OVERLAPPING else ONE_BACKWARD if order == "again" else None
        yield "it is called in the usual way" + (f" ({remedy})" if remedy else "")


def _stages(examiner: Examiner, judgement: Judgement) -> Iterator[str]:
    beginnings = list(judgement.case.operator.beginnings(judgement.case))
    for number, (name, case) in enumerate(beginnings, 1):
        if (
            number == len(beginnings)
            or judge(case, examiner.run(case), judgement.contract, confirm=False).problems
        ):
            yield f"it stops before stage {number}, {name}, the first that breaks"
            return


def _layouts(examiner: Examiner, judgement: Judgement) -> Iterator[str]:
    case = judgement.case
    odd = [
        name
        for name, array in case.tensors.items()
        if case.placement(name) != place("contiguous", array.shape)
    ]

    def passes(names: list[str]) -> bool:
        plain = replace(case, placements={n: each for n, each in case.placements.items() if n not in names})
        return judge(plain, examiner.run(plain), judgement.contract, confirm=False).verdict == "pass"

    if odd and passes(odd):
        alone = [name for name in odd[:8] if len(odd) == 1 or passes([name])]
        yield from [f"{name} is contiguous" for name in alone] or ["every tensor is contiguous"]


def _masks(examiner: Examiner, judgement: Judgement) -> Iterator[str]:
    case = judgement.case
    for name, array in case.inputs.items():
        if case.operator.tensors[base_name(name)].masks and (masked := array == -np.inf).any():
            unmasked = np.where(masked, np.zeros_like(array), array)
            finite = replace(case, tensors=case.tensors | {name: unmasked})
            if judge(finite, examiner.run(finite), judgement.contract, confirm=False).verdict == "pass":
                yield f"{name} has no -inf"


def _built_in(examiner: Examiner, judgement: Judgement) -> Iterator[str]:
    """An option that the kernel does not take is judged at its default, which may not be the kernel's own."""
    if judgement.outcome.problems or examiner.kernel.reference or judgement.case.operator.call:
        return
    stated = {*examiner.kernel.arguments, *examiner.kernel.bound, *examiner.conditions.fixed}
    for name in [name for name in judgement.case.options if name not in stated]:
        values = [each for each in _other_values(judgement.case, name) if _passes_with(judgement, name, each)]
        if values:  # a small case may not tell them apart
            listed = " or ".join(map(repr, values[:3]))
            yield f"{name} is {listed} (if the kernel has that built in, say so with fixed=)"


def _other_values(case: Case, option: str) -> list[Any]:
    """Those that the search would draw for an input of this rank."""
    name, first = next(iter(case.tensors.items()))
    pins = {base_name(name): (None,) * first.ndim}
    others = {each: value for each, value in case.options.items() if each != option}
    space = Space(case.operator, {"": first.dtype.name}, False, pins=pins, fixed=others, varied=[option])
    try:
        choices = resketch(space, {}).choices
    except Unfit:
        return []
    choice = choices.get(f"{option} of all axes", choices.get(option))
    values = dict.fromkeys(choice.candidates if choice else ())
    return [each for each in values if each != case.options[option]]


def _passes_with(judgement: Judgement, option: str, value: Any) -> bool:
    """The same result, judged with that value. Backward has not run if the output's shape was wrong."""
    case = judgement.case
    tensors = case.inputs if judgement.mismatches else case.tensors
    other = replace(case, tensors=tensors, options=case.options | {option: value})
    try:
        return judge(other, judgement.outcome, judgement.contract, confirm=False).verdict == "pass"
    except ValueError:  # it does not fit these tensors
        return False


def _assumptions(examiner: Examiner, judgement: Judgement) -> Iterator[str]:
    if any(problem.cause != "value" for problem in judgement.problems):
        return
    atypical = {name: s.typical for name, s in judgement.scores.items() if s.typical and s.typical.fails}
    if any(each.is_of_scale or each.whole.ratio <= 1 for each in atypical.values()):
        return  # other arithmetic scatters its errors, and over all the elements
    contract, storage = judgement.contract, judgement.case.storage.name
    narrow = {"float64": "float32", "float32": "float16"}.get(storage, storage)
    fast = ("exp_ulps_per_unit", "log_absolute_ulps", "divide_ulps")
    relaxations: dict[str, dict[str, Any]] = {
        "it flushes subnormals to zero": {"flush_to_zero": True},
        "it uses fast exp, log and divide": {name: getattr(STANDARD, name) for name in fast},
        "it rounds what it saves for backward": {"round_saved": True},
        "it rounds scalars to float32": {"float32_scalars": True},
        "it rounds logits before shifting them": {"shift_sensitive": True},
        "it sums in sequence": {"sum_depth": "any", "statistical_sums": False},
        "it rescales as it goes": {"online": True},
        "it multiplies in TF32": {"tf32_matmul": True, "tf32_convolution": True},
        f"it accumulates in {narrow}": {"accumulator": narrow},
        f"it rounds intermediates to {narrow}": {"intermediates": narrow},
        f"it computes wholly in {narrow}": {"accumulator": narrow, "intermediates": narrow},
    }
    directions = {judgement.case.direction(problem.subject) for problem in judgement.problems}
    may_be_autograd = directions == {"backward"} and not examiner.kernel.reference
    for meaning, changes in relaxations.items():
        relaxed = contract.replace(name=contract.name, **changes)
        if relaxed != contract and _explains(relaxed, judgement, list(atypical)):
            setting = ", ".join(f"{name}={value!r}" for name, value in changes.items())
            if storage in changes.values() and may_be_autograd:
                meaning += ", as autograd does if an input is upcast more than once"
            yield f"the contract has {setting} (behaves as if {meaning})"
            return


def _explains(contract: Contract, judgement: Judgement, atypical: list[str]) -> bool:
    """Arithmetic that would be far noisier than the kernel covers its error, but is not its cause."""
    outcome = judgement.outcome
    if atypical and judgement.is_only_atypical:  # the others would cost simulated runs too
        outcome = replace(outcome, outputs={name: outcome.outputs[name] for name in atypical})
    other = judge(judgement.case, outcome, contract, confirm=False, partial=bool(atypical))
    found = [other.scores[name].typical for name in atypical]
    return other.verdict == "pass" and all(each.whole.found > _AS_NOISY for each in found if each)
