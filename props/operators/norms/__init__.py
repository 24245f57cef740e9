"""layer_norm, rms_norm, batch_norm, group_norm and instance_norm."""

import math
import warnings
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F

from ulpcheck.oracles import norms as oracle
from ulpcheck.oracles.formats import FLOAT32, FLOAT64, FLOATS, Array, Shape
from ulpcheck.props.cases.case import Case, RawTensor
from ulpcheck.props.cases.operator import (
    FLAG,
    NUMBER,
    Accepts,
    Diagnosing,
    Operator,
    Option,
    Reference,
    Sampling,
    Tensor,
    declared,
)
from ulpcheck.props.cases.plan import UPSTREAM, Plan, Scenario
from ulpcheck.props.cases.sizes import Axis
from ulpcheck.props.cases.values import SMALL, WELL_MIXED, edges
from ulpcheck.props.huge.case import HugePlan, HugeSampling
from ulpcheck.props.kernel.signature import Unsupported
from ulpcheck.props.operators.norms.huge import BATCH_NORM, LAYER_NORM, RUNNING
from ulpcheck.props.operators.shared import COUNT, NOT_NEGATIVE, signed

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


def _is_size(value: Any) -> bool:
    return type(value) is int and value >= 0


INPUT = Tensor("input", forms={PLATEAU: _plateau})
WEIGHT, BIAS = (Tensor(name, parameter=True) for name in ("weight", "bias"))
_statistic = partial(Tensor, differentiable=False, updated=True, parameter=True)
STATISTICS = (
    _statistic("running_mean"),
    _statistic("running_var", forms={"magnitudes": lambda raw: np.abs(raw.values)}),
)
SIZES = Accepts(
    "a size, or a tuple of one or more",
    lambda value: all(map(_is_size, value)) and len(value) > 0 if type(value) is tuple else _is_size(value),
)
EPS = Option("eps", NOT_NEGATIVE)
MOMENTUM = Option("momentum", NUMBER)
NORMALIZED_SHAPE = Option("normalized_shape", SIZES)


def _plan_tensors(plan: Plan, shapes: dict[str, Shape], along: Sequence[int]) -> None:
    # Never None or 0: few kernels take the one, and with the other a constant row is 0/0.
    plan.option("eps", [1e-5, 1e-5, 1e-6, 1e-3, 0.5, 1e-12])
    # Only the search reaches a plateau by chance, and never in a case that promises well-mixed values.
    is_free = plan.scenario.others is None and plan.scenario.values != WELL_MIXED
    form = plan.choose("form input", [""] * 15 + [PLATEAU], None if is_free else "")
    plan.tensor("input", shapes.pop("input"), along, form=form, families=["normal"] if form else None)
    for name, shape in shapes.items():
        plan.tensor(name, shape, range(len(shape)))


def _parameters(plan: Plan, axes: Sequence[Axis | int]) -> dict[str, Sequence[Axis | int]]:
    return {name: axes for name, tensor in plan.space.operator.tensors.items() if tensor.parameter}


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
        counts = [1]
        if plan.varies("normalized_shape"):
            # With a pinned shape, a second normalised axis would multiply the width that the user meant.
            counts = [least] if least else [1] * (12 if "input" in pins else 4) + [2, 2, 3]
        count = plan.choose("normalized axes", [count for count in counts if count <= rank])
        widths = [Axis(f"width {axis}", "width") for axis in range(count)]
    rows = [Axis(f"rows {axis}", "rows") for axis in range(rank - len(widths))]
    shapes = plan.shapes({"input": [*rows, *widths], **_parameters(plan, widths)})
    plan.option("normalized_shape", [shapes["input"][len(rows) :]])
    _plan_tensors(plan, shapes, range(len(rows), rank))


def _spatial(plan: Plan, ranks: Sequence[int]) -> list[Axis]:
    rank = plan.rank("input", ranks)
    plan.require(
        rank >= min(ranks), f"input needs {min(ranks)} axes or more, the batch and the channels first"
    )
    return [Axis(f"length {axis}", "width") for axis in range(2, rank)]


