"""Running a reference on a device, with values that it may refuse."""

from contextlib import suppress
from typing import Any

import torch

from ulpcheck.props.process import internals
from ulpcheck.props.tracing.overloads import described, mapped, tensors_in

_CHECKING_VALUES = ("binary_cross_entropy", "multinomial", "_assert_async")


class HostFirst(internals.DispatchMode):  # type: ignore[no-untyped-call]
    """A call that checks its indices or values is first made on the CPU.

    There a bad one raises. On CUDA it fails an assertion, after which the process cannot use the device.
    """

    def __torch_dispatch__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        op, kwargs = described(function), kwargs or {}
        has_indices = any(each.dtype in (torch.int32, torch.int64) for each in tensors_in([args, kwargs]))
        if op.name in _CHECKING_VALUES or (has_indices and not op.is_view and "device" not in kwargs):
            arguments, keywords = mapped(lambda each: each.detach().to("cpu", copy=True), (args, kwargs))
            with suppress(NotImplementedError):
                function(*arguments, **keywords)
        return function(*args, **kwargs)
