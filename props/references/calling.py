"""Calling a reference, or a kernel in its place, on a case's flat list of tensors and options.

`call` is plain data, which says where each of them goes. A script from `ulpcheck repro` holds this file, so
it needs only torch.
"""

import copy
import dataclasses
import functools
import inspect
import sys
from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from typing import Any

import torch

from ulpcheck.errors import BadType

_COMPILED = "_orig_mod."
_FREEZING = "A module that the reference calls from a closure is left out once it has requires_grad_(False)"
# Since Python 3.14 annotations are evaluated here, and one may name what only a type checker imports.
_UNEVALUATED: dict[str, Any] = {"annotation_format": 4} if sys.version_info >= (3, 14) else {}
_POSITIONAL = (inspect.Parameter.POSITIONAL_ONLY, inspect.Parameter.POSITIONAL_OR_KEYWORD)


class Called:
    """`objects` are the arguments that are no plain data, and `owner` the reference if it is a module."""

    def __init__(
        self, function: Any, call: Mapping[str, Any], objects: Sequence[Any] = (), owner: Any = None
    ) -> None:
        self.function, self._call, self._objects, self._owner = function, call, objects, owner
        modules = modules_of(function)
        self._modules = modules if owner is None or owner in modules else [*modules, owner]
        self._own = [] if owner is None else _matched(owner, call["parameters"])
        self.opaque: list[str] = []  # the last call's results that hold tensors, and are of no known kind
        self.assigned: dict[str, torch.Tensor] = {}  # and the attributes and entries that it set
        self._appended: list[str] = []
        self._named: dict[str, str] = {}
        attributes = [x for each in self._modules for x in _attributes(each).values() if not x.is_inference()]
        self._originals = [(each, each.detach().clone()) for each in attributes]
        others = [each for each in modules if each is not owner and list(each.parameters())]
        if call["parameters"] and others:
            self._own += _first_match(others, call["parameters"])
        elif call["parameters"] and owner not in modules:
            self._route_parameters()
        self._is_blind = bool(call["parameters"]) and not (modules or self._appended or self._named)
        self._check_signature()

    def __call__(self, *values: Any, **keywords: Any) -> dict[str, torch.Tensor]:
        """Integers and masks come back in float64, which holds them."""
        found = self.results(dict(zip(self._call["names"], values, strict=True)), keywords)
        return {name: each if each.is_floating_point() else each.double() for name, each in found.items()}

    def results(self, given: Mapping[str, Any], keywords: Mapping[str, Any]) -> dict[str, torch.Tensor]:
        call, wide = self._call, given
        given = {**wide, **{name: wide[name].to(getattr(torch, x)) for name, x in call["integers"].items()}}
        device = next(each.device for each in given.values() if isinstance(each, torch.Tensor))
        arguments, named = (self._filled(call[part], given, device) for part in ("positional", "named"))
        containers = _containers(arguments, named)
        held, self.assigned = tensors_held("", containers), {}
        with ExitStack() as stack:
            for tensor, original in self._originals:
                stack.callback(_undo_writes, tensor, tensor._version, original)
            for module in self._modules:
                stack.enter_context(self._holding(module, given, device))
            if dtype := call.get("autocast"):
                stack.enter_context(autocasting(device.type, getattr(torch, dtype)))
            returned = self.function(
                *arguments,
                *(given[name] for name in self._appended),
                **named,
                **{key: given[name] for key, name in self._named.items()},
                **keywords,
            )
        self.assigned |= {n: x for n, x in tensors_held("", containers).items() if x is not held.get(n)}
        for name in call["integers"]:  # it may have changed the narrower copy that it was given
            if given[name] is not wide[name] and not torch.equal(given[name].long(), wide[name]):
                wide[name].copy_(given[name])
        returned = keywords.get("out") if returned is None else returned
        self.opaque = _opaque(returned)
        found = {
            name: torch.as_tensor(each, dtype=torch.float64, device=device)
            if isinstance(each, int | float)
            else each
            for name, each in flat_results(returned, call["names"]).items()
        }
        if self._is_blind:
            _check_reach(list(found.values()), [given[name] for name in call["parameters"]])
        return self._expected(found, returned)

    def _expected(self, found: dict[str, Any], returned: Any) -> dict[str, torch.Tensor]:
        wanted = self._call.get("results")
        if wanted is None or set(found) == set(wanted):
            return found
        if not wanted:  # the reference works in place, and a kernel may return what it likes
            return {}
        raise BadType(
            f"the kernel returns {', '.join(found) or repr(returned)[:60]}, but the reference returns "
            f"{', '.join(wanted)}; wrap one of the two so that they return the same"
        )

    def _filled(self, tree: Sequence[Any], given: Mapping[str, Any], device: torch.device) -> Any:
        kind, content = tree
        if kind in ("tuple", "list"):
            items = [self._filled(each, given, device) for each in content]
            return items if kind == "list" else tuple(items)
        if kind == "dict":
            return {key: self._filled(each, given, device) for key, each in content.items()}
        if kind == "named tuple":
            return self._objects[content[0]](*self._filled(content[1], given, device))
        if kind == "object":  # a copy, since a call may change it, as it does a cache
            found = self._objects[content]
            return found if callable(found) else copy.deepcopy(found)
        if kind == "attributes":
            shell, parts = self._objects[content[0]], self._filled(content[1], given, device)
            return copy.deepcopy(shell, {id(getattr(shell, key)): each for key, each in parts.items()})
        plain: dict[str, Any] = {
            "given": given.get,
            "dtype": functools.partial(getattr, torch),
            "device": lambda _: device,
        }
        return plain[kind](content) if kind in plain else content

    @contextmanager
    def _holding(
        self, root: torch.nn.Module, given: Mapping[str, Any], device: torch.device
    ) -> Iterator[None]:
        """The case's tensors stand in for the module's own, and whatever the call changes is put back."""
        drawn, handed = {id(tensor): given[name] for name, tensor in self._own}, self._handed_to(root)
        attributes, states = _attributes(root), {}
        with _restored(root):
            for module in root.modules():
                module._parameters.update(
                    {k: drawn[id(x)] for k, x in module._parameters.items() if id(x) in drawn}
                )
            for name, table, key in _buffer_slots(root):
                if state := next((x for x in (f"self.{name}", name) if x in self._call["buffers"]), None):
                    table[key] = states[name] = given[state]
                else:
                    table[key] = self._cast(handed.get(name, table[key]), table[key], device)
            yield
            for name, table, key in _buffer_slots(root):
                # One that is replaced by another of a new shape is a cache, and no state.
                if (
                    name in states
                    and table[key] is not states[name]
                    and table[key].shape == states[name].shape
                ):
                    with torch.no_grad():
                        states[name].copy_(table[key])
                elif name not in states and name in handed and _differ(table[key], handed[name]):
                    raise RuntimeError(f"it changed its buffer {name}, which the reference leaves as it is")
            self.assigned |= {n: x for n, x in _attributes(root).items() if x is not attributes.get(n)}

    def _handed_to(self, module: torch.nn.Module) -> dict[str, torch.Tensor]:
        """The reference's buffers that `load_state_dict` would give it."""
        if self._owner is None or module is self._owner:
            return {}
        own, theirs = _buffers(module, only_saved=True), _buffers(self._owner, only_saved=True)
        return {name: x for name, x in theirs.items() if name in own and own[name].shape == x.shape}

    def _cast(self, buffer: torch.Tensor, like: torch.Tensor, device: torch.device) -> torch.Tensor:
        """A copy, cast as the example's tensors were."""
        dtype = self._call["casts"].get(str(like.dtype).removeprefix("torch."))
        return buffer.to(device, getattr(torch, dtype) if dtype else like.dtype, copy=True)

    def replaced_buffers(self) -> list[str]:
        """The kernel's own that differ from the reference's, whose values they are given."""
        states = {name: x for name, x in _buffers(self._owner).items() if name in self._call["buffers"]}
        found = []
        for module in self._modules:
            theirs = states | self._handed_to(module)
            found += [
                name for name, x in _buffers(module).items() if name in theirs and _differ(x, theirs[name])
            ]
        return found

    def _route_parameters(self) -> None:
        """To a function that takes them after the example's arguments, by name or else in order."""
        signature = signature_of(self.function)
        if signature is None:
            return
        taken = list(signature.parameters.values())[len(self._call["positional"][1]) :]
        free = [each for each in taken if each.name not in self._call["named"][1]]
        names = {name.replace(".", "_"): name for name in self._call["parameters"]}
        required = [each for each in free if each.default is each.empty and each.kind in _POSITIONAL]
        if set(names) <= {each.name for each in free}:
            self._named = names
        elif len(required) == len(names) and not self._call["named"][1]:
            self._appended = list(names.values())

    def _check_signature(self) -> None:
        signature, call = signature_of(self.function), self._call
        count, keys = len(call["positional"][1]) + len(self._appended), [*call["named"][1], *self._named]
        out = signature.parameters.get("out") if signature else None
        if out and out.default is out.empty and "out" not in call["names"]:  # it needs a buffer in every call
            rest = inspect.Parameter("values", out.VAR_POSITIONAL)
            self.__signature__ = inspect.Signature([rest, out.replace(kind=out.KEYWORD_ONLY)])
        try:
            if signature and "out" not in signature.parameters:
                signature.bind(*[None] * count, **dict.fromkeys(keys))
        except TypeError as error:
            raise BadType(
                f"a function of {signature} cannot be called with the example's arguments ({error}); "
                "the kernel is called as the reference is, so wrap one of the two"
            ) from None


