"""The two registries, and the decorators that fill them."""

import inspect
from collections.abc import Callable
from typing import Any

from ..entry import Entry, K, Kind
from .problems import Problem

CORRECT: dict[str, Entry] = {}
FAULTY: dict[str, Entry] = {}
PROBLEM_OF: dict[str, Problem] = {}


def _registering(problem: Problem, kind: Kind | None, settings: dict[str, Any]) -> Callable[[K], K]:
    def decorate(kernel: K) -> K:
        name = kernel.__name__
        if name in PROBLEM_OF:
            raise ValueError(f"there is already a kernel called {name}")
        PROBLEM_OF[name] = problem
        fault = (kind, inspect.getdoc(kernel), problem.witness) if kind else (None, None, None)
        entry = Entry(name, problem.operator, kernel, (problem.dtype,), problem.settings | settings, *fault)
        (FAULTY if kind else CORRECT)[name] = entry
        return kernel

    return decorate


def correct(problem: Problem, **settings: Any) -> Callable[[K], K]:
    return _registering(problem, None, settings)


def faulty(problem: Problem, kind: Kind) -> Callable[[K], K]:
    return _registering(problem, kind, {})
