"""A reference that is a scan: along some axis, each step's result depends on those before it alone."""

import math
from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple

import numpy as np

from ulpcheck.oracles.formats import FLOATS, Array
from ulpcheck.props.cases import scanning

# From tensors in the place of the example's to the reference's results, in float64; or None if it raises.
Run = Callable[[Mapping[str, Array]], Mapping[str, Array] | None]

_CUMULATIVE = ("cumsum", "cumprod", "logcumsumexp")
_LEAST_STEPS = 3
# Results have exploded once they are so many times larger than their inputs and sizes explain.
_OUT_OF_PROPORTION = 2**8


def scan_axes(arrays: Mapping[str, Array], calls: Sequence[str], run: Run) -> dict[str, int]:
    """The axis of time of each input and result that has one. `calls` are those that it made."""
    is_cumulative = any(each in _CUMULATIVE for each in calls)
    loops = max(map(calls.count, set(calls)), default=0)  # a loop makes some call at each step but the first
    places = [
        (name, axis)
        for name, array in arrays.items()
        for axis, size in enumerate(array.shape)
        if array.dtype.name in FLOATS and size >= _LEAST_STEPS and (is_cumulative or size <= loops + 1)
    ]
    usual, found = (run({}) if places else None) or {}, dict[str, int]()
    for name, axis in places if usual else ():
        steps, array = arrays[name].shape[axis], arrays[name].copy()
        middle = np.moveaxis(array, axis, 0)[steps // 2 :][:1]
        middle[...] = np.where(middle == 0, 1 / 2, middle / 2)
        for result, other in (run({name: array}) or {}).items():
            if (along := _one_sided_axis(usual[result], other, steps)) is not None:
                found |= {name: axis, result: along}
    times = {(axis, arrays[name].shape[axis]) for name, axis in found.items() if name in arrays}
    # An input such as a query reaches its own step alone.
    return {name: axis for name, axis in places if (axis, arrays[name].shape[axis]) in times} | found


def _one_sided_axis(usual: Array, other: Array, steps: int) -> int | None:
    """That along which a change in the middle reached the later steps alone, or the earlier ones."""
    if usual.shape != other.shape:
        return None
    differs = (usual != other) & ~(np.isnan(usual) & np.isnan(other))
    for axis in [axis for axis, size in enumerate(usual.shape) if size == steps]:
        changed = np.moveaxis(differs, axis, 0).reshape(steps, -1).any(1)
        if changed[: steps // 2].any() != changed[steps // 2 + 1 :].any() and changed.sum() > 1:
            return axis
    return None


class Proportions(NamedTuple):
    """Of the example. A stable recurrence's results grow no faster than the product of its inputs."""

    inputs: Mapping[str, Array]
    largest_result: float

    def are_exceeded(self, inputs: Mapping[str, Array], results: Mapping[str, Array]) -> bool:
        own = {n: x for n, x in self.inputs.items() if x.dtype.name in FLOATS and x.size and n in inputs}
        larger = [scanning.largest(inputs[name]) / (scanning.largest(x) or 1) for name, x in own.items()]
        longer = max((inputs[name].size / each.size for name, each in own.items()), default=1)
        explained = math.prod(max(each, 1) for each in [*larger, longer]) * max(self.largest_result, 1)
        sizes = [np.abs(each.astype(np.float64)).max(initial=0) for each in results.values()]
        return not all(each <= _OUT_OF_PROPORTION * explained for each in sizes)
