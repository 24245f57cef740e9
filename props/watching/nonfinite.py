"""NaN and infinities in a step: which call began each, and whether one reaches the loss or a weight."""

import math
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple
from weakref import WeakKeyDictionary

import torch

from ulpcheck.props.process.internals import storage_key
from ulpcheck.props.process.places import stack
from ulpcheck.props.tracing.overloads import tensors_in
from ulpcheck.props.watching.places import BACKWARD, FORWARD, Place
from ulpcheck.props.watching.sampling import Position

NOT_FINITE = "its operands hold NaN or infinity"
_SCALER = torch.amp.grad_scaler.__file__


class Origin(NamedTuple):
    place: Place
    call: str
    what: str  # that call did
    is_scaling: bool = False  # it is a GradScaler's own


class Origins:
    """Of each storage that holds a NaN or an infinity. A mask's -inf has none."""

    def __init__(self, weights: Mapping[int, torch.Tensor]) -> None:
        self._weights = weights  # by storage
        self.is_scaled = False  # a GradScaler has scaled a loss
        self._of: WeakKeyDictionary[torch.UntypedStorage, Origin] = WeakKeyDictionary()
        self._harms: dict[Origin, str] = {}
        self._read_by_backward: set[Origin] = set()
        # Without a backward pass to point out the loss, it is any number that the step ends with.
        self._has_backward = False
        self._numbers: WeakKeyDictionary[torch.UntypedStorage, Origin] = WeakKeyDictionary()
        self._last_number: Origin | None = None
        self._taken_out: list[Origin] = []

    def enter(self, place: Place, call: str, read: Any, made: Sequence[tuple[torch.Tensor, bool]]) -> None:
        """Each tensor that a call made comes with whether it holds a NaN, or an infinity that is no mask."""
        inherited = next(filter(None, map(self._origin, tensors_in(read))), None)
        if inherited and place.direction == BACKWARD:
            self._read_by_backward.add(inherited)
        for tensor, is_spoiled in made:
            is_scaling = not tensor.ndim and any(file == _SCALER for file, _ in stack())
            self.is_scaled |= is_scaling
            storage, origin = tensor.untyped_storage(), None
            self._of.pop(storage, None)
            if is_spoiled or (inherited and not is_finite(tensor)):
                origin = self._of[storage] = inherited or Origin(place, call, _what(read, tensor), is_scaling)
            if place.direction == FORWARD and not tensor.ndim:
                self._last_number = origin
                if origin:
                    self._numbers[storage] = origin
            if origin and storage_key(tensor) in self._weights:
                self._harms.setdefault(origin, "a weight")

    def enter_unseen(self, place: Place, call: str, read: Any, made: Any) -> None:
        """A call whose results have not been scanned."""
        self.enter(
            place, call, read, [(x, not is_finite(x, masks=True)) for x in tensors_in(made) if _is_float(x)]
        )

    def enter_loss(self, place: Place, loss: torch.Tensor) -> None:
        """As a backward pass begins from it."""
        self._has_backward = True
        if not is_finite(loss):
            origin = self._origin(loss) or Origin(
                place, "backward", "is given a NaN or inf that no watched call made"
            )
            self._harms.setdefault(origin, "the loss")

    def enter_item(self, place: Place, number: torch.Tensor) -> None:
        if place.direction == FORWARD and not number.ndim and (origin := self._origin(number)):
            self._taken_out.append(origin)

    def failures(self) -> Iterator[tuple[Origin, str]]:
        """Each with what it spoiled. Call it as the step ends."""
        numbers = [] if self._has_backward else [*self._taken_out, *self._numbers.values(), self._last_number]
        gradients = [self._origin(each.grad) for each in self._weights.values() if each.grad is not None]
        found = {each: "a gradient" for each in gradients if each and each in self._read_by_backward}
        found |= {each: "the loss, or another number," for each in numbers if each}
        # No scaling explains one that began in forward.
        harms = {each: harm for each, harm in found.items() if each.place.direction == FORWARD}
        harms |= self._harms
        return ((origin, harm) for origin, harm in harms.items() if not origin.is_scaling)

    def _origin(self, tensor: torch.Tensor) -> Origin | None:
        return self._of.get(tensor.untyped_storage()) if self._of and _is_float(tensor) else None


def is_finite(tensor: torch.Tensor, masks: bool = False) -> bool:
    """With `masks`, -inf counts as finite."""
    if not tensor.numel():
        return True
    least, most = map(float, _widened(tensor).aminmax())
    return most < math.inf and (masks or least > -math.inf)


def first_nonfinite(tensor: torch.Tensor) -> Position:
    """A NaN if it has one, since an infinity may be meant."""
    wide = _widened(tensor)
    odd = wide.isnan() if wide.isnan().any() else wide == (math.inf if wide.max() == math.inf else -math.inf)
    return (
        tuple(map(int, torch.unravel_index(odd.flatten().byte().argmax(), tensor.shape)))
        if tensor.ndim
        else ()
    )


def _what(read: Any, made: torch.Tensor) -> str:
    others = [
        x for x in tensors_in(read) if _is_float(x) and x.untyped_storage() is not made.untyped_storage()
    ]
    if all(is_finite(each, masks=True) for each in others):
        return "makes the first NaN or inf"
    return "is the first to read a NaN or inf that no watched call made"


def _is_float(tensor: torch.Tensor) -> bool:
    return tensor.is_floating_point() and tensor.layout is torch.strided


def _widened(tensor: torch.Tensor) -> torch.Tensor:
    return tensor.detach().float() if tensor.element_size() == 1 else tensor.detach()