def _containers(arguments: Sequence[Any], named: Mapping[str, Any]) -> dict[str, Any]:
    """The arguments in which a call could put one tensor in another's place."""
    every = {f"arguments[{at}]": each for at, each in enumerate(arguments)} | dict(named)
    return {name: each for name, each in every.items() if not torch.is_tensor(each)}


@contextmanager
def autocasting(device: str, dtype: torch.dtype | None) -> Iterator[None]:
    """Unlike torch.autocast, it leaves alone the cache of casts, which every thread shares and locks."""

    def switch(is_on: bool, to: torch.dtype, caches: bool) -> None:
        torch.set_autocast_enabled(device, is_on)
        torch.set_autocast_dtype(device, to)
        torch.set_autocast_cache_enabled(caches)

    before = (
        torch.is_autocast_enabled(device),
        torch.get_autocast_dtype(device),
        torch.is_autocast_cache_enabled(),
    )
    switch(dtype is not None, dtype or before[1], False)
    try:
        yield
    finally:
        switch(*before)


@contextmanager
def _restored(root: torch.nn.Module) -> Iterator[None]:
    tables: list[Any] = [x for each in root.modules() for x in (each._parameters, each._buffers, vars(each))]
    before = list(map(dict, tables))
    try:
        yield
    finally:
        for table, entries in zip(tables, before, strict=True):
            table.clear()
            table.update(entries)


