"""Huge cases of nll_loss and cross_entropy."""

from collections.abc import Callable
from functools import partial

import numpy as np

from ulpcheck.errors import BadValue
from ulpcheck.oracles.formats import Array, Shape
from ulpcheck.props.cases.values import portable_exp, portable_log
from ulpcheck.props.huge.case import (
    LONG_SUM,
    HugePlan,
    HugeRecipe,
    RawTable,
    TablePlan,
    Variant,
    layouts,
)
from ulpcheck.props.huge.periods import line_of
from ulpcheck.props.operators.softmax.huge import logits, shapes

LOSS_SCALE = 1024.0  # as in mixed-precision training, so that a mean's gradients do not all underflow


def _variants(shape: Shape) -> list[Variant]:
    if len(shape) != 2:
        raise BadValue(f"a loss takes the shape N,C here, not {shape}")
    weight = ("weight",) if shape[0] > 8 else ()  # beside a few rows, it would be as large as they are
    return [
        Variant({"reduction": reduction}, {"ignore_index": -100}, weight, layout)
        for layout in layouts(shape)
        for reduction in ("none", "sum", "mean")
    ]


def _targets(raw: RawTable) -> Array:
    """Where classes repeat, only a mark names a single one."""
    rows, classes = raw.line(0), line_of(raw.lines, raw.recipe.shape[1])
    first = classes.period if classes.marks else 0
    targets = first + raw.stream.integers(classes.classes - first, rows.classes)
    # The last logit carries a long row, so its loss would be nothing.
    targets[-1] = max(classes.classes - 1 - (classes.length > LONG_SUM), first)
    ignore_index = raw.recipe.options.get("ignore_index")
    if ignore_index is None:  # the kernel has not claimed to ignore anything
        return targets
    if ignore_index >= 0:
        raise BadValue("huge cases take only a negative ignore_index; leave it out of fixed")
    # Rounding in a very long sum would hide the marked rows, so they are the only ones to count.
    is_all = rows.length > LONG_SUM and raw.options["reduction"] != "none"
    ignored = np.arange(min(rows.period, rows.classes - 1))[slice(None) if is_all else slice(3, None, 5)]
    targets[ignored] = ignore_index
    return targets


def _with_losses(raw: RawTable, values: Array, at_target: Callable[[Array, Array], Array]) -> Array:
    """Rows of a sum have small losses, so that it fits float16, but for the marked rows, which carry it."""
    rows, targets = raw.shape[0], np.maximum(raw.built["target"], 0)[:, None]
    if rows == 1 or raw.options["reduction"] == "none":
        return values
    needle = min(max(rows / 64, 4), 1024)
    losses = raw.needles(0, needle, needle / 2, 1 / 8) * (0.5 + raw.stream.uniform(len(values), 1))
    np.put_along_axis(values, targets, -np.inf, 1)
    np.put_along_axis(values, targets, at_target(values, losses), 1)
    return values


def _log_probabilities(raw: RawTable) -> Array:
    return _with_losses(raw, -np.abs(raw.noise()) - 0.25, lambda _, losses: -losses)


def _logits(raw: RawTable) -> Array:
    def at_target(others: Array, losses: Array) -> Array:
        weights = portable_exp(others) * raw.line(1).counts
        log_total = portable_log(np.add.accumulate(weights, 1)[:, -1:])  # in sequence, so the same everywhere
        return np.asarray(log_total - losses - portable_log(1 - portable_exp(-losses)))

    values = logits(raw, 1)
    # A very long row keeps its one needle, on which its bound depends.
    return _with_losses(raw, values, at_target) if 1 < raw.shape[1] <= LONG_SUM else values


def _parts(fill: Callable[[RawTable], Array], shape: Shape) -> dict[str, TablePlan]:
    return {
        "target": TablePlan(shape[:1], _targets, indexes=shape[1]),
        "input": TablePlan(shape, fill),
        "weight": TablePlan(shape[1:], lambda raw: 1 + raw.noise() / 8),
    }


def _upstream(raw: RawTable) -> Array:
    return np.asarray((1 + raw.noise() / 8) * (LOSS_SCALE if raw.options["reduction"] == "mean" else 1))


def _nll_scratch(recipe: HugeRecipe) -> tuple[float, float]:
    return recipe.layout != "contiguous", 0


def _cross_entropy_scratch(recipe: HugeRecipe) -> tuple[float, float]:
    """The log-probabilities; and for backward, their gradient too."""
    return 1 + (recipe.layout != "contiguous"), 2


NLL_LOSS = HugePlan(shapes, _variants, partial(_parts, _log_probabilities), _upstream, scratch=_nll_scratch)
CROSS_ENTROPY = HugePlan(
    shapes, _variants, partial(_parts, _logits), _upstream, scratch=_cross_entropy_scratch
)
