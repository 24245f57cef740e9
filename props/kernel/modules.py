"""The modules behind a reference or a kernel, with their parameters, buffers and other tensors."""

import functools
import inspect
import sys
from collections import deque
from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from types import SimpleNamespace
from typing import Any, NamedTuple

import torch

from ulpcheck.errors import BadType
from ulpcheck.props.cases.call_spec import OF_A_MODULE, CallSpec

_COMPILED = "_orig_mod."
_OF_ANY_MODULE = frozenset(vars(torch.nn.Module()))
_DEEPEST, _MOST_ENTRIES = 3, 256  # of the containers in which state is looked for
FREEZING = "A module that the reference calls from a closure is left out once it has requires_grad_(False)"


def owner_of(reference: Any, in_closure: bool = False) -> torch.nn.Module | None:
    """The module whose parameters are drawn. With `in_closure`, the first that it names and that has any."""
    return next((x for x in modules_of(reference, in_closure) if not in_closure or [*x.parameters()]), None)


def modules_of(function: Any, in_closure: bool = True) -> list[torch.nn.Module]:
    """Itself, or the one that is bound as its first argument. With `in_closure`, any other that it names."""
    if isinstance(function, torch.nn.Module):
        return [function]
    held = [getattr(function, name) for name in ("__self__", "__wrapped__") if hasattr(function, name)][:1]
    if isinstance(function, functools.partial):
        every = [function.func, *function.args, *function.keywords.values()]
        held = every if in_closure else [function.func, *function.args[:1]]
    elif in_closure and inspect.isfunction(function) and not held:
        seen = inspect.getclosurevars(function)
        held = [
            x for x in [*seen.nonlocals.values(), *seen.globals.values()] if isinstance(x, torch.nn.Module)
        ]
    return list(dict.fromkeys(module for each in held for module in modules_of(each, in_closure)))


def tensors_of(module: torch.nn.Module | None) -> dict[str, torch.Tensor]:
    """Its parameters, and then its buffers."""
    return {} if module is None else dict([*module.named_parameters(), *module.named_buffers()])


class _Buffer(NamedTuple):
    name: str
    module: Any
    key: str
    state: str | None  # the case's tensor that stands in for it, if it is state
    handed: torch.Tensor | None  # the reference's, if it is state or `load_state_dict` would hand it over


class Modules:
    """A function's, and the `owner` of the reference's parameters. They take a case's tensors for a time."""

    def __init__(self, function: Any, call: CallSpec, owner: Any) -> None:
        self._call, self._named = call, modules_of(function)
        self._modules = self._named if owner is None or owner in self._named else [*self._named, owner]
        others = [each for each in self._named if each is not owner and list(each.parameters())]
        names = {} if owner is None else _matched([owner], call.parameters)
        names |= _matched(others, call.parameters) if call.parameters and others else {}
        self._takes_parameters = bool(others) or owner in self._named
        tables = [module._parameters for root in self._modules for module in root.modules()]
        slots = [(table, key, each) for table in tables for key, each in table.items() if id(each) in names]
        self._parameters = [(table, key, each, names[id(each)]) for table, key, each in slots]
        self._buffers = [each for root in self._modules for each in _buffers(root, owner, call)]
        self._kept: ExitStack | None = None
        self.has_modules = bool(self._modules)

    def keeping_state(self, with_values: bool = True) -> ExitStack:
        """Until it is closed, each pass finds them as the last one left them. Then they are `restored`."""
        self._kept, self._has_buffers = ExitStack(), False
        self._kept.callback(setattr, self, "_kept", None)
        for module in self._modules:
            self._kept.enter_context(restored(module, with_values))
        self._versions = {id(tensor): version_of(tensor) for _, tensor in attributes_of(self._modules)}
        return self._kept

    def holding(self, given: Mapping[str, Any]) -> ExitStack:
        """Until it is closed they have that call's tensors, as a backward pass that recomputes needs."""
        kept = self._kept or self.keeping_state()
        for table, key, own, name in self._parameters:
            table[key] = _like_parameter(own, given[name])
        if not self._has_buffers:
            self._has_buffers = True
            kept.enter_context(self._holding_buffers(given))
        return kept

    @contextmanager
    def _holding_buffers(self, given: Mapping[str, Any]) -> Iterator[None]:
        """One that is no state is a copy, cast as the example's tensors were."""
        device = next(each.device for each in given.values() if torch.is_tensor(each))
        for _, module, key, state, handed in self._buffers:
            own = module._buffers[key]
            cast = self._call.casts.get(str(own.dtype).removeprefix("torch."))
            source, dtype = own if handed is None else handed, getattr(torch, cast) if cast else own.dtype
            module._buffers[key] = given[state] if state else source.to(device, dtype, copy=True)
        yield
        for name, module, key, state, handed in self._buffers:
            now = module._buffers.get(key)
            # One that is replaced by another of a new shape is a cache, and no state.
            if state and now is not None and now is not given[state] and now.shape == given[state].shape:
                with torch.no_grad():
                    given[state].copy_(now)
            elif not state and _differ(now, handed):
                raise RuntimeError(f"it changed its buffer {name}, which the reference leaves as it is")

    def replaced_buffers(self) -> list[str]:
        """The kernel's own that differ from the reference's, whose values they are given."""
        return [each.name for each in self._buffers if _differ(each.module._buffers[each.key], each.handed)]


