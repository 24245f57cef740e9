"""nll_loss, cross_entropy and logsumexp."""

import math
from collections.abc import Callable
from typing import Any

import numpy as np
import torch.nn.functional as F

from ulpcheck.oracles import losses as oracle
from ulpcheck.oracles.formats import FLOAT16, FLOATS, Array
from ulpcheck.props.cases import scanning
from ulpcheck.props.cases.case import Case, RawTensor
from ulpcheck.props.cases.layouts import place
from ulpcheck.props.cases.operator import FLAG, INTEGER, Option, Reference, Sampling, Tensor, one_of
from ulpcheck.props.cases.plan import Plan, Scenario, unless_brief
from ulpcheck.props.cases.sizes import Axis
from ulpcheck.props.cases.values import FAMILIES, WELL_MIXED, edges
from ulpcheck.props.operators.losses.huge import CROSS_ENTROPY, NLL_LOSS
from ulpcheck.props.operators.shared import FRACTION, is_stated, one_or_more, operator_for, signed
from ulpcheck.props.operators.softmax import LOGITS, probabilities, rows_along_dim

# A target's form chooses its classes, and its family's masked elements are the ignored ones.
_FORMS = ["edges"] * 4 + ["anywhere", "anywhere", "in turn", "likeliest", "needles", "masked too"]
_IGNORED = {"none": "normal", "some": "masked", "a block": "masked_block", "all": "masked_rows"}
_REDUCTIONS = ("none", "sum", "mean")


def _rows(logits: Array) -> Array:
    axis = min(logits.ndim - 1, 1)
    return np.moveaxis(logits, axis, -1).reshape(-1, logits.shape[axis])


