"""`ulpcheck show`."""

import hashlib
from collections.abc import Iterator
from typing import TYPE_CHECKING, Annotated

import typer

from ulpcheck.cli import options

if TYPE_CHECKING:
    from ulpcheck.props.cases.case import Case
    from ulpcheck.props.records.casefiles import Recording

_MOST_ELEMENTS, _MOST_TENSORS = 64, 24


def show(
    case: options.CaseArgument,
    facts: Annotated[
        bool, typer.Option("--facts", help="Also list what a known fault's `when` can test.")
    ] = False,
    operator: options.OperatorOption = None,
) -> None:
    """Explain a token or a case file. No kernel runs, and no device is needed."""
    from ulpcheck.props.huge.records import is_huge
    from ulpcheck.tools import large

    if is_huge(case):
        options.say(large.describe(case))
        return
    recording, _ = options.opened(case, operator)
    for line in [*_setting(recording), *_tensors(recording.case), *_result(recording, facts)]:
        options.say("".join(each if each.isprintable() or each == "\n" else "?" for each in line))


def _setting(recording: "Recording") -> Iterator[str]:
    from ulpcheck.props.cases.states import in_words

    case, conditions = recording.case, recording.conditions
    entries = {
        "operator": f"{case.operator.name}, forward{' and backward' if case.upstream else ''}",
        "options": ", ".join(f"{name}={value!r}" for name, value in case.options.items()),
        "state": in_words(case),
        "configs": ", ".join(case.configs),
        "kernel": recording.kernel or conditions.reference or "not one of torch's; a token does not name it",
        "device": conditions.device,
        "contract": conditions.contract.name,
        **{key: ", ".join(getattr(conditions, key)) for key in ("fixed", "vary", "mutates")},
        "isolated": f"with a timeout of {conditions.timeout:g} s" if conditions.isolate else "",
        "sequence": f"call {case.position + 1}" if case.position else "",
        **{
            group: ", ".join(f"{key} {value}" for key, value in details.items())
            for group, details in recording.environment.items()
        },
    }
    yield from (f"{key + ':':10}{value}" for key, value in entries.items() if value)


def _tensors(case: "Case") -> Iterator[str]:
    from ulpcheck.props.verdicts.message import literal

    for name, array in list(case.tensors.items())[:_MOST_TENSORS]:
        strides, offset = case.placement(name)
        yield f"\n{name}: {array.dtype.name}, shape {array.shape}, strides {strides}, offset {offset}"
        if recipe := case.recipe and case.recipe.tensors.get(name):
            form = f", as {recipe.form}" if recipe.form else ""
            specials = f", {len(recipe.specials)} special value(s)" if recipe.specials else ""
            yield f"  {recipe.family} values at level {recipe.level}{form}{specials}; {recipe.layout} layout"
        if array.size > _MOST_ELEMENTS:
            yield f"  from {float(array.min()):.6g} to {float(array.max()):.6g}"
        elif array.size:
            yield f"  {literal(array)}"
    if len(case.tensors) > _MOST_TENSORS:
        yield f"\n... and {len(case.tensors) - _MOST_TENSORS} more tensors"
    digest = hashlib.sha256(b"".join(array.tobytes() for array in case.tensors.values()))
    yield f"\nsha256 of the tensors' bits: {digest.hexdigest()}"


def _result(recording: "Recording", with_facts: bool) -> Iterator[str]:
    from ulpcheck.props.kernel.outcome import Outcome
    from ulpcheck.props.records import tokens
    from ulpcheck.props.verdicts.facts import facts
    from ulpcheck.props.verdicts.judge import Judgement
    from ulpcheck.props.verdicts.message import headline
    from ulpcheck.tools import replay

    case, conditions = recording.case, recording.conditions
    judgement = Judgement(case, conditions.contract, Outcome())
    if recording.outcome:
        judgement = replay.rejudged(recording)
        yield f"saved result: {headline(judgement)}; error/bound {judgement.ratio:.3g}"
    if recording.kernel and case.recipe:
        yield f"token: {tokens.encode(case.recipe, conditions)}"
    if with_facts:
        problem = next(iter(judgement.problems), None)
        yield from [f"\ncause {problem.cause!r}, output {problem.subject!r}"] if problem else [""]
        yield from (f"{key} = {value!r}" for key, value in facts(judgement, problem).items())
