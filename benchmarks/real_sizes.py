"""Scores the 40 faulty and 40 correct kernels at real sizes.

A faulty one gets a default `verify`. A correct one would take minutes, so unless `--whole` is given it gets
the audit's short list of boundary cases, and 10 drawn ones.

python -m benchmarks.real_sizes [--whole] [NAME ...]
"""

import sys
from dataclasses import replace

from benchmarks.zoo.entry import Entry
from benchmarks.zoo.real_sizes import CORRECT, FAULTY
from ulpcheck.props import operators
from ulpcheck.report.model import Report
from ulpcheck.runs import running
from ulpcheck.runs.jobs import jobs


def verdict(entry: Entry, is_brief: bool) -> str:
    (job,) = jobs(operators.find(entry.operator), entry.kernel, dtype=entry.dtypes[0], **entry.settings)
    run = running.run(
        replace(job, space=replace(job.space, brief=is_brief)),
        (10 if is_brief else 200) // job.space.stride,
        0,
    )
    report = Report(0, [run], {})
    print(f"{entry.name}: {report.verdict}, resolution {report.resolution:.1e}", flush=True)
    if (report.verdict == "pass") != (entry.name in CORRECT):
        print(report)
    return report.verdict


def main(words: list[str]) -> None:
    names = [word for word in words if word != "--whole"] or [*CORRECT, *FAULTY]
    correct = [verdict(CORRECT[name], "--whole" not in words) for name in names if name in CORRECT]
    faulty = [verdict(FAULTY[name], False) for name in names if name in FAULTY]
    print(f"caught {faulty.count('fail')} of {len(faulty)}; passed {correct.count('pass')} of {len(correct)}")


if __name__ == "__main__":
    main(sys.argv[1:])