def _matched(modules: Sequence[torch.nn.Module], shapes: Mapping[str, list[int]]) -> dict[int, str]:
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


def _buffers(root: torch.nn.Module, owner: Any, call: CallSpec) -> Iterator[_Buffer]:
    theirs = {} if owner in (None, root) else {x.name: x.module for x in _buffers(owner, None, call)}
    for path, module in root.named_modules():
        for key, own in module.named_buffers(recurse=False, remove_duplicate=False):
            name, handed = _joined(path, key), None
            state = next((each for each in (f"self.{name}", name) if each in call.buffers), None)
            if name in theirs and theirs[name]._buffers[key].shape == own.shape:
                is_saved = not any(key in each._non_persistent_buffers_set for each in (module, theirs[name]))
                handed = theirs[name]._buffers[key] if state or is_saved else None
            yield _Buffer(name, module, key, state, handed)


def _like_parameter(parameter: Any, whole: torch.Tensor) -> Any:
    """`whole`, which every rank has, sharded as the parameter is if that is a DTensor."""
    if not hasattr(parameter, "device_mesh"):
        return whole
    from torch.distributed.tensor import DTensor

    return DTensor.from_local(whole, parameter.device_mesh).redistribute(placements=parameter.placements)


@contextmanager
def restored(root: torch.nn.Module, with_values: bool = False) -> Iterator[None]:
    """Puts back each attribute, and each entry of a list, a dict or an object among them."""
    tables: list[Any] = [x for each in root.modules() for x in (each._parameters, each._buffers, vars(each))]
    tables += [each for _, each in _held_by(root) if isinstance(each, dict | list | deque | set)]
    before = [(each, _entries(each)) for each in tables]
    with torch.inference_mode(False):
        originals = [(x, x.detach().clone()) for _, x in attributes_of([root] if with_values else [])]
    try:
        yield
    finally:
        for tensor, original in originals:  # a write by Triton or to `.data` makes no new version
            if not tensor.is_inference() and not torch.equal(tensor, original):
                tensor.data = original
        for table, entries in before:
            if list(map(id, _entries(table))) == list(map(id, entries)):
                continue
            table.clear()
            if isinstance(table, dict):
                for key, value in zip(entries[::2], entries[1::2], strict=True):
                    table[key] = value
            else:
                (table.update if isinstance(table, set) else table.extend)(entries)


def _entries(table: Any) -> list[Any]:
    return [each for item in table.items() for each in item] if isinstance(table, dict) else list(table)


def attributes_of(roots: Sequence[torch.nn.Module]) -> list[tuple[str, torch.Tensor]]:
    """The dense tensors that are neither parameters nor buffers, each with its name as a result."""
    tensors = [(path, x) for root in roots for path, x in _held_by(root) if type(x) is torch.Tensor]
    return [(OF_A_MODULE + path, x) for path, x in tensors if x.layout is torch.strided and not x.is_meta]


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


def _joined(path: str, key: str) -> str:
    return f"{path}.{key}".replace(_COMPILED, "").lstrip(".")


def version_of(tensor: torch.Tensor) -> int:
    return 0 if tensor.is_inference() else tensor._version


def _differ(own: torch.Tensor | None, theirs: torch.Tensor | None) -> bool:
    """In their values, if both are there. A cache that has grown does not count."""
    if own is None or theirs is None or own.shape != theirs.shape:
        return False
    return bool(((own != theirs.to(own.device, own.dtype)) & (own == own)).any())
