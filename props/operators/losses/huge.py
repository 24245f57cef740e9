"""Huge cases of nll_loss and cross_entropy."""

from collections.abc import Callable
from functools import partial

import numpy as np

from ulpcheck.errors import BadValue
from ulpcheck.oracles.formats import Array, Shape
from ulpcheck.props.cases.values import portable_exp, portable_log
from ulpcheck.props.huge.case import LONG_SUM, HugePlan, RawTable, Variant
from ulpcheck.props.operators.softmax.huge import layouts, logits, shapes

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
    rows, classes = raw.line(0), raw.lines[raw.recipe.shape[1]]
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


def _losses(raw: RawTable) -> Array | None:
    """Rows of a sum have small losses, so that it fits float16, but for the marked rows, which carry it."""
    if raw.shape[0] == 1 or raw.options["reduction"] == "none":
        return None
    needle = min(max(raw.shape[0] / 64, 4), 1024)
    return raw.needles(0, needle, needle / 2, 1 / 8) * (0.5 + raw.stream.uniform(raw.line(0).classes, 1))


def _log_probabilities(raw: RawTable, targets: Array) -> Array:
    values: Array = -np.abs(raw.noise()) - 0.25
    if (losses := _losses(raw)) is not None:
        np.put_along_axis(values, targets, -losses, 1)
    return values


def _logits(raw: RawTable, targets: Array) -> Array:
    """A very long row keeps its one needle, on which its bound depends."""
    values = logits(raw, 1)
    if 1 < raw.shape[1] <= LONG_SUM and (losses := _losses(raw)) is not None:
        np.put_along_axis(values, targets, -np.inf, 1)
        weights = portable_exp(values) * raw.line(1).counts
        log_others = portable_log(np.add.accumulate(weights, 1)[:, -1:])  # in order, so the same everywhere
        np.put_along_axis(values, targets, log_others - losses - portable_log(1 - portable_exp(-losses)), 1)
    return values


def _tables(fill: Callable[[RawTable, Array], Array], raw: RawTable) -> dict[str, Array]:
    targets = _targets(raw.beside("target", raw.shape[:1]))
    weight = raw.beside("weight", raw.shape[1:]).noise()
    return {"input": fill(raw, np.maximum(targets, 0)[:, None]), "target": targets, "weight": 1 + weight / 8}


def _upstream(raw: RawTable) -> Array:
    return np.asarray((1 + raw.noise() / 8) * (LOSS_SCALE if raw.options["reduction"] == "mean" else 1))


NLL_LOSS = HugePlan(shapes, _variants, partial(_tables, _log_probabilities), _upstream)
# torch holds the log-probabilities; and for backward, their gradient too.
CROSS_ENTROPY = HugePlan(shapes, _variants, partial(_tables, _logits), _upstream, copies=(1, 2))
