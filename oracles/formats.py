"""Binary floating-point formats, as data."""

import math
from collections.abc import Callable, Iterable
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ulpcheck.oracles.arrays import asarray

Array = NDArray[Any]
Shape = tuple[int, ...]

_EXPONENT_FIELD = 0x7FF << 52


@dataclass(frozen=True)
class Format:
    """`precision` significant bits, and normal exponents from `min_exponent` to `max_exponent`.

    Unless they are given, the least exponent and the largest number are as IEEE 754 has them.
    """

    name: str
    precision: int
    max_exponent: int
    min_exponent: int | None = None
    top: float | None = None
    beyond: float = math.inf  # what a number past the largest becomes: that largest, NaN or infinity

    @cached_property
    def unit(self) -> float:
        """The unit roundoff u: the largest relative error of one rounding to nearest."""
        return 2.0**-self.precision

    @cached_property
    def largest(self) -> float:
        return self.top or math.ldexp(2 - 2 * self.unit, self.max_exponent)

    @cached_property
    def overflow(self) -> float:
        """The least magnitude that rounds past the largest number."""
        return self.largest + self.unit * 2.0**self.max_exponent

    @cached_property
    def smallest_normal(self) -> float:
        return math.ldexp(1, 1 - self.max_exponent if self.min_exponent is None else self.min_exponent)

    @cached_property
    def smallest(self) -> float:
        """float64's is no result of arithmetic, which the CPU's mode could flush."""
        return 5e-324 if self.precision == 53 else self.smallest_normal * 2 * self.unit

    def holds(self, other: "Format") -> bool:
        """Whether every number of `other` is a number of this format."""
        has_range = self.largest >= other.largest and self.smallest_normal <= other.smallest_normal
        return self.precision >= other.precision and has_range

    @property
    def quantises(self) -> bool:
        """A cast to 8 bits or fewer is part of what a formula means, and no rounding that it may skip."""
        return self.precision < 8

    def spacing(self, size: Array) -> Array:
        """One ulp at each float64 magnitude: the gap to the next number up."""
        bits = asarray(np.maximum(size, self.smallest_normal, dtype=np.float64)).view(np.int64)
        return asarray((bits & _EXPONENT_FIELD).view(np.float64) * (2 * self.unit))

    def rounding_error(self, size: Array) -> Array:
        """The largest error of rounding any number no larger than `size`: half an ulp."""
        # A power of two is itself exact, so the narrower gap below it is the one that counts.
        return asarray(self.spacing(size * (1 - 2.0**-53)) * 0.5)

    def round(self, values: Array | float, way: Callable[[Array], Array] = np.rint) -> Array:
        """Float64 values, rounded once, by default to nearest with ties to even, and returned as float64."""
        values = asarray(values, dtype=np.float64)
        with np.errstate(all="ignore"):
            step = self.spacing(np.fmin(np.abs(values), self.largest))
            rounded = way(values / step) * step
        return np.where(np.abs(rounded) > self.largest, np.copysign(self.beyond, values), rounded)

    @cached_property
    def saturating(self) -> "Format":
        """The same numbers, but whatever lies past the largest becomes that."""
        return replace(self, name=f"{self.name}, saturating", beyond=self.largest)


FLOAT64 = Format("float64", 53, 1023)
FLOAT32 = Format("float32", 24, 127)
FLOAT16 = Format("float16", 11, 15)
BFLOAT16 = Format("bfloat16", 8, 127)
TF32 = Format("tf32", 11, 127)

FORMATS = {each.name: each for each in (FLOAT64, FLOAT32, FLOAT16, BFLOAT16)}

# Each overflows as torch's cast does, or where torch has none, as ml_dtypes' does.
FLOAT8 = (
    Format("float8_e4m3fn", 4, 8, -6, 448, beyond=448),
    Format("float8_e5m2", 3, 15),
    Format("float8_e4m3fnuz", 4, 7, -7, beyond=math.nan),
    Format("float8_e5m2fnuz", 3, 15, -15, beyond=math.nan),
)
# The elements of block-scaled formats, and their scale, which has no sign and no zero. None is computed in.
IN_BLOCKS = (
    Format("float6_e2m3fn", 4, 2, 0, beyond=7.5),
    Format("float6_e3m2fn", 3, 4, -2, beyond=28),
    Format("float4_e2m1fn", 2, 2, 0, beyond=6),
    Format("float8_e8m0fnu", 1, 127, -127, beyond=math.nan),
)

# Those that hold a quantiser's codes, by such names as "e4m3".
ELEMENTS = {each.name.partition("_")[2].removesuffix("fn"): each for each in FLOAT8 + IN_BLOCKS[:-1]}
E8M0 = IN_BLOCKS[-1]

# All that a tensor can have. FORMATS are those that arithmetic is done in, and that are checked unasked.
FLOATS = FORMATS | {each.name: each for each in FLOAT8}


def narrowest(dtypes: Iterable[str]) -> Format:
    """That a kernel with tensors of those dtypes may round to. Beside fp8 it has float32 at the most."""
    formats = [FLOAT32 if FLOATS[name].quantises else FLOATS[name] for name in dtypes if name in FLOATS]
    return min(formats, key=lambda each: each.precision)
