"""The tables of speed in docs/results.md. With no part named it makes them all, in about 40 minutes.

python -m benchmarks.speed [judge] [attention] [verify] [vast] [default] [deep] [audit]

`make gpu` runs one more part, `device`, on the device that ULPCHECK_TESTED_DEVICE names.
"""

import itertools
import multiprocessing
import os
import sys
import tempfile
from collections.abc import Callable, Iterator
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import Any

from benchmarks.speed import costs, default_runs, release
from benchmarks.speed.workloads import ATTENTION

WIDTH, ROWS = 1000, 3000
Rows = Iterator[list[object]]


def _fresh(measure: Callable[..., costs.Cost], *arguments: Any) -> costs.Cost:
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        return pool.submit(measure, *arguments).result()


def judge() -> Rows:
    yield ["judge", "elements", "usual, s", "judge / usual", "extra MiB"]
    kinds = [("float32", False, False), ("float32", False, True), ("bfloat16", True, False)]
    names, sizes = ["softmax", "layer_norm", "cross_entropy"], [ROWS, 10 * ROWS]
    for (dtype, backward, is_traced), name, rows in itertools.product(kinds, names, sizes):
        cost = _fresh(costs.of_judge, name, rows, WIDTH, dtype, backward, is_traced)
        label = ", ".join(
            itertools.compress([name, dtype, "traced", "gradients"], [1, 1, is_traced, backward])
        )
        yield [label, rows * WIDTH, cost.usual, cost.seconds / cost.usual, cost.extra]


def device() -> Rows:
    yield ["judge of a 4,096 by 4,096 layer norm on", "usual, s", "judge / usual"]
    cost = costs.of_judge_on(name := os.environ.get("ULPCHECK_TESTED_DEVICE", "cuda"))
    yield [name, cost.usual, cost.seconds / cost.usual]


def attention() -> Rows:
    yield ["attention's length", "usual, s", "judge / usual", "judge / half the length", "extra MiB"]
    before = float("nan")
    for length in (512, 1024, 2048, 4096, 8192):
        cost = _fresh(costs.of_judge, ATTENTION, length, 0, "bfloat16", True)
        yield [length, cost.usual, cost.seconds / cost.usual, cost.seconds / before, cost.extra]
        before = cost.seconds


def _verified(*runs: tuple[Any, ...]) -> Rows:
    yield ["verify", "shape", "seconds", "verify / usual", "MiB beyond the kernel's"]
    for name, rows, width, is_traced, has_usual in runs:
        cost = _fresh(costs.of_verify, name, rows, width, is_traced, has_usual)
        yield [
            f"{name}, traced" if is_traced else name,
            (rows, width),
            cost.seconds,
            cost.seconds / cost.usual,
            cost.extra,
        ]


def verify() -> Rows:
    yield from _verified(*(("rms_norm", 4096, 4096, is_traced, True) for is_traced in (False, True)))


def vast() -> Rows:
    """The usual check of that cross entropy would need over 20 GiB."""
    yield from _verified(
        ("cross_entropy", 4096, 128256, False, False), ("rms_norm", 40960, 4096, False, True)
    )


def _beside_the_release(measure: Callable[..., float], *runs: tuple[str, ...]) -> Rows:
    yield ["run", "CPU seconds", "over the release's"]
    with tempfile.TemporaryDirectory() as folder:
        release.unpack(Path(folder))
        for arguments in runs:
            now, then = (measure(tree, *arguments) for tree in (release.ROOT, Path(folder)))
            yield [", ".join(arguments) or "the audit", now, now / then]


def default() -> Rows:
    runs = [(name,) for name in [*default_runs.SMALL, *default_runs.BUILT_IN]]
    yield from _beside_the_release(lambda tree, name: release.of_verify(tree, name).seconds, *runs)


def deep() -> Rows:
    yield ["reference", "kernel", "CPU seconds", "peak MiB", "verdict"]
    for name, kernel in itertools.product(default_runs.DEEP, ["right", "wrong"]):
        yield [name, kernel, *release.of_verify(release.ROOT, name, kernel)]


def audit() -> Rows:
    yield from _beside_the_release(release.of_audit, ())


PARTS = {each.__name__: each for each in (judge, attention, verify, vast, default, deep, audit, device)}

if __name__ == "__main__":
    if not PARTS.keys() >= set(sys.argv[1:]):
        raise SystemExit(__doc__)
    for part in sys.argv[1:] or [each for each in PARTS if each != "device"]:
        for row in PARTS[part]():
            print(
                "|", " | ".join(f"{x:.3g}" if isinstance(x, float) else str(x) for x in row), "|", flush=True
            )
        print()
