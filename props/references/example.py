"""An example's arguments, taken apart into named tensors and options, and the `call` that puts them back."""

import copy
import math
from collections.abc import Mapping
from dataclasses import dataclass, field, fields, is_dataclass
from typing import Any

import torch

from ulpcheck.errors import BadType
from ulpcheck.oracles.formats import Array
from ulpcheck.props.cases import dtypes
from ulpcheck.props.cases.call_spec import CallSpec
from ulpcheck.props.kernel.introspection import signature_of
from ulpcheck.props.kernel.modules import owner_of, tensors_of
from ulpcheck.props.references.trees import tensors_held, unclaimed

Named = Mapping[str, Any]
_DEEPEST = 32  # attributes within attributes


@dataclass
class Example:
    """Its tensors are the user's own, and are never written to."""

    shares: bool = False  # a tensor that is passed twice stays one tensor
    tensors: dict[str, torch.Tensor] = field(default_factory=dict)
    options: dict[str, Any] = field(default_factory=dict)
    objects: list[Any] = field(default_factory=list)
    call: CallSpec = field(default_factory=lambda: CallSpec([], []))

    @staticmethod
    def of(
        reference: Any, arguments: Any, more: Named, shares: bool = False, defaults: Named | None = None
    ) -> "Example":
        """`more` are arguments that take the place of its own, and `defaults` are for those that it lacks."""
        positional, named = _split(reference, arguments)
        named = {n: x for n, x in {**(defaults or {}), **named, **more}.items() if n not in positional}
        found = Example(shares)
        call = found.call
        call.positional = ["tuple", [found._tree(n, more.get(n, x), True) for n, x in positional.items()]]
        call.named = ["dict", {name: found._tree(name, each, True) for name, each in named.items()}]
        call.options, call.objects = found.options, len(found.objects)
        found.add_module(reference)
        if not found._floating and owner_of(reference) is None:
            found.add_module(reference, in_closure=True)
        if not found._floating:
            raise BadType("the example has no floating-point tensor, so nothing is rounded; use torch.equal")
        call.device = str(next(iter(found.tensors.values())).device)
        return found

    @property
    def _floating(self) -> list[str]:
        return [name for name, each in self.tensors.items() if each.is_floating_point()]

    def add_module(self, reference: Any, in_closure: bool = False) -> None:
        """The parameters and buffers of its owner, if it has one."""
        self.call.in_closure, owner = in_closure, owner_of(reference, in_closure)
        parameters = dict(owner.named_parameters()) if owner is not None else {}
        for path, each in tensors_of(owner).items():
            name = path.replace("_orig_mod.", "")
            name = f"self.{name}" if name in self.tensors or name in self.options else name
            if torch.nn.parameter.is_lazy(each):
                raise BadType(f"the reference's {name} has no shape yet; call the module once first")
            if path in parameters:
                self.call.parameters[self._add(name, each)] = list(each.shape)
            elif each.layout is torch.strided and not each.is_complex():
                self.call.buffers.append(self._add(name, each))

    def arrays(self, dtype: Any) -> dict[str, Array]:
        """Cast as by that keyword of `verify`. A case is mainly about its first, so floating ones lead."""
        tensors = {name: self.tensors[name] for name in [*self._floating, *self.tensors]}
        for name in self._floating:
            if (cast := dtype.get(name) if isinstance(dtype, Mapping) else dtype) is not None:
                tensors[name] = tensors[name].to(getattr(torch, dtypes.float_name(cast)))
        return {name: dtypes.as_array(name, each) for name, each in tensors.items()}

    def note_autocast(self) -> None:
        """If it is on now, both sides are called under it, in a replay too."""
        device = torch.device(self.call.device).type
        if torch.is_autocast_enabled(device):
            self.call.autocast = dtypes.name_of(torch.get_autocast_dtype(device))

    def _tree(self, name: str, value: Any, is_top: bool = False) -> list[Any]:
        name = unclaimed(name, self.tensors)
        if isinstance(value, torch.Tensor):
            if value.layout is not torch.strided or value.is_meta:
                raise BadType(f"the example's {name} must be a dense tensor that holds values")
            if value.is_complex():
                return ["complex", self._tree(name, torch.view_as_real(value.resolve_conj()))]
            if self.shares:
                name = next((earlier for earlier, each in self.tensors.items() if each is value), name)
            return ["given", self._add(name, value)]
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

    def _add(self, name: str, tensor: torch.Tensor) -> str:
        self.tensors[name] = tensor
        if not tensor.is_floating_point() and dtypes.name_of(tensor.dtype) not in dtypes.USUAL:
            self.call.integers[name] = dtypes.name_of(tensor.dtype)
        return name

    def _kept(self, value: Any) -> int:
        self.objects.append(value)
        return len(self.objects) - 1


def _split(reference: Any, arguments: Any) -> tuple[Named, Named]:
    """Those that go by position, each under its parameter's name, and those that go by name."""
    arguments = (arguments,) if isinstance(arguments, torch.Tensor) else arguments
    parameters = signature_of(reference).parameters.values()
    if isinstance(arguments, Mapping):
        only = [each.name for each in parameters if each.kind is each.POSITIONAL_ONLY]
        return {name: arguments[name] for name in only if name in arguments}, arguments
    if not isinstance(arguments, list | tuple):
        raise BadType(f"example must be a tuple of the reference's arguments, or a dict; got {arguments!r}")
    # With no signature to go by, as for torch's own functions: input, arg1, arg2 and so on.
    names = [each.name for each in parameters if each.kind <= each.POSITIONAL_OR_KEYWORD] or ["input"]
    names += [f"arg{at}" for at in range(len(names), len(arguments))]
    return dict(zip(names, arguments, strict=False)), {}
