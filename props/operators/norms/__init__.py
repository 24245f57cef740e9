"""layer_norm, rms_norm, batch_norm, group_norm and instance_norm."""

import inspect
import math
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F

from ulpcheck.oracles import norms as oracle
from ulpcheck.oracles.formats import FLOAT32, FLOAT64, FLOATS, Array, Shape
from ulpcheck.props.cases.case import Case, RawTensor
from ulpcheck.props.cases.operator import FLAG, NUMBER, Accepts, Operator, Option, Reference, Sampling, Tensor
from ulpcheck.props.cases.plan import UPSTREAM, Plan, Scenario
from ulpcheck.props.cases.sizes import Axes, Axis
from ulpcheck.props.cases.values import SMALL, WELL_MIXED, edges
from ulpcheck.props.huge.case import HugePlan
from ulpcheck.props.operators.norms.huge import BATCH_NORM, LAYER_NORM, RUNNING
from ulpcheck.props.operators.shared import COUNT, NOT_NEGATIVE, one_or_more, operator_for, refusing, signed

PLATEAU = "plateau"


def _plateau(raw: RawTensor) -> Array:
    """Rows whose variance is lost when the mean is squared in the accumulator, whatever the storage.

    Half precision cannot hold so small a spread in every element, so there a few differ, by one ulp.
    """
    (rows, width), stream, storage = raw.values.shape, raw.stream, FLOATS[raw.tensor.dtype]
    bits = (FLOAT64 if storage is FLOAT64 else FLOAT32).precision // 2
    mean = storage.round(np.ldexp(1 + stream.uniform(rows, 1) * 0.875, 15))
    spread = np.ldexp(mean, np.resize([-bits - 1, -bits, -bits - 1, 2 - bits], (rows, 1)))
    step = np.maximum(spread, storage.spacing(mean))
    differs = stream.uniform(rows, width) * step * step < spread * spread
    differs[np.arange(rows), np.resize(edges(width), rows)] = True
    return np.asarray((mean + differs * step * stream.signs(rows, width)) * stream.signs(rows, 1))


_SIZE = Accepts("a size", lambda value: type(value) is int and value >= 0)
_statistic = partial(Tensor, differentiable=False, updated=True, parameter=True)
# Each norm has those that its formula names.
_ARGUMENTS: tuple[Tensor | Option, ...] = (
    Tensor("input", forms={PLATEAU: _plateau}),
    Option("normalized_shape", one_or_more(_SIZE)),
    Option("num_groups", COUNT),
    _statistic("running_mean"),
    _statistic("running_var", forms={"magnitudes": lambda raw: np.abs(raw.values)}),
    *(Tensor(name, parameter=True) for name in ("weight", "bias")),
    *(Option(name, FLAG) for name in ("training", "use_input_stats")),
    Option("momentum", NUMBER),
    Option("eps", NOT_NEGATIVE),
)


def _add_tensors(plan: Plan, axes: Axes, of_parameters: Axes) -> Shape:
    """Returns the shape of the input, whose "width" axes and plain sizes are the normalised ones."""
    parameters = [name for name, each in plan.space.operator.tensors.items() if each.parameter]
    shapes = plan.shapes({"input": axes} | dict.fromkeys(parameters, of_parameters))
    along = [at for at, axis in enumerate(axes) if isinstance(axis, int) or axis.role == "width"]
    # Never None or 0: few kernels take the one, and with the other a constant row is 0/0.
    plan.option("eps", [1e-5, 1e-5, 1e-6, 1e-3, 0.5, 1e-12])
    # Only the search reaches a plateau by chance, and never in a case that promises well-mixed values.
    is_free = plan.scenario.others is None and plan.scenario.values != WELL_MIXED
    form = plan.choose("form input", [""] * 15 + [PLATEAU], None if is_free else "")
    plan.tensor("input", shapes["input"], along, form=form, families=["normal"] if form else None)
    for name in parameters:
        plan.tensor(name, shapes[name], range(len(of_parameters)))
    return shapes["input"]


def _is_long(plan: Plan) -> bool:
    """Then a second axis of rows would multiply the cost, and show nothing that short rows do not."""
    return plan.scenario.width > 500


