"""Where a call is made: its module, its direction and its source line, in backward too."""

import itertools
import re
import threading
from collections import ChainMap
from collections.abc import Callable
from contextlib import ExitStack
from typing import Any, NamedTuple

import torch
from torch.nn.modules import module as hooks
from torch.optim import optimizer as steps

from ulpcheck.props.process import internals
from ulpcheck.props.process.places import stack, users_place
from ulpcheck.props.tracing.overloads import tensors_in
from ulpcheck.props.watching.reading import dense, is_judging, local

FORWARD, BACKWARD, OPTIMIZER = "forward", "backward", "optimizer"
_ENGINE = torch.autograd.graph.__file__


class Place(NamedTuple):
    module: str  # its path, or for the optimiser a parameter's
    direction: str
    line: str  # as " (at file.py:12)"
    call: str

    @property
    def site(self) -> str:
        return self.call + self.line


def folded(path: str) -> str:
    """The same for each layer of a stack."""
    return re.sub(r"(?<=\.)\d+(?![^.])", "*", path)


class Places:
    """Without a model, each outermost module is named by its class."""

    def __init__(self) -> None:
        self.paths: dict[torch.nn.Module, str] = {}
        self.weights: dict[int, torch.Tensor] = {}  # the parameters, by storage
        self._names: dict[int, str] = {}  # theirs, by storage; in a step, for their gradients and states too
        self._open: list[str] = []
        self._stepping: str | None = None
        # By the thread that made the node and its number there, since each thread counts for itself.
        self._by_node: ChainMap[tuple[int, int], Place] = ChainMap()
        self._thread = threading.get_ident()

    def follow(
        self, model: torch.nn.Module | None, undo: ExitStack, on_module: Callable[[Any], None]
    ) -> None:
        def guarded(hook: Any) -> Any:
            return lambda *given: None if torch.compiler.is_compiling() or is_judging() else hook(*given)

        self._on_module = on_module
        if model is not None:
            self._adopt(model, "")
        for handle in (
            hooks.register_module_forward_pre_hook(guarded(self._enter)),
            hooks.register_module_forward_hook(guarded(self._leave), always_call=True),
            steps.register_optimizer_step_pre_hook(guarded(self._begin_step)),
            steps.register_optimizer_step_post_hook(guarded(self._end_step)),
        ):
            undo.callback(_with_a_steady_key(handle).remove)

    def here(self, call: str, arguments: Any = ()) -> Place:
        node = internals.running_node()
        line = users_place(itertools.takewhile(lambda frame: frame[0] != _ENGINE, stack()))
        if node is not None and not self._open:
            made, parameter = self._maker_of(node), self.parameter([getattr(node, "variable", None)])
            return Place(parameter or made.module, BACKWARD, line or made.line, call)
        if self._stepping is not None and not self._open and not torch.is_grad_enabled():
            self._stepping = self.parameter(arguments) or self._stepping
            return Place(self._stepping, OPTIMIZER, line, call)
        place = Place(self._open[-1] if self._open else "", FORWARD, line, call)
        self._by_node.setdefault((threading.get_ident(), internals.next_node_number() - 1), place)
        return place

    def _maker_of(self, node: Any) -> Place:
        """A device's thread that calls backward itself, as checkpointing does, runs nodes of its own."""
        number, own = internals.number_of(node), threading.get_ident()
        is_own = (own, number) in self._by_node and any(file == _ENGINE for file, _ in stack())
        return self._by_node.get((own if is_own else self._thread, number), Place("", "", "", ""))

    def parameter(self, arguments: Any) -> str:
        return next((self._names[key] for key in _by_storage(arguments) if key in self._names), "")

    def _adopt(self, root: torch.nn.Module, prefix: str) -> None:
        for path, module in root.named_modules(prefix=prefix):
            if module not in self.paths:
                self.paths[module] = path
                self._on_module(module)
        for path, parameter in root.named_parameters(prefix=prefix):
            for key, each in _by_storage(parameter).items():
                self._names.setdefault(key, path)
                self.weights[key] = each

    def _enter(self, module: torch.nn.Module, _: Any) -> None:
        if module not in self.paths and not self._open:
            self._adopt(module, type(module).__name__)
        self._open.append(self.paths[module] if module in self.paths else self._open[-1])

    def _leave(self, *_: Any) -> None:
        del self._open[-1:]

    def _begin_step(self, optimizer: torch.optim.Optimizer, *_: Any) -> None:
        self._stepping, self._own = "", dict(self._names)
        for each in (x for group in optimizer.param_groups for x in group["params"]):
            self.weights |= _by_storage(each)
            companions = _by_storage([each.grad, optimizer.state.get(each, {})])
            self._names |= dict.fromkeys(companions, self.parameter(each))

    def _end_step(self, *_: Any) -> None:
        self._stepping, self._names = None, self._own
        self._by_node = ChainMap({}, self._by_node.maps[0])  # a graph seldom outlives two steps


def _with_a_steady_key(handle: Any) -> Any:
    """Compiled code is guarded on the keys of global hooks, so new ones would recompile it at every step."""
    key = -len(handle.hooks_dict_ref())
    for table in [each() for each in (handle.hooks_dict_ref, *handle.extra_dict_ref)]:
        if handle.id in table:
            table[key] = table.pop(handle.id)
    handle.id = key
    return handle


def _by_storage(tensors: Any) -> dict[int, torch.Tensor]:
    """Those that torch's calls see, which for a DTensor is its local part."""
    plain = [x for x in map(local, tensors_in(tensors)) if type(x) in (torch.Tensor, torch.nn.Parameter)]
    return {internals.storage_key(each): each for each in dense(plain)}
