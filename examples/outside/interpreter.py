"""What Triton's interpreter lacks. Import this before a library that takes functions from `libdevice`."""

import os

import numpy as np
import triton.language as tl
from triton.language.extra import libdevice

IS_ON = os.environ.get("TRITON_INTERPRET") == "1"


def elementwise(function):
    def interpreted(x):
        return tl.tensor(type(x.handle)(function(x.handle.data), x.handle.dtype), x.type)

    return interpreted


if IS_ON:
    libdevice.rsqrt = lambda x: tl.rsqrt(x)
    libdevice.tanh = elementwise(np.tanh)
