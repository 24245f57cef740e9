"""What a known fault's condition can ask about a failure."""

import math
from typing import Any
from weakref import WeakKeyDictionary

import numpy as np

from ulpcheck.props.cases import dtypes, scanning
from ulpcheck.props.cases.operator import base_name
from ulpcheck.props.kernel.outcome import Problem
from ulpcheck.props.verdicts.judge import Judgement

# `name.finite` of each output; and of a wrong one, its worst element ("finite", "inf" or "nan") and ratio.
RESULT_FACTS = ("finite", "got", "ratio")
STATE_FACTS = ("mode", "frozen", "order", "out", "alias", "circumstance")

# What takes a pass over every tensor is found once, since a long list can have thousands of problems.
_Overall = tuple[list[str], dict[str, bool], dict[str, float], dict[str, Any]]
_OVERALL: WeakKeyDictionary[Judgement, _Overall] = WeakKeyDictionary()


def facts(judgement: Judgement, problem: Problem | None = None) -> dict[str, Any]:
    """The options; for each tensor, `name.dtype` and the like; and of the result, the RESULT_FACTS.

    Of a list, the tensor described is the one that `problem` is about, or else the first.
    """
    case = judgement.case
    found: dict[str, Any] = {"dtype": next(iter(case.tensors.values())).dtype.name, **case.options}
    found = {f"state.{key}": getattr(case.state, key) for key in STATE_FACTS} | found
    member = problem.subject.removeprefix(base_name(problem.subject)) if problem else ""
    if judgement not in _OVERALL:
        _OVERALL[judgement] = _overall(judgement)
    bases, finite, largest, operators_own = _OVERALL[judgement]
    for base in bases:
        name = next((each for each in (base, base + member, f"{base}[0]") if each in case.tensors), None)
        found[f"{base}.present"] = name is not None
        if name is None:
            continue
        array, placement = case.tensors[name], case.placement(name)
        recipe = case.recipe.tensors.get(name) if case.recipe else None
        own = {
            "dtype": dtypes.name_of(array.dtype),
            "rank": array.ndim,
            "elements": array.size,
            "largest": largest.get(name) or largest.setdefault(name, scanning.largest(array)),
            "contiguous": placement.is_dense_in(array.shape, "contiguous"),
            "channels_last": array.ndim > 2 and placement.is_dense_in(array.shape, "channels_last"),
            **{f"size{axis}": size for axis, size in enumerate(array.shape)},
        }
        width = math.prod([recipe.shape[axis] for axis in recipe.along] if recipe else array.shape[-1:])
        own |= {"layout": recipe.layout, "values": recipe.family} if recipe else {}
        own |= {"width": width, "rows": array.size // max(width, 1)}
        found |= {f"{base}.{key}": value for key, value in own.items()}
    if problem:
        found |= finite
    if problem and problem.cause == "value" and (worst := judgement.scores[problem.subject].worst):
        got = "nan" if math.isnan(worst.got) else "inf" if math.isinf(worst.got) else "finite"
        found |= {"got": got, "ratio": worst.ratio}
    return found | operators_own


def _overall(judgement: Judgement) -> _Overall:
    case, finite = judgement.case, dict[str, bool]()
    for name, array in judgement.outcome.outputs.items():
        key = f"{base_name(name)}.finite"
        finite[key] = finite.get(key, True) and scanning.is_finite(array)
    bases = list(dict.fromkeys([*case.operator.tensors, *map(base_name, case.tensors)]))
    with np.errstate(all="ignore"):  # a total may overflow, and that is a fact like any other
        return bases, finite, {}, dict(case.operator.facts(case))
