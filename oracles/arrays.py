"""What lets a rule that is written for numpy run on stand-ins for arrays too."""

from typing import Any, Literal

import numpy as np
from numpy.typing import DTypeLike, NDArray


class StandIn:
    __slots__ = ()

    def astype(self, dtype: DTypeLike, order: str = "K", *, copy: bool = True) -> Any:
        raise NotImplementedError


def asarray(values: Any, dtype: DTypeLike | None = None, order: Literal["C", "K"] = "K") -> NDArray[Any]:
    """numpy's, which cannot return a stand-in."""
    if type(values) is np.ndarray and dtype is None:
        return values
    if isinstance(values, StandIn):
        same: Any = values if dtype is None else values.astype(dtype, order, copy=False)
        return same  # type: ignore[no-any-return]
    return np.asarray(values, dtype, order)
