"""verify, check, cases, judge and replay."""

import functools
import os
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from time import monotonic
from typing import Any, cast

import torch
from hypothesis.strategies import SearchStrategy

from ulpcheck import settings
from ulpcheck.errors import BadType, BadValue, warn
from ulpcheck.oracles.contracts import Contract
from ulpcheck.props import references
from ulpcheck.props.cases.operator import Operator
from ulpcheck.props.huge.records import is_huge
from ulpcheck.props.process import worker
from ulpcheck.props.search.budget import Budget
from ulpcheck.props.tracing.algorithms import Either
from ulpcheck.report.model import Failure, Inconclusive, Judgement, Report
from ulpcheck.runs import corpus, drawing, progress, running
from ulpcheck.runs.drawing import DrawnCase
from ulpcheck.runs.jobs import Job, jobs, keywords_among
from ulpcheck.tools import together
from ulpcheck.tools.judge import judged, unchecked
from ulpcheck.tools.large import large as large
from ulpcheck.tools.large import replayed as replayed_huge
from ulpcheck.tools.replay import replayed

# An operator's name, a formula, or a reference.
Subject = str | Operator | references.Unbound | Callable[..., Any]
Sizes = Sequence[int | range | None] | str


def verify(
    operator: Subject,
    kernel: Callable[..., Any] | None = None,
    *,
    example: Any = None,
    dtype: Any = None,
    device: str | torch.device | None = None,
    contract: str | Contract = "standard",
    backward: bool | Sequence[str] | None = None,
    layouts: str | Sequence[str] = "any",
    shape: Sizes | Mapping[str, Sizes] | None = None,
    values: Mapping[str, tuple[float | None, float | None] | str] | None = None,
    nonfinite: bool | None = None,
    fixed: Mapping[str, Any] | None = None,
    vary: Sequence[str] = (),
    mutates: Sequence[str] = (),
    masks: Callable[..., Any] | None = None,
    examples: int | None = None,
    seed: int | None = None,
    isolate: bool = False,
    timeout: float = 60,
    time: float | None = None,
    group: Any = None,
) -> Report:
    """Searches for an input on which `kernel` is further from the exact result than rounding explains.

    Args:
        operator: a reference, which is any PyTorch function or module; or a name such as "softmax".
        kernel: is called as a reference is. For a named operator it takes the required arguments by position,
            and an optional one is passed and varied only if its signature names it. None checks torch's own.
        example: a reference's arguments, as a tuple or as a dict by name; or a Hypothesis strategy of those.
        dtype: one, several, or a mapping from argument and output names. Else the example's, or float32.
        device: any torch device. By default the example's, or the CPU.
        contract: "strict", "standard", "eager", "loose", a GPU's name such as "hopper", or a Contract.
        backward: whether to judge gradients too, or the names of the inputs that get one. By default, all.
        layouts: "any", "contiguous", or a list of layout names.
        shape: the first tensor's sizes, each a number, a range or None; or a mapping from tensor names.
            "example" keeps the example's.
        values: for an argument, a closed range such as (0, 1) or (None, 0); or "example" to keep its values.
        nonfinite: also draws NaN and infinities, which must not vanish. By default, if the example holds one,
            and in any input that the reference tests for NaN.
        fixed: arguments and conventions that do not vary.
        vary: optional arguments to pass by keyword, for a signature that cannot name them. "out" is a
            buffer for the output, in any layout or aliasing an input.
        mutates: inputs that the kernel may overwrite; "output" if backward may overwrite that; "workspace"
            if it serves one call at a time, with one backward.
        masks: for a reference with dropout, a function of the kernel's arguments that gives each dropout's
            mask after the same seed. It is needed only where no result shows each bit.
        examples: how many cases to draw, after the boundary cases. By default 20, if they are not costly.
        seed: decides the drawn cases. Where this or `examples` is left out, the project's settings,
            ULPCHECK_SEED and pytest's options may give it. Otherwise it is 0.
        isolate: calls the kernel in a worker process, which may crash or hang.
        timeout: the seconds after which an isolated call, or a rank, counts as hung.
        time: the seconds for all of it, shrinking and hints too. A step that has begun is finished, and
            the report says what was left out.
        group: a process group, on every rank of which this call is made. All get the same cases and verdict.

    Raises:
        Failure: the kernel is wrong.
        Inconclusive: no error could have been seen, in some result.

    A pass that left something unchecked says so in an `UncheckedWarning`.
    """
    __tracebackhide__ = True
    plan = functools.partial(jobs, references.find(operator), kernel, **keywords_among(locals()))
    count, end = settings.chosen_examples(examples), monotonic() + settings.chosen_time(time)

    def run(planned: Sequence[Job], seed: int) -> Report:
        return searched(planned, Budget(count, seconds=end - monotonic()), seed)

    return concluded(together.verified(group, plan, run, seed, examples))


