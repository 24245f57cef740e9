"""What a failure depends on: the same case again, with one thing changed."""

import math
from collections.abc import Callable, Collection, Iterator, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np

from ulpcheck.oracles.contracts import STANDARD, Contract
from ulpcheck.oracles.formats import FLOATS, TF32, Array
from ulpcheck.props.cases.case import Case
from ulpcheck.props.cases.operator import base_name
from ulpcheck.props.cases.plan import Space, redraw
from ulpcheck.props.cases.states import IN_A_ROW, OVERLAPPING, USUAL
from ulpcheck.props.kernel.autotuning import kernel_of
from ulpcheck.props.kernel.outcome import Conditions
from ulpcheck.props.kernel.problems import ONE_AT_A_TIME, ONE_BACKWARD
from ulpcheck.props.kernel.signature import bind
from ulpcheck.props.process import worker
from ulpcheck.props.search.evidence import Record, Traits, is_spelt, plain_error
from ulpcheck.props.search.examiner import Examiner
from ulpcheck.props.verdicts import harm
from ulpcheck.props.verdicts.judge import Judgement, judge, still_fails
from ulpcheck.props.verdicts.typical import GROSS
from ulpcheck.props.verdicts.verdict import EXTREME, PRECISION

# Arithmetic that would be far noisier than the kernel covers its error, but is not its cause. So the kernel
# must have this share of the simulated error, and in the usual plain case this share of one such rounding.
_AS_NOISY, _OF_A_ROUNDING = 1 / 5, 1 / 8
_OTHER_CONFIGS = 3  # of each kernel, that are tried as a cure
_TRIALS = "name what the kernel adds to in reset_to_zero=, and what it overwrites in restore_value="

Cases = Sequence[Judgement]


class ContractHint(str):
    """A hint that a looser contract would pass the kernel."""

    rounds_its_steps = False
    is_eager = False


def passes_when(
    examiner: Examiner,
    cases: Cases,
    relatives: Cases = (),
    failing: Sequence[Record] = (),
    every: Sequence[Traits] = (),
) -> list[str]:
    """Each hint cures all the `cases`, the worst of which is first. No wider contract fails the `relatives`.

    `failing` stands for all the cases like them, and `every` for all of the run's.
    """
    if cases[0].case.state != USUAL:
        last = cases[-1:]
        return [*_state(examiner, *last), *_layouts(examiner, last), *_configs(examiner, last)]
    usual_error = plain_error(failing, every) if failing else 1
    measured = list(_by_measurement(examiner, [*cases, *relatives]))
    causes = [
        *(measured or _assumptions(examiner, cases, relatives, usual_error)),
        *_by_summing(examiner, cases[-1]),
        *_stages(examiner, cases[-1]),
        *_layouts(examiner, cases),
        *_configs(examiner, cases),
        *_nonfinite(examiner, cases),
        *_built_in(examiner, [*cases, *relatives]),
    ]
    causes = causes or [*_overwrites(examiner, cases[-1]), *_options(examiner, cases, failing)]
    if cases[0].outcome.exception and not (causes or examiner.kernel.reference) and len(failing) < len(every):
        return ["the case is left out (if the kernel is not meant for it, pin shape= or raise Unsupported)"]
    return causes


def trigger_of(examiner: Examiner, judgement: Judgement) -> str:
    if judgement.case.state != USUAL:
        return "state"
    if not judgement.case.strided or judgement.is_only_atypical:
        return ""
    plain = judge(case := _contiguous(judgement.case), examiner.run(case), judgement.contract, confirm=False)
    examiner.meter.work += plain.work
    is_milder = not plain.problems or harm.of(plain).rank == PRECISION != harm.of(judgement).rank
    return "layout" if is_milder else ""


def _is_cured(examiner: Examiner, cases: Cases, change: Callable[[Case], Case]) -> bool:
    """The kernel gets each changed case right, and one at least is a pass."""
    verdicts = set()
    for each in cases:
        verdicts.add(examiner.screen(change(each.case)).verdict)
        if "fail" in verdicts:
            return False
    return "pass" in verdicts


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
    if judgement.case.refilled:
        steady = judgement.case.in_state(replace(judgement.case.state, differing=()))
        if examiner.screen(steady).verdict == "pass":
            yield "the parameters stay as they are between calls (if they always do, freeze the reference's)"
    if examiner.screen(usual).verdict == "pass":
        remedy = ONE_AT_A_TIME if order in OVERLAPPING else ONE_BACKWARD if order == "again" else None
        remedy = remedy or (_TRIALS if judgement.case.state.tuning else None)
        words = "it is the module's first call" if order == IN_A_ROW else "it is called in the usual way"
        yield words + (f" ({remedy})" if remedy else "")


