"""Huge cases of nll_loss and cross_entropy."""

from collections.abc import Callable
from functools import partial

import numpy as np

from ulpcheck.errors import BadValue
from ulpcheck.oracles.formats import Array, Shape
from ulpcheck.props.cases.values import portable_exp, portable_log
from ulpcheck.props.huge import families
from ulpcheck.props.huge.families import LONG_SUM, Family, Part, Recipe, Sketch, Variant
from ulpcheck.props.huge.operators import softmax
from ulpcheck.props.huge.periods import line_of

LOSS_SCALE = 1024.0  # as in mixed-precision training, so that a mean's gradients do not all underflow


def _variants(shape: Shape) -> list[Variant]:
    if len(shape) != 2:
        raise BadValue(f"a loss takes the shape N,C here, not {shape}")
    weight = ("weight",) if shape[0] > 8 else ()  # beside a few rows, it would be as large as they are
    return [
        Variant({"reduction": reduction}, {"ignore_index": -100}, weight, layout)
        for layout in families.layouts(shape)
        for reduction in ("none", "sum", "mean")
    ]


def _targets(sketch: Sketch) -> Array:
    """Where classes repeat, only a mark names a single one."""
    rows, classes = sketch.line(0), line_of(sketch.lines, sketch.recipe.shape[1])
    first = classes.period if classes.marks else 0
    targets = first + sketch.stream.integers(classes.classes - first, rows.classes)
    # The last logit carries a long row, so its loss would be nothing.
    targets[-1] = max(classes.classes - 1 - (classes.length > LONG_SUM), first)
    ignore_index = sketch.recipe.options.get("ignore_index")
    if ignore_index is None:  # the kernel has not claimed to ignore anything
        return targets
    if ignore_index >= 0:
        raise BadValue("huge cases take only a negative ignore_index; leave it out of fixed")
    # Rounding in a very long sum would hide the marked rows, so they are the only ones to count.
    is_all = rows.length > LONG_SUM and sketch.options["reduction"] != "none"
    ignored = np.arange(min(rows.period, rows.classes - 1))[slice(None) if is_all else slice(3, None, 5)]
    targets[ignored] = ignore_index
    return targets


def _with_losses(sketch: Sketch, values: Array, at_target: Callable[[Array, Array], Array]) -> Array:
    """Rows of a sum have small losses, so that it fits float16, but for the marked rows, which carry it."""
    rows, targets = sketch.shape[0], np.maximum(sketch.built["target"], 0)[:, None]
    if rows == 1 or sketch.options["reduction"] == "none":
        return values
    needle = min(max(rows / 64, 4), 1024)
    losses = sketch.needles(0, needle, needle / 2, 1 / 8) * (0.5 + sketch.stream.uniform(len(values), 1))
    np.put_along_axis(values, targets, -np.inf, 1)
    np.put_along_axis(values, targets, at_target(values, losses), 1)
    return values


def _log_probabilities(sketch: Sketch) -> Array:
    return _with_losses(sketch, -np.abs(sketch.noise()) - 0.25, lambda _, losses: -losses)


def _logits(sketch: Sketch) -> Array:
    def at_target(others: Array, losses: Array) -> Array:
        weights = portable_exp(others) * sketch.line(1).counts
        log_total = portable_log(np.add.accumulate(weights, 1)[:, -1:])  # in sequence, so the same everywhere
        return np.asarray(log_total - losses - portable_log(1 - portable_exp(-losses)))

    values = softmax.logits(sketch, 1)
    # A very long row keeps its one needle, on which its bound depends.
    return _with_losses(sketch, values, at_target) if 1 < sketch.shape[1] <= LONG_SUM else values


def _parts(fill: Callable[[Sketch], Array], shape: Shape) -> dict[str, Part]:
    return {
        "target": Part(shape[:1], _targets, indexes=shape[1]),
        "input": Part(shape, fill),
        "weight": Part(shape[1:], lambda sketch: 1 + sketch.noise() / 8),
    }


def _upstream(sketch: Sketch) -> Array:
    return np.asarray((1 + sketch.noise() / 8) * (LOSS_SCALE if sketch.options["reduction"] == "mean" else 1))


def _nll_scratch(recipe: Recipe) -> tuple[float, float]:
    return recipe.layout != "contiguous", 0


def _cross_entropy_scratch(recipe: Recipe) -> tuple[float, float]:
    """The log-probabilities; and for backward, their gradient too."""
    return 1 + (recipe.layout != "contiguous"), 2


FAMILIES = tuple(
    Family(name, softmax.shapes, _variants, partial(_parts, fill), _upstream, scratch=scratch)
    for name, fill, scratch in (
        ("nll_loss", _log_probabilities, _nll_scratch),
        ("cross_entropy", _logits, _cross_entropy_scratch),
    )
)
