"""The random errors of one node in one simulated run.

A rounding error is a function of the number that is rounded, and not of its position. So equal numbers round
alike, as they do in a kernel, and an element gets the same error in whichever tile it is computed.
"""

from typing import NamedTuple

import numpy as np

from ulpcheck.oracles.arrays import asarray
from ulpcheck.oracles.formats import FLOAT64, Array

# A grid is up to this much coarser than the format's, which moves every number far enough along it.
_STRETCH = 0.25


class Chance(NamedTuple):
    """Each field is uniform on [0, 1)."""

    stretch: float
    phase: float
    coin: float
    pattern: float

    def again(self) -> "Chance":
        """For a second error of the same node: the digits of these draws that have not been used."""
        return Chance(*(each * 1024 % 1 for each in self))

    @property
    def sign(self) -> float:
        return 1.0 if self.coin < 0.5 else -1.0

    def rounding(self, value: Array, most: Array | float, phase: float = 0) -> Array:
        """That of rounding to nearest, on a random grid whose half step is about `most`."""
        step = FLOAT64.spacing(asarray(most)) * ((1 + _STRETCH * self.stretch) / FLOAT64.unit)
        steps = value / step + phase
        error = asarray((np.rint(steps) - steps) * step, dtype=np.float64)
        if np.isfinite(error.sum()):
            return error
        return np.where(np.less(most, FLOAT64.smallest_normal), 0, error)

    def scattered(self, value: Array, most: Array | float) -> Array:
        """Likewise, but as large for a value of zero as for any other."""
        return self.rounding(value, most, self.phase)

    def by_position(self, size: Array) -> Array:
        """Up to `size`, and different even for equal numbers, as where a sum's order follows its place."""
        seed = int(self.stretch * 2**53)
        return asarray(size * np.random.default_rng(seed).uniform(-1, 1, size.shape))

    def shared(self, value: Array, size: Array | float) -> Array:
        """The same way in every element: up or down, or else towards zero or away from it."""
        signed = np.multiply(size, self.sign)
        return asarray(signed if self.pattern < 0.5 else signed * np.copysign(1.0, value))
