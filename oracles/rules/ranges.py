"""The one rule for a product at the ends of the range.

a * (b * c) and (a * b) * c round equally often, so one bound serves every order, but for this: one partial
product can overflow, or underflow and then be multiplied by the remaining factors.
"""

from collections.abc import Sequence
from functools import reduce

import numpy as np

from ulpcheck.oracles.arithmetic import Arithmetic
from ulpcheck.oracles.arrays import asarray
from ulpcheck.oracles.formats import Array


def range_error(
    arithmetic: Arithmetic, factors: Sequence[Array | float], underflows: float, headroom: Array | float = 1
) -> Array:
    """No partial product exceeds that of the factors above 1, and nor does what multiplies an underflow.

    `underflows` is how many operations can underflow. A partial product must still fit `headroom` times over.
    """
    leverage = reduce(np.multiply, [np.maximum(factor, 1) for factor in factors])
    error, fits = leverage * (underflows * arithmetic.floor), leverage * headroom < arithmetic.working.largest
    return asarray(error if np.all(fits) else np.where(fits, error, np.inf))
