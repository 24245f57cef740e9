"""Reading a step's tensors without disturbing it: from a device, from other ranks, or where they lie."""

from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from typing import Any

import torch

from ulpcheck.errors import BadValue
from ulpcheck.props.references.modules import restored

CAPTURED = "it ran in the capture of a CUDA graph, where nothing can be read; watch a step without the graph"


def is_capturing() -> bool:
    return torch.cuda.is_initialized() and torch.cuda.is_current_stream_capturing()  # type: ignore[no-untyped-call]


def has_no_values(tensor: torch.Tensor) -> bool:
    """As when a DTensor or the compiler works out shapes."""
    return tensor.is_meta or hasattr(tensor, "fake_mode")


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
    with torch.no_grad():
        return tensor.to_local() if is_distributed(tensor) else tensor


def mesh_of(tensors: Iterable[Any]) -> Any:
    """The largest one that any of them is spread over, or None."""
    meshes = [each.device_mesh for each in tensors if is_distributed(each)]
    return max(meshes, key=lambda each: each.size(), default=None)


def require_one_call(mesh: Any, tensors: Iterable[torch.Tensor]) -> None:
    """DTensors are judged whole, so the plain tensors beside them must be alike on all ranks."""
    from torch.distributed.tensor import DTensor, Shard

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
    with restored(root):
        for module, own in parameters.items():
            module._parameters.update(own)
            for name in ("_forward_pre_hooks", "_forward_hooks"):
                hooks = vars(module)[name]
                vars(module)[name] = {key: each for key, each in hooks.items() if not _communicates(each)}
        yield


def _communicates(hook: Any) -> bool:
    return str(getattr(getattr(hook, "func", hook), "__module__", "")).startswith("torch.distributed")
