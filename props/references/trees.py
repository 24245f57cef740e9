"""The tensors in nested arguments and results, by their paths."""

import dataclasses
from collections.abc import Collection, Mapping
from typing import Any

import torch


def flat(name: str, value: Any) -> dict[str, Any]:
    if dataclasses.is_dataclass(value) and not isinstance(value, type | Mapping):
        value = {each.name: getattr(value, each.name) for each in dataclasses.fields(value)}
    if not isinstance(value, list | tuple | Mapping):
        return {name: value}
    items = value.items() if isinstance(value, Mapping) else enumerate(value)
    return {key: leaf for at, each in items for key, leaf in flat(f"{name}.{at}".lstrip("."), each).items()}


def unclaimed(name: str, taken: Collection[str]) -> str:
    """One that no tensor has, nor any one's gradient."""
    while name in taken or f"grad_{name}" in taken or name.removeprefix("grad_") in taken:
        name += "_"
    return name


def flat_results(returned: Any, taken: Collection[str]) -> dict[str, Any]:
    """One tensor is `output`, and those of a tuple `output.0` and so on. A dict's have their keys."""
    leaves = _leaves(returned).items()
    return {unclaimed(name, taken): x for name, x in leaves if isinstance(x, torch.Tensor | int | float)}


def _leaves(returned: Any) -> dict[str, Any]:
    return flat("" if isinstance(returned, Mapping) else "output", returned)


def opaque_results(returned: Any) -> list[str]:
    return [name for name, x in _leaves(returned).items() if not torch.is_tensor(x) and tensors_held(name, x)]


def tensors_held(name: str, value: Any, depth: int = 3) -> dict[str, torch.Tensor]:
    """By their paths through containers, and through the attributes of up to `depth` objects."""
    found = {}
    for path, leaf in flat(name, value).items():
        if torch.is_tensor(leaf):
            found[path] = leaf
        elif depth and not callable(leaf):
            found |= tensors_held(path, getattr(leaf, "__dict__", {}), depth - 1)
    return found
