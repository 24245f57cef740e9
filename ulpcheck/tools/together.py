"""`verify` and `replay` on every rank of a group. Rank 0 does the work, and each rank gets its result."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np
import torch

from ulpcheck import settings
from ulpcheck.errors import BadValue
from ulpcheck.props.cases.case import Case
from ulpcheck.props.kernel import devices
from ulpcheck.props.kernel.outcome import Conditions, Outcome
from ulpcheck.props.kernel.ranks import CutOff, bare, follow, lost_outcome
from ulpcheck.props.kernel.seeding import restoring_generators, seed_all
from ulpcheck.props.process.ranks import Ranks, connected
from ulpcheck.props.records import tokens
from ulpcheck.props.records.casefiles import Recording
from ulpcheck.props.search.boundary import boundary_draws
from ulpcheck.props.search.examiner import Examiner, confirmed
from ulpcheck.props.verdicts.excuses import references_own
from ulpcheck.props.verdicts.judge import Judgement, judge
from ulpcheck.props.verdicts.message import describe
from ulpcheck.props.verdicts.verdict import CRASH
from ulpcheck.report import model
from ulpcheck.report.results import Finding
from ulpcheck.runs import running
from ulpcheck.runs.jobs import Job, check_timeout
from ulpcheck.tools.replay import examined, kernel_for, moved

# Two ranks' references are the same if they differ by less than this share, as other devices may.
_ALIKE = 1 / 16


def verified(
    group: Any,
    plan: "partial[list[Job]]",
    run: Callable[[list[Job], int], model.Report],
    given_seed: int | None,
    examples: int | None = None,
) -> model.Report:
    """With no `group`, in this process alone. `examples` is as the user gave them."""
    given, seed = {"examples": examples, "seed": given_seed}, settings.chosen_seed(given_seed)
    if group is None:
        return run(plan(seed=seed), seed)
    if plan.keywords["isolate"]:
        raise BadValue("a worker process is in no group, so isolate=True cannot go with group=; leave it out")
    check_timeout(timeout := plan.keywords["timeout"])
    planned: list[Job] = []

    def described() -> dict[str, Any]:
        planned.extend(plan(seed=seed))
        return {**given, "timeout": timeout, "dtype": [each.dtype for each in planned]} | _of_job(planned[0])

    with connected(group, timeout) as ranks:
        seed = ranks.agreed(lambda: seed)
        ranks.agreed(described, _require_the_same)
        _require_one_reference(ranks, planned[0])
        if ranks.rank:
            return _followed(ranks, planned, seed)
        report = run([_shared(job, ranks, number) for number, job in enumerate(planned)], seed)
        for each in report.runs if ranks.broken and not report.failures else ():
            each.doubt = f"the run was cut short: {ranks.broken}"
        found = [x.judgement for each in report.runs for x in each.findings]
        ranks.tell((report, [None if x is None else (bare(x.case), x.outcome) for x in found]))
        return report


def replayed(group: Any, opened: Callable[[], Recording], kernel: Any, device: Any) -> Judgement:
    recordings, kernels = [], []

    def described() -> dict[str, Any]:
        recordings.append(recording := opened())
        kernels.append(kernel_for(recording, kernel))
        return {"the case": recording.case.recipe}

    with connected(group, Conditions.timeout) as ranks:
        ranks.agreed(described, _require_the_same)
        case, conditions = recordings[0].case, replace(moved(recordings[0].conditions, device), isolate=False)
        with devices.flags_of(conditions.contract, conditions.device):
            if not ranks.rank:
                with Examiner(replace(kernels[0], shared=(ranks, 0)), conditions) as examiner:
                    judgement = confirmed(examined(examiner, case)[-1])
                ranks.tell((bare(judgement.case), judgement.outcome))
                return judgement
            try:
                last, outcome = follow(ranks, [(case.operator, kernels[0], conditions.device)])
            except CutOff as lost:
                last, outcome = case, lost_outcome(lost)
        return judge(replace(last, operator=case.operator), outcome, conditions.contract)


def _shared(job: Job, ranks: Ranks, number: int) -> Job:
    kernel, conditions = replace(job.kernel, shared=(ranks, number)), replace(job.conditions, isolate=False)
    return replace(job, kernel=kernel, conditions=conditions)


def _followed(ranks: Ranks, planned: Sequence[Job], seed: int) -> model.Report:
    try:
        report, found = follow(ranks, [(x.space.operator, x.kernel, x.conditions.device) for x in planned])
    except CutOff as lost:
        return _without_rank_0(planned[lost.order.job], lost, seed)
    jobs = {job.dtype: job for job in planned}
    findings = [(jobs[run.dtype], each) for run in report.runs for each in run.findings]
    for (job, finding), sent in zip(findings, found, strict=True):
        if sent:  # a judgement holds the operator, so it cannot be sent itself
            finding.judgement = model.Judgement.of(_judged(job, *sent))
    assert isinstance(report, model.Report)
    return report


def _judged(job: Job, case: Case, outcome: Outcome) -> Judgement:
    return judge(replace(case, operator=job.space.operator), outcome, job.conditions.contract, confirm=False)


def _without_rank_0(job: Job, lost: CutOff, seed: int) -> model.Report:
    case = replace(lost.order.case, operator=job.space.operator)
    assert case.recipe is not None
    judgement = model.Judgement(case, job.conditions.contract, lost_outcome(lost))
    token, run = tokens.encode(case.recipe, job.conditions), running.blank(job)
    message = f"{describe(judgement, job.conditions.device)}\n  the token of its last case: {token}"
    run.findings = [Finding(message, ["forward"], token, "", judgement=judgement, rank=CRASH)]
    return model.Report.of(seed, [run])


def _of_job(job: Job) -> dict[str, Any]:
    """Not the example's values, since every rank gets rank 0's; nor the kernel, which may be a rank's own."""
    space, operator = job.space, job.space.operator
    return {
        "the operator": operator.name,
        "the example's shapes": dict(operator.sampling.shapes),
        "the example's other arguments": operator.defaults,
        "the kernel's arguments": list(space.varied),
        "device": torch.device(job.conditions.device).type,
        "contract": space.contract.name,
        "backward": (space.backward, space.constants),
        "layouts": space.layouts,
        "shape": space.pins,
        "values": space.limits,
        "fixed": space.fixed,
        "nonfinite": space.nonfinite,
        "mutates": space.mutates,
    }


