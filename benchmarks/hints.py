"""How the scoreboard's faults are explained: by a right or a wrong hint, by evidence alone, or not at all.

python -m benchmarks.hints [PATTERN ...]

A hint is right if it is of the kind that the zoo records for the fault. The few that fit across kinds are
listed here, model-labelled.
"""

import re
import sys
import warnings
from collections import Counter
from fnmatch import fnmatchcase

import ulpcheck
from benchmarks.running import verify
from benchmarks.zoo import FAULTY, Entry

# What a hint says, and the kinds of fault that it fits.
_FITS = {
    r"contract": ("precision",),
    r"is contiguous": ("stride",),
    r"has no -inf": ("rare value",),
    r"fixed=": ("option",),
    r"loses it at|first rounds at|first wrong call": ("precision", "rare value"),
}
_ALSO_RIGHT: tuple[str, ...] = ()
_HINTS = ("passes when: ", "loses it at: ", "first rounds at: ", "first wrong call: ")


def grade(entry: Entry) -> tuple[str, list[str]]:
    try:
        verify(entry.operator, entry.kernel, dtype=entry.dtypes[0], examples=20, **entry.settings)
    except ulpcheck.Failure as failure:
        lines = [each.strip() for each in str(failure).splitlines()]
    else:
        return "missed", []
    hints = [each for each in lines if each.startswith(_HINTS) and "the case is left out" not in each]
    if not hints:
        evidence = [each for each in lines if each.startswith("fails: ")]
        return "evidence alone" if evidence else "absent", evidence
    fit = [
        any(re.search(words, each) and entry.kind in kinds for words, kinds in _FITS.items())
        for each in hints
    ]
    return "right" if all(fit) or entry.name in _ALSO_RIGHT else "wrong", hints


def main(patterns: list[str]) -> int:
    warnings.simplefilter("ignore")
    counts: Counter[str] = Counter()
    for entry in FAULTY.values():
        if any(fnmatchcase(entry.name, each) for each in patterns or ["*"]):
            result, lines = grade(entry)
            counts[result] += 1
            print(f"{result}: {entry.name} ({entry.kind}): {' | '.join(lines)}", flush=True)
    print(", ".join(f"{count} {result} ({count / counts.total():.0%})" for result, count in counts.items()))
    return counts["missed"]


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
