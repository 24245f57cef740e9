"""Calling a reference, or a kernel in its place, on a case's flat list of tensors and options.

A script from `ulpcheck repro` holds this file and those that it imports, so they need only torch.
"""

import copy
import inspect
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, nullcontext
from dataclasses import replace
from functools import partial
from typing import Any

import torch

from ulpcheck.errors import BadType
from ulpcheck.props.cases.call_spec import OF_A_MODULE, CallSpec
from ulpcheck.props.kernel.introspection import leaves_behind, signature_of
from ulpcheck.props.kernel.modules import FREEZING, Modules, attributes_of, version_of
from ulpcheck.props.references.steps import START, Steps
from ulpcheck.props.references.trees import flat_results, opaque_results, tensors_held

Tensors = dict[str, torch.Tensor]


class Called(Modules):
    """`objects` are the arguments that are no plain data, and `owner` the reference if it is a module."""

    def __init__(self, function: Any, call: CallSpec, objects: Sequence[Any] = (), owner: Any = None) -> None:
        self.function, self._objects = Steps(function) if START in call.options else function, objects
        super().__init__(self.function, call, owner)
        if call.parameters and not self._takes_parameters:
            self._call = _with_parameters(call, signature_of(self.function))
        self._is_blind = bool(call.parameters) and not self._named and self._call is call
        self.opaque: list[str] = []  # the last call's results that hold tensors, and are of no known kind
        self.assigned: Tensors = {}  # and the attributes and entries that it set
        self._check_signature()

    def __call__(self, *values: Any, **keywords: Any) -> Tensors:
        """As a kernel. Integers and masks come back in float64, which holds them."""
        found = self.results(dict(zip(self._call.names, values, strict=True)), keywords)
        found = {name: each if each.is_floating_point() else each.double() for name, each in found.items()}
        # An attribute that it leaves alone or keeps in another dtype only shares a name with the other's.
        for name, dtype in self._call.assigned.items():
            is_alike = name in self._changed and found[name].dtype == getattr(torch, dtype)
            if name.startswith(OF_A_MODULE) and not is_alike:
                found.pop(name, None)
        return found

    def results(self, wide: Mapping[str, Any], keywords: Mapping[str, Any]) -> Tensors:
        call = self._call
        given = {**wide, **{name: wide[name].to(getattr(torch, x)) for name, x in call.integers.items()}}
        device = next(each.device for each in given.values() if torch.is_tensor(each))
        arguments, named = (self._filled(each, given, device) for each in (call.positional, call.named))
        entries = partial(tensors_held, "new", {"arguments": arguments, **named})
        with nullcontext(self._kept) if self._kept else self.keeping_state() as kept:
            for name in call.integers:
                kept.callback(_widen, given[name], given[name].clone(), wide[name])
            self.holding(given)
            before = entries()
            with autocasting(device.type, getattr(torch, call.autocast)) if call.autocast else nullcontext():
                returned = self.function(*arguments, **named, **keywords)
            state = self._state(before, entries(), given)
            returned = keywords.get("out") if returned is None else returned
            return self._named_results(returned, given, device) | state

    def _state(self, before: Tensors, after: Tensors, given: Tensors) -> Tensors:
        """Copies of the attributes and the arguments' entries that are judged, by their names as results."""
        attributes, known = attributes_of(self._modules), {*self._versions, *map(id, given.values())}
        changed = {name: x for name, x in attributes if self._versions.get(id(x)) != version_of(x)}
        self.assigned = {name: x for name, x in after.items() if x is not before.get(name)}
        self.assigned |= {name: x for name, x in changed.items() if id(x) not in known}
        self._changed, found = set(changed), after | dict(attributes) | changed
        return {name: found[name].clone() for name in self._call.assigned if name in found}

    def _named_results(self, returned: Any, given: Tensors, device: torch.device) -> Tensors:
        call, self.opaque = self._call, opaque_results(returned)
        found = flat_results(returned, call.names)
        for name, each in found.items():
            if not torch.is_tensor(each):
                found[name] = torch.as_tensor(each, dtype=torch.float64, device=device)
            elif id(each) in self._versions:  # an attribute, which is about to get its old values back
                found[name] = each.view_as(each)
        # A function that names no module may still call the reference's, but not one with weights of its own.
        if self._is_blind and all(given[name].requires_grad for name in call.parameters):
            reached = set(map(id, leaves_behind(found.values())))
            if reached and not any(id(given[name]) in reached for name in call.parameters):
                raise BadType(
                    "the reference's parameters cannot be given to this kernel; pass a module, or a function "
                    f"that takes them after its other arguments. {FREEZING}"
                )
        if call.results and set(found) != set(call.results):
            raise BadType(
                f"the kernel returns {', '.join(found) or repr(returned)[:60]}, but the reference returns "
                f"{', '.join(call.results)}; wrap one of the two so that they return the same"
            )
        # Beside a reference that only works in place, a kernel may return what it likes.
        return {} if call.results == [] else found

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
    required = [x for x in free if x.default is x.empty and x.kind <= x.POSITIONAL_OR_KEYWORD]
    is_in_order = len(required) == len(trees) and not named
    return replace(call, positional=["tuple", [*positional, *trees.values()]]) if is_in_order else call


def _widen(narrow: torch.Tensor, before: torch.Tensor, wide: torch.Tensor) -> None:
    """A call may have changed the narrower copy that it was given."""
    if narrow is not wide and not torch.equal(narrow, before):
        wide.copy_(narrow)


@contextmanager
def autocasting(device: str, dtype: torch.dtype | None) -> Iterator[None]:
    """Unlike torch.autocast, it leaves alone the cache of casts, which every thread shares and locks."""

    def switch(is_on: bool, to: torch.dtype, caches: bool) -> None:
        torch.set_autocast_enabled(device, is_on)
        torch.set_autocast_dtype(device, to)
        torch.set_autocast_cache_enabled(caches)

    was_on, former = torch.is_autocast_enabled(device), torch.get_autocast_dtype(device)
    before = was_on, former, torch.is_autocast_cache_enabled()
    switch(dtype is not None, dtype or former, False)
    try:
        yield
    finally:
        switch(*before)
