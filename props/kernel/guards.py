"""Tensors placed in poisoned buffers, so that a stray write shows and a stray read spoils the result."""

from collections.abc import Callable, Iterator, Mapping
from contextlib import nullcontext
from typing import NamedTuple

import numpy as np
import torch

from ulpcheck.oracles.formats import FLOATS, Array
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


class Poison(NamedTuple):
    """Where memory that the kernel should not read holds LARGE. Elsewhere it holds NaN."""

    around: frozenset[str] = frozenset()  # these tensors of the case
    fresh: bool = False  # in and around what the kernel allocates


def everywhere(case: Case) -> Poison:
    return Poison(frozenset(case.tensors), fresh=True)


def tail(span: int) -> int:
    """Elements after a tensor. A block with no mask overshoots by up to a row, or by a usual block size."""
    return min(max(span, 1024), 2**15)


def large_in(dtype: str) -> float:
    return min(LARGE, FLOATS[dtype].largest) if dtype in FLOATS else 2**14 * dtype.startswith("float")


class Buffer:
    def __init__(self, array: Array, placement: Placement, device: torch.device, large: bool = False) -> None:
        self._array, self._placement, self._large = array, placement, large
        self._memory = dtypes.to_torch(self._laid_out()).to(device, copy=True)
        self.tensor = self._memory.as_strided(
            array.shape, placement.strides, GUARD + placement.offset
        ).detach()

    def _laid_out(self) -> Array:
        """What the memory should hold. Only its checksum is kept, since a copy may be gigabytes."""
        array, placement = self._array, self._placement
        # Room for a kernel that takes a stride-0 view for a dense one, so that it meets poison, not the heap.
        span = max(placement.span(array.shape), placement.offset + array.size)
        flat = np.empty(GUARD + span + tail(span), array.dtype)
        name = dtypes.name_of(array.dtype)
        if self._large:
            flat[:] = large_in(name)
        else:
            dtypes.bits(flat)[:] = POISON[name]
        dtypes.bits(self._view(flat))[...] = dtypes.bits(array)
        self._length, self._checksum = len(flat), scanning.checksum(flat)
        return flat

    def refill(self, array: Array) -> None:
        """In place, as an optimiser changes a weight: the tensor is the same object, in a new version."""
        self._array = array
        distinct = tuple(slice(None) if stride else slice(1) for stride in self.tensor.stride())
        with torch.inference_mode() if self.tensor.is_inference() else nullcontext():
            self._memory.copy_(dtypes.to_torch(self._laid_out()))
            # Through the tensor as well, since a kernel may have given it other `.data`.
            self.tensor.detach()[distinct].copy_(dtypes.to_torch(np.array(array))[distinct])

    def read(self) -> tuple[Array, int, list[int]]:
        """The tensor now; how many of its elements changed; and the offsets from it of other changes."""
        after = dtypes.to_numpy(self._memory)[: self._length]
        if scanning.checksum(after) == self._checksum:
            return self._view(after), 0, []
        changed = dtypes.bits(after) != dtypes.bits(self._laid_out())
        inside = int(self._view(changed).sum())
        self._view(changed)[...] = False
        return self._view(after), inside, (np.flatnonzero(changed) - GUARD - self._placement.offset).tolist()

    def _view(self, flat: Array) -> Array:
        strides = [stride * flat.itemsize for stride in self._placement.strides]
        start = (GUARD + self._placement.offset) * flat.itemsize
        return np.ndarray(self._array.shape, flat.dtype, dtypes.bits(flat).data, start, strides)


def stray_write(where: str, offsets: list[int]) -> str:
    return f"the kernel wrote outside {where}: {len(offsets)} element(s), the first at offset {offsets[0]}"


Outputs = Mapping[str, Array]

# A kernel with atomics varies by itself. A difference counts only if it follows the poison through this
# order of calls, True being the other poison, which chance would do once in 2^12 times at the most.
_TRIALS = (False, False, True, False, True, True, True, False, True, False, False, True)
_MOST_SUSPECTS = 8


def has_nan(outputs: Outputs) -> bool:
    with np.errstate(invalid="ignore"):
        return any(map(scanning.has_nan, outputs.values()))


def misreads(case: Case, usual: Outputs, run: Callable[[Poison], Outputs]) -> list[Problem]:
    """`usual` is what `run` gave with NaN everywhere."""
    swayed = _differences(usual, run(everywhere(case)))
    for is_other in _TRIALS:
        if not swayed:
            return []
        found = _differences(usual, run(everywhere(case) if is_other else Poison()))
        swayed = {name: where for name, where in swayed.items() if (name in found) == is_other}
    return list(_causes(case, usual, swayed, run)) if swayed else []


def _causes(
    case: Case, usual: Outputs, swayed: Mapping[str, Array], run: Callable[[Poison], Outputs]
) -> Iterator[Problem]:
    fresh = run(Poison(fresh=True))
    by_fresh = _differences(usual, fresh)
    by_tensor = {
        name: _differences(usual, run(Poison(frozenset([name])))) for name in [*case.tensors][:_MOST_SUSPECTS]
    }
    for name, where in swayed.items():
        sources = [tensor for tensor, found in by_tensor.items() if name in found]
        if name in by_fresh and (untouched := by_fresh[name] & (fresh[name] == LARGE)).any():
            yield Problem("unwritten", name, f"the kernel left {_elements(name, untouched)} unwritten")
        elif name in by_fresh:
            memory = f"memory that it allocated{', or out,' if case.state.has_out else ''} and never wrote"
            yield Problem(
                "unwritten", name, f"the kernel read {memory}, which reached {_elements(name, where)}"
            )
        else:
            outside = " and ".join(sources) or "its tensors"
            yield Problem(
                "stray read",
                name,
                f"the kernel read outside {outside}, which reached {_elements(name, where)}",
            )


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
