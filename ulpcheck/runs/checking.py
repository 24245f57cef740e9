"""`case.check`: one kernel on one case, inside a test that Hypothesis may run a thousand times."""

import atexit
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, nullcontext, suppress
from dataclasses import dataclass, field, replace
from functools import cached_property
from pathlib import Path
from typing import Any

import hypothesis
from hypothesis import control
from hypothesis.errors import InvalidArgument

from ulpcheck import settings
from ulpcheck.errors import warn
from ulpcheck.props.cases.case import Case
from ulpcheck.props.kernel.dynamo import Compilations
from ulpcheck.props.process import worker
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
from ulpcheck.runs.findings import token_of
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
    conclusions = test.conclusions if test else {}  # only a test's end shows what its cases left unchecked
    checked = conclusions.setdefault((job.space.operator, job.dtype, name), _Checked(job))
    assert isinstance(checked, _Checked)
    with _untimed(), _searching(job, checked.account) as search:
        batch = search.visit(case)
        if not search.failures.failed_at:
            search.try_states()  # the case's seed picks one of each kind, so they stay as it shrinks
        wrong = _failure(search, name in suspects)
    checked.has_failed |= bool(wrong)
    checked.caveats |= dict.fromkeys(search.examiner.caveats)
    checked.configs.add(search.configs.account)
    if not (wrong or batch[0].outcome.skipped or batch[-1].problems):
        with suppress(InvalidArgument):  # there is no test, or this example has given that label a score
            hypothesis.target(min(max(each.ratio for each in batch), 1.0), label=f"error/bound of {name}")
    if not (test or wrong):
        warn(job.space.operator.name, checked.warnings, 2)
    if wrong and hypothesis.currently_in_test_context() and not control.current_build_context().is_final:
        suspects.add(name)
        raise _Unwritten(job, wrong)
    if wrong or (test and test.replay):
        suspects.discard(name)
        if (report := _written_up(job, wrong or batch[0])).failures:
            raise Failure(report)


@contextmanager
def _untimed() -> Iterator[None]:
    """Keeps a block out of a Hypothesis test's deadline, which leaves out the time that draws take.

    The health check of slow draws would count it, so it is taken back when the example ends. Should
    Hypothesis stop keeping these times, a slow check meets the deadline, whose error names the remedy.
    """
    start = time.perf_counter()
    yield
    if hypothesis.currently_in_test_context():
        times = getattr(control.current_build_context().data, "draw_times", {})
        times[__name__] = times.get(__name__, 0) + time.perf_counter() - start
        control.cleanup(lambda: times.pop(__name__, None))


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
        report = Report.of(settings.chosen_seed(), [running.written_up(job, search, None)])
    _KEPT.close()
    if settings.test:
        settings.test.reports.append(report)
    return report


class _Unwritten(Failure):
    """A failure on the way to the smallest. It is diagnosed and saved only if its report is asked for."""

    def __init__(self, job: Job, judgement: Judgement) -> None:
        self._job, self._wrong = job, judgement
        self.token = token_of(job, judgement)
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


class _Kept(ExitStack):
    """The last isolated kernel's worker, which is too slow to start for each example."""

    _serves: tuple[object, ...] = ()

    def examiner(self, job: Job) -> Examiner:
        if (wanted := (job.kernel.function, job.space.operator, job.conditions)) != self._serves:
            with worker.shared():
                self.close()
                self._examiner = self.enter_context(Examiner(job.kernel, job.conditions))
            self._serves = wanted
            self.callback(setattr, self, "_serves", ())
            if settings.test:
                settings.test.cleanup.callback(self.close)
        # Old counts would leave cases out.
        self._examiner.compilations, self._examiner.meter = Compilations(), Meter(Budget())
        return self._examiner


_KEPT = _Kept()
atexit.register(_KEPT.close)
