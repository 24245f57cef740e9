"""The tensors of one trace: reading each as a Bounded array or as plain integers, and writing to it."""

from typing import Any

import numpy as np
import torch

from ulpcheck.oracles.bounded import Bounded, UnsupportedFormula
from ulpcheck.oracles.formats import FLOATS, Format
from ulpcheck.oracles.functions import passed_on, undefined, with_gradient
from ulpcheck.oracles.gradients import depends_on
from ulpcheck.props.cases import dtypes
from ulpcheck.props.process.internals import storage_key, without_modes
from ulpcheck.props.process.places import stack, users_place
from ulpcheck.props.tracing import rounding
from ulpcheck.props.tracing.decisions import Answers, Decisions
from ulpcheck.props.tracing.device import OnDevice
from ulpcheck.props.tracing.memory import Content, Geometry, Memory, whole_storage
from ulpcheck.props.tracing.overloads import mapped
from ulpcheck.props.tracing.ranking import TURNED, Indices


class Tensors:
    """With `rounds`, as for a reference, a dtype is a rounding. A formula's are all in working precision."""

    def __init__(self, inputs: list[Bounded], answers: Answers, rounds: bool, device: Any = "cpu") -> None:
        self.inputs = inputs  # those that can get a gradient
        self.arithmetic, self.decisions, self.rounds = inputs[0].arithmetic, Decisions(answers), rounds
        self.on_device = OnDevice(torch.device(device))
        self.detached: dict[int, torch.Tensor] = {}  # by their ids
        self._memories: dict[int, Memory] = {}
        self._copies: dict[int, tuple[torch.Tensor, Memory]] = {}  # of the storages that it did not make

    # As the traced code has them

    @without_modes()
    def enter(self, tensor: torch.Tensor, value: Bounded | None) -> torch.Tensor:
        """What the code is given for a tensor on the host, which then stands for `value`."""
        self.bind(twin := self.on_device.twin(tensor), value, varies=value is not None)
        return self.on_device.shown(twin).requires_grad_(tensor.requires_grad)

    @without_modes()
    def value_of(self, tensor: torch.Tensor) -> Bounded:
        return self.read(self.own(tensor))

    def result(self, tensor: torch.Tensor) -> Bounded:
        """As it is judged: an index that rounding could change has no one value."""
        if tensor.is_complex():
            raise UnsupportedFormula("a complex result is not supported; return torch.view_as_real of it")
        if not (indices := self.indices(own := self.own(tensor))):
            return self.read(own)
        return undefined(Bounded.stored(indices.ways()[0], self.arithmetic), indices.tied() > 1, TURNED)

    def own(self, tensor: torch.Tensor) -> torch.Tensor:
        """One that the trace did not make is copied to the CPU, so that the user's is never written to."""
        if tensor.layout is not torch.strided:
            raise UnsupportedFormula("sparse tensors are not supported")
        tensor = self.on_device.twin(tensor)
        if (key := storage_key(tensor)) in self._memories:
            return tensor
        if tensor.is_complex():
            return torch.view_as_complex(self.own(torch.view_as_real(tensor.resolve_conj())))
        if key not in self._copies:
            memory = self.memory(self.bind(whole_storage(tensor).to("cpu", copy=True), None))
            self._copies[key], memory.is_users = (tensor, memory), True
        return self._copies[key][1].base.as_strided(*Geometry.of(tensor))

    def written_outside(self) -> list[torch.Tensor]:
        """Those that the trace neither made nor was given, and that the code wrote to."""
        return [x for x, copy in self._copies.values() if copy.was_written and copy.is_users]

    # The trace's own

    def memory(self, tensor: torch.Tensor) -> Memory:
        return self._memories[storage_key(tensor)]

    def knows(self, tensor: torch.Tensor) -> bool:
        return storage_key(tensor) in self._memories

    def varies(self, tensor: torch.Tensor) -> bool:
        return self.memory(tensor).varies

    def is_computed(self, tensor: torch.Tensor) -> bool:
        return tensor.is_floating_point() and self.varies(tensor)

    def is_cut(self, tensor: torch.Tensor) -> bool:
        """Autograd itself detaches the results that it saves, and joins them up again."""
        return not torch.is_grad_enabled() or (id(tensor) in self.detached and tensor.grad_fn is None)

    def format(self, tensor: torch.Tensor) -> Format | None:
        format = FLOATS.get(dtypes.name_of(tensor.dtype))
        return self.decisions.cast_to(format) if format and (self.rounds or format.quantises) else None

    def bind(self, tensor: torch.Tensor, content: Content, varies: bool = False) -> torch.Tensor:
        """For a tensor with a storage of its own."""
        memory = self._memories[storage_key(tensor)] = Memory(tensor, varies)
        if isinstance(content, Bounded):
            self._put(memory, Geometry.of(tensor), content)
        elif isinstance(content, Indices):
            places = np.zeros(memory.base.numel(), np.intp)
            places[Geometry.of(tensor).places()] = content.places.reshape(tensor.shape)
            memory.content = Indices(content.ranking, places)
        else:
            memory.content = content
        return tensor

    def unshared(self, result: torch.Tensor) -> torch.Tensor:
        """A call may return its input, as a pooling of one element does."""
        return result.clone() if self.knows(result) else result

    def as_they_are(self, results: Any) -> Any:
        """For a call on constants. They decide a discrete step as torch does: a kernel has no better way."""
        return mapped(lambda each: self.bind(self.unshared(each), None), results)

    def indices(self, tensor: torch.Tensor) -> Indices | None:
        """If it holds a ranking's."""
        if not isinstance(held := self.memory(tensor).content, Indices):
            return None
        return Indices(held.ranking, held.places[Geometry.of(tensor).places()])

    def read(self, tensor: torch.Tensor) -> Bounded:
        memory, view = self.memory(tensor), Geometry.of(tensor)
        if not tensor.is_floating_point() and not isinstance(memory.content, Bounded):
            array = self.settled(tensor).numpy().astype(bool if tensor.dtype is torch.bool else np.int64)
            return Bounded.stored(array, self.arithmetic)
        if tensor.dtype != memory.base.dtype:
            raise UnsupportedFormula("reading a tensor's bits as another dtype is not supported")
        if view not in memory.views:
            value = self._value(memory)
            if view != memory.geometry:
                whole = rounding.with_held_gradient(value, self.format(tensor), int(view.may_repeat))
                value = rounding.gathering(memory.seen_as(whole, view), self.format(tensor))
            memory.views[view] = value
        return memory.views[view].detach() if self.is_cut(tensor) else memory.views[view]

    def settled(self, tensor: torch.Tensor) -> torch.Tensor:
        """Integers or a mask with the numbers that the exact values decide. Any other tensor as it is."""
        if tensor.is_floating_point() or (memory := self.memory(tensor)).content is None:
            return tensor
        if indices := self.indices(tensor):
            array = self.decisions.settle_indices(indices)
        else:
            value = memory.seen_as(self._value(memory), Geometry.of(tensor))
            array = self.decisions.settle(value, is_mask=tensor.dtype is torch.bool)
        return self.bind(torch.tensor(array, device="cpu").to(tensor.dtype), None)

    def number(self, tensor: torch.Tensor) -> Any:
        """As `item` takes it out."""
        if self.is_computed(tensor):
            return self.decisions.number(self.read(tensor))
        return self.settled(tensor).item()

    def settle_in_place(self, tensor: torch.Tensor) -> None:
        memory = self.memory(tensor)
        memory.base.copy_(self.settled(memory.base))
        memory.content, memory.views, memory.was_written = None, {}, True

    def write(self, tensor: torch.Tensor, new: Bounded, varies: bool) -> None:
        memory, view = self.memory(tensor), Geometry.of(tensor)
        memory.varies, memory.was_written = memory.varies or varies, True
        if self.is_cut(tensor) and torch.is_grad_enabled() and depends_on(new, self.inputs):
            del self.detached[id(tensor)]
        elif self.is_cut(tensor):  # autograd does not see the change, so the gradient is the old value's
            new = with_gradient(new, (memory.seen_as(self._value(memory), view), passed_on))
        self._put(memory, view, new)

    def _put(self, memory: Memory, view: Geometry, new: Bounded) -> None:
        whole = new if view == memory.geometry else memory.overwritten(self._value(memory), view, new)
        memory.content, memory.views = rounding.gathering(whole, self.format(memory.base)), {}

    def _value(self, memory: Memory) -> Bounded:
        if isinstance(memory.content, UnsupportedFormula):
            raise memory.content
        if not isinstance(memory.content, Bounded):
            array = dtypes.as_array("a constant", memory.base.clone())
            memory.content = Bounded.stored(self.decisions.constant(array), self.arithmetic)
        return memory.content


def refusal(what: str, remedy: str) -> UnsupportedFormula:
    return UnsupportedFormula(f"{what}{users_place(stack())}; {remedy}")
