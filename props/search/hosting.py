"""Speaking to the user's own Hypothesis test, from inside it. Outside any test, these do nothing."""

import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress

import hypothesis
from hypothesis import control
from hypothesis.errors import InvalidArgument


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


@contextmanager
def untimed() -> Iterator[None]:
    """Keeps a block out of the test's deadline, which leaves out the time that draws take.

    The health check of slow draws would count it, so it is taken back when the example ends. Should
    Hypothesis stop keeping these times, a slow check meets the deadline, whose error names the remedy.
    """
    start = time.perf_counter()
    yield
    if hypothesis.currently_in_test_context():
        times = getattr(control.current_build_context().data, "draw_times", {})
        times[__name__] = times.get(__name__, 0) + time.perf_counter() - start
        control.cleanup(lambda: times.pop(__name__, None))


class _Note:
    def __init__(self, text: str) -> None:
        self.text, self.was_formatted = text, False

    def __repr__(self) -> str:
        self.was_formatted = True
        return self.text
