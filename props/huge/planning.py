"""Which huge cases a kernel gets, and what memory each needs. Nothing large is allocated here."""

import math
from collections.abc import Iterator
from dataclasses import replace
from typing import NamedTuple

from ulpcheck.errors import BadValue
from ulpcheck.oracles.contracts import STANDARD
from ulpcheck.oracles.formats import Shape
from ulpcheck.props.cases import dtypes
from ulpcheck.props.cases.case import GRADIENT
from ulpcheck.props.cases.plan import Space
from ulpcheck.props.huge import families, memory
from ulpcheck.props.huge.case import UPSTREAM, build
from ulpcheck.props.huge.families import Recipe, Variant
from ulpcheck.props.huge.results import Result
from ulpcheck.props.kernel.signature import Kernel

MOST_ELEMENTS = 2**40
LAYOUTS = ("contiguous", "permuted", "channels_last")  # those with no gaps


class Fitted(NamedTuple):
    """As much of a case as fits, if any does, and a refusal for each direction that does not."""

    recipe: Recipe | None
    refusals: list[Result]


def elements_for(dtype: str, wrap: int = 2**31) -> int:
    """Past a signed offset's reach, or an unsigned one's in half precision, by more than a stray block."""
    limit = wrap * (2 if dtypes.NUMPY[dtype].itemsize == 2 else 1)
    return limit + limit // 512 + 37


def check_shape(shape: object) -> None:
    is_valid = (
        isinstance(shape, tuple) and 0 < len(shape) <= 8 and all(type(n) is int and n > 0 for n in shape)
    )
    if not (is_valid and isinstance(shape, tuple) and math.prod(shape) <= MOST_ELEMENTS):
        raise BadValue(
            f"the shape must be 1 to 8 positive sizes, such as 8192,52100, within 2^40 elements; got {shape}"
        )


def recipes(space: Space, kernel: Kernel, shapes: list[Shape], seed: int) -> Iterator[Recipe]:
    """Each variant that the kernel can take, once."""
    family, seen = families.find(space.operator.name), []
    for name, value in space.fixed.items():
        if name in space.operator.tensors and value is not None:
            raise BadValue(f"huge cases build their own tensors, so {name} can be fixed only as None")
    for shape in shapes:
        for variant in family.variants(shape):
            recipe = _recipe(space, kernel, shape, variant, seed)
            if recipe and recipe not in seen:
                seen.append(recipe)
                yield recipe


def _recipe(space: Space, kernel: Kernel, shape: Shape, variant: Variant, seed: int) -> Recipe | None:
    operator, varied = space.operator, space.varied
    options = {name: value for name, value in variant.extras.items() if name in varied}
    options |= {name: value for name, value in space.fixed.items() if name in operator.options}
    for name, value in variant.options.items():
        if name not in varied and value != options.get(name, operator.options[name].default):
            return None
        options[name] = value
    wanted = {*variant.optional, *kernel.always}
    optional = tuple(name for name in operator.tensors if name in wanted and name in varied)
    if variant.layout not in space.layouts or not set(variant.needs) <= set(optional):
        return None
    upstream = "own" if space.backward else "none"
    return Recipe(operator.name, shape, dict(space.dtypes), variant.layout, options, optional, upstream, seed)


def fitted(recipe: Recipe, budget: int, is_torchs: bool, may_share: bool) -> Fitted:
    needed = needs(recipe, is_torchs)

    def refusal(direction: str) -> Result:
        sizes = memory.size_text(needed[direction]), memory.size_text(budget)
        return Result(recipe, direction, "refused", "it needs {}, and may use {}".format(*sizes), "memory")

    if needed["forward"] > budget:
        return Fitted(None, [refusal(direction) for direction in needed])
    if needed.get("backward", 0) <= budget:
        return Fitted(recipe, [])
    if may_share and families.find(recipe.operator).shares(recipe):
        shared = replace(recipe, upstream="shared")
        needed = needs(shared, is_torchs)
        if needed["backward"] <= budget:
            return Fitted(shared, [])
    return Fitted(replace(recipe, upstream="none"), [refusal("backward")])


def needs(recipe: Recipe, is_torchs: bool) -> dict[str, int]:
    """Bytes for each direction. What another's kernel holds beside its tensors cannot be known."""
    case = build(recipe)

    def size(table: Shape, dtype: str) -> int:
        return math.prod(case.full(table)) * dtypes.NUMPY[dtype].itemsize

    given = {name: size(each.shape, each.dtype.name) for name, each in case.tensors.items()}
    made = {
        name: size(each.shape, case.dtype_of(name))
        for name, each in case.expected(STANDARD).items()
        if name not in given
    }
    scratch = families.find(recipe.operator).scratch(recipe) if is_torchs else (0, 0)
    held = memory.OVERHEAD + sum(given[name] for name in case.inputs)
    gradients = sum(made.pop(GRADIENT + name) for name in case.differentiated)
    needed = {"forward": held + sum(made.values()) + int(scratch[0] * given[case.first])}
    if recipe.upstream != "none":
        upstream = given[UPSTREAM] if recipe.upstream == "own" else 0
        backward = held + upstream + gradients + int(scratch[1] * given[case.first])
        needed["backward"] = max(backward, needed["forward"])
    return needed
