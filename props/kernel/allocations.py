"""Poison in, and guard bands around, the tensors that a kernel allocates for itself."""

import warnings
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, nullcontext
from typing import Any, NamedTuple

import torch
from torch.overrides import TorchFunctionMode

from ulpcheck.oracles.formats import FLOATS
from ulpcheck.props.cases import dtypes
from ulpcheck.props.kernel.guards import GUARD, POISON, large_in, stray_write, tail
from ulpcheck.props.kernel.outcome import Problem
from ulpcheck.props.process import internals
from ulpcheck.props.process.places import stack, users_place

_EMPTY = frozenset(
    [
        *(torch.empty, torch.empty_like, torch.empty_strided, torch.empty_permuted),
        *(torch.Tensor.new_empty, torch.Tensor.new_empty_strided),
    ]
)
_FILLED = frozenset(
    [
        *(torch.zeros, torch.zeros_like, torch.ones, torch.ones_like, torch.full, torch.full_like),
        *(torch.Tensor.new_zeros, torch.Tensor.new_ones, torch.Tensor.new_full),
    ]
)
_FACTORIES = _EMPTY | _FILLED
_RESIZES = frozenset([torch.Tensor.resize_, torch.Tensor.resize_as_])
_BITS = {1: torch.int8, 2: torch.int16, 4: torch.int32, 8: torch.int64}
# Guarded tensors are kept until the call is over, so a loop that allocates gets guards for its first ones.
_MOST_TENSORS, _MOST_BYTES = 64, 2**28


class _Guarded(NamedTuple):
    bits: torch.Tensor  # of the bands and what lies between
    span: int
    poison: int
    direction: str
    place: str


class Allocations(TorchFunctionMode):
    """Sees each torch function that is called from Python, and counts them."""

    def __init__(self, large: bool) -> None:
        super().__init__()
        self.direction, self.calls = "forward", 0
        self.elements = 0  # of their results
        self.guarded: list[_Guarded] = []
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
        target = args[0] if func in _RESIZES else kwargs.get("out")
        result = func(*args, **kwargs) if target is None else _letting_grow(target, func, args, kwargs)
        if type(result) is torch.Tensor:
            self.elements += result.numel()
        if func in _FACTORIES and _is_plain(result, kwargs):
            return self._replacement(result, func in _EMPTY)
        return result

    def strays(self, results: Mapping[str, torch.Tensor]) -> list[Problem]:
        """A tensor that became one of the `results` goes by that name."""
        names = {
            each.untyped_storage().data_ptr(): name for name, each in results.items() if _has_memory(each)
        }
        problems = []
        for bits, span, poison, direction, place in self.guarded:
            changed = bits.cpu().numpy() != poison
            changed[GUARD : GUARD + span] = False
            if changed.any():
                name = names.get(bits[GUARD:].data_ptr())
                where = (name or f"a tensor that {direction} allocated") + place
                offsets = (changed.nonzero()[0] - GUARD).tolist()
                problems.append(Problem("stray write", name or direction, stray_write(where, offsets)))
        return problems

    def _replacement(self, made: torch.Tensor, is_empty: bool) -> torch.Tensor:
        """Its storage is just the part between the bands, so the kernel sees no offset and no spare room."""
        dtype, size = dtypes.name_of(made.dtype), made.element_size()
        span = made.untyped_storage().nbytes() // size
        if dtype not in FLOATS:
            poison = 0x5A5A >> 8 * (size == 1)
        elif self._large:
            poison = int(torch.tensor(large_in(dtype), dtype=made.dtype, device="cpu").view(_BITS[size]))
        elif size == 1:  # the other sign, where there is a NaN of each
            poison = POISON[dtype] | -0x80
        else:
            poison = POISON[dtype] + 1  # not an input's, or a copy from band to band would not show
        if len(self.guarded) == _MOST_TENSORS or self._bytes + span * size > _MOST_BYTES:
            if is_empty and dtype in FLOATS:
                made.detach().view(_BITS[size]).fill_(poison)
            return made
        bits = made.new_full((GUARD + span + tail(span),), poison, dtype=_BITS[size])
        storage = bits.untyped_storage()[GUARD * size : (GUARD + span) * size]
        storage.is_between_bands = True
        tensor = made.new_empty(0).set_(storage, 0, made.shape, made.stride())
        if not (is_empty and dtype in FLOATS):
            tensor.copy_(made.detach())
        self._bytes += span * size
        self.guarded.append(_Guarded(bits, span, poison, self.direction, users_place(stack())))
        return tensor.requires_grad_(made.requires_grad)


def _letting_grow(target: Any, func: Callable[..., Any], args: Any, kwargs: dict[str, Any]) -> Any:
    """A kernel may keep a guarded workspace for a later call, and enlarge it. Then it leaves its bands."""
    if not (_has_memory(target) and hasattr(storage := target.untyped_storage(), "is_between_bands")):
        return func(*args, **kwargs)
    layout = target.storage_offset(), target.shape, target.stride()
    try:
        return func(*args, **kwargs)
    except RuntimeError as error:
        if "not resizable" not in str(error):
            raise
    with torch.no_grad():
        target.set_(storage.clone(), *layout)
    return func(*args, **kwargs)


def _has_memory(tensor: Any) -> bool:
    return (
        type(tensor) is torch.Tensor
        and not internals.is_transformed()
        and tensor.device.type in ("cpu", "cuda", "xpu")
        and tensor.layout is torch.strided
        and not tensor.is_nested
    )


def _is_plain(made: Any, keywords: Mapping[str, Any]) -> bool:
    """Whether another tensor can stand in for it unnoticed."""
    return (
        not internals.is_traced()
        and _has_memory(made)
        and made.numel() > 0
        and dtypes.name_of(made.dtype) in (*FLOATS, *dtypes.CODES, "int32", "int64")
        and keywords.get("out") is None
        and not keywords.get("pin_memory")
        and not (made.is_cuda and torch.cuda.is_current_stream_capturing())
    )


@contextmanager
def native_poison(device: torch.device) -> Iterator[None]:
    """Deterministic mode, in which torch fills `empty` with NaN even when compiled code calls it."""
    was_on = torch.are_deterministic_algorithms_enabled()
    warned_only = torch.is_deterministic_algorithms_warn_only_enabled()
    had_compiler = internals.is_inductor_loaded()
    internals.use_deterministic_algorithms(True, warn_only=warned_only or not was_on)
    try:
        with nullcontext() if device.type == "cpu" else warnings.catch_warnings():
            if device.type != "cpu":
                warnings.filterwarnings("ignore", ".*deterministic")
            yield
    finally:
        internals.use_deterministic_algorithms(was_on, warn_only=warned_only)
        if not had_compiler and internals.is_inductor_loaded():  # which may have copied the mode
            torch.use_deterministic_algorithms(was_on, warn_only=warned_only)
