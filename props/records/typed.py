"""Dataclasses and named tuples as JSON's values, and back, by their fields' annotations.

An `Annotated` field names the values that it may have.
"""

import dataclasses
from collections.abc import Mapping
from contextlib import suppress
from functools import cache, partial
from types import UnionType
from typing import Annotated, Any, TypeVar, Union, get_args, get_origin, get_type_hints

from ulpcheck.errors import BadValue
from ulpcheck.props.cases.case import Recipe

T = TypeVar("T")

# Fields that have been renamed since they were first stored.
_STORED_AS = {"specials": "plants", "chunk": "slab", "own_state": "circumstance", "bands": "sights"}
INVALID = "not valid; if a later version wrote it, upgrade ulpcheck"
_NOT_FINITE = ("inf", "-inf", "nan")


def written(value: Any, is_brief: bool = False) -> Any:
    """A dataclass is a dict, without the fields that it does not compare; if `is_brief`, or its defaults."""
    if dataclasses.is_dataclass(value):
        return {
            _STORED_AS.get(each.name, each.name): written(getattr(value, each.name), is_brief)
            for each in dataclasses.fields(value)
            if each.compare and not (is_brief and getattr(value, each.name) == _default(each))
        }
    if isinstance(value, Mapping):
        return {key: written(each, is_brief) for key, each in value.items()}
    return [written(each, is_brief) for each in value] if isinstance(value, list | tuple) else value


def _default(field: "dataclasses.Field[Any]") -> Any:
    return field.default if field.default_factory is dataclasses.MISSING else field.default_factory()


def read(kind: type[T], data: Any, is_lenient: bool = False) -> T:
    """Raises BadValue for data that does not fit. If `is_lenient`, it may have keys that `kind` lacks."""
    found: T = _read(kind, data, kind.__name__, is_lenient)
    return found


def _read(kind: Any, data: Any, name: str, is_lenient: bool) -> Any:
    origin, parts, inner = get_origin(kind), get_args(kind), partial(_read, name=name, is_lenient=is_lenient)
    if origin in (Union, UnionType):
        for each in parts:
            with suppress(BadValue):
                return inner(each, data)
    elif origin is Annotated and type(data) is parts[0] and data in parts[1]:
        return data
    elif dataclasses.is_dataclass(kind) and isinstance(data, dict):
        with suppress(TypeError):  # it lacks a field
            return _record(kind, data, is_lenient)
    elif origin in (dict, Mapping) and isinstance(data, dict):
        return {key: inner(parts[1], each) for key, each in data.items()}
    elif hasattr(kind, "_fields") and isinstance(data, list) and len(data) <= len(kind._fields):
        with suppress(TypeError):  # an earlier version's may lack only fields that have defaults
            return kind(*map(inner, _hints(kind).values(), data))
    elif origin in (list, tuple) and isinstance(data, list):
        kinds = [parts[0]] * len(data) if origin is list or ... in parts else parts
        if len(kinds) == len(data):
            return origin(map(inner, kinds, data))
    elif kind is float and data in _NOT_FINITE:
        return float(data)
    elif kind is Any or (origin is None and isinstance(data, int | float if kind is float else kind)):
        return data
    raise BadValue(f"the value of {name!r} is {INVALID}")


def _record(kind: Any, data: Mapping[str, Any], is_lenient: bool) -> Any:
    values, names = {}, {_STORED_AS.get(each.name, each.name): each.name for each in dataclasses.fields(kind)}
    for key, value in data.items():
        if key in names:
            values[names[key]] = _read(_hints(kind)[names[key]], value, key, is_lenient)
        elif not is_lenient:
            raise BadValue(f"this version does not know {key!r}; upgrade ulpcheck")
    return kind(**values)


@cache
def _hints(kind: type) -> dict[str, Any]:
    """A State can only name the Recipe that it holds."""
    return get_type_hints(kind, localns={"Recipe": Recipe}, include_extras=True)
