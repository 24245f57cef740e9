"""The axes whose sizes varied in a run, by which its errors are plotted."""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

from ulpcheck.oracles.formats import Shape

MOST_AXES = 6


class Axis(NamedTuple):
    name: str  # such as "x.shape[1]"
    sizes: list[int]  # in each case, with 0 where it has no such axis


def varied_axes(shapes: Sequence[Mapping[str, Shape]]) -> list[Axis]:
    """`shapes` has each case's inputs. Of axes that always have one size, the first stands for all."""
    found: list[Axis] = []
    for name in dict.fromkeys(name for case in shapes for name in case):
        ranks = {len(case[name]) for case in shapes if name in case}
        # Where the number of axes varies, it is the last ones that keep their meaning.
        for axis in range(max(ranks)) if len(ranks) == 1 else range(-1, -max(ranks) - 1, -1):
            sizes = [_size(case.get(name, ()), axis) for case in shapes]
            if len(set(sizes) - {0}) > 1 and not any(_repeats(sizes, each) for each in found):
                found.append(Axis(f"{name}.shape[{axis}]", sizes))
    return found[:MOST_AXES]


def _size(shape: Shape, axis: int) -> int:
    return int(shape[axis]) if -len(shape) <= axis < len(shape) else 0


def _repeats(sizes: list[int], earlier: Axis) -> bool:
    return all(size in (0, other) for size, other in zip(sizes, earlier.sizes, strict=True))
