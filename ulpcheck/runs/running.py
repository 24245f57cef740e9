"""Running a job."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace

from ulpcheck import settings
from ulpcheck.errors import Undecided
from ulpcheck.props import operators
from ulpcheck.props.cases.case import Case
from ulpcheck.props.cases.covering import Covering
from ulpcheck.props.cases.layouts import Placement
from ulpcheck.props.cases.plan import new_draw
from ulpcheck.props.kernel.signature import bind
from ulpcheck.props.references.calling import Called
from ulpcheck.props.references.operator import OfReference
from ulpcheck.props.search.budget import AT_A_PINNED_SHAPE, Budget, Meter
from ulpcheck.props.search.examiner import Examiner
from ulpcheck.props.search.search import Search
from ulpcheck.props.verdicts.account import WARNING, warnings_in
from ulpcheck.props.verdicts.judge import Judgement
from ulpcheck.props.verdicts.known import KnownFault, read
from ulpcheck.props.watching.culprits import Calls
from ulpcheck.report.results import Run, varied_axes
from ulpcheck.runs import corpus
from ulpcheck.runs.findings import finding, saved_case
from ulpcheck.runs.jobs import Job


@contextmanager
def searching(
    job: Job, budget: Budget, is_interrupted: Callable[[], bool] = lambda: False
) -> Iterator[Search]:
    if job.space.pins:
        budget = replace(budget, work=AT_A_PINNED_SHAPE * budget.work)
    with Examiner(job.kernel, job.conditions, known(job), Meter(budget, is_interrupted)) as examiner:
        yield Search(job.space, examiner, settings.current().fail_on)


def run(
    job: Job,
    budget: Budget,
    seed: int,
    first: Sequence[Case] = (),
    on_case: Callable[[], object] = lambda: None,
    on_failure: Callable[[Judgement], object] = lambda judgement: None,
    is_interrupted: Callable[[], bool] = lambda: False,
) -> Run:
    """`first` and the corpus come before the boundary cases."""
    with searching(job, budget, is_interrupted) as search:
        folder = settings.current().corpus
        saved = corpus.fitting(job.space, map(str, sorted(folder.rglob("*.npz")))) if folder else []
        search.failures.on_first = on_failure
        for _ in search.run(seed, [*first, *saved]):
            on_case()
        return written_up(job, search, seed)


def rerun(job: Job, case: Case, seed: int) -> Run:
    """One case and no other."""
    with searching(job, Budget()) as search:
        search.visit(case)
        return written_up(job, search, seed)


def example_alone(job: Job, seed: int) -> Run:
    """The user's example, with its own values and strides. `seed` decides the upstream gradients."""
    operator = job.space.operator
    assert isinstance(operator, OfReference)
    assert operator.sampling.example is not None
    draw = new_draw(job.space, operator.sampling.example, Covering(seed))
    case = draw.build(operator)
    for name, strides in operator.strides.items():  # a recipe has only the strides that the search draws
        if not operator.tensors[name].is_dense and case.tensors[name].size:
            case = replace(case, placements=case.placements | {name: Placement(strides)})
    with searching(job, Budget()) as search:
        examiner, search.most_spot_checks = search.examiner, 0
        expected = replace(examiner.expected(case, draw), shows_resolution=False)
        search.enter(examiner.examine(case, expected))
        return written_up(job, search, seed)


def known(job: Job) -> list[KnownFault]:
    """torch's faults excuse only torch's own kernels; the user's, the kernels that they name."""
    own, operator, device = settings.current(), job.space.operator.name, job.conditions.device
    faults = [*read(own.faults, own.source), *(operators.known_faults() if job.kernel.reference else ())]
    names = {job.kernel.name, job.source or job.kernel.name}
    return [fault for fault in faults if any(fault.applies(operator, name, device) for name in names)]


def blank(job: Job) -> Run:
    """The run of a job that has not begun."""
    kept = job.space.operator.kept if isinstance(job.space.operator, OfReference) else ()
    return Run(
        operator=job.space.operator.name,
        kernel=job.kernel.name,
        dtype=job.dtype,
        device=job.conditions.device,
        contract=job.conditions.contract.name,
        directions=["forward", "backward"] if job.space.backward else ["forward"],
        varied=[name for name in job.space.varied if name not in kept or name in job.space.limits],
    )


def written_up(job: Job, search: Search, seed: int | None) -> Run:
    """`seed` is None if the case came from the user's own run of Hypothesis."""
    examiner, failures, account = search.examiner, search.failures, search.account
    interrupted = examiner.meter.is_interrupted()
    findings = [finding(job, search, each, seed) for each in failures.reported()]
    has_failed = any(each.fails for each in findings)
    interrupted |= has_failed and examiner.meter.is_interrupted()  # while it was being shrunk
    # One case, as of a replay, says nothing of what a run could see; nor need a failure.
    bands, blindness = search.coverage.written_up() if search.cases > 1 and not has_failed else ([], [])
    doubts = [examiner.compilations.doubt, search.doubt, search.coverage.doubt, doubt_of(job), account.doubt]
    result = replace(
        blank(job),
        cases=search.cases,
        statistical=search.statistical,
        spot_checks=search.spot_checks,
        skipped=dict(account.skipped),
        findings=findings,
        brief=examiner.meter.budget.is_brief,
        interrupted=interrupted,
        doubt=None if has_failed else next(filter(None, doubts), None),
        samples=search.samples,
        axes=varied_axes([each.shapes for each in failures.records]),
        typical=search.typical,
        bands=bands,
        of_updates=min(account.of_updates, 1.0),
    )
    notes = [*notes_of(job, search.first_excused), *examiner.notes.values()]
    notes += [*examiner.compilations.notes, *search.configs.account.notes(has_failed), *examiner.caveats]
    if not (has_failed or interrupted):
        result.unseen = {x.id: count for x, count in failures.exposed.items() if x not in failures.recognised}
        notes += filter(None, [*blindness, result.doubt])
    result.warnings = [*warnings_in(notes), *account.warnings]
    result.notes = notes if has_failed else [*notes, *account.notes]
    return result


def doubt_of(job: Job) -> str | None:
    return job.space.operator.doubt if isinstance(job.space.operator, OfReference) else None


def notes_of(job: Job, excused: Judgement | None = None) -> Iterator[str]:
    """Of its reference, if it has one. In the `excused` case, that was wrong too."""
    if not isinstance(operator := job.space.operator, OfReference):
        return
    yield from operator.notes
    yield from (f"{WARNING}some cases were not run, since {each}" for each in operator.dropped(Undecided))
    if job.kernel.reference:
        yield f"{WARNING}no kernel was given, so only the reference was checked, against its own bounds"
    elif isinstance(called := job.kernel.function, Called) and (names := called.replaced_buffers()):
        yield f"{WARNING}the kernel's own {', '.join(names)} differed from the reference's, and was not used"
    if excused:
        names = Calls(bind(operator, None), excused, job.conditions).known
        cause = f"torch's known fault {', '.join(names)}" if names else "a fault of torch's or of ulpcheck's"
        yield f"{WARNING}the reference is outside its own bounds, by {cause}; see {saved_case(job, excused)}"
