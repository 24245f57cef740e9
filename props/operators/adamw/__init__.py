"""Multi-tensor AdamW."""

import math
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from itertools import compress
from typing import Any

import numpy as np
import torch
from torch.optim.adamw import adamw as functional_adamw

from ulpcheck.oracles.adamw import adamw
from ulpcheck.oracles.formats import Array, Shape
from ulpcheck.props.cases import scanning
from ulpcheck.props.cases.case import Case, RawTensor
from ulpcheck.props.cases.operator import (
    FLAG,
    NUMBER,
    Accepts,
    Option,
    Reference,
    Sampling,
    Tensor,
    base_name,
    one_of,
)
from ulpcheck.props.cases.plan import Plan, Scenario, unless_brief
from ulpcheck.props.cases.sizes import BUDGET, Axis
from ulpcheck.props.kernel.signature import Unsupported
from ulpcheck.props.operators.adamw.huge import ADAMW
from ulpcheck.props.operators.adamw.optimizers import as_function, own_steps
from ulpcheck.props.operators.adamw.sequences import CHEAP_ELEMENTS, CHEAP_TENSORS, OWN_STATES, following
from ulpcheck.props.operators.shared import NOT_NEGATIVE, operator_for, refusing, signed

PEAKS = "max_exp_avg_sqs"
CHUNK = 65_536
# Launches hold 30 to 110 tensors, and from CUDA 13 on up to 770.
LONGEST_LIST = 775

_LATE = (257, 2049, 32_769, 65_537, 2**24 + 1)  # past what a counter of 8, 11, 15, 16 or 24 bits holds
# The first numbers are binary fractions, which float32 holds exactly: they leave float64 no slack. They are
# also large, so that decay, eps and the order of the two show in bfloat16. torch's defaults follow.
_BETAS = ((0.5, 0.75), (0.9, 0.999), (0.9, 0.999), (0.9, 0.95), (0.25, 0.375), (0.99, 0.9999), (0.0, 0.99))
_CANDIDATES: dict[str, Sequence[Any]] = {
    "step": (4, 1, *sorted([5, 7, 10, 100, 1000, 10**6, *_LATE])),
    "lr": (0.5, 0.125, 0.1, 1e-3, 1.0) * 3 + (3e-5, 0.0),
    "betas": _BETAS,
    "eps": (0.125, 1e-8, 1e-8, 1e-6, 1e-3),
    "weight_decay": (0.5, 0.25, 0.1, 0.01, 0.0),
    "maximize": (False, False, True),
    "amsgrad": (False, False, False, True),
    "grad_scale": (None,) * 8 + (4.0, 3.0, 0.5, 65536.0),
    "found_inf": (False,) * 15 + (True,),
}
# Large cases are few, so none is spent on zeros or a skipped step, unless the user pins them all.
_OF_LARGE = _CANDIDATES | {"lr": (0.5, 0.125), "weight_decay": (0.5, 0.25), "found_inf": (False,)}
_OF_LARGE["step"] = _CANDIDATES["step"][2:]
_SMALL_SHAPES: tuple[Shape, ...] = ((3,), (2, 2), (1,), (5,), (), (3, 2), (9,))
_EMPTY = {"none": slice(0), "last": slice(-1, None), "first": slice(1), "every third": slice(1, None, 3)}
_SCALING = ("grad_scale", "found_inf")  # which only the fused kernel takes


def _adamw(path: str, *given: list[torch.Tensor], step: int, **settings: Any) -> None:
    lists, first = [*given, settings.pop("max_exp_avg_sqs", None) or []], given[0][0]
    if len({each[0].dtype for each in lists if each}) > 1:
        raise Unsupported("torch's AdamW takes parameters, gradients and moments of one dtype")
    settings["beta1"], settings["beta2"] = settings.pop("betas")
    settings |= {"fused": True} if path == "fused" else {"foreach": path == "foreach"}
    if any((scaling := {name: settings.pop(name, None) for name in _SCALING}).values()):
        lists[1] = [each.clone() for each in lists[1]]  # it writes them back unscaled, by design
        settings |= {n: first.new_tensor(x, dtype=torch.float32) for n, x in scaling.items() if x is not None}
    own = own_steps(step, settings.pop("missed_steps", ()), len(given[0]))
    device = first.device if path == "fused" else "cpu"
    steps = list(torch.tensor([each - 1 for each in own if each], dtype=torch.float32, device=device))
    params, grads, means, squares, peaks = (list(compress(each, own)) for each in lists)
    signs = ["same dtype, device, and layout"] if path == "fused" else []
    with refusing("on this device the fused kernel refuses layouts that differ", *signs), torch.no_grad():
        functional_adamw(params, grads, means, squares, peaks, steps, **settings)


def _reference(path: str, *without: str, **how: Any) -> Reference:
    return Reference(signed(partial(_adamw, path), adamw, "mode", "bias_correction", *without), path, **how)


