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
from ulpcheck.props.kernel.outcome import Outcome
from ulpcheck.props.records import casefiles, tokens
from ulpcheck.props.references.operator import OfReference
from ulpcheck.props.search import diagnosis
from ulpcheck.props.search.examiner import FATAL, Examiner
from ulpcheck.props.search.search import Discovery
from ulpcheck.props.verdicts.judge import Judgement, judge
from ulpcheck.props.verdicts.known import KnownFault
from ulpcheck.props.verdicts.message import describe
from ulpcheck.report import model
from ulpcheck.report.environment import environment
from ulpcheck.report.error_maps import error_maps
from ulpcheck.report.model import Finding
from ulpcheck.runs.importing import import_name
from ulpcheck.runs.jobs import Job

_REPEATS = 3


def finding(
    job: Job, examiner: Examiner, discovery: Discovery, seed: int | None, known: Sequence[KnownFault] = ()
) -> Finding:
    judgement, fault = discovery.judgement, discovery.known
    case = judgement.case
    assert case.recipe is not None
    token = tokens.encode(case.recipe, job.conditions)
    command, hint = _command(job, token, settings.test.selector if settings.test else None)
    lines, path = [describe(judgement, job.conditions.device)], None
    if fault:
        lines.append(f"known fault {fault.id}: {fault.summary}")
    else:
        path = _save_case(job, judgement, token)  # first, since the kernel may not survive another call
        lines += _diagnosis(examiner, discovery)
        lines += [
            f"not known fault {each.id}: {next(each.objections(judgement, discovery.problem), 'it is more')}"
            for each in known
            if each not in operators.known_faults()
        ]
    lines += examiner.caveats
    lines.append(f"replay: {command}{hint}")
    if path:
        origin = f"seed: {seed}" if discovery.sketch else "from an earlier run"
        lines.append(f"saved: {path}" + ("" if seed is None else f"      {origin}"))
    subjects = [each.subject for each in judgement.problems if not fault or fault.explains(judgement, each)]
    directions = {
        "backward" if each == "backward" else case.direction(each)
        for each in subjects or [discovery.problem.subject]
    }
    message, known_id = "\n  ".join(lines), fault.id if fault else None
    maps = error_maps(judgement) if any(each.is_wrong for each in judgement.scores.values()) else []
    shown = model.Judgement.of(judgement)
    return Finding(message, sorted(directions), token, command, path, known_id, discovery.cases, shown, maps)


def huge_finding(job: Job, result: Result) -> Finding:
    """Gives `result` its token and its case file."""
    recipe, conditions = result.recipe, job.conditions
    token = result.token = records.token(recipe, conditions)
    command, _ = _command(job, token, None)  # --ulpcheck-replay takes no huge case
    head = f"{result.label}      {conditions.device}, contract {conditions.contract.name}"
    message = "\n  ".join([head, *result.message.splitlines()])
    found = {"message": message, "kernel": job.kernel.name, **environment(conditions.device)}
    result.path = _saved(
        job, token, "large", records.SUFFIX, lambda path: records.save(path, recipe, conditions, found)
    )
    message += f"\n  replay: {command}\n  saved: {result.path}"
    return Finding(message, [result.direction], token, command, result.path)


def _diagnosis(examiner: Examiner, discovery: Discovery) -> Iterator[str]:
    judgement = discovery.judgement
    if discovery.problem.cause not in FATAL and not all(_fails(examiner, judgement) for _ in range(_REPEATS)):
        # Whatever else was changed would seem to be the cure.
        yield "flaky: an identical call passed; `ulpcheck flaky` measures how often it fails"
    elif causes := diagnosis.passes_when(examiner, judgement):
        yield f"passes when: {'; or '.join(causes)}"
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


def _command(job: Job, token: str, test: str | None) -> tuple[str, str]:
    """What to run, and anything that must be said beside it. `test` selects a test that can replay it."""
    operator, names = job.space.operator, {} if job.kernel.reference else {"kernel": job.source}
    if isinstance(operator, OfReference):
        found = operator.import_name or import_name(operator.reference_function)
        names["operator"] = None if operator.objects else found
    elif operator.name not in operators.built_in():
        names["operator"] = import_name(operator)
    if not (nameless := [key for key, name in names.items() if name is None]):
        words = [word for key, name in names.items() for word in (f"--{key}", str(name))]
        return shlex.join(["ulpcheck", "replay", token, *words]), ""
    hint = f"\n    (`ulpcheck replay` cannot import this {nameless[0]})"
    if test is not None:
        return shlex.join(["pytest", test, f"--ulpcheck-replay={token}"]), hint
    return f"ulpcheck.replay({token!r}, kernel{', operator=reference' * bool(operator.call)})", hint


def _save_case(job: Job, judgement: Judgement, token: str) -> str:
    case, machine = judgement.case, environment(job.conditions.device)
    recording = casefiles.Recording(case, job.conditions, judgement.outcome, job.kernel.name, machine)
    return _saved(job, token, case.storage.name, ".npz", lambda path: casefiles.save(path, recording))


def _saved(job: Job, token: str, label: str, suffix: str, save: Callable[[Path], None]) -> str:
    """The path to which `save` wrote. The same kernel and case always get the same name."""
    digest = hashlib.sha256(f"{job.kernel.name} {token}".encode(errors="replace")).hexdigest()[:10]
    stem = "".join(each if each.isalnum() else "_" for each in job.space.operator.name)
    path = settings.current().folder / f"{stem}-{label}-{digest}{suffix}"
    try:
        save(path)
    except OSError:  # a read-only checkout must not cost the failure
        path = Path(tempfile.mkdtemp(prefix="ulpcheck-"), path.name)
        save(path)
    return str(path)
