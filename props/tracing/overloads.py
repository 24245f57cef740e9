"""What an ATen overload's schema and tags say of it."""

from collections.abc import Callable, Iterator
from functools import cache
from typing import Any, NamedTuple

import torch

from ulpcheck.props.process import internals

# Their schemas do not say that they return a view.
_UNMARKED_VIEWS = ("_unsafe_view", "unsafe_split", "unsafe_split_with_sizes", "lift", "set_")
_IMPLEMENTATIONS = {"_index_put_impl_": "index_put"}
_FOREACH = "_foreach_"
# Overloads that do something else than the others of their name.
_APART = {"aten::where": "nonzero_by_axis"}


class Overload(NamedTuple):
    name: str  # without the overload's own, and for another library's with its namespace
    is_view: bool
    is_composite: bool
    is_random: bool
    outs: tuple[str, ...]  # keywords that it writes its results to
    functional: Any  # the operator that returns what this one writes to its first argument
    of_each: Any  # the operator that this one applies to each member of its lists


@cache
def described(function: Any) -> Overload:
    schema = internals.schema_of(function)
    namespace, _, name = schema.name.partition("::")
    written = [each for each in schema.arguments if each.alias_info and each.alias_info.is_write]
    is_view = function.is_view or torch.Tag.inplace_view in function.tags or name in _UNMARKED_VIEWS
    is_in_place = name.endswith("_") and not name.endswith("__") and bool(written) and not is_view
    own = getattr(torch.ops, namespace)
    return Overload(
        _APART.get(function.name(), name) if namespace == "aten" else schema.name,
        is_view,
        internals.is_composite(function),
        torch.Tag.nondeterministic_seeded in function.tags,
        tuple(each.name for each in written if each.kwarg_only),
        getattr(own, _IMPLEMENTATIONS.get(name, name[:-1]), None) if is_in_place else None,
        getattr(own, name.removeprefix(_FOREACH), None) if name.startswith(_FOREACH) else None,
    )


def tensors_in(value: Any) -> Iterator[torch.Tensor]:
    if isinstance(value, torch.Tensor):
        yield value
    elif isinstance(value, list | tuple | dict):
        for each in value.values() if isinstance(value, dict) else value:
            yield from tensors_in(each)


def mapped(change: Callable[[torch.Tensor], Any], value: Any) -> Any:
    """ATen's arguments, with each tensor changed."""
    if isinstance(value, torch.Tensor):
        return change(value)
    if isinstance(value, dict):
        return {key: mapped(change, each) for key, each in value.items()}
    return type(value)(mapped(change, each) for each in value) if type(value) in (list, tuple) else value
