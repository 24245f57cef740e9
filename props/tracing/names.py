"""The names that a formula can call, and the ways in which it may spell a call more freely than torch."""

import difflib
import inspect
from collections.abc import Callable, Mapping, Sequence
from functools import cache, partial
from typing import Any

import torch
import torch.nn.functional as F

from ulpcheck.oracles.bounded import UnsupportedFormula
from ulpcheck.props.operators import built_in

_HOMES = (torch, F, torch.special, torch.Tensor)
_KEYWORD_SYNONYMS = {"axis": "dim", "keepdims": "keepdim"}
_OPERANDS = {"x": "input", "a": "input", "b": "other"}  # as in formula.maximum(a=..., b=...)
_SYNONYMS = {"power": "pow", "concat": "cat"}  # the built-in concat has another default axis
# Their methods take the sizes one by one too, or need no dim.
_AS_METHODS = ("reshape", "permute", "amax", "amin", "unflatten")

Arguments = tuple[Sequence[Any], Mapping[str, Any]]


class UnsupportedName(UnsupportedFormula, AttributeError):
    """An AttributeError too, so that `hasattr` works."""


@cache
def names() -> list[str]:
    """torch's functions and methods, and each built-in operator."""
    public = [(name, getattr(home, name)) for home in _HOMES for name in vars(home)]
    found = {name for name, each in public if inspect.isroutine(each)} | set(dir(torch.Tensor))
    return sorted({*(name for name in found if not name.startswith("_")), *_SYNONYMS, *built_in()})


def known(name: str, spelt: str) -> str:
    """The function that `name` stands for."""
    if name in names() or name in ("either", "stored", "saved"):
        return _SYNONYMS.get(name, name)
    guess = "".join(f" did you mean {each}?" for each in difflib.get_close_matches(name, names(), 1, 0.8))
    raise UnsupportedName(f"{spelt} is not supported in a formula;{guess} Write it with torch's functions")


def torchs(name: str) -> Callable[..., Any]:
    homes = [torch.Tensor] if name in _AS_METHODS else _HOMES
    found = next(each for home in homes if inspect.isroutine(each := getattr(home, name, None)))

    def function(*arguments: Any, **keywords: Any) -> Any:
        keywords = {_OPERANDS.get(key, key): each for key, each in keywords.items()}
        if not arguments and name != "where" and "input" in keywords:  # a method takes it only by position
            return found(keywords.pop("input"), **keywords)
        return found(*arguments, **keywords)

    return function


def in_torchs_words(keywords: Mapping[str, Any]) -> dict[str, Any]:
    return {_KEYWORD_SYNONYMS.get(key, key): value for key, value in keywords.items()}


def _with_numbers_as_tensors(arguments: Sequence[Any], keywords: Mapping[str, Any]) -> Arguments:
    def tensor(value: Any) -> Any:
        return torch.tensor(value, dtype=torch.float64) if isinstance(value, int | float) else value

    return [*map(tensor, arguments)], {key: tensor(each) for key, each in keywords.items()}


def _with_masks_as_numbers(arguments: Sequence[Any], keywords: Mapping[str, Any]) -> Arguments:
    def floating(value: Any) -> Any:
        if isinstance(value, list | tuple):
            return [floating(each) for each in value]
        return value.double() if isinstance(value, torch.Tensor) else value

    return floating(arguments), keywords


def _with_a_number_as_the_mask(arguments: Sequence[Any], keywords: Mapping[str, Any]) -> Arguments:
    first, *others = arguments
    return [first > 0.5 if len(others) == 2 and isinstance(first, torch.Tensor) else first, *others], keywords


def _without_nones(arguments: Sequence[Any], keywords: Mapping[str, Any]) -> Arguments:
    return [x for x in arguments if x is not None], {k: x for k, x in keywords.items() if x is not None}


def _with_dims_as_a_list(arguments: Sequence[Any], keywords: Mapping[str, Any]) -> Arguments:
    listed = {key: [x] if key == "dims" and type(x) is int else x for key, x in keywords.items()}
    return [[x] if type(x) is int else x for x in arguments], listed


# Tried in turn: as it is written; sum(x, keepdim=True); squeeze(x, None); maximum(x, 0); 1 - mask;
# where(x, a, b); and flip(x, 0).
SPELLINGS: tuple[Callable[[Sequence[Any], Mapping[str, Any]], Arguments], ...] = (
    lambda arguments, keywords: (arguments, keywords),
    lambda arguments, keywords: (arguments, {"dim": None, **keywords}),
    _without_nones,
    _with_numbers_as_tensors,
    _with_masks_as_numbers,
    _with_a_number_as_the_mask,
    _with_dims_as_a_list,
)


@cache
def signature_of(name: str) -> inspect.Signature:
    """Of a built-in operator."""
    parameter = partial(inspect.Parameter, kind=inspect.Parameter.POSITIONAL_OR_KEYWORD)
    arguments = built_in()[name].arguments
    last = max(position for position, each in enumerate(arguments) if each.required)
    return inspect.Signature(
        [
            parameter(each.name)
            if position <= last
            else parameter(each.name, default=getattr(each, "default", None))
            for position, each in enumerate(arguments)
        ]
    )


def takes(name: str, function: Any, arguments: Sequence[Any], keywords: Mapping[str, Any]) -> bool:
    """Whether that call of torch's `function` is one of the built-in operator, argument for argument."""
    aliases = [alias for reference in built_in()[name].references for alias in reference.aliases]
    if name in _SYNONYMS or (
        hasattr(F, name) and not any(function is each for each in [getattr(F, name), *aliases])
    ):
        return False
    try:
        bind(name, arguments, keywords)
    except UnsupportedFormula:
        return False
    return True


def _is_idle(keyword: str, value: Any) -> bool:
    """Whether a keyword that torch's own wrappers pass along leaves the result as it is."""
    is_off = value is None or (value is False and keyword in ("inplace", "return_indices"))
    return (
        is_off or keyword.startswith("_") or (keyword == "dtype" and value in (torch.float32, torch.float64))
    )


def bind(name: str, arguments: Sequence[Any], keywords: Mapping[str, Any]) -> inspect.BoundArguments:
    signature = signature_of(name)
    keywords = {
        k: v for k, v in in_torchs_words(keywords).items() if k in signature.parameters or not _is_idle(k, v)
    }
    try:
        return signature.bind(*arguments, **keywords)
    except TypeError as error:
        raise UnsupportedFormula(f"in a formula, {name} takes only {signature}: {error}") from None
