"""The verdicts, which are plain strings, and their one order. Nothing here loads torch."""

from collections.abc import Iterable

# A huge case that did not fit in memory, or that the kernel does not claim to handle.
UNJUDGED = ("refused", "skipped")
# Every element is within its bound, or a known fault explains it.
ACCEPTED = ("known", "pass")
# "stopped" is a direction whose search ended at a failure in the other.
GRAVEST_FIRST = ("fail", "stopped", "inconclusive", *UNJUDGED, *ACCEPTED)


def gravest(verdicts: Iterable[str]) -> str:
    """Where nothing was judged, nothing could have been seen."""
    return min(verdicts, key=GRAVEST_FIRST.index, default="inconclusive")


def overall(verdicts: Iterable[str]) -> str:
    """What they come to for a test or an exit status: "pass", "fail" or "inconclusive"."""
    worst = gravest(verdicts)
    return "pass" if worst in ACCEPTED else "fail" if worst == "fail" else "inconclusive"


# How bad a failure is, the worst first. Settings and reports hold these names.
CRASH, GROSS_ERROR, EXTREME, PRECISION = "crash", "gross", "extreme", "precision"
RANKS = (CRASH, GROSS_ERROR, EXTREME, PRECISION)