REFERENCES = (
    _reference("for-loop", *_SCALING, aliases=(torch.optim.AdamW,)),
    _reference("foreach", *_SCALING),
    _reference("fused"),
)


def _plan(plan: Plan) -> None:
    shapes, fixed = _shapes(plan), plan.space.fixed
    elements = 0 if plan.space.pins else sum(map(math.prod, shapes))
    is_large = len(shapes) > CHEAP_TENSORS or elements > CHEAP_ELEMENTS
    options = {name: plan.option(name, x) for name, x in (_OF_LARGE if is_large else _CANDIDATES).items()}
    # A kernel with both modes may insist on bias correction in mode 0, as onnxruntime's does.
    mode = plan.option("mode", (0, 1) if fixed.get("bias_correction", True) else (1,))
    insists = mode == 0 and (plan.varies("mode") or "mode" in fixed)
    plan.option("bias_correction", [True] if insists else [True, False])
    # Only a first step that the kernel is told of promises empty moments.
    states = ["any"] if is_large else ["any", "any", "like the gradients", "like the gradients", "zero"]
    state = plan.choose("state", ["zero"] if options["step"] == 1 and plan.varies("step") else states)
    forms = {  # the gradients first, so that the scenario's family is theirs
        "grads": "overflowed" if options["found_inf"] else "any",
        "params": plan.choose("weights", ["any", "like the step", "any"]),
        **dict.fromkeys(["exp_avgs", "exp_avg_sqs", *_peaks(plan, options["amsgrad"])], state),
    }
    for name, form in forms.items():
        dtype = plan.space.dtype("exp_avg_sqs" if name == PEAKS and name not in plan.space.dtypes else name)
        for index, shape in enumerate(shapes):
            along, families = range(len(shape) if math.prod(shape) else 0), ["normal"] if is_large else None
            plan.tensor(f"{name}[{index}]", shape, along, families=families, form=form, dtype=dtype)


