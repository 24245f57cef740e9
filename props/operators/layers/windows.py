"""What the plans of convolution and pooling share: options for each spatial axis, and the input's axes."""

import math
from collections.abc import Mapping, Sequence
from typing import Any

from ulpcheck.props.cases.operator import Accepts, Option
from ulpcheck.props.cases.plan import Plan, Scenario
from ulpcheck.props.cases.sizes import BUDGET, Axis

RANKS = (1, 2, 3)
# Kernels work through channels in blocks of 8 and 16.
CHANNELS = (2, 1, 3, 4, 2, 3, 7, 8, 9, 15, 16, 17, 32, 33)
# A spatial size is a little more than the least, or one that most strides divide, as in a real network.
_MARGINS, _ROUND = (2, 1, 0, 3, 5, 4, 17, 32), (4, 6, 8, 12, 16, 24)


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
    common = [each for each in candidates[0] if each is not None and all(each in x for x in candidates)]
    if common and not plan.choose(f"uneven {name}", [False, True]):
        return plan.choose(f"{name} of all axes", common)
    return tuple(plan.choose(f"{name} {axis}", own) for axis, own in enumerate(candidates))


def axis_option(plan: Plan, name: str, candidates: Sequence[Sequence[Any]]) -> Any:
    """Likewise for an option, if it varies."""
    return plan.option(name, [each_axis(plan, name, candidates)] if plan.varies(name) else [])


def affordable(plan: Plan, factors: Sequence[int], rank: int, always: int = 3) -> list[int]:
    """Those `factors`, such as a kernel's sizes, by which each axis of a large pinned input may grow."""
    pinned = math.prod(pin[0] for pin in plan.space.pins.get("input", ()) if pin)
    return [each for each in factors if each <= always or pinned * each**rank <= BUDGET]


def channels(name: str, long: str, most: int, among: Sequence[int] = CHANNELS) -> Axis:
    """`long` names the axes that take the scenario's width."""
    return Axis(name, "width" if name == long else "free", 1, most, among)


def batch_and_space(plan: Plan, least: Sequence[int], long: str) -> tuple[list[Axis], list[Axis]]:
    """`least` is the smallest size of each spatial axis. Only a pinned shape goes without a batch."""
    rank, space = len(least), []
    for axis, size in enumerate(least):
        among = [size + more for more in _MARGINS[: 10 - 2 * rank]]
        among += [each for each in _ROUND[: 7 - rank] if each >= size]
        most = size + (33_000, 600, 130)[rank - 1]
        space.append(Axis(f"space {axis}", "width" if long == "space" else "free", size, most, among))
    is_tall = plan.scenario.rows > 100 or not plan.scenario.rows
    batch = Axis("batch", "rows" if is_tall else "free", most=4097, among=(2, 1, 3, 1, 2, 5, 17))
    return [] if plan.rank("input", [rank + 2]) == rank + 1 else [batch], space


def corner(width: int, space: Sequence[int], wishes: Mapping[str, Any], **more: Any) -> Scenario:
    """A boundary scenario with those spatial sizes. Each choice that is not wished takes its usual value."""
    prefer = {f"size space {axis}": size for axis, size in enumerate(space)}
    prefer |= {f"{name} of all axes": each for name, each in wishes.items()}
    return Scenario(width, 2, usual=True, prefer={"size batch": 2, **prefer, **wishes}, **more)
