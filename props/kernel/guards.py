"""Tensors placed in poisoned buffers, so that a stray write shows and a stray read spoils the result."""

import math
from collections.abc import Callable, Collection, Iterator, Mapping

import numpy as np
import torch

from ulpcheck.oracles.formats import FLOATS, Array, Shape
from ulpcheck.props.cases import dtypes, scanning
from ulpcheck.props.cases.case import Case
from ulpcheck.props.cases.layouts import Placement
from ulpcheck.props.kernel.outcome import Problem

# A call holds at least so many times its largest tensor: as drawn, as guarded, a result, and a copy of that.
COPIES = 4
GUARD = 128  # elements before a tensor; a multiple of every vector width, so that alignment is kept

# Signalling NaNs: arithmetic quiets them, so even `x += 0` on a stray element changes its bits.
# A stray index of 1 is wrong but seldom fatal.
POISON = {
    "float64": 0x7FF4_5A5A_5A5A_5A5A,
    "float32": 0x7FA5_5A5A,
    "float16": 0x7D5A,
    "bfloat16": 0x7FA5,
    "float8_e4m3fn": 0x7F,
    "float8_e5m2": 0x7D,
    "float8_e4m3fnuz": -0x80,
    "float8_e5m2fnuz": -0x80,
    "float8_e8m0fnu": -1,
    "uint8": -1,
    "int64": 1,
    "bool": 1,
}
# The other poison. Every format of 16 bits holds it, and unlike a NaN it wins a comparison.
LARGE = 24576.0
# A call is told the tensors around which that is the poison. This name is for all that is not the case's.
FRESH = "what the kernel allocates"
BITS = {1: torch.int8, 2: torch.int16, 4: torch.int32, 8: torch.int64}


def everywhere(case: Case) -> list[str]:
    return [*case.tensors, FRESH]


def large_bits(dtype: str) -> int:
    value = min(LARGE, FLOATS[dtype].largest) if dtype in FLOATS else 2**14 * dtype.startswith("float")
    return int(dtypes.bits(np.array(value, dtypes.NUMPY[dtype])))


class Bands:
    """Memory for a tensor, as integers of `size` bytes. `poison` lies before it, after it and in its gaps."""

    def __init__(
        self, shape: Shape, placement: Placement, size: int, poison: int, device: torch.device
    ) -> None:
        # Room for a kernel that takes a stride-0 view for a dense one, so that it meets poison, not the heap.
        span = max(placement.span(shape), placement.offset + math.prod(shape))
        # A block with no mask overshoots by up to a row, or by a usual block size.
        tail = min(max(span, 1024), 2**15)
        self.memory = torch.full([GUARD + span + tail], poison, dtype=BITS[size], device=device)
        self.inside = self.memory.as_strided(shape, placement.strides, GUARD + placement.offset)
        self._poison = poison

    def stray_writes(self, subject: str, where: str) -> list[Problem]:
        changed, start = self.memory != self._poison, int(self.inside.storage_offset())
        changed.as_strided(self.inside.shape, self.inside.stride(), start).fill_(False)
        if not (count := int(changed.count_nonzero())):
            return []
        how = f"{count} element(s), the first at offset {changed.nonzero()[0, 0] - start}"
        return [Problem("stray write", subject, f"the kernel wrote outside {where}: {how}")]


class Buffer(Bands):
    """Its `tensor` is a copy of the array."""

    def __init__(self, array: Array, placement: Placement, device: torch.device, large: bool = False) -> None:
        name = dtypes.name_of(array.dtype)
        poison = large_bits(name) if large else POISON[name]
        super().__init__(array.shape, placement, array.itemsize, poison, device)
        self.tensor = self.inside.view(getattr(torch, name)).detach()
        self._array = array
        _copy(dtypes.bits(array), self.inside)

    def refill(self, array: Array) -> None:
        """In place, as an optimiser changes a weight: the tensor is the same object, in a new version."""
        self._array = array
        with torch.inference_mode(self.tensor.is_inference()):
            _copy(dtypes.bits(array), self.inside)
            _copy(array, self.tensor.detach())  # to which a kernel may have given other `.data`

    def read(self) -> tuple[Array, int]:
        """The tensor now, and how many of its elements have changed."""
        bits = dtypes.to_numpy(self.inside)
        return bits.view(self._array.dtype), int(np.count_nonzero(bits != dtypes.bits(self._array)))


def _copy(array: Array, target: torch.Tensor) -> None:
    distinct = tuple(slice(None) if stride else slice(1) for stride in target.stride())
    target[distinct].copy_(dtypes.to_torch(np.array(array[distinct])))


Outputs = Mapping[str, Array]
Run = Callable[[Collection[str]], Outputs]  # with LARGE around those

# A kernel with atomics varies by itself. A difference counts only if it follows the poison through this
# order of calls, True being the other poison, which chance would do once in 2^12 times at the most.
_TRIALS = (False, False, True, False, True, True, True, False, True, False, False, True)
_MOST_SUSPECTS = 8


def misreads(case: Case, usual: Outputs, run: Run) -> list[Problem]:
    """`usual` is what `run` gave with NaN everywhere."""
    swayed = _differences(usual, run(everywhere(case)))
    for is_other in _TRIALS:
        if not swayed:
            return []
        found = _differences(usual, run(everywhere(case) if is_other else ()))
        swayed = {name: where for name, where in swayed.items() if (name in found) == is_other}
    return list(_causes(case, usual, swayed, run)) if swayed else []


def _causes(case: Case, usual: Outputs, swayed: Mapping[str, Array], run: Run) -> Iterator[Problem]:
    fresh = run([FRESH])
    by_fresh = _differences(usual, fresh)
    by_tensor = {name: _differences(usual, run([name])) for name in [*case.tensors][:_MOST_SUSPECTS]}
    for name, where in swayed.items():
        reached = f"which reached {_elements(name, where)}"
        if name not in by_fresh:
            outside = " and ".join(x for x, found in by_tensor.items() if name in found) or "its tensors"
            yield Problem("stray read", name, f"the kernel read outside {outside}, {reached}")
        elif (untouched := by_fresh[name] & (fresh[name] == LARGE)).any():
            yield Problem("unwritten", name, f"the kernel left {_elements(name, untouched)} unwritten")
        else:
            memory = f"memory that it allocated{', or out,' if case.state.has_out else ''} and never wrote"
            yield Problem("unwritten", name, f"the kernel read {memory}, {reached}")


def _differences(first: Outputs, second: Outputs) -> dict[str, Array]:
    """Where the two are further apart than any order of summation is likely to put them."""
    found = {}
    for name in [name for name in first if name in second and first[name].shape == second[name].shape]:
        if scanning.checksum(first[name]) == scanning.checksum(second[name]):
            continue
        with np.errstate(all="ignore"):
            a, b = first[name].astype(np.float64), second[name].astype(np.float64)
            scale = np.abs(a).max(initial=0, where=np.isfinite(a))
            where = np.asarray((np.isnan(a) != np.isnan(b)) | (np.abs(a - b) > scale / 4))
        if where.any():
            found[name] = where
    return found


def _elements(name: str, where: Array) -> str:
    first = np.argwhere(where)[0].tolist()
    return f"{where.sum()} of {where.size} elements of {name}" + (f" (first {first})" if first else "")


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
