"""Doing the pieces of a large tensor's work side by side."""

import os
from collections import deque
from collections.abc import Callable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from typing import TypeVar

T = TypeVar("T")

# Loops release the GIL and the Python between them does not, so more threads than this gain little.
THREADS = min(os.cpu_count() or 1, 4)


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
