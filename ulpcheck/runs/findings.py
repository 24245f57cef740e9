"""Writing up a failure: its message, its token, its case file and the command that replays it."""

import hashlib
import shlex
import tempfile
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path

from ulpcheck import settings
from ulpcheck.props import operators
from ulpcheck.props.huge import records
from ulpcheck.props.huge.verdicts import Result
from ulpcheck.props.kernel import autotuning
from ulpcheck.props.kernel.outcome import FATAL, Outcome
from ulpcheck.props.records import casefiles, tokens
from ulpcheck.props.references.operator import OfReference
from ulpcheck.props.search import diagnosis
from ulpcheck.props.search.examiner import Examiner
from ulpcheck.props.search.failures import Discovery
from ulpcheck.props.search.groups import Failing
from ulpcheck.props.verdicts import harm
from ulpcheck.props.verdicts.judge import Judgement, judge
from ulpcheck.props.verdicts.known import KnownFault
from ulpcheck.props.verdicts.message import description
from ulpcheck.props.verdicts.verdict import CRASH, EXTREME, GROSS_ERROR, PRECISION
from ulpcheck.props.watching.culprits import culprit
from ulpcheck.report import model
from ulpcheck.report.environment import environment
from ulpcheck.report.error_maps import error_maps
from ulpcheck.report.results import Finding
from ulpcheck.runs.importing import import_name
from ulpcheck.runs.jobs import Job

_REPEATS = 3
_MOST_FOLLOWED = 2**19  # elements of a case


def finding(
    job: Job, examiner: Examiner, discovery: Discovery, seed: int | None, known: Sequence[KnownFault] = ()
) -> Finding:
    judgement, fault = discovery.judgement, discovery.known
    case = judgement.case
    assert case.recipe is not None
    token = tokens.encode(case.recipe, job.conditions)
    # First, since the kernel may not survive another call.
    path = None if fault else saved_case(job, judgement)
    selector = settings.test.selector if settings.test else None
    command, hint = _command(job, _short(path) if path else token, selector)
    heading, results, arguments = description(judgement, job.conditions.device)
    worst_token = None
    if fault:
        lines = [heading, *results, f"known fault {fault}", *arguments]
    else:
        is_flaky = _is_flaky(examiner, discovery)
        why = list(_diagnosis(examiner, discovery, is_flaky))
        first = why[:1] if not is_flaky and any(each.is_eager for each in _of_contracts(discovery)) else []
        lines = [heading, *first, *results, _how_bad(discovery, job), *why[len(first) :]]
        lines += [*arguments, *_of_other_numbers(job, judgement)]
        if worst := _worst(discovery):
            assert worst.judgement.case.recipe is not None
            worst_token = tokens.encode(worst.judgement.case.recipe, job.conditions)
            its_path = saved_case(job, worst.judgement)
            lines += [f"at worst: {_in_one_line(worst)}", f"  its file: {_short(its_path)}"]
        lines += [
            f"not known fault {each.id}: {next(each.objections(judgement, discovery.problem), 'it is more')}"
            for each in known
            if each not in operators.known_faults()
        ]
    lines += examiner.caveats
    lines.append(f"replay: {command}{hint}")
    if path:
        origin = "from an earlier run" if case.is_drawn and not discovery.draw else f"seed: {seed}"
        lines.append(f"saved: {path}" + ("" if seed is None else f"      {origin}"))
    subjects = [each.subject for each in judgement.problems if not fault or fault.explains(judgement, each)]
    directions = {
        "backward" if each == "backward" else case.direction(each)
        for each in subjects or [discovery.problem.subject]
    }
    message, known_id = "\n  ".join(lines), fault.id if fault else None
    maps = error_maps(judgement) if any(each.is_wrong for each in judgement.scores.values()) else []
    shown = model.Judgement.of(judgement)
    is_tolerated = not fault and discovery.rank not in settings.current().fail_on
    grade = discovery.rank, worst_token, is_tolerated, str(fault or "")
    return Finding(
        message, sorted(directions), token, command, path, known_id, discovery.cases, shown, maps, *grade
    )


