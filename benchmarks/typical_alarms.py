"""Gives the zoo's correct kernels well-mixed cases until so many have reached the typical-error test.

Every failure counts, with no second try on fresh values, as in `judge`.

python -m benchmarks.typical_alarms CASES [OPERATOR ...]
"""

import contextlib
import itertools
import sys
from collections.abc import Iterator

from benchmarks.zoo import CORRECT
from ulpcheck.props import operators
from ulpcheck.props.cases.plan import Plan, Scenario
from ulpcheck.props.cases.sizes import Unfit
from ulpcheck.props.cases.values import WELL_MIXED, Stream
from ulpcheck.props.search.examiner import Examiner
from ulpcheck.props.verdicts.judge import Judgement, judge
from ulpcheck.runs.jobs import Job, jobs

# A kernel whose bounds are sharp seldom reaches the test, and is left after so many in a row that do not.
_PATIENCE = 12


def judgements(job: Job, seed: int) -> Iterator[Judgement]:
    """Of widths up to 8,192, evenly in their logarithm, and from 128 to 16,384 elements."""
    stream = Stream(seed, "typical")
    with Examiner(job.kernel, job.conditions) as examiner:
        while True:
            width, elements = (
                int(2 ** (least + span * stream.uniform())) for least, span in [(1, 12), (7, 7)]
            )
            scenario = Scenario(width, max(elements // width, 1), WELL_MIXED, unusual=not stream.index(3))
            with contextlib.suppress(Unfit):
                case = Plan(job.space, scenario, stream.index).finish().build(job.space.operator)
                yield judge(case, examiner.run(case), job.conditions.contract, confirm=False)


def main(cases: int, names: list[str]) -> int:
    entries = [entry for entry in CORRECT.values() if entry.operator in (names or [entry.operator])]
    runs = [(entry, dtype) for entry in entries for dtype in entry.dtypes if dtype != "float64"]
    judged = reached = alarms = 0
    nearest = 0.0
    for number, (entry, dtype) in enumerate(runs):
        (job,) = jobs(operators.find(entry.operator), entry.kernel, dtype=dtype, **entry.settings)
        # What earlier kernels left of their shares goes to the later ones.
        share, ratios, idle = -(-(cases - reached) * 2 // (len(runs) - number + 1)), list[float](), 0
        for judgement in itertools.takewhile(lambda _: len(ratios) < share, judgements(job, cases + number)):  # noqa: B023
            found = [each.typical.evidence.ratio for each in judgement.scores.values() if each.typical]
            ratios += [max(found)] if found else []
            judged, idle = judged + 1, 0 if found else idle + 1
            if judgement.problems:
                alarms += 1
                print(judgement)
            if idle == _PATIENCE:
                break
        reached, nearest = reached + len(ratios), max([nearest, *ratios])
        print(
            f"{entry.name}, {dtype}: {len(ratios)} reached it, figure/limit {max(ratios, default=0):.2f}",
            flush=True,
        )
    print(f"{alarms} false alarm(s) in {judged} cases, of which {reached} reached the typical-error test")
    print(f"the nearest figure was {nearest:.2f} of its limit")
    return 1 if alarms else 0


if __name__ == "__main__":
    sys.exit(main(int(sys.argv[1]), sys.argv[2:]))
