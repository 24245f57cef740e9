"""A tensor that answers as a numpy array does, and stays on its device.

What torch cannot do there, for want of an operator, a dtype or memory, numpy does on a copy. So any code that
reads arrays is right with these, and the worst that it can be is slow.
"""

from collections.abc import Callable, Collection
from contextlib import suppress
from functools import partial
from operator import getitem
from typing import Any

import numpy as np
import torch
from numpy.lib.mixins import NDArrayOperatorsMixin

from ulpcheck.oracles.arrays import OnDevice
from ulpcheck.oracles.formats import Array
from ulpcheck.props.cases import dtypes
from ulpcheck.props.cases.numpy_in_torch import FUNCTIONS, METHODS, Function, numpy_dtype, torch_dtype

LARGE = 2**16  # elements. A smaller tensor is copied to the host.
_REFUSALS = (RuntimeError, TypeError, ValueError)


class DeviceArray(NDArrayOperatorsMixin, OnDevice):
    __slots__ = ("dtype", "itemsize", "ndim", "shape", "size", "tensor")

    def __init__(self, tensor: torch.Tensor) -> None:
        self.tensor, self.dtype, self.itemsize = tensor, numpy_dtype(tensor.dtype), tensor.element_size()
        self.shape, self.ndim, self.size = tuple(tensor.shape), tensor.ndim, tensor.numel()

    def __array_ufunc__(self, ufunc: np.ufunc, method: str, *args: Any, **keywords: Any) -> Any:
        if method == "at":  # it would write to a copy
            return NotImplemented
        function, out = ufunc if method == "__call__" else getattr(ufunc, method), keywords.pop("out", None)
        found = self._called(function, FUNCTIONS.get(function), *args, **keywords)
        if out is None:
            return found
        out[0][...] = found
        return out[0]

    def __array_function__(self, function: Function, types: Any, args: Any, keywords: Any) -> Any:
        in_torch = self._zeros if function is np.zeros else FUNCTIONS.get(function)
        return self._called(function, in_torch, *args, **keywords)

    def __getattr__(self, name: str) -> Any:
        if name in METHODS:
            return partial(self._called, getattr(np.ndarray, name), METHODS[name], self)
        if name.startswith("_") or not hasattr(np.ndarray, name):
            raise AttributeError(name)
        return getattr(_on_host(self), name)

    @property
    def flat(self) -> Any:
        """For reading."""
        return self.ravel()

    def __getitem__(self, key: Any) -> Any:
        return self._called(getitem, getitem, self, key)

    def __setitem__(self, key: Any, value: Any) -> None:
        key, value = _mapped(partial(_on_device, self.tensor.device), (key, value))
        self.tensor[key] = value.to(self.tensor.dtype) if isinstance(value, torch.Tensor) else value

    def __len__(self) -> int:
        return self.shape[0]

    def __bool__(self) -> bool:
        return bool(np.asarray(self))

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> Array:
        return np.asarray(dtypes.to_numpy(self.tensor), dtype, copy=copy or None)

    def __reduce__(self) -> tuple[Any, ...]:
        return np.asarray, (np.asarray(self),)

    def _zeros(self, shape: Any, dtype: Any = float) -> torch.Tensor:
        return self.tensor.new_zeros(shape, dtype=torch_dtype(dtype))

    def _called(self, in_numpy: Function, in_torch: Function | None, /, *args: Any, **keywords: Any) -> Any:
        if in_torch:
            with suppress(*_REFUSALS):
                tensors, named = _mapped(partial(_on_device, self.tensor.device), (args, keywords))
                return _mapped(_as_array, in_torch(*tensors, **named))
        arrays, named = _mapped(_on_host, (args, keywords))
        return in_numpy(*arrays, **named)


def _mapped(change: Callable[[Any], Any], tree: Any) -> Any:
    if type(tree) in (tuple, list):
        return type(tree)([_mapped(change, each) for each in tree])
    return {key: _mapped(change, each) for key, each in tree.items()} if type(tree) is dict else change(tree)


def _as_array(tensor: torch.Tensor) -> Any:
    """One number comes to the host, since the code that asked for it is about to branch."""
    if tensor.ndim and tensor.numel():
        return DeviceArray(tensor)
    return dtypes.to_numpy(tensor)[()]


def _on_host(value: Any) -> Any:
    """Read-only, so that a change which would be lost with the copy raises."""
    return np.broadcast_to(np.asarray(value), value.shape) if type(value) is DeviceArray else value


def _on_device(device: torch.device, value: Any) -> Any:
    if type(value) is DeviceArray:
        return value.tensor.to(device)
    if isinstance(value, np.integer):
        return int(value)
    if not isinstance(value, np.ndarray | np.generic):
        return value
    value = np.asarray(value)
    distinct = np.asarray(value[tuple(slice(None) if stride else slice(1) for stride in value.strides)])
    if distinct.size == 1:  # a copy would wait for the device
        tensor = torch.full((), distinct.item(), dtype=torch_dtype(value.dtype), device=device)
    else:
        tensor = dtypes.to_torch(np.array(distinct, order="C")).to(device)
    return tensor.expand(value.shape)


def placed(array: Array, device: torch.device) -> Any:
    """On the device, unless it is a single number or does not fit."""
    if array.size > 1:
        with suppress(*_REFUSALS):
            return DeviceArray(_on_device(device, array))
    return np.asarray(array)


def copied(array: Any, device: torch.device | str) -> torch.Tensor:
    """A contiguous tensor with memory of its own."""
    if type(array) is DeviceArray:
        return array.tensor.to(device, memory_format=torch.contiguous_format, copy=True)
    return dtypes.to_torch(np.array(array, order="C")).to(device)


def can_judge(device: torch.device) -> bool:
    """Whether large cases are judged there. On a CPU numpy is the faster."""
    if device.type in ("cpu", "meta"):
        return False
    try:
        return bool(torch.ones(1, dtype=torch.float64, device=device).exp())
    except Exception:  # each backend has its own way to say no
        return False


def where_it_lies(name: str, value: Any, declared: Collection[str] = ()) -> Any:
    """As `dtypes.as_array`, but a large tensor is shared and not copied."""
    is_large = isinstance(value, torch.Tensor) and value.numel() >= LARGE
    if is_large and dtypes.name_of(value.dtype) in (*dtypes.USUAL, *declared) and can_judge(value.device):
        return DeviceArray(value.detach().resolve_neg())
    return dtypes.as_array(name, value, declared)
