"""Binary floating-point formats, as data."""

import math
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
from numpy.typing import NDArray

Array = NDArray[Any]
Shape = tuple[int, ...]

_EXPONENT_FIELD = 0x7FF << 52


@dataclass(frozen=True)
class Format:
    """`precision` significant bits, and normal exponents from 1 - `max_exponent` to `max_exponent`."""

    name: str
    precision: int
    max_exponent: int

    @cached_property
    def unit(self) -> float:
        """The unit roundoff u: the largest relative error of one rounding to nearest."""
        return 2.0**-self.precision

    @cached_property
    def largest(self) -> float:
        return math.ldexp(2 - 2 * self.unit, self.max_exponent)

    @cached_property
    def overflow(self) -> float:
        """The least magnitude that rounds to infinity."""
        return (2 - self.unit) * 2.0**self.max_exponent

    @cached_property
    def smallest_normal(self) -> float:
        return math.ldexp(1, 1 - self.max_exponent)

    @cached_property
    def smallest(self) -> float:
        """float64's is no result of arithmetic, which the CPU's mode could flush."""
        return 5e-324 if self.precision == 53 else self.smallest_normal * 2 * self.unit

    def holds(self, other: "Format") -> bool:
        """Whether every number of `other` is a number of this format."""
        return self.precision >= other.precision and self.max_exponent >= other.max_exponent

    def spacing(self, size: Array) -> Array:
        """One ulp at each float64 magnitude: the gap to the next number up."""
        bits = np.asarray(np.maximum(size, self.smallest_normal, dtype=np.float64)).view(np.int64)
        return np.asarray((bits & _EXPONENT_FIELD).view(np.float64) * (2 * self.unit))

    def rounding_error(self, size: Array) -> Array:
        """The largest error of rounding any number no larger than `size`: half an ulp."""
        # A power of two is itself exact, so the narrower gap below it is the one that counts.
        return np.asarray(self.spacing(size * (1 - 2.0**-53)) * 0.5)

    def round(self, values: Array | float) -> Array:
        """Float64 values, rounded once to nearest with ties to even, and returned as float64."""
        values = np.asarray(values, dtype=np.float64)
        with np.errstate(all="ignore"):
            step = self.spacing(np.fmin(np.abs(values), self.largest))
            rounded = np.rint(values / step) * step
        return np.where(np.abs(rounded) > self.largest, np.copysign(np.inf, values), rounded)


FLOAT64 = Format("float64", 53, 1023)
FLOAT32 = Format("float32", 24, 127)
FLOAT16 = Format("float16", 11, 15)
BFLOAT16 = Format("bfloat16", 8, 127)
TF32 = Format("tf32", 11, 127)

FORMATS = {each.name: each for each in (FLOAT64, FLOAT32, FLOAT16, BFLOAT16)}