def _by_summing(examiner: Examiner, judgement: Judgement) -> Iterator[str]:
    """Each rank may hold only its own part of a gradient."""
    case = judgement.case
    wrong = [each.subject for each in judgement.problems if each.cause == "value"]
    if not (examiner.kernel.shared and wrong and all(case.direction(x) == "backward" for x in wrong)):
        return
    first = examiner.run(case)
    if not first.others or not all(set(wrong) <= each.outputs.keys() for each in (first, *first.others)):
        return
    sums = {
        name: sum(len(x.ranks) * x.outputs[name].astype(np.float64) for x in (first, *first.others))
        for name in wrong
    }
    outputs = first.outputs | {name: np.asarray(x, first.outputs[name].dtype) for name, x in sums.items()}
    if examiner.screen(case, replace(first, outputs=outputs, others=())).verdict == "pass":
        yield (
            f"{', '.join(wrong)} is summed over the ranks (every rank must give the whole gradient; if the "
            "kernel takes a slice of an input, take it with DTensor.from_local(x, mesh).redistribute(...))"
        )


def _stages(examiner: Examiner, judgement: Judgement) -> Iterator[str]:
    beginnings = list(judgement.case.operator.diagnosing.beginnings(judgement.case))
    for number, (name, case) in enumerate(beginnings, 1):
        if number == len(beginnings) or examiner.screen(case).problems:
            yield f"it stops before stage {number}, {name}, the first that breaks"
            return


def _contiguous(case: Case, only: str | None = None) -> Case:
    return replace(case, placements={n: x for n, x in case.placements.items() if only not in (None, n)})


def _layouts(examiner: Examiner, cases: Cases) -> Iterator[str]:
    if all(each.case.strided for each in cases) and _is_cured(examiner, cases, _contiguous):
        odd = [x for x in cases[0].case.strided[:8] if all(x in each.case.strided for each in cases)]
        alone = [name for name in odd if _is_cured(examiner, cases, partial(_contiguous, only=name))]
        yield from [f"{name} is contiguous" for name in alone] or ["every tensor is contiguous"]


def _configs(examiner: Examiner, cases: Cases) -> Iterator[str]:
    """This tells which of several autotuned kernels is the wrong one."""
    tuning, failing = cases[0].outcome.tuning, {name for each in cases for name in each.case.configs}

    def preferring(name: str, case: Case) -> Case:
        return case.with_configs([name, *case.configs])

    for kernel in dict.fromkeys(map(kernel_of, tuning.ran)):
        others = [name for name in tuning.offered if kernel_of(name) == kernel and name not in failing]
        # Neighbours in the list tend to differ only in their warps.
        for name in others[:: math.ceil(len(others) / _OTHER_CONFIGS) or 1]:
            if _is_cured(examiner, cases, partial(preferring, name)):
                yield f"the config is {name}"
                break


def _nonfinite(examiner: Examiner, cases: Cases) -> Iterator[str]:
    """Those that the user did not ask for: in a mask, in an operator's own cases, or in unwritten slots."""

    def is_cured(names: Collection[str], is_odd: Callable[[Array], Array], number: int) -> bool:
        def changed(case: Case) -> Case:
            odd = {name: each for name, each in case.tensors.items() if name in names}
            plain = {name: np.where(is_odd(x), np.full_like(x, number), x) for name, x in odd.items()}
            return replace(case, tensors=case.tensors | plain)

        have_any = (
            any(is_odd(x).any() for n, x in each.case.tensors.items() if n in names) for each in cases
        )
        return all(have_any) and _is_cured(examiner, cases, changed)

    first = cases[0].case
    yield from (f"{name} has no -inf" for name in first.inputs if is_cured([name], lambda x: x == -np.inf, 0))
    is_drawn = first.operator.sampling.nonfinite and first.has_nonfinite
    if is_drawn and is_cured(first.tensors, lambda x: ~np.isfinite(x), 1):
        yield "the input has no NaN or infinity (if the kernel is not meant for those, pass nonfinite=False)"
    if is_cured(first.unwritten, np.isnan, 0):
        names = ", ".join(first.unwritten)
        yield f"the slots of {names} that the reference never reads hold no NaN (0 times NaN is NaN)"


