"""Doing the pieces of a large tensor's work side by side."""

import os
import threading
from collections import deque
from collections.abc import Callable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import ExitStack
from functools import cache
from typing import TypeVar

from threadpoolctl import ThreadpoolController

T = TypeVar("T")

_CORES = os.cpu_count() or 1
# Loops release the GIL and the Python between them does not, so more threads than this gain little.
THREADS = min(_CORES, 4)


@cache
def _blas() -> ThreadpoolController:
    """Only a BLAS with threads of its own. The count of one that uses OpenMP is the kernel's too."""
    return ThreadpoolController().select(threading_layer="pthreads")


class _ShareOfBlas:
    """While any thread is in this block, BLAS has one piece's share of the cores.

    Its idle threads spin, and would take the cores from the other pieces, and from the kernel's next call.
    """

    def __init__(self) -> None:
        self._lock, self._users, self._limit = threading.Lock(), 0, ExitStack()

    def __enter__(self) -> None:
        with self._lock:
            if not self._users:
                counts = [each.num_threads for each in _blas().lib_controllers]
                self._limit.enter_context(_blas().limit(limits=min([_CORES // THREADS, *counts])))
            self._users += 1

    def __exit__(self, *exception: object) -> None:
        with self._lock:
            self._users -= 1
            if not self._users:
                self._limit.close()


share_of_blas = _ShareOfBlas()


def in_threads(function: Callable[[int], T], numbers: range, threads: int) -> Iterator[T]:
    """In order, and never far ahead of the reader, since results are large."""
    if threads < 2 or len(numbers) < 2:
        yield from map(function, numbers)
        return
    with ThreadPoolExecutor(threads) as pool:
        ahead: deque[Future[T]] = deque()
        for number in numbers:
            ahead.append(pool.submit(function, number))
            if len(ahead) > threads:
                yield ahead.popleft().result()
        while ahead:
            yield ahead.popleft().result()
