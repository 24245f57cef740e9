"""The search's random half: Hypothesis draws themes and choices, and steers towards large errors."""

import random
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import hypothesis
import numpy as np
from hypothesis import strategies as st

from ulpcheck.props.cases.plan import Sketch, Space, Theme, sketch
from ulpcheck.props.cases.sizes import LADDER, Unfit
from ulpcheck.props.cases.values import FAMILIES, WELL_MIXED

# Hypothesis mixes integers that it finds in imported source code into its draws, so a seed's cases would
# depend on which other tests were collected. No source has constants this far out.
_ORIGIN = 0x5DEECE66D1B7A000
# Steering trades breadth for depth, which pays only in a long run.
_STEER_FROM = 1000

_SHORT = [size for size in LADDER if 0 < size <= 130]
_MEDIUM = [size for size in LADDER if 130 < size <= 5000]
_LONG = [size for size in LADDER if size > 5000]
_FEW = [1, 2, 2, 3, 4, 5, 8, 17]
# Widths and rows, repeated for weight: small cases are cheap and find most faults.
_SCALES = [(_SHORT, _FEW)] * 24 + [(_FEW, _SHORT)] * 5 + [(_SHORT, _SHORT)] * 2 + [(_MEDIUM, _FEW)] * 5
_SCALES += [(_FEW, _MEDIUM)] * 2 + [(_LONG, [1, 1, 2]), ([1, 2, 3], _LONG)]
_VALUES = ["normal", "normal", WELL_MIXED, *FAMILIES]


@st.composite
def sketches(draw: st.DrawFn, space: Space) -> Sketch:
    # Each call is a choice of Hypothesis's. With a strategy for each, it would spend half the cases on
    # near copies of the one before, made by copying one choice over another.
    chooser = draw(st.randoms(use_true_random=False))

    def index(count: int) -> int:
        return chooser.randint(_ORIGIN, _ORIGIN + count - 1) - _ORIGIN

    def pick(candidates: list[Any]) -> Any:
        return candidates[index(len(candidates))]

    def size(candidates: list[int]) -> int:
        """Now and then any size in their range, since a kernel may block by a number that is not listed."""
        return (
            int(pick(candidates)) if index(4) else candidates[0] + index(candidates[-1] - candidates[0] + 1)
        )

    widths, rows = pick(_SCALES)
    values = pick(_VALUES)
    theme = Theme(
        size(widths),
        size(rows),
        values,
        others=pick(["normal", None, None, values]),
        layout=pick(["contiguous", None, None]),
        plants=values != WELL_MIXED and not index(5),
        thin=not index(10),
    )
    for _ in range(8):
        try:
            return sketch(space, theme, index)
        except Unfit:
            continue
    return hypothesis.reject()


class _Stop(BaseException):
    """Leaves Hypothesis's loop at once. It would replay and shrink an Exception."""


def explore(space: Space, examples: int, seed: int, visit: Callable[[Sketch], float | None]) -> None:
    """Calls `visit` on drawn sketches until it returns None. Otherwise it returns a score to maximise."""
    steers = examples >= _STEER_FROM
    outside = [random.getstate(), np.random.get_state()]

    @hypothesis.seed(seed)
    @hypothesis.settings(
        hypothesis.settings.get_profile("default"),
        max_examples=max(examples, 1),
        database=None,
        deadline=None,
        derandomize=False,
        phases=[hypothesis.Phase.generate, *[hypothesis.Phase.target] * steers],
        suppress_health_check=list(hypothesis.HealthCheck),
        verbosity=hypothesis.Verbosity.quiet,
    )
    @hypothesis.given(sketches(space))
    def search(drawn: Sketch) -> None:
        try:
            with _random_state(outside):
                score = visit(drawn)
        except Exception as error:
            raise _Stop(error) from error
        if score is None:
            raise _Stop(None)
        if steers:
            hypothesis.target(score)

    try:
        if examples:
            search()
    except hypothesis.errors.Unsatisfiable:
        pass  # the boundary recipes have run, and the report counts the cases
    except _Stop as stop:
        if stop.args[0]:
            raise stop.args[0] from None


@contextmanager
def _random_state(states: list[Any]) -> Iterator[None]:
    """Hypothesis reseeds the global generators for each example, which would hide a flaky kernel."""
    random.setstate(states[0])
    np.random.set_state(states[1])
    try:
        yield
    finally:
        states[:] = random.getstate(), np.random.get_state()
