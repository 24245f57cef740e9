"""Reading a step's tensors without disturbing it: from a device, from other ranks, or where they lie."""

import threading
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from functools import cache
from typing import Any

import torch

from ulpcheck.errors import BadValue
from ulpcheck.props.kernel.modules import restored
from ulpcheck.props.process.internals import without_modes
from ulpcheck.props.tracing.overloads import tensors_in

THREAD = "ulpcheck-judge"
CAPTURED = "it ran in the capture of a CUDA graph, where nothing can be read; watch a step without the graph"


def is_judging() -> bool:
    """Whether this is ulpcheck's own call, and not the watched code's."""
    return threading.current_thread().name.startswith(THREAD)


def is_capturing() -> bool:
    return torch.cuda.is_initialized() and torch.cuda.is_current_stream_capturing()  # type: ignore[no-untyped-call]


def has_no_values(tensor: torch.Tensor) -> bool:
    """As when a DTensor or the compiler works out shapes."""
    return tensor.is_meta or hasattr(tensor, "fake_mode")


def dense(tensors: Any) -> list[torch.Tensor]:
    return [each for each in tensors_in(tensors) if each.layout is torch.strided]


def borrowed(tensor: torch.Tensor) -> torch.Tensor:
    """On the host, and good only until the step goes on.

    numpy would make a CPU tensor's own storage unresizable for ever, and FSDP frees memory by resizing.
    """
    if not tensor.is_cpu or tensor.layout is not torch.strided or tensor.is_neg() or not tensor.numel():
        return tensor.detach().to("cpu", copy=True)
    alias: Any = tensor.untyped_storage()[:]
    return tensor.new_empty(0).set_(alias, tensor.storage_offset(), tensor.shape, tensor.stride())


def copied(tensor: torch.Tensor) -> torch.Tensor:
    """On the host. A DTensor is gathered, so every rank must ask for it."""
    own: Any = tensor.detach()
    whole: torch.Tensor = own.full_tensor() if is_distributed(own) else own
    return whole.to("cpu", copy=True)


def is_distributed(tensor: torch.Tensor) -> bool:
    """Whether it is a DTensor, whose class takes a second to import."""
    return hasattr(tensor, "device_mesh") and hasattr(tensor, "full_tensor")


def local(tensor: Any) -> Any:
    """This rank's part of a DTensor. Any other tensor as it is."""
    if not is_distributed(tensor):
        return tensor
    with torch.no_grad(), without_modes():  # a parameter's is a new view, which a fake mode would refuse
        return tensor.to_local()


def require_one_call(given: Iterable[Any], tensors: Iterable[torch.Tensor]) -> None:
    """Any DTensors among the `given` are judged whole, so the plain `tensors` must be alike on all ranks."""
    if not (meshes := [each.device_mesh for each in given if is_distributed(each)]):
        return
    from torch.distributed.tensor import DTensor, Shard

    mesh = max(meshes, key=lambda each: each.size())
    sums = [x.detach().double().nan_to_num().sum().cpu() for x in tensors if not is_distributed(x)]
    own = torch.stack([torch.zeros((), device="cpu"), *sums]).sum().reshape(1).to(mesh.device_type)
    if len(set(copied(DTensor.from_local(own, mesh, [Shard(0)] * mesh.ndim)).tolist())) > 1:
        raise BadValue(
            "it holds DTensors, but its plain arguments or results differ between the ranks; "
            "give the reference to a module inside it or around it"
        )


@contextmanager
def on_one_rank(root: torch.nn.Module, parameters: Mapping[torch.nn.Module, Any]) -> Iterator[None]:
    """For its reference: with the `parameters` that it was called with, and no hook that communicates."""
    plain = cache(_plain_parameter)  # so that tied ones stay tied
    with restored(root):
        for module, own in parameters.items():
            module._parameters.update({name: plain(each) for name, each in own.items()})
            for name in ("_forward_pre_hooks", "_forward_hooks"):
                hooks = vars(module)[name]
                vars(module)[name] = {key: each for key, each in hooks.items() if not _communicates(each)}
        yield


def _plain_parameter(own: Any) -> Any:
    """A reference is handed each parameter whole, so only the shape of a sharded one must remain."""
    return torch.nn.Parameter(local(own).new_empty(()).expand(own.shape)) if is_distributed(own) else own


def _communicates(hook: Any) -> bool:
    return str(getattr(getattr(hook, "func", hook), "__module__", "")).startswith("torch.distributed")
