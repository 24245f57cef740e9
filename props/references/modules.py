"""The modules behind a reference or a kernel, with their parameters, buffers and other tensors."""

import functools
import inspect
import sys
from collections import deque
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from types import SimpleNamespace
from typing import Any

import torch

from ulpcheck.errors import BadType

_COMPILED = "_orig_mod."
_OF_ANY_MODULE = frozenset(vars(torch.nn.Module()))
_DEEPEST, _MOST_ENTRIES = 3, 256  # of the containers in which state is looked for
FREEZING = "A module that the reference calls from a closure is left out once it has requires_grad_(False)"
# Since Python 3.14 annotations are evaluated here, and one may name what only a type checker imports.
_UNEVALUATED: dict[str, Any] = {"annotation_format": 4} if sys.version_info >= (3, 14) else {}


def owner_of(reference: Any, in_closure: bool = False) -> torch.nn.Module | None:
    """The module whose parameters are drawn: the reference, or the one bound as its first argument.

    With `in_closure`, it is the first with parameters that the reference names.
    """
    if in_closure:
        return next((each for each in modules_of(reference) if list(each.parameters())), None)
    if isinstance(reference, functools.partial):
        owners = [owner_of(reference.func), *reference.args[:1]]
        return next((each for each in owners if isinstance(each, torch.nn.Module)), None)
    reference = inspect.unwrap(reference, stop=lambda each: isinstance(each, torch.nn.Module))
    found = getattr(reference, "__self__", reference)
    return found if isinstance(found, torch.nn.Module) else None


def modules_of(function: Any) -> list[torch.nn.Module]:
    """Itself, the one whose method it is, or those that it names."""
    if isinstance(function, torch.nn.Module):
        return [function]
    if isinstance(function, functools.partial):
        held = [function.func, *function.args, *function.keywords.values()]
    elif hasattr(function, "__wrapped__") or hasattr(function, "__self__"):
        return modules_of(getattr(function, "__self__", None) or getattr(function, "__wrapped__", None))
    elif inspect.isfunction(function):
        seen = inspect.getclosurevars(function)
        held = [
            each
            for each in (*seen.nonlocals.values(), *seen.globals.values())
            if isinstance(each, torch.nn.Module)
        ]
    else:
        return []
    return list(dict.fromkeys(module for each in held for module in modules_of(each)))


def tensors_of(module: torch.nn.Module | None) -> dict[str, torch.Tensor]:
    """Its parameters, and then its buffers."""
    return {} if module is None else dict([*module.named_parameters(), *module.named_buffers()])


def signature_of(function: Any) -> inspect.Signature:
    """One that has none, as torch's own functions do, takes anything."""
    function = inspect.unwrap(function, stop=lambda each: isinstance(each, torch.nn.Module))
    function = function.forward if isinstance(function, torch.nn.Module) else function
    try:
        return inspect.signature(function, **_UNEVALUATED)
    except (TypeError, ValueError):
        return inspect.signature(lambda *arguments, **keywords: None)


def matched(modules: Sequence[torch.nn.Module], shapes: Mapping[str, list[int]]) -> dict[int, str]:
    """By id, each parameter of the first that fits, with the reference's of that name or else the next."""
    names, refused = {name.removeprefix("self."): name for name in shapes}, []
    for module in modules:
        own = {name.replace(_COMPILED, ""): each for name, each in module.named_parameters()}
        rest = (name for plain, name in names.items() if plain not in own)
        pairs = [(each, names.get(name) or next(rest, "")) for name, each in own.items()]
        if len(own) == len(shapes) and all(list(each.shape) == shapes.get(name) for each, name in pairs):
            return {id(each): name for each, name in pairs}
        refused.append(", ".join(f"{name} {tuple(each.shape)}" for name, each in own.items()))
    theirs = ", ".join(f"{name} {tuple(shape)}" for name, shape in shapes.items())
    raise BadType(
        f"the kernel's parameters ({refused[0]}) do not match the reference's ({theirs}), by name or by "
        f"order; pass as the kernel a function that takes them after its other arguments. {FREEZING}"
    )


