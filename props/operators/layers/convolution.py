"""Convolution and transposed convolution in one to three dimensions, and linear."""

import math
import warnings
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from functools import partial
from itertools import starmap
from typing import Any

import numpy as np
import torch.nn.functional as F

from ulpcheck.errors import BadValue
from ulpcheck.oracles import convolution as oracle
from ulpcheck.oracles.bounded import Bounded
from ulpcheck.oracles.formats import FLOAT16, Shape
from ulpcheck.oracles.parts.windows import per_axis, slides
from ulpcheck.props.cases.case import Case
from ulpcheck.props.cases.operator import Operator, Option, Reference, Sampling, Tensor
from ulpcheck.props.cases.plan import Plan, Scenario
from ulpcheck.props.cases.sizes import BUDGET, Axes, Axis
from ulpcheck.props.cases.values import WELL_MIXED
from ulpcheck.props.operators.layers import onednn, windows
from ulpcheck.props.operators.layers.windows import axis_option, channels, corner, sizes
from ulpcheck.props.operators.shared import COUNT, operator_for, signed
from ulpcheck.props.process.torch_state import switched

TENSORS = (Tensor("input"), Tensor("weight"), Tensor("bias"))
GROUPS = Option("groups", COUNT)

# A 1x1 layer has code of its own, so it comes often.
_TAPS = {1: (1, 1, 2, 3, 3, 4, 5, 7, 17), 2: (1, 1, 1, 2, 3, 3, 3, 4, 5, 7), 3: (1, 1, 2, 2, 3, 3)}
_STRIDES, _DILATIONS, _PADDINGS = (1, 1, 1, 2, 2, 3, 4), (1, 1, 1, 1, 2, 3), (0, 0, 1, 1, 2, 3)
_LONG = ("channels", "channels", "outputs", "space")


