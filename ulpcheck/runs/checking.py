"""`case.check`: one kernel on one case, inside a test that Hypothesis may run a thousand times."""

import atexit
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, nullcontext
from dataclasses import dataclass, field, replace
from functools import cached_property
from pathlib import Path
from typing import Any

from ulpcheck import settings
from ulpcheck.errors import warn
from ulpcheck.props.cases.case import Case
from ulpcheck.props.kernel.dynamo import Compilations
from ulpcheck.props.process import worker
from ulpcheck.props.records import tokens
from ulpcheck.props.search import hosting
from ulpcheck.props.search.boundary import boundary_draws
from ulpcheck.props.search.budget import Budget, Meter
from ulpcheck.props.search.configs import ConfigAccount
from ulpcheck.props.search.examiner import Examiner, confirmed
from ulpcheck.props.search.search import Search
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


def check(job: Job, case: Case, suspects: set[str]) -> None:
    """`suspects` names the kernels that mpmath has found wrong, and that Hypothesis is now shrinking."""
    __tracebackhide__ = True
    name, test = job.kernel.name, settings.test
    checked = _Checked(job)
    if test:  # only its end shows what all its cases left unchecked
        kept = test.conclusions.setdefault((job.space.operator, job.dtype, name), checked)
        assert isinstance(kept, _Checked)
        checked = kept
    with hosting.untimed(), _searching(job, checked.account) as search:
        batch = search.visit(case)
        if not search.failures.has_failed:
            search.try_states()  # the case's seed picks one of each kind, so they stay as it shrinks
        wrong = _failure(search, name in suspects)
    checked.has_failed |= bool(wrong)
    checked.caveats |= dict.fromkeys(search.examiner.caveats)
    checked.configs.add(search.configs.account)
    if reason := batch[0].outcome.skipped:
        hosting.count(f"ulpcheck skipped: {reason}")
    elif not (wrong or batch[-1].problems):
        hosting.steer(min(max(each.ratio for each in batch), 1.0), f"error/bound of {name}")
    if not (test or wrong):
        warn(job.space.operator.name, checked.warnings, 2)
    if wrong and not hosting.is_reported(f"ulpcheck rejects {name}"):
        suspects.add(name)
        raise _Unwritten(job, wrong)
    if wrong or (test and test.replay):
        suspects.discard(name)
        if (report := _written_up(job, wrong or batch[0])).failures:
            raise Failure(report)


def _failure(search: Search, is_suspect: bool) -> Judgement | None:
    """One whose rank fails a test. As in `verify`, shrinking trusts the screen."""
    space, groups = search.space, search.failures.groups.values()
    found = next((each.smallest.judgement for each in groups if each.rank in search.failing_ranks), None)
    if found and not found.outcome.has_gradient:  # misuse, if it has none in an ordinary case either
        Search(space, search.examiner).visit(next(boundary_draws(space)).build(space.operator))
    if found and not (is_suspect or search.failures.fatal):
        found = confirmed(found)
    return found if found and found.problems else None


def _written_up(job: Job, judgement: Judgement) -> Report:
    with _searching(job, Account()) as search:
        search.enter([judgement])
        run = running.written_up(job, search, None)
    _KEPT.release()
    report = Report.of(settings.chosen_seed(), [run])
    if settings.test:
        settings.test.reports.append(report)
    return report


class _Unwritten(Failure):
    """A failure on the way to the smallest. It is diagnosed and saved only if its report is asked for."""

    def __init__(self, job: Job, judgement: Judgement) -> None:
        assert judgement.case.recipe is not None
        self._job, self._wrong = job, judgement
        self.token = tokens.encode(judgement.case.recipe, job.conditions)
        self.args = (self.token,)

    @cached_property
    def report(self) -> Report:  # type: ignore[override]
        return _written_up(self._job, self._wrong)

    @cached_property
    def path(self) -> Path | None:  # type: ignore[override]
        return Failure(self.report).path if self.report.failures else None

    def __str__(self) -> str:
        return f"{describe(self._wrong, self._job.conditions.device)}\n  token: {self.token}"

    def __reduce__(self) -> tuple[Callable[..., Any], tuple[Report]]:
        return Failure, (self.report,)


@contextmanager
def _searching(job: Job, account: Account) -> Iterator[Search]:
    """In this process the examiner is a fresh one, so that no verdict depends on the examples before it."""
    is_kept = job.conditions.isolate
    with nullcontext(_KEPT.examiner(job)) if is_kept else Examiner(job.kernel, job.conditions) as examiner:
        examiner.known, ranks = running.known(job), settings.current().fail_on
        yield Search(job.space, examiner, ranks, most_spot_checks=0, account=account, had_gradient=True)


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
        kept.compilations = Compilations()  # an old count would leave cases out
        kept.meter = Meter(Budget())
        return kept

    def release(self) -> None:
        self._examiner = None
        self._stack.close()


_KEPT = _Kept()