def _of_each_row(function: Callable[[Array], Array], logits: Array) -> Array:
    """In float64, and a few rows at a time, since logits may be gigabytes."""
    parts = np.array_split(logits, logits.size // 2**20 + 1)
    return np.concatenate([function(each.astype(np.float64)) for each in parts])


def _classes(raw: RawTensor, logits: Array) -> Array:
    (rows, count), form = logits.shape, raw.tensor.form
    if form == "in turn":
        return np.resize(np.arange(count), rows)
    if form == "likeliest":
        return _of_each_row(lambda each: each.argmax(1), logits)
    if form == "needles":  # the cheapest, but the costliest in the end rows and two more, which carry the sum
        cost, places = np.abs if raw.recipe.operator == "nll_loss" else np.negative, edges(rows)
        needles = [*places[:2], *np.take(places, raw.stream.integers(len(places), 2))]
        classes = _of_each_row(lambda each: cost(each).argmin(1), logits)
        classes[needles] = _of_each_row(lambda each: cost(each).argmax(1), logits[needles])
        return classes
    classes = raw.stream.integers(count, rows)
    if form == "edges":  # the last class, the first, and those beside block edges; then any
        first = edges(count)[:rows]
        classes[: len(first)] = first
    return classes


def _indices(raw: RawTensor) -> Array:
    logits = _rows(raw.built["input"])
    classes = _classes(raw, logits)
    if raw.tensor.form != "masked too":  # one infinite loss would hide all the others
        masked = logits[np.arange(len(logits)), classes].astype(np.float64) == -np.inf
        classes[masked] = _of_each_row(lambda rows: rows.argmax(1), logits[masked])
    ignore_index, ignored = raw.recipe.options["ignore_index"], raw.values.ravel() < -FLOAT16.largest
    classes[classes == ignore_index] = (ignore_index + 1) % logits.shape[1]
    if raw.tensor.layout == "broadcast" and not ignored.all():
        ignored[0] = False  # it may be the only one left
    return np.where(ignored, ignore_index, classes).reshape(raw.values.shape)


def _distributions(raw: RawTensor) -> Array:
    tensor = raw.tensor
    repeats = place(tensor.layout, tensor.shape, tensor.variant).strides[tensor.along[0]] == 0
    return np.full_like(raw.values, 1 / raw.values.shape[1]) if repeats else probabilities(raw)


def _weights(raw: RawTensor) -> Array:
    """Never negative, and positive for some target, so that a mean has something to divide by."""
    zeros = 0.3 if raw.tensor.form == "with zeros" else 0
    weights = np.where(raw.stream.uniform(*raw.values.shape) < zeros, 0, np.abs(raw.values))
    target = raw.built["target"]
    kept = target[target != raw.recipe.options["ignore_index"]] if target.dtype == np.int64 else []
    for needed in [0] if raw.tensor.layout == "broadcast" else kept[:1]:
        if weights[0, needed] < FLOAT16.smallest_normal:
            weights[0, needed] = 1
    return weights


def _plan_loss(plan: Plan) -> None:
    space, pins, soft = plan.space, plan.space.pins, False
    if space.operator.name == "cross_entropy":
        plan.option("label_smoothing", [0.0] * 6 + [0.1, 0.1, 0.5, 0.001, 1.0])
        kind = plan.option("target_kind", ["auto"] * 5 + ["probabilities"])
        is_given = "target" in space.fixed and space.fixed["target"].dtype.name in FLOATS
        soft = kind != "auto" or "target" in space.dtypes or is_given
    ranks = [len(pins["target"]) + (not soft)] if "target" in pins else [2, 2, 2, 2, 2, 3, 3, 4, 4, 5, 1]
    rank = plan.rank("input", ranks)
    plan.require(rank > 0, "input needs an axis of classes")
    axis, classes = min(rank - 1, 1), Axis("classes", "width", least=1)
    rows = [Axis(f"rows {each}", "rows") for each in range(rank - 1)]
    axes = [*rows[:axis], classes, *rows[axis:]]
    shapes = plan.shapes({"input": axes, "target": axes if soft else rows, "weight": [classes]})

    reduction = plan.option("reduction", _REDUCTIONS)
    # Libraries differ on a mean of nothing, so it is drawn only once the convention is stated.
    plan.option("all_ignored", ["nan", "zero"])
    needs_a_row = reduction == "mean" and not is_stated(plan, "all_ignored")
    plan.require(not needs_a_row or 0 not in shapes["input"], "an empty mean needs all_ignored to be stated")

    plan.tensor("input", shapes["input"], axis)
    if soft:
        families = ["normal", WELL_MIXED, "confident", "needle", "masked", "constant"]
        plan.tensor("target", shapes["target"], axis, families=families, form="probabilities")
    else:
        _plan_indices(plan, shapes["target"], shapes["weight"][0], needs_a_row)
    families = ["normal", "normal", WELL_MIXED, "uniform", "exact", "ties", "wide"]
    plan.tensor("weight", shapes["weight"], families=families)


def _plan_indices(plan: Plan, shape: tuple[int, ...], classes: int, needs_a_row: bool) -> None:
    marks = [-100, 0, classes - 1, -1, classes, 255, classes // 2]
    mark = plan.choose("mark", range(len(marks))) if plan.varies("ignore_index") else 0
    ignore_index = plan.option("ignore_index", [marks[mark]])
    plan.require(not needs_a_row or (classes, ignore_index) != (1, 0), "the only class is ignored")
    # A kernel that does not name ignore_index has not claimed to ignore anything, not even -100.
    patterns = ["none"]
    if is_stated(plan, "ignore_index"):
        patterns += ["none"] * 3 + ["some"] * 6 + ["a block"] + ([] if needs_a_row else ["all"])
    family, form = _IGNORED[plan.choose("ignored", patterns)], plan.choose("form target", _FORMS)
    plan.tensor("target", shape, range(len(shape)), families=[family], form=form, dtype="int64")


def _plan_logsumexp(plan: Plan) -> None:
    plan.option("keepdim", [False, True])
    plan.tensor("input", *rows_along_dim(plan, "input"), families=list(FAMILIES))


_PLAIN_LOSS = {"target_kind": "auto", "label_smoothing": 0.0, "has weight": False, "form weight": "positive"}
_PLAIN_TARGET = {"rank": 2, "mark": 0, "ignored": "none", "level target": 3, "form target": "edges"}


def _scenario(width: int, rows: int, values: str = "normal", level: int = 0, **prefer: Any) -> Scenario:
    """A plain loss but for `prefer`, in whose names a double underscore stands for a space."""
    changes = {name.replace("__", " "): value for name, value in prefer.items()}
    return Scenario(width, rows, values, level, prefer=_PLAIN_LOSS | _PLAIN_TARGET | changes)


_CORNERS = (
    # Each way to name the ignored targets, beside each reduction and rank, with weights and without.
    *(
        _scenario(5, 30, mark=n, ignored="some", reduction=how, rank=2 + n % 3, has__weight=n % 2 == 0)
        for n, how in enumerate([*_REDUCTIONS[::-1] * 2, "mean"])
    ),
    *(_scenario(4, 9, reduction=each, ignored="all") for each in _REDUCTIONS[1:]),
    _scenario(9, 40, reduction="mean", has__weight=True, form__weight="with zeros"),
    _scenario(3, 24, rank=4, has__weight=True, layout__input="permuted"),
    # Every class that a byte can hold is some row's target.
    _scenario(256, 256, reduction="none", form__target="in turn"),
    _scenario(4100, 4, reduction="none"),  # targets on each side of the edge of a shard of classes
    *unless_brief(_scenario(131_073, 1, reduction="none")),  # the last of more classes than 17 bits count
    _scenario(3, 1025, reduction="mean", ignored="a block", level__target=1),
    _scenario(9, 24, "masked", 3, reduction="none", form__target="masked too"),
    _scenario(33, 7, "confident", 6, reduction="none", form__target="likeliest"),
    _scenario(2, 4097, "needle", 48, reduction="sum", form__target="needles"),
    _scenario(2, 66_001, reduction="mean"),  # more targets than float16 counts
)
_OF_CROSS_ENTROPY = (
    _scenario(6, 24, reduction="mean", has__weight=True, ignored="some", label_smoothing=0.5),
    _scenario(6, 24, reduction="none", ignored="some", label_smoothing=0.1),
    _scenario(6, 8, reduction="mean", has__weight=True, label_smoothing=0.1, target_kind="probabilities"),
    _scenario(4099, 2, "needle", 48, reduction="none", label_smoothing=0.5),
    _scenario(2, 4099, "normal", 6, reduction="mean", form__target="anywhere"),  # the sum overflows float16
    _scenario(32_770, 1, "masked_block", 1, reduction="none"),  # all of the first block, however long
)


def _facts(case: Case) -> dict[str, Any]:
    logits, target = _rows(case.tensors["input"]), case.tensors["target"]
    classes, is_soft = logits.shape[1], target.shape == case.tensors["input"].shape
    kept = np.zeros(0, np.int64) if is_soft else target[target != case.options["ignore_index"]]
    denominators = _of_each_row(lambda x: np.exp(x - x.max(1, keepdims=True)).sum(1), logits)
    scales = [scanning.largest(case.tensors[x]) for x in ("weight", "grad_output") if x in case.tensors]
    return {
        "weighted_gradient": math.prod(scales) / case.storage.largest,
        "classes": classes,
        "denominator": float(np.fmax.reduce(denominators, None, initial=0)),
        "total_weight": float(case.tensors.get("weight", np.ones(classes))[kept].astype(np.float64).sum()),
        "one_hot": not is_soft and not case.options.get("label_smoothing"),
    }


def _is_unbatched(case: Case) -> bool:
    return case.tensors["input"].ndim == 1


def _cross_entropy(input: Any, target: Any, target_kind: str = "auto", **others: Any) -> Any:
    return F.cross_entropy(input, target.detach() if target_kind == "detached" else target, **others)


_TARGET = Tensor("target", differentiable=False, dtypes=("int64",), forms=dict.fromkeys(_FORMS, _indices))
_COMMON = (
    Tensor("weight", differentiable=False, forms={"positive": _weights, "with zeros": _weights}),
    Option("ignore_index", INTEGER),
    Option("reduction", one_of(*_REDUCTIONS)),
    Option("all_ignored", one_of("nan", "zero")),
)
_NLL = operator_for(
    oracle.nll_loss, (LOGITS, _TARGET, *_COMMON), Sampling(_plan_loss, _CORNERS, huge=NLL_LOSS), _facts
)
_CROSS_ENTROPY = operator_for(
    oracle.cross_entropy,
    (
        LOGITS,
        Tensor("target", dtypes=("int64", *FLOATS), forms={**_TARGET.forms, "probabilities": _distributions}),
        *_COMMON,
        Option("label_smoothing", FRACTION),
        Option("target_kind", one_of("auto", "probabilities", "detached")),
    ),
    Sampling(_plan_loss, _CORNERS + _OF_CROSS_ENTROPY, huge=CROSS_ENTROPY),
    _facts,
    (Reference(signed(_cross_entropy, oracle.cross_entropy, "all_ignored"), aliases=(F.cross_entropy,)),),
)
_LOGSUMEXP = operator_for(
    oracle.logsumexp,
    (LOGITS, Option("dim", one_or_more(INTEGER)), Option("keepdim", FLAG)),
    Sampling(_plan_logsumexp, (Scenario(5, 4, "masked_rows"), Scenario(1025, 2, "masked_rows"))),
)

OPERATORS = (*(each.judged_with(may_refuse=_is_unbatched) for each in (_NLL, _CROSS_ENTROPY)), _LOGSUMEXP)
