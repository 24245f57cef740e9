"""What the descriptions of several operators use."""

import inspect
from collections.abc import Callable
from typing import Any

from ulpcheck.props.cases.operator import INTEGER, NUMBER, Accepts

NOT_NEGATIVE = Accepts("a finite number, 0 or more", lambda value: NUMBER.test(value) and value >= 0)
FRACTION = Accepts("a number from 0 to 1", lambda value: NUMBER.test(value) and 0 <= value <= 1)
COUNT = Accepts("a positive integer", lambda value: INTEGER.test(value) and value > 0)


def signed(function: Callable[..., Any], like: Callable[..., Any], *without: str) -> Callable[..., Any]:
    """`function`, with the signature of `like` less some parameters. Most of torch's cannot be read."""

    def kernel(*arguments: Any, **keywords: Any) -> Any:
        return function(*arguments, **keywords)

    parameters = [each for each in inspect.signature(like).parameters.values() if each.name not in without]
    kernel.__signature__ = inspect.Signature(parameters)  # type: ignore[attr-defined]
    return kernel
