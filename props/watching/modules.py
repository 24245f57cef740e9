"""The modules that have references: meeting each of their calls, and the account of which were judged."""

import functools
import inspect
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack
from typing import Any
from unittest.mock import patch

import torch
from torch.nn import Module

from ulpcheck.props.verdicts.account import Account
from ulpcheck.props.watching.module_calls import ModuleCall
from ulpcheck.props.watching.places import FORWARD
from ulpcheck.props.watching.sampling import Sampler
from ulpcheck.props.watching.watcher import Watcher

ELEMENTS, OPERATIONS = 2**18, 2**24  # of one result's sample


class Kernels:
    """It wraps `forward` itself, since hooks would miss a call of that by name."""

    def __init__(self, watcher: Watcher, given: Mapping[type, Callable[..., Any]], undo: ExitStack) -> None:
        self._watcher, self._references, self._undo = watcher, given, undo
        self._sampler = Sampler(ELEMENTS, OPERATIONS)
        self._accounts: defaultdict[Module, Account] = defaultdict(Account)  # of those that were called
        self._open: list[Module] = []
        self._has_ended = False
        # Until its backward begins only autograd's graph holds a call, so that the two are freed together.
        self._in_backward: dict[ModuleCall, None] = {}
        kinds = {
            each for key in given for each in _with_subclasses(key) if each is key or "forward" in vars(each)
        }
        for kind, forward in {kind: inspect.getattr_static(kind, "forward") for kind in kinds}.items():
            if inspect.isfunction(forward):
                undo.enter_context(patch.object(kind, "forward", self._wrapped(forward)))
        undo.callback(self._give_up)

    def attach(self, module: Module) -> None:
        """One may have been given a `forward` of its own, as libraries do to patch in their kernels."""
        if self._key(module) and (own := vars(module).get("forward")):

            def call(module: Module, own: Callable[..., Any], /, *arguments: Any, **keywords: Any) -> Any:
                return self._called(module, own, arguments, keywords)

            # A deep copy of the module copies a partial's arguments, and would share a closure's.
            self._undo.enter_context(patch.object(module, "forward", functools.partial(call, module, own)))

    def _key(self, module: Module) -> type | None:
        return next((each for each in type(module).__mro__ if each in self._references), None)

    def _wrapped(self, forward: Callable[..., Any]) -> Callable[..., Any]:
        @functools.wraps(forward)
        def wrapper(module: Module, /, *arguments: Any, **keywords: Any) -> Any:
            return self._called(module, functools.partial(forward, module), arguments, keywords)

        return wrapper

    def _called(self, module: Module, forward: Callable[..., Any], arguments: Any, keywords: Any) -> Any:
        if (
            torch.compiler.is_compiling()
            or self._has_ended
            or self._watcher.is_judging()
            or module in self._open
        ):
            return forward(*arguments, **keywords)
        watcher, name, key, call = self._watcher, type(module).__name__, self._key(module), None
        assert key is not None
        place = watcher.places.here()._replace(
            module=watcher.places.paths.get(module, name), direction=FORWARD
        )
        account = self._accounts[module]
        with watcher.noting(place, name, is_needed=True):
            reference = functools.partial(self._references[key], module)
            shared = watcher, self._sampler, self._undo, self._in_backward
            call = ModuleCall(*shared, account, place, reference, arguments, keywords)
        self._open.append(module)
        watcher.is_within_a_kernel = True
        try:
            returned = forward(*arguments, **keywords)
        finally:
            self._open.pop()
            watcher.is_within_a_kernel = bool(self._open)
        if call:
            with watcher.noting(place, name, is_needed=True):
                returned = call.end_forward(returned)
        return returned

    def _give_up(self) -> None:
        """Backward may have had no need of some of the nodes, as with torch.autograd.grad."""
        self._has_ended = True
        for call in list(self._in_backward):
            call.end_backward()

    def doubts(self) -> Iterator[str]:
        """Why the step is no pass, though nothing failed."""
        used, compiled = set(map(self._key, self._accounts)), self._compiled()
        for module in self._unseen():
            if module in compiled or self._key(module) not in used:
                yield f"{self._label(module)} was not judged: it was not called, or only inside compiled code"
        if self._references and not used:
            yield "no module was called that has a reference, so none of references= was used"
        for module, account in self._accounts.items():
            if account.results and account.doubt:
                yield f"{self._label(module)}: {account.doubt}"

    def warnings(self) -> Iterator[str]:
        matched = set(map(self._key, [*self._watcher.places.paths, *self._accounts]))
        for key in [each for each in self._references if each not in matched]:
            yield f"no module is a {key.__name__}, so its reference was not used"
        for module in self._unseen():
            yield f"{self._label(module)} was not called, so its reference was not used for it"
        for module, account in self._accounts.items():
            yield from (f"{self._label(module)}: {each}" for each in account.warnings)
        if self._compiled():
            yield "compiled code is judged only if it is inside a module that is in references="

    def _unseen(self) -> list[Module]:
        """But for those whose work a fused parent does, which is judged."""
        covered = {each for module in self._accounts for each in module.modules()}
        hidden = self._compiled()
        matching = filter(self._key, self._watcher.places.paths)
        return [x for x in matching if x not in self._accounts and (x in hidden or x not in covered)]

    def _compiled(self) -> set[Module]:
        return {x for each in self._watcher.places.paths if _is_compiled(each) for x in each.modules()}

    def _label(self, module: Module) -> str:
        path = self._watcher.places.paths.get(module)
        return f"{type(module).__name__} in {path}" if path else type(module).__name__


def _with_subclasses(kind: type[Module]) -> Iterator[type[Module]]:
    yield kind
    for each in kind.__subclasses__():
        yield from _with_subclasses(each)


def _is_compiled(module: Module) -> bool:
    return hasattr(module, "get_compiler_config") or vars(module).get("_compiled_call_impl") is not None
