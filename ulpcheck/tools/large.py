"""`large`: huge cases planned against the memory there is, and run one at a time in workers."""

import math
import os
import sys
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import torch

from ulpcheck import settings
from ulpcheck.errors import BadType, BadValue, warn
from ulpcheck.oracles.contracts import Contract
from ulpcheck.props import operators
from ulpcheck.props.cases.operator import Operator, Reference, plain
from ulpcheck.props.huge import budget, records
from ulpcheck.props.huge.case import HugeRecipe, build, plan_of
from ulpcheck.props.huge.trial import Phase, Trial
from ulpcheck.props.huge.verdicts import Result
from ulpcheck.props.kernel import devices
from ulpcheck.props.process.worker import Died, Worker, progress, shared
from ulpcheck.props.search.search import Sample
from ulpcheck.props.verdicts.known import KnownFault
from ulpcheck.props.verdicts.verdict import ACCEPTED, UNJUDGED
from ulpcheck.report.large import LargeReport
from ulpcheck.report.model import Failure, Inconclusive
from ulpcheck.report.results import Run
from ulpcheck.runs.findings import huge_finding
from ulpcheck.runs.jobs import Job, jobs, keywords_among
from ulpcheck.runs.progress import Progress
from ulpcheck.runs.running import blank, known

DTYPES = ("float32", "float16", "bfloat16")
TIMEOUT = 3600.0
Planned = tuple[Job, HugeRecipe]


def large(
    operator: str,
    kernel: Callable[..., Any] | None = None,
    *,
    dtype: Any = DTYPES,
    device: str | torch.device = "cpu",
    contract: str | Contract = "standard",
    backward: bool | None = None,
    layouts: str | Sequence[str] = "any",
    shape: Sequence[int] | None = None,
    fixed: Mapping[str, Any] | None = None,
    vary: Sequence[str] = (),
    mutates: Sequence[str] = (),
    max_memory: str | int | None = None,
    seed: int | None = None,
    timeout: float = TIMEOUT,
) -> LargeReport:
    """Judges every element that `kernel` gives for tensors past 2^31 and 2^32 elements.

    The keywords are `verify`'s, but for these.

    Args:
        shape: the first tensor's sizes, all of them, in place of the operator's own huge shapes.
        max_memory: bytes, or a size such as "20GiB". No more is used than the device has free, either.
        timeout: the seconds after which a call counts as hung. Every case runs in a worker.

    Raises:
        Failure: the kernel is wrong.
        Inconclusive: no case fits in memory, or no error could have been seen.
    """
    __tracebackhide__ = True
    planned = plan(operator, kernel, seed=settings.chosen_seed(seed), **keywords_among(locals()))
    report = run(planned, max_memory)
    if report.is_cut_short:
        raise KeyboardInterrupt(str(report))
    if report.verdict != "pass":
        raise Failure(report) if report.failures else Inconclusive(report)
    warn(operator, report.warnings, 1)
    return report


def plan(name: str, kernel: Any, shape: Any, seed: int, wrap: int = 2**31, **keywords: Any) -> list[Planned]:
    """`wrap` is the reach of a signed offset. The other keywords are `verify`'s."""
    if callable(name) or ":" in str(name) or not (operator := operators.find(name)).sampling.huge:
        raise BadValue(f"only these have huge cases: {', '.join(operators.with_huge_cases())}; name one")
    if shape is not None:
        budget.check_shape(shape := plain(shape))
    planned = []
    for job in jobs(operator, torchs(operator) if kernel is None else kernel, **keywords):
        elements = budget.elements_for(job.space.dtypes[""], wrap)
        for each in [shape] if shape else plan_of(operator).shapes(elements):
            planned += [(job, recipe) for recipe in budget.recipes(job.space, job.kernel, each, seed)]
    if not planned:
        raise BadValue(f"no huge case of {name} fits the kernel's signature, layouts and fixed; allow more")
    return planned


def torchs(operator: Operator) -> Reference:
    return operator.reference(plan_of(operator).reference) or operator.references[0]


