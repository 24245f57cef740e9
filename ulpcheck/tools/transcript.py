"""A call of torch's kernel as lines of plain torch, written down by watching it run."""

import inspect
import pkgutil
from collections.abc import Mapping
from typing import Any

import torch
from torch.overrides import TorchFunctionMode, resolve_name

from ulpcheck.errors import BadValue
from ulpcheck.props.cases.case import Case
from ulpcheck.props.cases.device_arrays import copied
from ulpcheck.props.cases.operator import flattened, grouped
from ulpcheck.props.kernel.signature import Kernel, Unsupported
from ulpcheck.props.process.internals import NATIVE_NN
from ulpcheck.props.process.torch_state import PICKING_KERNELS, current, lines
from ulpcheck.tools.spelling import listed, variable

_HOMES = ("torch.nn.functional", "torch", NATIVE_NN, "torch.Tensor")


def transcribed(case: Case, kernel: Kernel) -> list[str]:
    """Lines that define `kernel`. It is watched on contiguous CPU tensors, so that no fault strikes here."""
    tensors = {name: copied(array, "cpu") for name, array in case.inputs.items()}
    transcript, result = _Transcript(tensors), None
    try:
        with kernel.context(), torch.compiler.set_stance("force_eager"), transcript:
            result = kernel(grouped(tensors) | case.options | case.state_keywords)
    except Unsupported as error:
        raise BadValue(f"torch's kernel does not take this case ({error}); pass --kernel") from None
    except Exception:
        if not transcript.has_raised:
            raise
    named = result if isinstance(result, Mapping) or result is None else {"output": result}
    body = [f"    {line}" for line in [*transcript.lines, f"return {transcript.source(named)}"]]
    switches = lines({name: each for name, each in transcript.switches.items() if each is not True})
    decorator = "@torch.compile(fullgraph=True, dynamic=False)" if "compile" in kernel.name else ""
    return [*switches, "", decorator, f"def kernel({listed(tensors)}):", *body, "\n"]


class _Transcript(TorchFunctionMode):
    """In its `with` block, each call that makes or changes a tensor adds a line."""

    def __init__(self, tensors: Mapping[str, torch.Tensor]) -> None:
        super().__init__()
        self.lines: list[str] = []
        self.switches: dict[str, Any] = {}  # as they were at the last line
        self.has_raised = False  # which is then what the last line does
        self._names = {each: variable(name) for name, each in tensors.items()}

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        try:
            result = function(*args, **kwargs or {})
        except Exception:
            self.has_raised = True
            self._add("", function, args, kwargs or {})
            raise
        made = [each for each in flattened({"": result}).values() if isinstance(each, torch.Tensor)]
        is_in_place = result is None and function.__name__.endswith("_") and function.__name__ != "__get__"
        if new := [each for each in made if each not in self._names]:
            self._names |= {each: f"t{number}" for number, each in enumerate(new, len(self._names))}
            self._add(f"{self.source(result)} = ", function, args, kwargs or {})
        elif made or is_in_place:
            self._add("", function, args, kwargs or {})
        return result

    def source(self, value: Any) -> str:
        if isinstance(value, torch.Tensor):
            if value not in self._names:
                raise BadValue("the kernel uses a tensor that a script could not make; pass --kernel")
            return self._names[value]
        if isinstance(value, Mapping):
            return f"{{{', '.join(f'{key!r}: {self.source(each)}' for key, each in value.items())}}}"
        if isinstance(value, list | tuple):
            items = ", ".join(map(self.source, value))
            return f"[{items}]" if isinstance(value, list) else f"({items}{',' if len(value) == 1 else ''})"
        return "device" if isinstance(value, torch.device) else repr(value)

    def _add(self, assignment: str, function: Any, args: Any, kwargs: Mapping[str, Any]) -> None:
        # torch.nn.functional passes every one of its keywords on, which would bury those that matter.
        own = inspect.signature(function).parameters if inspect.isfunction(function) else {}
        given = {key: x for key, x in kwargs.items() if key not in own or x is not own[key].default}
        words = [*map(self.source, args), *(f"{key}={self.source(each)}" for key, each in given.items())]
        name = _public_name(function)
        if name.startswith("torch.Tensor."):
            name = words.pop(0) + name.removeprefix("torch.Tensor")
        call = name.removesuffix(".__get__") if name.endswith(".__get__") else f"{name}({', '.join(words)})"
        self.lines.append(assignment + call)
        self.switches = current(PICKING_KERNELS)


def _public_name(function: Any) -> str:
    name = function.__name__
    for home in _HOMES:
        if getattr(pkgutil.resolve_name(home), name, None) is function:
            return f"{home}.{name}"
    if found := resolve_name(function):
        return f"torch.ops.{found}" if found.startswith("aten.") else str(found)
    raise BadValue(f"the kernel calls {name}, which a script could not name; pass --kernel")
