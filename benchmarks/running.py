"""What the benchmarks share: a clock, and `verify` without its printed seed."""

import contextlib
import io
import threading
import time
from collections.abc import Callable, Iterator
from typing import Any

import psutil

import ulpcheck
from ulpcheck.api import concluded, searched
from ulpcheck.props import references
from ulpcheck.props.search.budget import Budget
from ulpcheck.runs.jobs import jobs


def seconds(
    work: Callable[[], object], repeats: int = 3, clock: Callable[[], float] = time.perf_counter
) -> float:
    """The least of several times."""
    times = []
    for _ in range(repeats):
        start = clock()
        work()
        times.append(clock() - start)
    return min(times)


def verify(operator: Any, kernel: Callable[..., Any] | None = None, **keywords: Any) -> ulpcheck.Report:
    with contextlib.redirect_stdout(io.StringIO()):
        return ulpcheck.verify(operator, kernel, **keywords)


def verify_within(
    budget: Budget, operator: Any, kernel: Callable[..., Any] | None = None, seed: int = 0, **keywords: Any
) -> ulpcheck.Report:
    with contextlib.redirect_stdout(io.StringIO()):
        return concluded(searched(jobs(references.find(operator), kernel, **keywords), budget, seed))


@contextlib.contextmanager
def peak_memory() -> Iterator[list[int]]:
    """The list holds the most bytes that the process has had in the block, sampled every 5 ms."""
    process, done = psutil.Process(), threading.Event()
    peak = [process.memory_info().rss]

    def sample() -> None:
        while not done.wait(0.005):
            peak[0] = max(peak[0], process.memory_info().rss)

    threading.Thread(target=sample, daemon=True).start()
    try:
        yield peak
    finally:
        done.set()
