"""What the descriptions of several operators use."""

import inspect
import warnings
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any

import torch
import torch.nn.functional as F

from ulpcheck.props.cases.case import Case
from ulpcheck.props.cases.operator import (
    INTEGER,
    NUMBER,
    Accepts,
    Operator,
    Option,
    Reference,
    Sampling,
    Tensor,
    declared,
)
from ulpcheck.props.cases.plan import Plan
from ulpcheck.props.kernel.signature import Unsupported

NOT_NEGATIVE = Accepts("a finite number, 0 or more", lambda value: NUMBER.test(value) and value >= 0)
FRACTION = Accepts("a number from 0 to 1", lambda value: NUMBER.test(value) and 0 <= value <= 1)
COUNT = Accepts("a positive integer", lambda value: INTEGER.test(value) and value > 0)
CONVENTIONS = ("masked_rows", "all_ignored")  # options on which libraries differ, and that torch lacks


def one_or_more(kind: Accepts) -> Accepts:
    def test(value: Any) -> bool:
        return all(map(kind.test, value if isinstance(value, tuple) and value else [value]))

    return Accepts(f"{kind.description}, or a tuple of one or more", test)


def signed(function: Callable[..., Any], like: Callable[..., Any], *without: str) -> Callable[..., Any]:
    """`function`, with the signature of `like` less some parameters. Most of torch's cannot be read."""

    def kernel(*arguments: Any, **keywords: Any) -> Any:
        return function(*arguments, **keywords)

    parameters = [each for each in inspect.signature(like).parameters.values() if each.name not in without]
    kernel.__signature__ = inspect.Signature(parameters)  # type: ignore[attr-defined]
    return kernel


@contextmanager
def refusing(reason: str, *signs: str) -> Iterator[None]:
    """An error of torch's with any of the `signs` in it is a refusal. Its warnings say only what it tried."""
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", UserWarning)
        try:
            yield
        except RuntimeError as error:
            if any(each in str(error) for each in signs):
                raise Unsupported(reason) from error
            raise


def operator_for(
    formula: Callable[..., Any],
    arguments: Sequence[Tensor | Option],
    sampling: Sampling,
    facts: Callable[[Case], Mapping[str, Any]] = lambda case: {},
    references: tuple[Reference, ...] = (),
) -> Operator:
    """It has the formula's name and defaults. By default, torch's kernel is its function of that name."""
    name = formula.__name__
    aliases = [getattr(each, name) for each in (F, torch, torch.special, torch.Tensor) if hasattr(each, name)]
    references = references or (Reference(signed(aliases[0], formula, *CONVENTIONS), aliases=tuple(aliases)),)
    return Operator(name, formula, declared(formula, *arguments), sampling, references, facts)


def is_stated(plan: Plan, option: str) -> bool:
    """Whether the user has said what the kernel does, by its signature or in `fixed`."""
    return plan.varies(option) or option in plan.space.fixed
