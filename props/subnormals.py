"""The CPU's flush-to-zero mode, which is a kernel's own affair and must not reach ulpcheck's arithmetic."""

import sys
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial

import torch


def are_flushed() -> bool:
    return sys.float_info.min / 2 == 0


@contextmanager
def flushing(is_on: bool) -> Iterator[None]:
    """Afterwards the mode is as it was, whatever the block did to it."""
    before = are_flushed()
    torch.set_flush_denormal(is_on)
    try:
        yield
    finally:
        torch.set_flush_denormal(before)


keeping_subnormals = partial(flushing, False)
