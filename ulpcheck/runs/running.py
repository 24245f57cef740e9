"""Running a job."""

import math
import time
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace

from ulpcheck import settings
from ulpcheck.props import operators
from ulpcheck.props.cases.case import Case
from ulpcheck.props.kernel.signature import bind
from ulpcheck.props.references.operator import OfReference
from ulpcheck.props.search.examiner import Examiner
from ulpcheck.props.search.search import Search
from ulpcheck.props.search.sight import Survey
from ulpcheck.props.verdicts.known import KnownFault, read
from ulpcheck.props.watching.culprits import Calls
from ulpcheck.report.model import Run
from ulpcheck.runs import corpus
from ulpcheck.runs.findings import finding
from ulpcheck.runs.jobs import Job

_ONLY_TRIVIAL = "the kernel refused every case wider than 1; pass a shape= that it takes"
_REMEDY = "pass a shape= without such sums, a wider dtype=, or a formula for fewer steps"


def run(
    job: Job,
    examples: int | None,
    seed: int,
    on_case: Callable[[], object] = lambda: None,
    *,
    first: Sequence[Case] = (),
    seconds: float = math.inf,
    is_interrupted: Callable[[], bool] = lambda: False,
) -> Run:
    """`first` and the corpus, the boundary cases, then `examples` drawn ones; or with None, for `seconds`."""
    deadline = time.monotonic() + seconds
    with Examiner(job.kernel, job.conditions, known(job)) as examiner:
        search = Search(job.space, examiner, on_case, lambda: time.monotonic() > deadline, is_interrupted)
        search.failing_ranks = settings.current().fail_on
        search.revisit([*first, *corpus.corpus(job.space)])
        search.run(examples, seed)
        return written_up(job, search, seed)


def rerun(job: Job, case: Case, seed: int) -> Run:
    """One case and no other."""
    with Examiner(job.kernel, job.conditions, known(job)) as examiner:
        search = Search(job.space, examiner)
        search.revisit([case])
        return written_up(job, search, seed)


def known(job: Job) -> list[KnownFault]:
    """torch's faults excuse only torch's own kernels; the user's, the kernels that they name."""
    own = settings.current()
    faults = [
        *read(own.faults, own.source),
        *operators.known_faults() * bool(job.kernel.reference),
    ]
    names = {job.kernel.name, job.source or job.kernel.name}
    return [
        fault
        for fault in faults
        if any(fault.applies(job.space.operator.name, name, job.conditions.device) for name in names)
    ]


def blank(job: Job) -> Run:
    """The run of a job that has not begun."""
    return Run(
        operator=job.space.operator.name,
        kernel=job.kernel.name,
        dtype=job.dtype,
        device=job.conditions.device,
        contract=job.conditions.contract.name,
        directions=["forward", "backward"] if job.space.backward else ["forward"],
        varied=list(job.space.varied),
        brief=job.space.brief,
    )


def written_up(job: Job, search: Search, seed: int | None) -> Run:
    """`seed` is None if the case came from the user's own run of Hypothesis."""
    examiner, interrupted = search.examiner, search.is_interrupted()
    findings = [finding(job, examiner, each, seed, examiner.known) for each in search.discoveries()]
    has_failed = any(each.fails for each in findings)
    interrupted |= has_failed and search.is_interrupted()  # while it was being shrunk
    result = replace(
        blank(job),
        cases=search.cases,
        statistical=search.statistical,
        spot_checks=search.spot_checks,
        skipped=dict(search.skipped),
        findings=findings,
        notes=[
            *_of_the_budget(job),
            *_of_the_reference(job, search),
            *search.notes,
            *examiner.ledger.notes,
            *examiner.caveats,
        ],
        interrupted=interrupted,
        doubt=examiner.ledger.doubt
        or search.tour.doubt
        or (_ONLY_TRIVIAL if search.survey.skips_left_nothing else None),
        samples=search.samples,
        typical=search.typical,
        # One case, as of a replay, is no survey; and a failure needs none.
        sights=search.survey.sights() if search.cases > 1 and not has_failed else [],
    )
    if not (has_failed or interrupted):
        result.unseen = {fault.id: n for fault, n in search.exposed.items() if fault not in search.recognised}
        result.notes += _of_blindness(result, search.survey)
    return result


def _of_the_budget(job: Job) -> Iterator[str]:
    if job.space.most_cases:
        yield "so large a shape gets few cases, with several kinds of rows in each; check a small one too"
    elif job.space.stride > 1:
        yield f"even its smallest case is dear, so one in {job.space.stride} of the usual cases ran"


def _of_the_reference(job: Job, search: Search) -> Iterator[str]:
    if not isinstance(operator := job.space.operator, OfReference):
        return
    yield from operator.notes
    if search.first_excused:
        counts = ", ".join(f"{count:,} of {name}" for name, count in search.excused.items())
        names = Calls.of(bind(operator, None), search.first_excused, job.conditions).known
        cause = (
            f"by torch's known fault {', '.join(names)}"
            if names
            else "by a fault of torch's or of ulpcheck's"
        )
        yield f"the reference is outside its own bounds, {cause}; excused as no further off: {counts}"


def _of_blindness(run: Run, survey: Survey) -> Iterator[str]:
    blind = [each for each in run.sights if each.is_blind]
    for output in dict.fromkeys(each.output for each in blind):
        first, *others = (each for each in blind if each.output == output)
        sums = first._replace(most=max(each.most for each in [first, *others])).sums
        where = f"a gross error in {output} would not have been seen where its longest sum has {sums} terms"
        if first.sharper:
            warning = "" if first in run.blind_spots else "warning: "
            yield f"{warning}{where}: contract {run.contract} admits one, and {first.sharper} does not"
        else:
            yield f"{where}: {survey.why_blind(first)}; {_REMEDY}"
    for output, terms in survey.unjudged().items():
        yield (
            f"warning: no element of {output} was judged where its longest sum has {terms:,} terms: it has "
            "no finite value there, or rounding could turn a discrete step round, such as a top-k"
        )
    if any(row.verdict == "inconclusive" for row in run.rows) and (run.doubt or not run.blind_spots):
        yield run.doubt or _why_inconclusive(run)


def _why_inconclusive(run: Run) -> str:
    if any(each.elements for each in run.samples):
        return (
            "the bounds of some output were too wide in every case; try a tighter contract or a smaller shape"
        )
    return "no case had an element to judge"
