"""Multi-tensor AdamW."""

import math
from collections.abc import Callable, Mapping
from dataclasses import replace
from typing import Any

import numpy as np

from ulpcheck.oracles import adamw as oracle
from ulpcheck.oracles.formats import Array, Shape
from ulpcheck.props.cases.case import Case, RawTensor, build
from ulpcheck.props.cases.operator import (
    FLAG,
    NUMBER,
    Accepts,
    Diagnosing,
    Operator,
    Option,
    Tensor,
    base_name,
    declared,
    one_of,
)
from ulpcheck.props.cases.plan import Plan, Scenario, unless_brief
from ulpcheck.props.cases.sizes import BUDGET, Axis
from ulpcheck.props.huge.case import HugeSampling
from ulpcheck.props.operators.adamw.huge import ADAMW
from ulpcheck.props.operators.adamw.kernels import REFERENCES
from ulpcheck.props.operators.adamw.optimizers import as_function
from ulpcheck.props.operators.adamw.uneven import OWN_STATES, formula
from ulpcheck.props.operators.shared import NOT_NEGATIVE

PEAKS = "max_exp_avg_sqs"
MOMENTS = ("exp_avgs", "exp_avg_sqs", PEAKS)
CHUNK = 65_536
# Launches hold 30 to 110 tensors, and from CUDA 13 on up to 770.
LONGEST_LIST = 775
CHEAP_ELEMENTS, CHEAP_TENSORS = 1024, 3
LAST_EARLY_STEP = 4  # only cases up to here have next steps

# Each list starts with binary fractions, which float32 holds exactly: they leave float64 no slack. They are
# also large, so that decay, eps and the order of the two show in bfloat16. torch's defaults follow.
_LRS = (0.5, 0.125, 0.1, 1e-3, 1.0)
_BETAS = ((0.5, 0.75), (0.9, 0.999), (0.9, 0.999), (0.9, 0.95), (0.25, 0.375), (0.99, 0.9999), (0.0, 0.99))
_EPSILONS = (0.125, 1e-8, 1e-8, 1e-6, 1e-3)
_DECAYS = (0.5, 0.25, 0.1, 0.01)
# The late ones are past what a counter of 8, 11, 15, 16 or 24 bits holds.
_STEPS = (4, 1, 5, 7, 10, 100, 257, 1000, 2049, 32_769, 65_537, 10**6, 2**24 + 1)
_SMALL_SHAPES: tuple[Shape, ...] = ((3,), (2, 2), (1,), (5,), (), (3, 2), (9,))
_EMPTY: dict[str, Callable[[int, int], bool]] = {
    "none": lambda index, count: False,
    "last": lambda index, count: index == count - 1,
    "first": lambda index, count: index == 0,
    "every third": lambda index, count: index % 3 == 1,
}


def _plan(plan: Plan) -> None:
    shapes = _shapes(plan)
    # Large cases are few, so none is spent on zeros or a skipped step, unless the user pins them all.
    is_plain = not (_is_cheap(shapes) or (plan.space.pins and len(shapes) <= CHEAP_TENSORS))
    options = _options(plan, is_plain)
    # Only a first step that the kernel is told of promises empty moments.
    is_first = options["step"] == 1 and plan.varies("step")
    states = ["any"] if is_plain else ["any", "any", "like the gradients", "like the gradients", "zero"]
    state = plan.choose("state", ["zero"] if is_first else states)
    forms = {  # the gradients first, so that the scenario's family is theirs
        "grads": "overflowed" if options["found_inf"] else "any",
        "params": plan.choose("weights", ["any", "like the step", "any"]),
        **dict.fromkeys(MOMENTS if _has_peaks(plan, options["amsgrad"]) else MOMENTS[:2], state),
    }
    for name, form in forms.items():
        dtype = plan.space.dtype("exp_avg_sqs" if name == PEAKS and name not in plan.space.dtypes else name)
        for index, shape in enumerate(shapes):
            along = range(len(shape) if math.prod(shape) else 0)
            families = ["normal"] if is_plain else None
            plan.tensor(f"{name}[{index}]", shape, along, families=families, form=form, dtype=dtype)


