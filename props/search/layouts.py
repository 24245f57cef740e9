"""A case's values in other layouts. The exact results are the same, so each costs little more than a call."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from functools import lru_cache
from typing import NamedTuple

from ulpcheck.oracles.formats import Shape
from ulpcheck.props.cases.case import TensorRecipe
from ulpcheck.props.cases.covering import Covering, Trait
from ulpcheck.props.cases.layouts import VARIANTS, place
from ulpcheck.props.cases.operator import base_name
from ulpcheck.props.cases.plan import Choice, Draw, layout_choice, size_bands

# Which tensors are strided at once. A kernel may ignore any argument's strides, look only at the first
# tensor's, have a fast path for a layout that all share, or forget one argument in the test for that path.
_EACH, _EACH_BUT_FIRST, _ALL_ALIKE, _ONE = "each", "each but the first", "all alike", "one"
_GROUPINGS = (_EACH, _EACH, _EACH_BUT_FIRST, _EACH_BUT_FIRST, _ALL_ALIKE, _ALL_ALIKE, _ONE, _ONE, _ONE)
# Few cases have the rank for it, and most libraries have a path of its own.
_WEIGHTS = {"channels_last": 2}
# A vector path must check each tensor's alignment, and the strides of a batch of one do not tell its format.
_ALONE: dict[Trait, str] = {
    ("vectors divide it", True): "offset",
    ("is a batch of one", True): "channels_last",
}


class Layouts:
    """One run's. Each method gives a draw with some of its contiguous tensors strided."""

    def __init__(self) -> None:
        self._covering = Covering(0)
        self._untried = dict(_ALONE)

    def another(self, draw: Draw) -> Draw | None:
        """In a way that has not met the case's other traits."""
        if not (free := _free(draw)):
            return None
        traits, placed = _traits(draw), dict[str, tuple[str, int]]()
        for keys in self._groups(list(free), traits):
            shape, layouts = free[keys[0]]
            layout = self._covering.pick(" and ".join(keys), layouts, traits)
            variant = self._covering.pick(
                f"variant {layout}", _variants(layout, shape), [*traits, ("of", keys[0])]
            )
            placed |= {key: (layout, variant) for key in keys if layout in free[key].layouts}
        return _placed(draw, placed)

    def each_alone(self, draw: Draw) -> Iterator[Draw]:
        """For the first case that suits a fast path. Equal values would hide a misplaced read."""
        if any(each.family == "constant" for each in draw.recipe.tensors.values()):
            return
        for trait in [each for each in _traits(draw) if each in self._untried]:
            layout = self._untried[trait]
            if keys := [key for key, each in _free(draw).items() if layout in each.layouts]:
                del self._untried[trait]
                yield from (_placed(draw, {key: (layout, 1)}) for key in keys)

    def _groups(self, free: list[str], traits: Sequence[Trait]) -> list[list[str]]:
        """The choices of layout to change, with those that get the same layout together."""
        grouping = self._covering.pick("grouping", _GROUPINGS, traits) if free[1:] else _EACH
        if grouping == _ALL_ALIKE:
            return [free]
        if grouping == _ONE:
            return [[self._covering.pick("alone", free, traits)]]
        return [[each] for each in (free if grouping == _EACH else free[1:])]


class _Free(NamedTuple):
    outline: Shape
    layouts: list[str]


def _free(draw: Draw) -> dict[str, _Free]:
    """By its choice of layout, each tensor that could have another."""
    tensors = {layout_choice(name): each for name, each in draw.recipe.tensors.items()}
    found = {key: _Free(_outline(x.shape), _layouts(draw.choices.get(key), x)) for key, x in tensors.items()}
    return {key: each for key, each in found.items() if each.layouts}


def _placed(draw: Draw, placed: Mapping[str, tuple[str, int]]) -> Draw:
    """Given a layout and its variant for some of the choices. The tensors of a list share a variant."""
    choices, tensors = dict(draw.choices), dict(draw.recipe.tensors)
    for name, tensor in draw.recipe.tensors.items():
        if (key := layout_choice(name)) in placed:
            layout, variant = placed[key]
            choices[key] = choices[key]._replace(value=layout)
            shared = choices.setdefault(f"variant {base_name(name)}", Choice(variant, range(VARIANTS)))
            tensors[name] = replace(tensor, layout=layout, variant=shared.value)
    return Draw(replace(draw.recipe, tensors=tensors), choices, draw.implied)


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
    first = draw.recipe.first
    flags = [(name, value) for name, value in draw.recipe.options.items() if isinstance(value, bool | str)]
    return [
        ("rank", len(first.shape)),
        ("is a batch of one", first.shape[:1] == (1,)),
        ("reduces the last axis", len(first.shape) - 1 in first.along),
        ("vectors divide it", first.width % 8 == 0),
        *size_bands(first.width, first.rows),
        *flags,
    ]
