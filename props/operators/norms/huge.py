"""Huge cases of layer_norm and batch_norm."""

import math
from collections.abc import Sequence

import numpy as np

from ulpcheck.errors import BadValue
from ulpcheck.oracles.formats import Array, Shape
from ulpcheck.props.huge.case import HugePlan, RawTable, Variant, rows_of
from ulpcheck.props.huge.periods import LONG

AFFINE, RUNNING = ("weight", "bias"), ("running_mean", "running_var")
TALLEST = 2**12  # a needle, well within float16's range


def _spiked(raw: RawTable, axes: Sequence[int]) -> Array:
    """Any stretch of a period has the same variance, so needles hold most of it: the last, about a third."""
    axis = raw.longest(axes)
    needle = math.sqrt(raw.shape[axis]) if raw.shape[axis] > LONG else 0
    scale = math.ldexp(1, min(TALLEST.bit_length() - int(needle).bit_length(), 0))
    noise = raw.noise()
    return np.asarray(scale * (noise + 0.5 + raw.needles(axis, needle, needle / 2) * (1 + noise / 16)))


def _tables(raw: RawTable, axes: Sequence[int], channels: int) -> dict[str, Array]:
    near_zero = {name: raw.beside(name, (channels,)).noise() / 4 for name in ("bias", "running_mean")}
    near_one = {name: 1 + raw.beside(name, (channels,)).noise() / 8 for name in ("weight", "running_var")}
    return {"input": _spiked(raw, axes), **near_zero, **near_one}


def _batch_shapes(elements: int) -> list[Shape]:
    """Two channels, many, and nothing but channels."""
    return [(1, 2, -(-elements // 100), 50), (1031, -(-elements // 1031)), (1, elements)]


def _per_channel(shape: Shape) -> int:
    return math.prod(shape) // shape[1]


def _batch_variants(shape: Shape) -> list[Variant]:
    if len(shape) < 2:
        raise BadValue(f"batch_norm takes the shape N,C or N,C,..., not {shape}")
    inference = Variant({"training": False}, optional=AFFINE + RUNNING, needs=RUNNING)
    if _per_channel(shape) == 1:
        return [inference._replace(optional=RUNNING)]
    return [Variant({"training": True}, optional=AFFINE + RUNNING), inference]


def _reduced(raw: RawTable) -> list[int]:
    return [0, *range(2, len(raw.shape))]


def _batch_upstream(raw: RawTable) -> Array:
    """Scaled down by the other axes that are summed, so that the bias gradient fits float16."""
    axis = raw.longest(_reduced(raw))
    others = _per_channel(raw.shape) // raw.shape[axis]
    return np.ldexp(raw.summands(axis), -(others.bit_length() - 1))


LAYER_NORM = HugePlan(
    lambda elements: [rows_of(50, elements), (1, elements)],
    # Beside a few rows, the parameters would be as large as the input.
    lambda shape: [Variant(optional=AFFINE if math.prod(shape[:-1]) > 8 else ())],
    lambda raw: _tables(raw, [-1], raw.shape[-1]),
    lambda raw: raw.summands(raw.longest(range(len(raw.shape)))),
    shaped=lambda shape: {"normalized_shape": shape[-1:]},
    row_bytes=lambda options: 8,  # a mean and a deviation, in float32 at most
    shares=lambda recipe: "weight" in recipe.optional,  # without one, the input's gradient cancels
)
BATCH_NORM = HugePlan(
    _batch_shapes,
    _batch_variants,
    lambda raw: _tables(raw, _reduced(raw), raw.shape[1]),
    _batch_upstream,
    row_bytes=lambda options: 24 if options["training"] else 8,  # a scale, a shift, and the sums behind them
    width=lambda shape, _: _per_channel(shape),
)
