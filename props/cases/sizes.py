"""Choosing sizes: the ladders that they come from, the user's pins, and the memory budget."""

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Literal

Pin = tuple[range | None, ...]  # the sizes allowed along each axis; None leaves it free

_BLOCKS = (8, 16, 32, 64, 128, 256, 512, 1024, 2048, 4096, 8192, 16384, 32768, 65536, 131072)
# Around the widths of vectors, warps, blocks and chunks, with multiples of them and a few that are near none.
LADDER = tuple(
    sorted(
        {*range(7), 12, 20, 24, 40, 48, 72, 96, 100, 160, 200, 320, 384, 768, 1000, 1536, 3072, 5000, 50257}
        | {b + d for b in _BLOCKS for d in (-1, 0, 1)}
    )
)

# No tensor and no intermediate of a drawn case has more elements, unless the user's pins demand it.
BUDGET = 2**19
# Even a small case may have the lesser of these, which costs next to nothing.
USUAL_BUDGET = range(2**12, BUDGET)


class Unfit(Exception):
    """These choices make no valid case. Others may."""


@dataclass(frozen=True)
class Axis:
    """A size that tensors share. `3 * axis` is an axis three times as long.

    The "width" axes together are as long as the scenario's width, and the "rows" axes as its rows. A "free"
    axis takes any of `among`, whatever the scenario. A pin overrides `most` and `among`.
    """

    name: str
    role: Literal["width", "rows", "free"] = field(compare=False)
    least: int = field(default=0, compare=False)
    most: int = field(default=LADDER[-1], compare=False)
    among: Sequence[int] = field(default=(2, 3, 1, 4, 5), compare=False)
    times: int = field(default=1, compare=False)

    def __rmul__(self, times: int) -> "Axis":
        return replace(self, times=self.times * times)


Axes = Sequence[Axis | int]
Sizes = dict[Axis, int]


def shape_of(axes: Axes, sizes: Sizes) -> tuple[int, ...]:
    return tuple(axis if isinstance(axis, int) else axis.times * sizes[axis] for axis in axes)


def allowed_sizes(shapes: Mapping[str, Axes], pins: Mapping[str, Pin]) -> dict[Axis, Sequence[int]]:
    """For each pinned axis, the sizes that satisfy every pin on it."""
    allowed: dict[Axis, Sequence[int]] = {}
    for name in [name for name in shapes if name in pins]:
        if len(pins[name]) != len(shapes[name]):
            raise Unfit(f"{name} has rank {len(shapes[name])}")
        for axis, pin in zip(shapes[name], pins[name], strict=True):
            if pin is None or isinstance(axis, int):
                continue
            if axis.times == 1 and axis not in allowed and pin[0] >= axis.least:
                allowed[axis] = pin
            else:
                least, most = max(pin[0] // axis.times, axis.least), pin[-1] // axis.times
                pool = allowed.get(axis, range(least, most + 1))
                allowed[axis] = [size for size in pool if size * axis.times in pin]
            if not allowed[axis]:
                raise Unfit(f"no size fits {name}'s {axis.name}")
    return allowed


def spread(total: int, axes: Sequence[Axis], pick: Callable[[Sequence[int]], int]) -> Sizes:
    """Sizes whose product is about `total`: one axis carries it, and the others stay small."""
    lead = pick(range(len(axes)))
    first, *others = [*axes[lead:], *axes[:lead]]
    sizes = {axis: 1 if total == 1 else pick((2, 3, 2, 4, 1, 5)) for axis in others}
    rest = math.prod(sizes.values())
    if total * rest <= 512:
        sizes[first] = total
    elif total <= first.most and pick(range(3)):  # keeps a size that lies on a block edge
        sizes = dict.fromkeys(others, 1) | {first: total}
    else:
        sizes[first] = -(-total // rest)
    if sizes[first] > first.most:
        below = [size for size in LADDER if size <= first.most][-6:]
        sizes[first] = max(pick(below), 1)
        if others:
            sizes |= spread(-(-total // sizes[first]), others, pick)
    return {axis: min(max(size, axis.least), axis.most) for axis, size in sizes.items()}


def within_budget(sizes: Sizes, shapes: Sequence[Axes], floors: Sizes, budget: int, spared: str) -> Sizes:
    """Halves axes, those of role `spared` last, until each shape fits or is as small as `floors` allow."""
    sizes = dict(sizes)
    for axes in shapes:
        # Room for a few rows beside large pins, or no fault between rows could show.
        least = math.prod(shape_of(axes, floors))
        room = max(budget, least * (3 if least <= BUDGET else 2))
        while math.prod(shape_of(axes, sizes)) > room:
            loose = [axis for axis in axes if isinstance(axis, Axis) and sizes[axis] > floors[axis]]
            axis = max(loose, key=lambda axis: (axis.role != spared and sizes[axis] > 2, sizes[axis]))
            sizes[axis] = max((sizes[axis] + 1) // 2, floors[axis])
    return sizes
