"""Timing kernels side by side on the same tensors."""

import statistics
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from functools import partial
from time import perf_counter
from typing import Any

from torch import Tensor

from ulpcheck.props.cases.case import GRADIENT, Case
from ulpcheck.props.kernel.devices import synchronize
from ulpcheck.props.kernel.passes import Passes, may_overwrite
from ulpcheck.props.kernel.signature import Kernel
from ulpcheck.props.kernel.training import training_on

WARM_UP = 3  # calls that are not timed: they compile, tune and fill caches


class Stopwatch:
    """`make` gives one of the case's tensors afresh, on the device."""

    def __init__(
        self, case: Case, options: Mapping[str, Any], make: Callable[[str], Tensor], mutates: Sequence[str]
    ) -> None:
        self._case, self._options, self._make, self._mutates = case, options, make, mutates
        self._tensors = {name: make(name) for name in case.tensors}
        self._device = next(iter(self._tensors.values())).device

    def medians(self, kernels: Sequence[Kernel], repeats: int) -> list[dict[str, float]]:
        """Seconds for each direction. The kernels take turns at going first, so that drift favours none."""
        samples: list[list[dict[str, float]]] = [[] for _ in kernels]
        for turn in range(WARM_UP + repeats):
            for index in range(len(kernels))[:: -1 if turn % 2 else 1]:
                samples[index].append(self._once(kernels[index]))
        return [
            {direction: statistics.median(s[direction] for s in each[WARM_UP:]) for direction in each[0]}
            for each in samples
        ]

    def _once(self, kernel: Kernel) -> dict[str, float]:
        case, tensors, seconds = self._case, self._tensors, dict[str, float]()
        for name in tensors:
            if may_overwrite(case, name, self._mutates):
                tensors[name] = self._make(name)
        passes = Passes(case, self._mutates, partial(self._timed, seconds))
        with kernel.context(), training_on(self._device):
            results = passes.forward(kernel, tensors, self._options)
            outputs = [results[name] for name in case.upstream]
            passes.backward(outputs, [tensors[GRADIENT + name] for name in case.upstream])
        return seconds

    @contextmanager
    def _timed(self, seconds: dict[str, float], direction: str) -> Iterator[None]:
        synchronize(self._device)
        start = perf_counter()
        yield
        synchronize(self._device)
        seconds[direction] = perf_counter() - start
