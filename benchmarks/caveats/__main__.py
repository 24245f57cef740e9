"""Scores the kernels whose names match, each in a process of its own.

python -m benchmarks.caveats [PATTERN ...]
"""

import os
import sys
import tempfile
from collections import Counter
from collections.abc import Sequence
from fnmatch import fnmatchcase
from functools import partial

from benchmarks.gate.__main__ import ONE_THREAD
from benchmarks.gate.processes import Caps, run_capped
from benchmarks.gate.results import line

from .registry import SUBJECTS
from .scoring import outcome


def main(patterns: Sequence[str]) -> None:
    os.environ.update(ONE_THREAD)
    counts = {"wrong": Counter[str](), "mended": Counter[str]()}
    with tempfile.TemporaryDirectory(prefix="ulpcheck-caveats-") as folder:
        tasks = {
            f"{side}/{name}": partial(outcome, name, side == "wrong", folder)
            for name in SUBJECTS
            for side in counts
            if any(fnmatchcase(f"{side}/{name}", each) for each in patterns or ["*"])
        }
        if not tasks:
            raise SystemExit("no name matches; a pattern looks like 'wrong/*' or '*router*'")
        for name, result in run_capped(
            tasks, Caps(6, 120), 2, ["benchmarks.caveats.scoring", "ulpcheck.api"]
        ):
            counts[name.partition("/")[0]][result.outcome] += 1
            print(line(name, result), flush=True)
    for side, found in counts.items():
        print(f"{side}: {', '.join(f'{count} {what}' for what, count in found.most_common())}")


if __name__ == "__main__":
    main(sys.argv[1:])
