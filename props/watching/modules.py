"""The modules that have references: meeting each of their calls, and the account of which were judged."""

import functools
import inspect
import warnings
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack
from typing import Any
from unittest.mock import patch
from weakref import WeakSet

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

    def __init__(
        self,
        watcher: Watcher,
        given: Mapping[type, Callable[..., Any]],
        accounts: defaultdict[Module, Account],
        undo: ExitStack,
    ) -> None:
        self._watcher, self._references, self._undo = watcher, given, undo
        self._sampler = Sampler(ELEMENTS, OPERATIONS)
        self._accounts = accounts  # of those that were called, in this step or an earlier one
        self._open: list[Module] = []
        self._has_ended = False
        # Until its backward begins only autograd's graph holds a call, so that the two are freed together.
        self._calls: WeakSet[ModuleCall] = WeakSet()
        self._in_backward: dict[ModuleCall, None] = {}
        kinds = {
            each for key in given for each in _with_subclasses(key) if each is key or "forward" in vars(each)
        }
        forwards = {kind: inspect.getattr_static(kind, "forward") for kind in kinds}
        self._wrappers = {kind: self._wrapped(x) for kind, x in forwards.items() if inspect.isfunction(x)}
        self._patches = undo.enter_context(ExitStack())
        self._patch()
        undo.callback(self._give_up)

    def _patch(self) -> None:
        for kind, wrapper in self._wrappers.items():
            self._patches.enter_context(patch.object(kind, "forward", wrapper))

    def _unpatched(self, compiled: Callable[..., Any], /, *arguments: Any, **keywords: Any) -> Any:
        """So that the code that runs is the code of an unwatched step, and is not compiled again."""
        self._patches.close()
        try:
            return compiled(*arguments, **keywords)
        finally:
            self._patch()

    def attach(self, module: Module) -> None:
        """One may have a callable of its own: a kernel that a library patched in, or its compiled code."""

        def call(module: Module, own: Callable[..., Any], /, *arguments: Any, **keywords: Any) -> Any:
            is_outermost = is_compiled and not (self._has_ended or torch.compiler.is_compiling())
            forward = functools.partial(self._unpatched, own) if is_outermost else own
            return self._called(module, forward, arguments, keywords)

        if is_compiled := _is_compiled(module):
            self._undo.enter_context(warnings.catch_warnings())
            warnings.filterwarnings("ignore", ".*when there are global hooks on modules")  # they are ours
        attributes, inner = vars(module), module._modules.get("_orig_mod")  # of what torch.compile returns
        original = module if inner is None else inner
        for name in ("forward", "_compiled_call_impl") if self._key(original) else ():
            if own := attributes.get(name):
                # A deep copy of the module copies a partial's arguments, and would share a closure's.
                attributes[name] = functools.partial(call, original, own)
                self._undo.callback(attributes.__setitem__, name, own)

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
            shared = watcher, self._sampler, self._in_backward
            call = ModuleCall(*shared, account, place, reference, arguments, keywords)
            self._calls.add(call)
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
        self._has_ended = True
        for call in [*self._in_backward, *self._calls]:
            call.close()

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
            yield "compiled code is judged only if it is a module that is in references=, or is inside one"

    def _unseen(self) -> list[Module]:
        """But for those whose work a fused parent does, which is judged."""
        covered = {each for module in self._accounts for each in module.modules()}
        hidden = self._compiled()
        matching = filter(self._key, self._watcher.places.paths)
        return [x for x in matching if x not in self._accounts and (x in hidden or x not in covered)]

    def _compiled(self) -> set[Module]:
        """Those inside compiled code that was not judged as a whole."""
        roots = [x._modules.get("_orig_mod", x) for x in self._watcher.places.paths if _is_compiled(x)]
        return {
            x for each in roots if each is not None and each not in self._accounts for x in each.modules()
        }

    def _label(self, module: Module) -> str:
        path = self._watcher.places.paths.get(module)
        return f"{type(module).__name__} in {path}" if path else type(module).__name__


def _with_subclasses(kind: type[Module]) -> Iterator[type[Module]]:
    yield kind
    for each in kind.__subclasses__():
        yield from _with_subclasses(each)


def _is_compiled(module: Module) -> bool:
    return hasattr(module, "get_compiler_config") or vars(module).get("_compiled_call_impl") is not None
