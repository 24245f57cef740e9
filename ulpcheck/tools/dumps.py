"""What another program dumped, as .npz, .pt or .safetensors. Nothing in one is ever executed."""

import pickle
import re
import warnings
import zipfile
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import safetensors.torch
import torch

from ulpcheck.errors import BadValue
from ulpcheck.props.cases import dtypes
from ulpcheck.props.cases.case import GRADIENT
from ulpcheck.props.cases.operator import Operator, base_name, flattened, grouped
from ulpcheck.props.records import casefiles, schema
from ulpcheck.props.references import Unbound

_GROUPS = ("inputs", "outputs")
_MEMBER = re.compile(r"[^[]+\[(\d{1,6})\]")


def read(
    operator: Operator | Unbound, path: Path, outputs: Path | None
) -> tuple[dict[str, Any], dict[str, Any]]:
    """What `judge` takes, from a file of inputs and one of outputs, or from one that holds both."""
    known = operator.arguments if isinstance(operator, Unbound) else [x.name for x in operator.arguments]
    first = _load(path, known[0])
    found = (first, _load(outputs, "output")) if outputs else _split(operator.name, known, first, path)
    inputs, results = map(_listed, found)
    for name, value in inputs.items():
        if isinstance(operator, Unbound):  # an .npz holds a number as an array with no axes
            is_option = isinstance(value, np.ndarray) and not value.ndim
        else:
            is_option = name in operator.options and isinstance(value, np.ndarray | torch.Tensor)
        inputs[name] = value.tolist() if is_option else value
    return inputs, results


def _load(path: Path, lone_name: str) -> dict[str, Any]:
    with casefiles.reading(path):
        if path.suffix.lower() == ".npy":
            data: Any = _floating(np.array(np.load(path, mmap_mode="r", allow_pickle=False)))
        elif path.suffix.lower() == ".safetensors":
            data = safetensors.torch.load_file(path)
        elif path.suffix.lower() == ".npz":
            data = {name: _floating(array) for name, array in casefiles.read_arrays(path).items()}
        else:
            data = _load_torch(path)
        data = data if isinstance(data, Mapping) else {lone_name: data}
        named = {str(name): value for name, value in data.items()}
        for group in [group for group in _GROUPS if isinstance(named.get(group), Mapping)]:
            named |= {f"{group}.{name}": value for name, value in named.pop(group).items()}
        # A view with stride 0 takes no room in the file, whatever its shape.
        sizes = [each.numel() for each in flattened(named).values() if isinstance(each, torch.Tensor)]
        schema.check(sum(sizes) <= casefiles.MOST_BYTES // 2, "its tensors have over 2**31 elements")
        return named


def _load_torch(path: Path) -> Any:
    if zipfile.is_zipfile(path):
        with zipfile.ZipFile(path) as archive:
            casefiles.check_size(archive)
    if torch.__version__ < "2.10":
        warnings.warn(
            "before torch 2.10, a .pt file can run code; read only one that you trust", stacklevel=1
        )
    try:
        return torch.load(path, map_location="cpu", weights_only=True)
    except pickle.UnpicklingError:
        raise BadValue(
            "it is damaged, has an old format that this torch refuses, or holds objects, which are never "
            "loaded; save only tensors, numbers, text, lists and dicts, with torch.save's defaults"
        ) from None


def _floating(array: Any) -> Any:
    """numpy writes ml_dtypes' bfloat16 as two bytes of no type."""
    if array.dtype == np.dtype("V2"):
        return array.view(dtypes.NUMPY["bfloat16"])
    return array.astype(array.dtype.newbyteorder("="), copy=False)


def _split(
    operator: str, known: Sequence[str], data: dict[str, Any], path: Path
) -> tuple[dict[str, Any], dict[str, Any]]:
    """By prefix where there is one. Otherwise what is no argument and no upstream gradient is an output."""
    groups: dict[str, dict[str, Any]] = {group: {} for group in _GROUPS}
    for name, value in data.items():
        group, _, rest = name.partition(".")
        if group not in groups or not rest:
            base = base_name(name)
            is_upstream = base.startswith(GRADIENT) and base.removeprefix(GRADIENT) not in known
            group, rest = "inputs" if is_upstream or base in known else "outputs", name
        groups[group][rest] = value
    if not groups["outputs"]:
        raise BadValue(f"{path} holds no output of {operator}; call it outputs.output, or give a second file")
    return groups["inputs"], groups["outputs"]


def _listed(data: Mapping[str, Any]) -> dict[str, Any]:
    """An .npz has no lists, so their members are called name[0], name[1], ..."""
    members = {name: int(match[1]) for name in data if (match := _MEMBER.fullmatch(name))}
    lists = grouped({name: data[name] for name in sorted(members, key=members.__getitem__)})
    for name, index in members.items():
        schema.check(index < len(lists[base_name(name)]), f"there is a gap before {name}; number them from 0")
    return {name: value for name, value in data.items() if name not in members} | lists