def _plan_conv(rank: int, is_transposed: bool, plan: Plan) -> None:
    """The oracle rules out fixed options that do not suit the drawn ones."""
    kernel = _kernel(plan, rank)
    has_word = plan.varies("padding") and not is_transposed
    word = plan.choose("padding word", [""] * 21 + ["same", "same", "valid"]) if has_word else ""
    padding = plan.option("padding", [word]) if word else axis_option(plan, "padding", [_PADDINGS] * rank)
    strides = windows.affordable(plan, _STRIDES, rank, always=2) if is_transposed else _STRIDES
    stride = axis_option(plan, "stride", [(1,) if padding == "same" else strides] * rank)
    axes = slides(rank, kernel, stride, padding, axis_option(plan, "dilation", [_DILATIONS] * rank))
    if is_transposed:
        room = [range(max(each.stride, each.dilation)) for each in axes]
        extras = per_axis("output_padding", axis_option(plan, "output_padding", room), rank)
        axes = [each._replace(after=each.after - extra) for each, extra in zip(axes, extras, strict=True)]
        least = [max(1 - (each.covered(1) - 1) // each.stride, 1) for each in axes]
        growth = [max(each.covered(n) / n, each.stride) for each, n in zip(axes, least, strict=True)]
    else:
        least = [max(each.covered(1), 1) for each in axes]
        growth = [max(each.count(n) / n, 1) for each, n in zip(axes, least, strict=True)]
    _add_tensors(plan, kernel, least, math.ceil(math.prod([*kernel, *growth])), is_transposed)


def _kernel(plan: Plan, rank: int) -> Shape:
    pins = plan.space.pins.get("weight", (None,) * (rank + 2))
    plan.require(len(pins) == rank + 2, f"weight has rank {rank + 2}")
    taps = windows.affordable(plan, _TAPS[rank], rank)
    candidates = [taps if pin is None else [n for n in pin[:64] if n] for pin in pins[2:]]
    return per_axis("kernel", windows.each_axis(plan, "kernel", candidates), rank)


def _groups(plan: Plan, rank: int) -> int:
    """A pinned count of channels is also tried as the number of groups, which is a depthwise convolution."""
    pins = plan.space.pins
    pinned = [*pins.get("input", ())[-rank - 1 : -rank], *pins.get("weight", ())[:1]]
    counts = [pin[0] for pin in pinned if pin and len(pin) == 1 and pin[0]]
    candidates = [*[1] * 8, 2, 2, 3, 4, 8, 9, 16, 17, 32, *counts * 2]
    return int(plan.option("groups", [each for each in candidates if not math.gcd(*counts) % each]))


def _add_tensors(plan: Plan, kernel: Shape, least: Sequence[int], taps: int, is_transposed: bool) -> None:
    """`taps` is the most that there can be for each input position."""
    groups, long = _groups(plan, len(kernel)), plan.choose("long axis", _LONG)
    inputs, outputs = channels("channels", long, 4097), channels("outputs", long, 257)
    if groups > 1 and plan.choose("depthwise", [False, True], groups >= 8 or None):
        inputs, outputs = channels("channels", "", 1, [1]), channels("outputs", long, 257, [1, 1, 2, 3])
    batch, space = windows.batch_and_space(plan, least, long)
    first, second = (inputs, outputs) if is_transposed else (outputs, inputs)
    weight: Axes = [groups * first, second, *kernel]
    tensors = {"input": [*batch, groups * inputs, *space], "weight": weight, "bias": [groups * outputs]}
    # Every tap of every window counts against the budget, so even a small case needs many elements.
    unfolded: list[Axes] = [[*batch, groups * each, *space, taps] for each in (inputs, outputs)]
    shapes = plan.shapes(tensors, unfolded, range(2**16, BUDGET))
    plan.tensor("input", shapes["input"], range(-len(space), 0) if long == "space" else -len(space) - 1)
    plan.tensor("weight", shapes["weight"], 0 if is_transposed else 1)
    plan.tensor("bias", shapes["bias"])


def _plan_linear(plan: Plan) -> None:
    rank, long = plan.rank("input", [1, 2, 2, 2, 3, 3, 4]), plan.choose("long axis", ["in"] * 3 + ["out"])
    plan.require(rank > 0, "input needs at least one axis")
    among = (*windows.CHANNELS, 64, 65)
    features = {name: Axis(name, "width" if name == long else "free", among=among) for name in ("in", "out")}
    outputs = [] if len(plan.space.pins.get("weight", ())) == 1 else [features["out"]]
    rows = [Axis(f"rows {axis}", "rows") for axis in range(rank - 1)]
    tensors = {"input": [*rows, features["in"]], "weight": [*outputs, features["in"]], "bias": outputs}
    for name, shape in plan.shapes(tensors, [[*rows, *outputs]]).items():
        plan.tensor(name, shape)


def _corners(rank: int) -> Iterator[Scenario]:
    """The layers that libraries have special kernels for, with part of a block of channels or a whole."""
    usual, large, tiled = ([each[rank - 1]] * rank for each in [(64, 16, 4), (4096, 64, 16), (70, 9, 5)])
    strided = {"stride": 2, "output_padding": 1}
    pointwise = {"kernel": 1, "size outputs": 17}
    padded = {"kernel": 3, "padding": 1, "size outputs": 17}
    depthwise = padded | {"size outputs": 1}
    for layout in ("contiguous", "channels_last"):
        yield corner(16, usual, pointwise, layout=layout)
        # An overrun of a buffer that grows with the image must be long before it is sure to do harm.
        yield corner(3, large, pointwise | strided | {"size outputs": 3}, layout=layout)
        yield corner(16, usual, pointwise | strided, layout=layout)
        yield corner(3, usual, padded | strided, layout=layout)
        yield corner(1, usual, depthwise | {"groups": 16}, layout=layout)
        yield corner(1, usual, depthwise | strided | {"groups": 8}, layout=layout)
    yield corner(16, [], {"kernel": 2, "padding word": "same"})
    if rank > 1:
        uneven = {"uneven stride": True, "stride 0": 2, "stride 1": 1, "stride 2": 3}
        yield corner(16, usual, pointwise | uneven)
    # Windows that reach across the edges of several tiles of outputs.
    yield corner(600, [], padded | {"long axis": "space", "dilation": 2, "size outputs": 3})
    # More than a tile of 64 on every side of the matrix product.
    yield corner(66, tiled, pointwise | {"size outputs": 70}, values="exact", others="exact")


def _grids() -> Iterator[Scenario]:
    """Several tiles, the last one partial, along two sides of the product or all three."""

    def grid(rows: int, inputs: int, outputs: int, values: str = "exact") -> Scenario:
        prefer = {"size in": inputs, "size out": outputs, "size rows 0": rows}
        return Scenario(inputs, rows, values, others=values, usual=True, prefer=prefer)

    yield from starmap(grid, [(130, 130, 130), (330, 5, 200), (5, 330, 200), (1100, 9, 70), (33, 9, 1100)])
    yield grid(24, 8192, 24, WELL_MIXED)  # as deep as in training, with enough results for typical errors


@contextmanager
def _backend(**switches: Any) -> Iterator[None]:
    """NNPACK is off: its transforms are not direct sums."""
    with switched(nnpack=False, **switches), warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Using padding='same' with even kernel")  # about its speed
        yield


def _also(first: Reference, name: str, device: str, **switches: Any) -> Reference:
    context = partial(_backend, **switches)
    return replace(first, name=name, aliases=(), context=context, devices=(device,), slow=True)


def _facts(case: Case) -> dict[str, Any]:
    input, weight = case.tensors["input"], case.tensors["weight"]
    output = case.upstream.get("output", input)  # its shape matters only to a gradient
    kernel, groups = weight.shape[2:], case.options["groups"]
    rank, strides = len(kernel), case.placement("input").strides
    steps = per_axis("stride", case.options["stride"], rank)
    extras = per_axis("output_padding", case.options.get("output_padding", 0), rank)
    largest = {name: float(np.abs(x).max(initial=0)) for name, x in case.tensors.items()}
    is_contiguous = {n: case.placement(n).is_dense_in(x.shape, "contiguous") for n, x in case.tensors.items()}
    return {
        **onednn.risks(case.operator.name, input.shape, weight.shape, output.shape, steps),
        "all_contiguous": all(is_contiguous.values()),
        "pointwise": set(kernel) == {1},
        "strided": set(steps) != {1},
        "depthwise": groups > 1 and input.shape[-rank - 1] == groups,
        # torch keeps such a case from cuDNN.
        "output_padding_reaches_stride": any(a >= b for a, b in zip(extras, steps, strict=True)),
        # An axis of size 1 may have any stride in a tensor that counts as contiguous.
        "odd_unit_stride": is_contiguous["input"]
        and any(strides[axis] != math.prod(input.shape[axis:][1:]) for axis in range(-rank, 0)),
        "may_overflow_float16": FLOAT16.overflow
        <= max(largest["input"], largest.get("grad_output", 0)) * largest["weight"] * weight.size,
    }


def _convolution(rank: int, layer: Callable[..., Bounded], *options: Option) -> Operator:
    function = getattr(F, name := f"{layer.__name__}{rank}d")

    def formula(weight: Bounded, **arguments: Any) -> Bounded:
        if weight.ndim != rank + 2:
            raise BadValue(f"{name}'s weight must have {rank + 2} axes, not shape {weight.shape}")
        return layer(weight=weight, **arguments)

    # On one thread a buffer overrun crashes every time, where among several it is a race.
    one_thread = partial(_backend, threads=1)
    first = Reference(signed(function, layer), aliases=(function,), isolate=True, context=one_thread)
    references = (
        first,
        _also(first, "two-threads", "cpu", threads=2),
        _also(first, "no-onednn", "cpu", threads=2, mkldnn=False),
        _also(first, "no-cudnn", "cuda", cudnn=False),
    )
    sampling = Sampling(partial(_plan_conv, rank, layer is not oracle.conv), tuple(_corners(rank)), breadth=8)
    found = operator_for(layer, [*TENSORS, sizes("stride", rank, 1), *options], sampling, _facts, references)
    found = found.judged_with(may_refuse=lambda case: isinstance(case.options["padding"], str))
    return replace(found, name=name, formula=formula)


def _operators() -> Iterator[Operator]:
    for rank in windows.RANKS:
        padding = sizes("padding", rank, 0, "same", "valid")
        yield _convolution(rank, oracle.conv, padding, sizes("dilation", rank, 1), GROUPS)
    for rank in windows.RANKS:
        paddings = sizes("padding", rank, 0), sizes("output_padding", rank, 0)
        yield _convolution(rank, oracle.conv_transpose, *paddings, GROUPS, sizes("dilation", rank, 1))
    first = Reference(signed(F.linear, oracle.linear), aliases=(F.linear,))
    references = first, _also(first, "no-onednn", "cpu", mkldnn=False)
    yield operator_for(oracle.linear, TENSORS, Sampling(_plan_linear, tuple(_grids())), references=references)


OPERATORS = tuple(_operators())
