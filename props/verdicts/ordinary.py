"""Whether a case's numbers are ordinary: those on which resolution and typical error are measured."""

from collections.abc import Iterable
from functools import lru_cache

import numpy as np

from ulpcheck.oracles.contracts import STRICT
from ulpcheck.oracles.formats import FLOATS, Array
from ulpcheck.props.cases.case import Case, TensorRecipe
from ulpcheck.props.cases.values import WELL_MIXED

# Beyond these, a product of a few such numbers can leave float32's range.
_LARGEST, _LEAST = 2.0**20, 2.0**-30
_SAMPLE = 4096
# Fewer numbers than this are alike or in order too often by chance.
_TELLING = 32
# And fewer than this do not show their distribution.
_MANY = 256


def why_not_ordinary(case: Case) -> str | None:
    if case.position or case.arithmetic(STRICT).lengths:
        return "its values are not drawn at random"
    if case.recipe and case.is_drawn:
        drawn = case.recipe.tensors.items()
        odd = next((name for name, each in drawn if not _is_plain(each)), None)
        return odd and f"the values of {odd} are hostile by design"
    return next(filter(None, (_extreme(name, array) for name, array in _floating(case))), None)


def is_random(case: Case) -> bool:
    """Its values are ordinary, but for a moderate scale."""
    if not (case.recipe and case.is_drawn):
        return not why_not_ordinary(case)
    drawn = case.recipe.tensors.values()
    return not case.position and all(_is_plain(each, at_any_scale=True) for each in drawn)


def why_unmixed(case: Case) -> str | None:
    """Of the main tensor. Weights and upstream gradients of one are usual, and are simulated as such."""
    return next((_unmixed(name, array) for name, array in _floating(case)), None)


def _floating(case: Case) -> list[tuple[str, Array]]:
    return [(name, each) for name, each in case.tensors.items() if each.dtype.name in FLOATS and each.size]


def looks_well_mixed(tensors: Iterable[tuple[str, Array]]) -> bool:
    """Whether given tensors could have been drawn from that family, so that the statistical rules hold."""

    def is_like_normal(name: str, array: Array) -> bool:
        values = _sample(array)
        if values.size < _MANY or not np.abs(values).max() < _LARGEST or _unmixed(name, array):
            return False
        rms = np.sqrt(np.mean(values**2))
        return bool(1 / 4 < rms < 2.1 and abs(values.mean()) < rms / 4 and np.mean(values**4) < 4 * rms**4)

    return all(is_like_normal(name, array) for name, array in tensors if array.dtype.name in FLOATS)


def _is_plain(tensor: TensorRecipe, at_any_scale: bool = False) -> bool:
    is_normal = tensor.family in (WELL_MIXED, "normal") and not tensor.specials
    return (is_normal and (at_any_scale or not tensor.level)) or tensor.kept or tensor.dtype not in FLOATS


def _extreme(name: str, array: Array) -> str | None:
    """A mask is ordinary, whether it hides by -inf or by a very low number."""
    values = _sample(array)
    size = np.abs(values[values != 0])
    is_mask = values < -_LARGEST
    if not values.max() <= _LARGEST or is_mask.all() or (size.size and np.median(size) < _LEAST):
        return f"{name} has values near the ends of the range"
    return None


def _unmixed(name: str, array: Array) -> str | None:
    """Zeros and masks are padding, and add no error."""
    values = _sample(array)
    values = values[(values != 0) & (values >= -_LARGEST)]
    if values.size >= _TELLING and np.unique(values, return_counts=True)[1].max() > values.size / 4:
        return f"the values of {name} repeat"
    row = np.asarray(array[(0,) * (array.ndim - 1)].reshape(-1)[:_SAMPLE], np.float64)
    up, down = (row[1:] > row[:-1]).sum(), (row[1:] < row[:-1]).sum()
    return f"{name} is sorted" if up + down >= _TELLING and min(up, down) < (up + down) / 16 else None


def _sample(array: Array) -> Array:
    return np.asarray(array.flat[spread_over(array.size, _SAMPLE)], np.float64)


@lru_cache(256)
def spread_over(size: int, most: int) -> Array:
    """Up to `most` positions. Steps of the golden ratio fall evenly, and in time with no row."""
    if size <= most:
        return np.arange(size)
    return (np.arange(most) * 0.6180339887498949 % 1 * size).astype(np.intp)
