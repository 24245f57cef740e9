"""Runs the zoo's correct kernels on so many drawn cases, beside the boundary ones, and counts the failures.
An inconclusive run counts as one.

python -m benchmarks.false_alarms CASES [OPERATOR ...]
"""

import sys

import ulpcheck
from benchmarks.running import verify
from benchmarks.zoo import CORRECT


def main(cases: int, operators: list[str]) -> int:
    entries = [entry for entry in CORRECT.values() if entry.operator in (operators or [entry.operator])]
    runs = [(entry, dtype) for entry in entries for dtype in entry.dtypes]
    judged = reached = alarms = 0
    for seed, (entry, dtype) in enumerate(runs, cases):  # so that a run of another length draws other cases
        settings = {"dtype": dtype, "examples": -(-cases // len(runs)), "seed": seed, **entry.settings}
        try:
            report = verify(entry.operator, entry.kernel, **settings)
        except (ulpcheck.Failure, ulpcheck.Inconclusive) as failure:
            report, alarms = failure.report, alarms + 1
            print(failure)
        judged, reached = judged + report.cases, reached + sum(run.typical for run in report.runs)
        print(f"{entry.name}, {dtype}: {report.cases} cases, error/bound {report.ratio:.2f}", flush=True)
    print(f"{alarms} false alarm(s) in {judged} cases of {len(entries)} kernels")
    print(f"{reached} of them reached the typical-error test")
    return 1 if alarms else 0


if __name__ == "__main__":
    sys.exit(main(int(sys.argv[1]), sys.argv[2:]))
