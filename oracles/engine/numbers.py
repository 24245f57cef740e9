"""The two kinds of number that a formula's exact values are computed in: the screen's, and mpmath's."""

import math
from collections.abc import Callable
from contextvars import ContextVar
from functools import cache
from typing import Any

import mpmath
import numpy as np
from mpmath import libmp

from ulpcheck.oracles.arithmetic import Arithmetic
from ulpcheck.oracles.arrays import asarray
from ulpcheck.oracles.formats import FLOAT32, FLOAT64, Array

# Private, so that a user's mp.dps is neither read nor changed.
MP = mpmath.mp.clone()
MP.prec = 160
# Past this erf is 1. Within half of such a step, three points give its integral to 2^-68 of itself.
_ERF_END, _ERF_STEPS = 7, 256
# The rule's places in [0, 2], with their weights in ninths.
_GAUSS = (1 - math.sqrt(3 / 5), 5), (1, 8), (1 + math.sqrt(3 / 5), 5)


class Evaluator:
    """Arrays of numbers far more precise than the kernel's. +, - and * are numpy's own.

    These are the screen's: hardware floats, which are precise enough to decide all but close calls.
    """

    scale = 1  # its tiles are this many times the usual size
    is_threaded = True

    def __init__(self, name: str, dtype: type[Any], unit: float) -> None:
        self.name, self.dtype, self.unit = name, dtype, unit

    def placed(self, array: Array) -> Array:
        """The same numbers in the same dtype, in the memory that this evaluator computes in."""
        return np.asarray(array)

    def lift(self, array: Array) -> Array:
        return _in_float64(self.placed(array)).astype(self.dtype, copy=False)

    def number(self, exact: Any) -> Array:
        """One of mpmath's, to this evaluator's whole precision."""
        nearest = float(exact)
        return asarray(self.lift(asarray(nearest)) + float(exact - nearest))

    def apply(self, function: str, *values: Array) -> Array:
        """The function that numpy calls `function`, with IEEE results at poles and outside its domain."""
        return self._erf(*values) if function == "erf" else asarray(getattr(np, function)(*values))

    def is_finite(self, values: Array) -> Array:
        return asarray(np.isfinite(values))

    def sum(self, values: Array, axes: tuple[int, ...]) -> Array:
        if self.dtype is not np.longdouble:
            return asarray(values.sum(axes, keepdims=True, initial=self.lift(np.zeros(1))[0]))
        # With few bits to spare the order matters, and numpy sums pairwise only along contiguous memory.
        last = tuple(range(-len(axes), 0))
        rows = np.ascontiguousarray(np.moveaxis(values, axes, last))
        return asarray(np.moveaxis(rows.sum(last, keepdims=True), last, axes))

    def max(self, values: Array, axes: tuple[int, ...]) -> Array:
        return asarray(values.max(axes, keepdims=True, initial=-np.inf))

    def lower(self, values: Array) -> Array:
        return asarray(values, dtype=np.float64)

    def size(self, values: Array) -> Array:
        return asarray(np.abs(self.lower(values)))

    def doubt(self, arithmetic: Arithmetic) -> float:
        """This evaluator's own error, as a share of the bound.

        It is itself a kernel that runs the same formula, so its error is the bound scaled by the ratio of
        the unit roundoffs. The factor covers its functions' last ulp and its order of summation.
        """
        kernel_unit = min(arithmetic.unit, arithmetic.accumulator.unit)
        return 8 * self.unit / kernel_unit + 2.0**-40  # bounds themselves are computed in float64

    def _erf(self, x: Array) -> Array:
        """numpy has none. It is a table's nearest entry, plus the rest of its integral by Gauss's rule."""
        size = np.minimum(np.abs(x), _ERF_END)
        nearest = np.rint(np.nan_to_num(self.lower(size)) * _ERF_STEPS).astype(np.intp)
        half = (size - nearest / _ERF_STEPS) / 2
        heights = sum(weight * np.exp(-((size - half * place) ** 2)) for place, weight in _GAUSS)
        rest = half * heights * self.number(2 / (9 * MP.sqrt(MP.pi)))
        return asarray(np.copysign(_erf_table(self)[nearest] + rest, x))


@cache
def _erf_table(numbers: Evaluator) -> Array:
    return np.array([numbers.number(MP.erf(at / _ERF_STEPS)) for at in range(_ERF_END * _ERF_STEPS + 1)])