def searched(planned: Sequence[Job], budget: Budget, seed: int) -> Report:
    """Each job has the budget, but they share its time."""
    end, test, runs = monotonic() + budget.seconds, settings.test, []
    if test and test.replay:
        return _replayed(planned, test.replay, seed)
    with progress.of_verify(planned, budget, seed) as shown, worker.shared():
        for done, job in enumerate(planned):
            shown.title = f"{job.space.operator.name}, {job.dtype}"
            share = replace(budget, seconds=(end - monotonic()) / (len(planned) - done))
            first = corpus.still_fitting(job.space, test.saved if test else [])
            runs.append(running.run(job, share, seed, first, shown.advance, shown.on_failure))
    return Report.of(seed, runs)


def _replayed(planned: Sequence[Job], case: str, seed: int) -> Report:
    """Under --ulpcheck-replay. A job that the case is not of has no run."""
    runs = [running.rerun(job, each, seed) for job in planned for each in corpus.fitting(job.space, [case])]
    return Report.of(seed, runs)


def concluded(report: Report) -> Report:
    """Raises unless it passes, and warns at the line that called the caller."""
    __tracebackhide__ = True
    if settings.test:
        settings.test.reports.append(report)
    if report.runs and report.verdict != "pass":
        raise Failure(report) if report.failures else Inconclusive(report)
    for run in report.runs[:1]:
        warn(run.operator, report.warnings, 2)
    return report


def check(
    reference: Callable[..., Any],
    kernel: Callable[..., Any],
    *,
    example: Any,
    dtype: Any = None,
    device: str | torch.device | None = None,
    contract: str | Contract = "standard",
    backward: bool | Sequence[str] | None = None,
    fixed: Mapping[str, Any] | None = None,
    mutates: Sequence[str] = (),
    masks: Callable[..., Any] | None = None,
    group: Any = None,
    seed: int | None = None,
    isolate: bool = False,
    timeout: float = 60,
) -> Report:
    """Judges `kernel` on the example alone, forward and backward, in the place of an `assert_close`.

    It takes its keywords, raises and warns as `verify` does. `seed` decides the upstream gradients.
    """
    __tracebackhide__ = True
    if not isinstance(found := references.find(reference), references.Unbound):
        raise BadType(f"check needs a reference that it can call; for {found.name}, use verify or judge")
    if isinstance(example, SearchStrategy):
        raise BadType("check takes one example; for a strategy of them, use verify")
    plan = functools.partial(
        jobs, found, kernel, is_searched=False, is_alone=True, **keywords_among(locals())
    )

    def run(planned: Sequence[Job], seed: int) -> Report:
        if settings.test and settings.test.replay:
            return _replayed(planned, settings.test.replay, seed)
        return Report.of(seed, [running.example_alone(job, seed) for job in planned])

    return concluded(together.verified(group, plan, run, seed))


def either(reference: Callable[..., Any], *algorithms: Callable[..., Any]) -> Callable[..., Any]:
    """A reference that also admits the rounding errors of other algorithms for the same result.

        ulpcheck.verify(ulpcheck.either(recurrence, in_chunks), kernel, example=(q, k, v))

    Each is a plain function that takes the reference's arguments. Calling the result calls `reference`.
    """
    return Either(reference, *algorithms)


def cases(operator: Subject, **keywords: Any) -> SearchStrategy[DrawnCase]:
    """A Hypothesis strategy for the cases that `verify` draws: their sizes, values, options and layouts.

        @hypothesis.given(ulpcheck.cases("softmax", dtype="bfloat16"))
        def test_softmax(case):
            case.check(my_softmax)

    The keywords are `verify`'s, but for `examples` and `seed`. An optional argument keeps its default unless
    `vary` or `fixed` names it. A case has its `arguments` by name, and `check` raises `Failure`.
    """
    return drawing.strategy(references.find(operator), keywords)


def judge(
    operator: Subject,
    inputs: Mapping[str, Any],
    outputs: Mapping[str, Any],
    *,
    contract: str | Contract = "standard",
    oracle: str = "auto",
) -> Judgement:
    """Judges one given result, from torch tensors or numpy arrays, with no search and no kernel.

    For gradients, add "grad_output" to `inputs`, and "grad_input" and the like to `outputs`.
    `oracle="mpmath"` skips the screen, and takes some microseconds for each operation on each element.
    """
    if oracle not in ("auto", "mpmath"):
        raise BadValue(f'unknown oracle {oracle!r}; use "auto" or "mpmath"')
    found = judged(references.find(operator), inputs, outputs, Contract.named(contract), oracle == "auto")
    warn(found.case.operator.name, [] if found.problems else list(unchecked(found)), 1)
    return Judgement.of(found)


def replay(
    token_or_path: str | os.PathLike[str],
    kernel: Callable[..., Any] | None = None,
    *,
    device: str | torch.device | None = None,
    operator: Subject | None = None,
    group: Any = None,
) -> Judgement:
    """Runs a failure's case again, on `kernel` or else on torch's own, under the contract that it had.

    `device` takes the place of the one on which the case was found. `operator` is for a case of a reference
    or a formula, unless this process has checked it. `group` is as for `verify`.
    """
    if is_huge(token_or_path):
        return cast(Judgement, replayed_huge(token_or_path, kernel, device))  # it has a verdict and a ratio
    opened = functools.partial(
        corpus.opened, token_or_path, None if operator is None else references.find(operator)
    )
    if group is not None:
        return Judgement.of(together.replayed(group, opened, kernel, device))
    return Judgement.of(replayed(opened(), kernel, device))
