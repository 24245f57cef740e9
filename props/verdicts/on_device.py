"""Screening large cases on the kernel's device, so that only scores and single elements come to the host."""

from collections.abc import Iterator
from contextlib import contextmanager, suppress
from functools import partial

import numpy as np
import torch

from ulpcheck.oracles.engine.numbers import DOUBLE, FOR_LARGE, Evaluator
from ulpcheck.oracles.formats import Array
from ulpcheck.props.cases import device_arrays
from ulpcheck.props.cases.device_arrays import DeviceArray


class DeviceScreen(Evaluator):
    """float64 in torch. A tile's arrays are of 32 MiB, so that each launch has enough to do."""

    scale, is_threaded = 32, False

    def __init__(self, device: torch.device) -> None:
        super().__init__(DOUBLE.name, DOUBLE.dtype, DOUBLE.unit)
        self._device = device

    def placed(self, array: Array) -> Array:
        found: Array = device_arrays.placed(array, self._device)
        return found

    def lift(self, array: Array) -> Array:
        return self.placed(array).astype(np.float64, copy=False)

    def apply(self, function: str, *values: Array) -> Array:
        if function == "erf" and isinstance(x := values[0], DeviceArray):
            return self.placed(DeviceArray(x.tensor.erf()))
        return super().apply(function, *values)


def _screen_of(name: str | torch.device) -> Evaluator:
    """A case file may name a device that this machine lacks, or that this torch does not know."""
    with suppress(RuntimeError):
        if device_arrays.can_judge(device := torch.device(name)):
            return DeviceScreen(device)
    return DOUBLE


@contextmanager
def screening_on(device: str | torch.device) -> Iterator[None]:
    """The device is touched only if a case is large."""
    token = FOR_LARGE.set(partial(_screen_of, device))
    try:
        yield
    finally:
        FOR_LARGE.reset(token)
