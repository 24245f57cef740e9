"""Bars of progress, in a terminal and in Jupyter."""

import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager

from rich import progress
from rich.console import Console

from ulpcheck.props.search.boundary import boundary_themes
from ulpcheck.runs.jobs import Job

_PATIENCE = 10  # seconds before one run gets a bar


def bar() -> progress.Progress:
    console = Console(stderr=True)
    console.quiet = not (console.is_terminal or console.is_jupyter)  # rich 13 ends even a hidden bar's line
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
    task = shown.add_task(f"{job.space.operator.name}, {job.dtype}", total=total)

    def on_case() -> None:
        shown.advance(task, shown.tasks[0].completed < total)
        if time.monotonic() - start > _PATIENCE and not shown.live.is_started:
            shown.start()

    try:
        yield on_case
    finally:
        if shown.live.is_started:
            shown.stop()
