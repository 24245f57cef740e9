"""`verify` and `replay` on every rank of a group. Rank 0 does the work, and each rank gets its result."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np
import torch

from ulpcheck import settings
from ulpcheck.errors import BadValue
from ulpcheck.props.kernel import devices
from ulpcheck.props.kernel.outcome import Conditions
from ulpcheck.props.kernel.ranks import LastCall, bare, follow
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
    seed = settings.chosen_seed(given_seed)
    if group is None:
        return run(plan(seed=seed), seed)
    if plan.keywords["isolate"]:
        raise BadValue("a worker process is in no group, so isolate=True cannot go with group=; leave it out")
    check_timeout(timeout := plan.keywords["timeout"])
    with connected(group, timeout) as ranks:
        seed = ranks.first(seed)
        jobs = [_shared(job, ranks, number) for number, job in enumerate(plan(seed=seed))]
        given = plan.keywords | {"examples": examples, "seed": given_seed}
        _require_the_same(ranks, _comparable(jobs[0], given))
        if jobs[0].space.operator.call:
            _require_one_reference(ranks, jobs[0])
        if ranks.rank:
            return _followed(ranks, jobs, seed)
        report = run(jobs, seed)
        for each in report.runs if ranks.broken and not report.failures else ():
            each.doubt = f"the run was cut short: {ranks.broken}"
        # A judgement holds the operator, so it cannot be sent itself.
        numbers = {job.dtype: number for number, job in enumerate(jobs)}
        found = [(numbers[each.dtype], x.judgement) for each in report.runs for x in each.findings]
        ranks.tell((report, [None if x is None else LastCall(n, bare(x.case), x.outcome) for n, x in found]))
        return report


def replayed(group: Any, opened: Callable[[], Recording], function: Any, device: Any) -> Judgement:
    with connected(group, Conditions.timeout) as ranks:
        recording = opened()
        case, conditions = recording.case, replace(moved(recording.conditions, device), isolate=False)
        kernel = replace(kernel_for(recording, function), shared=(ranks, 0))
        _require_the_same(ranks, {"the case": case.recipe})
        with devices.flags_of(conditions.contract, conditions.device):
            if not ranks.rank:
                with Examiner(kernel, conditions) as examiner:
                    judgement = confirmed(examined(examiner, case)[-1])
                ranks.tell(LastCall(0, bare(judgement.case), judgement.outcome))
                return judgement
            last = follow(ranks, [(case.operator, kernel, conditions.device)])
        return judge(replace(last.case, operator=case.operator), last.outcome, conditions.contract)


def _shared(job: Job, ranks: Ranks, number: int) -> Job:
    kernel, conditions = replace(job.kernel, shared=(ranks, number)), replace(job.conditions, isolate=False)
    return replace(job, kernel=kernel, conditions=conditions)


def _followed(ranks: Ranks, jobs: Sequence[Job], seed: int) -> model.Report:
    def judged(call: LastCall) -> model.Judgement:
        job = jobs[call.job]
        case = replace(call.case, operator=job.space.operator)
        return model.Judgement.of(judge(case, call.outcome, job.conditions.contract, confirm=False))

    last = follow(ranks, [(x.space.operator, x.kernel, x.conditions.device) for x in jobs])
    if isinstance(last, LastCall):  # rank 0 is lost, and its report with it
        assert last.case.recipe is not None
        job, judgement = jobs[last.job], judged(last)
        token, run = tokens.encode(last.case.recipe, job.conditions), running.blank(job)
        message = f"{describe(judgement, job.conditions.device)}\n  the token of its last case: {token}"
        run.findings = [Finding(message, ["forward"], token, "", judgement=judgement, rank=CRASH)]
        return model.Report.of(seed, [run])
    report: model.Report = last[0]
    for finding, call in zip((x for each in report.runs for x in each.findings), last[1], strict=True):
        finding.judgement = call and judged(call)
    return report


def _comparable(job: Job, keywords: Mapping[str, Any]) -> dict[str, Any]:
    """Not the example's values, since every rank gets rank 0's; nor the kernel, which may be a rank's own."""
    operator = job.space.operator
    return {
        "the operator": operator.name,
        "the example's shapes": dict(operator.sampling.shapes),
        "the example's other arguments": operator.defaults,
        "the kernel's arguments": list(job.space.varied),
        **{name: each for name, each in keywords.items() if name not in ("example", "masks")},
        "dtype": keywords["dtype"] or job.dtype,
        "device": torch.device(job.conditions.device).type,
    }


def _require_the_same(ranks: Ranks, arguments: Mapping[str, Any]) -> None:
    for name, first in ranks.first({name: repr(each) for name, each in arguments.items()}).items():
        if repr(arguments[name]) != first:
            raise BadValue(
                f"the ranks pass different arguments: {name} is {first:.200} on rank 0, and "
                f"{arguments[name]!r:.200} on rank {ranks.rank}. Pass the same on every rank, with whole "
                "tensors, and let the kernel take its own part"
            )
    ranks.first(None)  # which raises that on every rank


def _require_one_reference(ranks: Ranks, job: Job) -> None:
    """Rank 0's judges them all."""
    operator, device = job.space.operator, job.conditions.device
    case = ranks.first(bare(next(boundary_draws(job.space)).build(operator)))
    with restoring_generators(torch.device(device)):
        seed_all(0)
        own = references_own(replace(case, operator=operator), device).outputs
    for name, first in ranks.first(own).items():
        if not _is_alike(first, own.get(name)):
            raise BadValue(
                f"the reference gives another {name} on rank {ranks.rank} than on rank 0. Make it compute "
                "the whole result from the same constants; the kernel may gather its own or return a DTensor"
            )
    ranks.first(None)


def _is_alike(first: Any, second: Any) -> bool:
    if second is None or first.shape != second.shape:
        return False
    first, second = (np.nan_to_num(x.astype(np.float64), posinf=0, neginf=0) for x in (first, second))
    return bool(np.linalg.norm(first - second) <= _ALIKE * np.linalg.norm(first))