def _shapes(plan: Plan) -> list[Shape]:
    """One tensor of the scenario's size, among others that are small, empty or like it."""
    pinned = list(plan.space.pins)
    names = pinned or ["params"]
    # To an elementwise kernel, the rows of a large contiguous tensor add cost and nothing else.
    is_flat = (
        plan.scenario.layout == "contiguous" and plan.scenario.width * plan.scenario.rows > CHEAP_ELEMENTS
    )
    rank = plan.rank(names[0], [1] if is_flat else [1, 1, 1, 2, 2, 3, 4])
    axes = [*(Axis(f"rows {axis}", "rows") for axis in range(rank - 1)), Axis("width", "width")][:rank]
    lead = plan.shapes(dict.fromkeys(names, axes))[names[0]]
    usual = plan.choose("list", [1] if is_flat else [1] * 24 + [2, 2, 2, 3, 3, 5])
    count = plan.choose("size of list", range(1, LONGEST_LIST + 1), usual)
    if count == 1:
        return [lead]
    if pinned or plan.choose("others", ["small", "small", "alike"]) == "alike":
        shapes = [lead] * min(count, max(BUDGET // 2 // max(math.prod(lead), 1), 2))
    else:
        shapes = [_SMALL_SHAPES[index % len(_SMALL_SHAPES)] for index in range(count - 1)]
        shapes.insert(plan.choose("lead at", [0, count // 2, count - 1]), lead)
    is_empty = _EMPTY[plan.choose("empty", ["none"] if pinned else ["none", *_EMPTY])]
    for index in range(len(shapes)):
        if is_empty(index, len(shapes)):
            shapes[index] = (0,) if index % 2 else (2, 0)
    return shapes


def _is_cheap(shapes: list[Shape]) -> bool:
    return len(shapes) <= CHEAP_TENSORS and sum(map(math.prod, shapes)) <= CHEAP_ELEMENTS


def _options(plan: Plan, is_plain: bool) -> dict[str, Any]:
    candidates: dict[str, tuple[Any, ...]] = {
        "step": _STEPS,
        "lr": _LRS * 3 + (3e-5, 0.0),
        "betas": _BETAS,
        "eps": _EPSILONS,
        "weight_decay": (*_DECAYS, 0.0),
        "mode": (0, 1) if plan.space.fixed.get("bias_correction", True) else (1,),
        "maximize": (False, False, True),
        "amsgrad": (False, False, False, True),
        "grad_scale": (None,) * 8 + (4.0, 3.0, 0.5, 65536.0),
        "found_inf": (False,) * 15 + (True,),
    }
    if is_plain:
        candidates |= {"step": _STEPS[2:], "lr": _LRS[:2], "weight_decay": _DECAYS[:2], "found_inf": (False,)}
    options = {name: plan.option(name, each) for name, each in candidates.items()}
    # A kernel with both modes may insist on bias correction in mode 0, as onnxruntime's does.
    insists = options["mode"] == 0 and (plan.varies("mode") or "mode" in plan.space.fixed)
    plan.option("bias_correction", [True] if insists else [True, False])
    return options


def _has_peaks(plan: Plan, amsgrad: bool) -> bool:
    if plan.varies("amsgrad") or amsgrad:
        remedy = f"amsgrad needs {PEAKS}; name it too, or pass fixed={{'amsgrad': False}}"
        plan.require(plan.varies(PEAKS) and (not amsgrad or plan.has(PEAKS, preferred=True)), remedy)
    elif plan.varies(PEAKS):
        plan.require("amsgrad" in plan.space.fixed, f"{PEAKS} needs amsgrad; name it too, or fix it")
    return amsgrad or PEAKS in plan.space.always


def _as_drawn(raw: RawTensor) -> Array:
    return raw.values


def _like_the_step(raw: RawTensor) -> Array:
    """Weights so small that rounding them does not hide the step."""
    return np.asarray(raw.values * (raw.recipe.options["lr"] or 1))


def _overflowed(raw: RawTensor) -> Array:
    """The reason for a skipped update, which must not leak into the state."""
    values = raw.values.copy()
    values.flat[[0, -1]] = -np.inf, np.nan
    return values


def _like_the_gradients(raw: RawTensor) -> Array:
    """Moments of the size that training would have left, however large or small the gradients are."""
    sizes = np.abs(raw.built["grads[0]"].astype(np.float64))
    size = sizes.max(initial=0, where=np.isfinite(sizes)) or 1
    return np.asarray(raw.values * (size / (raw.recipe.options["grad_scale"] or 1)))


def _moment(name: str, power: int) -> Tensor:
    def raised(form: Callable[[RawTensor], Array]) -> Callable[[RawTensor], Array]:
        return form if power == 1 else lambda raw: np.square(form(raw))

    forms = {
        "any": raised(_as_drawn),
        "like the gradients": raised(_like_the_gradients),
        "zero": lambda raw: np.zeros_like(raw.values),
    }
    return Tensor(name, differentiable=False, many=True, updated=True, forms=forms)


def _following(case: Case, outputs: Mapping[str, Array]) -> Case | None:
    """From empty moments, the next step on the kernel's own state. Otherwise each tensor alone."""
    if case.recipe is None:
        return None
    if case.recipe.options["step"] == 1 and case.recipe.tensors["exp_avgs[0]"].form == "zero":
        return _next_step(case, outputs)
    shapes = [each.shape for name, each in case.recipe.tensors.items() if base_name(name) == "params"]
    if case.options["step"] <= LAST_EARLY_STEP and _is_cheap(shapes) and case.position < len(shapes) > 1:
        return _alone(build(case.operator, case.recipe), case.position)
    return None


def _next_step(case: Case, outputs: Mapping[str, Array]) -> Case | None:
    step = case.options["step"]
    if step >= LAST_EARLY_STEP or case.options["found_inf"]:
        return None
    if not all(np.isfinite(each).all() for each in outputs.values()):
        return None
    # Reversed and negated gradients are exact in any format, and keep equal what shares memory.
    tensors = {
        name: outputs[name] if name in outputs else np.array(-np.flip(array), order="C")
        for name, array in case.tensors.items()
    }
    return replace(case, tensors=tensors, options=case.options | {"step": step + 1}, position=step)


def _alone(case: Case, index: int) -> Case:
    names = {f"{base_name(name)}[0]": name for name in case.tensors if name.endswith(f"[{index}]")}
    return replace(
        case,
        tensors={new: case.tensors[old] for new, old in names.items()},
        placements={new: case.placement(old) for new, old in names.items()},
        position=index + 1,
    )


def _facts(case: Case) -> dict[str, Any]:
    """Whether every tensor fills its memory, and whether each lies in the same order as its parameter."""

    def steps(name: str) -> list[tuple[int, int]]:
        pairs = zip(case.placement(name).strides, case.tensors[name].shape, strict=True)
        return [(stride, size) for stride, size in pairs if size > 1]

    def is_dense(name: str) -> bool:
        ordered = sorted(steps(name))
        return all(step == math.prod(size for _, size in ordered[:n]) for n, (step, _) in enumerate(ordered))

    filled = [name for name, array in case.tensors.items() if array.size]
    return {
        "dense": all(map(is_dense, filled)),
        "same_strides": all(steps(name) == steps(name.replace(base_name(name), "params")) for name in filled),
    }


def _corners() -> tuple[Scenario, ...]:
    plain: dict[str, Any] = {"rank": 1, "list": 1, "step": 4, "mode": 0, "amsgrad": False, "found_inf": False}
    plain |= {"state": "any", "weights": "any", "grad_scale": None, "maximize": False}
    exact = {"lr": _LRS[0], "betas": _BETAS[0], "eps": _EPSILONS[0], "weight_decay": _DECAYS[0]}
    usual = {"lr": 1e-3, "betas": (0.9, 0.999), "eps": 1e-8, "weight_decay": 0.01, "weights": "like the step"}

    def corner(*wishes: Mapping[str, Any], width: int = 37, values: str = "normal", **more: Any) -> Scenario:
        prefer = {name: value for each in (plain, exact, *wishes) for name, value in each.items()}
        return Scenario(width, 1, values, prefer=prefer, **more)

    def listed(count: int, empty: str, others: str = "small") -> dict[str, Any]:
        return {"size of list": count, "empty": empty, "others": others}

    switches: list[dict[str, Any]] = [{}, {"maximize": True}, {"amsgrad": True}, {"grad_scale": 3.0}]
    switches += [{"weight_decay": 0.0}, {"lr": 0.0}, {"found_inf": True, "amsgrad": True}, {"step": 1}]
    switches += [{"amsgrad": True, "maximize": True, "grad_scale": 4.0}, {"bias_correction": False}]
    switches += [{"betas": _BETAS[-1]}]
    more = unless_brief(
        # Each switch in one mode. The other cases pair it with the other.
        *(corner({"mode": at % 2, "bias_correction": True}, each) for at, each in enumerate(switches)),
        *(corner(usual, {"step": step}) for step in (257, 2049, 32_769, 65_537, 2**24 + 1)),
        corner(usual, {"state": "like the gradients"}, values="near_zero", level=-30),
        corner(usual, {"state": "zero"}, values="near_zero", level=-12),
        *(corner(listed(3, empty)) for empty in _EMPTY),
        corner(listed(3, "none", "alike"), width=CHUNK // 16 + 1),
        corner(listed(3, "last"), {"lead at": 0}, width=CHUNK),
        # A launch of 32 tensors that is just full, or that ends inside one; and several launches.
        corner(listed(32, "none")),
        corner(listed(63, "none"), {"lead at": 31}, width=CHUNK + 1),
        corner(listed(37, "every third"), {"amsgrad": True}),
        corner(listed(LONGEST_LIST, "none"), {"maximize": True, "grad_scale": 4.0}),
    )
    return (
        corner(usual, {"step": 1}),
        # Gradients of zero, and about as small as eps: there eps alone keeps the step finite.
        corner(usual, {"step": 1}, values="exact"),
        corner(usual, {"state": "zero"}, values="near_zero", level=-30),
        # The gradient alone in another order, and the parameter alone in a view with gaps.
        Scenario(4, 3, layout="permuted", only=0, prefer=plain | exact | {"rank": 2}),
        Scenario(4, 3, layout="padded", only=1, prefer=plain | exact | {"rank": 2}),
        corner(listed(33, "last")),  # a launch that leaves only an empty tensor
        *more,
    )


def _are_betas(value: Any) -> bool:
    return isinstance(value, tuple) and len(value) == 2 and all(NUMBER.test(b) and 0 <= b < 1 for b in value)


_ARGUMENTS = declared(
    oracle.adamw,
    Tensor(
        "params",
        differentiable=False,
        many=True,
        updated=True,
        forms={"any": _as_drawn, "like the step": _like_the_step},
    ),
    Tensor("grads", differentiable=False, many=True, forms={"any": _as_drawn, "overflowed": _overflowed}),
    _moment("exp_avgs", 1),
    _moment("exp_avg_sqs", 2),
    Option("step", Accepts("an integer from 1", lambda value: type(value) is int and 1 <= value < 2**63)),
    Option("lr", NOT_NEGATIVE),
    Option("betas", Accepts("two numbers, each from 0 and below 1", _are_betas)),
    Option("eps", NOT_NEGATIVE),
    Option("weight_decay", NOT_NEGATIVE),
    Option("mode", one_of(0, 1)),
    Option("bias_correction", FLAG),
    Option("maximize", FLAG),
    Option("amsgrad", FLAG),
    _moment(PEAKS, 2),
    Option("grad_scale", Accepts("a positive number or None", lambda v: NUMBER.test(v) and v > 0)),
    Option("found_inf", FLAG),
)
OPERATORS = (
    Operator(
        "adamw",
        formula,
        _ARGUMENTS,
        HugeSampling(_plan, _corners(), breadth=3, next_step=_following, own_states=OWN_STATES, huge=ADAMW),
        REFERENCES,
        Diagnosing(_facts),
        adapt=as_function,
    ),
)
