"""What a run may spend. It is counted in work, so that a seed repeats a run; a limit of time is optional.

The unit of work is one operation on one element, which takes the screen about ten nanoseconds.
"""

import math
import time
from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

EXAMPLES = 20
# What a default run may spend on its cases. Only a large shape or a long reference reaches it.
WORK = 8e8
# A user who pins a shape has asked for its cost, and gets so many times the work.
AT_A_PINNED_SHAPE = 3


class Share(NamedTuple):
    """A part of a run. Each has a share of its own, since the cases alone would take all."""

    work: float  # a share of the budget's
    cases: int  # that it gets however much work they are
    until: float  # the share of the time by which it must end


CASES = Share(1, 0, 0.6)
AFTER_A_FAILURE = Share(1 / 2, 1, 0.6)  # the rest of the cases
COARSE_BANDS = Share(1 / 4, 1, 0.65)
BLIND_BANDS = Share(1, 1, 0.65)  # the run is inconclusive otherwise
STATES = Share(1 / 4, 1, 0.75)
BLOCKS = Share(1, 1, 0.85)  # sizes around those of an autotuner's configs
WORSENING = Share(1 / 8, 0, 0.8)
HINTS = Share(1 / 4, 3, 0.87)
SHRINKING = Share(1 / 4, 2, 0.95)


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
        self.budget, self.work = budget, 0.0
        self.first_case = 0.0  # the work of that
        self._start = time.monotonic()
        self._most_work = self._deadline = math.inf

    def begin(self, share: Share) -> None:
        budget = self.budget
        self._most_work = self.work + max(share.work * budget.work, share.cases * self.first_case)
        if not budget.explains and share in (AFTER_A_FAILURE, WORSENING, HINTS, SHRINKING):
            self._most_work = -math.inf
        if not budget.spends_time_on_cases:
            self._deadline = self._start + share.until * budget.seconds
        elif share in (CASES, AFTER_A_FAILURE, STATES):
            self._deadline = self._start + budget.seconds
        else:
            self._deadline = math.inf

    @property
    def is_out_of_work(self) -> bool:
        return self.work > self._most_work

    @property
    def is_late(self) -> bool:
        return time.monotonic() > self._deadline

    @property
    def is_short_of_time(self) -> bool:
        """A fifth of it has gone, so what is thorough must wait for what is new."""
        return time.monotonic() > self._start + self.budget.seconds / 5

    @property
    def is_spent(self) -> bool:
        return self.is_out_of_work or self.is_late or self.is_interrupted()
