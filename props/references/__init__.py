"""Any PyTorch function or module as a reference.

calling.py calls it, traced.py makes its formula, example_run.py learns from its example, and drawing.py draws
its cases. Finding one never imports anything, since its name may come from a token or a file.
"""

import functools
import inspect
import re
import zlib
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass, field, replace
from typing import Any

import torch

from ulpcheck.errors import BadValue
from ulpcheck.props import operators
from ulpcheck.props.cases.call_spec import CallSpec
from ulpcheck.props.cases.operator import Operator
from ulpcheck.props.cases.request import Request
from ulpcheck.props.kernel.introspection import signature_of
from ulpcheck.props.kernel.modules import owner_of, tensors_of
from ulpcheck.props.kernel.optimizers import is_optimizer_class
from ulpcheck.props.references import aten
from ulpcheck.props.references.operator import OfReference, operator_of

# Those of this process, by name and fingerprint, so that a token finds its own.
_SEEN: dict[tuple[str, int], OfReference] = {}
_MOST_SEEN = 64


@dataclass(eq=False)
class Unbound:
    """A reference, before an example or a stored case has said how it is called."""

    function: Any
    import_name: str | None = None
    bound: dict[str, tuple[OfReference, Request]] = field(default_factory=dict)  # for each dtype

    @functools.cached_property
    def name(self) -> str:
        return operators.unclaimed(re.sub(r"\W", "", _name(self.function)) or "reference")

    @property
    def arguments(self) -> list[str]:
        """The names that `judge` takes."""
        parameters = signature_of(self.function).parameters.values()
        named = [each.name for each in parameters if each.kind not in (each.VAR_POSITIONAL, each.VAR_KEYWORD)]
        return [*(named or ["input"]), *tensors_of(owner_of(self.function))]

    @functools.cached_property
    def fingerprint(self) -> int:
        """It tells apart two lambdas, and two modules of one class."""
        return zlib.crc32(repr(_traits(self.function)).encode(errors="replace"))


def find(operator: Any, import_name: str | None = None) -> Operator | Unbound:
    if isinstance(operator, Unbound):
        return operator
    is_function = callable(operator) and not isinstance(operator, Operator | type)
    is_reference = is_function or is_optimizer_class(operator)
    return Unbound(operator, import_name) if is_reference else operators.find(operator)


def remember(operator: OfReference) -> OfReference:
    assert operator.call is not None
    _SEEN.pop(key := (operator.name, operator.call.fingerprint), None)
    _SEEN[key] = operator
    if len(_SEEN) > _MOST_SEEN:
        del _SEEN[next(iter(_SEEN))]
    return operator


def recorded(name: str, call: CallSpec | None = None, *, given: Operator | Unbound | None) -> Operator:
    """The operator of a token or a case file, which must be the `given` one if there is one."""
    if call is None:
        if isinstance(given, Unbound):
            raise BadValue(f"the case is one of the operator {name}, not of a reference; leave operator out")
        if given and given.name.removeprefix(operators.OWN) != name.removeprefix(operators.OWN):
            raise BadValue(f"the case is one of {name}, not of {given.name}; name that operator")
        return given or operators.find(name)
    if call.aten:
        return operator_of(name, aten.named(call.aten), call, ())
    if isinstance(given, Unbound):
        known, function, source = _SEEN.get((name, given.fingerprint)), given.function, given.import_name
    else:
        known = given if isinstance(given, OfReference) else _SEEN.get((name, call.fingerprint))
        function, source = known and known.reference_function, None
    if given is not None and name not in (given.name, type(function).__name__):
        raise BadValue(f"the case is one of {name}, not of {given.name}; name that reference")
    if known and not source and known.reference_function is function and _text(known.call) == _text(call):
        return known
    if function is None or (call.objects and not known):
        lacking = "the reference" if function is None else "the objects in its example"
        raise BadValue(
            f"this case of {name!r} cannot be rebuilt without {lacking}; pass operator= "
            "(--operator module:name) for a reference, or run its test with --ulpcheck-replay"
        )
    return replace(operator_of(name, function, call, known.objects if known else ()), import_name=source)


def _text(call: CallSpec | None) -> str:
    """To compare it by, since an argument may be NaN."""
    return repr(call and replace(call, fingerprint=0))


def _name(function: Any) -> str:
    if isinstance(function, functools.partial):
        return _name(function.func)
    if not isinstance(function, torch.nn.Module) and hasattr(function, "__wrapped__"):
        return _name(function.__wrapped__)
    if isinstance(function, torch.nn.Module) and "<locals>" in type(function).__qualname__:
        # A decorator's module around one function, as transformers makes.
        held = [each for each in _closure(type(function).forward) if not inspect.ismodule(each)]
        if len(held) == 1 and inspect.isfunction(held[0]):
            return _name(held[0])
    return str(getattr(function, "__name__", type(function).__name__))


def _traits(value: Any, depth: int = 3) -> Any:
    if isinstance(value, int | float | str | None):
        return value
    if isinstance(value, torch.nn.Module):
        held = [each for module in value.modules() for each in vars(module).items()]
        return repr(value), [each for each in held if isinstance(each[1], int | float | str)]
    if isinstance(value, functools.partial):
        parts = [value.func, *value.args, *value.keywords.values()]
    elif code := getattr(value, "__code__", None):
        parts = [code.co_filename, code.co_firstlineno, code.co_code.hex(), *code.co_names, *code.co_consts]
        parts += [*(value.__defaults__ or ()), *_closure(value), getattr(value, "__self__", None)]
    else:
        parts = [getattr(value, "__wrapped__", None)]
    return [_traits(each, depth - 1) for each in parts] if depth else None


def _closure(function: Any) -> Iterator[Any]:
    for cell in getattr(function, "__closure__", None) or ():
        with suppress(ValueError):  # not assigned yet
            yield cell.cell_contents