def huge_finding(job: Job, result: Result) -> Finding:
    """Gives `result` its token and its case file."""
    recipe, conditions = result.recipe, job.conditions
    token = result.token = records.token(recipe, conditions)
    head = f"{result.label}      {conditions.device}, contract {conditions.contract.name}"
    message = "\n  ".join([head, *result.message.splitlines()])
    found = {"message": message, "kernel": job.kernel.name, **environment(conditions.device)}
    result.path = _saved(
        job, token, "large", records.SUFFIX, lambda path: records.save(path, recipe, conditions, found)
    )
    command, _ = _command(job, _short(result.path), None)  # --ulpcheck-replay takes no huge case
    message += f"\n  replay: {command}\n  saved: {result.path}"
    return Finding(message, [result.direction], token, command, result.path)


def _of_other_numbers(job: Job, judgement: Judgement) -> Iterator[str]:
    operator = job.space.operator
    for name, value in judgement.case.options.items() if isinstance(operator, OfReference) else ():
        if value != (own := operator.defaults[name]) and name not in [*job.space.limits, *job.space.fixed]:
            yield f"the example's {name} is {own!r}; if the kernel takes no other, pass fixed={ {name: own} }"


def _how_bad(discovery: Discovery, job: Job) -> str:
    assert discovery.group is not None
    bits = discovery.group.worst.harm.size
    reach = (
        "ordinary values reach it"
        if discovery.group.is_ordinary
        else "only extreme values were seen to reach it"
    )
    words = {
        CRASH: f"a crash, or memory that is not the kernel's own; {reach}",
        GROSS_ERROR: f"a gross error; {reach}",
        EXTREME: "a gross error on extreme values; ordinary ones reach a smaller one"
        if discovery.group.is_ordinary
        else f"a gross error; {reach}",
        PRECISION: f"lost precision, up to {bits:.1f} bits beyond the bound; {reach}",
    }[discovery.rank]
    own = harm.of(discovery.judgement).pattern
    if discovery.rank == GROSS_ERROR and own:
        words = f"a wrong result, {own}; {reach}"
    spared = (
        ""
        if discovery.rank in settings.current().fail_on
        else "; fail_on in the settings leaves this rank out"
    )
    return f"rank {discovery.rank}: {words} ({discovery.cases} case(s)){spared}"


def _worst(discovery: Discovery) -> Failing | None:
    """If it is worse than the smallest."""
    assert discovery.group is not None
    worst = discovery.group.worst
    is_worse = worst.harm.order < harm.of(discovery.judgement).order
    return worst if is_worse and worst.harm.problem.subject in worst.judgement.scores else None


def _in_one_line(worst: Failing) -> str:
    name, case = worst.harm.problem.subject, worst.judgement.case
    score = worst.judgement.scores[name]
    assert case.recipe is not None
    tensors = ", ".join(
        f"{key} {x.shape} of {x.source} values" for key, x in list(case.recipe.tensors.items())[:4]
    )
    if (element := score.worst if worst.harm.rank == PRECISION else score.grossest) and not score.is_atypical:
        found = f"is {element.got:.6g} for {element.exact:.6g}, {element.ratio:.3g} times its bound"
        return f"{name}{list(element.position) or ''} {found}; with {tensors}"
    return f"{name} is {score.ratio:.3g} times its limit; with {tensors}"


def _culprit(examiner: Examiner, discovery: Discovery) -> str | None:
    """Only a kernel that runs in this process, as plain calls, can be followed."""
    assert discovery.group is not None
    worst, kernel = discovery.group.worst, examiner.kernel
    judgement = worst.judgement if worst.elements <= _MOST_FOLLOWED else discovery.judgement
    if kernel.shared:
        return None
    is_plain = not (kernel.reference or examiner.conditions.isolate or judgement.outcome.compilation)
    # float64 would change its codes, or its random numbers.
    is_plain &= not (
        judgement.case.operator.judging.decode or (judgement.case.recipe and judgement.case.recipe.is_seeded)
    )
    if not is_plain or judgement.outcome.problems or discovery.problem.cause != "value":
        return None
    rounds_its_steps = any(each.rounds_its_steps for each in _of_contracts(discovery))
    with autotuning.configured(judgement.case):
        return culprit(kernel, judgement, examiner.conditions, rounds_its_steps)


def _of_contracts(discovery: Discovery) -> list[diagnosis.ContractHint]:
    return [each for each in discovery.hints if isinstance(each, diagnosis.ContractHint)]


