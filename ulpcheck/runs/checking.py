"""`case.check`: one kernel on one case, inside a test that Hypothesis may run a thousand times."""

import atexit
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field, replace
from functools import cached_property, partial
from itertools import chain
from pathlib import Path
from typing import Any

from ulpcheck import settings
from ulpcheck.errors import warn
from ulpcheck.props.cases.case import Case
from ulpcheck.props.kernel.dynamo import Compilations
from ulpcheck.props.process import worker
from ulpcheck.props.records import tokens
from ulpcheck.props.search import hosting
from ulpcheck.props.search.batches import Batches, Examined
from ulpcheck.props.search.boundary import boundary_draws
from ulpcheck.props.search.budget import Budget, Meter
from ulpcheck.props.search.configs import ConfigAccount
from ulpcheck.props.search.examiner import Examiner, confirmed
from ulpcheck.props.search.search import Search
from ulpcheck.props.verdicts import harm
from ulpcheck.props.verdicts.account import Account, warnings_in
from ulpcheck.props.verdicts.judge import Judgement
from ulpcheck.props.verdicts.message import describe
from ulpcheck.report.model import Failure, Inconclusive, Report
from ulpcheck.runs import running
from ulpcheck.runs.jobs import Job

# Hypothesis's draws are no thorough search: fewer cases may all be too small or too hostile by chance.
_ENOUGH = 8


@dataclass
class _Checked:
    """What one kernel's checks have covered. Calling it concludes a test that passed."""

    job: Job
    account: Account = field(default_factory=lambda: Account(_ENOUGH))
    caveats: dict[str, None] = field(default_factory=dict)
    configs: ConfigAccount = field(default_factory=ConfigAccount)
    has_failed: bool = False

    def enter(self, judgements: list[Judgement], examiner: Examiner) -> None:
        self.has_failed |= bool(judgements[-1].problems)
        self.caveats |= dict.fromkeys(examiner.caveats)
        for each in judgements:
            self.account.enter(each)

    @property
    def warnings(self) -> list[str]:
        notes = [*running.notes_of(self.job), *self.caveats, *self.configs.notes()]
        return [*warnings_in(notes), *self.account.warnings, *filter(None, [running.doubt_of(self.job)])]

    def __call__(self) -> None:
        __tracebackhide__ = True
        if self.has_failed:
            return
        job, account = self.job, self.account
        has_tried = account.results or account.skipped  # and not only empty tensors
        if doubt := running.doubt_of(job) or (account.doubt if has_tried else None):
            run = replace(running.blank(job), skipped=dict(account.skipped), notes=[doubt], doubt=doubt)
            raise Inconclusive(Report.of(settings.chosen_seed(), [run]))
        warn(job.space.operator.name, self.warnings, 0)


def check(job: Job, case: Case, example: hosting.HostedExample, suspects: set[str]) -> None:
    """`suspects` names the kernels that mpmath has found wrong, and that Hypothesis is now shrinking."""
    __tracebackhide__ = True
    name, test = job.kernel.name, settings.test
    checked = _Checked(job)
    if test:  # only its end shows what all its cases left unchecked
        kept = test.conclusions.setdefault((job.space.operator, job.dtype, name), checked)
        assert isinstance(kept, _Checked)
        checked = kept
    work = partial(_examined, job, case, name in suspects, checked)
    is_watched = example.is_early and not suspects  # a failure ends the health checks
    judgements, is_wrong = work() if is_watched else example.untimed(work, f"check {name}")
    _tell_hypothesis(name, judgements)
    if not test:
        warn(job.space.operator.name, [] if is_wrong else checked.warnings, 2)
    is_wrong = is_wrong and harm.of(judgements[-1]).rank in settings.current().fail_on
    if is_wrong and not hosting.is_reported(f"ulpcheck rejects {name}"):
        suspects.add(name)
        raise _Unwritten(job, judgements)
    if is_wrong or (test and test.replay):
        suspects.discard(name)
        if (report := _written_up(job, judgements)).failures:
            raise Failure(report)


def warm_up(job: Job) -> None:
    _examined(job, _first_case(job), False, _Checked(job))


