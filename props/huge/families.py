"""How an operator describes its huge cases: shapes, and the table of each tensor.

Stored tokens depend on the tables, so their values come from a Stream by correctly rounded operations alone.
"""

import importlib
import math
import pkgutil
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cache
from typing import Any, NamedTuple

import numpy as np

from ulpcheck.errors import BadValue
from ulpcheck.oracles.formats import Array, Shape
from ulpcheck.props.cases.values import Stream
from ulpcheck.props.huge import operators
from ulpcheck.props.huge.periods import Line, Lines, line_of, table_shape

# Past this many terms, a sum in any order may be off by 2**-8, and only needles keep its bound narrow.
LONG_SUM = 2**16
CLASS_COUNTS = {"classes": (8192, 52100), "more classes": (20480, 50000)}


@dataclass(frozen=True)
class Recipe:
    """All that a huge case is rebuilt from. `options` holds those that were chosen, and not the defaults."""

    operator: str
    shape: Shape  # the first tensor's
    dtypes: Mapping[str, str]  # by argument; "" is that of the rest
    layout: str = "contiguous"
    options: Mapping[str, Any] = field(default_factory=dict)
    optional: tuple[str, ...] = ()  # the optional tensors that are passed
    upstream: str = "none"  # "own"; or "shared", where one buffer is both the input and the upstream gradient
    seed: int = 0


@dataclass(frozen=True)
class Sketch:
    """What a table is filled from. `shape` is the huge tensor's, and `built` has the tables before it."""

    recipe: Recipe
    options: Mapping[str, Any]
    shape: Shape
    lines: Lines
    stream: Stream
    built: Mapping[str, Array]

    def noise(self) -> Array:
        return self.stream.normal(*table_shape(self.lines, self.shape))

    def line(self, axis: int) -> Line:
        return line_of(self.lines, self.shape[axis])

    def needles(self, axis: int, last: float, others: float, rest: float = 0.0) -> Array:
        """`last` at the end of `axis`, `others` at its other marks, and `rest` elsewhere. It broadcasts."""
        line = self.line(axis)
        values = np.where(np.arange(line.classes) < line.period, rest, others)
        values[-1] = last
        return values.reshape(-1, *[1] * (len(self.shape) - axis % len(self.shape) - 1))

    def longest(self, axes: Sequence[int]) -> int:
        return max(axes, key=lambda axis: self.shape[axis])


class Part(NamedTuple):
    shape: Shape
    fill: Callable[[Sketch], Array]
    indexes: int = 0  # for integers: the length of the axis whose classes they name, where not negative


class Variant(NamedTuple):
    """A kernel must take `options`, or it is not given this case. It gets `extras` if it takes them."""

    options: Mapping[str, Any] = {}
    extras: Mapping[str, Any] = {}
    optional: tuple[str, ...] = ()
    layout: str = "contiguous"
    needs: tuple[str, ...] = ()  # those of `optional` that it cannot do without


@dataclass(frozen=True)
class Family:
    operator: str
    shapes: Callable[[int], Mapping[str, Shape]]  # by name, given a number of elements to reach
    variants: Callable[[Shape], Sequence[Variant]]  # raises ValueError for a shape that it cannot use
    parts: Callable[[Shape], Mapping[str, Part]]
    upstream: Callable[[Sketch], Array] = Sketch.noise
    # Options that repeat the shape, which is not the same for the kernel and for the tables.
    shaped: Callable[[Shape], Mapping[str, Any]] = lambda shape: {}
    # What torch holds beside arguments and results, forward and backward, in sizes of the first tensor.
    scratch: Callable[[Recipe], tuple[float, float]] = lambda recipe: (0, 0)
    # How many elements are reduced together, given the shape and the options. Known faults ask.
    width: Callable[[Shape, Mapping[str, Any]], int] = lambda shape, options: shape[-1]
    # Whether the gradients still say something if the input is also the upstream gradient.
    shares: Callable[[Recipe], bool] = lambda recipe: False
    reference: str = ""  # which of torch's kernels, if not the first


@cache
def built_in() -> dict[str, Family]:
    found = pkgutil.iter_modules(operators.__path__, f"{operators.__name__}.")
    modules = [importlib.import_module(each.name) for each in found]
    return {family.operator: family for module in modules for family in module.FAMILIES}


def find(operator: str) -> Family:
    if operator not in built_in():
        raise BadValue(f"{operator} has no huge cases; these have: {', '.join(sorted(built_in()))}")
    return built_in()[operator]


def rows_of(width: int, elements: int) -> Shape:
    return -(-elements // width), width


def layouts(shape: Shape) -> list[str]:
    """torch copies a permuted tensor, which leaves no room for the largest shapes."""
    return ["contiguous", "permuted"][
        : 1 + (sum(size > 1 for size in shape) > 1 and math.prod(shape) < 2**31)
    ]


def summands(sketch: Sketch, axis: int) -> Array:
    """Terms of a sum along `axis`, with needles that together weigh about as much as all the others.

    So a lost needle shows, and so does an accumulator that stalls. The total stays within float16's range.
    """
    length = sketch.shape[axis]
    scale = math.ldexp(1, min(LONG_SUM.bit_length() - length.bit_length(), 0))
    needle, noise = max(length / 32, 4), sketch.noise()
    return np.asarray(scale * (noise + sketch.needles(axis, needle, needle / 4) * (1 + noise / 8)))