def _is_flaky(examiner: Examiner, discovery: Discovery) -> bool:
    repeats = (_fails(examiner, discovery.judgement) for _ in range(_REPEATS))
    return discovery.problem.cause not in FATAL and not all(repeats)


def _diagnosis(examiner: Examiner, discovery: Discovery, is_flaky: bool) -> Iterator[str]:
    judgement = discovery.judgement
    if is_flaky:
        # Whatever else was changed would seem to be the cure.
        yield "flaky: an identical call passed; `ulpcheck flaky` measures how often it fails"
    else:
        if discovery.hints:
            yield f"passes when: {'; or '.join(discovery.hints)}"
        yield from filter(None, [_culprit(examiner, discovery)])
        if discovery.evidence:
            yield f"fails: {discovery.evidence}"
    if verdict := diagnosis.torchs_verdict(examiner, judgement):
        yield f"torch's own kernel: {verdict}"


def _fails(examiner: Examiner, judgement: Judgement) -> bool:
    outcome = examiner.run(judgement.case)
    if judgement.is_only_atypical and _is_same(outcome, judgement.outcome):  # spares many simulated runs
        return True
    return bool(outcome.skipped or judge(judgement.case, outcome, judgement.contract, confirm=False).problems)


def _is_same(first: Outcome, second: Outcome) -> bool:
    bits = [{name: each.tobytes() for name, each in outcome.outputs.items()} for outcome in (first, second)]
    return bits[0] == bits[1]


def _command(job: Job, case: str, test: str | None) -> tuple[str, str]:
    """What to run, and anything that must be said beside it. `test` selects a test that can replay it."""
    operator, names = job.space.operator, {} if job.kernel.reference else {"kernel": job.source}
    if isinstance(operator, OfReference):
        found = operator.import_name or import_name(operator.reference_function)
        names["operator"] = None if operator.objects else found
    elif operator.name not in operators.built_in():
        names["operator"] = import_name(operator)
    reference = ", operator=reference" if operator.call else ""
    if job.kernel.shared:
        return f"ulpcheck.replay({case!r}, kernel{reference}, group=group)", "\n    (on every rank)"
    if not (nameless := [key for key, name in names.items() if name is None]):
        words = [word for key, name in names.items() for word in (f"--{key}", str(name))]
        return shlex.join(["ulpcheck", "replay", case, *words]), ""
    hint = f"\n    (`ulpcheck replay` cannot import this {nameless[0]})"
    if test is not None:
        return shlex.join(["pytest", test, f"--ulpcheck-replay={case}"]), hint
    return f"ulpcheck.replay({case!r}, kernel{reference})", hint


def _short(path: str) -> str:
    """From the folder in which a command will be pasted, if the file is below that."""
    start = settings.test.start if settings.test else Path.cwd()
    return Path(path).relative_to(start).as_posix() if Path(path).is_relative_to(start) else path


def saved_case(job: Job, judgement: Judgement) -> str:
    case, machine = judgement.case, environment(job.conditions.device)
    assert case.recipe is not None
    token = tokens.encode(case.recipe, job.conditions)
    recording = casefiles.Recording(case, job.conditions, judgement.outcome, job.kernel.name, machine)
    return _saved(job, token, case.storage.name, ".npz", lambda path: casefiles.save(path, recording))


def _saved(job: Job, token: str, label: str, suffix: str, save: Callable[[Path], None]) -> str:
    """The path to which `save` wrote. The same kernel and case always get the same name."""
    code = getattr(job.kernel.function, "__code__", None)  # lambdas have one name
    where = (
        f" {code.co_firstlineno} {code.co_code.hex()} {code.co_names}"
        if code and "<" in job.kernel.name
        else ""
    )
    digest = hashlib.sha256(f"{job.kernel.name}{where} {token}".encode(errors="replace")).hexdigest()
    return saved(f"{job.space.operator.name}-{label}", digest, suffix, save)


def saved(name: str, digest: str, suffix: str, save: Callable[[Path], None]) -> str:
    stem = "".join(each if each.isalnum() or each == "-" else "_" for each in name)
    path = settings.current().folder / f"{stem}-{digest[:10]}{suffix}"
    try:
        save(path)
    except OSError:  # a read-only checkout must not cost the failure
        path = Path(tempfile.mkdtemp(prefix="ulpcheck-"), path.name)
        save(path)
    return str(path)
