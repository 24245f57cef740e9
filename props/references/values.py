"""How each of an example's arguments is drawn: at what scale, within what domain, or not at all."""

import math
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress

import numpy as np

from ulpcheck.errors import MISUSE
from ulpcheck.oracles.formats import FLOATS, Array
from ulpcheck.props.cases import limits, scanning
from ulpcheck.props.cases.case import RawTensor
from ulpcheck.props.cases.limits import Limits
from ulpcheck.props.cases.values import Stream
from ulpcheck.props.references.example_run import MASKING, ExampleRun, is_masking
from ulpcheck.props.references.observed import Use
from ulpcheck.props.references.scans import Proportions

ALL_DISTINCT, DISTINCT_IN_A_ROW = "distinct indices", "distinct indices in each row"  # tokens hold these
_ANY: Limits = (None, None)
# The domains of the usual functions, the widest first.
_DOMAINS: tuple[Limits, ...] = (_ANY, (0, None), (None, 0), (-1, 1), (0, 1), (1, None))
# Those of a recurrence's gates, the likeliest first. Its kernel may take the logarithm of a decay.
_OF_GATES: tuple[Limits, ...] = (_ANY, (None, 0), (0, 1), (0, None), (-1, 1), _ANY)
_AMPLIFIED = 3  # binades, so that a few steps show an explosion
_TELLING = 4  # elements, which are not in order by chance


def scale_of(array: Array) -> int:
    """The power of two nearest its rms, so that a layer's weights keep its activations' usual size."""
    values = array.astype(np.float64)
    values = values[np.isfinite(values) & ~((values < MASKING) & is_masking(array))]
    largest = np.abs(values).max(initial=0)
    if not largest or values.size < _TELLING:
        return 0
    power = round(math.log2(largest) + math.log2(np.mean((values / largest) ** 2)) / 2)
    return power * (abs(power) > 1)


def can_be_drawn(array: Array, uses: Sequence[Use | None]) -> bool:
    """Of integers or a mask. A kernel may count on a structure that the example has, such as an order."""
    if None in uses or not array.size:
        return False
    if array.dtype == bool:
        steps = np.diff(np.atleast_1d(array).astype(np.int8))
        return bool((steps > 0).any() and (steps < 0).any())
    is_sorted = array.size >= _TELLING and bool((np.diff(array.squeeze()) >= 0).all())
    return bool(uses) and (are_lookups(uses) or (not is_sorted and bool((array >= 0).all())))


def are_lookups(uses: Sequence[Use | None]) -> bool:
    return all(each and each.is_lookup for each in uses)


def distinctness(array: Array) -> str:
    """The form of indices that are drawn. A kernel may count on there being no repeats, as of a top-k's."""
    if len(np.unique(array)) == array.size:
        return ALL_DISTINCT if array.size > 1 else ""
    return DISTINCT_IN_A_ROW if array.shape[-1] > 1 and np.diff(np.sort(array)).all() else ""


def distinct(raw: RawTensor) -> Array:
    """Indices within the tensor's limits. Each end is among them more often than by chance."""
    assert raw.tensor.limits
    count, shape = int(limits.ends(raw.tensor.limits)[1]) + 1, raw.values.shape
    rows, width = (1, raw.values.size) if raw.tensor.form == ALL_DISTINCT else shape
    # Any sorted numbers below count - width + 1 are distinct and below count, once 0, 1, 2 ... are added.
    spread = limits.integers(raw.stream, (rows, min(width, 2)), (0, count - width))
    rest = raw.stream.integers(count - width + 1, rows, width - spread.shape[1])
    ordered = np.sort(np.concatenate([spread, rest], 1)) + np.arange(width)
    shuffle = np.argsort(raw.stream.normal(rows, width), kind="stable")
    return np.take_along_axis(ordered, shuffle, -1).reshape(shape)


def other_numbers(run: ExampleRun, option: str) -> list[float]:
    """Values of a number with which the reference makes the same calls, on other numbers alone."""
    value, own = run.call.options[option], run.observed
    sizes = {size for each in run.arrays.values() for size in (*each.shape, each.size)}
    # Zero often turns a feature off, and a kernel may read a size from its tensors.
    if type(value) not in (int, float) or not value > 0 or (value > 1 and value in sizes):
        return []
    numbers = [each for each in run.call.options.values() if type(each) in (int, float)]
    if type(value) is float and any(value / 2 <= each < value for each in numbers):  # as of two limits
        return []
    found = []
    for other in [value + 1, value + 9] if type(value) is int else [value / 2]:
        with suppress(*MISUSE):
            seen = run.traced({option: other})[0]
            if (seen.settings, seen.sizes) == (own.settings, own.sizes) and seen.numbers != own.numbers:
                found.append(other)
    return found


def domains(run: ExampleRun, scales: Mapping[str, int]) -> dict[str, Limits]:
    """For each tensor that needs one, the widest domain that holds the example and keeps results finite."""

    def failures(changes: Mapping[str, Array]) -> float:
        results = run.values(changes)
        return math.inf if results is None else sum((~np.isfinite(x)).sum() for x in results.values())

    anywhere = {name: _normal(name, run.arrays[name], scale, _ANY) for name, scale in scales.items()}
    if not scales or failures(anywhere) <= (usual := failures({})):
        return {}
    return _first_domains(run, scales, _DOMAINS, lambda changes: failures(changes) <= usual)


def stable(run: ExampleRun, scales: Mapping[str, int]) -> tuple[Proportions | None, dict[str, Limits]]:
    """A recurrence's proportions; and for each tensor that can make it explode, a domain that does not."""
    usual = run.values({}) if run.call.scans and scales else None
    if not usual or not all(map(scanning.is_finite, usual.values())):
        return None, {}
    proportions = Proportions(run.arrays, max(map(scanning.largest, usual.values())))

    def is_stable(changes: Mapping[str, Array]) -> bool:
        results = run.values(changes)
        return results is not None and not proportions.are_exceeded({**run.arrays, **changes}, results)

    amplified = {name: scale + _AMPLIFIED for name, scale in scales.items()}
    return proportions, _first_domains(run, amplified, _OF_GATES, is_stable)


def _first_domains(
    run: ExampleRun, scales: Mapping[str, int], among: Sequence[Limits], suits: Callable[..., bool]
) -> dict[str, Limits]:
    """Of those that hold each tensor of the example, the first whose values suit; or else the last."""
    found = {}
    for name, scale in scales.items():
        *others, last = (each for each in among if limits.holds(each, run.arrays[name]))
        suiting = (each for each in others if suits({name: _normal(name, run.arrays[name], scale, each)}))
        found[name] = next(suiting, last)
    return {name: domain for name, domain in found.items() if domain != _ANY}


def _normal(name: str, like: Array, scale: int, domain: Limits) -> Array:
    """Within the domain. Before that it has a number of each sign beyond 1."""
    format, places = FLOATS[like.dtype.name], np.arange(like.size).reshape(like.shape)
    values = np.ldexp(Stream(0, name).normal(*like.shape), scale)
    values = np.select([places == 0, places == 1], [-np.abs(values) - 1, np.abs(values) + 1], values)
    return limits.within(format.round(values), domain, format, True).astype(like.dtype)
