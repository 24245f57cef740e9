"""How each of an example's tensors is drawn: at what scale, within what domain, or not at all."""

import math
from collections.abc import Callable, Mapping, Sequence

import numpy as np

from ulpcheck.oracles.formats import FLOATS, Array
from ulpcheck.props.cases import limits
from ulpcheck.props.cases.case import RawTensor
from ulpcheck.props.cases.limits import Limits
from ulpcheck.props.cases.values import Stream
from ulpcheck.props.references.observed import Use

ALL_DISTINCT, DISTINCT_IN_A_ROW = "distinct indices", "distinct indices in each row"  # tokens hold these
# The domains of the usual functions, the widest first.
_DOMAINS: tuple[Limits, ...] = ((None, None), (0, None), (None, 0), (-1, 1), (0, 1), (1, None))
# Those of a recurrence's gates, the likeliest first. Its kernel may take the logarithm of a decay.
_OF_GATES: tuple[Limits, ...] = ((None, 0), (0, 1), (0, None), (-1, 1))
_AMPLIFIED = 3  # binades, so that a few steps show an explosion
# Beyond this a negative number is a mask, and says nothing of the others' size.
_MASKING = -(2.0**13)
_TELLING = 4  # elements, which are not in order by chance


def is_masking(array: Array) -> bool:
    return bool((array < _MASKING).any() and (array.astype(np.float64) > _MASKING).any())


def scale_of(array: Array) -> int:
    """The power of two nearest its rms, so that a layer's weights keep its activations' usual size."""
    values = array.astype(np.float64)
    values = values[np.isfinite(values) & ~((values < _MASKING) & is_masking(array))]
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
    if not uses or _are_lookups(uses):
        return bool(uses)
    rows = _rows(array.squeeze())
    is_sorted = array.size >= _TELLING and bool((np.diff(rows) >= 0).all())
    return not is_sorted and bool((array >= 0).all())


def distinctness(array: Array, uses: Sequence[Use | None]) -> str:
    """The form of indices that are drawn. A kernel may count on there being no repeats, as of a top-k's."""
    rows = _rows(array)
    if _are_lookups(uses) or array.size == 1:
        return ""
    if len(np.unique(array)) == array.size:
        return ALL_DISTINCT
    return DISTINCT_IN_A_ROW if rows.shape[1] > 1 and np.diff(np.sort(rows)).all() else ""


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


def _are_lookups(uses: Sequence[Use | None]) -> bool:
    return all(each and each.is_lookup for each in uses)


def _rows(array: Array) -> Array:
    return np.atleast_1d(array).reshape(-1, np.atleast_1d(array).shape[-1])


def domains(
    arrays: Mapping[str, Array], drawn: Mapping[str, int], failures: Callable[[Mapping[str, Array]], float]
) -> dict[str, Limits]:
    """For each tensor that needs one, the widest domain that holds the example and keeps the results finite.

    `drawn` has the scale of each that is drawn, and `failures` counts the results that are not finite.
    """

    def normal(name: str, domain: Limits) -> Array:
        return _normal(name, arrays[name], drawn[name], domain)

    usual = failures(arrays)
    if failures({**arrays, **{name: normal(name, _DOMAINS[0]) for name in drawn}}) <= usual:
        return {}
    found: dict[str, Limits] = {}
    for name in drawn:
        fitting = [each for each in _DOMAINS if limits.holds(each, arrays[name])]
        best = next(
            (each for each in fitting if failures({**arrays, name: normal(name, each)}) <= usual), fitting[-1]
        )
        found |= {name: best} if best != _DOMAINS[0] else {}
    return found


def gates(
    arrays: Mapping[str, Array], drawn: Mapping[str, int], explodes: Callable[[Mapping[str, Array]], bool]
) -> dict[str, Limits]:
    """For each tensor that can make a recurrence explode, a domain that holds the example and does not."""

    def is_stable(name: str, domain: Limits) -> bool:
        return not explodes({**arrays, name: _normal(name, arrays[name], drawn[name] + _AMPLIFIED, domain)})

    found = {}
    for name in [name for name in drawn if not is_stable(name, _DOMAINS[0])]:
        fitting = (each for each in _OF_GATES if limits.holds(each, arrays[name]))
        if stable := next((each for each in fitting if is_stable(name, each)), None):
            found[name] = stable
    return found


def _normal(name: str, like: Array, scale: int, domain: Limits) -> Array:
    """Within the domain. Before that it has a number of each sign beyond 1."""
    format, places = FLOATS[like.dtype.name], np.arange(like.size).reshape(like.shape)
    values = np.ldexp(Stream(0, name).normal(*like.shape), scale)
    values = np.select([places == 0, places == 1], [-np.abs(values) - 1, np.abs(values) + 1], values)
    return limits.within(format.round(values), domain, format, True).astype(like.dtype)
