"""Scores the 40 faulty and 40 correct kernels at real sizes.

Each gets a default run, which a first failure ends.

python -m benchmarks.real_sizes [NAME ...]
"""

import sys

from benchmarks.zoo.entry import Entry
from benchmarks.zoo.real_sizes import CORRECT, FAULTY
from ulpcheck.props import operators
from ulpcheck.props.search.budget import Budget
from ulpcheck.report.model import Report
from ulpcheck.runs import running
from ulpcheck.runs.jobs import jobs


def verdict(entry: Entry) -> str:
    (job,) = jobs(operators.find(entry.operator), entry.kernel, dtype=entry.dtypes[0], **entry.settings)
    run = running.run(job, Budget(explains=False), 0)
    report = Report(0, [run], {})
    print(f"{entry.name}: {report.verdict}, resolution {report.resolution:.1e}", flush=True)
    if (report.verdict == "pass") != (entry.name in CORRECT):
        print(report)
    return report.verdict


def main(words: list[str]) -> None:
    names = words or [*CORRECT, *FAULTY]
    correct = [verdict(CORRECT[name]) for name in names if name in CORRECT]
    faulty = [verdict(FAULTY[name]) for name in names if name in FAULTY]
    print(f"caught {faulty.count('fail')} of {len(faulty)}; passed {correct.count('pass')} of {len(correct)}")


if __name__ == "__main__":
    main(sys.argv[1:])
