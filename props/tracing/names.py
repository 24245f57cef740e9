"""From a call in a user's formula, however torch or numpy spells it, to a function and its arguments."""

import difflib
import inspect
from collections.abc import Mapping, Sequence
from functools import cache, partial
from typing import Any

import torch
import torch.nn.functional as F

from ulpcheck.oracles.bounded import UnsupportedFormula
from ulpcheck.props.cases.operator import Operator
from ulpcheck.props.operators import built_in
from ulpcheck.props.tracing.functions import PRIMITIVES, SYNONYMS

WIDE = (torch.float32, torch.float64)  # a cast to these changes nothing in a formula
_KEYWORD_SYNONYMS = {"axis": "dim", "keepdims": "keepdim"}


class UnsupportedName(UnsupportedFormula, AttributeError):
    """An AttributeError too, so that `hasattr` works."""


def names() -> list[str]:
    """Every function of a formula: the primitives, and each built-in operator."""
    return sorted({*PRIMITIVES, *built_in()})


def known(name: str, spelt: str) -> str:
    """The function that `name` stands for."""
    name = SYNONYMS.get(name, name)
    if name in PRIMITIVES or name in built_in():
        return name
    guess = "".join(f" did you mean {each}?" for each in difflib.get_close_matches(name, names(), 1, 0.8))
    raise UnsupportedName(
        f"{spelt} is not supported in a formula;{guess} Write it with the functions in dir(ulpcheck.formula)"
    )


@cache
def signature_of(name: str) -> inspect.Signature:
    if name in PRIMITIVES:
        signature = inspect.signature(PRIMITIVES[name])
        bare = [each.replace(annotation=each.empty) for each in signature.parameters.values()]
        return inspect.Signature(bare)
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


def is_spelling_of(operator: Operator, function: Any) -> bool:
    aliases = [alias for reference in operator.references for alias in reference.aliases]
    return not hasattr(F, operator.name) or any(
        function is each for each in [getattr(F, operator.name), *aliases]
    )


def _is_idle(keyword: str, value: Any) -> bool:
    """Whether a keyword that torch's own wrappers pass along leaves the result as it is."""
    is_off = value is None or (value is False and keyword in ("inplace", "return_indices"))
    return is_off or keyword.startswith("_") or (keyword == "dtype" and value in WIDE)


def bind(name: str, arguments: Sequence[Any], keywords: Mapping[str, Any]) -> inspect.BoundArguments:
    signature = signature_of(name)
    keywords = {_KEYWORD_SYNONYMS.get(key, key): value for key, value in keywords.items()}
    keywords = {k: v for k, v in keywords.items() if k in signature.parameters or not _is_idle(k, v)}
    try:
        return signature.bind(*arguments, **keywords)
    except TypeError as error:
        raise UnsupportedFormula(f"in a formula, {name} takes only {signature}: {error}") from None
