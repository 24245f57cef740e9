"""Dtypes by name, and tensors as numpy arrays with the same bits."""

from collections.abc import Mapping
from typing import Any

import ml_dtypes
import numpy as np
import torch

from ulpcheck.errors import BadType, BadValue
from ulpcheck.oracles.formats import FLOATS, Array

NUMPY: dict[str, np.dtype[Any]] = {
    name: np.dtype(getattr(ml_dtypes, name, name)) for name in (*FLOATS, "int64", "bool")
}
_ALIASES = {
    **dict.fromkeys(["double", "fp64"], "float64"),
    **dict.fromkeys(["float", "fp32"], "float32"),
    **dict.fromkeys(["half", "fp16"], "float16"),
    "bf16": "bfloat16",
}


# numpy takes microseconds to spell a name, and a case asks for dozens.
_NAMES: dict[object, str] = {dtype: name for name, dtype in NUMPY.items()}


def name_of(dtype: object) -> str:
    if isinstance(dtype, np.dtype) and dtype in _NAMES:
        return _NAMES[dtype]
    if isinstance(dtype, type) and issubclass(dtype, np.generic):
        dtype = np.dtype(dtype)
    return str(dtype).removeprefix("torch.")


def float_name(dtype: object) -> str:
    """The name of a floating dtype given as torch's, numpy's or a string."""
    name = name_of(dtype)
    if (name := _ALIASES.get(name, name)) not in FLOATS:
        raise BadValue(f"unknown dtype {name_of(dtype)!r}; use {', '.join(FLOATS)}")
    return name


def label(dtypes: Mapping[str, str]) -> str:
    """Such as "bfloat16", or "bfloat16+float32" where some tensors differ from the first."""
    return "+".join(dict.fromkeys(dtypes.values()))


def is_foreign(name: str) -> bool:
    """Whether numpy lacks it, so that it goes to torch and into files as its bits."""
    return name.startswith(("bfloat", "float8")) and name in FLOATS


def bits(array: Array) -> Array:
    return array.view(f"i{array.itemsize}")


def to_numpy(tensor: torch.Tensor) -> Array:
    """A CPU tensor is shared, not copied."""
    tensor = tensor.detach().cpu().resolve_neg()
    if is_foreign(name := name_of(tensor.dtype)):
        return (
            tensor.view(getattr(torch, f"int{8 * tensor.element_size()}")).numpy(force=True).view(NUMPY[name])
        )
    return tensor.numpy(force=True)


def to_torch(array: Array) -> torch.Tensor:
    if is_foreign(name := name_of(array.dtype)):
        return torch.from_numpy(bits(array)).view(getattr(torch, name))
    return torch.from_numpy(array)


def as_array(name: str, value: object) -> Array:
    """A user's tensor or array."""
    if not isinstance(value, torch.Tensor | np.ndarray | np.generic):
        raise BadType(f"{name} must be a torch tensor or a numpy array, not {type(value).__name__}")
    dtype = name_of(value.dtype)
    if dtype not in NUMPY and not dtype.startswith(("int", "uint")):
        raise BadValue(f"{name} has dtype {dtype}; use {', '.join(NUMPY)}")
    array = to_numpy(value) if isinstance(value, torch.Tensor) else np.asarray(value)
    return array if dtype in NUMPY else array.astype(np.int64)
