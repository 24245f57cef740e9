"""One run of one case: the user's example, with its own values and strides."""

from dataclasses import replace

from ulpcheck.props.cases.case import Case
from ulpcheck.props.cases.covering import Covering
from ulpcheck.props.cases.layouts import Placement
from ulpcheck.props.cases.plan import new_draw
from ulpcheck.props.references.operator import OfReference
from ulpcheck.props.search.batches import Examined
from ulpcheck.props.search.budget import Budget
from ulpcheck.report.results import Run
from ulpcheck.runs.jobs import Job
from ulpcheck.runs.running import searching, written_up


def run(job: Job, seed: int) -> Run:
    """`seed` decides the upstream gradients."""
    operator = job.space.operator
    assert isinstance(operator, OfReference)
    assert operator.sampling.example is not None
    draw = new_draw(job.space, operator.sampling.example, Covering(seed))
    case = _with_its_strides(draw.build(operator), operator)
    with searching(job, Budget()) as search:
        examiner, search.most_spot_checks = search.examiner, 0
        expected = replace(examiner.expected(case, draw), shows_resolution=False)
        search.enter(Examined(examiner.examine(case, expected), None))
        return written_up(job, search, seed)


def _with_its_strides(case: Case, operator: OfReference) -> Case:
    """A recipe has only the strides that the search draws."""
    own = {
        name: Placement(strides)
        for name, strides in operator.strides.items()
        if not operator.tensors[name].is_dense and case.tensors[name].size
    }
    return replace(case, placements=case.placements | own)
