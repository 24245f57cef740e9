"""What the plans of convolution and pooling share: options for each spatial axis, and the input's axes."""

import math
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from ulpcheck.oracles.formats import Shape
from ulpcheck.oracles.parts.windows import per_axis
from ulpcheck.props.cases.operator import Accepts, Option
from ulpcheck.props.cases.plan import Plan, Scenario
from ulpcheck.props.cases.sizes import BUDGET, Axis

RANKS = (1, 2, 3)
# Kernels work through channels in blocks of 8 and 16.
CHANNELS = (2, 1, 3, 4, 2, 3, 7, 8, 9, 15, 16, 17, 32, 33)
# A spatial size is a little more than the least, or one that most strides divide, as in a real network.
_MARGINS, _ROUND = (2, 1, 0, 3, 5, 4, 17, 32), (4, 6, 8, 12, 16, 24)
# Every tap of every window counts against the budget, so even a small case needs this many elements.
WINDOWS_BUDGET = range(2**16, BUDGET)


def sizes(name: str, rank: int, least: int, *words: str, blanks: bool = False) -> Option:
    """One integer, or one for each spatial axis. With `blanks`, some of those may be None."""

    def is_size(value: Any) -> bool:
        return type(value) is int and least <= value < 2**31

    def test(value: Any) -> bool:
        if not isinstance(value, tuple):
            return value in words or is_size(value)
        return len(value) in (1, rank) and all(is_size(each) or (blanks and each is None) for each in value)

    others = "".join(f", or {word!r}" for word in words)
    return Option(name, Accepts(f"an integer from {least} up, or a tuple of {rank} of them{others}", test))


def each_axis(plan: Plan, name: str, candidates: Sequence[Sequence[Any]]) -> Any:
    """One value that suits every axis, or a tuple with a value from each axis's own candidates."""
    common = [each for each in candidates[0] if all(each in others for others in candidates)]
    common = [each for each in common if each is not None]
    if common and not plan.choose(f"uneven {name}", [False, True]):
        return plan.choose(name + " of all axes", common)
    return tuple(plan.choose(f"{name} {axis}", own) for axis, own in enumerate(candidates))


def axis_option(plan: Plan, name: str, candidates: Sequence[Sequence[int]]) -> Shape:
    """Sets the option, if it varies, and returns its value along each axis."""
    value = plan.option(name, [each_axis(plan, name, candidates)] if plan.varies(name) else [])
    return per_axis(name, value, len(candidates))


def affordable(plan: Plan, factors: Sequence[int], rank: int, always: int = 3) -> list[int]:
    """Those `factors`, such as a kernel's sizes, by which each axis of a large pinned input may grow."""
    pinned = math.prod(pin[0] for pin in plan.space.pins.get("input", ()) if pin)
    return [each for each in factors if each <= always or pinned * each**rank <= BUDGET]


class Image(NamedTuple):
    """The axes of an input. `long` names those that take the scenario's width."""

    batch: list[Axis]
    space: list[Axis]
    long: str

    def channels(self, name: str = "channels", among: Sequence[int] = CHANNELS, most: int = 1025) -> Axis:
        return Axis(name, "width" if name == self.long else "free", 1, most, among)


def image(plan: Plan, least: Sequence[int], long: Sequence[str]) -> Image:
    """`least` is the smallest size of each spatial axis. Only a pinned shape goes without a batch."""
    rank = len(least)
    is_batched = plan.rank("input", [rank + 2]) != rank + 1
    chosen = plan.choose("long axis", long)
    is_tall = plan.scenario.rows > 100 or not plan.scenario.rows
    batch = Axis("batch", "rows" if is_tall else "free", most=4097, among=(2, 1, 3, 1, 2, 5, 17))
    space = [
        Axis(
            f"space {axis}",
            "width" if chosen == "space" else "free",
            size,
            size + (33_000, 600, 130)[rank - 1],
            [size + more for more in _MARGINS[: 10 - 2 * rank]]
            + [each for each in _ROUND[: 7 - rank] if each >= size],
        )
        for axis, size in enumerate(least)
    ]
    return Image([batch] if is_batched else [], space, chosen)


def corner(width: int = 16, values: str = "normal", layout: str = "contiguous", **wishes: Any) -> Scenario:
    """A boundary scenario. A wish that is a tuple gives a value for each axis."""
    prefer: dict[str, Any] = {}
    for name, wish in wishes.items():
        prefer |= _spelt(name, wish)
    return Scenario(width, 2, values, layout=layout, prefer=prefer)


def _spelt(name: str, wish: Any) -> Mapping[str, Any]:
    if isinstance(wish, tuple):
        return {f"uneven {name}": True} | {f"{name} {axis}": each for axis, each in enumerate(wish)}
    spaced = name.replace("_", " ")
    return {name: wish, spaced: wish, f"uneven {name}": False, f"{name} of all axes": wish}
