"""Closed ranges for the values of tensors and options. Stored tokens depend on what is made of them."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from ulpcheck.oracles.formats import Array, Format, Shape
from ulpcheck.props.cases.operator import Option
from ulpcheck.props.cases.values import Stream

Limits = tuple[float | None, float | None]  # None leaves that side open


def are_valid(limits: Any) -> bool:
    is_pair = isinstance(limits, tuple) and len(limits) == 2
    if not is_pair or not all(each is None or type(each) in (int, float) for each in limits):
        return False
    low, high = ends(limits)
    return low <= high and low < math.inf and high > -math.inf


def ends(limits: Limits) -> tuple[float, float]:
    return -math.inf if limits[0] is None else limits[0], math.inf if limits[1] is None else limits[1]


def holds(limits: Limits, values: Any) -> bool:
    low, high = ends(limits)
    return not np.any((np.asarray(values, np.float64) < low) | (np.asarray(values, np.float64) > high))


def inner_ends(limits: Limits, format: Format) -> tuple[float, float]:
    """The least and the greatest number of the format that the limits hold."""

    def at_least(end: float) -> float:
        near = float(format.round(np.clip(end, -format.largest, format.largest)))
        step = format.spacing(np.asarray(abs(near) * (1 if near >= 0 else 1 - 2.0**-53)))
        return near if near >= end else near + float(step)

    low, high = ends(limits)
    return at_least(low), -at_least(-high)


def within(values: Array, limits: Limits, format: Format | None, is_spread: bool) -> Array:
    """A number outside is measured from the end that is nearer zero, so that a zero lands on that end."""
    if format is None:
        return np.asarray(np.clip(values, *ends(limits)))
    low, high = inner_ends(limits, format)
    size = np.minimum(np.abs(values), format.largest)
    if is_spread and 0 < high - low < math.inf:
        size = np.fmod(size, high - low)
    if low < 0 < high:
        moved = np.where(values > high, high - size * is_spread, low + size * is_spread)
    else:
        moved = low + size if low >= 0 else high - size
    is_inside = (low <= values) & (values <= high)
    return np.asarray(np.clip(format.round(np.where(is_inside, values, moved)), low, high))


def integers(stream: Stream, shape: Shape, limits: Limits) -> Array:
    """A quarter are the greatest, and an eighth the least. An open side is 100 long."""
    low, high = ends(limits)
    low = math.ceil(low) if low > -math.inf else math.floor(min(high, 0)) - 100
    high = math.floor(high) if high < math.inf else max(low, 0) + 100
    kind, anywhere = stream.integers(8, *shape), low + stream.integers(high - low + 1, *shape)
    return np.select([kind < 2, kind == 2], [high, low], anywhere).astype(np.float64)


def among(candidates: Sequence[Any], limits: Limits, option: Option) -> list[Any]:
    """An option's usual values within the limits; and their ends and middle, where it takes those."""
    low, high = ends(limits)
    usual = [each for each in candidates if type(each) in (int, float)]
    kind = int if usual and all(type(each) is int for each in [*usual, *filter(None, limits)]) else float
    edges = [kind(each) for each in (low, high, (low + high) / 2) if math.isfinite(each)]
    inside = [each for each in dict.fromkeys(usual + edges) if low <= each <= high]
    return [each for each in inside if option.accepts.test(each)]