def _plan_trailing(plan: Plan) -> None:
    pins, fixed = plan.space.pins, plan.space.fixed.get("normalized_shape")
    widths: list[Axis | int] = [fixed] if isinstance(fixed, int) else list(fixed or ())
    least = len(widths) or next((len(pins[name]) for name in ("weight", "bias") if name in pins), 0)
    ranks = (1, 2, 2, 2, 2, 3) if _is_long(plan) else (1, 2, 2, 2, 3, 3, 4, 5)
    rank = plan.rank("input", [rank for rank in ranks if rank >= least] or [least])
    plan.require(rank >= max(least, 1), f"input's rank is {rank}, which is too low")
    if not widths:
        # With a pinned shape, a second normalised axis would multiply the width that the user meant.
        ones = [1] * (12 if "input" in pins else 4)
        counts = [least] if least else ones + [min(n, rank) for n in (2, 2, 3)]
        count = plan.choose("normalized axes", counts) if plan.varies("normalized_shape") else 1
        widths = [Axis(f"width {axis}", "width") for axis in range(count)]
    rows = [Axis(f"rows {axis}", "rows") for axis in range(rank - len(widths))]
    plan.option("normalized_shape", [_add_tensors(plan, [*rows, *widths], widths)[len(rows) :]])


def _add_image(plan: Plan, ranks: Sequence[int], channels: Axis, is_batch_reduced: bool = False) -> Shape:
    rank = plan.rank("input", ranks)
    plan.require(rank >= ranks[0], f"input needs {ranks[0]} axes or more, the batch and the channels first")
    instances = Axis("batch", "free", among=(1, 1, 2)) if _is_long(plan) else Axis("batch", "rows")
    batch = Axis("batch", "width") if is_batch_reduced else instances
    lengths = [Axis(f"length {axis}", "width") for axis in range(2, rank)]
    return _add_tensors(plan, [batch, channels, *lengths], [channels])


def _plan_by_channel(plan: Plan) -> None:
    space, is_batch_norm = plan.space, "training" in plan.space.operator.options
    mode = "training" if is_batch_norm else "use_input_stats"
    can_track = all(plan.varies(name) or space.fixed.get(name) is not None for name in RUNNING)
    must_track = any(name in space.always or space.fixed.get(name) is not None for name in RUNNING)
    training = plan.option(mode, [True, True, True, False] if can_track else [True])
    plan.require(can_track or (training and not must_track), "it needs both running_mean and running_var")
    tracks = plan.choose("tracks", [True] if must_track or not training else [False, can_track, can_track])
    for name in RUNNING:
        plan.choose(f"has {name}", [tracks])
    plan.option("momentum", [0.1, 0.1, 0.9, 0.01, 1.0, 0.0] if tracks and training else [0.1])

    ranks = [2, 2, 3, 4, 4, 5] if is_batch_norm else [3, 3, 4, 4, 5]
    instances, _, *lengths = _add_image(plan, ranks, Axis("channels", "rows", least=1), is_batch_norm)
    count = math.prod(lengths) * (instances if is_batch_norm else 1)
    plan.require(count != 1 or not training, "torch's functions refuse the statistics of a single value")
    if not is_batch_norm and not instances:
        is_bare = not any(map(plan.has, ("weight", "bias", *RUNNING)))
        plan.require(is_bare, "torch's function refuses an empty batch with parameters")


def _plan_groups(plan: Plan) -> None:
    pins = plan.space.pins
    pin = pins["input"][1] if len(pins.get("input", ())) > 1 else None
    pin = pin or next((pins[name][0] for name in ("weight", "bias") if pins.get(name)), None)
    counts = [1, 2] if _is_long(plan) or plan.scenario.rows > 500 else [1, 2, 2, 3, 4, 32]
    if pin is not None and len(pin) == 1:
        counts = [count for count in (*counts, pin[0]) if count and pin[0] % count == 0]
    groups = plan.option("num_groups", counts)
    shape = _add_image(plan, [2, 3, 3, 4, 4, 5], groups * Axis("channels in a group", "width", least=1))
    plan.require(math.prod(shape) != groups, "torch's function refuses one value in each group")


def _torch(name: str, input: torch.Tensor, *rest: Any, **keywords: Any) -> Any:
    """Which dtypes torch lets a norm mix depends on the operator, the device and the version."""
    if not isinstance(sizes := keywords.get("normalized_shape", ()), tuple):
        keywords["normalized_shape"] = input.shape[-1:] if sizes is None else (sizes,)
    dtypes = {each.dtype for each in (input, *keywords.values()) if isinstance(each, torch.Tensor)}
    with refusing("torch refuses this mix of dtypes", *["type"] if len(dtypes) > 1 else []):
        return getattr(F, name)(input, *rest, **keywords)


def _has_one_channels_last_gradient(case: Case) -> bool:
    """instance_norm runs batch_norm on a batch of one, whose channels are the instances."""
    shape = case.upstream["output"].shape if "output" in case.upstream else ()
    if len(shape) < 4 or (shape[0] > 1 and "use_input_stats" not in case.options):
        return False
    placement = case.placement("grad_output")
    moved = placement._replace(strides=placement.strides[2:] + placement.strides[:2])
    return moved.is_dense_in(shape[2:] + shape[:2], "contiguous")


