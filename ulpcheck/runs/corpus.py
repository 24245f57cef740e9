"""Cases from earlier runs: opening a token or a file, and whether a run could have drawn the case itself."""

import os
from collections.abc import Iterable
from contextlib import suppress
from dataclasses import replace
from functools import partial
from pathlib import Path

import numpy as np

from ulpcheck import settings
from ulpcheck.errors import BadType, BadValue
from ulpcheck.oracles.formats import FLOATS
from ulpcheck.props import references
from ulpcheck.props.cases import dtypes, limits
from ulpcheck.props.cases.case import Case
from ulpcheck.props.cases.operator import Operator, base_name
from ulpcheck.props.cases.plan import Space
from ulpcheck.props.cases.states import OUT
from ulpcheck.props.huge.records import is_huge
from ulpcheck.props.kernel.outcome import Conditions
from ulpcheck.props.records import casefiles, tokens
from ulpcheck.props.records.casefiles import Recording
from ulpcheck.props.references import Unbound


def is_token(text: str) -> bool:
    """Anything that cannot be a file counts, so that a damaged token is called that."""
    if is_huge(text):
        raise BadValue("this is a huge case; only `ulpcheck replay` and `ulpcheck show` take one")
    return not (text.endswith(".npz") or os.sep in text or os.path.exists(text))


def opened(token_or_path: str | os.PathLike[str], operator: Operator | Unbound | None = None) -> Recording:
    """A token's recording has no outcome, kernel or environment."""
    if not isinstance(token_or_path, str | os.PathLike):
        raise BadType(f"expected a token or the path of a case file, not {type(token_or_path).__name__}")
    find = partial(references.recorded, given=operator)
    if isinstance(token_or_path, str) and is_token(token_or_path):
        return Recording(*tokens.decode(token_or_path, find), None, "", {})
    return casefiles.load(Path(token_or_path), find)


def operator_of(token_or_path: str) -> str:
    """The name alone, without building the case."""
    if is_token(token_or_path):
        return tokens.operator_name(token_or_path)
    return casefiles.operator_name(Path(token_or_path))


def fitting(space: Space, tokens_or_paths: Iterable[str]) -> list[Case]:
    """Those of the cases that lie in `space`."""
    mine = [each for each in tokens_or_paths if operator_of(each) == space.operator.name]
    recordings = [opened(each, space.operator) for each in mine]
    return [_narrowed(space, each.case) for each in recordings if admits(space, each)]


def still_fitting(space: Space, failures: Iterable[str]) -> list[Case]:
    """Like `fitting`, for tokens that ulpcheck kept by itself, and that may have gone stale."""
    cases = []
    for token in failures:
        with suppress(ValueError):
            cases += fitting(space, [token])
    return cases


def corpus(space: Space) -> list[Case]:
    folder = settings.current().corpus
    return fitting(space, map(str, sorted(folder.rglob("*.npz")))) if folder else []


def admits(space: Space, recording: Recording) -> bool:
    """A kernel must never fail on a case that its settings and its signature rule out."""
    case, operator = recording.case, space.operator
    if case.recipe is None or not set(recording.conditions.fixed) <= {*space.fixed, *space.varied}:
        return False
    if case.operator is not operator or not _admits_state(space, case):
        return False
    values = {**case.options, **{name: each[np.isfinite(each)] for name, each in case.inputs.items()}}
    if any(
        base_name(n) in space.limits and not limits.holds(space.limits[base_name(n)], x)
        for n, x in values.items()
    ):
        return False
    if not space.nonfinite and any(each.nonfinite and not each.kept for each in case.recipe.tensors.values()):
        return False
    present = set(map(base_name, case.inputs))
    needed = [name for name in space.always if name not in space.fixed]
    return (
        case.output_dtype == space.dtypes.get("output", next(iter(case.tensors.values())).dtype.name)
        and all(
            name in space.varied or value == space.fixed.get(name, operator.options[name].default)
            for name, value in case.options.items()
        )
        and all(name in present or case.options.get(name) is not None for name in needed)
        and all(
            value is None or name in present
            for name, value in space.fixed.items()
            if name in operator.tensors
        )
        and all(_admits_tensor(space, case, name) for name in _narrowed(space, case).tensors)
    )


def _admits_state(space: Space, case: Case) -> bool:
    state = case.state
    other = Recording(case.other(), Conditions(), None, "", {}) if state.other else None
    takes_out = OUT in space.varied and state.out in ["", "contiguous", *space.layouts]
    return (takes_out or not state.has_out) and (other is None or admits(space, other))


def _admits_tensor(space: Space, case: Case, name: str) -> bool:
    assert case.recipe is not None
    array, base = case.tensors[name], base_name(name)
    spec, recipe = space.operator.tensors.get(base), case.recipe.tensors.get(name)
    if base in space.fixed:
        fixed = space.fixed[base]
        return fixed is not None and np.array_equal(dtypes.bits(fixed), dtypes.bits(array))
    pin = space.pins.get(base, (None,) * array.ndim)
    layout = recipe.layout if recipe else "contiguous"
    return (
        (spec is None or spec.required or base in space.varied)
        and (spec is None or array.dtype.name not in FLOATS or array.dtype.name == space.dtype(name))
        and len(pin) == array.ndim
        and all(sizes is None or size in sizes for sizes, size in zip(pin, array.shape, strict=True))
        and layout in space.layouts
        and not (layout == "broadcast" and base in space.mutates)
    )


def _narrowed(space: Space, case: Case) -> Case:
    """Without its backward pass, if the run has none."""
    if space.backward or not case.upstream or case.recipe is None:
        return case
    kept = {name: each for name, each in case.recipe.tensors.items() if name in case.inputs}
    return replace(case, tensors=case.inputs, recipe=replace(case.recipe, tensors=kept))
