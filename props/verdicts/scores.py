"""Comparing one output with its exact value and bound, element by element."""

from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np

from ulpcheck.oracles.arithmetic import Arithmetic
from ulpcheck.oracles.engine.ball import Ball
from ulpcheck.oracles.engine.regions import Region
from ulpcheck.oracles.formats import FORMATS, Array, Format
from ulpcheck.oracles.rules.rounding import rounding_error

# A bound larger than its own element still says something if it is this small beside the largest one.
_NEGLIGIBLE = 2.0**-10
_CLOSE_CALLS = 8


class Element(NamedTuple):
    ratio: float
    position: tuple[int, ...]
    got: float
    exact: float
    error: float
    bound: float
    oracle: str


@dataclass
class Score:
    """`resolution` is the least relative error, made in every element alike, that would have shown."""

    elements: int = 0
    failing: int = 0
    blind: int = 0  # elements whose bound says nothing
    resolution: float = np.inf
    worst: Element | None = None
    close_calls: list[Element] = field(default_factory=list)  # too near their bound for the screen

    @property
    def ratio(self) -> float:
        return self.worst.ratio if self.worst else 0.0

    @property
    def sees(self) -> bool:
        """Whether a wrong result could have been told from a right one."""
        return self.elements > 0 and (self.resolution < 1 or not self.blind)

    def consider(self, element: Element) -> None:
        if self.worst is None or element.ratio > self.worst.ratio:
            self.worst = element

    def add(self, got: Array, ball: Ball, region: Region, arithmetic: Arithmetic) -> None:
        """Scores the part of an output that lies in `region`."""
        if not got.size:
            return
        with np.errstate(all="ignore"):
            error, bound, ratio = measure(got, ball, arithmetic)
            self._add_sight(ball.size, bound, FORMATS[got.dtype.name])

            def element(flat: int) -> Element:
                index = np.unravel_index(flat, got.shape)
                position = tuple(
                    int(start + offset) for (start, _), offset in zip(region, index, strict=True)
                )
                numbers = map(float, (got[index], ball.value[index], error[index], bound[index]))
                return Element(float(ratio[index]), position, *numbers, ball.numbers.name)  # type: ignore[call-arg,arg-type]

            worst, doubt = element(int(ratio.argmax())), ball.numbers.doubt(arithmetic)
            if worst.ratio > 1 - doubt:
                is_close = np.abs(error - bound) < doubt * ball.error
                close = np.flatnonzero(is_close)
                self.close_calls += map(element, close[np.argsort(-ratio.flat[close])[:_CLOSE_CALLS]])
                self.close_calls = sorted(self.close_calls, reverse=True)[:_CLOSE_CALLS]
                decided = np.where(is_close, np.minimum(ratio, 1), ratio)
                self.failing += int((decided > 1).sum())
                worst = element(int(decided.argmax()))._replace(ratio=float(decided.max()))
        self.elements += got.size
        self.consider(worst)

    def _add_sight(self, size: Array, bound: Array, output: Format) -> None:
        relative = bound / size
        # A result that is checked bit for bit shows any change large enough to survive rounding.
        finest = float(np.fmin.reduce(relative, None, initial=np.inf))
        if finest == 0:  # as it also is beside an infinite value, which has no relative error
            finest = float(np.fmin.reduce(relative, None, initial=np.inf, where=size < np.inf))
        self.resolution = min(self.resolution, max(finest, output.unit / 2))
        if not relative.max() < 1:
            peak = float(size.max(initial=0, where=np.isfinite(size))) or 1.0
            is_wide = (bound >= size) & (bound > max(_NEGLIGIBLE * peak, output.smallest))
            self.blind += int((is_wide | np.isinf(bound)).sum())  # also where the exact value is NaN


def measure(got: Array, ball: Ball, arithmetic: Arithmetic) -> tuple[Array, Array, Array]:
    """Each element's error, its bound with the last rounding to storage, and the ratio of the two."""
    output, numbers = FORMATS[got.dtype.name], ball.numbers
    error = numbers.size(numbers.lift(got) - ball.value)
    bound = ball.errors
    if not output.holds(arithmetic.working):
        bound = np.asarray(bound + rounding_error(arithmetic, output, ball.reach, in_range=True))
    ratio = np.asarray(error / bound)
    if np.isfinite(ratio.max()) and np.isfinite(bound.max()):
        return error, bound, ratio

    given, exact, special = (
        np.asarray(got, np.float64),
        numbers.lower(ball.value),
        ~numbers.is_finite(ball.value),
    )
    # An infinity is as far from a number as that number is from overflowing.
    threshold = output.overflow if output.precision < 53 else output.largest
    error = np.where(np.isinf(given), np.maximum(threshold - np.sign(given) * exact, 0), error)
    matches = (given == exact) | (np.isnan(given) & np.isnan(exact))
    error = np.where(special, np.where(matches, 0, np.inf), np.where(np.isnan(error), np.inf, error))
    bound = np.where(special | np.isinf(given), ball.error, bound)
    return error, bound, np.where((error == 0) | np.isinf(bound), 0, error / bound)
