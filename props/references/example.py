"""An example's arguments, taken apart into named tensors and options, and the `call` that puts them back."""

import copy
import inspect
import math
from collections.abc import Collection, Iterator, Mapping
from dataclasses import dataclass, field, fields, is_dataclass
from typing import Any

import torch

from ulpcheck.errors import BadType
from ulpcheck.props.cases import dtypes
from ulpcheck.props.cases.call_spec import CallSpec
from ulpcheck.props.cases.case import GRADIENT
from ulpcheck.props.references.modules import owner_of, signature_of
from ulpcheck.props.references.trees import tensors_held

_DEEPEST = 32  # attributes within attributes


@dataclass
class Example:
    """Its tensors are the user's own, and are never written to."""

    tensors: dict[str, torch.Tensor] = field(default_factory=dict)
    options: dict[str, Any] = field(default_factory=dict)
    objects: list[Any] = field(default_factory=list)
    call: CallSpec = field(default_factory=lambda: CallSpec([], []))
    shares: bool = False  # a tensor that is passed twice stays one tensor

    @staticmethod
    def of(
        reference: Any,
        arguments: Any,
        more: Mapping[str, Any],
        in_closure: bool = False,
        shares: bool = False,
        replacing: Collection[str] = (),
    ) -> "Example":
        """`more` are arguments by name, some `replacing` its own. `in_closure` is as for `owner_of`."""
        positional, named = _split(reference, arguments)
        found, owner = Example(shares=shares), owner_of(reference, in_closure)
        call = found.call
        call.in_closure = in_closure
        for given in (positional, named):
            given.update({n: x for n, x in more.items() if n in given and n in replacing})
        call.positional = ["tuple", [found._tree(name, each, True) for name, each in positional.items()]]
        extra = {name: each for name, each in more.items() if name not in positional}
        call.named = ["dict", {key: found._tree(key, each, True) for key, each in (extra | named).items()}]
        for name, each in owner.named_parameters() if owner is not None else ():
            name = name.replace("_orig_mod.", "")
            name = f"self.{name}" if name in found.tensors or name in found.options else name
            if isinstance(each, torch.nn.UninitializedParameter):
                raise BadType(f"the reference's {name} has no shape yet; call the module once first")
            found.tensors[name], call.parameters[name] = each, list(each.shape)
        for name, buffer in owner.named_buffers() if owner is not None else ():
            name = name.replace("_orig_mod.", "")
            name = f"self.{name}" if name in found.tensors or name in found.options else name
            if buffer.layout is torch.strided and not buffer.is_complex():
                found.tensors[name] = buffer
                call.buffers.append(name)
        if not any(each.is_floating_point() for each in found.tensors.values()):
            if not in_closure and owner_of(reference, True) is not None:
                return Example.of(reference, arguments, more, True, shares, replacing)
            raise BadType(
                "the example has no floating-point tensor, so nothing is rounded; compare with torch.equal"
            )
        odd = {
            name: dtypes.name_of(x.dtype) for name, x in found.tensors.items() if not x.is_floating_point()
        }
        call.integers = {name: each for name, each in odd.items() if each not in dtypes.USUAL}
        call.device = str(next(iter(found.tensors.values())).device)
        call.options, call.objects = found.options, len(found.objects)
        return found

    def note_autocast(self) -> None:
        """If it is on now, both sides are called under it, in a replay too."""
        device = torch.device(self.call.device).type
        if torch.is_autocast_enabled(device):
            self.call.autocast = dtypes.name_of(torch.get_autocast_dtype(device))

    def _tree(self, name: str, value: Any, is_top: bool = False) -> list[Any]:
        while name.removeprefix(GRADIENT) in self.tensors or GRADIENT + name in self.tensors:
            name += "_"
        if isinstance(value, torch.Tensor):
            if value.layout is not torch.strided or value.is_meta:
                raise BadType(f"the example's {name} must be a dense tensor that holds values")
            if value.is_complex():
                return ["complex", self._tree(name, torch.view_as_real(value.resolve_conj()))]
            if self.shares:
                name = next((earlier for earlier, each in self.tensors.items() if each is value), name)
            self.tensors[name] = value
            return ["given", name]
        if is_top and (type(value) in (bool, int, str) or (type(value) is float and math.isfinite(value))):
            self.options[name] = value
            return ["given", name]
        if value is None or type(value) in (bool, int, float, str):
            return ["value", value]
        if isinstance(value, torch.dtype | torch.device):
            return ["dtype", dtypes.name_of(value)] if isinstance(value, torch.dtype) else ["device", None]
        if isinstance(value, list | tuple):
            kind = "list" if isinstance(value, list) else "tuple"
            items = [kind, [self._tree(f"{name}.{at}", each) for at, each in enumerate(value)]]
            return ["named tuple", [self._kept(type(value)), items]] if hasattr(value, "_fields") else items
        if isinstance(value, dict) and all(isinstance(key, str) for key in value):
            return ["dict", {key: self._tree(f"{name}.{key}", each) for key, each in value.items()}]
        return ["object", self._kept(value)] if callable(value) else self._object(name, value)

    def _object(self, name: str, value: Any) -> list[Any]:
        """A copy without its tensors, which are drawn as any others are."""
        if name.count(".") > _DEEPEST:
            raise BadType(f"the example's {name.partition('.')[0]} holds itself; pass its tensors in a dict")
        slots = [each.name for each in fields(value)] if is_dataclass(value) else []
        attributes = {key: getattr(value, key) for key in [*slots, *getattr(value, "__dict__", ())]}
        parts = {key: each for key, each in attributes.items() if tensors_held(key, each)}
        try:
            shell = copy.deepcopy(value, {id(each): object() for each in parts.values()})
        except (TypeError, RuntimeError) as error:
            raise BadType(f"the example's {name} cannot be copied ({error}); bind it in a closure") from None
        at = self._kept(shell)
        return ["attributes", [at, self._tree(name, parts)]] if parts else ["object", at]

    def _kept(self, value: Any) -> int:
        self.objects.append(value)
        return len(self.objects) - 1


def defaults_of(reference: Any) -> dict[str, Any]:
    signature = signature_of(reference)
    parameters = signature.parameters.values() if signature else ()
    return {each.name: each.default for each in parameters if each.default is not each.empty}


def _split(reference: Any, arguments: Any) -> tuple[dict[str, Any], dict[str, Any]]:
    """Those that go by position, each under its parameter's name, and those that go by name."""
    if isinstance(arguments, torch.Tensor):
        arguments = (arguments,)
    if not isinstance(arguments, list | tuple | Mapping):
        raise BadType(
            f"example must be a tuple of the reference's arguments, or a dict by name; got {arguments!r}"
        )
    signature = signature_of(reference)
    parameters = list(signature.parameters.values()) if signature else []
    if isinstance(arguments, Mapping):
        only = [
            each.name for each in parameters if each.kind is each.POSITIONAL_ONLY and each.name in arguments
        ]
        return {name: arguments[name] for name in only}, {k: v for k, v in arguments.items() if k not in only}
    return dict(zip(_names(parameters), arguments, strict=False)), {}


def _names(parameters: list[inspect.Parameter]) -> Iterator[str]:
    """With no signature to go by, as for torch's own functions: input, arg1, arg2 and so on."""
    named = [
        each.name for each in parameters if each.kind in (each.POSITIONAL_ONLY, each.POSITIONAL_OR_KEYWORD)
    ]
    yield from named or ["input"]
    yield from (f"arg{at}" for at in range(max(len(named), 1), 2**16))
