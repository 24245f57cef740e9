"""A judgement in words."""

from __future__ import annotations

import math
from typing import TYPE_CHECKING, Any

import numpy as np

from ulpcheck.errors import at_most, listed
from ulpcheck.oracles.engine.regions import subscript, volume
from ulpcheck.oracles.formats import FLOATS, Array, Shape
from ulpcheck.props.cases import dtypes
from ulpcheck.props.cases.case import Case
from ulpcheck.props.cases.layouts import place
from ulpcheck.props.cases.states import in_words
from ulpcheck.props.kernel.outcome import named_ranks
from ulpcheck.props.subnormals import keeping_subnormals
from ulpcheck.props.verdicts.account import Account
from ulpcheck.props.verdicts.scores import Element, Score

if TYPE_CHECKING:
    from ulpcheck.props.verdicts.judge import Judgement
    from ulpcheck.props.verdicts.typical import Typical

_MOST_ELEMENTS = 16
_MOST_LINES = 10


def describe(judgement: Judgement, setting: str = "") -> str:
    heading, results, arguments = description(judgement, setting)
    return "\n  ".join([heading, *results, *arguments])


@keeping_subnormals()
def description(judgement: Judgement, setting: str) -> tuple[str, list[str], list[str]]:
    """The first line, the lines on the results, and those on the arguments."""
    case = judgement.case
    floating = {name: each.dtype.name for name, each in case.tensors.items() if each.dtype.name in FLOATS}
    context = [dtypes.label(floating), setting, f"contract {judgement.contract.name}"]
    failing = {x.subject: judgement.scores[x.subject] for x in judgement.problems if x.cause == "value"}
    shown = failing if judgement.problems else judgement.scores
    outputs = judgement.outcome.outputs
    scores = [_score(name, score, outputs[name].shape) for name, score in shown.items() if score.worst]
    lines = at_most(scores, _MOST_LINES)
    if not judgement.problems:
        for why in dict.fromkeys(score.aside for score in shown.values() if score.aside):
            names = listed(name for name, score in shown.items() if score.aside == why)
            lines.append(f"the typical-error test stepped aside for {names}: {why}")
        (account := Account()).enter(judgement)
        lines += account.notes
    lines += [
        f"every number of {name} is one of {narrow}; if it was computed in that and saved wider, cast it back"
        for name in failing
        if not case.recipe and (narrow := _narrower(outputs[name]))
    ]
    lines += [f"called {state}"] if (state := in_words(case)) else []
    lines += [f"config: {name}" for name in case.configs]
    where = f"on {named_ranks(ranks)}, " if (ranks := judgement.outcome.ranks) else ""
    heading = f"{case.operator.name}: {where}{headline(judgement)}      {', '.join(filter(None, context))}"
    return heading, lines, _arguments(case)


def _narrower(array: Array) -> str | None:
    if array.itemsize < 4 or len(np.unique(sample := array.flat[:256])) < 8:
        return None
    return next((x for x in ("bfloat16", "float16") if (FLOATS[x].round(sample) == sample).all()), None)


def headline(judgement: Judgement) -> str:
    if judgement.outcome.skipped:
        return f"the case was skipped: {judgement.outcome.skipped}"
    others = list(dict.fromkeys(each.message for each in judgement.problems if each.cause != "value"))
    wrong = [each.subject for each in judgement.problems if each.cause == "value"]
    rest = {name: x for name, x in judgement.scores.items() if x.elements and not (others or name in wrong)}
    blind, right = [n for n in rest if not rest[n].sees], [n for n in rest if rest[n].sees]
    parts = [
        *others[:3],
        _they(wrong, "is wrong", "are wrong"),
        _they(blind, "has a bound too wide to tell", "have bounds too wide to tell"),
        _they(right, "is within its bound", "are within their bounds"),
    ]
    return "; ".join(filter(None, parts)) or "there was no element to judge"


def comparison(element: Element) -> str:
    """In enough digits to tell what the kernel gave from the exact value."""
    digits = 17 if element.error < 1e-7 * abs(element.exact) else 9
    return (
        f"got {element.got:.{digits}g}, exact {element.exact:.{digits}g} ({element.oracle}), "
        f"error {element.error:.3g}, bound {element.bound:.3g}"
    )


