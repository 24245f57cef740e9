"""What a failure depends on: the same cases again, with one thing changed."""

import math
from collections.abc import Callable, Collection, Iterator, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np

from ulpcheck.oracles.contracts import STANDARD, Contract
from ulpcheck.oracles.formats import FLOATS, TF32
from ulpcheck.props.cases.case import Case
from ulpcheck.props.cases.operator import base_name
from ulpcheck.props.cases.plan import Space, redraw
from ulpcheck.props.cases.states import IN_A_ROW, OVERLAPPING, USUAL
from ulpcheck.props.kernel.autotuning import kernel_of
from ulpcheck.props.kernel.problems import ONE_AT_A_TIME, ONE_BACKWARD
from ulpcheck.props.search.budget import Spent
from ulpcheck.props.search.examiner import Examiner
from ulpcheck.props.verdicts import harm
from ulpcheck.props.verdicts.judge import Judgement
from ulpcheck.props.verdicts.typical import GROSS
from ulpcheck.props.verdicts.verdict import EXTREME, PRECISION

# Arithmetic that would be far noisier than the kernel covers its error, but is not its cause. So the kernel
# must have this share of the simulated error, and in the usual plain case this share of one such rounding.
_AS_NOISY, _OF_A_ROUNDING = 1 / 5, 1 / 8
_OTHER_CONFIGS = 3  # of each kernel, that are tried as a cure
_TRIALS = "name what the kernel adds to in reset_to_zero=, and what it overwrites in restore_value="
UNDER_EAGER, IN_STEPS = 'contract="eager"', "intermediates="  # the words that tell such hints from others

Cases = Sequence[Judgement]
Change = Callable[[Case], Case]
Changes = dict[str, Change]  # by their words. Only the first that is a cure is named.


def passes_when(examiner: Examiner, cases: Cases, relatives: Cases = (), usual_error: float = 1) -> list[str]:
    """Each hint cures all the `cases`, the worst of which is first. No wider contract fails the `relatives`.

    `usual_error` is the kernel's relative error on plain values.
    """
    hints, both, smallest = list[str](), [*cases, *relatives], cases[-1]
    with suppress(Spent):
        if smallest.case.state != USUAL:
            return [*_cures(examiner, [smallest], _states(smallest.case))]
        if all(problem.cause == "value" for each in cases for problem in each.problems):
            hints += [*_by_measurement(examiner, both)] or _contracts(examiner, cases, relatives, usual_error)
        hints += _by_summing(examiner, smallest)
        hints += _cures(examiner, cases, _nonfinite(cases[0].case))
        hints += _built_in(examiner, both)
    return hints


def trigger_of(examiner: Examiner, judgement: Judgement) -> str:
    if judgement.case.state != USUAL:
        return "state"
    if not judgement.case.strided or judgement.is_only_atypical:
        return ""
    plain = examiner.judge(_contiguous(judgement.case))
    is_milder = not plain.problems or harm.of(plain).rank == PRECISION != harm.of(judgement).rank
    return "layout" if is_milder else ""


def _cures(examiner: Examiner, cases: Cases, others: Changes) -> Iterator[str]:
    """Among those `others`, among the layouts, and among each autotuned kernel's configs."""
    for changes in [others, _layouts(cases[0].case), *_configs(cases)]:
        for words, change in changes.items():
            if _is_cured(examiner, cases, change):
                yield words
                break


def _is_cured(examiner: Examiner, cases: Cases, change: Change) -> bool:
    """The kernel gets each changed case right, and in one at least its error would still have shown."""
    is_seen = False
    for each in cases:
        if (other := examiner.screen(change(each.case))).problems:
            return False
        were_wrong = [other.scores[x.subject] for x in each.problems if x.subject in other.scores]
        is_seen |= other.verdict == "pass" or any(score.sees for score in were_wrong)
    return is_seen


