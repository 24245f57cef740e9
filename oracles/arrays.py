"""What lets a rule that is written for numpy run on a device's arrays too.

Those answer numpy's functions through its own protocols, so `np` is the one namespace of every rule.
"""

from typing import Any, Literal

import numpy as np
from numpy.typing import DTypeLike, NDArray


class OnDevice:
    """An array that is not in the host's memory. `np.asarray` copies it there."""

    __slots__ = ()


def asarray(values: Any, dtype: DTypeLike | None = None, order: Literal["C", "K"] = "K") -> NDArray[Any]:
    """numpy's, but it leaves an array on its device. A rule that calls numpy's own is right, but slower."""
    if type(values) is np.ndarray and dtype is None and order == "K":
        return values
    like: Any = values if isinstance(values, OnDevice) else None
    return np.asarray(values, dtype, order, like=like)
