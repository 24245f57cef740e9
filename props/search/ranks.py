"""What explains a failure on several ranks."""

from collections.abc import Iterator
from dataclasses import replace

import numpy as np

from ulpcheck.props.search.examiner import Examiner
from ulpcheck.props.verdicts.judge import Judgement


def by_summing(examiner: Examiner, judgement: Judgement) -> Iterator[str]:
    """Each rank may hold only its own part of a gradient."""
    case = judgement.case
    wrong = [each.subject for each in judgement.problems if each.cause == "value"]
    if not (examiner.kernel.shared and wrong and all(case.direction(x) == "backward" for x in wrong)):
        return
    first = examiner.run(case)
    if not first.others or not all(set(wrong) <= each.outputs.keys() for each in (first, *first.others)):
        return
    sums = {
        name: sum(len(x.ranks) * x.outputs[name].astype(np.float64) for x in (first, *first.others))
        for name in wrong
    }
    outputs = first.outputs | {name: np.asarray(x, first.outputs[name].dtype) for name, x in sums.items()}
    if examiner.screen(case, replace(first, outputs=outputs, others=())).verdict == "pass":
        yield (
            f"{', '.join(wrong)} is summed over the ranks (every rank must give the whole gradient; if the "
            "kernel takes a slice of an input, take it with DTensor.from_local(x, mesh).redistribute(...))"
        )