def _overwrites(examiner: Examiner, judgement: Judgement) -> Iterator[str]:
    """autograd refuses a write to an input before the write can be seen."""
    if not any("in-place operation" in each.message for each in judgement.problems):
        return
    for name in list(dict.fromkeys(map(base_name, judgement.case.tracked)))[:4]:
        mutates = (*examiner.conditions.mutates, name)
        with Examiner(
            examiner.kernel, replace(examiner.conditions, mutates=mutates), meter=examiner.meter
        ) as allowing:
            if _is_cured(allowing, [judgement], lambda case: case):
                yield f"it may overwrite {name} (pass mutates={list(mutates)!r})"


def _options(examiner: Examiner, cases: Cases, failing: Sequence[Record]) -> Iterator[str]:
    """An option with which the kernel raises. For a wrong value, another would only avoid the faulty path."""
    operator = cases[0].case.operator
    if not failing or not cases[0].outcome.exception:
        return
    for name in [x for x in operator.options if x not in (*examiner.conditions.fixed, *operator.required)]:
        default, own = operator.defaults[name], [each.traits["options"][name] for each in failing]
        neutral = [default] if default is not None or name not in examiner.kernel.always else []
        if isinstance(own[0], float) and name in examiner.kernel.arguments:
            neutral.append(0.0)
        for value in dict.fromkeys(neutral):
            if not any(is_spelt(each, value) for each in own) and _pass_with(examiner, cases, name, value):
                remedy = f"if the kernel is not meant for others, pass fixed={ {name: value}!r}"
                yield f"{name} is {value!r} ({remedy})"
                break


def _built_in(examiner: Examiner, cases: Cases) -> Iterator[str]:
    """An option that the kernel does not take is judged at its default, which may not be the kernel's own."""
    case = cases[0].case
    # The options say how coded results are read, and may be misstated.
    is_coded = case.operator.judging.decode is not None
    problems = [x for each in cases for x in each.outcome.problems if not (is_coded and x.cause == "dtype")]
    if problems or examiner.kernel.reference or case.operator.call:
        return
    stated = {
        *examiner.kernel.arguments,
        *examiner.kernel.bound,
        *(() if is_coded else examiner.conditions.fixed),
    }
    for name in [
        name for name, each in case.operator.options.items() if each.explains and name not in stated
    ]:
        values = [x for x in _other_values(case, name) if _pass_with(examiner, cases, name, x)]
        if values:  # small cases may not tell them apart
            listed = " or ".join(map(repr, values[:3]))
            yield f"{name} is {listed} (if the kernel has that built in, say so with fixed=)"


def _other_values(case: Case, option: str) -> list[Any]:
    """Those that the search would draw for an input of this rank."""
    name, first = next(iter(case.tensors.items()))
    pins = {base_name(name): (None,) * first.ndim}
    others = {each: value for each, value in case.options.items() if each != option}
    space = Space(case.operator, {"": first.dtype.name}, False, pins=pins, fixed=others, varied=[option])
    choices = draw.choices if (draw := redraw(space, {})) else {}
    choice = choices.get(f"{option} of all axes", choices.get(option))
    values = dict.fromkeys(choice.candidates if choice else ())
    return [each for each in values if each != case.options[option]]


def _pass_with(examiner: Examiner, cases: Cases, option: str, value: Any) -> bool:
    """Whether the cases pass with that value. A kernel that is not given it need not be called again."""
    is_unseen = option not in examiner.kernel.arguments and not cases[0].case.operator.judging.decode
    sees = False
    for judgement in cases:
        case = judgement.case
        # Then backward has not run, and the output's shape may change, which the upstream gradient has.
        has_stopped = judgement.mismatches or any(each.subject == "forward" for each in judgement.problems)
        tensors = case.inputs if has_stopped else case.tensors
        changed = replace(case, tensors=tensors, options=case.options | {option: value})
        try:
            if is_unseen and still_fails(judgement, changed, judgement.contract):
                return False
            other = examiner.screen(changed, judgement.outcome if is_unseen else None)
        except ValueError:  # it does not fit these tensors
            return False
        if other.problems:
            return False
        sees |= any(other.scores[x.subject].sees for x in judgement.problems if x.subject in other.scores)
        sees |= other.verdict == "pass"
    return sees


