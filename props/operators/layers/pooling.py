"""Max, average and adaptive pooling in one to three dimensions."""

import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import replace
from functools import partial
from inspect import signature
from typing import Any

import torch
import torch.nn.functional as F

from ulpcheck.oracles import pooling as oracle
from ulpcheck.oracles.bounded import Bounded
from ulpcheck.oracles.parts.windows import Slide, Windows, per_axis, sliding
from ulpcheck.props.cases.case import Case
from ulpcheck.props.cases.operator import (
    FLAG,
    Accepts,
    Diagnosing,
    Invariant,
    Judging,
    Operator,
    Option,
    Reference,
    Sampling,
    Tensor,
    declared,
)
from ulpcheck.props.cases.plan import Plan, Scenario
from ulpcheck.props.cases.sizes import BUDGET, Axes, Axis, Unfit
from ulpcheck.props.cases.values import FAMILIES
from ulpcheck.props.operators.layers import windows
from ulpcheck.props.operators.layers.windows import axis_option, corner, sizes
from ulpcheck.props.operators.shared import signed

CEIL_MODE = Option("ceil_mode", FLAG)
NONZERO = Accepts("an integer other than 0", lambda value: type(value) is int and 0 < abs(value) < 2**31)
DIVISORS = (Option("count_include_pad", FLAG), Option("divisor_override", NONZERO))

# The last of each has more than 256 taps: too many for a byte's index, or for a bfloat16 count.
_TAPS = {1: (1, *[2, 3] * 3, 4, 5, 7, 16, 300), 2: (1, *[2, 3] * 4, 4, 5, 7, 17), 3: (1, *[2, 3] * 5, 4, 7)}
_OUTPUTS = (1, 1, 2, 3, 4, 5, 7)
_LONG = ("channels", "space")