def _in_float64(array: Array) -> Array:
    if array.size < 1024 or next(size for size in reversed(array.shape) if size > 1) > 8:
        return asarray(array, np.float64, "C")
    # numpy pays for each row that it starts, which for rows this short is far more than their arithmetic. So
    # the longest axis goes innermost in memory, and numpy's results keep that order.
    order = np.argsort(array.shape, kind="stable")
    return asarray(array.transpose(order), np.float64, "C").transpose(np.argsort(order))


def _maximum(a: Any, b: Any) -> Any:
    return a if a >= b or MP.isnan(a) else b


def _power(a: Any, b: Any) -> Any:
    """Of a base that is not negative."""
    if a > 0 and MP.isfinite(a) and MP.isfinite(b):
        return _OWN["exp"](b * MP.log(a))
    return MP.mpf(float(np.power(float(a), float(b))))


def _angle(a: Any, b: Any) -> Any:
    """An infinity stands as a number far beyond the other."""
    return MP.atan2(*(MP.ldexp(MP.sign(each), 2**20) if MP.isinf(each) else each for each in (a, b)))


def _clamped(function: Callable[[Any], Any]) -> Callable[[Any], Any]:
    """For exp or sin of exp(1e11), mpmath asks GMP for an integer of 1e11 bits, and GMP aborts Python."""
    return lambda x: function(x if MP.mag(x) < 2048 else MP.ldexp(MP.sign(x), 2048))


_OWN: dict[str, Callable[..., Any]] = {
    **{name: _clamped(getattr(MP, name)) for name in ("exp", "expm1", "tanh", "sin", "cos")},
    "divide": lambda a, b: a / b,
    "rint": MP.nint,
    "trunc": lambda x: MP.sign(x) * MP.floor(abs(x)),
    "maximum": _maximum,
    "power": _power,
    "arctan2": _angle,
}


def _real(function: str) -> Callable[..., Any]:
    """mpmath's function, except that where it raises or turns complex the answer is IEEE's."""
    exact = _OWN.get(function) or getattr(MP, function)
    ieee = math.erf if function == "erf" else getattr(np, function)

    def real(*values: Any) -> Any:
        try:
            if all(map(MP.isfinite, values)) or function in ("maximum", "power", "arctan2"):
                result = exact(*values)
                if type(result) is MP.mpf:
                    return result
        except (ZeroDivisionError, OverflowError):
            pass
        # Only a finite argument's sign can matter here, and float() might lose it to underflow.
        stand_ins = [MP.sign(value) * 2 if MP.isfinite(value) else value for value in values]
        return MP.mpf(float(ieee(*map(np.float64, stand_ins))))

    return real


def _each(function: Callable[..., Any], *arrays: Array) -> Array:
    return asarray(np.frompyfunc(function, len(arrays), 1)(*arrays), dtype=object)


class Authority(Evaluator):
    """mpmath at 160 bits, with no limit on the exponent. Slow, and the last word."""

    is_threaded = False

    def lift(self, array: Array) -> Array:
        distinct, positions = np.unique(np.asarray(array, dtype=np.float64), return_inverse=True)
        numbers = _each(lambda x: MP.make_mpf(libmp.from_float(x)), distinct)
        return asarray(numbers[positions.reshape(np.shape(array))], dtype=object)

    def number(self, exact: Any) -> Array:
        return asarray(exact, dtype=object)

    def apply(self, function: str, *values: Array) -> Array:
        # Functions are the slow part, and half-precision or constant rows repeat their arguments.
        return _each(_real(function) if len(values) > 1 else cache(_real(function)), *values)

    def is_finite(self, values: Array) -> Array:
        return _each(MP.isfinite, values).astype(bool)

    def max(self, values: Array, axes: tuple[int, ...]) -> Array:
        largest = np.frompyfunc(_maximum, 2, 1, identity=MP.ninf)
        return asarray(largest.reduce(values, axes, keepdims=True), dtype=object)


MPMATH = Authority("mpmath", object, 2.0**-MP.prec)
DOUBLE = Evaluator("float64", np.float64, FLOAT64.unit)
EXTENDED = Evaluator("extended precision", np.longdouble, float(np.finfo(np.longdouble).eps) / 2)
# Gives what takes DOUBLE's place for a formula that is large enough to tile: a device's own float64.
FOR_LARGE: ContextVar[Callable[[], Evaluator]] = ContextVar("FOR_LARGE", default=lambda: DOUBLE)


def screen_for(arithmetic: Arithmetic) -> Evaluator:
    """The fastest evaluator with bits to spare over the kernel's arithmetic."""
    if FLOAT32.holds(arithmetic.working) and FLOAT32.holds(arithmetic.accumulator):
        return DOUBLE
    return EXTENDED if EXTENDED.unit < DOUBLE.unit else MPMATH
