"""Watching Triton's interpreter, whose results say less than a GPU's.

The environment variable does not tell whether a given kernel is interpreted, so its launches are counted.
"""

import sys
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any
from unittest import mock

import numpy as np

from ulpcheck.errors import BadValue
from ulpcheck.props.cases.case import Case

NOTE = (
    "interpreted: Triton ran this kernel in numpy, without a GPU's approximate instructions, "
    "order of summation or races"
)
_MODULE = "triton.runtime.interpreter"


def is_loaded() -> bool:
    return _MODULE in sys.modules


@contextmanager
def launches() -> Iterator[list[Any]]:
    """Collects the functions that the interpreter launches within the block."""
    launched: list[Any] = []
    if not is_loaded():
        yield launched
        return
    executor = sys.modules[_MODULE].GridExecutor
    launch = executor.__call__

    def watched(self: Any, /, *arguments: Any, **keywords: Any) -> Any:
        launched.append(self.fn)
        with np.errstate(all="ignore"):  # a GPU overflows in silence, and a warning may be made an error
            return launch(self, *arguments, **keywords)

    with mock.patch.object(executor, "__call__", watched):
        yield launched


def refuse_bfloat16(case: Case) -> None:
    dtypes = {case.dtype_of("output"), *(array.dtype.name for array in case.tensors.values())}
    if "bfloat16" in dtypes:
        raise BadValue(
            "Triton's interpreter truncates to bfloat16 where a GPU rounds, so a correct kernel would fail; "
            "use float16 or float32, or unset TRITON_INTERPRET and run on a GPU"
        )
