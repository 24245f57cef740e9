"""The least error of scale that each check sees, against the length of the sums, and its false alarms.

python -m benchmarks.least_error
"""

import bisect
from collections.abc import Callable

from torch import Tensor

from benchmarks.depth.problems import PROBLEMS, Problem, Tensors
from benchmarks.scoreboard.checks import is_within_defaults, is_within_twice

Check = Callable[[Tensor], bool]

ERRORS = [step * 10.0**power for power in range(-7, 0) for step in (1, 2, 3, 5, 7)]
SEEDS = range(4)
ROWS = [
    ("attention", "output", (128, 512, 2048)),
    ("attention", "grad_query", (128, 512, 2048)),
    ("gated MLP", "output", (512, 8192)),
    ("cross entropy", "grad_input", (1000, 128_256)),
    ("RMS norm", "grad_weight", (256, 4096)),
    ("linear", "output", (128, 1024, 8192)),
]


def checks(problem: Problem, inputs: Tensors, output: str) -> list[Check]:
    """ulpcheck, `assert_close` and FlashAttention's rule, which takes the eager kernel for torch's own."""
    exact, eager = problem.exact(inputs)[output], problem.results(problem.ways["eager"], inputs)[output]
    return [
        lambda got: not problem.judged(inputs, {output: got}).problems,
        lambda got: is_within_defaults(got, exact),
        lambda got: is_within_twice(got, eager, exact),
    ]


def least_seen(accepts: Check, exact: Tensor, problem: Problem) -> str:
    """The faulty result is the exact one, scaled and rounded once."""
    index = bisect.bisect(ERRORS, False, key=lambda e: not accepts((exact * (1 + e)).to(problem.dtype)))
    return f"{ERRORS[index]:.0e}".replace("e-0", "e-") if index < len(ERRORS) else "none"


def row(name: str, output: str, depth: int) -> str:
    problem, rejected, tried = PROBLEMS[name], [0, 0, 0], 0
    for seed in reversed(SEEDS):
        inputs = problem.inputs(depth, seed)
        if output == "output":
            inputs.pop("grad_output", None)
        three = checks(problem, inputs, output)
        for way in problem.ways.values():
            got = problem.results(way, inputs)[output]
            rejected = [count + (not accepts(got)) for count, accepts in zip(rejected, three, strict=True)]
            tried += 1
    exact = problem.exact(inputs)[output]
    cells = [
        f"{least_seen(accepts, exact, problem)} ({count} of {tried})"
        for accepts, count in zip(three, rejected, strict=True)
    ]
    return f"| {name}, `{output}` | {depth:,} | {' | '.join(cells)} |"


def main() -> None:
    print("| Result | Terms | ulpcheck | `assert_close` | FlashAttention's rule |\n|---|--:|--:|--:|--:|")
    for name, output, depths in ROWS:
        for depth in depths:
            print(row(name, output, depth), flush=True)


if __name__ == "__main__":
    main()
