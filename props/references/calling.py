"""Calling a reference, or a kernel in its place, on a case's flat list of tensors and options.

A script from `ulpcheck repro` holds this file and those that it imports, so they need only torch.
"""

import copy
import inspect
from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager, nullcontext
from dataclasses import replace
from typing import Any

import torch

from ulpcheck.errors import BadType
from ulpcheck.props.cases.call_spec import OF_A_MODULE, CallSpec
from ulpcheck.props.references.modules import (
    FREEZING,
    attributes_of,
    buffer_slots,
    buffers_of,
    differ,
    like_parameter,
    matched,
    modules_of,
    restored,
    signature_of,
    undo_writes,
    values_restored,
)
from ulpcheck.props.references.steps import START, Steps
from ulpcheck.props.references.trees import flat_results, opaque_results, tensors_held


class Called:
    """`objects` are the arguments that are no plain data, and `owner` the reference if it is a module."""

    def __init__(self, function: Any, call: CallSpec, objects: Sequence[Any] = (), owner: Any = None) -> None:
        self.function = Steps(function) if START in call.options else function
        self._call, self._objects, self._owner = call, objects, owner
        modules = modules_of(self.function)
        self._modules = modules if owner is None or owner in modules else [*modules, owner]
        self.opaque: list[str] = []  # the last call's results that hold tensors, and are of no known kind
        self.assigned: dict[str, torch.Tensor] = {}  # and the attributes and entries that it set
        self._changed: set[str] = set()  # the attributes that it set or wrote to
        self._versions: dict[int, int] | None = None  # of the attributes before the first call, by their ids
        self._kept: ExitStack | None = None
        attributes = [
            x for each in self._modules for x in attributes_of(each).values() if not x.is_inference()
        ]
        self._originals = [(each, each.detach().clone()) for each in attributes]
        names = {} if owner is None else matched([owner], call.parameters)
        others = [each for each in modules if each is not owner and list(each.parameters())]
        if call.parameters and others:
            names |= matched(others, call.parameters)
        elif call.parameters and owner not in modules:
            self._call = _with_parameters(call, signature_of(self.function))
        tables = [module._parameters for root in self._modules for module in root.modules()]
        self._slots = [(t, key, names[id(x)], x) for t in tables for key, x in t.items() if id(x) in names]
        self._is_blind = bool(call.parameters) and not modules and self._call is call
        self._check_signature()

    def __call__(self, *values: Any, **keywords: Any) -> dict[str, torch.Tensor]:
        """As a kernel. Integers and masks come back in float64, which holds them."""
        found = self.results(dict(zip(self._call.names, values, strict=True)), keywords)
        found = {name: each if each.is_floating_point() else each.double() for name, each in found.items()}
        # An attribute that it leaves alone or keeps in another dtype only shares a name with the other's.
        for name, dtype in self._call.assigned.items():
            is_alike = name in self._changed and found[name].dtype == getattr(torch, dtype)
            if name.startswith(OF_A_MODULE) and not is_alike:
                found.pop(name, None)
        return found

    @property
    def has_modules(self) -> bool:
        return bool(self._modules)

    def keeping_state(self) -> ExitStack:
        """Until it is closed, each call and backward pass finds the modules as the last one left them."""
        self._kept = ExitStack()
        self._kept.callback(setattr, self, "_kept", None)
        return self._kept

    def holding(self, given: Mapping[str, Any]) -> ExitStack:
        """Until it is closed the modules have that call's tensors, for a backward pass that recomputes."""
        self._hold(given, next(iter(given.values())).device, kept := self.keeping_state())
        return kept

    @contextmanager
    def restoring(self) -> Iterator[None]:
        """Undoes what is done to the modules outside any call too, as by a backward pass."""
        with ExitStack() as stack:
            for module in self._modules:
                stack.enter_context(values_restored(module))
                stack.enter_context(restored(module))
            yield

    def results(self, given: Mapping[str, Any], keywords: Mapping[str, Any]) -> dict[str, torch.Tensor]:
        with nullcontext(self._kept) if self._kept else self.keeping_state() as kept:
            return self._results(given, keywords, kept)

    def _results(
        self, wide: Mapping[str, Any], keywords: Mapping[str, Any], kept: ExitStack
    ) -> dict[str, torch.Tensor]:
        call = self._call
        given = {**wide, **{name: wide[name].to(getattr(torch, x)) for name, x in call.integers.items()}}
        for name in call.integers:
            kept.callback(_widen, given[name], given[name].clone(), wide[name])
        device = next(each.device for each in given.values() if isinstance(each, torch.Tensor))
        arguments, named = (self._filled(each, given, device) for each in (call.positional, call.named))
        containers = _containers(arguments, named)
        held = tensors_held("", containers)
        self._hold(given, device, kept)
        with autocasting(device.type, getattr(torch, call.autocast)) if call.autocast else nullcontext():
            returned = self.function(*arguments, **named, **keywords)
        state = self._state(held, tensors_held("", containers), given)
        returned = keywords.get("out") if returned is None else returned
        self.opaque = opaque_results(returned)
        found = flat_results(returned, call.names)
        for name in [name for name, each in found.items() if not torch.is_tensor(each)]:
            found[name] = torch.as_tensor(found[name], dtype=torch.float64, device=device)
        if self._is_blind:
            _check_reach(list(found.values()), [given[name] for name in call.parameters])
        if call.results and set(found) != set(call.results):
            raise BadType(
                f"the kernel returns {', '.join(found) or repr(returned)[:60]}, but the reference returns "
                f"{', '.join(call.results)}; wrap one of the two so that they return the same"
            )
        # Beside a reference that only works in place, a kernel may return what it likes.
        return state if call.results == [] else found | state

    def _filled(self, tree: Sequence[Any], given: Mapping[str, Any], device: torch.device) -> Any:
        kind, content = tree
        if kind in ("tuple", "list"):
            items = [self._filled(each, given, device) for each in content]
            return items if kind == "list" else tuple(items)
        if kind == "dict":
            return {key: self._filled(each, given, device) for key, each in content.items()}
        if kind == "complex":
            return torch.complex(*self._filled(content, given, device).unbind(-1))
        if kind == "named tuple":
            return self._objects[content[0]](*self._filled(content[1], given, device))
        if kind == "object":  # a copy, since a call may change it, as it does a cache
            found = self._objects[content]
            return found if callable(found) else copy.deepcopy(found)
        if kind == "attributes":
            shell, parts = self._objects[content[0]], self._filled(content[1], given, device)
            return copy.deepcopy(shell, {id(getattr(shell, key)): each for key, each in parts.items()})
        if kind == "dtype":
            return getattr(torch, content)
        return given.get(content) if kind == "given" else device if kind == "device" else content

    def _hold(self, given: Mapping[str, Any], device: torch.device, kept: ExitStack) -> None:
        """Whatever the calls change in the modules is put back when `kept` closes."""
        if self._versions is None:
            for tensor, original in self._originals:
                kept.callback(undo_writes, tensor, tensor._version, original)
            for module in self._modules:
                kept.enter_context(self._holding(module, given, device))
            self._versions = {
                id(x): _version_of(x) for each in self._modules for x in attributes_of(each).values()
            }
            kept.callback(setattr, self, "_versions", None)
        for table, key, name, own in self._slots:
            table[key] = like_parameter(own, given[name])

    def _state(
        self, before: Mapping[str, torch.Tensor], after: Mapping[str, torch.Tensor], given: Mapping[str, Any]
    ) -> dict[str, torch.Tensor]:
        """Copies of the attributes and the arguments' entries that are judged, by their names as results."""
        self.assigned = {path: x for path, x in after.items() if x is not before.get(path)}
        found, self._changed = {entry_name(path): x for path, x in after.items()}, set()
        inputs, versions = set(map(id, given.values())), self._versions or {}
        for module in self._modules:
            for path, tensor in attributes_of(module).items():
                if id(tensor) not in versions and id(tensor) not in inputs:
                    self.assigned[OF_A_MODULE + path] = tensor
                if versions.get(id(tensor)) != _version_of(tensor):
                    self._changed.add(OF_A_MODULE + path)
                    found[OF_A_MODULE + path] = tensor
                found.setdefault(OF_A_MODULE + path, tensor)
        return {name: found[name].clone() for name in self._call.assigned if name in found}

    @contextmanager
    def _holding(
        self, root: torch.nn.Module, given: Mapping[str, Any], device: torch.device
    ) -> Iterator[None]:
        """The case's buffers stand in for the module's own."""
        handed, states = self._handed_to(root), {}
        with restored(root):
            for name, table, key in buffer_slots(root):
                if state := next((x for x in (f"self.{name}", name) if x in self._call.buffers), None):
                    table[key] = states[name] = given[state]
                else:
                    table[key] = self._cast(handed.get(name, table[key]), table[key], device)
            yield
            for name, table, key in buffer_slots(root):
                # One that is replaced by another of a new shape is a cache, and no state.
                if (
                    name in states
                    and table[key] is not states[name]
                    and table[key].shape == states[name].shape
                ):
                    with torch.no_grad():
                        states[name].copy_(table[key])
                elif name not in states and name in handed and differ(table[key], handed[name]):
                    raise RuntimeError(f"it changed its buffer {name}, which the reference leaves as it is")

    def _handed_to(self, module: torch.nn.Module) -> dict[str, torch.Tensor]:
        """The reference's buffers that `load_state_dict` would give it."""
        if self._owner is None or module is self._owner:
            return {}
        own, theirs = buffers_of(module, only_saved=True), buffers_of(self._owner, only_saved=True)
        return {name: x for name, x in theirs.items() if name in own and own[name].shape == x.shape}

    def _cast(self, buffer: torch.Tensor, like: torch.Tensor, device: torch.device) -> torch.Tensor:
        """A copy, cast as the example's tensors were."""
        dtype = self._call.casts.get(str(like.dtype).removeprefix("torch."))
        return buffer.to(device, getattr(torch, dtype) if dtype else like.dtype, copy=True)

    def replaced_buffers(self) -> list[str]:
        """The kernel's own that differ from the reference's, whose values they are given."""
        states = {name: x for name, x in buffers_of(self._owner).items() if name in self._call.buffers}
        found = []
        for module in self._modules:
            theirs = states | self._handed_to(module)
            found += [
                name for name, x in buffers_of(module).items() if name in theirs and differ(x, theirs[name])
            ]
        return found

    def _check_signature(self) -> None:
        signature, call = signature_of(self.function), self._call
        out = signature.parameters.get("out")
        if out and out.default is out.empty and "out" not in call.names:  # it needs a buffer in every call
            rest = inspect.Parameter("values", out.VAR_POSITIONAL)
            self.__signature__ = inspect.Signature([rest, out.replace(kind=out.KEYWORD_ONLY)])
        try:
            if out is None:
                signature.bind(*call.positional[1], **call.named[1])
        except TypeError as error:
            raise BadType(
                f"a function of {signature} cannot be called with the example's arguments ({error}); "
                "the kernel is called as the reference is, so wrap one of the two"
            ) from None


