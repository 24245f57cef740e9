"""A token or a case file in words."""

import hashlib
from collections.abc import Iterator

from ulpcheck.props import operators
from ulpcheck.props.cases.case import Case
from ulpcheck.props.cases.operator import Operator
from ulpcheck.props.cases.states import in_words
from ulpcheck.props.huge import budget, records
from ulpcheck.props.kernel.outcome import Outcome
from ulpcheck.props.records import tokens
from ulpcheck.props.records.casefiles import Recording
from ulpcheck.props.references import Unbound
from ulpcheck.props.verdicts.facts import facts
from ulpcheck.props.verdicts.judge import Judgement
from ulpcheck.props.verdicts.message import headline, literal, span
from ulpcheck.runs import corpus
from ulpcheck.tools import replay

_MOST_ELEMENTS, _MOST_TENSORS = 64, 24


def explained(token_or_path: str, operator: Operator | Unbound | None, with_facts: bool) -> str:
    if records.is_huge(token_or_path):
        lines = [*_huge(token_or_path)]
    else:
        recording = corpus.opened(token_or_path, operator)
        lines = [*_setting(recording), *_tensors(recording.case), *_result(recording, with_facts)]
    return "".join(each if each.isprintable() or each == "\n" else "?" for each in "\n".join(lines))


def _huge(token_or_path: str) -> Iterator[str]:
    """Its tables, and what its file says was found."""
    case, conditions, message = records.opened(token_or_path, operators.find)
    yield f"{case.operator.name}, a huge case      {conditions.device}, contract {conditions.contract.name}"
    for name, table in case.tensors.items():
        yield f"  {name}: {table.dtype.name}, shape {case.full(table.shape)}, strides {case.strides(name)}"
    for line in case.lines.values():
        yield f"  an axis of {line.length:,} repeats every {line.period}, but for positions {line.marks}"
    yield from (f"  {name}={value!r}" for name, value in case.source.options.items())
    yield f"  it needs {budget.size_text(max(budget.needs(case, is_torchs=False).values()))} or more"
    yield from filter(None, [message])


def _setting(recording: Recording) -> Iterator[str]:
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


def _tensors(case: Case) -> Iterator[str]:
    for name, array in list(case.tensors.items())[:_MOST_TENSORS]:
        strides, offset = case.placement(name)
        yield f"\n{name}: {array.dtype.name}, shape {array.shape}, strides {strides}, offset {offset}"
        if recipe := case.recipe and case.recipe.tensors.get(name):
            form = f", as {recipe.form}" if recipe.form else ""
            specials = f", {len(recipe.specials)} special value(s)" if recipe.specials else ""
            yield f"  {recipe.family} values at level {recipe.level}{form}{specials}; {recipe.layout} layout"
        if array.size > _MOST_ELEMENTS:
            yield f"  values: {span(array, 6)}"
        elif array.size:
            yield f"  {literal(array)}"
    if len(case.tensors) > _MOST_TENSORS:
        yield f"\n... and {len(case.tensors) - _MOST_TENSORS} more tensors"
    digest = hashlib.sha256(b"".join(array.tobytes() for array in case.tensors.values()))
    yield f"\nsha256 of the tensors' bits: {digest.hexdigest()}"


def _result(recording: Recording, with_facts: bool) -> Iterator[str]:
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
