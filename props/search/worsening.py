"""A short search for harm: a failing case again, larger and with the values that make slight faults gross."""

from collections.abc import Iterator
from contextlib import suppress

from ulpcheck.props.cases.plan import Draw, Space, redraw
from ulpcheck.props.cases.sizes import Unfit
from ulpcheck.props.cases.values import FAMILIES

_LONG, _MOST_ELEMENTS, _MOST_AXES, _MOST_TENSORS = 4096, 2**17, 4, 3
# Sums stall on equal terms, a term that is dropped shows as a needle, and the others cancel or overflow.
_IN_LONG_SUMS = (("constant", 10), ("needle", 48))
_EXTREMES = (("large_mean", 10), ("large_mean", 13), ("normal", 6), ("near_overflow", 2), ("near_zero", -12))


def assortments(draw: Draw) -> list[str]:
    """The tensors whose rows are of several families."""
    families = {
        n.removeprefix("values "): x.value for n, x in draw.choices.items() if n.startswith("values ")
    }
    return [name for name, family in families.items() if FAMILIES[family].members]


def by_family(space: Space, draw: Draw) -> Iterator[Draw]:
    """The case with each family of its first assortment alone."""
    for name in assortments(draw)[:1]:
        for family, level in FAMILIES[draw.values[f"values {name}"]].members:
            with suppress(Unfit):
                yield redraw(space, draw.values | {f"values {name}": family, f"level {name}": level})


def worse_than(space: Space, draw: Draw) -> Iterator[Draw]:
    given = draw.values
    tensors = [name.removeprefix("values ") for name in given if name.startswith("values ")]
    axes = [name for name in given if name.startswith("size ") and len(draw.choices[name].candidates) > 1]

    def filled(names: list[str], family: str, level: int) -> dict[str, object]:
        return {f"values {x}": family for x in names} | {f"level {x}": level for x in names}

    roomy = {name: 4 for name in axes if given[name] < 4 and 4 in draw.choices[name].candidates}
    changes = [roomy | filled([name], *each) for name in tensors[:_MOST_TENSORS] for each in _EXTREMES]
    for axis in axes[:_MOST_AXES]:
        sizes = draw.choices[axis].candidates
        long = {axis: _LONG if _LONG in sizes else sizes[-1]}
        upstream = [name for name in tensors if name not in space.operator.tensors]
        changes += [long | filled(names, *each) for names in (tensors, upstream) for each in _IN_LONG_SUMS]
    seen = {repr(draw.recipe)}
    for change in changes:
        with suppress(Unfit):
            if (
                _may_fit(draw, given, change)
                and repr((found := redraw(space, given | change)).recipe) not in seen
            ):
                seen.add(repr(found.recipe))
                yield found


def _may_fit(draw: Draw, given: dict[str, int], change: dict[str, object]) -> bool:
    elements = float(max(draw.elements, 1))
    for name, size in change.items():
        elements *= size / max(given[name], 1) if isinstance(size, int) and name.startswith("size ") else 1
    return elements <= _MOST_ELEMENTS
