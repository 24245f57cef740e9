"""Cases from earlier runs: opening a token or a file, and whether a run could have drawn the case itself."""

import os
from collections.abc import Iterable
from contextlib import suppress
from dataclasses import replace
from functools import partial
from pathlib import Path

import numpy as np

from ulpcheck.errors import BadType, BadValue
from ulpcheck.oracles.formats import FLOATS, Array
from ulpcheck.props import references
from ulpcheck.props.cases import dtypes, limits
from ulpcheck.props.cases.case import Case, TensorRecipe
from ulpcheck.props.cases.operator import Operator, base_name
from ulpcheck.props.cases.plan import Space
from ulpcheck.props.cases.states import OUT
from ulpcheck.props.huge.records import is_huge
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
        return tokens.ORDINARY.unpack(token_or_path)[0]
    with casefiles.reading(path := Path(token_or_path)):
        return str(casefiles.read_header(path)["operator"])


def fitting(space: Space, tokens_or_paths: Iterable[str]) -> list[Case]:
    """Those of the cases that lie in `space`."""
    mine = [each for each in tokens_or_paths if operator_of(each) == space.operator.name]
    recordings = [opened(each, space.operator) for each in mine]
    free = {*space.fixed, *space.varied}
    cases = [_narrowed(space, each.case) for each in recordings if set(each.conditions.fixed) <= free]
    return [case for case in cases if _admits(space, case)]


def still_fitting(space: Space, failures: Iterable[str]) -> list[Case]:
    """Like `fitting`, for tokens that ulpcheck kept by itself, and that may have gone stale."""
    cases = []
    for token in failures:
        with suppress(ValueError):
            cases += fitting(space, [token])
    return cases


def _admits(space: Space, case: Case) -> bool:
    """A kernel must never fail on a case that its settings and its signature rule out."""
    operator, state, present = space.operator, case.state, set(map(base_name, case.inputs))
    if case.recipe is None or case.operator is not operator:
        return False
    recipes = case.recipe.tensors
    takes_out = OUT in space.varied and state.out in ["", "contiguous", *space.layouts]
    needed = [name for name in space.always if name not in space.fixed]
    needed += [name for name, value in space.fixed.items() if name in operator.tensors and value is not None]
    return (
        (takes_out or not state.has_out)
        and case.output_dtype == space.dtypes.get("output", next(iter(case.tensors.values())).dtype.name)
        and all(name in present or case.options.get(name) is not None for name in needed)
        and all(_admits_option(space, name, value) for name, value in case.options.items())
        and all(_admits_tensor(space, name, x, recipes.get(name)) for name, x in case.tensors.items())
        and (not state.other or _admits(space, _narrowed(space, case.other())))
    )


def _admits_option(space: Space, name: str, value: object) -> bool:
    if name not in space.varied:
        return bool(value == space.fixed.get(name, space.operator.options[name].default))
    return name not in space.limits or limits.holds(space.limits[name], value)


def _admits_tensor(space: Space, name: str, array: Array, recipe: TensorRecipe | None) -> bool:
    base, spec = base_name(name), space.operator.tensors.get(base_name(name))
    if base in space.fixed:
        fixed = space.fixed[base]
        return fixed is not None and np.array_equal(dtypes.bits(fixed), dtypes.bits(array))
    pin = space.pins.get(base, (None,) * array.ndim)
    layout = recipe.layout if recipe else "contiguous"
    return (
        (spec is None or spec.required or base in space.varied)
        and (spec is None or array.dtype.name not in FLOATS or array.dtype.name == space.dtype(name))
        and (base not in space.limits or limits.holds(space.limits[base], array[np.isfinite(array)]))
        and (bool(space.nonfinite) or not (recipe and recipe.nonfinite and not recipe.kept))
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