def _undo_writes(tensor: torch.Tensor, version: int, original: torch.Tensor) -> None:
    if tensor._version != version:
        tensor.data = original.clone()


def _buffer_slots(root: torch.nn.Module) -> list[tuple[str, Any, str]]:
    """Each buffer's name, the table that holds it, and its key there."""
    return [
        (_joined(path, key), module._buffers, key)
        for path, module in root.named_modules()
        for key, buffer in module._buffers.items()
        if buffer is not None
    ]


def _buffers(root: torch.nn.Module | None, only_saved: bool = False) -> dict[str, torch.Tensor]:
    return {
        _joined(path, key): buffer
        for path, module in (root.named_modules() if root is not None else ())
        for key, buffer in module.named_buffers(recurse=False)
        if not (only_saved and key in module._non_persistent_buffers_set)
    }


def _attributes(root: torch.nn.Module) -> dict[str, torch.Tensor]:
    """The tensors that are neither parameters nor buffers."""
    named = root.named_modules()
    return {_joined(path, k): x for path, each in named for k, x in vars(each).items() if torch.is_tensor(x)}


def _joined(path: str, key: str) -> str:
    return f"{path}.{key}".replace(_COMPILED, "").lstrip(".")


def _differ(own: torch.Tensor, theirs: torch.Tensor) -> bool:
    """In their values. A cache that has grown does not count."""
    return own.shape == theirs.shape and bool(
        ((own != theirs.to(own.device, own.dtype)) & (own == own)).any()
    )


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


