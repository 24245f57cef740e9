"""Drawing a chain: up to three layers, with a view before each and after the last.

Every place is a choice of its own whose simplest value is "nothing", so the shrinker drops any stage that
the failure does not need. Each stage is drawn for the shape that reaches it.
"""

import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from functools import partial
from itertools import product, zip_longest
from typing import Any

import numpy as np

from ulpcheck.oracles import chains
from ulpcheck.oracles.arithmetic import Arithmetic
from ulpcheck.oracles.bounded import Bounded
from ulpcheck.oracles.chains import Stage
from ulpcheck.oracles.contracts import STRICT
from ulpcheck.oracles.formats import FLOAT64, Shape
from ulpcheck.props.cases.plan import Plan, Scenario
from ulpcheck.props.cases.sizes import Axis, Unfit
from ulpcheck.props.cases.values import FAMILIES, WELL_MIXED

Pick = Callable[[str, Sequence[Any]], Any]
Options = dict[str, Any]

PLACES = ("view 1", "layer 1", "view 2", "layer 2", "view 3", "layer 3", "view 4")
# A stage is refused before anything is allocated if it would make a tensor of more elements than this, or
# than twice a pinned input; or if it would multiply more often than _PRODUCTS times that.
MOST_ELEMENTS, _PRODUCTS = 2**13, 16
# R is a reshape and S a slice, each followed by the layer. They make oneDNN change its memory format.
PATTERNS = ("R", "S", "RR", "SS", "SR", "RS")

_AXES = ("batch", "channels", "space 0", "space 1", "space 2")
_CHANNELS = (1, 2, 3, 4, 7, 8, 9, 15, 16, 16, 17, 32)
_SPACE = {3: (1, 2, 5, 8, 9, 17), 4: (1, 2, 3, 4, 5, 6, 7), 5: (1, 2, 3, 4)}
# No later stage's terms are independent, so the statistical rule's family is left out.
_FAMILIES = ["normal"] * 12 + [name for name, x in FAMILIES.items() if not x.masks and name != WELL_MIXED]