def _shapes(plan: Plan) -> list[Shape]:
    """One tensor of the scenario's size, among others that are small, empty or like it."""
    scenario, pinned, names = plan.scenario, bool(plan.space.pins), list(plan.space.pins) or ["params"]
    # To an elementwise kernel, the rows of a large contiguous tensor add cost and nothing else.
    is_flat = scenario.layout == "contiguous" and scenario.width * scenario.rows > CHEAP_ELEMENTS
    rank = plan.rank(names[0], [1] if is_flat else [1, 1, 1, 2, 2, 3, 4])
    axes = [*(Axis(f"rows {axis}", "rows") for axis in range(rank - 1)), Axis("width", "width")][:rank]
    lead = plan.shapes(dict.fromkeys(names, axes))[names[0]]
    usual = plan.choose("list", [1] if is_flat else [1] * 24 + [2, 2, 2, 3, 3, 5])
    count = plan.choose("size of list", range(1, LONGEST_LIST + 1), usual)
    if count == 1 or pinned or plan.choose("others", ["small", "small", "alike"]) == "alike":
        shapes = [lead] * min(count, max(BUDGET // 2 // max(math.prod(lead), 1), 2))
    else:
        shapes = [_SMALL_SHAPES[index % len(_SMALL_SHAPES)] for index in range(count - 1)]
        shapes.insert(plan.choose("lead at", [0, count // 2, count - 1]), lead)
    empty = "none" if count == 1 or pinned else plan.choose("empty", ["none", *_EMPTY])
    for index in range(len(shapes))[_EMPTY[empty]]:
        shapes[index] = (0,) if index % 2 else (2, 0)
    return shapes


def _peaks(plan: Plan, amsgrad: bool) -> list[str]:
    if plan.varies("amsgrad") or amsgrad:
        remedy = f"amsgrad needs {PEAKS}; name it too, or pass fixed={{'amsgrad': False}}"
        plan.require(plan.varies(PEAKS) and (not amsgrad or plan.has(PEAKS, preferred=True)), remedy)
    elif plan.varies(PEAKS):
        plan.require("amsgrad" in plan.space.fixed, f"{PEAKS} needs amsgrad; name it too, or fix it")
    return [PEAKS] if amsgrad or PEAKS in plan.space.always else []


def _like_the_step(raw: RawTensor) -> Array:
    """Weights so small that rounding them does not hide the step."""
    return np.asarray(raw.values * (raw.recipe.options["lr"] or 1))


def _overflowed(raw: RawTensor) -> Array:
    """The reason for a skipped update, which must not leak into the state."""
    values = raw.values.copy()
    values.flat[[0, -1]] = -np.inf, np.nan
    return values


def _list(name: str, forms: dict[str, Callable[[RawTensor], Array]], power: int = 1) -> Tensor:
    forms = {"any": lambda raw: raw.values**power} | forms
    return Tensor(name, differentiable=False, many=True, updated=name != "grads", forms=forms)


def _moment(name: str, power: int) -> Tensor:
    def like_the_gradients(raw: RawTensor) -> Array:
        """Of the size that training would have left, however large or small the gradients are."""
        size = (scanning.largest(raw.built["grads[0]"]) or 1) / (raw.recipe.options["grad_scale"] or 1)
        return np.asarray((raw.values * size) ** power)

    forms = {"like the gradients": like_the_gradients, "zero": lambda raw: np.zeros_like(raw.values)}
    return _list(name, forms, power)


def _facts(case: Case) -> dict[str, Any]:
    """Whether every tensor fills its memory, and whether each lies in the same order as its parameter."""

    def steps(name: str) -> list[int]:
        return [step for step, n in zip(placed[name].strides, case.tensors[name].shape, strict=True) if n > 1]

    placed = {name: case.placement(name)._replace(offset=0) for name, x in case.tensors.items() if x.size}
    return {
        "dense": all(placed[name].span(x.shape) == x.size for name, x in case.tensors.items() if x.size),
        "same_strides": all(steps(name) == steps(name.replace(base_name(name), "params")) for name in placed),
    }


def _corners() -> tuple[Scenario, ...]:
    """A usual scenario takes the first of equally common candidates: exact settings, and no switch."""

    def corner(wishes: dict[str, Any], width: int = 37, **more: Any) -> Scenario:
        return Scenario(width, 1, usual=True, prefer={"betas": _BETAS[0], "eps": 0.125} | wishes, **more)

    def listed(count: int, empty: str = "none") -> dict[str, Any]:
        return {"size of list": count, "empty": empty}

    torchs = {"lr": 1e-3, "betas": _BETAS[1], "eps": 1e-8, "weight_decay": 0.01, "weights": "like the step"}
    switches: list[dict[str, Any]] = [{}, {"maximize": True}, {"amsgrad": True}, {"grad_scale": 3.0}]
    switches += [{"weight_decay": 0.0}, {"lr": 0.0}, {"found_inf": True, "amsgrad": True}, {"step": 1}]
    switches += [{"amsgrad": True, "maximize": True, "grad_scale": 4.0}, {"bias_correction": False}]
    more = unless_brief(
        # Each switch in one mode. The other cases pair it with the other.
        *(corner({"mode": at % 2} | each) for at, each in enumerate([*switches, {"betas": _BETAS[-1]}])),
        *(corner(torchs | {"step": step}) for step in _LATE),
        corner(torchs | {"state": "like the gradients"}, values="near_zero", level=-30),
        corner(torchs | {"state": "zero"}, values="near_zero", level=-12),
        *(corner(listed(3, empty)) for empty in _EMPTY),
        corner(listed(3) | {"others": "alike"}, CHUNK // 16 + 1),
        corner(listed(3, "last"), CHUNK),
        # A launch of 32 tensors that is just full, or that ends inside one; and several launches.
        corner(listed(32)),
        corner(listed(63) | {"lead at": 31}, CHUNK + 1),
        corner(listed(37, "every third") | {"amsgrad": True}),
        corner(listed(LONGEST_LIST) | {"maximize": True, "grad_scale": 4.0}),
    )
    return (
        # Ordinary gradients; zeros; and some as small as eps, where that alone keeps the step finite.
        *(corner(torchs | {"step": 1}, values=values) for values in ("normal", "exact")),
        corner(torchs | {"state": "zero"}, values="near_zero", level=-30),
        # The gradient alone in another order, and the parameter alone in a view with gaps.
        Scenario(4, 3, layout="permuted", only=0, usual=True, prefer={"rank": 2}),
        Scenario(4, 3, layout="padded", only=1, usual=True, prefer={"rank": 2}),
        corner(listed(33, "last")),  # a launch that leaves only an empty tensor
        *more,
    )


def _are_betas(value: Any) -> bool:
    return isinstance(value, tuple) and len(value) == 2 and all(NUMBER.test(b) and 0 <= b < 1 for b in value)


_ARGUMENTS: tuple[Tensor | Option, ...] = (
    _list("params", {"like the step": _like_the_step}),
    _list("grads", {"overflowed": _overflowed}),
    _moment("exp_avgs", 1),
    _moment("exp_avg_sqs", 2),
    Option("step", Accepts("an integer from 1", lambda value: type(value) is int and 1 <= value < 2**63)),
    Option("lr", NOT_NEGATIVE),
    Option("betas", Accepts("two numbers, each from 0 and below 1", _are_betas)),
    *(Option(name, NOT_NEGATIVE) for name in ("eps", "weight_decay")),
    Option("mode", one_of(0, 1)),
    *(Option(name, FLAG) for name in ("bias_correction", "maximize", "amsgrad")),
    _moment(PEAKS, 2),
    Option("grad_scale", Accepts("a positive number or None", lambda v: NUMBER.test(v) and v > 0)),
    Option("found_inf", FLAG),
)
_SAMPLING = Sampling(_plan, _corners(), breadth=3, next_step=following, own_states=OWN_STATES, huge=ADAMW)
OPERATORS = (replace(operator_for(adamw, _ARGUMENTS, _SAMPLING, _facts, REFERENCES), adapt=as_function),)