def _by_measurement(examiner: Examiner, cases: Cases) -> Iterator[str]:
    """What the operator's own experiment finds of the kernel's arithmetic, if that explains every case."""
    if any(problem.cause != "value" for each in cases for problem in each.problems):
        return
    deepest = max(cases, key=lambda each: max(score.depth for score in each.scores.values()))
    case, contract = deepest.case, deepest.contract
    for words, changes in case.operator.diagnosing.experiment(
        case, contract, lambda each: examiner.run(each).outputs
    ):
        if not any(_under(examiner, contract.replace(**changes), each).problems for each in cases):
            yield words


def _assumptions(examiner: Examiner, cases: Cases, relatives: Cases, usual_error: float) -> Iterator[str]:
    if any(problem.cause != "value" for each in cases for problem in each.problems):
        return
    if any(harm.of(each).pattern for each in [*cases, *relatives]):
        return
    atypical = [x.typical for each in cases for x in each.scores.values() if x.typical and x.typical.fails]
    if all(each.is_only_atypical for each in cases) and any(
        x.is_of_scale or x.whole.ratio <= 1 for x in atypical
    ):
        return  # other arithmetic scatters its errors, and over all the elements
    contract, storage = cases[0].contract, cases[0].case.storage.name
    directions = {each.case.direction(problem.subject) for each in cases for problem in each.problems}
    for meaning, (changes, noise) in _relaxations(storage).items():
        relaxed = contract.replace(name=contract.name, **changes)
        if relaxed == contract or usual_error < _OF_A_ROUNDING * noise:
            continue
        if _explains(examiner, relaxed, cases, bool(noise)) and not any(
            _under(examiner, relaxed, each).problems for each in relatives
        ):
            setting = ", ".join(f"{name}={value!r}" for name, value in changes.items())
            if storage in changes.values() and directions == {"backward"} and not examiner.kernel.reference:
                meaning += ", as autograd does if an input is upcast more than once"
            is_eager = changes == {"intermediates": storage} and contract.name == STANDARD.name
            subject = 'contract="eager", which has' if is_eager else "the contract has"
            hint = ContractHint(f"{subject} {setting} (behaves as if {meaning})")
            hint.is_eager, hint.rounds_its_steps = is_eager, "intermediates" in changes
            yield hint
            return


def _relaxations(storage: str) -> dict[str, tuple[dict[str, Any], float]]:
    """The narrowest first. Each has its changes, and the relative error that it makes on any values."""
    fast = {
        name: getattr(STANDARD, name) for name in ("exp_ulps_per_unit", "log_absolute_ulps", "divide_ulps")
    }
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
    wrong = {
        n: x
        for n, x in judgement.outcome.outputs.items()
        if n in judgement.scores and (judgement.scores[n].is_wrong or judgement.case.operator.judging.decode)
    }
    return examiner.screen(judgement.case, replace(judgement.outcome, outputs=wrong), contract, partial=True)


def _explains(examiner: Examiner, contract: Contract, cases: Cases, is_noisy: bool) -> bool:
    """No case fails under it, and it could still see a gross error: in the worst case, if that has one."""
    found = []
    for each in cases:
        if still_fails(each, each.case, contract):
            return False
        found.append(other := _under(examiner, contract, each))
        runs = [other.scores[n].typical for n, x in each.scores.items() if x.is_atypical]
        if other.problems or any(x.whole.found < _AS_NOISY for x in runs if x):
            return False
    sees = [all(score.resolution < GROSS for score in each.scores.values()) for each in found]
    if not _narrows(contract, cases[0]) and not is_noisy:  # a flushed subnormal is all of itself off
        return any(each.verdict == "pass" for each in found)
    rank, problem, *_ = harm.of(cases[0])
    if rank == EXTREME and (element := cases[0].scores[problem.subject].grossest):
        # Rounding may well be gross there. An overflow, which leaves no bound at all, is not explained.
        formula = cases[0].case.expected(contract)[problem.subject]
        return any(sees) and bool(np.isfinite(formula[element.position].evaluate().error))
    return any(sees) if rank == PRECISION else sees[0]


def _narrows(contract: Contract, judgement: Judgement) -> bool:
    formats = ("accumulator", "intermediates")
    return any(getattr(contract, name) != getattr(judgement.contract, name) for name in formats)
