"""Writing up a failure: its message, its token, its case file and the command that replays it."""

import hashlib
import shlex
import tempfile
from collections.abc import Callable, Iterator
from pathlib import Path

from ulpcheck import settings
from ulpcheck.props import operators
from ulpcheck.props.huge import records
from ulpcheck.props.huge.verdicts import Result
from ulpcheck.props.kernel import autotuning
from ulpcheck.props.kernel.outcome import FATAL
from ulpcheck.props.records import casefiles, tokens
from ulpcheck.props.references.operator import OfReference
from ulpcheck.props.search import diagnosis
from ulpcheck.props.search.evidence import in_common, record_of
from ulpcheck.props.search.examiner import Examiner
from ulpcheck.props.search.failures import Failing, Group
from ulpcheck.props.search.search import Search
from ulpcheck.props.verdicts.judge import Judgement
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


def finding(job: Job, search: Search, group: Group, seed: int | None) -> Finding:
    (judgement, its_harm, draw), fault, case = group.smallest, group.known, group.smallest.judgement.case
    # First, since the kernel may not survive another call.
    token, path = token_of(job, judgement), None if fault else saved_case(job, judgement)
    selector = settings.test.selector if settings.test else None
    command, hint = _command(job, _short(path) if path else token, selector)
    subjects = [each.subject for each in judgement.problems if not fault or fault.explains(judgement, each)]
    directions = {x if x == "backward" else case.direction(x) for x in subjects or [its_harm.problem.subject]}
    found = Finding("", sorted(directions), token, command, path, cases=len(group.records), rank=group.rank)
    found.judgement = model.Judgement.of(judgement)
    found.maps = error_maps(judgement) if any(each.is_wrong for each in judgement.scores.values()) else []
    heading, results, arguments = description(judgement, job.conditions.device)
    if fault:
        found.known, found.fault = fault.id, str(fault)
        lines = [heading, *results, f"known fault {fault}", *arguments]
    else:
        found.is_tolerated = group.rank not in settings.current().fail_on
        first, why = _diagnosis(search, group)
        lines = [heading, *first, *results, _how_bad(group, found.is_tolerated), *why, *arguments]
        lines += _remedies(job, search, group)
        worst = group.worst
        if worst.harm.order < its_harm.order and worst.harm.problem.subject in worst.judgement.scores:
            found.worst_token, file = token_of(job, worst.judgement), saved_case(job, worst.judgement)
            lines += [f"at worst: {_in_one_line(worst)}", f"  its file: {_short(file)}"]
    lines += [*search.examiner.caveats, f"replay: {command}{hint}"]
    if path:
        origin = "from an earlier run" if case.is_drawn and not draw else f"seed: {seed}"
        lines.append(f"saved: {path}" + ("" if seed is None else f"      {origin}"))
    found.message = "\n  ".join(lines)
    return found


def huge_finding(job: Job, result: Result) -> Finding:
    """Gives `result` its token and its case file."""
    recipe, conditions = result.recipe, job.conditions
    token = result.token = tokens.HUGE.pack(vars(recipe), conditions)
    head = f"{result.label}      {conditions.device}, contract {conditions.contract.name}"
    message = "\n  ".join([head, *result.message.splitlines()])
    found = {"message": message, "kernel": job.kernel.name, **environment(conditions.device)}
    result.path = _saved(
        job, token, "large", records.SUFFIX, lambda path: records.save(path, recipe, conditions, found)
    )
    command, _ = _command(job, _short(result.path), None)  # --ulpcheck-replay takes no huge case
    message += f"\n  replay: {command}\n  saved: {result.path}"
    return Finding(message, [result.direction], token, command, result.path)


def _remedies(job: Job, search: Search, group: Group) -> Iterator[str]:
    """The settings that would leave the case out, or that nearly excuse it."""
    operator, judgement = job.space.operator, group.smallest.judgement
    is_partial = judgement.outcome.exception and len(group.records) < search.cases
    if is_partial and not (group.hints or job.kernel.reference or judgement.outcome.broke_device):
        yield "if the kernel is not meant for such a case, pass shape= or fixed=, or raise Unsupported"
    for name, value in judgement.case.options.items() if isinstance(operator, OfReference) else ():
        if value != (own := operator.defaults[name]) and name not in [*job.space.limits, *job.space.fixed]:
            yield f"the example's {name} is {own!r}; if the kernel takes no other, pass fixed={ {name: own} }"
    for fault in [each for each in search.examiner.known if each not in operators.known_faults()]:
        objection = fault.objection(judgement, group.smallest.harm.problem) or "it is more"
        yield f"not known fault {fault.id}: {objection}"


def _how_bad(group: Group, is_tolerated: bool) -> str:
    pattern = group.smallest.harm.pattern
    words = {
        CRASH: "a crash, or memory that is not the kernel's own",
        GROSS_ERROR: f"a wrong result, {pattern}" if pattern else "a gross error",
        EXTREME: "a gross error on extreme values" if group.is_ordinary else "a gross error",
        PRECISION: f"lost precision, up to {group.worst.harm.size:.1f} bits beyond the bound",
    }[group.rank]
    usual = "ordinary ones reach a smaller one" if group.rank == EXTREME else "ordinary values reach it"
    reach = usual if group.is_ordinary else "only extreme values were seen to reach it"
    spared = "; fail_on in the settings leaves this rank out" if is_tolerated else ""
    return f"rank {group.rank}: {words}; {reach} ({len(group.records)} case(s)){spared}"


