"""A case's values in other layouts. The exact results are the same, so each costs little more than a call."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import replace
from functools import lru_cache

from ulpcheck.oracles.formats import Shape
from ulpcheck.props.cases.case import TensorRecipe
from ulpcheck.props.cases.covering import Covering, Trait
from ulpcheck.props.cases.layouts import VARIANTS, place
from ulpcheck.props.cases.operator import base_name
from ulpcheck.props.cases.plan import Choice, Draw, layout_choice, size_bands

# A kernel may ignore one argument's strides, have a fast path for a layout that all share, or look only at
# the first tensor's.
_ALL, _ALL_BUT_FIRST = "all", "all but the first"
# Few cases have the rank for it, and most libraries have a path of its own.
_WEIGHTS = {"channels_last": 2}


def in_another_layout(draw: Draw, covering: Covering) -> Draw | None:
    """With some of its contiguous tensors strided, in a way that has not met its other traits."""
    tensors = {layout_choice(name): (name, each) for name, each in draw.recipe.tensors.items()}
    layouts = {key: _layouts(draw.choices.get(key), each) for key, (_, each) in tensors.items()}
    if not (free := [key for key in layouts if layouts[key]]):
        return None

    arguments = defaultdict(list)
    for key in free:
        arguments[base_name(tensors[key][0])].append(key)
    targets = {**arguments, _ALL: free, _ALL_BUT_FIRST: free[1:]} if free[1:] else arguments
    traits, choices = _traits(draw), dict(draw.choices)
    kinds = [(target, layout) for target, keys in targets.items() for layout in layouts[keys[0]]]
    target, layout = covering.pick("layout", kinds, traits)
    shape = tensors[targets[target][0]][1].shape
    variant = covering.pick(
        f"variant {layout}", _variants(layout, _outline(shape)), [*traits, ("of", target)]
    )
    for key in targets[target]:
        if layout in layouts[key]:
            choices[key] = choices[key]._replace(value=layout)
            choices.setdefault(f"variant {base_name(tensors[key][0])}", Choice(variant, range(VARIANTS)))
    laid_out = {name: _laid_out(name, each, choices) for name, each in draw.recipe.tensors.items()}
    return Draw(replace(draw.recipe, tensors=laid_out), choices, draw.implied)


def _laid_out(name: str, tensor: TensorRecipe, choices: dict[str, Choice]) -> TensorRecipe:
    choice = choices.get(layout_choice(name))
    if choice is None or choice.value == tensor.layout:
        return tensor
    return replace(tensor, layout=choice.value, variant=choices[f"variant {base_name(name)}"].value)


def _layouts(choice: Choice | None, tensor: TensorRecipe) -> list[str]:
    """Those that would change the tensor's strides and not its values, each as often as its weight."""
    allowed = dict.fromkeys(choice.candidates if choice and choice.value == "contiguous" else ())
    changing = [each for each in allowed if each != "broadcast" and _variants(each, _outline(tensor.shape))]
    return [each for each in changing for _ in range(_WEIGHTS.get(each, 1))]


def _outline(shape: Shape) -> Shape:
    """As much of it as decides whether a layout changes its strides."""
    return tuple(min(size, 2) for size in shape)


@lru_cache(1024)
def _variants(layout: str, shape: Shape) -> Sequence[int]:
    contiguous = place("contiguous", shape)
    if 0 in shape or (layout == "narrowed" and len(shape) < 3):  # of a matrix, that only pads its rows
        return []
    return [each for each in range(VARIANTS) if place(layout, shape, each) != contiguous]


def _traits(draw: Draw) -> list[Trait]:
    first = next(iter(draw.recipe.tensors.values()))
    flags = [(name, value) for name, value in draw.recipe.options.items() if isinstance(value, bool | str)]
    return [
        ("rank", len(first.shape)),
        ("is a batch of one", first.shape[:1] == (1,)),
        ("reduces the last axis", len(first.shape) - 1 in first.along),
        ("vectors divide it", first.width % 8 == 0),
        *size_bands(first.width, first.rows),
        *flags,
    ]
