"""A search's own runs of Hypothesis, to draw cases and to shrink one of them."""

import random
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from typing import Any

import hypothesis
import numpy as np
from hypothesis import Phase

from ulpcheck.props.cases.plan import Sketch, Space
from ulpcheck.props.search.strategies import sketches

# Steering trades breadth for depth, which pays only in a long run.
_STEER_FROM = 1000


class _Stop(BaseException):
    """Leaves Hypothesis's loop at once. It would replay and shrink an Exception."""


class _Wrong(Exception):
    """What Hypothesis shrinks."""


def explore(space: Space, examples: int, seed: int, visit: Callable[[Sketch], float | None]) -> None:
    """Calls `visit` on drawn sketches until it returns None. Otherwise it returns a score to maximise."""
    run = _Run(space, examples, seed)

    def step(found: Sketch) -> float:
        score = visit(Drawn(**vars(found), run=run, number=len(run.scores)))
        if score is None:
            raise _Stop(None)
        run.scores.append(score)
        return score

    if examples:
        run.execute(step)


@dataclass(frozen=True, kw_only=True)
class Drawn(Sketch):
    run: "_Run"
    number: int

    def shrink(self, fails: Callable[[Sketch], bool], is_interrupted: Callable[[], bool]) -> None:
        """Has Hypothesis try simpler sketches on `fails`, which may raise to end that.

        It shrinks only what it has just drawn, so the run is drawn again up to here, with no kernel.
        """
        earlier = iter(self.run.scores[: self.number])

        def step(found: Sketch) -> float:
            if is_interrupted():
                raise _Stop(None)
            if (score := next(earlier, None)) is None and fails(found):
                raise _Wrong
            return score or 0.0

        with suppress(_Wrong, hypothesis.errors.Flaky):
            self.run.execute(step, [Phase.shrink])


@dataclass
class _Run:
    space: Space
    examples: int
    seed: int
    scores: list[float] = field(default_factory=list)

    def execute(self, step: Callable[[Sketch], float], phases: Sequence[Phase] = ()) -> None:
        steers = self.examples >= _STEER_FROM
        outside = [random.getstate(), np.random.get_state()]

        @hypothesis.seed(self.seed)
        @_settings(self.examples, [Phase.generate, *([Phase.target] if steers else []), *phases])
        @_given(self.space)
        def search(found: Sketch) -> None:
            with _random_state(outside), _stopping():
                score = step(found)
            if steers:
                hypothesis.target(score)

        try:
            search()
        except hypothesis.errors.Unsatisfiable:
            pass  # the boundary recipes have run, and the report counts the cases
        except _Stop as stop:
            if stop.args[0]:
                raise stop.args[0] from None


def _settings(examples: int, phases: Sequence[Phase]) -> hypothesis.settings:
    return hypothesis.settings(
        hypothesis.settings.get_profile("default"),
        max_examples=examples,
        database=None,
        deadline=None,
        derandomize=False,
        phases=phases,
        report_multiple_bugs=False,
        suppress_health_check=list(hypothesis.HealthCheck),
        verbosity=hypothesis.Verbosity.quiet,
    )


def _given(space: Space) -> Callable[[Callable[[Sketch], None]], Callable[[], None]]:
    """Hypothesis refuses to make this decorator in a thread that is running one of its tests."""
    with ThreadPoolExecutor(1) as pool:
        return pool.submit(lambda: hypothesis.given(sketches(space))).result()


@contextmanager
def _stopping() -> Iterator[None]:
    try:
        yield
    except _Wrong:
        raise
    except Exception as error:
        raise _Stop(error) from error


@contextmanager
def _random_state(states: list[Any]) -> Iterator[None]:
    """Hypothesis reseeds the global generators for each example, which would hide a flaky kernel."""
    random.setstate(states[0])
    np.random.set_state(states[1])
    try:
        yield
    finally:
        states[:] = random.getstate(), np.random.get_state()
