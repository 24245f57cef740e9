"""Timing kernels side by side on the same tensors."""

import statistics
from collections.abc import Callable, Mapping, Sequence
from contextlib import nullcontext
from time import perf_counter
from typing import Any

import torch
from torch import Tensor

from ulpcheck.props.cases.case import GRADIENT, Case
from ulpcheck.props.cases.operator import base_name, grouped
from ulpcheck.props.kernel.call import named_results, with_leaves
from ulpcheck.props.kernel.devices import synchronize
from ulpcheck.props.kernel.signature import Kernel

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
        case, tensors = self._case, self._tensors
        for name in tensors:
            spec = case.operator.tensors.get(base_name(name))
            if base_name(name) in self._mutates or (spec and spec.updated):
                tensors[name] = self._make(name)
        arguments, leaves = with_leaves(case, tensors, self._mutates)
        keywords = grouped(arguments) | dict(self._options)
        with kernel.reference.context() if kernel.reference else nullcontext(), torch.enable_grad():
            returned, forward = self._timed(lambda: kernel(keywords))
            if not case.upstream:
                return {"forward": forward}
            results = named_results(case, returned)
            outputs = [results[name] for name in case.upstream]
            upstream, inputs = [tensors[GRADIENT + name] for name in case.upstream], list(leaves.values())
            _, backward = self._timed(
                lambda: torch.autograd.grad(outputs, inputs, upstream, allow_unused=True)
            )
        return {"forward": forward, "backward": backward}

    def _timed(self, call: Callable[[], Any]) -> tuple[Any, float]:
        synchronize(self._device)
        start = perf_counter()
        result = call()
        synchronize(self._device)
        return result, perf_counter() - start
