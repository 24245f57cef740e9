"""What a run may spend. It is counted in work, so that a seed repeats a run; a limit of time is optional.

The unit of work is one operation on one element, which takes the screen about ten nanoseconds.
"""

import math
import time
from collections.abc import Callable
from dataclasses import dataclass
from enum import Enum

EXAMPLES = 20
# What a default run may spend on its cases. Only a large shape or a long reference reaches it.
WORK = 8e8
# A user who pins a shape has asked for its cost, and gets so many times the work.
AT_A_PINNED_SHAPE = 3


class Share(Enum):
    """A part of a run. Each has a share of its own, since the cases alone would take all.

    It has a share of the work, a number of cases however much work they are, and the share of the time by
    which it must end.
    """

    CASES = 1, 0, 0.6
    AFTER_A_FAILURE = 1 / 2, 1, 0.6  # the rest of the cases
    BANDS = 5 / 4, 2, 0.65  # the run is inconclusive if one stays blind
    STATES = 1 / 4, 1, 0.75
    BLOCKS = 1, 1, 0.85  # sizes around those of an autotuner's configs
    WORSENING = 1 / 8, 0, 0.8
    HINTS = 1 / 4, 5, 0.87
    SHRINKING = 1 / 4, 2, 0.95


@dataclass(frozen=True)
class Budget:
    """For one kernel and dtype."""

    examples: int | None = None  # cases to draw whatever their work; by default as many as the work allows
    work: float = WORK
    seconds: float = math.inf
    is_brief: bool = False  # only the short list of boundary cases, for a sweep over hundreds of kernels
    explains: bool = True  # or else the first failure ends the run, and is reported as it was found
    # An audit gives all its `seconds` to the cases, and then explains what it found.
    spends_time_on_cases: bool = False

    def draws(self, breadth: int = 1) -> float:
        if self.examples is not None:
            return self.examples
        return math.inf if self.is_endless else breadth * EXAMPLES

    @property
    def is_endless(self) -> bool:
        return self.spends_time_on_cases and self.seconds < math.inf and self.examples is None


class Spent(Exception):
    """The part that is running has used its share, or the user has interrupted."""


class Meter:
    """What a run has spent of its budget."""

    def __init__(self, budget: Budget, is_interrupted: Callable[[], bool] = lambda: False) -> None:
        self.is_interrupted = is_interrupted
        self.budget, self.share, self.work = budget, Share.CASES, 0.0
        self.first_case = 0.0  # the work of that
        self._start = time.monotonic()
        self._most_work = self._deadline = math.inf

    def begin(self, share: Share) -> None:
        budget, self.share, (work, cases, until) = self.budget, share, share.value
        self._most_work = self.work + max(work * budget.work, cases * self.first_case)
        if budget.spends_time_on_cases:
            until = 1 if share in (Share.CASES, Share.AFTER_A_FAILURE, Share.STATES) else math.inf
        self._deadline = self._start + until * budget.seconds
        if budget.is_endless and share in (Share.CASES, Share.STATES):
            self._most_work = math.inf
        elif not budget.explains and share in (Share.HINTS, Share.SHRINKING):
            self._most_work = -math.inf

    @property
    def is_late(self) -> bool:
        return time.monotonic() > self._deadline

    @property
    def is_short_of_time(self) -> bool:
        """A fifth of it has gone, so what is thorough must wait for what is new."""
        return time.monotonic() > self._start + self.budget.seconds / 5

    @property
    def is_spent(self) -> bool:
        return self.work > self._most_work or self.is_late or self.is_interrupted()
