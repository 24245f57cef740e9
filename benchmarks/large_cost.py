"""What `ulpcheck large` spends on checking, beside the kernel's own time and the tensors' memory.

    python -m benchmarks.large_cost [ELEMENTS ...]

Each figure comes from a new process, on the CPU, and times are CPU time. The kernel is timed by itself,
without the poisoning of fresh memory that a real case adds to it.
"""

import math
import resource
import sys
import time
from typing import NamedTuple

import psutil
import torch

from ulpcheck.oracles.formats import Shape
from ulpcheck.props.cases.operator import grouped
from ulpcheck.props.huge.case import build, rows_of
from ulpcheck.props.huge.trial import Trial
from ulpcheck.props.huge.verdicts import Result
from ulpcheck.props.process.worker import Worker
from ulpcheck.report.tables import Table
from ulpcheck.tools import large

CASES = (("layer_norm", "bfloat16", 50), ("softmax", "float32", 50_000))
SIZES = (10**8, 10**9)


class Cost(NamedTuple):
    seconds: float
    peak: int  # bytes, beyond what the process held before


def measured(operator: str, dtype: str, shape: Shape, is_checked: bool) -> Cost:
    ((job, recipe),) = large.plan(operator, None, shape, 0, dtype=dtype, backward=False, layouts="contiguous")
    case, before = build(job.space.operator, recipe), psutil.Process().memory_info().rss
    if is_checked:
        events: list[tuple[object, float]] = []
        Trial(job.kernel, case, job.conditions, [], lambda x: events.append((x, time.process_time()))).run()
        (_, began_checking), (result, ended) = events[-2:]
        assert isinstance(result, Result)
        assert result.verdict == "pass", result.message
        seconds = ended - began_checking
    else:
        tensors = {name: case.written(name, torch.device("cpu")) for name in case.inputs}
        start = time.process_time()
        job.kernel(grouped(tensors) | case.arguments)
        seconds = time.process_time() - start
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024)
    return Cost(seconds, peak - before)


def main(sizes: list[int]) -> None:
    rows = []
    with Worker() as worker:
        for operator, dtype, width in CASES:
            previous = math.nan
            for elements in sizes:
                shape, costs = rows_of(width, elements), []
                for is_checked in (False, True):
                    costs.append(worker.call(measured, operator, dtype, shape, is_checked))
                    worker.close()
                kernel, check = costs
                figures = (
                    kernel.seconds,
                    check.seconds,
                    check.seconds / kernel.seconds,
                    check.seconds / previous,
                )
                cells = ["" if math.isnan(each) else f"{each:.2f}" for each in figures]
                rows.append(
                    [operator, dtype, str(shape), *cells, f"{(check.peak - kernel.peak) / 2**20:.0f}"]
                )
                previous = check.seconds
    headings = ["operator", "dtype", "shape", "kernel s", "check s", "check/kernel", "growth", "extra MiB"]
    print(Table(headings, rows).text())


if __name__ == "__main__":
    main([int(float(each)) for each in sys.argv[1:]] or list(SIZES))
