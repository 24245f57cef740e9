"""What a known fault's condition can ask about a failure."""

import math
from typing import Any
from weakref import WeakKeyDictionary

import numpy as np

from ulpcheck.props.cases import dtypes, scanning
from ulpcheck.props.cases.case import Case
from ulpcheck.props.cases.operator import base_name
from ulpcheck.props.cases.values import FAMILIES
from ulpcheck.props.kernel.outcome import Problem
from ulpcheck.props.verdicts.judge import Judgement

# `name.finite` of each output; and of a wrong one, its worst element ("finite", "inf" or "nan") and ratio.
RESULT_FACTS = ("finite", "got", "ratio")
STATE_FACTS = ("mode", "frozen", "order", "out", "alias")


def facts(judgement: Judgement, problem: Problem | None = None) -> dict[str, Any]:
    """The options; for each tensor, `name.dtype` and the like; and of the result, the RESULT_FACTS.

    Of a list, the tensor described is the one that `problem` is about, or else the first.
    """
    known = _KNOWN.get(judgement) or _KNOWN.setdefault(judgement, _Known(judgement))
    member = problem.subject.removeprefix(base_name(problem.subject)) if problem else ""
    found = known.of_arguments(member) | (known.finite if problem else {})
    if problem and problem.cause == "value" and (worst := judgement.scores[problem.subject].worst):
        got = "nan" if math.isnan(worst.got) else "inf" if math.isinf(worst.got) else "finite"
        found |= {"got": got, "ratio": worst.ratio}
    return found | known.operators_own


class _Known:
    """Each known fault asks of each problem, and a long list can have thousands of those."""

    def __init__(self, judgement: Judgement) -> None:
        self._case = case = judgement.case
        self.finite: dict[str, bool] = {}
        for name, array in judgement.outcome.outputs.items():
            key = f"{base_name(name)}.finite"
            self.finite[key] = self.finite.get(key, True) and scanning.is_finite(array)
        with np.errstate(all="ignore"):  # a total may overflow, and that is a fact like any other
            self.operators_own = dict(case.operator.diagnosing.facts(case))
        self._bases = list(dict.fromkeys([*case.operator.tensors, *map(base_name, case.tensors)]))
        self._tensors: dict[str, dict[str, Any]] = {}

    def of_arguments(self, member: str) -> dict[str, Any]:
        case = self._case
        found: dict[str, Any] = {f"state.{key}": getattr(case.state, key) for key in STATE_FACTS}
        found["state.circumstance"] = case.state.own_state
        found |= {"dtype": next(iter(case.tensors.values())).dtype.name, **case.options}
        for base in self._bases:
            name = next((each for each in (base, base + member, f"{base}[0]") if each in case.tensors), None)
            found[f"{base}.present"] = name is not None
            if name is not None:
                found |= self._tensors.get(name) or self._tensors.setdefault(name, _of_tensor(case, name))
        return found


_KNOWN: WeakKeyDictionary[Judgement, _Known] = WeakKeyDictionary()


def _of_tensor(case: Case, name: str) -> dict[str, Any]:
    array, placement = case.tensors[name], case.placement(name)
    recipe = case.recipe.tensors.get(name) if case.recipe else None
    own = {
        "dtype": dtypes.name_of(array.dtype),
        "rank": array.ndim,
        "elements": array.size,
        "largest": scanning.largest(array),
        "contiguous": placement.is_dense_in(array.shape, "contiguous"),
        "channels_last": array.ndim > 2 and placement.is_dense_in(array.shape, "channels_last"),
        **{f"size{axis}": size for axis, size in enumerate(array.shape)},
    }
    width = math.prod([recipe.shape[axis] for axis in recipe.along] if recipe else array.shape[-1:])
    if recipe:  # an assortment also counts as each family in its rows
        members = [family for family, _ in FAMILIES[recipe.family].members]
        own |= {
            "layout": recipe.layout,
            "values": frozenset([recipe.family, *members]) if members else recipe.family,
        }
    own |= {"width": width, "rows": array.size // max(width, 1)}
    return {f"{base_name(name)}.{key}": value for key, value in own.items()}
