"""Torch devices, and what their flags add to a contract."""

from contextlib import AbstractContextManager, nullcontext
from typing import Any

import torch

from ulpcheck.errors import BadValue
from ulpcheck.oracles.contracts import CONTRACTS, STANDARD, Contract
from ulpcheck.props.process import worker
from ulpcheck.props.process.torch_state import ON_CUDA, current, switched

_AS_IS = {False: False, True: True}
_OF_ONEDNN = {False: "ieee", True: "tf32", "bfloat16": "bf16"}
_MATMUL, _CONVOLUTION, _SUMS = "tf32_matmul", "tf32_convolution", "reduced_precision_sums"
# For each kind of device: a field of the contract, a switch that it follows, and their values side by side.
_FOLLOWED: dict[str, list[tuple[str, str, dict[Any, Any]]]] = {
    "cuda": [
        (_MATMUL, _MATMUL, _AS_IS),
        (_CONVOLUTION, _CONVOLUTION, _AS_IS),
        (_SUMS, "fp16_reduced_precision_reduction", _AS_IS),
        (_SUMS, "bf16_reduced_precision_reduction", _AS_IS),
    ],
    "xpu": [(_MATMUL, "xpu_tf32", _AS_IS), (_CONVOLUTION, "xpu_tf32", _AS_IS)],
    "cpu": [
        (_MATMUL, "mkldnn.matmul.fp32_precision", _OF_ONEDNN),
        (_CONVOLUTION, "mkldnn.conv.fp32_precision", _OF_ONEDNN),
    ],
}
if not current(["mkldnn.matmul.fp32_precision"]):  # before torch 2.9, only this setting reaches a CPU
    _FOLLOWED["cpu"] = [(_MATMUL, "matmul_precision", {False: "highest", "bfloat16": "medium"})]


def named(name: str | torch.device) -> torch.device:
    """A device that need not be on this machine."""
    try:
        return torch.device(name)
    except (RuntimeError, TypeError):
        raise BadValue(f"unknown device {name!r}; use a torch device such as cpu, cuda or cuda:1") from None


def available(name: str | torch.device) -> torch.device:
    """The device, or a ValueError that says why it cannot be used."""
    device = named(name)
    try:
        probe = torch.zeros(1, device=device)
        probe.cpu()
    except Exception as error:  # each backend has its own way to say no
        reason = str(error).strip().partition("\n")[0].partition(". ")[0]
        raise BadValue(f"device {str(name)!r} is not available ({reason}); use cpu") from None
    return probe.device


def flags(device: str | torch.device) -> dict[str, Any]:
    """torch's settings that change what arithmetic the device does. Off CUDA, only those that are on."""
    kind = torch.device(device).type
    return dict.fromkeys(ON_CUDA, False) | current(ON_CUDA) if kind == "cuda" else _turned_on(kind)


def _turned_on(kind: str) -> dict[str, Any]:
    """The fields of a contract that torch's switches now turn on."""
    found = {}
    for field, switch, settings in _FOLLOWED.get(kind, ()):
        values = {setting: value for value, setting in settings.items()}
        if value := values.get(current([switch]).get(switch)):
            found[field] = value
    return found


def resolved(contract: Contract, device: torch.device) -> Contract:
    """`contract` with each switch that follows the device decided."""
    switches = dict.fromkeys([_MATMUL, _CONVOLUTION, _SUMS], False) | _turned_on(device.type)
    switches["truncating_sums"] = device.type == "cuda"
    undecided = {name: each for name, each in switches.items() if getattr(contract, name) is None}
    return contract.replace(name=contract.name, **undecided)


def unresolved(contract: Contract) -> Contract:
    """Without what the device decided. A switch that the user set shows in the contract's name."""
    base = CONTRACTS.get(contract.name.partition("(")[0], STANDARD)
    followers = [name for name, value in vars(base).items() if value is None and name not in contract.name]
    return contract.replace(name=contract.name, **dict.fromkeys(followers))


def switches_behind(contract: Contract, device: str, unless: Contract) -> dict[str, Any]:
    """The values of torch's switches that led to a stored contract, but for where it is as `unless`."""
    chosen, switches = unresolved(contract), {}
    for field, switch, settings in _FOLLOWED.get(torch.device(device).type, ()):
        value = getattr(contract, field)
        if getattr(chosen, field) is None and value not in (None, getattr(unless, field)):
            switches[switch] = settings.get(value, settings[False])
    return switches


def flags_of(contract: Contract, device: str) -> AbstractContextManager[None]:
    """torch's precision flags as a stored case had them."""
    return switched(**switches_behind(contract, device, resolved(STANDARD, torch.device(device))))


def is_fragile(device: str) -> bool:
    """Whether to isolate any kernel on it. One bad address on CUDA ruins the whole process."""
    return device.startswith("cuda") and worker.IS_AVAILABLE


def is_usable(device: str | torch.device, dtype: str = "float32") -> bool:
    """After an illegal address or a failed assertion, a CUDA context never is again."""
    try:
        torch.zeros(1, dtype=getattr(torch, dtype), device=device).cpu()
    except Exception:  # each backend has its own way to say no
        return False
    return True


def check_dtype(device: torch.device, dtype: str) -> None:
    if not hasattr(torch, dtype):
        raise BadValue(f"torch {torch.__version__} has no {dtype}; upgrade it, or pass another dtype")
    if not is_usable(device, dtype):
        raise BadValue(f"the device {device} has no {dtype}; pass another dtype")


def current_device(device: torch.device) -> AbstractContextManager[Any]:
    """Triton launches on the current device, wherever its tensors are, and "cuda" means that one."""
    switch = getattr(getattr(torch, device.type, None), "device", None)
    return switch(device) if switch else nullcontext()


def synchronize(device: torch.device) -> None:
    backend = getattr(torch, device.type, None)
    if device.type != "cpu" and backend and hasattr(backend, "synchronize"):
        backend.synchronize(*([] if device.type == "mps" else [device]))