def _with_parameters(call: CallSpec, signature: inspect.Signature) -> CallSpec:
    """For a function that takes them after the example's arguments, by name or else in order."""
    positional, named = call.positional[1], call.named[1]
    free = [x for x in list(signature.parameters.values())[len(positional) :] if x.name not in named]
    trees = {name.replace(".", "_"): ["given", name] for name in call.parameters}
    if trees.keys() <= {each.name for each in free}:
        return replace(call, named=["dict", named | trees])
    required = [
        each for each in free if each.default is each.empty and each.kind <= each.POSITIONAL_OR_KEYWORD
    ]
    is_in_order = len(required) == len(trees) and not named
    return replace(call, positional=["tuple", [*positional, *trees.values()]]) if is_in_order else call


def entry_name(path: str) -> str:
    """As a result, of a tensor that a call puts in one of its arguments."""
    return "new." + path.replace("[", ".").replace("]", "")


def _version_of(tensor: torch.Tensor) -> int:
    return 0 if tensor.is_inference() else tensor._version


def _widen(narrow: torch.Tensor, before: torch.Tensor, wide: torch.Tensor) -> None:
    """A call may have changed the narrower copy that it was given."""
    if narrow is not wide and not torch.equal(narrow, before):
        wide.copy_(narrow)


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
        f"them after its other arguments. {FREEZING}"
    )
