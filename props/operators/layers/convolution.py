"""Convolution and transposed convolution in one to three dimensions, and linear."""

import math
import warnings
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np
import torch.nn.functional as F

from ulpcheck.errors import BadValue
from ulpcheck.oracles import convolution as oracle
from ulpcheck.oracles.bounded import Bounded
from ulpcheck.oracles.formats import FLOAT16, Shape
from ulpcheck.oracles.parts.windows import per_axis
from ulpcheck.props.cases.case import Case
from ulpcheck.props.cases.operator import (
    Diagnosing,
    Judging,
    Operator,
    Option,
    Reference,
    Sampling,
    Tensor,
    declared,
)
from ulpcheck.props.cases.plan import Plan, Scenario
from ulpcheck.props.cases.sizes import Axes, Axis
from ulpcheck.props.cases.values import WELL_MIXED
from ulpcheck.props.operators.layers import onednn, windows
from ulpcheck.props.operators.layers.windows import axis_option, corner, sizes
from ulpcheck.props.operators.shared import COUNT, signed
from ulpcheck.props.process.torch_state import switched

TENSORS = (Tensor("input"), Tensor("weight"), Tensor("bias"))
GROUPS = Option("groups", COUNT)

_TAPS = {1: (1, 2, 3, 3, 4, 5, 7, 17), 2: (1, 2, 3, 3, 3, 4, 5, 7), 3: (1, 2, 2, 3, 3)}
_STRIDES, _DILATIONS, _PADDINGS = (1, 1, 1, 2, 2, 3, 4), (1, 1, 1, 1, 2, 3), (0, 0, 1, 1, 2, 3)
_LONG = ("channels", "channels", "outputs", "space")


def _plan_conv(rank: int, plan: Plan) -> None:
    kernel, paddings, dilations = _kernel(plan, rank)
    word = plan.space.fixed.get("padding")
    if plan.varies("padding"):
        word = plan.choose("padding word", [""] * 21 + ["same", "same", "valid"])
    stride = axis_option(plan, "stride", [(1,) if word == "same" else _STRIDES] * rank)
    dilation = axis_option(plan, "dilation", [dilations] * rank)
    padding = (
        plan.option("padding", [word])
        if word in ("same", "valid")
        else axis_option(plan, "padding", [paddings] * rank)
    )
    plan.require(word != "same" or set(stride) == {1}, 'padding="same" needs a stride of 1')
    slides = oracle.slides(kernel, stride, padding, dilation)
    least = [max(slide.covered(1), 1) for slide in slides]
    growth = [max(slide.count(size) / size, 1) for slide, size in zip(slides, least, strict=True)]
    _add_tensors(plan, kernel, least, math.prod(growth), transposed=False)


