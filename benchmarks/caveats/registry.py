"""The subjects by name. Each takes whether to use the wrong kernel, and returns what ulpcheck gives."""

from collections.abc import Callable
from typing import Any

SUBJECTS: dict[str, Callable[[bool], Any]] = {}


def subject(function: Callable[[bool], Any]) -> Callable[[bool], Any]:
    SUBJECTS[function.__name__] = function
    return function
