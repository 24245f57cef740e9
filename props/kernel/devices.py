"""Torch devices, and what their flags add to a contract."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch

from ulpcheck.errors import BadValue
from ulpcheck.oracles.contracts import Contract
from ulpcheck.props.process.torch_state import SWITCHES, current, switched

_OF_ONEDNN = {"tf32_matmul": "mkldnn.matmul.fp32_precision", "tf32_convolution": "mkldnn.conv.fp32_precision"}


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
    """torch's settings that change what arithmetic the device does."""
    if torch.device(device).type != "cuda":
        precisions = {kind: current([f"mkldnn.{kind}.fp32_precision"]) for kind in ("matmul", "conv")}
        reduced = {n: x for each in precisions.values() for n, x in each.items() if x in ("tf32", "bf16")}
        return reduced | {name: True for name, flag in _OF_ONEDNN.items() if reduced.get(flag) == "tf32"}
    names = [name for name, each in SWITCHES.items() if each.on_cuda]
    return dict.fromkeys(names, False) | current(names)


def resolved(contract: Contract, device: torch.device) -> Contract:
    """`contract` with each switch that follows the device decided."""
    found = flags(device)
    switches = {name: found.get(name, False) for name in ("tf32_matmul", "tf32_convolution")}
    switches["truncating_sums"] = device.type == "cuda"
    switches["reduced_precision_sums"] = any(
        found.get(f"{half}_reduced_precision_reduction") for half in ("fp16", "bf16")
    )
    undecided = {name: each for name, each in switches.items() if getattr(contract, name) is None}
    return contract.replace(name=contract.name, **undecided)


@contextmanager
def flags_of(contract: Contract, device: str) -> Iterator[None]:
    """torch's TF32 flags as a stored case had them."""
    now, wanted = flags(device) if device.startswith("cuda") else {}, dict[str, Any]()
    if now and contract.tf32_matmul not in (None, now["tf32_matmul"]):
        wanted["matmul_precision"] = "high" if contract.tf32_matmul else "highest"
    if now and contract.tf32_convolution not in (None, now["tf32_convolution"]):
        wanted["cudnn_allow_tf32"] = contract.tf32_convolution
    with switched(**{name: wanted[name] for name in current(wanted)}):
        yield


def check_dtype(device: torch.device, dtype: str) -> None:
    try:
        torch.zeros(1, dtype=getattr(torch, dtype), device=device)
    except (TypeError, RuntimeError):
        raise BadValue(f"the device {device} has no {dtype}; pass another dtype") from None


def synchronize(device: torch.device) -> None:
    backend = getattr(torch, device.type, None)
    if device.type != "cpu" and backend and hasattr(backend, "synchronize"):
        backend.synchronize(*([] if device.type == "mps" else [device]))
