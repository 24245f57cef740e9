"""Watching Triton's interpreter, whose results say less than a GPU's.

The environment variable does not tell whether a given kernel is interpreted, so its launches are counted.
"""

from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from typing import Any

import numpy as np

from ulpcheck.errors import BadValue
from ulpcheck.props.cases.case import Case
from ulpcheck.props.process import internals

NOTE = (
    "interpreted: Triton ran this kernel in numpy, without a GPU's approximate instructions, "
    "order of summation or races"
)


@contextmanager
def launches() -> Iterator[list[Any]]:
    """Collects the interpreter's launches within the block."""
    launched: list[Any] = []

    def launching(launch: Callable[..., Any], executor: Any, /, *arguments: Any, **keywords: Any) -> Any:
        launched.append(executor)
        # The interpreter calls torch for each argument, which would count as the kernel's own loop in Python.
        unseen = nullcontext() if internals.TRACING.loss else internals.without_modes()
        with unseen, np.errstate(all="ignore"):  # a GPU overflows in silence, and a warning may be an error
            return launch(executor, *arguments, **keywords)

    with internals.INTERPRETING.wrapping("GridExecutor.__call__", launching):
        yield launched


def refuse_bfloat16(case: Case) -> None:
    dtypes = {case.dtype_of("output"), *(array.dtype.name for array in case.tensors.values())}
    if "bfloat16" in dtypes:
        raise BadValue(
            "Triton's interpreter truncates to bfloat16 where a GPU rounds, so a correct kernel would fail; "
            "use float16 or float32, or unset TRITON_INTERPRET and run on a GPU"
        )
