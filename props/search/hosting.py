"""Speaking to the user's own Hypothesis test, from inside it. Outside any test, these do nothing."""

import random
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from typing import TypeVar

import hypothesis
from hypothesis import strategies as st
from hypothesis.errors import Frozen, InvalidArgument

from ulpcheck.props.cases.plan import Draw
from ulpcheck.props.search.strategies import FAR

T = TypeVar("T")

_WATCHED = 11
_LARGE, _BALLAST = 2**15, 400


def steer(score: float, label: str) -> None:
    with suppress(InvalidArgument):  # there is no test, or this example has already given that label a score
        hypothesis.target(score, label=label)


def count(event: str) -> None:
    if hypothesis.currently_in_test_context():
        hypothesis.event(event)


def is_reported(text: str) -> bool:
    """Whether the user will see this example. Hypothesis formats a note only then, so `text` is noted."""
    if not hypothesis.currently_in_test_context():
        return True
    hypothesis.note(note := _Note(text))
    return note.was_formatted


class Clock:
    """Keeps checks out of a test's deadline, in which Hypothesis does not count what happens during a draw.

    Its health check does count that, from a run's simplest example through the next ten. Those stay under the
    deadline, whose error names the remedy, and are kept small.
    """

    def __init__(self) -> None:
        self._watched = 0

    def draw(self, draw: st.DrawFn, strategy: st.SearchStrategy[Draw]) -> "tuple[Draw, HostedExample]":
        chooser = draw(st.randoms(use_true_random=False))
        is_simplest = chooser.randint(FAR, FAR + 2**20) == FAR
        found = draw(strategy)
        # Hypothesis keeps its first examples small, and measures them by their number of draws.
        for _ in range(_BALLAST * (found.elements > _LARGE)):
            chooser.randint(0, 0)
        self._watched = _WATCHED if is_simplest else max(self._watched - 1, 0)
        return found, HostedExample(draw(st.data()), is_early=self._watched > 0)


@dataclass(frozen=True)
class HostedExample:
    data: st.DataObject
    is_early: bool

    def untimed(self, work: Callable[[], T], text: str) -> T:
        results: list[T] = []
        states = [random.getstate()]

        @st.composite
        def working(draw: st.DrawFn) -> _Note:
            draw(st.none())
            try:
                results.append(work())
            finally:  # Hypothesis warns if a draw moves this generator, and a kernel may
                states.append(random.getstate())
                random.setstate(states[0])
            return _Note(text)

        if hypothesis.currently_in_test_context() and hypothesis.settings().deadline is not None:
            with suppress(Frozen):  # the case was kept from an earlier example
                self.data.draw(working(), label="ulpcheck")
            random.setstate(states[-1])
        return results[0] if results else work()


class _Note:
    def __init__(self, text: str) -> None:
        self.text, self.was_formatted = text, False

    def __repr__(self) -> str:
        self.was_formatted = True
        return self.text
