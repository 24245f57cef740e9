"""nll_loss, cross_entropy and logsumexp."""

from collections.abc import Callable
from dataclasses import replace
from functools import partial
from itertools import cycle
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F

from ulpcheck.errors import BadValue
from ulpcheck.oracles import losses as oracle
from ulpcheck.oracles.bounded import Bounded
from ulpcheck.oracles.formats import FLOAT16, FLOATS, Array
from ulpcheck.props.cases.case import Case, RawTensor
from ulpcheck.props.cases.layouts import place
from ulpcheck.props.cases.operator import (
    FLAG,
    INTEGER,
    Accepts,
    Diagnosing,
    Judging,
    Operator,
    Option,
    Reference,
    Sampling,
    Tensor,
    declared,
    one_of,
)
from ulpcheck.props.cases.plan import Plan, Scenario, unless_brief
from ulpcheck.props.cases.sizes import Axis
from ulpcheck.props.cases.values import FAMILIES, WELL_MIXED, edges
from ulpcheck.props.huge.case import HugeSampling
from ulpcheck.props.operators.losses.huge import CROSS_ENTROPY, NLL_LOSS
from ulpcheck.props.operators.shared import FRACTION, signed
from ulpcheck.props.operators.softmax import LOGITS, probabilities

# Targets. A form chooses the classes, and the family's masked elements are the ignored ones.

_IGNORED = {"none": "normal", "some": "masked", "a block": "masked_block", "all": "masked_rows"}
_IGNORE_INDEX: dict[str, Callable[[int], int]] = {
    "-100": lambda classes: -100,
    "first class": lambda classes: 0,
    "last class": lambda classes: classes - 1,
    "-1": lambda classes: -1,
    "past the end": lambda classes: classes,
    "255": lambda classes: 255,
    "middle class": lambda classes: classes // 2,
}