@contextmanager
def restored(root: torch.nn.Module) -> Iterator[None]:
    """Puts back each attribute, and each entry of a list, a dict or an object among them."""
    tables: list[Any] = [x for each in root.modules() for x in (each._parameters, each._buffers, vars(each))]
    tables += [each for _, each in _held_by(root) if isinstance(each, dict | list | deque | set)]
    before = [(each, _entries(each)) for each in tables]
    try:
        yield
    finally:
        for table, entries in before:
            if list(map(id, _entries(table))) == list(map(id, entries)):
                continue
            table.clear()
            if isinstance(table, dict):
                for key, value in zip(entries[::2], entries[1::2], strict=True):
                    table[key] = value
            elif isinstance(table, set):
                table.update(entries)
            else:
                table.extend(entries)


def _entries(table: Any) -> list[Any]:
    return [each for item in table.items() for each in item] if isinstance(table, dict) else list(table)


@contextmanager
def values_restored(root: torch.nn.Module) -> Iterator[None]:
    """Of its plain tensors, by comparison, since a write by Triton or to `.data` makes no new version."""
    before = [(each, each.detach().clone()) for each in attributes_of(root).values()]
    try:
        yield
    finally:
        for tensor, original in before:
            if not tensor.is_inference() and differ(tensor, original):
                tensor.data = original


def undo_writes(tensor: torch.Tensor, version: int, original: torch.Tensor) -> None:
    if tensor._version != version:
        tensor.data = original.clone()


def buffer_slots(root: torch.nn.Module) -> list[tuple[str, Any, str]]:
    """Each buffer's name, the table that holds it, and its key there."""
    return [
        (_joined(path, key), module._buffers, key)
        for path, module in root.named_modules()
        for key, buffer in module._buffers.items()
        if buffer is not None
    ]


def buffers_of(root: torch.nn.Module | None, only_saved: bool = False) -> dict[str, torch.Tensor]:
    return {
        _joined(path, key): buffer
        for path, module in (root.named_modules() if root is not None else ())
        for key, buffer in module.named_buffers(recurse=False)
        if not (only_saved and key in module._non_persistent_buffers_set)
    }


def attributes_of(root: torch.nn.Module) -> dict[str, torch.Tensor]:
    """The dense tensors that are neither parameters nor buffers."""
    tensors = {path: x for path, x in _held_by(root) if type(x) is torch.Tensor}
    return {path: x for path, x in tensors.items() if x.layout is torch.strided and not x.is_meta}


def _held_by(root: torch.nn.Module) -> Iterator[tuple[str, Any]]:
    """The plain attributes and whatever they hold, each with its path."""
    for path, module in root.named_modules():
        for key in sorted(vars(module).keys() - _OF_ANY_MODULE):
            yield from _within(_joined(path, key), vars(module)[key], _DEEPEST)


def _within(path: str, value: Any, depth: int) -> Iterator[tuple[str, Any]]:
    """Functions and the standard library's objects, such as loggers and locks, hold no state of a module."""
    is_pythons = type(value).__module__.partition(".")[0] in sys.stdlib_module_names
    is_plain = isinstance(value, SimpleNamespace) or not (
        is_pythons or callable(value) or torch.is_tensor(value)
    )
    if is_plain and not isinstance(value, dict | list | tuple):
        value = getattr(value, "__dict__", None)
    yield path, value
    if depth and isinstance(value, dict | list | tuple | deque) and len(value) <= _MOST_ENTRIES:
        for key, each in value.items() if isinstance(value, dict) else enumerate(value):
            yield from _within(f"{path}.{key}", each, depth - 1)


def like_parameter(parameter: Any, whole: torch.Tensor) -> Any:
    """`whole`, which every rank has, sharded as the parameter is if that is a DTensor."""
    if not hasattr(parameter, "device_mesh"):
        return whole
    from torch.distributed.tensor import DTensor

    return DTensor.from_local(whole, parameter.device_mesh).redistribute(placements=parameter.placements)


def _joined(path: str, key: str) -> str:
    return f"{path}.{key}".replace(_COMPILED, "").lstrip(".")


def differ(own: torch.Tensor, theirs: torch.Tensor) -> bool:
    """In their values. A cache that has grown does not count."""
    return own.shape == theirs.shape and bool(
        ((own != theirs.to(own.device, own.dtype)) & (own == own)).any()
    )
