"""What a known fault's condition can ask about a failure."""

import math
from collections.abc import Callable
from typing import Any, TypeVar
from weakref import WeakKeyDictionary

import numpy as np

from ulpcheck.props.cases import dtypes, scanning
from ulpcheck.props.cases.operator import base_name
from ulpcheck.props.cases.values import FAMILIES
from ulpcheck.props.kernel.outcome import Problem
from ulpcheck.props.verdicts.judge import Judgement

T = TypeVar("T")

# `name.finite` of each output; and of a wrong one, its worst element ("finite", "inf" or "nan") and ratio.
RESULT_FACTS = ("finite", "got", "ratio")


def per_judgement(function: Callable[..., T]) -> Callable[..., T]:
    """Caches it while the judgement lives, since a list of tensors can have thousands of problems."""
    results = WeakKeyDictionary[Judgement, dict[Any, T]]()

    def cached(judgement: Judgement, *arguments: Any) -> T:
        if arguments not in results.setdefault(judgement, {}):
            results[judgement][arguments] = function(judgement, *arguments)
        return results[judgement][arguments]

    return cached


def facts(judgement: Judgement, problem: Problem | None = None) -> dict[str, Any]:
    """The options; for each tensor, `name.dtype` and the like; and of the result, the RESULT_FACTS.

    Of a list, the tensor described is the one that `problem` is about, or else the first.
    """
    member = problem.subject.removeprefix(base_name(problem.subject)) if problem else ""
    (bases, of_case), found = _of_case(judgement), dict[str, Any]()
    for base in bases:
        names = [name for name in (base, base + member, f"{base}[0]") if name in judgement.case.tensors]
        found |= _of_tensor(judgement, names[0]) if names else {f"{base}.present": False}
    if problem and problem.cause == "value" and (worst := judgement.scores[problem.subject].worst):
        got = "nan" if math.isnan(worst.got) else "inf" if math.isinf(worst.got) else "finite"
        found |= {"got": got, "ratio": worst.ratio}
    return found | of_case


@per_judgement
@np.errstate(all="ignore")  # a total may overflow, and that is a fact like any other
def _of_case(judgement: Judgement) -> tuple[list[str], dict[str, Any]]:
    """The names of its tensors and lists, and the facts that hold for every problem."""
    case, outputs = judgement.case, judgement.outcome.outputs
    found = {f"state.{key}": getattr(case.state, key) for key in ("mode", "frozen", "order", "out", "alias")}
    found["state.circumstance"] = case.state.own_state
    found |= {"dtype": next(iter(case.tensors.values())).dtype.name, **case.options}
    not_finite = {base_name(name) for name, array in outputs.items() if not scanning.is_finite(array)}
    found |= {f"{base}.finite": base not in not_finite for base in map(base_name, outputs)}
    found |= case.operator.facts(case)
    return list(dict.fromkeys([*case.operator.tensors, *map(base_name, case.tensors)])), found


@per_judgement
def _of_tensor(judgement: Judgement, name: str) -> dict[str, Any]:
    case = judgement.case
    array, placement = case.tensors[name], case.placement(name)
    recipe = case.recipe.tensors.get(name) if case.recipe else None
    width = recipe.width if recipe else math.prod(array.shape[-1:])
    own = {
        "present": True,
        "dtype": dtypes.name_of(array.dtype),
        "rank": array.ndim,
        "elements": array.size,
        "width": width,
        "rows": array.size // max(width, 1),
        "largest": scanning.largest(array),
        "contiguous": placement.is_dense_in(array.shape, "contiguous"),
        "channels_last": array.ndim > 2 and placement.is_dense_in(array.shape, "channels_last"),
        **{f"size{axis}": size for axis, size in enumerate(array.shape)},
    }
    if recipe:  # an assortment also counts as each family in its rows
        members = [family for family, _ in FAMILIES[recipe.family].members]
        own["layout"] = recipe.layout
        own["values"] = frozenset([recipe.family, *members]) if members else recipe.family
    return {f"{base_name(name)}.{key}": value for key, value in own.items()}