def _facts(case: Case) -> dict[str, Any]:
    """torch keeps a norm's statistics in the dtype of its parameters, and has a slow path for strides."""

    def dtype(*names: str) -> str:
        return next(case.tensors[name].dtype.name for name in (*names, "input") if name in case.tensors)

    def are_in(layout: str, *names: str) -> bool:
        present = [name for name in names if name in case.tensors]
        return all(case.placement(name).is_dense_in(case.tensors[name].shape, layout) for name in present)

    x, groups = case.tensors["input"], case.options.get("num_groups")
    layouts = ["contiguous", "channels_last"] if x.ndim > 3 else ["contiguous"]
    strides = {case.placement(name).strides for name in ("input", "grad_output") if name in case.tensors}
    rows = x.astype(np.float64).reshape(len(x) * groups, -1) if groups and x.size else np.zeros((1, 1))
    with np.errstate(all="ignore"):
        mean_over_spread = float(np.fmax.reduce(np.abs(rows.mean(1)) / rows.std(1), initial=0))
    return {
        "mean_over_spread": mean_over_spread,  # of group_norm's worst group
        "channel_values": math.prod(x.shape[2:]),  # in each instance
        "affine_dtype": dtype("weight", "bias"),
        "parameter_dtype": dtype("weight", "bias", *RUNNING),
        "dense": len(strides) == 1 and any(are_in(layout, "input") for layout in layouts),
        "channels_innermost": are_in("channels_last", "input"),
        "one_channels_last_gradient": _has_one_channels_last_gradient(case),
        "dense_statistics": are_in("contiguous", *RUNNING),
        "inference": not case.options.get("training", case.options.get("use_input_stats", True)),
    }


_TRAINING = {"training": True, "use_input_stats": True, "tracks": True, "momentum": 0.1}
_FULL = _TRAINING | {"has weight": True, "has bias": True, "normalized axes": 1, "num_groups": 2, "eps": 1e-5}
_IMAGE, _ON_A_PLATEAU = _FULL | {"rank": 4}, _FULL | {"form input": PLATEAU}
_INFERENCE = _IMAGE | {"training": False, "use_input_stats": False}
_CORNERS = (
    # A large mean with a small spread, in short rows and in long ones.
    Scenario(67, 8, prefer=_ON_A_PLATEAU),
    Scenario(4096, 2, prefer=_ON_A_PLATEAU),
    Scenario(24, 8, SMALL, prefer=_FULL | {"eps": 1e-12}),  # a variance that eps does not swamp
    # The parameters' gradients are long sums. On a ramp their terms are alike, so roundings pile up.
    Scenario(3, 4099, "ramp", 16, others="constant", prefer=_FULL),
    Scenario(12, 4, prefer=_FULL | {"has weight": False}),
)
# Kernels for images have a second memory format, and paths of their own for it.
_OF_IMAGES = (
    Scenario(300, 4, layout="channels_last", prefer=_IMAGE | _ON_A_PLATEAU),
    Scenario(4096, 4, "large_mean", 13, layout="channels_last", prefer=_IMAGE),
    Scenario(2049, 2, "ramp", 16, others="constant", prefer=_FULL),
    # A batch of one, whose strides do not tell which memory format it is in.
    *(
        Scenario(20, 3, layout="channels_last", only=only, thin=True, prefer=_IMAGE | {f"variant {name}": 1})
        for only, name in ((0, "input"), (UPSTREAM, "grad_output"))
    ),
    # Strided parameters, beside an input that is not.
    *(
        Scenario(12, 4, layout=layout, prefer=mode | {f"layout {name}": "sliced" for name in names})
        for layout in ("contiguous", "channels_last")
        for mode, names in ((_IMAGE, ("weight", "bias", *RUNNING)), (_INFERENCE, RUNNING))
    ),
)


def _norm(formula: Callable[..., Any], plan: Callable[..., None], huge: HugePlan | None = None) -> Operator:
    name = formula.__name__
    arguments = [each for each in _ARGUMENTS if each.name in inspect.signature(formula).parameters]
    corners, breadth = (_CORNERS, 1) if plan is _plan_trailing else (_CORNERS + _OF_IMAGES, 2)
    sampling = Sampling(plan, corners, breadth=breadth, huge=huge)
    kernel = signed(partial(_torch, name), formula)
    reference = Reference(kernel, aliases=(getattr(F, name),), isolate=name == "group_norm")
    return operator_for(formula, arguments, sampling, _facts, (reference,))


OPERATORS = (
    _norm(oracle.layer_norm, _plan_trailing, LAYER_NORM),
    _norm(oracle.rms_norm, _plan_trailing),
    _norm(oracle.batch_norm, _plan_by_channel, BATCH_NORM),
    _norm(oracle.group_norm, _plan_groups),
    _norm(oracle.instance_norm, _plan_by_channel),
)