def _states(case: Case) -> Changes:
    state, changes = case.state, Changes()
    if case.refilled:
        words = "the parameters stay as they are between calls (if they always do, freeze the reference's)"
        changes[words] = partial(Case.in_state, state=replace(state, differing=()))
    remedies = dict.fromkeys(OVERLAPPING, ONE_AT_A_TIME) | {"again": ONE_BACKWARD}
    remedy = remedies.get(state.order, _TRIALS if state.tuning else None)
    words = "it is the module's first call" if state.order == IN_A_ROW else "it is called in the usual way"
    return changes | {f"{words} ({remedy})" if remedy else words: partial(Case.in_state, state=USUAL)}


def _contiguous(case: Case, only: str | None = None) -> Case:
    return replace(case, placements={n: x for n, x in case.placements.items() if only not in (None, n)})


def _layouts(case: Case) -> Changes:
    alone: Changes = {f"{name} is contiguous": partial(_contiguous, only=name) for name in case.strided[:8]}
    return alone | {"every tensor is contiguous": _contiguous} if case.strided[1:] else alone


def _configs(cases: Cases) -> Iterator[Changes]:
    """These tell which of several autotuned kernels is the wrong one."""
    tuning, failing = cases[0].outcome.tuning, {name for each in cases for name in each.case.configs}

    def preferring(name: str, case: Case) -> Case:
        return case.with_configs([name, *case.configs])

    for kernel in dict.fromkeys(map(kernel_of, tuning.ran)):
        others = [name for name in tuning.offered if kernel_of(name) == kernel and name not in failing]
        step = math.ceil(len(others) / _OTHER_CONFIGS) or 1  # neighbours tend to differ only in their warps
        yield {f"the config is {name}": partial(preferring, name) for name in others[::step]}


def _nonfinite(case: Case) -> Changes:
    """Those that the user did not ask for: in a mask, in an operator's own cases, or in unwritten slots."""
    changes = Changes()
    if case.unwritten:
        words = f"the slots of {', '.join(case.unwritten)} that the reference never reads hold no NaN"
        changes[f"{words} (0 times NaN is NaN)"] = partial(_finite, case.unwritten)
    if case.operator.sampling.nonfinite and case.has_nonfinite:
        remedy = "if the kernel is not meant for those, pass nonfinite=False"
        changes[f"the input has no NaN or infinity ({remedy})"] = partial(_finite, case.tensors)
    masked = [name for name, each in case.inputs.items() if (each == -np.inf).any() and (each < np.inf).all()]
    return changes | {f"{name} has no -inf": partial(_finite, [name]) for name in masked}


def _finite(names: Collection[str], case: Case) -> Case:
    plain = {n: np.where(np.isfinite(x), x, np.ones_like(x)) for n, x in case.tensors.items() if n in names}
    return replace(case, tensors=case.tensors | plain)


def _by_summing(examiner: Examiner, judgement: Judgement) -> Iterator[str]:
    """Each rank may hold only its own part of a gradient."""
    case, wrong = judgement.case, [each.subject for each in judgement.problems if each.cause == "value"]
    if not (examiner.kernel.shared and wrong and all(case.direction(x) == "backward" for x in wrong)):
        return
    first = examiner.run(case)
    ranks, outputs = [first, *first.others], dict(first.outputs)
    if not first.others or not all(set(wrong) <= each.outputs.keys() for each in ranks):
        return
    for name in wrong:
        total = sum(len(each.ranks) * each.outputs[name].astype(np.float64) for each in ranks)
        outputs[name] = np.asarray(total, outputs[name].dtype)
    if examiner.screen(case, replace(first, outputs=outputs, others=())).verdict == "pass":
        yield (
            f"{', '.join(wrong)} is summed over the ranks (every rank must give the whole gradient; if the "
            "kernel takes a slice of an input, take it with DTensor.from_local(x, mesh).redistribute(...))"
        )


def by_stages(examiner: Examiner, case: Case) -> Iterator[str]:
    """For the case that is shown, since shrinking renumbers the stages."""
    beginnings = list(case.operator.beginnings(case))
    for number, (name, beginning) in enumerate(beginnings, 1):
        if number == len(beginnings) or examiner.judge(beginning).problems:
            yield f"it stops before stage {number}, {name}, the first that breaks"
            return


