"""One measurement each. They are run in fresh processes, so that each has a peak of memory of its own."""

import time
from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import ulpcheck
from benchmarks.running import peak_memory, seconds, verify
from benchmarks.speed.workloads import Workload


class Cost(NamedTuple):
    seconds: float
    usual: float
    extra: int  # MiB at the peak, beyond what the process held before


def _cpu_seconds(work: Callable[[], object], repeats: int) -> float:
    """Of all threads together."""
    return seconds(work, repeats, time.process_time)


def _with_memory(work: Callable[[], object]) -> tuple[float, int]:
    with peak_memory() as peak:
        before, spent = peak[0], _cpu_seconds(work, 1)
    return spent, (peak[0] - before) >> 20


def _judging(workload: Workload, is_traced: bool) -> tuple[Callable[[], None], Callable[[], None]]:
    results = workload.results()
    inputs = workload.inputs | ({"grad_output": workload.upstream} if workload.backward else {})

    def judge() -> None:
        judgement = ulpcheck.judge(workload.kernel if is_traced else workload.name, inputs, results)
        if judgement.verdict != "pass":
            raise SystemExit(f"a correct result did not pass:\n{judgement}")

    return judge, partial(workload.usual_check, results)


def of_judge(name: str, rows: int, width: int, dtype: str, backward: bool, is_traced: bool = False) -> Cost:
    _judging(Workload(name, 8, 8, dtype, backward), is_traced)[0]()  # pays for the imports
    judge, usual = _judging(Workload(name, rows, width, dtype, backward), is_traced)
    first, extra = _with_memory(judge)
    return Cost(min(first, _cpu_seconds(judge, 1)), _cpu_seconds(usual, 2), extra)


def of_judge_on(device: str) -> Cost:
    """By the clock. Both checks wait for the device, since both read its answer."""
    judge, usual = _judging(Workload("layer_norm", 4096, 4096, "bfloat16", False, device), is_traced=False)
    return Cost(seconds(judge), seconds(usual), 0)


def of_verify(name: str, rows: int, width: int, is_traced: bool = False, has_usual: bool = True) -> Cost:
    """Of a default run in bfloat16. Its memory is counted beyond that of one plain call of the kernel."""
    verify("relu", shape=(1,), examples=1)
    make = partial(Workload, name, rows, width, "bfloat16", True)
    _, own = _with_memory(lambda: make().results())
    kernel: Any = Workload(name, 1, 1, "bfloat16", True).kernel
    keywords: dict[str, Any] = {"dtype": "bfloat16", "shape": (rows, width)}
    if is_traced:
        keywords = {"example": make().inputs, "shape": "example"}
    spent, extra = _with_memory(partial(verify, kernel if is_traced else name, kernel, **keywords))
    usual = float("nan")
    if has_usual:
        workload = make()
        usual = _cpu_seconds(partial(workload.usual_check, workload.results()), 2)
    return Cost(spent, usual, extra - own)
