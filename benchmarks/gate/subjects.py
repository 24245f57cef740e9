"""Every subject of the gate, by name, and what `verify` makes of one."""

import functools
import os
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace

import ulpcheck
from benchmarks import zoo
from benchmarks.running import verify_within
from ulpcheck.props.search.budget import Budget

from .pairs import PAIRS, Pair
from .problem import Problem
from .wrong_copies import with_wrong_gradient, with_wrong_result
from .zoo_problems import zoo_problem

CORRECT_PAIRS, FAULTY_PAIRS, COPIES = "Correct pairs", "Faulty pairs", "Copies that are 2% off"
CORRECT_ZOO, FAULTY_ZOO = "Correct zoo kernels", "Faulty zoo kernels"
RIGHT_OUTCOMES = {
    CORRECT_PAIRS: "pass",
    FAULTY_PAIRS: "fail",
    COPIES: "fail",
    CORRECT_ZOO: "pass",
    FAULTY_ZOO: "fail",
}
OPTIONAL_LIBRARIES = ("transformers", "fla", "einops", "liger_kernel", "triton", "torchao")


@dataclass(frozen=True)
class Subject:
    group: str  # a key of RIGHT_OUTCOMES
    build: Callable[[], Problem]


def name_of_copy(name: str) -> str:
    return f"{name}/off"


def _wrong_copy(pair: Pair) -> Problem:
    problem = pair.problem()
    make_wrong = with_wrong_gradient if pair.has_backward else with_wrong_result
    return replace(problem, kernel=make_wrong(problem.kernel))


def _subjects() -> Iterator[tuple[str, Subject]]:
    for name, pair in PAIRS.items():
        yield f"{pair.folder}/{name}", Subject(FAULTY_PAIRS if pair.fault else CORRECT_PAIRS, pair.problem)
        yield name_of_copy(f"{pair.folder}/{name}"), Subject(COPIES, functools.partial(_wrong_copy, pair))
    # As on the scoreboard: the correct kernels take their dtypes in turn, and a fault its first.
    for number, (name, entry) in enumerate(zoo.CORRECT.items()):
        dtype = entry.dtypes[number % len(entry.dtypes)]
        yield f"zoo/correct/{name}", Subject(CORRECT_ZOO, functools.partial(zoo_problem, entry, dtype))
    for name, entry in zoo.FAULTY.items():
        dtype = entry.dtypes[0]
        yield f"zoo/faulty/{name}", Subject(FAULTY_ZOO, functools.partial(zoo_problem, entry, dtype))


SUBJECTS = dict(_subjects())


def check(name: str, seed: int, folder: str) -> tuple[str, str]:
    """The outcome and its message. It changes the environment, so it needs a process of its own."""
    os.environ.update(ULPCHECK_DIR=folder)
    try:
        problem = SUBJECTS[name].build()
    except ModuleNotFoundError as error:
        if error.name not in OPTIONAL_LIBRARIES:
            raise
        return "absent", str(error)
    try:
        budget = Budget(
            explains=SUBJECTS[name].group not in (FAULTY_ZOO, COPIES)
        )  # of those, only the verdict is read
        verify_within(
            budget, problem.reference, problem.kernel, seed, example=problem.example, **problem.keywords
        )
    except ulpcheck.Failure as failure:
        return "fail", str(failure)
    except ulpcheck.Inconclusive as inconclusive:
        return "inconclusive", str(inconclusive)
    except (ValueError, TypeError) as error:
        if not type(error).__module__.startswith("ulpcheck"):  # from numpy or torch, it means a bug
            raise
        return "refused", str(error)
    return "pass", ""
