"""A short search for harm: a failing case again, larger and with the values that make slight faults gross."""

import math
from collections.abc import Iterator
from typing import Any

from ulpcheck.props.cases.plan import Draw, Space

_LONG, _MOST_ELEMENTS, _MOST_AXES, _MOST_TENSORS = 4096, 2**17, 4, 3
# Sums stall on equal terms, a term that is dropped shows as a needle, and the others cancel or overflow.
_IN_LONG_SUMS = (("constant", 10), ("needle", 48))
_EXTREMES = (("large_mean", 10), ("large_mean", 13), ("normal", 6), ("near_overflow", 2), ("near_zero", -12))


def filled(names: list[str], family: str, level: int) -> dict[str, Any]:
    """The choices that give those arguments that family's values."""
    return {f"values {x}": family for x in names} | {f"level {x}": level for x in names}


def worse_than(space: Space, draw: Draw) -> Iterator[Draw]:
    sizes, tensors = draw.sizes, [x.removeprefix("values ") for x in draw.choices if x.startswith("values ")]
    axes = {name: x for name in sizes if len(x := draw.choices[name].candidates) > 1}
    roomy = {name: 4 for name in axes if sizes[name] < 4 and 4 in axes[name]}
    changes = [roomy | filled([name], *each) for name in tensors[:_MOST_TENSORS] for each in _EXTREMES]
    upstream = [name for name in tensors if name not in space.operator.tensors]
    for axis, allowed in list(axes.items())[:_MOST_AXES]:
        long = {axis: _LONG if _LONG in allowed else allowed[-1]}
        changes += [long | filled(x, *each) for x in (tensors, upstream) if x for each in _IN_LONG_SUMS]
    for change in changes:
        growth = math.prod(change[name] / max(sizes[name], 1) for name in axes if name in change)
        if max(draw.elements, 1) * growth <= _MOST_ELEMENTS:
            yield from filter(None, [draw.changed(space, change)])