def run(
    planned: Sequence[Planned], max_memory: str | int | None = None, may_share: bool = True
) -> LargeReport:
    """Whatever is refused is said before anything runs. Ctrl-C keeps the results so far."""
    device, seed = torch.device(planned[0][0].conditions.device), planned[0][1].seed
    limit = sys.maxsize if max_memory is None else budget.parse_size(max_memory)
    print(f"ulpcheck: large, seed {seed}", flush=True)
    runs = {(recipe.operator, job.dtype): replace(blank(job), directions=[]) for job, recipe in planned}
    report, room = LargeReport.of(seed, list(runs.values())), min(limit, budget.free_memory(device))

    def hear(job: Job, recipe: HugeRecipe, event: Phase | Result) -> None:
        if isinstance(event, Phase):
            return shown.show(f"{Result(recipe, event.direction, '').label}: {event.activity}")
        report.results.append(event)
        record(runs[recipe.operator, job.dtype], job, event)
        reason = f": {event.message}" if event.verdict == "refused" else ""
        print(f"{event.label}: {event.verdict}{reason}", file=sys.stderr)

    ready = []
    for job, recipe in planned:
        is_torchs, shares = bool(job.kernel.reference), may_share and not job.conditions.mutates
        fitting, refusals = budget.fitted(job.space.operator, recipe, room, is_torchs, shares)
        ready += [(job, fitting)] if fitting else []
        for each in refusals:
            hear(job, recipe, each)
    try:
        with shared(), Progress(len(ready), "cases") as shown:
            for job, recipe in ready:
                _run_one(job, recipe, room, partial(hear, job, recipe))
                shown.advance()
    except KeyboardInterrupt:
        for each_run in report.runs:
            each_run.interrupted = True
    return report


def record(run: Run, job: Job, result: Result) -> None:
    """A direction has a row only once a case of it has been judged."""
    direction, verdict = result.direction, result.verdict
    if verdict == "fail":
        run.findings.append(huge_finding(job, result))
    elif verdict not in ACCEPTED:
        run.warnings.append(f"{result.label}: {verdict}: {result.message}".replace("\n", "\n  "))
        run.notes.append(run.warnings[-1])
    if verdict in UNJUDGED:
        if direction == "forward":
            run.skipped[verdict] = run.skipped.get(verdict, 0) + 1
        return
    run.cases += direction == "forward"
    run.directions = list(dict.fromkeys([*run.directions, direction]))
    sees, size, elements = verdict != "inconclusive", math.prod(result.recipe.shape), max(result.elements, 1)
    ratio = math.inf if math.isnan(result.ratio) else result.ratio
    resolution = result.resolution if verdict == "pass" else math.inf
    figures = (ratio, resolution, elements, 0) if sees else (0.0, resolution, elements, elements)
    is_excused = verdict == "known"
    run.samples.append(Sample(direction, direction, run.cases, "huge", size, *figures, sees, is_excused))


def _run_one(job: Job, recipe: HugeRecipe, room: int, tell: Callable[[Phase | Result], object]) -> None:
    """In a new worker, so that each case starts with all the memory, and a working device."""
    try:
        with Worker() as worker:
            arguments = job, recipe, known(job), room
            worker.call(_tried, *arguments, timeout=job.conditions.timeout, on_progress=tell)
    except Died as died:
        phase = died.progress if isinstance(died.progress, Phase) else Phase("forward", "building")
        # Only the system sends SIGKILL, and for want of memory, which is no verdict on the kernel.
        verdict, kind = ("refused", "memory") if "SIGKILL" in str(died) else ("fail", died.cause)
        if verdict == "fail" and phase == ("forward", "building"):
            verdict = "inconclusive"  # the kernel has not been called
        subject = "the kernel" if phase.activity == "running" else f"while {phase.activity}, the worker"
        tell(Result(recipe, phase.direction, verdict, f"{subject} {died}", kind))


def _tried(job: Job, recipe: HugeRecipe, faults: Sequence[KnownFault], room: int) -> None:
    """Each result is sent as progress, so that it outlives a crash."""
    budget.confine(devices.available(job.conditions.device), room)
    Trial(job.kernel, build(job.space.operator, recipe), job.conditions, faults, progress).run()


def replayed(token_or_path: str | os.PathLike[str], kernel: Any = None, device: Any = None) -> LargeReport:
    """A huge case again, on `kernel` or else on torch's own."""
    case, conditions, _ = records.opened(token_or_path, operators.find)
    recipe, operator = case.source, operators.find(case.operator.name)
    (job,) = jobs(
        operator,
        kernel or operator.reference(conditions.reference) or torchs(operator),
        device=device or conditions.device,
        contract=conditions.contract,
        vary=conditions.vary if kernel else (),
        mutates=conditions.mutates,
        timeout=conditions.timeout,
    )
    built_in = [*conditions.fixed, *plan_of(operator).shaped(recipe.shape)]
    if reason := job.kernel.cannot_take(replace(case, options=case.arguments), built_in):
        raise BadType(f"this kernel cannot replay the case: {reason}")
    job = replace(job, conditions=replace(job.conditions, fixed=conditions.fixed))
    with devices.flags_of(job.conditions.contract, job.conditions.device):
        report = run([(job, recipe)], may_share=False)
    if any(each.verdict in UNJUDGED for each in report.results):
        report.runs[0].doubt = "a part of the case was not judged"
    return report
