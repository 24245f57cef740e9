"""Huge cases of layer_norm and batch_norm."""

import math
from collections.abc import Sequence

import numpy as np

from ulpcheck.errors import BadValue
from ulpcheck.oracles.formats import Array, Shape
from ulpcheck.props.cases import dtypes
from ulpcheck.props.huge.case import (
    HugePlan,
    HugeRecipe,
    RawTable,
    TablePlan,
    Variant,
    rows_of,
    summands,
)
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


def _parameters(size: int) -> dict[str, TablePlan]:
    fills = {
        "weight": lambda raw: 1 + raw.noise() / 8,
        "bias": lambda raw: raw.noise() / 4,
        "running_mean": lambda raw: raw.noise() / 4,
        "running_var": lambda raw: 1 + raw.noise() / 8,
    }
    return {name: TablePlan((size,), fill) for name, fill in fills.items()}


def _itemsize(recipe: HugeRecipe) -> int:
    return dtypes.NUMPY[recipe.dtypes[""]].itemsize


def _layer_shapes(elements: int) -> dict[str, Shape]:
    return {"many rows": rows_of(50, elements), "one row": (1, elements)}


def _layer_variants(shape: Shape) -> list[Variant]:
    # Beside a few rows, the parameters would be as large as the input.
    return [Variant(optional=AFFINE if math.prod(shape[:-1]) > 8 else ())]


def _layer_parts(shape: Shape) -> dict[str, TablePlan]:
    return {"input": TablePlan(shape, lambda raw: _spiked(raw, [-1])), **_parameters(shape[-1])}


def _layer_scratch(recipe: HugeRecipe) -> tuple[float, float]:
    """A mean and a deviation for each row, in float32 at most."""
    return (8 / _itemsize(recipe) / recipe.shape[-1],) * 2


def _batch_shapes(elements: int) -> dict[str, Shape]:
    return {
        "two channels": (1, 2, -(-elements // 100), 50),
        "many channels": (1031, -(-elements // 1031)),
        "only channels": (1, elements),
    }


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


def _batch_parts(shape: Shape) -> dict[str, TablePlan]:
    return {"input": TablePlan(shape, lambda raw: _spiked(raw, _reduced(raw))), **_parameters(shape[1])}


def _batch_upstream(raw: RawTable) -> Array:
    """Scaled down by the other axes that are summed, so that the bias gradient fits float16."""
    axis = raw.longest(_reduced(raw))
    others = _per_channel(raw.shape) // raw.shape[axis]
    return np.ldexp(summands(raw, axis), -(others.bit_length() - 1))


def _batch_scratch(recipe: HugeRecipe) -> tuple[float, float]:
    """A scale and a shift in float32 for each channel; and in training, the sums that they come from."""
    per_channel = 24 if recipe.options.get("training", True) else 8
    return (per_channel / _itemsize(recipe) / _per_channel(recipe.shape),) * 2


LAYER_NORM = HugePlan(
    _layer_shapes,
    _layer_variants,
    _layer_parts,
    lambda raw: summands(raw, raw.longest(range(len(raw.shape)))),
    shaped=lambda shape: {"normalized_shape": shape[-1:]},
    scratch=_layer_scratch,
    shares=lambda recipe: "weight" in recipe.optional,  # without one, the input's gradient cancels
)
BATCH_NORM = HugePlan(
    _batch_shapes,
    _batch_variants,
    _batch_parts,
    _batch_upstream,
    scratch=_batch_scratch,
    width=lambda shape, _: _per_channel(shape),
)
