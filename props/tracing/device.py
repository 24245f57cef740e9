"""Tracing code on its own device, so that it meets that device's autocast and takes its own branches.

The code is shown tensors on the device that hold nothing. Each has a twin on the host, which the trace reads
and computes. So a drawn index that is out of range raises, where on CUDA it would ruin the process.
"""

from typing import Any
from weakref import WeakKeyDictionary, WeakValueDictionary

import torch

from ulpcheck.props.process import internals
from ulpcheck.props.tracing.memory import Geometry
from ulpcheck.props.tracing.overloads import mapped, tensors_in

_TWIN = "_ulpcheck_twin"


class OnDevice(internals.DispatchMode):
    """It lies above a trace, which therefore sees only the twins."""

    def __init__(self, device: torch.device) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self._device, self.is_needed = device, device.type != "cpu"
        self._on_host = WeakKeyDictionary[torch.UntypedStorage, torch.UntypedStorage]()
        self._on_device = WeakValueDictionary[torch.UntypedStorage, torch.UntypedStorage]()

    def shown(self, twin: torch.Tensor) -> torch.Tensor:
        if not self.is_needed:
            return twin
        with internals.without_modes():
            tensor = torch.empty(0, dtype=twin.dtype, device=self._device)
            self._follow(tensor, twin)
        return tensor

    def twin(self, tensor: torch.Tensor) -> torch.Tensor:
        """Any tensor that was not shown stands for itself."""
        if tensor.layout is not torch.strided or tensor.untyped_storage() not in self._on_host:
            return tensor
        # A trace knows a detached tensor by its identity, and autograd may have attached this one again.
        if tensor.grad_fn is None and hasattr(tensor, _TWIN):
            known: torch.Tensor = getattr(tensor, _TWIN)
            return known
        with internals.without_modes():
            twin = torch.empty(0, dtype=tensor.dtype, device="cpu")
            return _placed(twin, self._on_host[tensor.untyped_storage()], tensor)

    def _follow(self, tensor: torch.Tensor, twin: torch.Tensor) -> None:
        memory = twin.untyped_storage()
        room = self._on_device.get(memory)
        if room is None or room.nbytes() < memory.nbytes():
            room = torch.empty(memory.nbytes(), dtype=torch.uint8, device=self._device).untyped_storage()
            self._on_device[memory], self._on_host[room] = room, memory
        setattr(_placed(tensor, room, twin), _TWIN, twin)

    def __torch_dispatch__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        given = list(tensors_in([args, kwargs]))
        twins = {id(each): self.twin(each) for each in given}
        arguments, keywords = mapped(lambda each: twins[id(each)], (args, kwargs or {}))
        result = function(*arguments, **keywords)
        with internals.without_modes():
            for each in given:
                if Geometry.of(twins[id(each)]) != Geometry.of(each):  # as after squeeze_, or with out=
                    self._follow(each, twins[id(each)])
        named = [each for each in (*args, *keywords.values()) if isinstance(each, torch.device)]
        if all(each.type == "cpu" for each in named or [each.device for each in given]):
            return result
        originals = {id(twins[id(each)]): each for each in given if not each.is_cpu}
        return mapped(lambda each: originals[id(each)] if id(each) in originals else self.shown(each), result)


def _placed(tensor: torch.Tensor, memory: Any, like: torch.Tensor) -> torch.Tensor:
    return tensor.set_(memory, like.storage_offset(), like.shape, like.stride())
