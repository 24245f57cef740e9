"""How often a kernel fails, and whether identical calls give identical outputs."""

import hashlib
import math
from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field

from ulpcheck.props.cases.case import Case
from ulpcheck.props.search.boundary import boundary_draws
from ulpcheck.props.search.budget import Budget
from ulpcheck.props.search.examiner import Examiner, confirmed
from ulpcheck.props.verdicts.judge import Judgement
from ulpcheck.props.verdicts.verdict import overall
from ulpcheck.report.model import Report
from ulpcheck.runs import running
from ulpcheck.runs.jobs import Job
from ulpcheck.tools import replay

CONFIDENCE = 0.95


@dataclass
class FailureRate:
    """Verdicts of calls or of runs. One that is inconclusive is no trial."""

    unit: str
    verdicts: Counter[str] = field(default_factory=Counter)

    @property
    def verdict(self) -> str:
        return overall(each for each in self.verdicts.elements() if each != "inconclusive")

    @property
    def trials(self) -> int:
        return self.verdicts["fail"] + self.verdicts["pass"]

    @property
    def interval(self) -> tuple[float, float]:
        return interval(self.verdicts["fail"], self.trials)

    def __str__(self) -> str:
        failures, (low, high) = self.verdicts["fail"], self.interval
        rate = f"failed {failures} of {self.trials} {self.unit}: rate {failures / max(self.trials, 1):.2%}"
        undecided = self.verdicts["inconclusive"]
        rest = f"; {undecided} more were inconclusive" if undecided else ""
        return f"{rate}, {CONFIDENCE:.0%} interval {low:.2%} to {high:.2%}{rest}"


@dataclass
class Repeats:
    """One case, called again and again."""

    tally: FailureRate = field(default_factory=lambda: FailureRate("calls"))
    results: Counter[bytes] = field(default_factory=Counter)  # by a digest of their bits
    first_failure: Judgement | None = None

    def add(self, examiner: Examiner, case: Case) -> None:
        judgements = replay.examined(examiner, case)
        last = judgements[-1]
        if last.problems and not self.first_failure:
            last = confirmed(last)
            self.first_failure = last if last.problems else None
        self.tally.verdicts[last.verdict] += 1
        digest = hashlib.sha256(repr([each[:2] for each in last.outcome.problems]).encode())
        for array in [array for each in judgements for array in each.outcome.outputs.values()]:
            digest.update(array.tobytes())
        self.results[digest.digest()] += 1

    @property
    def determinism(self) -> str:
        calls = self.results.total()
        if len(self.results) == 1:
            return f"the output was the same, bit for bit, in {calls} identical calls"
        return (
            f"the output differs between identical calls: {len(self.results)} different results in {calls}, "
            f"the commonest {max(self.results.values())} times"
        )


@dataclass
class Seeds:
    """Whole runs, one for each seed."""

    planned: Sequence[Job]
    budget: Budget
    tally: FailureRate = field(default_factory=lambda: FailureRate("seeds"))
    failing: list[Report] = field(default_factory=list)

    def add(self, seed: int) -> None:
        report = Report(seed, [running.run(job, self.budget, seed) for job in self.planned], {})
        self.tally.verdicts[report.verdict] += 1
        if report.failures:
            self.failing.append(report)

    def typical_case(self) -> tuple[Job, Case]:
        """The first that failed; or else the largest boundary case, where threads most likely race."""
        for report in self.failing:
            for job, run in zip(self.planned, report.runs, strict=True):
                for finding in run.findings:
                    if finding.judgement is not None and finding.fails:
                        return job, finding.judgement.case
        job = self.planned[0]
        largest = max(boundary_draws(job.space), key=lambda each: each.elements)
        return job, largest.build(job.space.operator)


def interval(failures: int, trials: int) -> tuple[float, float]:
    """Clopper and Pearson's, which holds the true rate at least as often as it says, however rare that is."""
    return _least_rate(failures, trials), 1 - _least_rate(trials - failures, trials)


def _least_rate(count: int, trials: int) -> float:
    """The rate at which `count` or more has a chance of half of 1 - CONFIDENCE."""
    if not count:
        return 0.0
    ways = {
        n: math.lgamma(trials + 1) - math.lgamma(n + 1) - math.lgamma(trials - n + 1)
        for n in range(count, trials + 1)
    }

    def chance(rate: float) -> float:
        hit, miss = math.log(rate), math.log1p(-rate)
        return math.fsum(math.exp(each + n * hit + (trials - n) * miss) for n, each in ways.items())

    return _bisected(lambda rate: chance(rate) >= (1 - CONFIDENCE) / 2)


def _bisected(is_enough: Callable[[float], bool]) -> float:
    low, high = 0.0, 1.0
    for _ in range(40):
        middle = (low + high) / 2
        low, high = (low, middle) if is_enough(middle) else (middle, high)
    return low