def _built_in(examiner: Examiner, cases: Cases) -> Iterator[str]:
    """An option that the kernel does not take is judged at its default, which may not be the kernel's own."""
    case, kernel = cases[0].case, examiner.kernel
    # The options say how coded results are read, and may be misstated.
    is_coded = case.operator.judging.decode is not None
    problems = [x for each in cases for x in each.outcome.problems if not (is_coded and x.cause == "dtype")]
    if problems or kernel.reference or case.operator.call:
        return
    stated = {*kernel.arguments, *kernel.bound, *(() if is_coded else examiner.conditions.fixed)}
    unstated = [name for name, each in case.operator.options.items() if each.explains and name not in stated]
    for name in unstated:
        if values := _curing_values(examiner, cases, name):
            listed = " or ".join(map(repr, values[:3]))  # small cases may not tell them apart
            yield f"{name} is {listed} (if the kernel has that built in, say so with fixed=)"


def _drawn_values(case: Case, option: str) -> Sequence[Any]:
    """Those that the search would draw for an input of this rank."""
    name, first = next(iter(case.tensors.items()))
    pins = {base_name(name): (None,) * first.ndim}
    others = {each: value for each, value in case.options.items() if each != option}
    space = Space(case.operator, {"": first.dtype.name}, False, pins=pins, fixed=others, varied=[option])
    choices = draw.choices if (draw := redraw(space, {})) else {}
    choice = choices.get(f"{option} of all axes", choices.get(option))
    return choice.candidates if choice else ()


def _curing_values(examiner: Examiner, cases: Cases, option: str) -> list[Any]:
    worst, found, values = cases[0], [], _drawn_values(cases[0].case, option)
    # Then backward has not run, and the output's shape may change, which the upstream gradient has.
    has_stopped = worst.mismatches or any(each.subject == "forward" for each in worst.problems)

    def having(value: Any, case: Case) -> Case:
        tensors = case.inputs if has_stopped else case.tensors
        return replace(case, tensors=tensors, options=case.options | {option: value})

    for value in dict.fromkeys(each for each in values if each != worst.case.options[option]):
        with suppress(ValueError):  # it does not fit these tensors
            if _is_cured(examiner, cases, partial(having, value)):
                found.append(value)
    return found


def _by_measurement(examiner: Examiner, cases: Cases) -> Iterator[str]:
    """What the operator's own experiment finds of the kernel's arithmetic, if that explains every case."""
    deepest = max(cases, key=lambda each: max(score.depth for score in each.scores.values()))
    experiment, contract = deepest.case.operator.experiment, deepest.contract
    for words, changes in experiment(deepest.case, contract, lambda each: examiner.run(each).outputs):
        if not any(_under(examiner, contract.replace(**changes), each).problems for each in cases):
            yield words


def _contracts(examiner: Examiner, cases: Cases, relatives: Cases, usual_error: float) -> list[str]:
    """The narrowest change of the contract that explains the cases."""
    if any(harm.of(each).pattern for each in [*cases, *relatives]):
        return []
    atypical = [x.typical for each in cases for x in each.scores.values() if x.typical and x.typical.fails]
    is_systematic = any(each.is_of_scale or each.whole.ratio <= 1 for each in atypical)
    if is_systematic and all(each.is_only_atypical for each in cases):
        return []  # other arithmetic scatters its errors, and over all the elements
    contract, storage = cases[0].contract, cases[0].case.storage.name
    directions = {each.case.direction(problem.subject) for each in cases for problem in each.problems}
    # A CPU has no TF32 or tanh.approx, and beside half precision their noise would cover any slight excess.
    finest = FLOATS[storage].unit if examiner.conditions.device == "cpu" else 0
    for meaning, (changes, noise) in _relaxations(storage).items():
        relaxed = contract.replace(name=contract.name, **changes)
        if relaxed == contract or usual_error < _OF_A_ROUNDING * noise or 0 < noise <= finest:
            continue
        is_coarse = bool(noise) or storage in changes.values()
        relatives_fail = (_under(examiner, relaxed, each).problems for each in relatives)
        if _explains(examiner, relaxed, cases, is_coarse) and not any(relatives_fail):
            setting = ", ".join(f"{name}={value!r}" for name, value in changes.items())
            if storage in changes.values() and directions == {"backward"} and not examiner.kernel.reference:
                meaning += ", as autograd does if an input is upcast more than once"
            is_eager = changes == {"intermediates": storage} and contract.name == STANDARD.name
            subject = f"{UNDER_EAGER}, which has" if is_eager else "the contract has"
            return [f"{subject} {setting} (behaves as if {meaning})"]
    return []