def signature_of(function: Any) -> inspect.Signature | None:
    function = inspect.unwrap(function, stop=lambda each: isinstance(each, torch.nn.Module))
    try:
        return inspect.signature(
            function.forward if isinstance(function, torch.nn.Module) else function, **_UNEVALUATED
        )
    except (TypeError, ValueError):
        return None


def flat_results(returned: Any, taken: Sequence[str]) -> dict[str, Any]:
    """One tensor is `output`, and those of a tuple `output.0` and so on. A dict's have their keys."""

    def free(name: str) -> str:
        return (
            free(name + "_")
            if name in taken or f"grad_{name}" in taken or (name[5:] in taken and name.startswith("grad_"))
            else name
        )

    return {
        free(n): each for n, each in _leaves(returned).items() if isinstance(each, torch.Tensor | int | float)
    }


def _leaves(returned: Any) -> dict[str, Any]:
    return flat("" if isinstance(returned, Mapping) else "output", returned)


def _opaque(returned: Any) -> list[str]:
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


def flat(name: str, value: Any) -> dict[str, Any]:
    if dataclasses.is_dataclass(value) and not isinstance(value, type | Mapping):
        value = {each.name: getattr(value, each.name) for each in dataclasses.fields(value)}
    if not isinstance(value, list | tuple | Mapping):
        return {name: value}
    items = value.items() if isinstance(value, Mapping) else enumerate(value)
    return {key: leaf for at, each in items for key, leaf in flat(f"{name}.{at}".lstrip("."), each).items()}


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


def _first_match(
    modules: Sequence[torch.nn.Module], shapes: Mapping[str, Sequence[int]]
) -> list[tuple[str, Any]]:
    errors = []
    for module in modules:
        try:
            return _matched(module, shapes)
        except BadType as error:
            errors.append(error)
    raise errors[0]


def _matched(module: torch.nn.Module, shapes: Mapping[str, Sequence[int]]) -> list[tuple[str, Any]]:
    """The module's parameters, each with the reference's of the same name, or else the next in order."""
    own = {name.replace(_COMPILED, ""): each for name, each in module.named_parameters()}
    names = {name.removeprefix("self."): name for name in shapes}
    rest = iter(each for name, each in own.items() if name not in names)
    pairs = [(name, own[plain] if plain in own else next(rest, None)) for plain, name in names.items()]
    if len(own) != len(shapes) or any(
        each is None or list(each.shape) != list(shapes[n]) for n, each in pairs
    ):
        mine, theirs = (
            ", ".join(f"{name} {tuple(shape)}" for name, shape in each)
            for each in ([(name, x.shape) for name, x in own.items()], shapes.items())
        )
        raise BadType(
            f"the kernel's parameters ({mine}) do not match the reference's ({theirs}), by name or by order; "
            f"pass as the kernel a function that takes the reference's after its other arguments. {_FREEZING}"
        )
    return pairs


def _check_reach(results: Sequence[torch.Tensor], parameters: Sequence[torch.Tensor]) -> None:
    """A function that names no module may still call the reference's, but not one with weights of its own."""
    wanted, seen = {id(each) for each in parameters if each.requires_grad}, set()
    nodes = [each.grad_fn for each in results if each.grad_fn is not None]
    if len(wanted) < len(parameters) or not nodes:
        return
    while nodes:
        node: Any = nodes.pop()
        if id(getattr(node, "variable", None)) in wanted:
            return
        seen.add(node)
        nodes += [each for each, _ in node.next_functions if each is not None and each not in seen]
    raise BadType(
        "the reference's parameters cannot be given to this kernel; pass a module, or a function that takes "
        f"them after its other arguments. {_FREEZING}"
    )