def _examined(job: Job, case: Case, is_suspect: bool, checked: _Checked) -> tuple[list[Judgement], bool]:
    """Also whether no known fault explains some problem. As in `verify`, shrinking trusts the screen."""
    with _examiner(job) as examiner:
        batches = Batches(job.space, examiner)
        calls = batches.examine(case, None)
        judgements = next(calls).judgements
        checked.enter(judgements, examiner)
        if _is_excused(examiner, judgements[-1]):
            wrong = _wrong_among(chain(calls, batches.in_other_states()), examiner, checked)
            checked.configs.add(batches.configs.account)
            if not wrong:
                return judgements, False
            judgements = [wrong]
        last = judgements[-1]
        if not last.outcome.has_gradient:  # misuse, if it has none in an ordinary case either
            Search(job.space, examiner).visit(_first_case(job))
        if last.outcome.retry or not is_suspect:
            judgements[-1] = confirmed(last)
        return judgements, bool(judgements[-1].problems)


def _is_excused(examiner: Examiner, judgement: Judgement) -> bool:
    return all(examiner.explanation(judgement, problem) for problem in judgement.problems)


def _wrong_among(calls: Iterator[Examined], examiner: Examiner, checked: _Checked) -> Judgement | None:
    """Every config, and one state of each kind. The case's seed picks those, so they stay as it shrinks."""
    for (judgement,), _ in calls:
        checked.enter([judgement], examiner)
        if reason := judgement.outcome.skipped:
            hosting.count(f"ulpcheck skipped: {reason}")
        elif not _is_excused(examiner, judgement):
            return judgement
    for caveat in examiner.caveats:
        hosting.count(f"ulpcheck: {caveat}")
    return None


def _first_case(job: Job) -> Case:
    return next(boundary_draws(job.space)).build(job.space.operator)


def _tell_hypothesis(name: str, judgements: list[Judgement]) -> None:
    if reason := judgements[0].outcome.skipped:
        hosting.count(f"ulpcheck skipped: {reason}")
    elif not judgements[-1].problems:
        hosting.steer(min(max(each.ratio for each in judgements), 1.0), f"error/bound of {name}")


def _written_up(job: Job, judgements: list[Judgement]) -> Report:
    with _examiner(job) as examiner:
        search = Search(job.space, examiner, had_gradient=True)
        search.enter(Examined(judgements, None))
        run = running.written_up(job, search, None)
    _KEPT.release()
    report = Report.of(settings.chosen_seed(), [run])
    if settings.test:
        settings.test.reports.append(report)
    return report


class _Unwritten(Failure):
    """A failure on the way to the smallest. It is diagnosed and saved only if its report is asked for."""

    def __init__(self, job: Job, judgements: list[Judgement]) -> None:
        assert judgements[-1].case.recipe is not None
        self._job, self._judgements = job, judgements
        self.token = tokens.encode(judgements[-1].case.recipe, job.conditions)
        self.args = (self.token,)

    @cached_property
    def report(self) -> Report:  # type: ignore[override]
        return _written_up(self._job, self._judgements)

    @cached_property
    def path(self) -> Path | None:  # type: ignore[override]
        return Failure(self.report).path if self.report.failures else None

    def __str__(self) -> str:
        return f"{describe(self._judgements[-1], self._job.conditions.device)}\n  token: {self.token}"

    def __reduce__(self) -> tuple[Callable[..., Any], tuple[Report]]:
        return Failure, (self.report,)


@contextmanager
def _examiner(job: Job) -> Iterator[Examiner]:
    """In this process a fresh one, so that no verdict depends on the examples before it."""
    if job.conditions.isolate:
        yield _KEPT.examiner(job)
    else:
        with Examiner(job.kernel, job.conditions, running.known(job)) as examiner:
            yield examiner


class _Kept:
    """The last isolated kernel's worker, which is too slow to start for each example."""

    def __init__(self) -> None:
        self._stack = ExitStack()
        self._examiner: Examiner | None = None
        self._serves: tuple[object, ...] = ()
        atexit.register(self.release)

    def examiner(self, job: Job) -> Examiner:
        kept, wanted = self._examiner, (job.kernel.function, job.space.operator, job.conditions)
        if not kept or self._serves != wanted:
            self._serves = wanted
            with worker.shared():
                self.release()
                kept = self._examiner = self._stack.enter_context(Examiner(job.kernel, job.conditions))
            if settings.test:
                settings.test.cleanup.callback(self.release)
        kept.known = running.known(job)
        kept.compilations = Compilations()  # an old count would leave cases out
        kept.meter = Meter(Budget())
        return kept

    def release(self) -> None:
        self._examiner = None
        self._stack.close()


_KEPT = _Kept()