def _plan_transposed(rank: int, plan: Plan) -> None:
    kernel, paddings, dilations = _kernel(plan, rank)
    stride = axis_option(plan, "stride", [windows.affordable(plan, _STRIDES, rank, always=2)] * rank)
    dilation = axis_option(plan, "dilation", [dilations] * rank)
    slides = oracle.slides(kernel, stride, axis_option(plan, "padding", [paddings] * rank), dilation)
    room = [range(max(slide.stride, slide.dilation)) for slide in slides]
    extras = axis_option(plan, "output_padding", room)
    plan.require(
        all(extra in allowed for extra, allowed in zip(extras, room, strict=True)),
        "output_padding must be smaller than stride or dilation",
    )
    least, growth = [], 1.0
    for slide, extra in zip(slides, extras, strict=True):
        least.append(max(1 - (slide.covered(1) + extra - 1) // slide.stride, 1))
        growth *= max((slide.covered(least[-1]) + extra) / least[-1], slide.stride)
    _add_tensors(plan, kernel, least, growth, transposed=True)


def _kernel(plan: Plan, rank: int) -> tuple[Shape, Shape, Shape]:
    """Its sizes, and the paddings and dilations to choose from. A plain 1x1 layer has code of its own."""
    pins = plan.space.pins.get("weight", (None,) * (rank + 2))
    plan.require(len(pins) == rank + 2, f"weight has rank {rank + 2}")
    taps = windows.affordable(plan, _TAPS[rank], rank)
    candidates = [taps if pin is None else [n for n in pin[:64] if n] for pin in pins[2:]]
    if all(1 in each for each in candidates) and plan.choose("pointwise", [False] * 6 + [True]):
        return (1,) * rank, (0,), (1,)
    return per_axis("kernel", windows.each_axis(plan, "kernel", candidates), rank), _PADDINGS, _DILATIONS


def _groups(plan: Plan, rank: int) -> int:
    """A pinned count of channels is also tried as the number of groups, which is a depthwise convolution."""
    pins = plan.space.pins
    pinned = [*pins.get("input", ())[-rank - 1 : -rank], *pins.get("weight", ())[:1]]
    counts = [pin[0] for pin in pinned if pin and len(pin) == 1 and pin[0]]
    candidates = [*[1] * 8, 2, 2, 3, 4, 8, 9, 16, 17, 32, *counts * 2]
    return int(plan.option("groups", [each for each in candidates if not math.gcd(*counts) % each]))


def _add_tensors(plan: Plan, kernel: Shape, least: Sequence[int], growth: float, transposed: bool) -> None:
    """`growth` is the most output positions that there can be for each input position."""
    groups, image = _groups(plan, len(kernel)), windows.image(plan, least, _LONG)
    is_depthwise = groups > 1 and plan.choose("depthwise", [False, True], groups >= 8 or None)
    inputs = Axis("channels", "free", 1, 1, (1,)) if is_depthwise else image.channels(most=4097)
    outputs = image.channels("outputs", (1, 1, 2, 3) if is_depthwise else windows.CHANNELS, most=257)
    weight: Axes = (groups * inputs, outputs) if transposed else (groups * outputs, inputs)
    tensors: dict[str, Axes] = {
        "input": [*image.batch, groups * inputs, *image.space],
        "weight": [*weight, *kernel],
        "bias": [groups * outputs],
    }
    taps = math.ceil(math.prod(kernel) * growth)
    unfolded: list[Axes] = [
        [*image.batch, groups * channels, *image.space, taps] for channels in (inputs, outputs)
    ]
    shapes = plan.shapes(tensors, unfolded, windows.WINDOWS_BUDGET)
    space = range(-len(kernel), 0)
    plan.tensor("input", shapes["input"], space if image.long == "space" else space[0] - 1)
    plan.tensor("weight", shapes["weight"], 0 if transposed else 1)
    plan.tensor("bias", shapes["bias"])


def _plan_linear(plan: Plan) -> None:
    rank, long = plan.rank("input", [1, 2, 2, 2, 3, 3, 4]), plan.choose("long axis", ["in"] * 3 + ["out"])
    plan.require(rank > 0, "input needs at least one axis")
    features = {
        name: Axis(name, "width" if name == long else "free", among=(*windows.CHANNELS, 64, 65))
        for name in ("in", "out")
    }
    is_vector = len(plan.space.pins.get("weight", ())) == 1
    outputs = [] if is_vector else [features["out"]]
    rows = [Axis(f"rows {axis}", "rows") for axis in range(rank - 1)]
    tensors = {"input": [*rows, features["in"]], "weight": [*outputs, features["in"]], "bias": outputs}
    for name, shape in plan.shapes(tensors, [[*rows, *outputs]]).items():
        plan.tensor(name, shape)


def _corners(rank: int) -> Iterator[Scenario]:
    """The layers that libraries have special kernels for, with part of a block of channels or a whole."""
    plain: dict[str, Any] = {
        "stride": 1,
        "padding": 0,
        "dilation": 1,
        "groups": 1,
        "padding_word": "",
        "pointwise": False,
    }
    plain |= {"long_axis": "channels", "size_batch": 2, "size_outputs": 17, "output_padding": 1}
    plain |= {f"size_space_{axis}": (64, 16, 4)[rank - 1] for axis in range(rank)}
    # An overrun of a buffer that grows with the image must be long before it is sure to do harm.
    large = {f"size_space_{axis}": (4096, 64, 16)[rank - 1] for axis in range(rank)}
    kinds: list[tuple[int, dict[str, Any]]] = [
        (16, {"kernel": 1}),
        (3, {"kernel": 1, "stride": 2, "size_outputs": 3} | large),
        (16, {"kernel": 1, "stride": 2}),
        (3, {"kernel": 3, "padding": 1, "stride": 2}),
        (1, {"kernel": 3, "padding": 1, "groups": 16, "depthwise": True, "size_outputs": 1}),
        (1, {"kernel": 3, "padding": 1, "groups": 8, "depthwise": True, "size_outputs": 1, "stride": 2}),
    ]
    for layout in ("contiguous", "channels_last"):
        yield from (corner(channels, layout=layout, **plain | kind) for channels, kind in kinds)
    yield corner(kernel=2, padding_word="same", pointwise=False, dilation=1)
    if rank > 1:
        uneven: dict[str, Any] = plain | {"kernel": 1, "stride": (2, 1, 3)[:rank]}
        yield corner(**uneven)
    # Windows that reach across the edges of several tiles of outputs.
    yield corner(600, long_axis="space", kernel=3, stride=1, dilation=2, padding_word="", pointwise=False)
    # More than a tile of 64 on every side of the matrix product.
    tiled = {f"size_space_{axis}": (70, 9, 5)[rank - 1] for axis in range(rank)} | {"size_outputs": 70}
    yield replace(corner(66, "exact", "contiguous", **plain | tiled | {"kernel": 1}), others="exact")


def _grids() -> Iterator[Scenario]:
    """Several tiles, the last one partial, along two sides of the product or all three."""
    for rows, inputs, outputs in [
        (130, 130, 130),
        (330, 5, 200),
        (5, 330, 200),
        (1100, 9, 70),
        (33, 9, 1100),
    ]:
        prefer = {"rank": 2, "long axis": "in", "size in": inputs, "size out": outputs, "size rows 0": rows}
        yield Scenario(inputs, rows, "exact", others="exact", prefer=prefer)
    # As deep as in training, with enough results for the typical-error test to pool.
    yield Scenario(8192, 24, WELL_MIXED, prefer=prefer | {"size in": 8192, "size out": 24, "size rows 0": 24})


@contextmanager
def _backend(libraries: bool, threads: int = 0) -> Iterator[None]:
    """With oneDNN and cuDNN, or with torch's own loops. NNPACK is off: its transforms are not direct sums."""
    switches: dict[str, Any] = {"nnpack": False}
    if not libraries:
        switches |= {"mkldnn": False, "cudnn": False}
    if threads:
        switches["threads"] = threads
    with switched(**switches), warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Using padding='same' with even kernel")  # about its speed
        yield


def _references(function: Callable[..., Any], layer: Callable[..., Bounded]) -> tuple[Reference, ...]:
    """One thread comes first: there a buffer overrun crashes every time, where among several it is a race."""
    kernel = signed(function, layer)

    def second_line(name: str, device: str, libraries: bool, threads: int = 0) -> Reference:
        context = partial(_backend, libraries, threads)
        return Reference(kernel, name, isolate=True, context=context, devices=(device,), slow=True)

    return (
        Reference(kernel, aliases=(function,), isolate=True, context=partial(_backend, True, 1)),
        second_line("two-threads", "cpu", True, 2),
        second_line("no-onednn", "cpu", False, 2),
        second_line("no-cudnn", "cuda", False),
    )


def _facts(case: Case) -> dict[str, Any]:
    input, weight = case.tensors["input"], case.tensors["weight"]
    output = case.upstream.get("output", input)  # its shape matters only to a gradient
    kernel, groups = weight.shape[2:], case.options["groups"]
    rank, strides = len(kernel), case.placement("input").strides
    steps = per_axis("stride", case.options["stride"], rank)
    extras = per_axis("output_padding", case.options.get("output_padding", 0), rank)
    largest = {name: float(np.abs(x).max(initial=0)) for name, x in case.tensors.items()}
    return {
        **onednn.risks(case.operator.name, input.shape, weight.shape, output.shape, steps),
        "all_contiguous": all(
            case.placement(n).is_dense_in(x.shape, "contiguous") for n, x in case.tensors.items()
        ),
        "pointwise": set(kernel) == {1},
        "strided": set(steps) != {1},
        "depthwise": groups > 1 and input.shape[-rank - 1] == groups,
        # torch keeps such a case from cuDNN.
        "output_padding_reaches_stride": any(a >= b for a, b in zip(extras, steps, strict=True)),
        # An axis of size 1 may have any stride in a tensor that counts as contiguous.
        "odd_unit_stride": case.placement("input").is_dense_in(input.shape, "contiguous")
        and any(strides[axis] != math.prod(input.shape[axis:][1:]) for axis in range(-rank, 0)),
        "may_overflow_float16": FLOAT16.overflow
        <= max(largest["input"], largest.get("grad_output", 0)) * largest["weight"] * weight.size,
    }


def _operator(
    rank: int, layer: Callable[..., Bounded], plan: Callable[[int, Plan], None], *options: Option
) -> Operator:
    name = f"{layer.__name__}{rank}d"

    def formula(weight: Bounded, **arguments: Any) -> Bounded:
        if weight.ndim != rank + 2:
            raise BadValue(f"{name}'s weight must have {rank + 2} axes, not shape {weight.shape}")
        return layer(weight=weight, **arguments)

    return Operator(
        name,
        formula,
        declared(layer, *TENSORS, sizes("stride", rank, 1), *options),
        Sampling(partial(plan, rank), tuple(_corners(rank)), breadth=8),
        _references(getattr(F, name), layer),
        Diagnosing(_facts),
        Judging(may_refuse=lambda case: isinstance(case.options["padding"], str)),
    )


def _conv(rank: int) -> Operator:
    options = sizes("padding", rank, 0, "same", "valid"), sizes("dilation", rank, 1), GROUPS
    return _operator(rank, oracle.conv, _plan_conv, *options)


def _conv_transpose(rank: int) -> Operator:
    paddings = sizes("padding", rank, 0), sizes("output_padding", rank, 0)
    return _operator(
        rank, oracle.conv_transpose, _plan_transposed, *paddings, GROUPS, sizes("dilation", rank, 1)
    )


_linear = signed(F.linear, oracle.linear)
_LINEAR = (
    Reference(_linear, aliases=(F.linear,)),
    Reference(_linear, "no-onednn", context=partial(_backend, False), devices=("cpu",), slow=True),
)

OPERATORS = (
    *map(_conv, windows.RANKS),
    *map(_conv_transpose, windows.RANKS),
    Operator(
        "linear",
        oracle.linear,
        declared(oracle.linear, *TENSORS),
        Sampling(_plan_linear, tuple(_grids())),
        _LINEAR,
    ),
)
