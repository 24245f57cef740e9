"""The tensors of one trace: reading each as a Bounded array or as plain integers, and writing to it."""

from itertools import pairwise

import numpy as np
import torch

from ulpcheck.oracles.arithmetic import Arithmetic
from ulpcheck.oracles.bounded import Bounded, UnsupportedFormula, where
from ulpcheck.oracles.formats import FLOATS, Format
from ulpcheck.oracles.functions import passed_on, undefined, with_gradient
from ulpcheck.oracles.gradients import depends_on
from ulpcheck.props.cases import dtypes
from ulpcheck.props.process.internals import storage_key
from ulpcheck.props.tracing import rounding
from ulpcheck.props.tracing.decisions import Decisions
from ulpcheck.props.tracing.device import OnDevice
from ulpcheck.props.tracing.memory import Choice, Geometry, Memory, fills_its_storage
from ulpcheck.props.tracing.ranking import TURNED, Indices


class Tensors:
    """With `rounds`, as for a reference, a dtype is a rounding. A formula's are all in working precision."""

    def __init__(self, arithmetic: Arithmetic, decisions: Decisions, rounds: bool) -> None:
        self.arithmetic, self.decisions, self.rounds = arithmetic, decisions, rounds
        self.inputs: list[Bounded] = []  # those that can get a gradient
        self.on_device: OnDevice | None = None  # unless the code is traced on the CPU
        self._memories: dict[int, Memory] = {}
        self._copies: dict[int, tuple[torch.Tensor, torch.Tensor]] = {}
        # The storages of copies of what the code made itself, as by torch.tensor.
        self.fresh: set[int] = set()
        self._detached: dict[int, torch.Tensor] = {}

    def format(self, tensor: torch.Tensor) -> Format | None:
        format = FLOATS.get(dtypes.name_of(tensor.dtype))
        return self.decisions.cast_to(format) if format and (self.rounds or format.quantises) else None

    def own(self, tensor: torch.Tensor) -> torch.Tensor:
        """One that the trace did not make is copied to the CPU, so that the user's is never written to."""
        if tensor.layout is not torch.strided:
            raise UnsupportedFormula("sparse tensors are not supported")
        tensor = self.twin(tensor)
        if (key := storage_key(tensor)) in self._memories:
            return tensor
        if tensor.is_complex():
            return torch.view_as_complex(self.own(torch.view_as_real(tensor.resolve_conj())))
        if key not in self._copies:
            flat = _whole_storage(tensor).to("cpu", copy=True)
            self._copies[key] = tensor, flat
            self.bind(flat, None)
        return self._copies[key][1].as_strided(*Geometry.of(tensor))

    def shown(self, tensor: torch.Tensor) -> torch.Tensor:
        """What the traced code is given for it."""
        return self.on_device.shown(tensor) if self.on_device else tensor

    def twin(self, tensor: torch.Tensor) -> torch.Tensor:
        """The inverse of `shown`."""
        return self.on_device.twin(tensor) if self.on_device else tensor

    def bind(self, tensor: torch.Tensor, content: Bounded | Choice | None, varies: bool = False) -> None:
        """For a tensor with a storage of its own. With no `content`, its real numbers are its value."""
        base = (
            tensor.as_strided(*Geometry.of(tensor)) if fills_its_storage(tensor) else _whole_storage(tensor)
        )
        memory = self._memories[storage_key(tensor)] = Memory(base, None, varies)
        if isinstance(content, Bounded):
            self._put(memory, Geometry.of(tensor), content)
        else:
            memory.content = content

    def knows(self, tensor: torch.Tensor) -> bool:
        return storage_key(tensor) in self._memories

    def varies(self, tensor: torch.Tensor) -> bool:
        return self._memory(tensor).varies

    def was_written(self, tensor: torch.Tensor) -> bool:
        return self._memory(tensor).was_written

    def written_outside(self) -> list[torch.Tensor]:
        """Those that the trace neither made nor was given, and that the code wrote to."""
        copies = self._copies.values()
        return [x for x, copy in copies if self.was_written(copy) and storage_key(copy) not in self.fresh]

    def indices(self, tensor: torch.Tensor) -> Indices | None:
        """If it holds a ranking's."""
        memory, view = self._memory(tensor), Geometry.of(tensor)
        if not isinstance(memory.content, Indices):
            return None
        return memory.content.rearranged(lambda each: memory.seen_as(each, view))

    def is_concrete(self, tensor: torch.Tensor) -> bool:
        """Whether it is integers or a mask, and its real numbers are the right ones."""
        return not tensor.is_floating_point() and self._memory(tensor).content is None

    def detach(self, tensor: torch.Tensor) -> None:
        self._detached[id(tensor)] = tensor

    def is_cut(self, tensor: torch.Tensor) -> bool:
        """Autograd itself detaches the results that it saves, and joins them up again."""
        return not torch.is_grad_enabled() or (id(tensor) in self._detached and tensor.grad_fn is None)

    def read(self, tensor: torch.Tensor) -> Bounded:
        if self.is_concrete(tensor):
            array = tensor.numpy().astype(bool if tensor.dtype is torch.bool else np.int64)
            return Bounded.stored(array, self.arithmetic)
        memory, view = self._memory(tensor), Geometry.of(tensor)
        if isinstance(memory.content, Indices):
            return self.read(self.settled(tensor))
        if tensor.dtype != memory.base.dtype:
            raise UnsupportedFormula("reading a tensor's bits as another dtype is not supported")
        if view not in memory.views:
            value = self._value(memory)
            if view != memory.geometry:
                may_repeat = (
                    tensor.numel() > len(np.unique(view.places())) if _is_odd(view) else 0 in view.strides
                )
                whole = rounding.with_held_gradient(value, self.format(tensor), int(may_repeat))
                value = self._gathering(memory.seen_as(whole, view), tensor)
            memory.views[view] = value
        return memory.views[view].detach() if self.is_cut(tensor) else memory.views[view]

    def result(self, tensor: torch.Tensor) -> Bounded:
        """As it is judged: an index that rounding could change has no one value."""
        if tensor.is_complex():
            raise UnsupportedFormula("a complex result is not supported; return torch.view_as_real of it")
        memory, view = self._memory(tensor), Geometry.of(tensor)
        if not callable(memory.content) or len(memory.choices) == 1:
            return self.read(tensor)
        exact, other = (memory.seen_as(each, view).exact() for each in memory.choices[:2])
        return undefined(exact, where(exact > other, 1, exact < other), TURNED)

    def settled(self, tensor: torch.Tensor) -> torch.Tensor:
        """Integers or a mask with the numbers that the exact values decide. Any other tensor as it is."""
        if tensor.is_floating_point() or self.is_concrete(tensor):
            return tensor
        memory, view = self._memory(tensor), Geometry.of(tensor)
        choices = memory.choices if callable(memory.content) else [self._value(memory)]
        array = self.decisions.settle(
            [memory.seen_as(each, view) for each in choices], tensor.dtype is torch.bool
        )
        self.bind(found := torch.tensor(array, device="cpu").to(tensor.dtype), None)
        return found

    def settle_in_place(self, tensor: torch.Tensor) -> None:
        memory = self._memory(tensor)
        memory.base.copy_(self.settled(memory.base))
        memory.content, memory.views, memory.was_written = None, {}, True

    def write(self, tensor: torch.Tensor, new: Bounded, varies: bool) -> None:
        memory, view = self._memory(tensor), Geometry.of(tensor)
        memory.varies, memory.was_written = memory.varies or varies, True
        if self.is_cut(tensor) and torch.is_grad_enabled() and depends_on(new, self.inputs):
            del self._detached[id(tensor)]
        elif self.is_cut(tensor):  # autograd does not see the change, so the gradient is the old value's
            new = with_gradient(new, (memory.seen_as(self._value(memory), view), passed_on))
        self._put(memory, view, new)

    def _put(self, memory: Memory, view: Geometry, new: Bounded) -> None:
        whole = new if view == memory.geometry else memory.overwritten(self._value(memory), view, new)
        memory.content, memory.views = self._gathering(whole, memory.base), {}

    def _gathering(self, x: Bounded, tensor: torch.Tensor) -> Bounded:
        if format := self.format(tensor):
            return rounding.gathering(x, format)
        x.gathers_in = x.gathers_in or self.arithmetic.working
        return x

    def _memory(self, tensor: torch.Tensor) -> Memory:
        return self._memories[storage_key(tensor)]

    def _value(self, memory: Memory) -> Bounded:
        if memory.content is None:
            array = dtypes.as_array("a constant", memory.base.clone())
            memory.content = Bounded.stored(self.decisions.constant(array), self.arithmetic)
        return memory.choices[0] if callable(memory.content) else memory.content


def _whole_storage(tensor: torch.Tensor) -> torch.Tensor:
    return tensor.detach().as_strided((tensor.untyped_storage().nbytes() // tensor.element_size(),), (1,), 0)


def _is_odd(view: Geometry) -> bool:
    """Whether an axis starts again before the one inside it has ended, as the windows of `unfold` do."""
    return any(view.strides[a] < view.strides[b] * view.shape[b] for a, b in pairwise(view.axes))
