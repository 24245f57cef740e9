"""Drawing a chain: up to three layers, with a view before each and after the last.

Every place is a choice of its own whose simplest value is "nothing", so the shrinker drops any stage that
the failure does not need. Each stage is drawn for the shape that reaches it.
"""

import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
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

_CHANNELS = (1, 2, 3, 4, 7, 8, 9, 15, 16, 16, 17, 32)
_SPACE = {3: (1, 2, 5, 8, 9, 17), 4: (1, 2, 3, 4, 5, 6, 7), 5: (1, 2, 3, 4)}
# No later stage's terms are independent, so the statistical rule's family is left out.
_FAMILIES = ["normal"] * 12 + [
    name for name, each in FAMILIES.items() if not each.masks and name != WELL_MIXED
]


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
        "add an axis": (batch, channels, 1, *space[:-3], *space[-2:]) if len(space) < 3 else shape,
    }
    return {"shape": shapes[pick("way", [way for way, new in shapes.items() if new != shape])]}


def _slice(pick: Pick, shape: Shape) -> Options:
    dim = pick("dim", [axis for axis, size in enumerate(shape) if size > 1])
    size = shape[dim]
    parts = {
        "tail": (1, size, 1),
        "head": (0, size - 1, 1),
        "half": (size // 2, size, 1),
        "even": (0, size, 2),
    }
    return {"dim": dim, **dict(zip(("start", "stop", "step"), parts[pick("part", list(parts))], strict=True))}


def _permute(pick: Pick, shape: Shape) -> Options:
    axes = list(range(len(shape)))
    orders = {
        "last two": axes[:-2] + axes[:-3:-1],
        "channels first": [0, axes[-1], *axes[1:-1]],
        "channels last": [0, *axes[2:], 1],
        "first two": [1, 0, *axes[2:]],
    }
    return {"dims": tuple(orders[pick("way", [way for way, order in orders.items() if order != axes])])}


def _convolution(pick: Pick, shape: Shape) -> Options:
    strides = [1, 1, 2, (*[1] * (len(shape) - 3), 3)]
    return {
        "weight": None,
        **({"bias": None} if pick("bias", [False, True]) else {}),
        "stride": pick("stride", strides),
        "padding": pick("padding", [0, 1]),
        "dilation": pick("dilation", [1, 1, 1, 2]),
        "groups": pick("groups", [each for each in (1, 1, 1, 2, shape[1]) if not shape[1] % each]),
    }


def _window(pick: Pick, shape: Shape) -> Options:
    kernel = pick("kernel_size", [size for size in (2, 3, 1) if size <= min(shape[2:])])
    return {
        "kernel_size": kernel,
        "stride": pick("stride", [2, 2, 1, 3]),
        "padding": pick("padding", range(kernel // 2 + 1)),
        "ceil_mode": pick("ceil_mode", [False, True]),
    }


def _average(pick: Pick, shape: Shape) -> Options:
    return _window(pick, shape) | {"count_include_pad": pick("count_include_pad", [True, False])}


def _adaptive(pick: Pick, shape: Shape) -> Options:
    return {"output_size": pick("output size", [1, 1, 2, 3])}


_VIEWS = {"reshape": _reshape, "slice": _slice, "permute": _permute}
_SPATIAL = {
    "conv": _convolution,
    "conv_transpose": _convolution,
    "max_pool": _window,
    "avg_pool": _average,
    "adaptive_max_pool": _adaptive,
    "adaptive_avg_pool": _adaptive,
}
_ANY_RANK: dict[str, Callable[[Pick, Shape], Options]] = {
    "activation": lambda pick, shape: {},
    "linear": lambda pick, shape: dict.fromkeys(chains.PARAMETERS[: pick("tensors", [1, 2])]),
    "batch_norm": lambda pick, shape: dict.fromkeys(chains.PARAMETERS[: pick("tensors", [0, 2, 2])]),
    "concat": lambda pick, shape: {
        "dim": pick("dim", [1, *range(len(shape))]),
        "branch": pick("branch", chains.ACTIVATIONS),
    },
}


class _Builder:
    def __init__(self, plan: Plan, shape: Shape) -> None:
        self.plan, self.shape = plan, shape
        self.stages: list[Stage] = []
        self.parameters: list[Shape] = []
        self._most = max(MOST_ELEMENTS, 2 * math.prod(shape) * ("input" in plan.space.pins))

    def draw(self, place: str) -> None:
        is_spatial = 3 <= len(self.shape) <= 5
        layers = [*_ANY_RANK, *([*_SPATIAL, "conv"] if is_spatial else [])]
        kinds = [*_VIEWS] if place.startswith("view") else layers
        blanks = {"layer 1": 1, "layer 3": 2 * len(kinds), "view 3": 6, "view 4": 6}.get(place, 2)
        if kind := self.plan.choose(place, [""] * blanks + kinds):
            pick = self._picker(place)
            name = pick("function", chains.ACTIVATIONS) if kind == "activation" else kind
            options = (_VIEWS | _SPATIAL | _ANY_RANK)[kind](pick, self.shape)
            tensors = [each for each in chains.PARAMETERS if each in options]
            options |= {each: len(self.parameters) + offset for offset, each in enumerate(tensors)}
            self.add(
                place, (name + (f"{len(self.shape) - 2}d" if kind in _SPATIAL else ""), *options.items())
            )

    def add(self, place: str, stage: Stage) -> None:
        shapes = self._parameter_shapes(self._picker(place), stage)
        self.parameters += [shapes[name] for name, _ in stage[1:] if name in chains.PARAMETERS]
        is_sized = all(math.prod(each) <= self._most for each in self.parameters)
        self.plan.require(is_sized, f"{stage[0]}'s weight would be too large")
        try:
            shape = chains.chain(blank(self.shape), [stage], list(map(blank, self.parameters))).shape
        except ValueError as error:
            raise Unfit(str(error)) from None
        # The filters that meet each input element, or the taps that make each output.
        filters = math.prod(shapes["weight"][1:]) if "weight" in dict(stage[1:]) else 1
        products = filters * math.prod(self.shape if "transpose" in stage[0] else shape)
        is_sized = 0 < math.prod(shape) <= self._most and products <= _PRODUCTS * self._most
        self.plan.require(is_sized, f"{stage[0]} would be empty or too large")
        is_lone = stage[0] == "batch_norm" and math.prod(shape) == shape[1]
        self.plan.require(not is_lone, "batch_norm needs two values in each channel")
        self.shape = shape
        self.stages.append(stage)

    def _parameter_shapes(self, pick: Pick, stage: Stage) -> dict[str, Shape]:
        name, shape, groups = stage[0], self.shape, dict(stage[1:]).get("groups", 1)
        if name == "linear":
            outputs = pick("outputs", _CHANNELS)
            return {"weight": (outputs, shape[-1]), "bias": (outputs,)}
        if not name.startswith("conv"):
            return dict.fromkeys(chains.PARAMETERS, shape[1:2])
        each = pick("outputs", _CHANNELS if groups <= 2 else (1, 1, 2))
        kernel = (pick("kernel", [1, 3, 3, 2]),) * (len(shape) - 2)
        channels = (shape[1], each) if "transpose" in name else (groups * each, shape[1] // groups)
        return {"weight": channels + kernel, "bias": (groups * each,)}

    def _picker(self, place: str) -> Pick:
        return lambda name, candidates: self.plan.choose(f"{place} {name}", candidates)


def blank(shape: Shape) -> Bounded:
    """Zeros that take no memory, for finding the shape of a formula's result."""
    return Bounded.stored(np.broadcast_to(0.0, shape), Arithmetic(STRICT, FLOAT64))


def plan_chain(plan: Plan) -> None:
    rank = plan.rank("input", [3, 4, 4, 4, 4, 5])
    plan.require(2 <= rank <= 5, "input must have 2 to 5 axes")
    axes = [
        Axis("batch", "free", 1, 3, (2, 2, 1, 3)),
        Axis("channels", "free", 1, 32, _CHANNELS),
        *(Axis(f"space {axis}", "free", 1, max(_SPACE[rank]), _SPACE[rank]) for axis in range(rank - 2)),
    ]
    shape = plan.shapes({"input": axes})["input"]
    builder = _Builder(plan, shape)
    if plan.varies("stages"):
        for place in PLACES:
            builder.draw(place)
    else:
        for number, stage in enumerate(plan.space.fixed["stages"], 1):
            builder.add(f"stage {number}", stage)
    plan.require(any(stage[0] in chains.LAYERS for stage in builder.stages), "a chain needs a layer")
    plan.require(not builder.parameters or plan.has("parameters", True), "the kernel takes no parameters")
    plan.option("stages", [tuple(builder.stages)])
    plan.tensor("input", shape, 1, families=_FAMILIES)
    for position, each in enumerate(builder.parameters):
        plan.tensor(f"parameters[{position}]", each, families=_FAMILIES)


def corner(*kinds: str, sizes: Shape, first: Options, second: Options | None = None) -> Scenario:
    """A chain with `kinds` in its first places and nothing in the others, with its two layers' choices."""
    axes = ("size batch", "size channels", "size space 0", "size space 1")
    prefer: Options = {"rank": 4, **dict(zip(axes, sizes, strict=True))}
    prefer |= dict.fromkeys(PLACES, "") | dict(zip(PLACES, kinds, strict=False))
    for place, choices in (("layer 1", first), ("layer 2", second or {})):
        prefer |= {f"{place} {name}": value for name, value in choices.items()}
    return Scenario(16, 2, prefer=prefer)


def permuted_gradients() -> Iterator[Scenario]:
    """An image turned into a sequence sends back a channels-last gradient, oddly strided for one image."""
    for layer in ("batch_norm", "conv", "avg_pool"):
        scenario = corner("", layer, "reshape", "", "permute", sizes=(1, 8, 4, 5), first={"dilation": 1})
        yield replace(
            scenario, prefer={**scenario.prefer, "view 2 way": "flatten space", "view 3 way": "channels last"}
        )


def patterns() -> Iterator[Scenario]:
    """Each pattern with each kind of layer, on sixteen channels."""
    views = {"R": "reshape", "S": "slice"}
    layers = ("conv", "conv_transpose", "linear", "batch_norm", "max_pool", "activation")
    choices = {"outputs": 16, "dilation": 1}
    for number, layer in enumerate(layers):
        for pattern in PATTERNS:
            kinds = [each for letter in pattern for each in (views[letter], layer)]
            scenario = corner(
                *kinds, sizes=(2, 16, 3, 4), first=choices | {"function": "sigmoid"}, second=choices
            )
            # A reshape that keeps the rank, or a spatial layer might not fit after it.
            ways = dict.fromkeys(("view 1 way", "view 2 way"), "channels to space")
            is_in_brief_runs = (number + PATTERNS.index(pattern)) % 3 == 0
            yield replace(scenario, prefer={**scenario.prefer, **ways}, is_in_brief_runs=is_in_brief_runs)
