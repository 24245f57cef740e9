"""Misuse, and the one warning.

numpy and torch raise ValueError and TypeError too, and from them those mean a bug.
"""

import warnings
from collections.abc import Sequence

_MOST_LINES = 12


class BadValue(ValueError):
    """ulpcheck was given a value that it cannot use. The message has the remedy."""


class BadType(TypeError):
    """ulpcheck was given the wrong kind of thing. The message has the remedy."""


MISUSE = (BadValue, BadType)


class OutsideDomain(BadValue):
    """A case that says nothing of a kernel, since the formula has no one result for it."""


class Undecided(OutsideDomain):
    """A case that the reference takes, but with more right results than can be followed."""


class Untraceable(OutsideDomain):
    """A case that the reference takes, and on which ulpcheck itself failed."""


class UncheckedWarning(UserWarning):
    """Something was not checked, though nothing failed. The message says what."""

    __module__ = "ulpcheck"


def warn(subject: str, lines: Sequence[str], depth: int) -> None:
    """One warning for them all, at the line `depth` calls above the caller."""
    if lines:
        more = [f"and {len(lines) - _MOST_LINES} more, which the report has"] if lines[_MOST_LINES:] else []
        text = "\n  ".join([f"ulpcheck did not check all of {subject}:", *lines[:_MOST_LINES], *more])
        warnings.warn(text, UncheckedWarning, stacklevel=depth + 2)
