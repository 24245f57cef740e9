"""What an ATen overload's schema and tags say of it."""

from collections.abc import Callable, Iterator
from functools import cache
from typing import Any, NamedTuple

import torch

from ulpcheck.props.process import internals

# Their schemas do not say that they return a view.
_UNMARKED_VIEWS = ("_unsafe_view", "unsafe_split", "unsafe_split_with_sizes", "lift", "set_")
_FOREACH = "_foreach_"
# These take other arguments than the rule of their name does. torch turns them into calls that have a rule.
_APART = ("where", "max.other", "min.other", "var", "var.dim", "std", "std.dim")


class Overload(NamedTuple):
    function: Any
    name: str  # without the overload's own, and for another library's with its namespace
    defaults: tuple[Any, ...]  # of its positional arguments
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
    own, is_apart = getattr(torch.ops, namespace), function.name().removeprefix("aten::") in _APART
    return Overload(
        function,
        name if namespace == "aten" and not is_apart else schema.name,
        tuple(each.default_value for each in schema.arguments if not each.kwarg_only),
        is_view,
        internals.is_composite(function),
        torch.Tag.nondeterministic_seeded in function.tags,
        tuple(each.name for each in written if each.kwarg_only),
        getattr(own, name[:-1], None) if is_in_place else None,
        getattr(own, name.removeprefix(_FOREACH), None) if name.startswith(_FOREACH) else None,
    )


def is_floating(value: Any) -> bool:
    return isinstance(value, torch.Tensor) and value.is_floating_point()


def tensors_in(value: Any) -> Iterator[torch.Tensor]:
    if isinstance(value, torch.Tensor):
        yield value
    elif isinstance(value, list | tuple | dict):
        for each in value.values() if isinstance(value, dict) else value:
            yield from tensors_in(each)


def mapped(change: Callable[[Any], Any], value: Any, kind: type = torch.Tensor) -> Any:
    """Arguments or results, with each tensor changed, or each thing of another `kind`."""
    if isinstance(value, kind):
        return change(value)
    if isinstance(value, dict):
        return {key: mapped(change, each, kind) for key, each in value.items()}
    return type(value)(mapped(change, x, kind) for x in value) if type(value) in (list, tuple) else value