def _of_each_row(function: Callable[[Array], Array], logits: Array) -> Array:
    """In float64, and a few rows at a time, since logits may be gigabytes."""
    parts = np.array_split(logits, logits.size // 2**20 + 1)
    return np.concatenate([function(each.astype(np.float64)) for each in parts])


def _anywhere(raw: RawTensor, logits: Array) -> Array:
    return raw.stream.integers(logits.shape[1], len(logits))


def _at_edges(raw: RawTensor, logits: Array) -> Array:
    """The last class, the first, and those beside block edges; then any."""
    classes, first = _anywhere(raw, logits), edges(logits.shape[1])[: len(logits)]
    classes[: len(first)] = first
    return classes


def _in_turn(raw: RawTensor, logits: Array) -> Array:
    return np.resize(np.arange(logits.shape[1]), len(logits))


def _likeliest(raw: RawTensor, logits: Array) -> Array:
    return _of_each_row(lambda rows: rows.argmax(1), logits)


def _needles(cost: Callable[[Array], Array], raw: RawTensor, logits: Array) -> Array:
    """Each row's cheapest class, but its costliest in the end rows and two more, which so carry the sum."""
    places = edges(len(logits))
    rows = [*places[:2], *np.take(places, raw.stream.integers(len(places), 2))]
    classes = _of_each_row(lambda each: cost(each).argmin(1), logits)
    classes[rows] = _of_each_row(lambda each: cost(each).argmax(1), logits[rows])
    return classes


def _indices(choose: Callable[[RawTensor, Array], Array], raw: RawTensor, avoid_masked: bool = True) -> Array:
    given = raw.built["input"]
    logits = np.moveaxis(given, min(given.ndim - 1, 1), -1).reshape(raw.values.size, -1)
    classes = choose(raw, logits)
    if avoid_masked:  # one infinite loss would hide all the others
        masked = logits[np.arange(len(logits)), classes].astype(np.float64) == -np.inf
        classes[masked] = _of_each_row(lambda rows: rows.argmax(1), logits[masked])
    ignore_index, ignored = raw.recipe.options["ignore_index"], raw.values.ravel() < -FLOAT16.largest
    classes[classes == ignore_index] = (ignore_index + 1) % logits.shape[1]
    if raw.tensor.layout == "broadcast" and not ignored.all():
        ignored[0] = False  # it may be the only one left
    return np.where(ignored, ignore_index, classes).reshape(raw.values.shape)


def _index_forms(cost: Callable[[Array], Array]) -> dict[str, Callable[[RawTensor], Array]]:
    return {
        "edges": partial(_indices, _at_edges),
        "anywhere": partial(_indices, _anywhere),
        "in turn": partial(_indices, _in_turn),
        "likeliest": partial(_indices, _likeliest),
        "needles": partial(_indices, partial(_needles, cost)),
        "masked too": partial(_indices, _anywhere, avoid_masked=False),
    }


def _distributions(raw: RawTensor) -> Array:
    tensor = raw.tensor
    repeats = place(tensor.layout, tensor.shape, tensor.variant).strides[tensor.along[0]] == 0
    return np.full_like(raw.values, 1 / raw.values.shape[1]) if repeats else probabilities(raw)


def _weights(raw: RawTensor, zeros: float = 0) -> Array:
    """Never negative, and positive for some target, so that a mean has something to divide by."""
    weights = np.where(raw.stream.uniform(*raw.values.shape) < zeros, 0, np.abs(raw.values))
    target = raw.built["target"]
    kept = target[target != raw.recipe.options["ignore_index"]] if target.dtype == np.int64 else []
    for needed in [0] if raw.tensor.layout == "broadcast" else kept[:1]:
        if weights[0, needed] < FLOAT16.smallest_normal:
            weights[0, needed] = 1
    return weights


# Plans


def _is_stated(plan: Plan, name: str) -> bool:
    return plan.varies(name) or name in plan.space.fixed


def _plan_loss(plan: Plan, soft: bool = False) -> None:
    pins = plan.space.pins
    ranks = [len(pins["target"]) + (not soft)] if "target" in pins else [2, 2, 2, 2, 2, 3, 3, 4, 4, 5, 1]
    rank = plan.rank("input", ranks)
    plan.require(rank > 0, "input needs an axis of classes")
    axis, classes = min(rank - 1, 1), Axis("classes", "width", least=1)
    rows = [Axis(f"rows {each}", "rows") for each in range(rank - 1)]
    axes = [*rows[:axis], classes, *rows[axis:]]
    shapes = plan.shapes({"input": axes, "target": axes if soft else rows, "weight": [classes]})

    reduction = plan.option("reduction", ["none", "sum", "mean"])
    # Libraries differ on a mean of nothing, so it is drawn only once the convention is stated.
    plan.option("all_ignored", ["nan", "zero"])
    needs_a_row = reduction == "mean" and not _is_stated(plan, "all_ignored")
    plan.require(not needs_a_row or 0 not in shapes["input"], "an empty mean needs all_ignored to be stated")

    plan.tensor("input", shapes["input"], axis)
    if soft:
        ignore_index = plan.option("ignore_index", [plan.space.operator.defaults["ignore_index"]])
        plan.require(ignore_index < 0, "probabilities have no class to ignore")
        families = ["normal", WELL_MIXED, "confident", "needle", "masked", "constant"]
        plan.tensor("target", shapes["target"], axis, families=families, form="probabilities")
    else:
        _plan_indices(plan, shapes["target"], shapes["weight"][0], needs_a_row)
    families = ["normal", "normal", WELL_MIXED, "uniform", "exact", "ties", "wide"]
    plan.tensor("weight", shapes["weight"], families=families)


def _plan_indices(plan: Plan, shape: tuple[int, ...], classes: int, needs_a_row: bool) -> None:
    kind = plan.choose("ignore", list(_IGNORE_INDEX)) if plan.varies("ignore_index") else "-100"
    ignore_index = plan.option("ignore_index", [_IGNORE_INDEX[kind](classes)])
    plan.require(not needs_a_row or (classes, ignore_index) != (1, 0), "the only class is ignored")
    # A kernel that does not name ignore_index has not claimed to ignore anything, not even -100.
    patterns = ["none"]
    if _is_stated(plan, "ignore_index"):
        patterns += ["none"] * 3 + ["some"] * 6 + ["a block"] + ([] if needs_a_row else ["all"])
    forms = ["edges"] * 4 + ["anywhere", "anywhere", "in turn", "likeliest", "needles", "masked too"]
    family, form = _IGNORED[plan.choose("ignored", patterns)], plan.choose("form target", forms)
    plan.tensor("target", shape, range(len(shape)), families=[family], form=form, dtype="int64")


def _plan_cross_entropy(plan: Plan) -> None:
    space, defaults = plan.space, plan.space.operator.defaults
    kind = plan.option("target_kind", [defaults["target_kind"]] * 5 + ["probabilities"])
    plan.option("label_smoothing", [defaults["label_smoothing"]] * 6 + [0.1, 0.1, 0.5, 0.001, 1.0])
    is_given = "target" in space.fixed and space.fixed["target"].dtype.name in FLOATS
    _plan_loss(plan, soft=kind != "auto" or "target" in space.dtypes or is_given)


def _plan_logsumexp(plan: Plan) -> None:
    rank = plan.rank("input", [1, 2, 2, 2, 3, 3, 4, 5])
    dim = plan.option("dim", [-1] * max(rank, 1) + [*range(rank), *range(-rank, -1)])
    dims = dim if isinstance(dim, tuple) else (dim,)
    plan.require(all(-rank <= each < rank for each in dims), f"dim={dim} does not fit rank {rank}")
    plan.option("keepdim", [False, True])
    along = [each % rank for each in dims]
    axes = [Axis(f"axis {axis}", "width" if axis in along else "rows") for axis in range(rank)]
    plan.tensor("input", plan.shapes({"input": axes})["input"], along, families=list(FAMILIES))


# Boundary cases

_PLAIN = {
    "rank": 2,
    "target_kind": "auto",
    "label_smoothing": 0.0,
    "has weight": False,
    "form weight": "positive",
    "ignore": "-100",
    "ignored": "none",
    "level target": 3,
    "form target": "edges",
}
_REDUCTIONS = ("none", "sum", "mean")


def _scenario(width: int, rows: int, values: str = "normal", level: int = 0, **prefer: Any) -> Scenario:
    """A plain loss but for `prefer`, in whose names a double underscore stands for a space."""
    changes = {name.replace("__", " "): value for name, value in prefer.items()}
    return Scenario(width, rows, values, level, prefer=_PLAIN | changes)


_LOSS_BOUNDARY = (
    # Each way to name the ignored targets, beside each reduction and rank, with weights and without.
    *(
        _scenario(5, 30, reduction=how, rank=rank, has__weight=weighted, ignore=kind, ignored="some")
        for kind, how, rank, weighted in zip(
            _IGNORE_INDEX, cycle(_REDUCTIONS[::-1]), cycle([2, 3, 4]), cycle([True, False]), strict=False
        )
    ),
    *(_scenario(4, 9, reduction=each, ignored="all") for each in _REDUCTIONS[1:]),
    _scenario(9, 40, reduction="mean", has__weight=True, form__weight="with zeros"),
    replace(_scenario(3, 24, rank=4, has__weight=True), layout="permuted"),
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

_CROSS_ENTROPY_BOUNDARY = (
    _scenario(6, 24, reduction="mean", has__weight=True, ignored="some", label_smoothing=0.5),
    _scenario(6, 24, reduction="none", ignored="some", label_smoothing=0.1),
    _scenario(6, 8, reduction="mean", has__weight=True, label_smoothing=0.1, target_kind="probabilities"),
    _scenario(4099, 2, "needle", 48, reduction="none", label_smoothing=0.5),
    _scenario(2, 4099, "normal", 6, reduction="mean", form__target="anywhere"),  # the sum overflows float16
    _scenario(32_770, 1, "masked_block", 1, reduction="none"),  # all of the first block, however long
)


# Operators


def _cross_entropy(target: Bounded, target_kind: str = "auto", **others: Any) -> Bounded:
    if target_kind != "auto" and target.shape != others["input"].shape:
        raise BadValue(f"target_kind={target_kind!r} needs a target of input's shape, not {target.shape}")
    return oracle.cross_entropy(target=target.detach() if target_kind == "detached" else target, **others)


def _torch_cross_entropy(
    input: Any,
    target: Any,
    weight: Any = None,
    *,
    ignore_index: int,
    reduction: str,
    label_smoothing: float,
    target_kind: str,
) -> Any:
    target = target.detach() if target_kind == "detached" else target
    return F.cross_entropy(
        input, target, weight, ignore_index=ignore_index, reduction=reduction, label_smoothing=label_smoothing
    )


def _is_unbatched(case: Case) -> bool:
    return case.tensors["input"].ndim == 1


def _loss_facts(case: Case) -> dict[str, Any]:
    shape, target = case.tensors["input"].shape, case.tensors["target"]
    classes, is_soft = shape[min(len(shape) - 1, 1)], target.shape == shape
    kept = np.zeros(0, np.int64) if is_soft else target[target != case.options["ignore_index"]]
    logits = np.moveaxis(case.tensors["input"], min(len(shape) - 1, 1), -1).reshape(-1, classes)
    denominators = _of_each_row(lambda x: np.exp(x - x.max(1, keepdims=True)).sum(1), logits)
    return {
        "classes": classes,
        "denominator": float(np.fmax.reduce(denominators, None, initial=0)),
        "total_weight": float(case.tensors.get("weight", np.ones(classes))[kept].astype(np.float64).sum()),
        "one_hot": not is_soft and not case.options.get("label_smoothing"),
    }


_WEIGHT = Tensor(
    "weight", differentiable=False, forms={"positive": _weights, "with zeros": partial(_weights, zeros=0.3)}
)
_OPTIONS = (
    Option("ignore_index", INTEGER),
    Option("reduction", one_of(*_REDUCTIONS)),
    Option("all_ignored", one_of("nan", "zero")),
)
_DIMS = Accepts(
    "an integer, or a tuple of some",
    lambda value: all(map(INTEGER.test, value if isinstance(value, tuple) and value else [value])),
)

OPERATORS = (
    Operator(
        "nll_loss",
        oracle.nll_loss,
        declared(
            oracle.nll_loss,
            LOGITS,
            Tensor("target", differentiable=False, dtypes=("int64",), forms=_index_forms(np.abs)),
            _WEIGHT,
            *_OPTIONS,
        ),
        HugeSampling(_plan_loss, _LOSS_BOUNDARY, huge=NLL_LOSS),
        (Reference(signed(F.nll_loss, oracle.nll_loss, "all_ignored"), aliases=(F.nll_loss,)),),
        Diagnosing(_loss_facts),
        Judging(may_refuse=_is_unbatched),
    ),
    Operator(
        "cross_entropy",
        _cross_entropy,
        declared(
            oracle.cross_entropy,
            LOGITS,
            Tensor(
                "target",
                dtypes=("int64", *FLOATS),
                forms={**_index_forms(np.negative), "probabilities": _distributions},
            ),
            _WEIGHT,
            *_OPTIONS,
            Option("label_smoothing", FRACTION),
        )
        + declared(_cross_entropy, Option("target_kind", one_of("auto", "probabilities", "detached"))),
        HugeSampling(_plan_cross_entropy, (*_LOSS_BOUNDARY, *_CROSS_ENTROPY_BOUNDARY), huge=CROSS_ENTROPY),
        (Reference(_torch_cross_entropy, aliases=(F.cross_entropy,)),),
        Diagnosing(_loss_facts),
        Judging(may_refuse=_is_unbatched),
    ),
    Operator(
        "logsumexp",
        oracle.logsumexp,
        declared(oracle.logsumexp, LOGITS, Option("dim", _DIMS), Option("keepdim", FLAG)),
        Sampling(_plan_logsumexp, (Scenario(5, 4, "masked_rows"), Scenario(1025, 2, "masked_rows"))),
        (
            Reference(
                lambda input, dim, keepdim: torch.logsumexp(input, dim, keepdim),
                aliases=(torch.logsumexp, torch.special.logsumexp, torch.Tensor.logsumexp),
            ),
        ),
    ),
)