def _relaxations(storage: str) -> dict[str, tuple[dict[str, Any], float]]:
    """The narrowest first. Each has its changes, and the relative error that it makes on any values."""
    fast = {x: getattr(STANDARD, x) for x in ("exp_ulps_per_unit", "log_absolute_ulps", "divide_ulps")}
    found: dict[str, tuple[dict[str, Any], float]] = {
        "it flushes subnormals to zero": ({"flush_to_zero": True}, 0),
        "it uses fast exp, log and divide": (fast, 0),
        "it rounds what it saves for backward": ({"round_saved": True}, 0),
        "it rounds scalars to float32": ({"float32_scalars": True}, 0),
        "it rounds logits before shifting them": ({"shift_sensitive": True}, 0),
        "it sums in sequence": ({"sum_depth": "any", "statistical_sums": False}, 0),
        "it rescales as it goes": ({"online": True}, 0),
        "it multiplies in TF32": ({"tf32_matmul": True, "tf32_convolution": True}, TF32.unit),
        "it uses tanh.approx, which nvcc's --use_fast_math selects": ({"special_ulps": 4096}, TF32.unit),
    }
    for narrow in {"float64": ["float32"], "float32": ["float16", "bfloat16"]}.get(storage, [storage]):
        # A half-precision kernel may well be right on all but long sums.
        noise = FLOATS[narrow].unit * (narrow != storage)
        found |= {
            f"it rounds each step to {narrow}": ({"intermediates": narrow}, noise),
            f"it accumulates in {narrow}": ({"accumulator": narrow}, noise),
            f"it computes wholly in {narrow}": ({"accumulator": narrow, "intermediates": narrow}, noise),
        }
    return found


def _under(examiner: Examiner, contract: Contract, judgement: Judgement) -> Judgement:
    """Only what was wrong, since the other outputs would cost simulated runs. Codes need their scales."""
    is_coded, outputs = judgement.case.operator.judging.decode, judgement.outcome.outputs
    wrong = {name: outputs[name] for name, score in judgement.scores.items() if score.is_wrong or is_coded}
    outcome = replace(judgement.outcome, outputs=wrong)
    return examiner.screen(judgement.case, outcome, contract=contract, partial=True)


def _explains(examiner: Examiner, contract: Contract, cases: Cases, is_coarse: bool) -> bool:
    """No case fails under it, and it could still see a gross error: in the worst case, if that has one."""
    found = []
    for each in cases:
        found.append(other := _under(examiner, contract, each))
        runs = [other.scores[n].typical for n, x in each.scores.items() if x.is_atypical]
        if other.problems or any(x.whole.found < _AS_NOISY for x in runs if x):
            return False
    if not is_coarse:  # a flushed subnormal is all of itself off
        return any(each.verdict == "pass" for each in found)
    sees = [all(score.resolution < GROSS for score in each.scores.values()) for each in found]
    rank, problem, *_ = harm.of(cases[0])
    if rank == EXTREME and (element := cases[0].scores[problem.subject].grossest):
        # Rounding may well be gross there. An overflow, which leaves no bound at all, is not explained.
        formula = cases[0].case.expected(contract)[problem.subject]
        return any(sees) and bool(np.isfinite(formula[element.position].evaluate().error))
    return any(sees) if rank == PRECISION else sees[0]
