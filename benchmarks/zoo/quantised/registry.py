"""The two registries, and the decorator that fills them."""

import inspect
from collections.abc import Callable
from typing import Any

from ..entry import Entry, K, Kind

CORRECT: dict[str, Entry] = {}
FAULTY: dict[str, Entry] = {}


def entered(
    operator: str, fault: Kind | None = None, dtype: str = "float32", contract: str = "standard", **fixed: Any
) -> Callable[[K], K]:
    """A faulty kernel's docstring says what is wrong with it."""

    def decorate(kernel: K) -> K:
        settings = {"fixed": fixed, "contract": contract}
        entry = Entry(kernel.__name__, operator, kernel, (dtype,), settings, fault, inspect.getdoc(kernel))
        (FAULTY if fault else CORRECT)[entry.name] = entry
        return kernel

    return decorate
