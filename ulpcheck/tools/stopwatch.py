"""Timing kernels side by side on the same tensors."""

import statistics
from collections import defaultdict
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from time import perf_counter

import torch

from ulpcheck.props.cases.case import GRADIENT, Case
from ulpcheck.props.huge.case import HugeCase
from ulpcheck.props.kernel.devices import synchronize
from ulpcheck.props.kernel.guards import Buffer
from ulpcheck.props.kernel.outcome import Conditions
from ulpcheck.props.kernel.passes import Passes, may_overwrite
from ulpcheck.props.kernel.signature import Kernel
from ulpcheck.props.kernel.training import training_on

WARM_UP = 3  # calls that are not timed: they compile, tune and fill caches


def medians(
    kernels: Sequence[Kernel], case: Case, conditions: Conditions, repeats: int
) -> list[dict[str, float]]:
    """Seconds for each direction. The kernels take turns at going first, so that drift favours none."""
    device, tensors = torch.device(conditions.device), dict[str, torch.Tensor]()
    times = [defaultdict[str, list[float]](list) for _ in kernels]

    @contextmanager
    def timed(index: int, direction: str) -> Iterator[None]:
        synchronize(device)
        start = perf_counter()
        yield
        synchronize(device)
        times[index][direction].append(perf_counter() - start)

    def call(index: int) -> None:
        for name in case.tensors:
            if name not in tensors or may_overwrite(case, name, conditions.mutates):
                tensors[name] = _fresh(case, name, device)
        passes = Passes(kernels[index], case, conditions.mutates, partial(timed, index))
        upstream = [tensors[GRADIENT + name] for name in case.upstream]
        with kernels[index].context(), training_on(device):
            results = passes.forward(tensors, case.arguments if isinstance(case, HugeCase) else case.options)
            passes.backward([results[name] for name in case.upstream], upstream)

    for turn in range(WARM_UP + repeats):
        for index in range(len(kernels))[:: -1 if turn % 2 else 1]:
            call(index)
    return [{name: statistics.median(x[WARM_UP:]) for name, x in each.items()} for each in times]


def _fresh(case: Case, name: str, device: torch.device) -> torch.Tensor:
    if isinstance(case, HugeCase):
        return case.written(name, device)
    return Buffer(case.tensors[name], case.placement(name), device).tensor