def _instances(plan: Plan) -> Axis:
    return Axis("batch", "free", among=(1, 1, 2)) if _is_long(plan) else Axis("batch", "rows")


def _plan_by_channel(plan: Plan, mode: str, is_batch_reduced: bool) -> None:
    space = plan.space
    can_track = all(plan.varies(name) or space.fixed.get(name) is not None for name in RUNNING)
    must_track = any(name in space.always or space.fixed.get(name) is not None for name in RUNNING)
    training = plan.option(mode, [True, True, True, False] if can_track else [True])
    plan.require(can_track or (training and not must_track), "it needs both running_mean and running_var")
    tracks = plan.choose("tracks", [True] if must_track or not training else [False, can_track, can_track])
    for name in RUNNING:
        plan.choose(f"has {name}", [tracks])
    usual = space.operator.defaults["momentum"]
    plan.option("momentum", [usual, usual, 0.9, 0.01, 1.0, 0.0] if tracks and training else [usual])

    spatial = _spatial(plan, [2, 2, 3, 4, 4, 5] if is_batch_reduced else [3, 3, 4, 4, 5])
    batch = Axis("batch", "width") if is_batch_reduced else _instances(plan)
    channels = Axis("channels", "rows", least=1)
    shapes = plan.shapes({"input": [batch, channels, *spatial], **_parameters(plan, [channels])})
    along = ([0] if is_batch_reduced else []) + list(range(2, 2 + len(spatial)))
    count = math.prod(shapes["input"][axis] for axis in along)
    plan.require(count != 1 or not training, "torch's functions refuse the statistics of a single value")
    if not is_batch_reduced and shapes["input"][0] == 0:
        is_bare = not any(plan.has(name) for name in shapes if name != "input")
        plan.require(is_bare, "torch's function refuses an empty batch with parameters")
    _plan_tensors(plan, shapes, along)


def _plan_groups(plan: Plan) -> None:
    spatial = _spatial(plan, [2, 3, 3, 4, 4, 5])
    pins = plan.space.pins
    pin = pins["input"][1] if "input" in pins else None
    pin = pin or next((pins[name][0] for name in ("weight", "bias") if pins.get(name)), None)
    counts = [1, 2] if _is_long(plan) or plan.scenario.rows > 500 else [1, 2, 2, 3, 4, 32]
    if pin is not None and len(pin) == 1:
        counts = [count for count in (*counts, pin[0]) if count and pin[0] % count == 0]
    groups = plan.option("num_groups", counts)
    channels = groups * Axis("channels in a group", "width", least=1)
    shapes = plan.shapes({"input": [_instances(plan), channels, *spatial], **_parameters(plan, [channels])})
    plan.require(math.prod(shapes["input"]) != groups, "torch's function refuses one value in each group")
    _plan_tensors(plan, shapes, range(1, 2 + len(spatial)))


def _torch(name: str, *arguments: Any, **keywords: Any) -> Any:
    """Which dtypes torch lets a norm mix depends on the operator, the device and the version."""
    try:
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", "Mismatch dtype")  # it says only that a slower path is taken
            return getattr(F, name)(*arguments, **keywords)
    except RuntimeError as error:
        dtypes = {each.dtype for each in (*arguments, *keywords.values()) if isinstance(each, torch.Tensor)}
        if len(dtypes) > 1 and "type" in str(error):
            raise Unsupported("torch refuses this mix of dtypes") from error
        raise


def _shape(input: torch.Tensor, normalized_shape: Any) -> Any:
    return (normalized_shape,) if isinstance(normalized_shape, int) else normalized_shape or input.shape[-1:]


def _layer_norm(
    input: Any, normalized_shape: Any, weight: Any = None, bias: Any = None, *, eps: float
) -> Any:
    return _torch("layer_norm", input, _shape(input, normalized_shape), weight, bias, eps)


def _rms_norm(input: Any, normalized_shape: Any, weight: Any = None, eps: Any = None) -> Any:
    return _torch("rms_norm", input, _shape(input, normalized_shape), weight, eps)


_TRAILING: dict[str, Callable[..., Any]] = {"layer_norm": _layer_norm, "rms_norm": _rms_norm}


