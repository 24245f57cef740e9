"""Doing the pieces of a large tensor's work side by side."""

import os
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import AbstractContextManager, nullcontext
from functools import cache
from typing import Any, TypeVar

from threadpoolctl import ThreadpoolController

T = TypeVar("T")

_CORES = os.cpu_count() or 1
# Loops release the GIL and the Python between them does not, so more threads than this gain little.
THREADS = min(_CORES, 4)


@cache
def _blas() -> ThreadpoolController:
    """Only a BLAS with threads of its own. The count of one that uses OpenMP is the kernel's too."""
    return ThreadpoolController().select(threading_layer="pthreads")


def share_of_blas() -> AbstractContextManager[object]:
    """In this block BLAS has one piece's share of the cores. A block inside another changes nothing.

    Its idle threads spin, and would take the cores from the other pieces, and from the kernel's next call.
    """
    share = _CORES // THREADS
    has_more = any(each.num_threads > share for each in _blas().lib_controllers)
    return _blas().limit(limits=share) if has_more else nullcontext()


def in_threads(function: Callable[[Any], T], pieces: Sequence[Any], threads: int) -> Iterator[T]:
    """In order, and never far ahead of the reader, since results are large.

    The first piece goes alone, since it finds what the others need too, such as a long sum.
    """
    alone = 1 if threads > 1 else len(pieces)
    yield from map(function, pieces[:alone])
    with share_of_blas(), ThreadPoolExecutor(threads) as pool:
        ahead: deque[Future[T]] = deque()
        for piece in pieces[alone:]:
            ahead.append(pool.submit(function, piece))
            if len(ahead) > threads:
                yield ahead.popleft().result()
        while ahead:
            yield ahead.popleft().result()
