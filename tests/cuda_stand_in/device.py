"""The stand-in's kernels: each relabels its tensors as the host's, and calls the CPU's kernel on them."""

import ctypes
import os
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from types import SimpleNamespace
from unittest import mock

import torch

from tests.cuda_stand_in import LIBRARY
from tests.cuda_stand_in.cuda_only import KERNELS

_HOST = -1
_TAKE_HOST_INDICES = ("index", "_unsafe_index", "index_put_", "_index_put_impl_")
# They have one kernel for all devices, which would look for cuDNN or for CUDA's own copy.
_CHOOSE_BY_DEVICE = ("convolution", "convolution_backward", "copy_")

_native = ctypes.PyDLL(os.environ[LIBRARY])
_library = torch.library.Library("aten", "IMPL")
_counts = []
_under_way = []  # copies to the host that did not block: each target, and what it is to hold


@dataclass(eq=False)
class Copied:
    bytes: int = 0


@contextmanager
def copied_to_host():
    """Counts the bytes that any thread of this process takes from a device, by `cpu()`, `item()` or so."""
    _counts.append(copied := Copied())
    try:
        yield copied
    finally:
        _counts.remove(copied)


def capturing():
    """As during the capture of a CUDA graph, whatever waits for the device raises. Kernels still run."""
    return mock.patch.object(torch.cuda, "is_current_stream_capturing", return_value=True)


def install():
    for name in torch._C._dispatch_get_all_op_names():
        namespace, _, own = name.partition("::")
        is_the_cpus = own in _CHOOSE_BY_DEVICE or torch._C._dispatch_has_kernel_for_dispatch_key(name, "CPU")
        if namespace == "aten" and (is_the_cpus or own in KERNELS):
            base, _, variant = own.partition(".")
            overload = getattr(getattr(torch.ops.aten, base), variant or "default")
            _library.impl(overload, partial(_kernel, base, KERNELS.get(own, overload)), "CUDA")
    memory = 2**33
    properties = SimpleNamespace(name="stand-in", major=9, minor=0, total_memory=memory)
    vars(torch.cuda).update(
        _lazy_init=lambda: None,
        _exchange_device=lambda index: _native.exchange_device(index),
        _maybe_exchange_device=lambda index: _native.exchange_device(index),
        is_available=lambda: True,
        is_initialized=lambda: True,
        device_count=lambda: _native.device_count(),  # Dynamo hashes these, which ctypes refuses
        current_device=lambda: _native.current_device(),
        set_device=lambda device: _native.exchange_device(torch.cuda._get_device_index(device)),
        synchronize=_synchronize,
        is_current_stream_capturing=lambda: False,
        is_bf16_supported=lambda including_emulation=True: True,
        get_device_properties=lambda device=None: properties,
        mem_get_info=lambda device=None: (memory, memory),
        # The kernels draw from the CPU's generator.
        manual_seed_all=lambda seed: None,
        get_rng_state=lambda device=None: torch.get_rng_state(),
        set_rng_state=lambda state, device=None: torch.set_rng_state(state),
    )


def _kernel(name, function, /, *arguments, **keywords):
    with (
        torch._C.DisableTorchFunction(),
        torch._C._AutoDispatchBelowADInplaceOrView(),
        torch._C._DisableAutocast(),
    ):
        if name == "copy_":
            return _copy(*arguments)
        given = list(_memories([*arguments, *keywords.values()]))
        index = _device_of(name, given, keywords)
        if name == "_local_scalar_dense":
            _synchronize()
            _count(arguments[0])
        if "device" in keywords:
            keywords["device"] = torch.device("cpu")
        with _on_the_host(given):
            result = function(*arguments, **keywords)
        for each in _memories([result]):
            if not any(each is earlier for earlier in given):
                _relabel(each, index)
        return result


def _device_of(name, given, keywords):
    """The index of the results' device. Raises where CUDA would refuse the arguments."""
    if keywords.get("generator") is not None:
        raise RuntimeError("Expected a 'cuda' device type for generator but found 'cpu'")
    devices = {each.device for each in given if each.is_cuda or _must_be_on_the_device(name, each)}
    if len(devices) > 1:
        found = " and ".join(sorted(map(str, devices)))
        raise RuntimeError(f"Expected all tensors of {name} to be on the same device, but found {found}")
    index = (keywords.get("device") or devices.pop()).index
    if index is not None and index >= _native.device_count():
        raise RuntimeError("CUDA error: invalid device ordinal")
    return _native.current_device() if index is None else index


def _must_be_on_the_device(name, memory):
    if not isinstance(memory, torch.Tensor):
        return True
    return memory.ndim > 0 and not (name in _TAKE_HOST_INDICES and not memory.is_floating_point())


def _copy(target, source, non_blocking=False):
    is_to_the_host = not target.is_cuda
    if is_to_the_host:
        _count(target)
        if not non_blocking:
            _synchronize()
    with _on_the_host(list(_memories([target, source]))):
        if is_to_the_host and non_blocking:
            _under_way.append((target.detach(), source.clone()))
            return target.fill_(1)  # whatever was there before
        return target.copy_(source)


def _synchronize(device=None):
    if torch.cuda.is_current_stream_capturing():
        raise RuntimeError("CUDA error: operation not permitted when stream is capturing")
    with torch.utils._python_dispatch._disable_current_modes():
        while _under_way:
            target, source = _under_way.pop(0)
            target.copy_(source)


def _count(tensor):
    for copied in _counts:
        copied.bytes += tensor.numel() * tensor.element_size()


@contextmanager
def _on_the_host(memories):
    labels = [(each, each.device.index) for each in memories if each.is_cuda]
    for each, _ in labels:
        _relabel(each, _HOST)
    try:
        yield
    finally:
        for each, index in labels:
            _relabel(each, index)


def _relabel(memory, index):
    relabel = _native.relabel_tensor if isinstance(memory, torch.Tensor) else _native.relabel_storage
    relabel(ctypes.c_void_p(memory._cdata), index)


def _memories(values):
    """The tensors and storages among them."""
    for each in values:
        if isinstance(each, list | tuple):
            yield from _memories(each)
        elif isinstance(each, torch.TypedStorage):
            yield each._untyped_storage
        elif isinstance(each, torch.Tensor | torch.UntypedStorage):
            yield each
