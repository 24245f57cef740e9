"""What became of a tensor after the kernel handed it out."""

import torch

from ulpcheck.oracles.formats import Array
from ulpcheck.props.cases import dtypes
from ulpcheck.props.cases.layouts import Placement


def has_changed(tensor: torch.Tensor, copy: Array) -> bool:
    """Not if it was freed or resized, which no reader could miss."""
    has_its_dtype = dtypes.name_of(tensor.dtype) == dtypes.name_of(copy.dtype)
    if not (address(tensor) and tensor.shape == copy.shape and has_its_dtype):
        return False
    span = Placement(tensor.stride(), int(tensor.storage_offset())).span(copy.shape)
    if span * tensor.element_size() > tensor.untyped_storage().nbytes():
        return False
    return bool((dtypes.bits(dtypes.to_numpy(tensor)) != dtypes.bits(copy)).any())


def share_memory(first: torch.Tensor, second: torch.Tensor) -> bool:
    return 0 != address(first) == address(second)


def address(tensor: torch.Tensor) -> int:
    try:
        return tensor.untyped_storage().data_ptr() if tensor.numel() else 0
    except (RuntimeError, NotImplementedError):  # it is sparse, or a CUDA graph has taken it back
        return 0
