"""What lets a rule that is written for numpy run on stand-ins for arrays too, which fusion/ records."""

from collections.abc import Callable
from functools import wraps
from typing import Any, Literal, ParamSpec

import numpy as np
from numpy.typing import DTypeLike, NDArray

P = ParamSpec("P")


class StandIn:
    __slots__ = ()

    def astype(self, dtype: DTypeLike, order: str = "K", *, copy: bool = True) -> Any:
        raise NotImplementedError

    def passed_to(self, function: Callable[..., Any], *args: Any, **keywords: Any) -> Any:
        """The result of a call that has this among its arguments."""
        raise NotImplementedError


def asarray(values: Any, dtype: DTypeLike | None = None, order: Literal["C", "K"] = "K") -> NDArray[Any]:
    """numpy's, which cannot return a stand-in. A rule that calls that one is right, but is not compiled."""
    if type(values) is np.ndarray and dtype is None:
        return values
    if isinstance(values, StandIn):
        same: Any = values if dtype is None else values.astype(dtype, order, copy=False)
        return same  # type: ignore[no-any-return]
    return np.asarray(values, dtype, order)


def left_to_numpy(function: Callable[P, NDArray[Any]]) -> Callable[P, NDArray[Any]]:
    """For a function that indexes by its arguments' values. Compiled code calls it as it stands."""

    @wraps(function)
    def called(*args: P.args, **keywords: P.kwargs) -> NDArray[Any]:
        for each in args:
            if isinstance(each, StandIn):
                return asarray(each.passed_to(function, *args, **keywords))
        return function(*args, **keywords)

    return called
