"""Progress: a bar in a terminal or in Jupyter, and a line now and then where output is redirected."""

import functools
import importlib
import sys
import time
from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager
from typing import TypeVar

from rich import markup, progress
from rich.console import Console

from ulpcheck.props.search.boundary import boundary_scenarios
from ulpcheck.props.search.budget import Budget
from ulpcheck.props.verdicts import harm
from ulpcheck.props.verdicts.judge import Judgement
from ulpcheck.report.markup import fragment, tag
from ulpcheck.runs.jobs import Job

T = TypeVar("T")

_PATIENCE = 10  # seconds before a `verify` gets a bar in a terminal
_BETWEEN_LINES = 30  # seconds, where output is redirected
_BETWEEN_FRAMES = 0.25  # seconds, in Jupyter
_ISOLATION = "if a kernel kills this process, pass isolate=True to get its case"


class Progress(AbstractContextManager["Progress"]):
    """Of about `total` steps, which are called `unit`. The bar shows after `patience` seconds."""

    def __init__(self, total: float, unit: str, patience: float = 0) -> None:
        self.title, self._done, self._total, self._unit = "", 0, total, unit
        self._shows_at, self._drawn_at = time.monotonic() + patience, time.monotonic()
        console = Console(stderr=True, force_jupyter=False)
        self._bar = progress.Progress(console=console, transient=True, speed_estimate_period=3600)
        self._task = self._bar.add_task("")

    def __exit__(self, *exception: object) -> None:
        if self._bar.live.is_started:
            self._bar.stop()

    def advance(self) -> None:
        self._done += 1
        self._total = max(self._total, self._done)
        self.show(self.title)

    def show(self, title: str) -> None:
        self.title, now, line = title, time.monotonic(), f"{title}: {self._done} {self._unit} so far"
        self._bar.update(self._task, description=markup.escape(line), completed=self._done, total=self._total)
        if self._bar.console.is_terminal and now >= self._shows_at:
            self._bar.start()
        elif now - self._drawn_at > _BETWEEN_LINES:
            print(f"ulpcheck: {line}", file=sys.stderr, flush=True)
            self._drawn_at = now

    def say(self, line: str) -> None:
        _say(line)

    def on_failure(self, judgement: Judgement) -> None:
        """At once, since the search for its smallest case may be long, or may end the process."""
        shape = next(iter(judgement.case.tensors.values())).shape
        problem = harm.of(judgement).problem.message.partition("\n")[0]
        self.say(f"at shape {shape}, {problem}; looking into it")


class _InJupyter(Progress):
    """One output of plain HTML, which needs no widget. It is emptied at the end, and so outlives a crash."""

    def __init__(self, total: float, heading: str, remark: str) -> None:
        super().__init__(total, "cases")
        self._output = importlib.import_module("IPython.display").display({}, raw=True, display_id=True)
        self._heading = heading
        self.say(remark)

    def __exit__(self, *exception: object) -> None:
        self._output.update({}, raw=True)

    def show(self, title: str) -> None:
        if time.monotonic() - self._drawn_at > _BETWEEN_FRAMES:
            self.say(self._remark)

    def say(self, line: str) -> None:
        bar = tag("progress", value=str(self._done), max=str(self._total))
        html = fragment(bar, f" {self._heading}: {self._done} cases ", tag("span", line, kind="aside"))
        self._output.update({"text/html": html}, raw=True)
        self._remark, self._drawn_at = line, time.monotonic()


def of_verify(planned: Sequence[Job], budget: Budget, seed: int) -> Progress:
    """The seed and the advice to isolate show at once, since a crash leaves no other chance."""
    first = planned[0]
    drawn = budget.draws(first.space.operator.sampling.breadth)
    total = sum(len(boundary_scenarios(job.space)) + drawn for job in planned)
    heading = f"{first.space.operator.name}, seed {seed}"
    could_isolate = not (first.conditions.isolate or first.kernel.shared)
    if Console().is_jupyter:
        return _InJupyter(total, heading, _ISOLATION if could_isolate else "")
    _say(heading)
    if could_isolate:
        _say_once(_ISOLATION)
    return Progress(total, "cases", _PATIENCE)


def tracked(items: Sequence[T], title: str, unit: str) -> Iterator[T]:
    with Progress(len(items), unit) as shown:
        shown.show(title)
        for item in items:
            yield item
            shown.advance()


def _say(line: str) -> None:
    print(f"ulpcheck: {line}", flush=True)


_say_once = functools.cache(_say)
