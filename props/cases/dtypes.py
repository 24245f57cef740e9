"""Dtypes by name, and tensors as numpy arrays with the same bits."""

from collections.abc import Collection, Mapping
from typing import Any

import ml_dtypes
import numpy as np
import torch

from ulpcheck.errors import BadType, BadValue
from ulpcheck.oracles.formats import FLOATS, Array

USUAL = (*FLOATS, "int64", "bool")
# The packed elements and the scales of block-scaled formats. Only a tensor that is declared so has one.
CODES = ("uint8", "float8_e8m0fnu")
NUMPY: dict[str, np.dtype[Any]] = {name: np.dtype(getattr(ml_dtypes, name, name)) for name in USUAL + CODES}
_ALIASES = {
    **dict.fromkeys(["double", "fp64"], "float64"),
    **dict.fromkeys(["float", "fp32"], "float32"),
    **dict.fromkeys(["half", "fp16"], "float16"),
    "bf16": "bfloat16",
    "float4_e2m1fn_x2": "uint8",  # which numpy lacks, and older torch too
}
# numpy takes microseconds to spell a name, and a case asks for dozens.
_NAMES: dict[object, str] = {dtype: name for name, dtype in NUMPY.items()}


def name_of(dtype: object) -> str:
    if isinstance(dtype, np.dtype) and dtype in _NAMES:
        return _NAMES[dtype]
    if isinstance(dtype, type) and issubclass(dtype, np.generic):
        dtype = np.dtype(dtype)
    return str(dtype).removeprefix("torch.")


def float_name(dtype: object, declared: Collection[str] = ()) -> str:
    """The name of a floating dtype given as torch's, numpy's or a string; or of `declared` codes."""
    name = name_of(dtype)
    if (name := _ALIASES.get(name, name)) not in FLOATS and not (name in CODES and name in declared):
        raise BadValue(f"unknown dtype {name_of(dtype)!r}; use {', '.join(FLOATS)}")
    return name


def label(dtypes: Mapping[str, str]) -> str:
    """Such as "bfloat16", or "bfloat16+float32" where some tensors differ from the first."""
    return "+".join(dict.fromkeys(dtypes.values()))


def is_foreign(name: str) -> bool:
    """Whether numpy lacks it, so that it goes to torch and into files as its bits."""
    return name.startswith(("bfloat", "float8")) and name in NUMPY


def bits(array: Array) -> Array:
    return array.view(f"i{array.itemsize}")


def to_numpy(tensor: torch.Tensor) -> Array:
    """A CPU tensor is shared, after which its storage cannot be resized. FSDP resizes a parameter's."""
    tensor = tensor.detach().to("cpu", copy=isinstance(tensor, torch.nn.Parameter)).resolve_neg()
    if is_foreign(name := name_of(tensor.dtype)):
        integers = tensor.view(getattr(torch, f"int{8 * tensor.element_size()}"))
        return integers.numpy(force=True).view(NUMPY[name])
    return tensor.numpy(force=True)


def to_torch(array: Array) -> torch.Tensor:
    array = np.asarray(array)
    if is_foreign(name := name_of(array.dtype)):
        return torch.from_numpy(bits(array)).view(getattr(torch, name))
    return torch.from_numpy(array)


def as_array(name: str, value: object, declared: Collection[str] = ()) -> Array:
    """A user's tensor or array. Integers are widened, unless they are codes of a `declared` dtype."""
    if not isinstance(value, torch.Tensor | np.ndarray | np.generic):
        raise BadType(f"{name} must be a torch tensor or a numpy array, not {type(value).__name__}")
    dtype = name_of(value.dtype)
    if isinstance(value, torch.Tensor) and _ALIASES.get(dtype) == "uint8" and "uint8" in declared:
        value, dtype = value.view(torch.uint8), "uint8"
    is_kept = dtype in USUAL or dtype in declared
    if not is_kept and not dtype.startswith(("int", "uint")):
        raise BadValue(f"{name} has dtype {dtype}; use {', '.join(declared or USUAL)}")
    array = to_numpy(value) if isinstance(value, torch.Tensor) else np.asarray(value)
    return array if is_kept else array.astype(np.int64)
