"""One ATen call as a reference, which is also its own kernel. A case file needs only its name."""

from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import cache
from typing import Any

import torch

from ulpcheck.errors import BadValue
from ulpcheck.oracles.formats import FLOATS, narrowest
from ulpcheck.props.cases import dtypes
from ulpcheck.props.cases.case import Case
from ulpcheck.props.process import internals
from ulpcheck.props.references.example import Example
from ulpcheck.props.references.operator import operator_of
from ulpcheck.props.references.trees import flat_results
from ulpcheck.props.tracing.aten.rewritten import REWRITTEN
from ulpcheck.props.tracing.overloads import described, mapped, tensors_in
from ulpcheck.props.tracing.table import RULES

# These say where a result is kept, and not what it is.
_OF_MEMORY = ("layout", "device", "pin_memory", "memory_format")


class AtenCall:
    """It returns what the operator does, and then copies of what that writes to."""

    def __init__(self, overload: Any) -> None:
        self.overload, self._schema = overload, internals.schema_of(overload).arguments
        self.__name__ = described(overload).name.rpartition(":")[2]
        self.names = ["input" if each.name == "self" else each.name for each in self._schema]
        self.written = [
            name
            for name, each in zip(self.names, self._schema, strict=True)
            if (each.alias_info and each.alias_info.is_write) or name.startswith("running_")
        ]

    def by_name(self, arguments: Sequence[Any], keywords: Mapping[str, Any]) -> dict[str, Any]:
        given = dict(zip(self.names, arguments, strict=False)) | dict(keywords)
        return {name: each for name, each in given.items() if name not in _OF_MEMORY}

    def results(self, returned: Any, given: Mapping[str, Any]) -> list[torch.Tensor]:
        written = list(tensors_in([given.get(name) for name in self.written]))
        return [x for x in tensors_in(returned) if not any(x is each for each in written)] + written

    def __call__(self, **given: Any) -> Any:
        given = {n: mapped(torch.clone, x) if n in self.written else x for n, x in given.items()}
        own = {each.name: given[n] for n, each in zip(self.names, self._schema, strict=True) if n in given}
        found = self.results(self.overload(**own), given)
        return found[0] if len(found) == 1 else found


call_of = cache(AtenCall)


def has_oracle(overload: Any) -> bool:
    op = described(overload)
    if simpler := op.of_each or op.functional:
        return any(has_oracle(getattr(simpler, each)) for each in simpler.overloads()[:1])
    is_written = op.name in RULES or op.name in REWRITTEN
    return is_written or op.is_composite or internals.decomposition(overload) is not None


def named(name: str) -> AtenCall:
    """The name comes from a file, so only an operator that is plain mathematics is found."""
    base, _, variant = name.removeprefix("aten::").partition(".")
    with suppress(AttributeError, RuntimeError):
        if has_oracle(overload := getattr(getattr(torch.ops.aten, base), variant or "default")):
            return call_of(overload)
    raise BadValue(f"it is a case of {name}, which this torch or this ulpcheck lacks; upgrade them")


def case_of(
    function: AtenCall, given: Mapping[str, Any], results: Sequence[torch.Tensor]
) -> tuple[Case, dict[str, torch.Tensor]]:
    """With the results by name. The call's schema says what a run on the example would find out."""
    example = Example.of(function, given, {})
    arrays = {name: dtypes.as_array(name, each) for name, each in example.tensors.items()}
    floating = {name: each for name, each in arrays.items() if each.dtype.name in FLOATS}
    outputs = flat_results(results if len(results) > 1 else results[0], [*arrays, *example.options])
    held_in = [dtypes.name_of(each.dtype) for each in results if each.is_floating_point()] or ["float64"]
    call = replace(
        example.call,
        aten=function.overload.name(),
        names=[*floating, *(name for name in arrays if name not in floating), *example.options],
        discrete={name: each.dtype.name for name, each in arrays.items() if name not in floating},
        results=list(outputs),
        narrowest=narrowest(held_in).name,
    )
    operator = operator_of(function.__name__, function, call, example.objects)
    return Case(operator, floating | arrays, example.options, held_in[0]), outputs
