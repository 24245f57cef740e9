"""NaN and infinities in a step: which call began each, and whether one reaches the loss or a weight."""

import math
from collections.abc import Callable, Iterator, Mapping
from typing import Any, NamedTuple
from weakref import WeakKeyDictionary

import numpy as np
import torch

from ulpcheck.oracles.formats import FLOATS
from ulpcheck.props.cases import dtypes
from ulpcheck.props.process.internals import storage_key
from ulpcheck.props.process.places import stack
from ulpcheck.props.watching.lossy import Loss
from ulpcheck.props.watching.places import BACKWARD, FORWARD, Place
from ulpcheck.props.watching.reading import dense
from ulpcheck.props.watching.sampling import Position

NOT_FINITE = "its operands hold NaN or infinity"
_UNSEEN = "a NaN or inf that no watched call made"
_SCALER = torch.amp.grad_scaler.__file__


class Origin(NamedTuple):
    place: Place
    what: str  # its call did
    is_scaling: bool = False  # it is a GradScaler's own


class Contents(NamedTuple):
    """Of a storage. Both ends are NaN if any element is."""

    least: float = 0
    most: float = 0
    origin: Origin | None = None  # of a NaN or an infinity in it. A mask's -inf has none.
    is_spoiled: bool = False  # it has one that is neither a mask nor an operand's -inf
    is_number: bool = False  # of the forward pass, and so perhaps the loss


class Origins:
    def __init__(self, weights: Mapping[int, torch.Tensor], tell: Callable[[Place, Loss], None]) -> None:
        self._weights, self._tell, self._has_overflowed = weights, tell, False
        self.is_scaled = False  # a GradScaler has scaled a loss
        self._contents: WeakKeyDictionary[torch.UntypedStorage, Contents] = WeakKeyDictionary()
        self._harms: dict[Origin, str] = {}
        self._read_by_backward: set[Origin] = set()
        # Without a backward pass to point out the loss, it is any number that the step ends with.
        self._has_backward = False
        self._last_number: Origin | None = None
        self._taken_out: list[Origin] = []

    def of(self, tensors: Any) -> list[Contents]:
        return [self._contents.get(each.untyped_storage(), Contents()) for each in _floats(tensors)]

    def enter(self, place: Place, read: Any, made: Any, given: Mapping[str, Any]) -> None:
        """`given` has the call's numbers, and a sample of its tensors as they were before it."""
        operands = self.of(read)
        inherited = next((each.origin for each in operands if each.origin), None)
        if inherited and place.direction == BACKWARD:
            self._read_by_backward.add(inherited)
        for tensor in _floats(made):
            is_scaling = not tensor.ndim and any(file == _SCALER for file, _ in stack())
            self.is_scaled |= is_scaling
            least, most = _ends(tensor)
            is_finite = -math.inf < least <= most < math.inf
            is_new = not is_finite and _is_new(most, tensor.dtype, operands, given)
            origin, is_spoiled = None if is_finite else inherited, is_new or not most < math.inf
            if is_spoiled and not origin:
                origin = Origin(place, _what(read, tensor), is_scaling)
            is_number = place.direction == FORWARD and not tensor.ndim
            self._contents[tensor.untyped_storage()] = Contents(least, most, origin, is_spoiled, is_number)
            self._last_number = origin if is_number else self._last_number
            if is_new and not self._has_overflowed:
                self._has_overflowed, dtype = True, dtypes.name_of(tensor.dtype)
                remedy = "compute it in float32" if tensor.element_size() < 4 else "look at its operands"
                what = f"makes the first inf or NaN, in {dtype}"
                self._tell(place, Loss("overflow", math.inf, what, remedy))
            if origin and storage_key(tensor) in self._weights:
                self._harms.setdefault(origin, "a weight")

    def enter_filled(self, tensor: torch.Tensor) -> None:
        """Its origin stays, since a gradient that is zeroed may have done its harm."""
        self._contents[tensor.untyped_storage()] = Contents(origin=self._origin(tensor))

    def enter_loss(self, place: Place, loss: torch.Tensor) -> None:
        """As a backward pass begins from it."""
        self._has_backward = True
        if not loss.isfinite():
            unseen = Origin(place._replace(call="backward"), f"is given {_UNSEEN}")
            self._harms.setdefault(self._origin(loss) or unseen, "the loss")

    def enter_item(self, place: Place, number: torch.Tensor) -> None:
        if place.direction == FORWARD and not number.ndim and (origin := self._origin(number)):
            self._taken_out.append(origin)

    def failures(self) -> Iterator[tuple[Origin, str]]:
        """Each with what it spoiled. Call it as the step ends."""
        kept = [each.origin for each in self._contents.values() if each.is_number]
        numbers = [] if self._has_backward else [*self._taken_out, *kept, self._last_number]
        gradients = [each.origin for each in self.of([x.grad for x in self._weights.values()])]
        found = {each: "a gradient" for each in gradients if each and each in self._read_by_backward}
        found |= {each: "the loss, or another number," for each in numbers if each}
        # No scaling explains one that began in forward.
        harms = {each: harm for each, harm in found.items() if each.place.direction == FORWARD}
        harms |= self._harms
        return ((origin, harm) for origin, harm in harms.items() if not origin.is_scaling)

    def _origin(self, tensor: torch.Tensor) -> Origin | None:
        return next((each.origin for each in self.of(tensor)), None)


def first_nonfinite(tensor: torch.Tensor) -> Position:
    """A NaN if it has one, since an infinity may be meant."""
    wide = _widened(tensor).flatten()
    first = wide.argmin() if wide.max() < math.inf else wide.argmax()  # which takes a NaN for the greatest
    return tuple(map(int, np.unravel_index(int(first), tensor.shape)))


def _is_new(most: float, dtype: torch.dtype, operands: list[Contents], given: Mapping[str, Any]) -> bool:
    """Of a result that is not finite. A mask's -inf, and what is made of the lowest number, are meant."""
    if math.isnan(most):
        return not any(math.isnan(each.most) for each in operands)
    sizes = [abs(float(each)) for each in given.values() if isinstance(each, int | float)]
    sizes += [abs(end) for each in _floats(given) for end in _ends(each)]
    if most == math.inf:
        return not any(map(math.isinf, [*sizes, *(each.most for each in operands)]))
    return not any(x >= torch.finfo(dtype).max / 2 for x in [*sizes, *(-each.least for each in operands)])


def _what(read: Any, made: torch.Tensor) -> str:
    others = [each for each in _floats(read) if each.untyped_storage() is not made.untyped_storage()]
    is_first = all(_ends(each)[1] < math.inf for each in others)
    return "makes the first NaN or inf" if is_first else f"is the first to read {_UNSEEN}"


def _floats(tensors: Any) -> list[torch.Tensor]:
    return [each for each in dense(tensors) if dtypes.name_of(each.dtype) in FLOATS and each.numel()]


def _ends(tensor: torch.Tensor) -> list[float]:
    return [float(each) for each in _widened(tensor).aminmax()]


def _widened(tensor: torch.Tensor) -> torch.Tensor:
    return tensor.detach().float() if tensor.element_size() == 1 else tensor.detach()
