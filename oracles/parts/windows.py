"""Windows: which input positions each output of a convolution or a pooling reads, in any rank."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from ulpcheck.errors import BadValue
from ulpcheck.oracles.bounded import Bounded, where
from ulpcheck.oracles.formats import Array, Shape
from ulpcheck.oracles.functions import with_gradient

Sizes = int | Sequence[int]
HOLE = -1  # a tap that reads no input: padding, an overhang, or the end of a shorter window


class Windows(NamedTuple):
    """`table[output, tap]` is a position in the input, or HOLE. All three are counted row-major."""

    inputs: Shape
    outputs: Shape
    table: Array

    @property
    def inside(self) -> Array:
        return np.asarray(self.table != HOLE)

    @property
    def overlap(self) -> int:
        """The most windows that read one element."""
        return int(np.bincount(self.table[self.inside]).max(initial=0))

    def transposed(self) -> "Windows":
        """For each input position and tap, the window that reads it there. For sliding windows only."""
        table = np.full((math.prod(self.inputs), self.table.shape[1]), HOLE)
        outputs, taps = np.nonzero(self.inside)
        table[self.table[outputs, taps], taps] = outputs
        return Windows(self.outputs, self.inputs, table)

    def gather(self, x: Bounded, fill: float) -> Bounded:
        """`x`, whose last axis is the input positions, as (..., outputs, taps) with `fill` in the holes."""
        inside = self.inside
        if inside.all():
            return x.take(self.table, -1)
        if not inside.any():
            return x.constant(fill).expand((*x.shape[:-1], *inside.shape))
        # A hole reads whatever was read last, so that a tile of windows needs only a tile of the input.
        slots = np.flatnonzero(inside)
        read = self.table.ravel()[slots]
        nearby = read[np.maximum(np.cumsum(inside) - 1, 0)].reshape(inside.shape)

        def without_holes(g: Bounded, _: Bounded) -> Bounded:
            return g.reshape(*x.shape[:-1], inside.size).take(slots, -1)

        return with_gradient(where(inside, x.take(nearby, -1), fill), (x.take(read, -1), without_holes))


class Slide(NamedTuple):
    """How a window moves along one axis. `before` and `after` are the padding."""

    taps: int
    stride: int = 1
    dilation: int = 1
    before: int = 0
    after: int = 0
    ceil_mode: bool = False

    @property
    def span(self) -> int:
        return (self.taps - 1) * self.dilation + 1

    def count(self, size: int) -> int:
        """How many windows fit. With `ceil_mode` the last may overhang, unless it starts past the input."""
        overhang = self.stride - 1 if self.ceil_mode else 0
        count = (size + self.before + self.after - self.span + overhang) // self.stride + 1
        return count - (self.ceil_mode and (count - 1) * self.stride >= size + self.before)

    def covered(self, count: int) -> int:
        """The least size along which `count` whole windows fit."""
        return (count - 1) * self.stride + self.span - self.before - self.after

    def positions(self, count: int) -> Array:
        return np.arange(count)[:, None] * self.stride + np.arange(self.taps) * self.dilation - self.before


def slides(
    rank: int,
    kernel_size: Sizes,
    stride: Sizes | None = None,
    padding: Sizes | str = 0,
    dilation: Sizes = 1,
    ceil_mode: bool = False,
) -> list[Slide]:
    """From torch's arguments."""
    named = {"kernel_size": kernel_size, "stride": stride or kernel_size, "dilation": dilation}
    sides = per_axis("padding", 0 if isinstance(padding, str) else padding, rank)
    steps = (per_axis(name, each, rank) for name, each in named.items())
    axes = [Slide(*each) for each in zip(*steps, sides, sides, [bool(ceil_mode)] * rank, strict=True)]
    if padding == "same":
        return [axis._replace(before=(axis.span - 1) // 2, after=axis.span // 2) for axis in axes]
    return axes


def sliding(sizes: Shape, axes: Sequence[Slide], counts: Shape | None = None) -> Windows:
    counts = counts or tuple(axis.count(size) for size, axis in zip(sizes, axes, strict=True))
    if min(*counts, *sizes) < 1:
        raise BadValue(f"no window of size {tuple(x.span for x in axes)} fits in {sizes} with this padding")
    return _product(sizes, [axis.positions(count) for axis, count in zip(axes, counts, strict=True)])


def adaptive_windows(shape: Shape, output_size: int | Sequence[int | None], rank: int) -> Windows:
    """Of n windows over s positions, the i-th runs from floor(i s / n) to ceil((i + 1) s / n). None is s."""
    sizes, axes = spatial_sizes(shape, rank), []
    wanted = output_size if isinstance(output_size, Sequence) else [output_size] * rank
    if len(wanted) != rank:
        raise BadValue(f"output_size must be one number or {rank} of them, not {output_size!r}")
    if min(sizes) < 1:
        raise BadValue(f"there is nothing to pool in spatial sizes {sizes}")
    for size, given in zip(sizes, wanted, strict=True):
        edges = np.arange((count := size if given is None else given) + 1)[:, None] * size
        starts, stops = edges[:-1] // max(count, 1), -(-edges[1:] // max(count, 1))
        positions = starts + np.arange((stops - starts).max(initial=1))
        axes.append(np.where(positions < stops, positions, HOLE))
    return _product(sizes, axes)


def per_axis(name: str, value: Sizes, rank: int) -> Shape:
    """An argument that torch takes as one number, or as one for each spatial axis."""
    values = tuple(value) if isinstance(value, Sequence) else (value,)
    if len(values) not in (1, rank):
        raise BadValue(f"{name} must be one number or {rank} of them, not {value!r}")
    return values * (rank // len(values))


def spatial_sizes(shape: Shape, rank: int) -> Shape:
    if len(shape) - rank not in (1, 2):
        raise BadValue(f"input has shape {shape}; it must be ([batch,] channels) and {rank} spatial size(s)")
    return shape[-rank:]


def _product(sizes: Shape, axes: Sequence[Array]) -> Windows:
    """The windows whose positions along each axis are `axes`."""
    table = np.zeros((1, 1), dtype=np.intp)
    for size, positions in zip(sizes, axes, strict=True):
        outer, inner = table[:, None, :, None], positions[:, None, :]
        joined = np.where((outer != HOLE) & (inner >= 0) & (inner < size), outer * size + inner, HOLE)
        table = joined.reshape(len(table) * len(positions), table.shape[1] * positions.shape[1])
    return Windows(sizes, tuple(map(len, axes)), table)
