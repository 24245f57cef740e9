"""Huge cases of softmax and log_softmax."""

import math

import numpy as np

from ulpcheck.errors import BadValue
from ulpcheck.oracles.formats import Array, Shape
from ulpcheck.props.huge.case import LONG_SUM, HugePlan, RawTable, Variant, rows_of

CLASS_COUNTS = [(8192, 52100), (20480, 50000)]
# exp(-48) times 2**33 terms is far below float32's rounding, and exp(-48) far above its underflow.
ALONE = 48.0


def shapes(elements: int) -> list[Shape]:
    return [*CLASS_COUNTS, rows_of(50, elements), (1, elements)]


def layouts(shape: Shape) -> list[str]:
    """torch copies a permuted tensor, which leaves no room for the largest shapes."""
    can_be_permuted = sum(size > 1 for size in shape) > 1 and math.prod(shape) < 2**31
    return ["contiguous", "permuted"] if can_be_permuted else ["contiguous"]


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


SOFTMAX = HugePlan(
    shapes,
    lambda shape: [Variant(layout=layout) for layout in layouts(shape)],
    lambda raw: {"input": logits(raw, _axis(raw))},
    lambda raw: raw.summands(_axis(raw)),
    copies=(0, 1),  # the output
    width=lambda shape, options: shape[options["dim"]],
)
