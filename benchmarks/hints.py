"""How the scoreboard's faults are explained: by a right or a wrong hint, by evidence alone, or not at all.

python -m benchmarks.hints [PATTERN ...]

A hint is right if it is of the kind that the zoo records for the fault, or names an option that the fault's
description does.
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
    r"loses it at|first rounds at|first wrong call": ("precision", "rare value"),
}
_HINTS = ("passes when: ", "loses it at: ", "first rounds at: ", "first wrong call: ")


def grade(entry: Entry) -> tuple[str, list[str]]:
    try:
        verify(entry.operator, entry.kernel, dtype=entry.dtypes[0], examples=20, **entry.settings)
    except ulpcheck.Failure as failure:
        lines = [each.strip() for each in str(failure).splitlines()]
    else:
        return "missed", []
    hints = [each for each in lines if each.startswith(_HINTS)]
    if not hints:
        evidence = [each for each in lines if each.startswith("fails: ")]
        return "evidence alone" if evidence else "absent", evidence
    return "right" if all(_fits(entry, each) for each in hints) else "wrong", hints


def _fits(entry: Entry, hint: str) -> bool:
    told = f"{entry.name} {entry.description}".lower()
    options = re.findall(r"(\w+) is [^;]*fixed=", hint)
    if options:
        return entry.kind == "option" or any(
            word in told for name in options for word in name.split("_") if word not in ("is", "weight")
        )
    return any(re.search(words, hint) and entry.kind in kinds for words, kinds in _FITS.items())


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
