"""A case's values in other layouts. The exact results are the same, so each costs little more than a call."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from functools import lru_cache

from ulpcheck.oracles.formats import Shape
from ulpcheck.props.cases.covering import Covering, Trait
from ulpcheck.props.cases.layouts import VARIANTS, place
from ulpcheck.props.cases.operator import base_name
from ulpcheck.props.cases.plan import Choice, Draw, layout_choice, size_bands
from ulpcheck.props.search.budget import Meter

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
# A case gets two other layouts, or one if it has more than the first of these elements. Past the second
# it gets none, unless the run's first case was about as large.
_SMALL, _LARGE = 2**12, 2**15


class Layouts:
    """One run's."""

    def __init__(self, meter: Meter) -> None:
        self._meter, self._covering, self._untried = meter, Covering(0), dict(_ALONE)
        self._first_elements = 0

    def others(self, draw: Draw) -> Iterator[Draw]:
        """The draw with some of its contiguous tensors strided."""
        meter, is_first = self._meter, not self._first_elements
        self._first_elements = self._first_elements or draw.elements
        if draw.elements > max(_LARGE, 4 * self._first_elements) or not (free := _free(draw)):
            return
        # Equal values would hide a misplaced read.
        has_constants = any(each.family == "constant" for each in draw.recipe.tensors.values())
        for trait in [] if has_constants or meter.budget.is_brief or meter.is_spent else _traits(draw):
            if keys := [key for key, layouts in free.items() if self._untried.get(trait) in layouts]:
                layout = self._untried.pop(trait)
                yield from (_placed(draw, {key: (layout, 1)}) for key in keys)
        for _ in range(2 if draw.elements <= _SMALL and not meter.budget.is_brief else 1):
            if is_first or not meter.is_spent:
                yield self._another(draw, free)

    def _another(self, draw: Draw, free: dict[str, list[str]]) -> Draw:
        """In a way that has not met the case's other traits."""
        pick, traits, placed = self._covering.pick, _traits(draw), dict[str, tuple[str, int]]()
        shapes = {layout_choice(name): _outline(each.shape) for name, each in draw.recipe.tensors.items()}
        keys = list(free)
        grouping = pick("grouping", _GROUPINGS, traits) if keys[1:] else _EACH
        if grouping in (_ONE, _EACH_BUT_FIRST):
            keys = [pick("alone", keys, traits)] if grouping == _ONE else keys[1:]
        for group in [keys] if grouping == _ALL_ALIKE else [[each] for each in keys]:
            first = group[0]
            layout = pick(" and ".join(group), free[first], traits)
            variant = pick(f"variant {layout}", _variants(layout, shapes[first]), [*traits, ("of", first)])
            placed |= {key: (layout, variant) for key in group if layout in free[key]}
        return _placed(draw, placed)


def _free(draw: Draw) -> dict[str, list[str]]:
    """By each tensor's choice of layout, those that would change its strides and not its values."""
    free = {}
    for name, tensor in draw.recipe.tensors.items():
        choice = draw.choices.get(key := layout_choice(name))
        allowed = dict.fromkeys(choice.candidates if choice and choice.value == "contiguous" else ())
        outline = _outline(tensor.shape)
        changing = [each for each in allowed if each != "broadcast" and _variants(each, outline)]
        free[key] = [each for each in changing for _ in range(_WEIGHTS.get(each, 1))]
    return {key: layouts for key, layouts in free.items() if layouts}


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
