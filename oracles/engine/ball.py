"""What a formula evaluates to: exact values, each with the furthest that a correct kernel can be from it."""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from ulpcheck.oracles.arithmetic import Arithmetic
from ulpcheck.oracles.arrays import asarray
from ulpcheck.oracles.engine.numbers import Evaluator
from ulpcheck.oracles.formats import Array, Shape

NO_ERROR: Array = np.zeros(())


class Ball:
    """`value` is in the evaluator's numbers; `error` and `size` (|value|) are float64.

    An infinite error says that nothing is known, not even that the kernel's number is finite. A value that
    is NaN or infinite, with a finite error, is one that the kernel must produce.
    """

    __slots__ = ("_size", "error", "numbers", "value")

    def __init__(self, numbers: Evaluator, value: Array, error: Array = NO_ERROR, size: Array | None = None):
        self.numbers, self._size = numbers, size
        self.value = value if type(value) is np.ndarray else asarray(value)
        error = error if type(error) is np.ndarray else asarray(error)
        fits = error is NO_ERROR or error.shape == self.value.shape
        self.error = error if fits else self._spread(error, self.value.shape)

    @property
    def size(self) -> Array:
        if self._size is None:
            self._size = self.numbers.size(self.value)
        return self._size

    @property
    def is_exact(self) -> bool:
        return self.error is NO_ERROR

    @property
    def reach(self) -> Array:
        """The largest magnitude that the kernel's number can have."""
        return self.size if self.is_exact else self.size + self.error

    @property
    def errors(self) -> Array:
        """`error` at the full shape of `value`."""
        return self._spread(NO_ERROR, self.value.shape) if self.is_exact else self.error

    def with_error(self, error: Array) -> "Ball":
        return Ball(self.numbers, self.value, error, self._size)

    def exact(self) -> "Ball":
        return self.with_error(NO_ERROR)

    def expanded(self, shape: Shape) -> "Ball":
        return self if self.value.shape == shape else self.rearranged(lambda a: self._spread(a, shape))

    def rearranged(self, move: Callable[[Array], Array]) -> "Ball":
        return Ball(self.numbers, move(self.value), NO_ERROR if self.is_exact else move(self.error))

    def _spread(self, array: Array, shape: Shape) -> Array:
        return self.numbers.placed(np.broadcast_to(array, shape))


def sum_of_errors(a: Array, b: Array) -> Array:
    return b if a is NO_ERROR else a if b is NO_ERROR else a + b


class Machine(NamedTuple):
    """What every rule is given: the numbers that it computes in, and its node's arithmetic."""

    numbers: Evaluator
    arithmetic: Arithmetic
