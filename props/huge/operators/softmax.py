"""Huge cases of softmax and log_softmax."""

import numpy as np

from ulpcheck.errors import BadValue
from ulpcheck.oracles.formats import Array, Shape
from ulpcheck.props.huge import families
from ulpcheck.props.huge.families import LONG_SUM, Family, Part, Recipe, Sketch, Variant

# exp(-48) times 2**33 terms is far below float32's rounding, and exp(-48) far above its underflow.
ALONE = 48.0


def shapes(elements: int) -> dict[str, Shape]:
    return {**families.CLASS_COUNTS, "many rows": families.rows_of(50, elements), "one row": (1, elements)}


def logits(sketch: Sketch, axis: int) -> Array:
    """The marks of a row hold much of its probability. In a very long row, the last holds it all."""
    width = sketch.shape[axis]
    if width > LONG_SUM:
        return np.asarray(sketch.noise() + sketch.needles(axis, ALONE, 0))
    height = 0.7 * width.bit_length() - 1  # about log(width)
    return np.asarray(sketch.noise() + sketch.needles(axis, height, height - 1))


def _axis(sketch: Sketch) -> int:
    dim, rank = sketch.options["dim"], len(sketch.shape)
    if not -rank <= dim < rank:
        raise BadValue(f"dim={dim} does not fit shape {sketch.shape}; use {-rank} to {rank - 1}")
    return int(dim)


def _parts(shape: Shape) -> dict[str, Part]:
    return {"input": Part(shape, lambda sketch: logits(sketch, _axis(sketch)))}


def _scratch(recipe: Recipe) -> tuple[float, float]:
    """A contiguous copy of the input; and for backward, the output."""
    return recipe.layout != "contiguous", 1


FAMILIES = tuple(
    Family(
        name,
        shapes,
        lambda shape: [Variant(layout=layout) for layout in families.layouts(shape)],
        _parts,
        lambda sketch: families.summands(sketch, _axis(sketch)),
        scratch=_scratch,
        width=lambda shape, options: shape[options["dim"]],
    )
    for name in ("softmax", "log_softmax")
)