def _in_one_line(worst: Failing) -> str:
    name, recipe = worst.harm.problem.subject, worst.judgement.case.recipe
    score = worst.judgement.scores[name]
    assert recipe is not None
    tensors = ", ".join(f"{n} {x.shape} of {x.source} values" for n, x in list(recipe.tensors.items())[:4])
    if (element := score.worst if worst.harm.rank == PRECISION else score.grossest) and not score.is_atypical:
        found = f"is {element.got:.6g} for {element.exact:.6g}, {element.ratio:.3g} times its bound"
        return f"{name}{list(element.position) or ''} {found}; with {tensors}"
    return f"{name} is {score.ratio:.3g} times its limit; with {tensors}"


def _diagnosis(search: Search, group: Group) -> tuple[list[str], list[str]]:
    """The lines that come first, which say that eager explains the failure; and the others."""
    examiner, judgement, problem = search.examiner, group.smallest.judgement, group.smallest.harm.problem
    cures = [*group.hints, *diagnosis.by_stages(examiner, judgement.case)]
    hints = [f"passes when: {'; or '.join(cures)}"] if cures else []
    if problem.cause not in FATAL and not all(_fails_again(examiner, judgement) for _ in range(_REPEATS)):
        # Whatever else was changed would seem to be the cure.
        hints, lines = [], ["flaky: an identical call passed; `ulpcheck flaky` measures how often it fails"]
    else:
        lines = list(_culprit(examiner, group, any(diagnosis.IN_STEPS in each for each in cures)))
        if not (hints or group.trigger):
            shown = record_of(judgement, problem.subject)
            evidence = in_common(group.records, search.failures.records, shown)
            lines += [f"fails: {evidence}"] if evidence else []
        elif not hints and group.trigger == "layout":
            lines.append("fails: only where a tensor is not contiguous")
    return (hints, lines) if any(diagnosis.UNDER_EAGER in each for each in cures) else ([], hints + lines)


def _fails_again(examiner: Examiner, judgement: Judgement) -> bool:
    outcome = examiner.run(judgement.case)
    # This spares many simulated runs.
    is_same = judgement.is_only_atypical and outcome.digests() == judgement.outcome.digests()
    return bool(is_same or outcome.skipped or examiner.judge(judgement.case, outcome).problems)


def _culprit(examiner: Examiner, group: Group, rounds_its_steps: bool) -> Iterator[str]:
    """Only a kernel that runs in this process, as plain calls, can be followed."""
    worst, kernel = group.worst.judgement, examiner.kernel
    judgement = worst if worst.case.elements <= _MOST_FOLLOWED else group.smallest.judgement
    case, outcome = judgement.case, judgement.outcome
    is_hidden = kernel.shared or kernel.reference or examiner.conditions.isolate or outcome.compilation
    differs_in_float64 = case.operator.judging.decode or (case.recipe and case.recipe.is_seeded)
    is_of_values = group.smallest.harm.problem.cause == "value" and not outcome.problems
    if is_of_values and not (is_hidden or differs_in_float64):
        with autotuning.configured(case):
            yield from filter(None, [culprit(kernel, judgement, examiner.conditions, rounds_its_steps)])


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


def token_of(job: Job, judgement: Judgement) -> str:
    assert judgement.case.recipe is not None
    return tokens.encode(judgement.case.recipe, job.conditions)


def saved_case(job: Job, judgement: Judgement) -> str:
    case, machine, token = judgement.case, environment(job.conditions.device), token_of(job, judgement)
    recording = casefiles.Recording(case, job.conditions, judgement.outcome, job.kernel.name, machine)
    return _saved(job, token, case.storage.name, ".npz", lambda path: casefiles.save(path, recording))


def _saved(job: Job, token: str, label: str, suffix: str, save: Callable[[Path], None]) -> str:
    """The path to which `save` wrote. The same kernel and case always get the same name."""
    code = getattr(job.kernel.function, "__code__", None) if "<" in job.kernel.name else None  # as a lambda's
    where = f" {code.co_firstlineno} {code.co_code.hex()} {code.co_names}" if code else ""
    return saved(f"{job.space.operator.name}-{label}", f"{job.kernel.name}{where} {token}", suffix, save)


def saved(name: str, identity: str, suffix: str, save: Callable[[Path], None]) -> str:
    digest = hashlib.sha256(identity.encode(errors="replace")).hexdigest()
    stem = "".join(each if each.isalnum() or each == "-" else "_" for each in name)
    path = settings.current().folder / f"{stem}-{digest[:10]}{suffix}"
    try:
        save(path)
    except OSError:  # a read-only checkout must not cost the failure
        path = Path(tempfile.mkdtemp(prefix="ulpcheck-"), path.name)
        save(path)
    return str(path)
