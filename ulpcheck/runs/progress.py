"""Bars of progress, in a terminal and in Jupyter."""

import sys
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from importlib.util import find_spec

from rich import progress
from rich.console import Console

from ulpcheck.props.search.boundary import boundary_themes
from ulpcheck.runs.jobs import Job

_PATIENCE = 10  # seconds before one run gets a bar
_BETWEEN_LINES = 60  # seconds, where output is redirected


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


@contextmanager
def of_a_run(job: Job, examples: int) -> Iterator[Callable[[], None]]:
    """Gives what to call after each case."""
    shown, start = bar(), time.monotonic()
    total = len(boundary_themes(job.space)) + examples
    title, last_line = f"{job.space.operator.name}, {job.dtype}", start
    task = shown.add_task(title, total=total)

    def on_case() -> None:
        nonlocal last_line
        done, now = min(int(shown.tasks[0].completed) + 1, total), time.monotonic()
        shown.update(task, completed=done)
        if shown.disable and now - last_line > _BETWEEN_LINES:
            print(f"ulpcheck: {title}: {done} of {total} cases", file=sys.stderr, flush=True)
            last_line = now
        if now - start > _PATIENCE and not shown.live.is_started:
            shown.start()

    try:
        yield on_case
    finally:
        if shown.live.is_started:
            shown.stop()
