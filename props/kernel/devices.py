"""Torch devices, and what their flags add to a contract."""

from contextlib import AbstractContextManager, nullcontext
from typing import Any

import torch

from ulpcheck.errors import BadValue
from ulpcheck.oracles.contracts import CONTRACTS, STANDARD, Contract
from ulpcheck.props.process import worker
from ulpcheck.props.process.torch_state import SWITCHES, current, switched

_OF_ONEDNN = {"tf32_matmul": "mkldnn.matmul.fp32_precision", "tf32_convolution": "mkldnn.conv.fp32_precision"}
# torch's word for each value of those fields.
_PRECISIONS = {False: "ieee", True: "tf32", "bfloat16": "bf16"}
_HALF_SUMS = ("fp16_reduced_precision_reduction", "bf16_reduced_precision_reduction")


def available(name: str | torch.device) -> torch.device:
    """The device, or a ValueError that says why it cannot be used."""
    try:
        device = torch.device(name)
    except (RuntimeError, TypeError):
        raise BadValue(f"unknown device {name!r}; use a torch device such as cpu, cuda or cuda:1") from None
    try:
        probe = torch.zeros(1, device=device)
        probe.cpu()
    except Exception as error:  # each backend has its own way to say no
        reason = str(error).strip().partition("\n")[0].partition(". ")[0]
        raise BadValue(f"device {str(name)!r} is not available ({reason}); use cpu") from None
    return probe.device


def flags(device: str | torch.device) -> dict[str, Any]:
    """torch's settings that change what arithmetic the device does. Off CUDA, only those that are on."""
    match torch.device(device).type:
        case "cuda":
            names = [name for name, each in SWITCHES.items() if each.on_cuda]
            return dict.fromkeys(names, False) | current(names)
        case "xpu":
            return dict.fromkeys(_OF_ONEDNN, True) if current(["xpu_tf32"]).get("xpu_tf32") else {}
        case "cpu":
            words, values = _onednns_precisions(), {word: value for value, word in _PRECISIONS.items()}
            return {name: value for name, word in words.items() if (value := values.get(word))}
    return {}


def _onednns_precisions() -> dict[str, str]:
    """Before torch 2.9 there is one flag, and only its lowest setting reaches a CPU."""
    if found := current(_OF_ONEDNN.values()):
        return {name: found[flag] for name, flag in _OF_ONEDNN.items()}
    return {"tf32_matmul": "bf16"} if torch.get_float32_matmul_precision() == "medium" else {}


def resolved(contract: Contract, device: torch.device) -> Contract:
    """`contract` with each switch that follows the device decided."""
    found = flags(device)
    switches = {name: found.get(name, False) for name in ("tf32_matmul", "tf32_convolution")}
    switches["truncating_sums"] = device.type == "cuda"
    switches["reduced_precision_sums"] = any(map(found.get, _HALF_SUMS))
    undecided = {name: each for name, each in switches.items() if getattr(contract, name) is None}
    return contract.replace(name=contract.name, **undecided)


def unresolved(contract: Contract) -> Contract:
    """Without what the device decided. A switch that the user set shows in the contract's name."""
    base = CONTRACTS.get(contract.name.partition("(")[0], STANDARD)
    followers = [name for name, value in vars(base).items() if value is None and name not in contract.name]
    return contract.replace(name=contract.name, **dict.fromkeys(followers))


def switches_behind(contract: Contract, device: str, unless: Contract) -> dict[str, Any]:
    """The values of torch's switches that led to a stored contract, but for where it is as `unless`."""
    switches: dict[str, Any] = {}
    for name, chosen in vars(unresolved(contract)).items():
        if chosen is None and (value := getattr(contract, name)) not in (None, getattr(unless, name)):
            switches |= _switches(torch.device(device).type, name, value)
    return switches


def flags_of(contract: Contract, device: str) -> AbstractContextManager[None]:
    """torch's precision flags as a stored case had them."""
    return switched(**switches_behind(contract, device, resolved(STANDARD, torch.device(device))))


def _switches(kind: str, name: str, value: Any) -> dict[str, Any]:
    """Those that give one field of the contract this value on that kind of device."""
    match kind, name:
        case "cuda", "tf32_matmul":
            return {"cublas_allow_tf32": bool(value)}
        case "cuda", "tf32_convolution":
            return {"cudnn_allow_tf32": bool(value)}
        case "cuda", "reduced_precision_sums":
            return dict.fromkeys(_HALF_SUMS, value)
        case "xpu", "tf32_matmul" if current(["xpu_tf32"]):
            return {"xpu_tf32": bool(value)}
        case "cpu", _ if name in _OF_ONEDNN and current([_OF_ONEDNN[name]]):
            return {_OF_ONEDNN[name]: _PRECISIONS[value]}
        case "cpu", "tf32_matmul":
            return {"matmul_precision": "medium" if value == "bfloat16" else "highest"}
    return {}


def is_fragile(device: str) -> bool:
    """Whether to isolate any kernel on it. One bad address on CUDA ruins the whole process."""
    return device.startswith("cuda") and worker.IS_AVAILABLE


def has_dtype(device: torch.device, dtype: str) -> bool:
    try:
        torch.zeros(1, dtype=getattr(torch, dtype), device=device)
    except (TypeError, RuntimeError):
        return False
    return True


def check_dtype(device: torch.device, dtype: str) -> None:
    if not hasattr(torch, dtype):
        raise BadValue(f"torch {torch.__version__} has no {dtype}; upgrade it, or pass another dtype")
    if not has_dtype(device, dtype):
        raise BadValue(f"the device {device} has no {dtype}; pass another dtype")


def current_device(device: torch.device) -> AbstractContextManager[Any]:
    """Triton launches on the current device, wherever its tensors are, and "cuda" means that one."""
    switch = getattr(getattr(torch, device.type, None), "device", None)
    return switch(device) if switch else nullcontext()


def synchronize(device: torch.device) -> None:
    backend = getattr(torch, device.type, None)
    if device.type != "cpu" and backend and hasattr(backend, "synchronize"):
        backend.synchronize(*([] if device.type == "mps" else [device]))
