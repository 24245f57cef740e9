"""Misuse, the one warning, and how a message lists things.

numpy and torch raise ValueError and TypeError too, and from them those mean a bug.
"""

import warnings
from collections.abc import Iterable, Sequence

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
        text = "\n  ".join([f"ulpcheck did not check all of {subject}:", *at_most(lines, _MOST_LINES)])
        warnings.warn(text, UncheckedWarning, stacklevel=depth + 2)


def at_most(items: Iterable[str], most: int) -> list[str]:
    """Each once, as far as they fit."""
    distinct = list(dict.fromkeys(items))
    return [*distinct[:most], f"and {len(distinct) - most} more"] if distinct[most:] else distinct


def listed(names: Iterable[str], most: int = 4) -> str:
    *first, last = at_most(names, most) or [""]
    return f"{', '.join(first)} and {last.removeprefix('and ')}" if first else last
