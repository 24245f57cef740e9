"""numpy's functions on torch's tensors, with numpy's signatures, dtypes, infinities and NaNs.

These are the ones that the rules and the scores use on large arrays. Any other is left to numpy itself.
"""

import math
from collections.abc import Callable
from functools import cache, partial
from typing import Any

import ml_dtypes
import numpy as np
import torch
from numpy.lib.array_utils import normalize_axis_tuple
from torch import Tensor

from ulpcheck.props.cases import dtypes

Function = Callable[..., Any]

_NAMED_ALIKE = """
    add subtract multiply divide negative absolute remainder floor_divide square sqrt hypot matmul
    exp exp2 expm1 log log1p tanh cosh sin cos arcsin arctan2 floor ceil frexp copysign
    maximum minimum fmax fmin isnan isinf isfinite less less_equal greater greater_equal not_equal
    bitwise_and bitwise_or logical_and logical_or
"""
ELEMENTWISE: dict[np.ufunc, Function] = {
    **{getattr(np, name): getattr(torch, name) for name in _NAMED_ALIKE.split()},
    np.equal: torch.eq,
    np.invert: torch.bitwise_not,
    np.right_shift: torch.bitwise_right_shift,
    np.rint: torch.round,
    np.power: torch.pow,
    np.sign: lambda x: torch.where(x.isnan(), x, x.sign()),
    # In two steps, since 2^n may leave the range where the result does not.
    np.ldexp: lambda x, n: x * (n // 2).to(x.dtype).exp2() * (n - n // 2).to(x.dtype).exp2(),
}
_WITH_INITIAL: dict[Function, np.ufunc] = {torch.sum: np.add, torch.amax: np.maximum, torch.amin: np.minimum}


@cache
def numpy_dtype(dtype: torch.dtype) -> np.dtype[Any]:
    name = dtypes.name_of(dtype)
    return np.dtype(getattr(ml_dtypes, name, name))


@cache
def torch_dtype(dtype: Any) -> torch.dtype:
    found = getattr(torch, np.dtype(dtype).name, None)
    if not isinstance(found, torch.dtype):
        raise TypeError(f"torch has no {dtype}")
    return found


def _widened(x: Tensor) -> Tensor:
    """numpy too computes the narrow formats in float32, and torch has few operators for fp8."""
    return x.float() if x.is_floating_point() and x.element_size() < 4 else x


def _operands(operands: tuple[Any, ...], kinds: tuple[Any, ...]) -> list[Tensor]:
    """Python's numbers become tensors, since CUDA divides by a number by multiplying by its reciprocal."""
    device = next(each.device for each in operands if isinstance(each, Tensor))
    return [
        _widened(x.to(dtype) if isinstance(x, Tensor) else torch.full((), x, dtype=dtype, device=device))
        for x, dtype in zip(operands, map(torch_dtype, kinds), strict=True)
    ]


def _kind(operand: Any) -> Any:
    if isinstance(operand, Tensor):
        return numpy_dtype(operand.dtype)
    return np.dtype(bool) if type(operand) is bool else type(operand)


def _elementwise(ufunc: np.ufunc, *operands: Any, dtype: Any = None) -> Any:
    if ufunc is np.power and type(operands[1]) is int and operands[1] == 2:
        ufunc, operands = np.square, operands[:1]
    given = (*map(_kind, operands), *[None] * ufunc.nout)
    kinds = ufunc.resolve_dtypes(given, signature=(*[None] * ufunc.nin, *[dtype] * ufunc.nout))
    found = ELEMENTWISE[ufunc](*_operands(operands, kinds[: ufunc.nin]))
    return found.to(torch_dtype(kinds[-1])) if ufunc.nout == 1 else tuple(found)


def _where(condition: Any, *choices: Any) -> Tensor:
    kind = np.result_type(*(_kind(each) if isinstance(each, Tensor) else each for each in choices))
    mask, first, second = _operands((condition, *choices), (bool, kind, kind))
    return torch.where(mask, first, second).to(torch_dtype(kind))


def _reduce(
    reduction: Function,
    neutral: float,
    x: Tensor,
    axis: Any = None,
    *,
    keepdims: bool = False,
    initial: Any = None,
    where: Any = None,
) -> Any:
    """`neutral` is the number that changes no result."""
    axes = normalize_axis_tuple(range(x.ndim) if axis is None else axis, x.ndim)
    if not axes:  # torch would take that for all of them
        raise NotImplementedError
    found = reduction(_widened(x if where is None else _where(where, x, neutral)), axes, keepdims)
    found = found.to(x.dtype) if x.is_floating_point() and found.is_floating_point() else found
    return found if initial is None else _elementwise(_WITH_INITIAL[reduction], found, initial)


def _sums_from(x: Tensor, starts: Tensor, axis: int) -> Tensor:
    """`np.add.reduceat`, for increasing `starts` of which the first is 0."""
    runs = torch.searchsorted(starts, torch.arange(x.shape[axis], device=x.device), right=True) - 1
    return x.new_zeros(*x.shape[:axis], len(starts), *x.shape[axis + 1 :]).index_add_(axis, runs, x)


def _take_along_axis(x: Tensor, index: Tensor, axis: int) -> Tensor:
    shape = list(x.shape)
    shape[axis] = index.shape[axis]
    return x.gather(axis, index.expand(shape))


def _astype(x: Tensor, dtype: Any = None, order: str = "K", *, copy: bool = True) -> Tensor:
    found = x.to(x.dtype if dtype is None else torch_dtype(dtype), copy=copy)
    return found.contiguous() if order == "C" else found


METHODS: dict[str, Function] = {
    **{name: getattr(Tensor, name) for name in ("reshape", "ravel", "swapaxes", "argmax")},
    "sum": partial(_reduce, torch.sum, 0),
    "max": partial(_reduce, torch.amax, -math.inf),
    "min": partial(_reduce, torch.amin, math.inf),
    "any": partial(_reduce, torch.any, False),
    "all": partial(_reduce, torch.all, True),
    "astype": _astype,
    "copy": partial(_astype, order="C"),
    "view": lambda x, dtype=None: x if dtype is None else x.view(torch_dtype(dtype)),
    "transpose": Tensor.permute,
    "take": lambda x, index, axis: x.index_select(axis, index),
}
_CALLED_ALIKE = (
    "nan_to_num broadcast_to concatenate zeros_like ones_like full_like mean cumsum argsort bincount"
)
FUNCTIONS: dict[Function, Function] = {
    **{ufunc: partial(_elementwise, ufunc) for ufunc in ELEMENTWISE},
    **{getattr(np, name): getattr(torch, name) for name in _CALLED_ALIKE.split()},
    **{getattr(np, name): METHODS[name] for name in ("sum", "max", "all")},
    np.add.reduceat: _sums_from,
    np.maximum.accumulate: lambda x, axis=0: x.cummax(axis).values,
    np.asarray: partial(_astype, copy=False),
    np.where: _where,
    np.clip: lambda x, low, high: _elementwise(np.minimum, _elementwise(np.maximum, x, low), high),
    np.moveaxis: lambda x, *places: x.movedim(*(normalize_axis_tuple(each, x.ndim) for each in places)),
    np.count_nonzero: lambda x, *axis, **keywords: METHODS["sum"](x != 0, *axis, **keywords),
    np.median: lambda x: x.median() / 2 - (-x).median() / 2,  # torch's is the lower of the middle two
    np.vdot: lambda a, b: a.ravel() @ b.ravel(),
    np.sort: lambda x: x.sort().values,
    np.searchsorted: lambda a, b: torch.searchsorted(a.contiguous(), b.contiguous()),
    np.take_along_axis: _take_along_axis,
    np.nonzero: partial(torch.nonzero, as_tuple=True),
    np.argwhere: torch.argwhere,
    np.flatnonzero: lambda x: x.ravel().nonzero().ravel(),
}