def _require_the_same(arguments: Sequence[Mapping[str, Any]]) -> None:
    for rank, own in enumerate(arguments):
        for name, first in arguments[0].items():
            if repr(own[name]) != repr(first):
                raise BadValue(
                    f"the ranks pass different arguments: {name} is {first!r:.200} on rank 0, and "
                    f"{own[name]!r:.200} on rank {rank}. Pass the same on every rank, with whole tensors, "
                    "and let the kernel take its own part"
                )


def _require_one_reference(ranks: Ranks, job: Job) -> None:
    """Rank 0's judges them all."""
    operator, device = job.space.operator, job.conditions.device
    if not operator.call:
        return
    case = ranks.agreed(lambda: None if ranks.rank else bare(next(boundary_draws(job.space)).build(operator)))
    assert case is not None

    def results() -> Mapping[str, Any]:
        with restoring_generators(torch.device(device)):
            seed_all(0)
            return references_own(replace(case, operator=operator), device).outputs

    def check(outputs: Sequence[Mapping[str, Any]]) -> None:
        for rank, own in enumerate(outputs):
            if name := next((n for n, x in outputs[0].items() if not _is_alike(x, own.get(n))), None):
                raise BadValue(
                    f"the reference gives another {name} on rank {rank} than on rank 0. Make it compute the "
                    "whole result from the same constants, and let the kernel gather its own or return a "
                    "DTensor"
                )

    ranks.agreed(results, check)


def _is_alike(first: Any, second: Any) -> bool:
    if second is None or first.shape != second.shape:
        return False
    first, second = (np.nan_to_num(x.astype(np.float64), posinf=0, neginf=0) for x in (first, second))
    return bool(np.linalg.norm(first - second) <= _ALIKE * np.linalg.norm(first))
