"""Bars of progress, in a terminal and in Jupyter."""

import sys
import time
from importlib.util import find_spec

from rich import progress
from rich.console import Console

from ulpcheck.props.search.boundary import boundary_scenarios
from ulpcheck.props.search.budget import Budget
from ulpcheck.props.verdicts import harm
from ulpcheck.props.verdicts.judge import Judgement
from ulpcheck.runs.jobs import Job

_PATIENCE = 10  # seconds before one run gets a bar
_BETWEEN_LINES = 30  # seconds, where output is redirected


def bar() -> progress.Progress:
    console = Console(stderr=True)
    can_draw = find_spec("ipywidgets") is not None if console.is_jupyter else console.is_terminal
    console.quiet = not can_draw  # rich 13 ends even a hidden bar's line
    return progress.Progress(
        progress.BarColumn(),
        progress.MofNCompleteColumn(),
        progress.TimeElapsedColumn(),
        progress.TimeRemainingColumn(),
        progress.TextColumn("{task.description}", markup=False),
        console=console,
        transient=True,
        speed_estimate_period=3600,
        disable=console.quiet,
    )


class RunProgress:
    """One run's. Use it in a `with` block."""

    def __init__(self, job: Job, budget: Budget) -> None:
        self._bar, self._title = bar(), f"{job.space.operator.name}, {job.dtype}"
        self._done = 0
        self._total = len(boundary_scenarios(job.space)) + budget.draws(job.space.operator.sampling.breadth)
        self._task = self._bar.add_task(self._title, total=self._total)
        self._start = self._last_line = time.monotonic()

    def __enter__(self) -> "RunProgress":
        return self

    def __exit__(self, *exception: object) -> None:
        if self._bar.live.is_started:
            self._bar.stop()

    def on_case(self) -> None:
        self._done, now = self._done + 1, time.monotonic()
        self._bar.update(self._task, completed=min(self._done, self._total))
        if self._bar.disable and now - self._last_line > _BETWEEN_LINES:
            print(f"ulpcheck: {self._title}: {self._done} cases so far", file=sys.stderr, flush=True)
            self._last_line = now
        if now - self._start > _PATIENCE and not self._bar.live.is_started:
            self._bar.start()

    def on_failure(self, judgement: Judgement) -> None:
        """At once, since the search for its smallest case may be long, or may end the process."""
        shape = next(iter(judgement.case.tensors.values())).shape
        problem = harm.of(judgement).problem.message.partition("\n")[0]
        print(f"ulpcheck: at shape {shape}, {problem}; looking into it", flush=True)
