"""Poison in, and guard bands around, the tensors that a kernel allocates for itself."""

import warnings
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, nullcontext
from typing import Any

import torch
from torch.overrides import TorchFunctionMode

from ulpcheck.oracles.formats import FLOATS
from ulpcheck.props.cases import dtypes
from ulpcheck.props.cases.layouts import Placement
from ulpcheck.props.kernel.guards import BITS, GUARD, POISON, Bands, address, large_bits
from ulpcheck.props.kernel.outcome import Problem
from ulpcheck.props.process import internals
from ulpcheck.props.process.places import stack, users_place

_EMPTY = {
    *(torch.empty, torch.empty_like, torch.empty_strided, torch.empty_permuted),
    *(torch.Tensor.new_empty, torch.Tensor.new_empty_strided),
}
_FACTORIES = _EMPTY | {
    *(torch.zeros, torch.zeros_like, torch.ones, torch.ones_like, torch.full, torch.full_like),
    *(torch.Tensor.new_zeros, torch.Tensor.new_ones, torch.Tensor.new_full),
}
_RESIZES = {torch.Tensor.resize_, torch.Tensor.resize_as_}
# Guarded tensors are kept until the call is over, so a loop that allocates gets guards for its first ones.
_MOST_TENSORS, _MOST_BYTES = 64, 2**28


class Allocations(TorchFunctionMode):
    """Sees each torch function that is called from Python, and counts them."""

    def __init__(self, large: bool) -> None:
        super().__init__()
        self.direction, self.calls = "forward", 0
        self.elements = 0  # of their results
        self._guarded: list[tuple[Bands, str, str]] = []  # with the direction and the line that made each
        self._large, self._bytes = large, 0

    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        kwargs = kwargs or {}
        if torch.compiler.is_compiling():
            return func(*args, **kwargs)
        self.calls += 1
        if internals.can_look_inside(func):
            with self:
                return torch.overrides.redispatch_function(func, types, args, kwargs)  # type: ignore[no-untyped-call]
        try:
            result = func(*args, **kwargs)
        except RuntimeError as error:
            target = args[0] if func in _RESIZES else kwargs.get("out")
            if not ("not resizable" in str(error) and _leave_bands(target)):
                raise
            result = func(*args, **kwargs)
        if type(result) is torch.Tensor:
            self.elements += result.numel()
        if func in _FACTORIES and _is_plain(result, kwargs):
            return self._replacement(result, func in _EMPTY)
        return result

    def stray_writes(self, results: Mapping[str, torch.Tensor]) -> Iterator[Problem]:
        """A tensor that became one of the `results` goes by that name."""
        names = {address(each): name for name, each in results.items()}
        for bands, direction, place in self._guarded:
            name = names.get(bands.inside.data_ptr())
            where = name or f"a tensor that {direction} allocated"
            yield from bands.stray_writes(name or direction, where + place)

    def _replacement(self, made: torch.Tensor, is_empty: bool) -> torch.Tensor:
        """Its storage is just the part between the bands, so the kernel sees no offset and no spare room."""
        dtype, size, length = dtypes.name_of(made.dtype), made.element_size(), made.untyped_storage().nbytes()
        if dtype not in FLOATS:
            poison, is_empty = 0x5A5A >> 8 * (size == 1), False
        elif self._large:
            poison = large_bits(dtype)
        elif size == 1:  # the other sign, where there is a NaN of each
            poison = POISON[dtype] | -0x80
        else:
            poison = POISON[dtype] + 1  # not an input's, or a copy from band to band would not show
        if len(self._guarded) == _MOST_TENSORS or self._bytes + length > _MOST_BYTES:
            if is_empty:
                made.detach().view(BITS[size]).fill_(poison)
            return made
        bands = Bands((length // size,), Placement((1,)), size, poison, made.device)
        storage = bands.memory.untyped_storage()[GUARD * size : GUARD * size + length]
        storage.is_between_bands = True
        tensor = made.new_empty(0).set_(storage, 0, made.shape, made.stride())
        if not is_empty:
            tensor.copy_(made.detach())
        self._bytes += length
        self._guarded.append((bands, self.direction, users_place(stack())))
        return tensor.requires_grad_(made.requires_grad)


def _leave_bands(tensor: Any) -> bool:
    """A kernel may keep a guarded workspace for a later call, and enlarge it. Whether this is one."""
    storage: Any = tensor.untyped_storage() if torch.is_tensor(tensor) else None
    if is_guarded := hasattr(storage, "is_between_bands"):
        with torch.no_grad():
            tensor.set_(storage.clone(), tensor.storage_offset(), [0], [1])
    return is_guarded


def _is_plain(made: Any, keywords: Mapping[str, Any]) -> bool:
    """Whether another tensor can stand in for it unnoticed."""
    return (
        type(made) is torch.Tensor
        and not internals.is_traced()
        and made.device.type in ("cpu", "cuda", "xpu")
        and made.layout is torch.strided
        and not made.is_nested
        and made.numel() > 0
        and dtypes.name_of(made.dtype) in (*FLOATS, *dtypes.CODES, "int32", "int64")
        and keywords.get("out") is None
        and not keywords.get("pin_memory")
        and not (made.is_cuda and torch.cuda.is_current_stream_capturing())
    )


@contextmanager
def native_poison(device: torch.device) -> Iterator[None]:
    """Deterministic mode, in which torch fills `empty` with NaN even when compiled code calls it."""
    with internals.deterministic(), nullcontext() if device.type == "cpu" else warnings.catch_warnings():
        if device.type != "cpu":
            warnings.filterwarnings("ignore", ".*deterministic")
        yield