def _reshape(pick: Pick, shape: Shape) -> Options:
    batch, channels, *space = shape
    factor = next(each for each in (2, 3, channels) if not channels % each)
    shapes = {
        "turn": (batch, channels, *space[::-1]),
        "channels to space": (batch, channels // factor, factor * math.prod(space[:1]), *space[1:]),
        "batch to channels": (1, batch * channels, *space),
        "channels to batch": (batch * factor, channels // factor, *space),
        "flatten space": (batch, channels, math.prod(space)),
        "flatten": (batch, channels * math.prod(space)),
        "add an axis": (batch, channels, 1, *space) if len(space) < 3 else shape,
    }
    return {"shape": shapes[pick("reshape", [way for way, new in shapes.items() if new != shape])]}


def _slice(pick: Pick, shape: Shape) -> Options:
    dim = pick("dim", [axis for axis, size in enumerate(shape) if size > 1])
    n = shape[dim]
    parts = {"tail": (1, n, 1), "head": (0, n - 1, 1), "half": (n // 2, n, 1), "even": (0, n, 2)}
    start, stop, step = parts[pick("part", list(parts))]
    return {"dim": dim, "start": start, "stop": stop, "step": step}


def _permute(pick: Pick, shape: Shape) -> Options:
    axes = tuple(range(len(shape)))
    orders = {
        "last two": axes[:-2] + axes[:-3:-1],
        "channels first": (0, axes[-1], *axes[1:-1]),
        "channels last": (0, *axes[2:], 1),
        "first two": (1, 0, *axes[2:]),
    }
    return {"dims": orders[pick("permute", [way for way, order in orders.items() if order != axes])]}


_VIEWS = {"reshape": _reshape, "slice": _slice, "permute": _permute}


def _layers(shape: Shape) -> dict[str, Options]:
    """The layers that take this shape, with each option's values. "tensors" counts the weight and bias."""
    of_any_rank: dict[str, Options] = {
        "activation": {"function": chains.ACTIVATIONS},
        "linear": {"tensors": [1, 2]},
        "batch_norm": {"tensors": [0, 2, 2]},
        "concat": {"dim": [1, *range(len(shape))], "branch": chains.ACTIVATIONS},
    }
    if not (space := shape[2:]):
        return of_any_rank
    strides, kernels = [1, 1, 2, (*[1] * (len(space) - 1), 3)], [n for n in (2, 3, 1) if n <= min(space)]
    groups = [each for each in (1, 1, 1, 2, shape[1]) if not shape[1] % each]
    conv = {"tensors": [1, 2], "stride": strides, "padding": [0, 1], "dilation": [1, 1, 1, 2]}
    window = {"kernel_size": kernels, "stride": [2, 2, 1, 3], "padding": [0, 1], "ceil_mode": [False, True]}
    return of_any_rank | {
        **{name: conv | {"groups": groups} for name in ("conv", "conv_transpose")},
        "max_pool": window,
        "avg_pool": window | {"count_include_pad": [True, False]},
        **{name: {"output_size": [1, 1, 2, 3]} for name in ("adaptive_max_pool", "adaptive_avg_pool")},
    }


def _pick(plan: Plan, place: str, name: str, candidates: Sequence[Any]) -> Any:
    return plan.choose(f"{place} {name}", candidates)


def _stage(plan: Plan, place: str, shape: Shape, position: int) -> Stage:
    """Empty if the place is. `position` is that of its first parameter."""
    pick, layers = partial(_pick, plan, place), _layers(shape)
    kinds = [*_VIEWS] if place.startswith("view") else [*layers, *(layers.keys() & {"conv"})]
    blanks = {"layer 1": 1, "layer 3": 2 * len(kinds), "view 3": 6, "view 4": 6}.get(place, 2)
    if not (kind := plan.choose(place, [""] * blanks + kinds)):
        return ()
    if kind in _VIEWS:
        return kind, *_VIEWS[kind](pick, shape).items()
    options = {name: pick(name, values) for name, values in layers[kind].items()}
    name = options.pop("function", kind if kind in chains.LAYERS else f"{kind}{len(shape) - 2}d")
    tensors = chains.PARAMETERS[: options.pop("tensors", 0)]
    return name, *((each, at) for at, each in enumerate(tensors, position)), *options.items()


def _parameter_shapes(pick: Pick, stage: Stage, shape: Shape) -> dict[str, Shape]:
    name, groups = stage[0], dict(stage[1:]).get("groups", 1)
    if name == "linear":
        outputs = pick("outputs", _CHANNELS)
        return {"weight": (outputs, shape[-1]), "bias": (outputs,)}
    if not name.startswith("conv"):
        return dict.fromkeys(chains.PARAMETERS, shape[1:2])
    each = pick("outputs", _CHANNELS if groups <= 2 else (1, 1, 2))
    kernel = (pick("kernel", [1, 3, 3, 2]),) * (len(shape) - 2)
    channels = (shape[1], each) if "transpose" in name else (groups * each, shape[1] // groups)
    return {"weight": channels + kernel, "bias": (groups * each,)}


def shape_after(stage: Stage, shape: Shape, parameters: Sequence[Shape]) -> Shape:
    """By the oracle, on zeros that take no memory."""
    arithmetic = Arithmetic(STRICT, FLOAT64)
    input, *others = (Bounded.stored(np.broadcast_to(0.0, each), arithmetic) for each in (shape, *parameters))
    return chains.chain(input, [stage], others).shape


def _fitting_shape(stage: Stage, shape: Shape, parameters: Sequence[Shape], most: int) -> Shape:
    """Raises Unfit unless the stage takes the shape, and stays within `most` elements."""
    try:
        result = shape_after(stage, shape, parameters)
    except ValueError as error:
        raise Unfit(str(error)) from None
    weight = chains.arguments(stage, parameters).get("weight", ())
    # The filters that meet each input element, or the taps that make each output.
    products = math.prod(weight[1:]) * math.prod(shape if "transpose" in stage[0] else result)
    if not 0 < math.prod(result) <= most or math.prod(weight) > most or products > _PRODUCTS * most:
        raise Unfit(f"{stage[0]} would be empty or too large")
    if stage[0] == "batch_norm" and math.prod(shape) == shape[1]:
        raise Unfit("batch_norm needs two values in each channel")
    return result


def plan_chain(plan: Plan) -> None:
    rank = plan.rank("input", [3, 4, 4, 4, 4, 5])
    plan.require(2 <= rank <= 5, "input must have 2 to 5 axes")
    sizes = [(2, 2, 1, 3), _CHANNELS, *(_SPACE[rank] for _ in range(rank - 2))]
    axes = [Axis(name, "free", 1, max(among), among) for name, among in zip(_AXES, sizes, strict=False)]
    input = shape = plan.shapes({"input": axes})["input"]
    most = max(MOST_ELEMENTS, 2 * math.prod(input)) if "input" in plan.space.pins else MOST_ELEMENTS
    given = {f"stage {number}": each for number, each in enumerate(plan.space.fixed.get("stages", ()), 1)}
    stages, parameters = list[Stage](), list[Shape]()
    for place in given or PLACES:
        if stage := given.get(place) or _stage(plan, place, shape, len(parameters)):
            own = _parameter_shapes(partial(_pick, plan, place), stage, shape)
            parameters += [own[name] for name, _ in stage[1:] if name in own]
            shape = _fitting_shape(stage, shape, parameters, most)
            stages.append(stage)
    plan.require(any(stage[0] in chains.LAYERS for stage in stages), "a chain needs a layer")
    plan.require(not parameters or plan.has("parameters", True), "the kernel takes no parameters")
    plan.option("stages", [tuple(stages)])
    plan.tensor("input", input, 1, families=_FAMILIES)
    for position, each in enumerate(parameters):
        plan.tensor(f"parameters[{position}]", each, families=_FAMILIES)


def corner(sizes: Shape, *kinds: str, **choices: Any) -> Scenario:
    """A chain with `kinds` in its first places and nothing in the others. Each makes the same choices."""
    prefer: Options = {"rank": 4} | {f"size {name}": size for name, size in zip(_AXES, sizes, strict=False)}
    for place, kind in zip_longest(PLACES, kinds, fillvalue=""):
        prefer |= {place: kind} | {f"{place} {name}": value for name, value in choices.items()}
    return Scenario(16, 2, prefer=prefer)


def permuted_gradients() -> Iterator[Scenario]:
    """An image turned into a sequence sends back a channels-last gradient, oddly strided for one image."""
    ways = {"reshape": "flatten space", "permute": "channels last"}
    for layer in ("batch_norm", "conv", "avg_pool"):
        yield corner((1, 8, 4, 5), "", layer, "reshape", "", "permute", dilation=1, **ways)


def patterns() -> Iterator[Scenario]:
    """Each pattern with each kind of layer, on sixteen channels."""
    layers = ("conv", "conv_transpose", "linear", "batch_norm", "max_pool", "activation")
    # A reshape that keeps the rank, or a spatial layer might not fit after it.
    choices = {"reshape": "channels to space", "outputs": 16, "dilation": 1, "function": "sigmoid"}
    for (row, layer), (column, pattern) in product(enumerate(layers), enumerate(PATTERNS)):
        kinds = [each for letter in pattern for each in ("reshape" if letter == "R" else "slice", layer)]
        yield replace(corner((2, 16, 3, 4), *kinds, **choices), is_in_brief_runs=(row + column) % 3 == 0)
