"""Progress: a bar and a few lines in a terminal, and one bar in Jupyter."""

import functools
import importlib
import sys
import time
from collections.abc import Sequence

from rich import progress
from rich.console import Console

from ulpcheck.props.search.boundary import boundary_scenarios
from ulpcheck.props.search.budget import Budget
from ulpcheck.props.verdicts import harm
from ulpcheck.props.verdicts.judge import Judgement
from ulpcheck.report.markup import fragment, tag
from ulpcheck.runs.jobs import Job

_PATIENCE = 10  # seconds before a terminal gets a bar
_BETWEEN_LINES = 30  # seconds, where output is redirected
_BETWEEN_FRAMES = 0.25  # seconds, in Jupyter
_ISOLATION = "if a kernel kills this process, pass isolate=True to get its case"


def bar() -> progress.Progress:
    console = Console(stderr=True, force_jupyter=False)
    console.quiet = not console.is_terminal  # rich 13 ends even a hidden bar's line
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


class Progress:
    """Of one `verify`, in all its dtypes. Use it in a `with` block.

    The seed and the advice to isolate show at once, since a crash leaves no other chance.
    """

    def __init__(self, planned: Sequence[Job], budget: Budget, seed: int) -> None:
        first = planned[0].space
        self._name, self._dtype, self._done = first.operator.name, planned[0].dtype, 0
        drawn = budget.draws(first.operator.sampling.breadth)
        self._total = sum(len(boundary_scenarios(job.space)) + drawn for job in planned)
        self._display = _InJupyter() if Console().is_jupyter else _InATerminal()
        is_isolated = planned[0].conditions.isolate or bool(planned[0].kernel.shared)  # or cannot be
        self._display.begin(f"{self._name}, seed {seed}", is_isolated)

    def __enter__(self) -> "Progress":
        return self

    def __exit__(self, *exception: object) -> None:
        self._display.end()

    def on_job(self, job: Job) -> None:
        self._dtype = job.dtype

    def on_case(self) -> None:
        self._done += 1
        self._display.advance(f"{self._name}, {self._dtype}", self._done, max(self._total, self._done))

    def on_failure(self, judgement: Judgement) -> None:
        """At once, since the search for its smallest case may be long, or may end the process."""
        shape = next(iter(judgement.case.tensors.values())).shape
        problem = harm.of(judgement).problem.message.partition("\n")[0]
        self._display.say(f"at shape {shape}, {problem}; looking into it")


class _InATerminal:
    def __init__(self) -> None:
        self._bar = bar()
        self._task = self._bar.add_task("")
        self._start = self._last_line = time.monotonic()

    def begin(self, heading: str, is_isolated: bool) -> None:
        self.say(heading)
        if not is_isolated:
            _mention_isolation()

    def say(self, line: str) -> None:
        print(f"ulpcheck: {line}", flush=True)

    def advance(self, title: str, done: int, total: float) -> None:
        now = time.monotonic()
        self._bar.update(self._task, description=title, completed=done, total=total)
        if self._bar.disable and now - self._last_line > _BETWEEN_LINES:
            print(f"ulpcheck: {title}: {done} cases so far", file=sys.stderr, flush=True)
            self._last_line = now
        if now - self._start > _PATIENCE and not self._bar.live.is_started:
            self._bar.start()

    def end(self) -> None:
        if self._bar.live.is_started:
            self._bar.stop()


@functools.cache
def _mention_isolation() -> None:
    """Once in a process."""
    print(f"ulpcheck: {_ISOLATION}", flush=True)


class _InJupyter:
    """One output of plain HTML, which needs no widget. It is emptied at the end, and so outlives a crash."""

    def __init__(self) -> None:
        self._output = importlib.import_module("IPython.display").display({}, raw=True, display_id=True)
        self._heading = self._remark = ""
        self._done, self._total, self._last_frame = 0, 1.0, 0.0

    def begin(self, heading: str, is_isolated: bool) -> None:
        self._heading = heading
        self.say("" if is_isolated else _ISOLATION)

    def say(self, line: str) -> None:
        self._remark = line
        self._draw()

    def advance(self, title: str, done: int, total: float) -> None:
        self._done, self._total = done, total
        if time.monotonic() - self._last_frame > _BETWEEN_FRAMES:
            self._draw()

    def end(self) -> None:
        self._output.update({}, raw=True)

    def _draw(self) -> None:
        html = fragment(
            tag("progress", value=str(self._done), max=str(self._total)),
            f" {self._heading}: {self._done} cases ",
            tag("span", self._remark, kind="aside"),
        )
        self._output.update({"text/html": html}, raw=True)
        self._last_frame = time.monotonic()
