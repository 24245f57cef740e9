"""What the memory checks and isolation cost, as ratios to runs without them.

python -m benchmarks.memory_checks
"""

import contextlib
import io
import time
from collections.abc import Callable
from typing import Any
from unittest import mock

import psutil
import torch

import ulpcheck
from ulpcheck.props.kernel.local import Caller
from ulpcheck.props.process import worker


def whole(x: torch.Tensor) -> torch.Tensor:
    return torch.empty_like(x).copy_(x.softmax(-1))


def loop(x: torch.Tensor) -> torch.Tensor:
    weights = (x - x.amax(-1, keepdim=True)).exp()
    total = torch.zeros(x.shape[:-1])
    for column in weights.unbind(-1):
        total = total + column
    return weights / total.unsqueeze(-1)


def seconds(kernel: Callable[..., Any], **settings: Any) -> float:
    """CPU time of a run, its workers' included."""

    def now() -> float:
        others = [sum(each.cpu_times()[:4]) for each in psutil.Process().children()]
        return time.process_time() + sum(others)

    started = now()
    with contextlib.redirect_stdout(io.StringIO()):
        ulpcheck.verify("softmax", kernel, examples=0, **settings)
    return now() - started


def main() -> None:
    with worker.shared():
        seconds(whole, shape=(1, 1), isolate=True)  # imports
        seconds(whole)  # and caches
        for kernel in (whole, loop):
            with (
                mock.patch.object(Caller, "_guards", return_value=False),
                mock.patch.object(Caller, "_should_probe", return_value=False),
            ):
                bare = seconds(kernel)
            checked, isolated = seconds(kernel), seconds(kernel, isolate=True)
            print(f"{kernel.__name__}: checks {checked / bare:.2f}x, isolation {isolated / checked:.2f}x")


if __name__ == "__main__":
    main()
