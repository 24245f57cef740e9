"""Questions about all of a tensor, answered in little memory however large it is."""

import zlib
from collections.abc import Iterator

import numpy as np

from ulpcheck.oracles.arrays import OnDevice
from ulpcheck.oracles.formats import Array

_RUN, _RUN_ON_A_DEVICE = 2**17, 2**22


def runs(array: Array) -> Iterator[Array]:
    """Its elements in float64, a few at a time. Each run is overwritten by the next."""
    if array.size <= _RUN:
        return iter([array.astype(np.float64).ravel()])
    if isinstance(array, OnDevice):
        flat, step = array.ravel(), _RUN_ON_A_DEVICE
        return (flat[start : start + step].astype(np.float64) for start in range(0, array.size, step))
    return iter(np.nditer(array, ["external_loop", "buffered"], op_dtypes=np.float64, buffersize=_RUN))


def is_finite(array: Array) -> bool:
    return all(np.isfinite(each).all() for each in runs(array))


@np.errstate(invalid="ignore")  # widening a signalling NaN would warn
def has_nan(array: Array) -> bool:
    return any(np.isnan(each).any() for each in runs(array))


def largest(array: Array) -> float:
    """The largest finite magnitude, or 0."""
    return max(float(np.abs(each).max(initial=0, where=np.isfinite(each))) for each in runs(array))


def checksum(array: Array) -> int:
    """Other bits give the same once in 2^32 times, and never if only one element of up to 32 bits differs."""
    return zlib.crc32(np.ascontiguousarray(array).view(np.uint8).data) if array.size else 0
