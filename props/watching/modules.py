"""The modules that have references: meeting each of their calls, and the account of which were judged."""

import functools
import inspect
import warnings
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack
from typing import Any
from unittest.mock import patch

import torch
from torch.nn import Module

from ulpcheck.props.watching.module_calls import ModuleCall
from ulpcheck.props.watching.places import FORWARD
from ulpcheck.props.watching.reading import is_judging
from ulpcheck.props.watching.watcher import Watcher

References = Mapping[type[Module], Callable[..., Any]]


class Kernels:
    """It wraps `forward` itself, since hooks would miss a call of that by name."""

    def __init__(self, watcher: Watcher, references: References) -> None:
        self._watcher, self._references, self._accounts = watcher, references, watcher.judge.accounts
        self._has_ended = False  # a copy of a module may keep its wrapper
        kinds = {x for key in references for x in _with_subclasses(key) if x is key or "forward" in vars(x)}
        forwards = {kind: inspect.getattr_static(kind, "forward") for kind in kinds}
        self._wrappers = {kind: self._wrapped(x) for kind, x in forwards.items() if inspect.isfunction(x)}
        self._patches = watcher.undo.enter_context(ExitStack())
        self._patch()
        watcher.undo.callback(setattr, self, "_has_ended", True)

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
            self._watcher.undo.enter_context(warnings.catch_warnings())
            warnings.filterwarnings("ignore", ".*when there are global hooks on modules")  # they are ours
        attributes, original = vars(module), _original(module)
        for name in ("forward", "_compiled_call_impl") if self._key(original) else ():
            if own := attributes.get(name):
                # A deep copy of the module copies a partial's arguments, and would share a closure's.
                attributes[name] = functools.partial(call, original, own)
                self._watcher.undo.callback(attributes.__setitem__, name, own)

    def _key(self, module: Module) -> Any:
        return next((each for each in type(module).__mro__ if each in self._references), None)

    def _wrapped(self, forward: Callable[..., Any]) -> Callable[..., Any]:
        @functools.wraps(forward)
        def wrapper(module: Module, /, *arguments: Any, **keywords: Any) -> Any:
            return self._called(module, functools.partial(forward, module), arguments, keywords)

        return wrapper

    def _called(self, module: Module, forward: Callable[..., Any], arguments: Any, keywords: Any) -> Any:
        watcher, call = self._watcher, None
        if torch.compiler.is_compiling() or self._has_ended or is_judging() or module in watcher.open_kernels:
            return forward(*arguments, **keywords)
        place = watcher.places.here(name := type(module).__name__)
        place = place._replace(module=watcher.places.paths.get(module, name), direction=FORWARD)
        with watcher.noting(place, is_needed=True):
            reference = functools.partial(self._references[self._key(module)], module)
            call = ModuleCall(watcher, place, reference, arguments, keywords)
        watcher.open_kernels.append(module)
        try:
            returned = forward(*arguments, **keywords)
        finally:
            watcher.open_kernels.pop()
        if call:
            with watcher.noting(place, is_needed=True):
                returned = call.end_forward(returned)
        return returned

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
        roots = [_original(each) for each in self._watcher.places.paths if _is_compiled(each)]
        return {each for root in roots if root not in self._accounts for each in root.modules()}

    def _label(self, module: Module) -> str:
        path = self._watcher.places.paths.get(module)
        return f"{type(module).__name__} in {path}" if path else type(module).__name__


def _with_subclasses(kind: type[Module]) -> Iterator[type[Module]]:
    yield kind
    for each in kind.__subclasses__():
        yield from _with_subclasses(each)


def _original(module: Module) -> Module:
    """That which torch.compile was given, if this is what it returned."""
    inner = module._modules.get("_orig_mod")
    return module if inner is None else inner


def _is_compiled(module: Module) -> bool:
    return hasattr(module, "get_compiler_config") or vars(module).get("_compiled_call_impl") is not None