def literal(array: Array) -> str:
    """Nested lists, in the fewest digits that give the same bits."""
    if array.ndim:
        return f"[{', '.join(literal(np.asarray(each)) for each in array)}]"
    if array.dtype.name not in FLOATS:
        return str(array.item())
    value, format = float(array), FLOATS[array.dtype.name]
    if not math.isfinite(value):
        return {"inf": "torch.inf", "-inf": "-torch.inf"}.get(str(value), "torch.nan")
    shortened = (float(f"{value:.{digits}g}") for digits in range(1, 18))
    return repr(next(each for each in shortened if format.round(each) == value))


def _they(names: list[str], one: str, several: str) -> str:
    return f"{', '.join(at_most(names, 4))} {several if len(names) > 1 else one}" if names else ""


def _arguments(case: Case) -> list[str]:
    width = max(map(len, case.tensors))
    lines = at_most((f"{name:{width}} = {_tensor(case, name)}" for name in case.tensors), _MOST_LINES)
    options: dict[str, Any] = {n: v for n, v in case.options.items() if v != case.operator.options[n].default}
    if options:
        lines.append(", ".join(f"{name}={value!r}" for name, value in options.items()))
    return lines + ([f"this is call {case.position + 1} of a sequence"] if case.position else [])


def span(array: Array, digits: int) -> str:
    numbers = array[~np.isnan(array)]
    if not numbers.size:
        return "all NaN"
    ends = f"{float(numbers.min()):.{digits}g} to {float(numbers.max()):.{digits}g}"
    return ends if numbers.size == array.size else f"{ends}, and NaN"


def _tensor(case: Case, name: str) -> str:
    array, placement = case.tensors[name], case.placement(name)
    recipe = case.recipe.tensors.get(name) if case.recipe else None
    values, dtype = f"<{array.dtype.name}>", f", dtype=torch.{array.dtype.name}"
    if 0 < array.size <= _MOST_ELEMENTS:
        is_inferred = array.dtype.name in ("float32", "int64", "bool")
        values = f"torch.tensor({literal(array)}{'' if is_inferred else dtype})"
    elif array.size and recipe:
        form = f" as {recipe.form}" if recipe.form and not recipe.kept else ""
        values = f"<{recipe.source} values{form}, {span(array, 4)}>"
    details = f"shape {array.shape}" + (", with NaN where it is never read" if name in case.unwritten else "")
    if placement != place("contiguous", array.shape):
        offset = f", offset {placement.offset}" if placement.offset else ""
        details += f", strides {placement.strides}{offset}"
    return f"{values}      {details}"


def percent(share: float) -> str:
    """Never 0% or 100% unless it is so."""
    return "<0.1%" if 0 < share < 0.001 else ">99.9%" if 0.999 < share < 1 else f"{round(100 * share, 1):g}%"


def _score(name: str, score: Score, shape: Shape) -> str:
    worst, typical = score.worst, score.typical
    assert worst is not None
    if typical and typical.fails:
        return f"{name} is within its bound, but fails the typical-error test: {_atypical(name, typical)}"
    found = f"{score.failing} of {score.elements} elements fail"
    if score.failing > 1 and score.failing_box and volume(score.failing_box) < score.elements:
        found += f", all in {name}{subscript(score.failing_box, shape)}"
    if not score.failing:
        by = " by typical error" if score.by_typical_error == score.resolution < math.inf else ""
        found = f"resolution {score.resolution:.2g}{by}, {percent(score.blind / score.elements)} unjudged"
    return f"worst {name}{list(worst.position) or ''}: {comparison(worst)}; {found}"


def _atypical(name: str, typical: Typical) -> str:
    kind, part, found, limit, *_ = typical.evidence
    if kind == "slope":
        return f"it is {1 + found:.6g} times the exact value, where rounding explains 1 +- {limit:.2g}"
    if kind == "update":
        change = f"its change from {part} is {1 + found:.6g} times the exact one"
        return f"{change}, where rounding explains 1 +- {limit:.2g}"
    if kind == "term":
        return f"it is off by {found:.3g} times {part}, where rounding explains {limit:.2g} times"
    where = f"in the {kind} {name}{part}, " if part else ""
    overall = f" ({typical.whole.found:.2g} times over all of it)" if part else ""
    if math.isinf(found):
        return f"{where}it is NaN or infinite, as no simulated correct kernel is"
    beside = f"{found:.3g} times that of a simulated correct kernel{overall}"
    return f"{where}its rms error is {beside}, where the limit is {limit:.2g}"
