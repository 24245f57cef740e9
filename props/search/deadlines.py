"""When each part of a search must end, if it has a limit of time."""

import math
import time
from dataclasses import dataclass


@dataclass(frozen=True)
class Deadlines:
    """Each is a reading of `time.monotonic`. A case that has begun is finished."""

    cases: float = math.inf  # the boundary cases and the drawn ones
    states: float = math.inf  # the states of training
    diagnosis: float = math.inf  # worsening, hints and shrinking

    @staticmethod
    def within(seconds: float) -> "Deadlines":
        """The later parts get a share of their own, since cases alone would take all."""
        now = time.monotonic()
        return Deadlines(now + 0.65 * seconds, now + 0.8 * seconds, now + 0.95 * seconds)

    @staticmethod
    def searching_for(seconds: float) -> "Deadlines":
        """An audit draws cases for all its time, and then explains what it found."""
        end = time.monotonic() + seconds
        return Deadlines(end, end)


def has_passed(deadline: float) -> bool:
    return time.monotonic() > deadline
