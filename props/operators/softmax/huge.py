"""Huge cases of softmax and log_softmax."""

import numpy as np

from ulpcheck.errors import BadValue
from ulpcheck.oracles.formats import Array, Shape
from ulpcheck.props.huge.case import (
    CLASS_COUNTS,
    LONG_SUM,
    HugePlan,
    HugeRecipe,
    RawTable,
    TablePlan,
    Variant,
    layouts,
    rows_of,
    summands,
)

# exp(-48) times 2**33 terms is far below float32's rounding, and exp(-48) far above its underflow.
ALONE = 48.0


def shapes(elements: int) -> dict[str, Shape]:
    return {**CLASS_COUNTS, "many rows": rows_of(50, elements), "one row": (1, elements)}


def logits(raw: RawTable, axis: int) -> Array:
    """The marks of a row hold much of its probability. In a very long row, the last holds it all."""
    width = raw.shape[axis]
    if width > LONG_SUM:
        return np.asarray(raw.noise() + raw.needles(axis, ALONE, 0))
    height = 0.7 * width.bit_length() - 1  # about log(width)
    return np.asarray(raw.noise() + raw.needles(axis, height, height - 1))


def _axis(raw: RawTable) -> int:
    dim, rank = raw.options["dim"], len(raw.shape)
    if not -rank <= dim < rank:
        raise BadValue(f"dim={dim} does not fit shape {raw.shape}; use {-rank} to {rank - 1}")
    return int(dim)


def _parts(shape: Shape) -> dict[str, TablePlan]:
    return {"input": TablePlan(shape, lambda raw: logits(raw, _axis(raw)))}


def _scratch(recipe: HugeRecipe) -> tuple[float, float]:
    """A contiguous copy of the input; and for backward, the output."""
    return recipe.layout != "contiguous", 1


SOFTMAX = HugePlan(
    shapes,
    lambda shape: [Variant(layout=layout) for layout in layouts(shape)],
    _parts,
    lambda raw: summands(raw, _axis(raw)),
    scratch=_scratch,
    width=lambda shape, options: shape[options["dim"]],
)
