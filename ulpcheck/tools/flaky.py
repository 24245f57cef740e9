"""How often a kernel fails, and whether identical calls give identical outputs.

Ctrl-C keeps the trials so far. One that is inconclusive is no trial.
"""

import bisect
from collections import Counter
from collections.abc import Callable, Sequence
from contextlib import suppress
from typing import Any

import torch
from torch.distributions import Binomial

from ulpcheck.props.cases.case import Case
from ulpcheck.props.process import worker
from ulpcheck.props.records.casefiles import Recording
from ulpcheck.props.search.boundary import boundary_draws
from ulpcheck.props.search.budget import Budget
from ulpcheck.props.search.examiner import Examiner, confirmed
from ulpcheck.props.verdicts.judge import Judgement
from ulpcheck.props.verdicts.verdict import overall
from ulpcheck.report.model import Report
from ulpcheck.runs import running
from ulpcheck.runs.jobs import Job
from ulpcheck.runs.progress import tracked
from ulpcheck.tools import replay

CONFIDENCE = 0.95
_RATES = 2**40  # so many, evenly spaced, are searched for an interval's ends

Say = Callable[[object], None]


def of_case(recording: Recording, kernel: Any, device: str | None, repeats: int, say: Say) -> str:
    """Calls the kernel on one case again and again, and gives the verdict."""
    with replay.examiner(recording, kernel, device) as examiner:
        verdicts, first_failure, determinism = _repeated(examiner, recording.case, repeats)
    if first_failure:
        say(first_failure)
    say(f"{_rate(verdicts, 'calls')}\n{determinism}")
    return overall(each for each in verdicts if each != "inconclusive")


def of_seeds(planned: Sequence[Job], budget: Budget, seeds: range, repeats: int, say: Say) -> str:
    """Makes a whole run for each seed, then repeats one case, and gives the verdict of the runs."""
    verdicts, failing, job = Counter[str](), list[Report](), planned[0]
    with worker.shared():
        with suppress(KeyboardInterrupt):
            for seed in tracked(seeds, job.space.operator.name, "seeds"):
                report = Report.of(seed, [running.run(each, budget, seed) for each in planned])
                verdicts[report.verdict] += 1
                failing += [report] if report.failures else []
        if failing and (judgement := (first := failing[0].failures[0]).judgement) is not None:
            say(f"{first.message}\nfailing seeds: {', '.join(str(each.seed) for each in failing)}")
            job = next(x for x, run in zip(planned, failing[0].runs, strict=True) if first in run.findings)
            case = judgement.case
        else:  # threads most likely race in a large case
            case = max(boundary_draws(job.space), key=lambda each: each.elements).build(job.space.operator)
        say(_rate(verdicts, "seeds"))
        with Examiner(job.kernel, job.conditions) as examiner:
            *_, determinism = _repeated(examiner, case, repeats)
    say(f"on {'the first failing' if failing else 'the largest boundary'} case, {determinism}")
    return overall(each for each in verdicts if each != "inconclusive")


def _repeated(examiner: Examiner, case: Case, count: int) -> tuple[Counter[str], Judgement | None, str]:
    """The calls' verdicts, the first failure, and whether their outputs agree, in words."""
    verdicts, results, first_failure = Counter[str](), Counter[str](), None
    with suppress(KeyboardInterrupt):
        for _ in tracked(range(count), case.operator.name, "calls"):
            judgements = replay.examined(examiner, case)
            last = judgements[-1]
            if last.problems and not first_failure:
                last = confirmed(last)
                first_failure = last if last.problems else None
            verdicts[last.verdict] += 1
            problems = [each[:2] for each in last.outcome.problems]
            results[repr([problems, [each.outcome.digests() for each in judgements]])] += 1
    if not results:
        raise KeyboardInterrupt
    calls, commonest = results.total(), max(results.values())
    if len(results) == 1:
        return verdicts, first_failure, f"the output was the same, bit for bit, in {calls} identical calls"
    variety = f"{len(results)} different results in {calls}, the commonest {commonest} times"
    return verdicts, first_failure, f"the output differs between identical calls: {variety}"


def _rate(verdicts: Counter[str], unit: str) -> str:
    failures, trials = verdicts["fail"], verdicts["fail"] + verdicts["pass"]
    low, high = interval(failures, trials)
    rate = f"failed {failures} of {trials} {unit}: rate {failures / max(trials, 1):.2%}"
    rest = f"; {verdicts['inconclusive']} more were inconclusive" if verdicts["inconclusive"] else ""
    return f"{rate}, {CONFIDENCE:.0%} interval {low:.2%} to {high:.2%}{rest}"


def interval(failures: int, trials: int) -> tuple[float, float]:
    """Clopper and Pearson's, which holds the true rate at least as often as it says, however rare that is."""
    return _least_rate(failures, trials), 1 - _least_rate(trials - failures, trials)


def _least_rate(count: int, trials: int) -> float:
    """The rate at which `count` or more has a chance of half of 1 - CONFIDENCE."""

    def chance(step: int) -> float:
        law = Binomial(trials, torch.tensor(step / _RATES, dtype=torch.float64))
        return float(law.log_prob(torch.arange(count, trials + 1)).exp().sum())  # type: ignore[no-untyped-call]

    return bisect.bisect_left(range(1, _RATES), (1 - CONFIDENCE) / 2, key=chance) / _RATES