def _facts(case: Case) -> dict[str, Any]:
    """torch keeps a norm's statistics in the dtype of its parameters, and has a slow path for strides."""

    def dtype(*names: str) -> str:
        return next(case.tensors[name].dtype.name for name in (*names, "input") if name in case.tensors)

    def are_dense(*names: str) -> bool:
        return any(
            all(
                case.placement(n).is_dense_in(case.tensors[n].shape, layout)
                for n in names
                if n in case.tensors
            )
            for layout in ["contiguous", *(["channels_last"] if case.tensors["input"].ndim > 3 else [])]
        )

    def is_channels_last_as_one(name: str) -> bool:
        """instance_norm runs batch_norm on a batch of one, whose channels are the instances."""
        shape = case.tensors[name].shape
        if len(shape) < 4 or (shape[0] > 1 and "use_input_stats" not in case.options):
            return False
        order = [*range(2, len(shape)), 0, 1]
        moved = case.placement(name)._replace(strides=tuple(case.placement(name).strides[a] for a in order))
        return moved.is_dense_in(tuple(shape[a] for a in order), "contiguous")

    x, groups = case.tensors["input"], case.options.get("num_groups")
    rows = x.astype(np.float64).reshape(len(x) * groups, -1) if groups and x.size else np.zeros((1, 1))
    with np.errstate(all="ignore"):
        mean_over_spread = float(np.fmax.reduce(np.abs(rows.mean(1)) / rows.std(1), initial=0))
    return {
        "mean_over_spread": mean_over_spread,  # of group_norm's worst group
        "channel_values": math.prod(x.shape[2:]),  # in each instance
        "affine_dtype": dtype("weight", "bias"),
        "parameter_dtype": dtype("weight", "bias", *RUNNING),
        "dense": are_dense("input", "grad_output"),
        "channels_innermost": case.placement("input").is_dense_in(x.shape, "channels_last"),
        "one_channels_last_gradient": "grad_output" in case.tensors
        and is_channels_last_as_one("grad_output"),
        "dense_statistics": all(are_dense(name) for name in RUNNING),
        "inference": not case.options.get("training", case.options.get("use_input_stats", True)),
    }


_FULL: dict[str, Any] = {
    "has weight": True,
    "has bias": True,
    "tracks": True,
    "normalized axes": 1,
    "num_groups": 2,
    "training": True,
    "use_input_stats": True,
    "momentum": 0.1,
    "eps": 1e-5,
}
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


def _operator(
    name: str, plan: Callable[[Plan], None], *rest: Tensor | Option, huge: HugePlan | None = None
) -> Operator:
    formula = getattr(oracle, name)
    kernel = _TRAILING.get(name) or signed(partial(_torch, name), formula)
    torchs = Reference(kernel, aliases=(getattr(F, name),), isolate=name == "group_norm")
    corners, breadth = (_CORNERS, 1) if name in _TRAILING else (_CORNERS + _OF_IMAGES, 2)
    sampling = Sampling(plan, corners, breadth=breadth)
    if huge:
        sampling = HugeSampling(plan, corners, breadth=breadth, huge=huge)
    return Operator(name, formula, declared(formula, INPUT, *rest), sampling, (torchs,), Diagnosing(_facts))


def _by_channel(name: str, mode: str, huge: HugePlan | None = None) -> Operator:
    plan = partial(_plan_by_channel, mode=mode, is_batch_reduced=name == "batch_norm")
    return _operator(name, plan, *STATISTICS, WEIGHT, BIAS, Option(mode, FLAG), MOMENTUM, EPS, huge=huge)


OPERATORS = (
    _operator("layer_norm", _plan_trailing, NORMALIZED_SHAPE, WEIGHT, BIAS, EPS, huge=LAYER_NORM),
    _operator("rms_norm", _plan_trailing, NORMALIZED_SHAPE, WEIGHT, EPS),
    _by_channel("batch_norm", "training", huge=BATCH_NORM),
    _operator("group_norm", _plan_groups, Option("num_groups", COUNT), WEIGHT, BIAS, EPS),
    _by_channel("instance_norm", "use_input_stats"),
)