def _plan_sliding(rank: int, plan: Plan) -> None:
    options = plan.space.operator.options
    kernel = axis_option(plan, "kernel_size", [windows.affordable(plan, _TAPS[rank], rank)] * rank)
    stride, given = None, [True, True] if "stride" in plan.space.always else [False, True, True]
    if plan.choose("has stride", given) if plan.varies("stride") else plan.space.fixed.get("stride"):
        stride = axis_option(plan, "stride", [(1, 1, 2, 2, 3, 4, taps) for taps in kernel])
    sides = [[side for side in (0, 1, 2, taps // 2) if side <= taps // 2] for taps in kernel]
    padding = axis_option(plan, "padding", sides)
    dilation = axis_option(plan, "dilation", [(1, 1, 1, 2, 3)] * rank) if "dilation" in options else 1
    ceil_mode = plan.option("ceil_mode", [False, True])
    if "count_include_pad" in options:
        plan.option("count_include_pad", [True, False])
    if "divisor_override" in options:
        plan.option("divisor_override", [None] * 6 + [1, 3, 7, -2])
    try:
        slides = oracle.slides(rank, kernel, stride, padding, dilation, ceil_mode)
    except ValueError as error:
        raise Unfit(str(error)) from error

    least = [_least_size(slide) for slide in slides]
    if rank == 3 and "divisor_override" in options:  # avg_pool3d does not let padding make up the size
        least = list(map(max, least, kernel))
    growth = [max(slide.count(n) / n, 1 / slide.stride) for slide, n in zip(slides, least, strict=True)]
    _add_input(plan, least, math.prod(kernel) * math.prod(growth))


def _least_size(slide: Slide) -> int:
    """That which holds a window, and lets no window step over the input and see nothing but padding."""
    size = slide.covered(1) - (slide.stride - 1) * slide.ceil_mode
    return max(size, slide.dilation if slide.before else 1)


def _plan_adaptive(rank: int, plan: Plan) -> None:
    candidates = [[*_OUTPUTS, *([None] if rank > 1 else []), *[16, 33][: 3 - rank]]] * rank
    drawn = [windows.each_axis(plan, "output_size", candidates)] if plan.varies("output_size") else []
    wanted = plan.option("output_size", drawn)
    counts = [each or 1 for each in (wanted if isinstance(wanted, tuple) else [wanted] * rank)]
    # n windows over s positions have at most s + 2n taps between them, and n where s is 1.
    _add_input(plan, [1] * rank, math.prod(min(count, 3) for count in counts), math.prod(counts))


def _add_input(plan: Plan, least: Sequence[int], taps_each: float, outputs: int = 1) -> None:
    """`taps_each` is the most taps that there can be for each input position."""
    image = windows.image(plan, least, _LONG)
    channels: list[Axis] = [*image.batch, image.channels()]
    axes = [*channels, *image.space]
    work: list[Axes] = [[*axes, math.ceil(taps_each)], [*channels, outputs * 2 ** len(least)]]
    shape = plan.shapes({"input": axes}, work, range(2**15, BUDGET))["input"]
    masks = plan.space.operator.tensors["input"].masks
    plan.tensor(
        "input", shape, range(-len(least), 0), families=["normal", "ties", *FAMILIES] if masks else None
    )


def _corners(rank: int, is_max: bool) -> Iterator[Scenario]:
    """Overlap, an overhang and the widest window; for a maximum, with ties and with windows of -inf."""
    odd = {f"size_space_{axis}": 5 + axis for axis in range(rank)} | {"long_axis": "channels", "dilation": 1}
    common = odd | {"has_stride": True, "divisor_override": None, "ceil_mode": True, "output_size": 3}
    for layout, values in (("contiguous", "ties"), ("channels_last", "masked_rows")):
        values = values if is_max else "normal"
        yield corner(17, values, layout, kernel_size=2, stride=2, padding=0, **common)
        yield corner(17, values, layout, kernel_size=3, stride=2, padding=1, **common)
    # Windows that share most of their taps invite a running sum or maximum, which remembers what has left.
    taps = _TAPS[rank][-2]
    long = {f"size_space_{axis}": taps + (200, 17, 3)[rank - 1] for axis in range(rank)} | {"size_batch": 1}
    for values, level in (("wide", 30), ("ramp", -16)):
        yield replace(
            corner(2, values, "contiguous", kernel_size=taps, stride=1, padding=0, **common | long),
            level=level,
            is_in_brief_runs=False,
        )
    # One window, which leaves part of the input out.
    single = corner(
        5, "normal", "contiguous", kernel_size=3, stride=4, padding=0, **common | {"ceil_mode": False}
    )
    yield replace(single, is_in_brief_runs=False)
    taps = _TAPS[rank][-1]
    wide = {f"size_space_{axis}": taps for axis in range(rank)} | {"size_batch": 2, "output_size": 1}
    for layout in ("contiguous", "channels_last"):
        for values in ("normal", "constant"):
            yield corner(9, values, layout, kernel_size=taps, padding=0, **common | wide)


def _windows(rank: int, case: Case) -> Windows:
    shape, options = case.tensors["input"].shape, case.options
    if "output_size" in options:
        return oracle.adaptive_windows(shape, options["output_size"], rank)
    geometry = {name: each for name, each in options.items() if name not in [each.name for each in DIVISORS]}
    return sliding(shape[-rank:], oracle.slides(rank, **geometry))


def _conserved(rank: int, case: Case, values: Mapping[str, Bounded], _: object) -> Iterator[Invariant]:
    if "grad_input" in values:
        gradients = values["grad_output"], values["grad_input"]
        if totals := oracle.tied_totals(case.tensors["input"], *gradients, _windows(rank, case)):
            yield Invariant("grad_input", "sum over the tied maxima of channel", *totals)


def _facts(rank: int, case: Case) -> dict[str, Any]:
    found = _windows(rank, case)
    padded = any(per_axis("padding", case.options.get("padding", 0), rank))
    return {"overlapping": found.overlap > 1, "taps": found.table.shape[1], "padded": padded}


def _reference(name: str, formula: Callable[..., Bounded], arguments: Sequence[Tensor | Option]) -> Reference:
    function, taken = getattr(F, name), [each.name for each in arguments]
    kernel = signed(function, formula, *signature(formula).parameters.keys() - taken)
    lacks = (("cpu", "float16"), ("cpu", "bfloat16")) if function is F.avg_pool3d else ()
    # Its known fault can write outside the gradient.
    can_crash = function in (F.adaptive_max_pool1d, F.adaptive_max_pool2d) and torch.__version__ < "2.11"
    return Reference(kernel, aliases=(function,), lacks=lacks, isolate=can_crash)


def _has_blank(case: Case) -> bool:
    wanted = case.options.get("output_size")
    return isinstance(wanted, tuple) and None in wanted


def _operators(rank: int) -> Iterator[Operator]:
    window = (sizes("kernel_size", rank, 1), sizes("stride", rank, 1), sizes("padding", rank, 0))
    output_size = sizes("output_size", rank, 0, blanks=True)
    kinds: list[tuple[Callable[..., Bounded], tuple[Option, ...], bool]] = [
        (oracle.max_pool, (*window, sizes("dilation", rank, 1), CEIL_MODE), True),
        (oracle.avg_pool, (*window, CEIL_MODE, *DIVISORS[: 1 if rank == 1 else 2]), False),
        (oracle.adaptive_max_pool, (output_size,), True),
        (oracle.adaptive_avg_pool, (output_size,), False),
    ]
    for formula, options, is_max in kinds:
        name = f"{formula.__name__}{rank}d"
        arguments = declared(formula, Tensor("input", masks=is_max), *options)
        plan = _plan_adaptive if output_size in options else _plan_sliding
        yield Operator(
            name,
            partial(formula, rank=rank),
            arguments,
            Sampling(partial(plan, rank), tuple(_corners(rank, is_max)), breadth=8),
            (_reference(name, formula, arguments),),
            Diagnosing(partial(_facts, rank)),
            Judging(partial(_conserved, rank) if is_max else None, may_refuse=_has_blank),
        )


OPERATORS = tuple(operator for rank in windows.RANKS for operator in _operators(rank))
