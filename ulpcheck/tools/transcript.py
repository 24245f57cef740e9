"""A call of torch's kernel as lines of plain torch, written down by watching it run."""

import inspect
from collections.abc import Mapping
from typing import Any

import torch
from torch.overrides import TorchFunctionMode, resolve_name

from ulpcheck.errors import BadValue
from ulpcheck.props.cases.operator import flattened
from ulpcheck.props.process import internals
from ulpcheck.props.process.torch_state import SWITCHES, current

_HOMES = ("torch.nn.functional", "torch", internals.NATIVE_NN, "torch.Tensor")
_PICKING = [name for name, each in SWITCHES.items() if each.picks_kernel]


class Transcript(TorchFunctionMode):
    """In its `with` block, each call that makes or changes a tensor adds a line. `names` are variables."""

    def __init__(self, names: Mapping[str, torch.Tensor]) -> None:
        super().__init__()
        self.lines: list[str] = []
        self.switches: list[str] = []  # those in force at the last call, but for any that are simply on
        self.has_raised = False  # which is then what the last line does
        self._names = {id(tensor): name for name, tensor in names.items()}
        self._alive = list(names.values())  # so that no id is used twice

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        try:
            result = function(*args, **kwargs or {})
        except Exception:
            self.has_raised = True
            self._add(self._call(function, args, kwargs or {}), None, [])
            raise
        made = list(flattened({"": result}).values())
        is_made = bool(made) and all(isinstance(each, torch.Tensor) for each in made)
        is_in_place = result is None and function.__name__.endswith("_") and function.__name__ != "__get__"
        if is_made or is_in_place:
            self._add(self._call(function, args, kwargs or {}), result, made)
        return result

    def source(self, value: Any) -> str:
        if isinstance(value, torch.Tensor):
            if id(value) not in self._names:
                raise BadValue("the kernel uses a tensor that a script could not make; pass --kernel")
            return self._names[id(value)]
        if isinstance(value, Mapping):
            return f"{{{', '.join(f'{key!r}: {self.source(each)}' for key, each in value.items())}}}"
        if isinstance(value, list | tuple):
            items = ", ".join(map(self.source, value))
            return f"[{items}]" if isinstance(value, list) else f"({items}{',' if len(value) == 1 else ''})"
        return "device" if isinstance(value, torch.device) else repr(value)

    def _add(self, call: str, result: Any, made: list[torch.Tensor]) -> None:
        values = current(_PICKING).items()
        self.switches = [SWITCHES[name].line.format(value) for name, value in values if value is not True]
        if any(id(each) not in self._names for each in made):
            for each in made:
                self._names.setdefault(id(each), f"t{len(self._alive)}")
                self._alive.append(each)
            call = f"{self.source(result)} = {call}"
        self.lines.append(call)

    def _call(self, function: Any, args: Any, kwargs: Mapping[str, Any]) -> str:
        name, defaults = _public_name(function), _defaults(function)
        kwargs = {key: each for key, each in kwargs.items() if each is not defaults.get(key, ...)}
        words = [*map(self.source, args), *(f"{key}={self.source(each)}" for key, each in kwargs.items())]
        if not name.startswith("torch.Tensor."):
            return f"{name}({', '.join(words)})"
        method = name.removeprefix("torch.Tensor")
        return words[0] + (
            method[:-8] if method.endswith(".__get__") else f"{method}({', '.join(words[1:])})"
        )


def _defaults(function: Any) -> dict[str, Any]:
    """torch.nn.functional passes every one of its keywords on, which would bury those that matter."""
    parameters = inspect.signature(function).parameters if inspect.isfunction(function) else {}
    return {name: each.default for name, each in parameters.items()}


def _public_name(function: Any) -> str:
    for home in _HOMES:
        owner: Any = torch
        for part in [*home.split(".")[1:], function.__name__]:
            owner = getattr(owner, part, None)
        if owner is function:
            return f"{home}.{function.__name__}"
    if name := resolve_name(function):
        return str(name).replace("aten.", "torch.ops.aten.", name.startswith("aten."))
    raise BadValue(f"the kernel calls {function.__name__}, which a script could not name; pass --kernel")
