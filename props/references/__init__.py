"""Any PyTorch function or module as a reference.

calling.py calls it, traced.py makes its formula, example_run.py learns from its example, and drawing.py draws
its cases. Finding one never imports anything, since its name may come from a token or a file.
"""

import functools
import inspect
import re
import zlib
from dataclasses import dataclass, field, replace
from typing import Any

import torch

from ulpcheck.errors import BadValue
from ulpcheck.props import operators
from ulpcheck.props.cases.call_spec import CallSpec
from ulpcheck.props.cases.operator import Operator
from ulpcheck.props.kernel.optimizers import is_optimizer_class
from ulpcheck.props.references import aten
from ulpcheck.props.references.modules import owner_of, signature_of
from ulpcheck.props.references.operator import OfReference, operator_of

# Those of this process, by name and fingerprint, so that a token finds its own.
_SEEN: dict[tuple[str, int], OfReference] = {}
_MOST_SEEN = 64


@dataclass(eq=False)
class Unbound:
    """A reference, before an example or a stored case has said how it is called."""

    function: Any
    import_name: str | None = None
    bound: dict[str, Any] = field(default_factory=dict)  # what one example made of it, for each dtype

    @functools.cached_property
    def name(self) -> str:
        return operators.unclaimed(re.sub(r"\W", "", _name(self.function)) or "reference")

    @property
    def arguments(self) -> list[str]:
        """The names that `judge` takes."""
        signature, owner = signature_of(self.function), owner_of(self.function)
        own = (
            [name for name, _ in (*owner.named_parameters(), *owner.named_buffers())]
            if owner is not None
            else []
        )
        return [*(signature.parameters if signature else ["input"]), *own]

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
        return operators.recorded(name, given)
    if call.aten:
        return operator_of(name, aten.named(call.aten), call, ())
    classes = [type(given.function).__name__] if isinstance(given, Unbound) else []
    if given is not None and name not in [given.name, *classes]:
        raise BadValue(f"the case is one of {name}, not of {given.name}; name that reference")
    fingerprint = given.fingerprint if isinstance(given, Unbound) else call.fingerprint
    known = given if isinstance(given, OfReference) else _SEEN.get((name, fingerprint))
    function = given.function if isinstance(given, Unbound) else known and known.reference_function
    is_named = isinstance(given, Unbound) and given.import_name
    if known and not is_named and known.reference_function is function and is_same_call(known.call, call):
        return known
    if function is None or (call.objects and not known):
        lacking = "the reference" if function is None else "the objects in its example"
        raise BadValue(
            f"this case of {name!r} cannot be rebuilt without {lacking}; pass operator= "
            "(--operator module:name) for a reference, or run its test with --ulpcheck-replay"
        )
    source = given.import_name if isinstance(given, Unbound) else None
    return operator_of(name, function, call, known.objects if known else (), import_name=source)


def is_same_call(first: CallSpec | None, second: CallSpec) -> bool:
    """By their text, since an argument may be NaN."""
    return first is not None and repr(replace(first, fingerprint=0)) == repr(replace(second, fingerprint=0))


def _name(function: Any) -> str:
    if isinstance(function, functools.partial):
        return _name(function.func)
    if not isinstance(function, torch.nn.Module) and hasattr(function, "__wrapped__"):
        return _name(function.__wrapped__)
    if isinstance(function, torch.nn.Module) and "<locals>" in type(function).__qualname__:
        # A decorator's module around one function, as transformers makes.
        cells = list(getattr(type(function).forward, "__closure__", None) or ())
        if len(cells) == 1 and inspect.isfunction(held := _held(cells[0])):
            return _name(held)
    return str(getattr(function, "__name__", type(function).__name__))


def _traits(value: Any, depth: int = 3) -> Any:
    if isinstance(value, int | float | str | None):
        return value
    if isinstance(value, torch.nn.Module):
        plain = [
            {k: v for k, v in vars(each).items() if isinstance(v, int | float | str)}
            for each in value.modules()
        ]
        return repr(value), plain
    if isinstance(value, functools.partial):
        parts = [value.func, *value.args, *value.keywords.values()]
    elif code := getattr(value, "__code__", None):
        parts = [code.co_filename, code.co_firstlineno, code.co_code.hex(), *code.co_names, *code.co_consts]
        parts += [
            *(value.__defaults__ or ()),
            *map(_held, value.__closure__ or ()),
            getattr(value, "__self__", None),
        ]
    else:
        parts = [getattr(value, "__wrapped__", None)]
    return [_traits(each, depth - 1) for each in parts] if depth else None


def _held(cell: Any) -> Any:
    try:
        return cell.cell_contents
    except ValueError:  # not assigned yet
        return None
