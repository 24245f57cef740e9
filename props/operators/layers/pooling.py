"""Max, average and adaptive pooling in one to three dimensions."""

import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F

from ulpcheck.oracles import pooling as oracle
from ulpcheck.oracles.bounded import Bounded
from ulpcheck.oracles.parts.windows import Windows, adaptive_windows, per_axis, slides, sliding
from ulpcheck.props.cases.case import Case
from ulpcheck.props.cases.operator import (
    FLAG,
    Accepts,
    Operator,
    Option,
    Reference,
    Sampling,
    Tensor,
)
from ulpcheck.props.cases.plan import Plan, Scenario
from ulpcheck.props.cases.sizes import BUDGET, Axes
from ulpcheck.props.cases.values import FAMILIES
from ulpcheck.props.operators.layers import windows
from ulpcheck.props.operators.layers.windows import axis_option, corner, sizes
from ulpcheck.props.operators.shared import operator_for, signed
from ulpcheck.props.verdicts.invariants import conserved

NONZERO = Accepts("an integer other than 0", lambda value: type(value) is int and 0 < abs(value) < 2**31)

# The last of each has more than 256 taps: too many for a byte's index, or for a bfloat16 count.
_TAPS = {1: (1, *[2, 3] * 3, 4, 5, 7, 16, 300), 2: (1, *[2, 3] * 4, 4, 5, 7, 17), 3: (1, *[2, 3] * 5, 4, 7)}
_OUTPUTS = (1, 1, 2, 3, 4, 5, 7)
_DIVISORS: dict[str, list[Any]] = {"count_include_pad": [True, False]}
_DIVISORS["divisor_override"] = [None] * 6 + [1, 3, 7, -2]


def _plan_sliding(rank: int, plan: Plan) -> None:
    """The oracle rules out fixed options that do not suit the drawn ones."""
    options = plan.space.operator.options
    size = axis_option(plan, "kernel_size", [windows.affordable(plan, _TAPS[rank], rank)] * rank)
    kernel, stride = per_axis("kernel_size", size, rank), plan.space.fixed.get("stride")
    given = [True] if "stride" in plan.space.always else [False, True, True]
    if plan.varies("stride") and plan.choose("has stride", given):
        stride = axis_option(plan, "stride", [(1, 1, 2, 2, 3, 4, taps) for taps in kernel])
    padding = axis_option(plan, "padding", [[n for n in (0, 1, 2, x // 2) if n <= x // 2] for x in kernel])
    dilation = axis_option(plan, "dilation", [(1, 1, 1, 2, 3)] * rank) if "dilation" in options else 1
    for name in [name for name in _DIVISORS if name in options]:
        plan.option(name, _DIVISORS[name])
    axes = slides(rank, kernel, stride, padding, dilation, plan.option("ceil_mode", [False, True]))
    # The input holds a window, and no window steps over it and sees nothing but padding.
    least = [max(x.covered(1) - (x.stride - 1) * x.ceil_mode, x.dilation if x.before else 1) for x in axes]
    if plan.space.operator.name == "avg_pool3d":  # torch does not let padding make up the size
        least = list(map(max, least, kernel))
    growth = [max(each.count(n) / n, 1 / each.stride) for each, n in zip(axes, least, strict=True)]
    _add_input(plan, least, math.prod([*kernel, *growth]))


def _plan_adaptive(rank: int, plan: Plan) -> None:
    candidates = [*_OUTPUTS, *([None] if rank > 1 else []), *[16, 33][: 3 - rank]]
    wanted = per_axis("output_size", axis_option(plan, "output_size", [candidates] * rank), rank)
    counts = [each or 1 for each in wanted]
    # n windows over s positions have at most s + 2n taps between them, and n where s is 1.
    _add_input(plan, [1] * rank, math.prod(min(count, 3) for count in counts), math.prod(counts))


def _add_input(plan: Plan, least: Sequence[int], taps_each: float, outputs: int = 1) -> None:
    """`taps_each` is the most taps that there can be for each input position."""
    long = plan.choose("long axis", ["channels", "space"])
    batch, space = windows.batch_and_space(plan, least, long)
    planes = [*batch, windows.channels("channels", long, 1025)]
    work: list[Axes] = [[*planes, *space, math.ceil(taps_each)], [*planes, outputs * 2 ** len(least)]]
    shape = plan.shapes({"input": [*planes, *space]}, work, range(2**15, BUDGET))["input"]
    families = ["normal", "ties", *FAMILIES] if plan.space.operator.tensors["input"].masks else None
    plan.tensor("input", shape, range(-len(least), 0), families=families)


def _corners(rank: int, is_max: bool) -> Iterator[Scenario]:
    """Overlap, an overhang and the widest window; for a maximum, with ties and with windows of -inf."""

    def window(taps: int, stride: int, padding: int = 0, outputs: int = 3) -> dict[str, Any]:
        sizes = {"kernel_size": taps, "stride": stride, "padding": padding}
        return sizes | {"output_size": outputs, "ceil_mode": True}

    odd, (long, widest) = range(5, 5 + rank), _TAPS[rank][-2:]
    for layout, values, counts in (("contiguous", "ties", True), ("channels_last", "masked_rows", False)):
        for wishes in (window(2, 2), window(3, 2, 1) | {"count_include_pad": counts}):
            yield corner(17, odd, wishes, values=values if is_max else "normal", layout=layout)
        for values in ("normal", "constant"):
            yield corner(9, [widest] * rank, window(widest, widest, 0, 1), values=values, layout=layout)
    # Windows that share most of their taps invite a running sum or maximum, which remembers what has left.
    space, wishes = [long + (200, 17, 3)[rank - 1]] * rank, window(long, 1) | {"size batch": 1}
    for values, level in (("wide", 30), ("ramp", -16)):
        yield corner(2, space, wishes, values=values, level=level, is_in_brief_runs=False)
    # One window, which leaves part of the input out.
    yield corner(5, odd, window(3, 4) | {"ceil_mode": False}, is_in_brief_runs=False)


def _windows(rank: int, case: Case) -> Windows:
    shape, options = case.tensors["input"].shape, case.options
    if "output_size" in options:
        return adaptive_windows(shape, options["output_size"], rank)
    geometry = {name: each for name, each in options.items() if name not in _DIVISORS}
    return sliding(shape[-rank:], slides(rank, **geometry))


def _facts(rank: int, case: Case) -> dict[str, Any]:
    found = _windows(rank, case)
    padded = any(per_axis("padding", case.options.get("padding", 0), rank))
    return {"overlapping": found.overlap > 1, "taps": found.table.shape[1], "padded": padded}


def _has_blank(case: Case) -> bool:
    wanted = case.options.get("output_size")
    return isinstance(wanted, tuple) and None in wanted


def _pool(rank: int, formula: Callable[..., Bounded], *options: Option) -> Operator:
    function = getattr(F, name := f"{formula.__name__}{rank}d")
    is_max, plan = "max" in name, _plan_adaptive if "adaptive" in name else _plan_sliding
    kernel = signed(function, formula, "rank", *["divisor_override"] if rank == 1 else [])
    lacks = (("cpu", "float16"), ("cpu", "bfloat16")) if name == "avg_pool3d" else ()
    # Its known fault can write outside the gradient.
    can_crash = name in ("adaptive_max_pool1d", "adaptive_max_pool2d") and torch.__version__ < "2.11"
    reference = Reference(kernel, aliases=(function,), lacks=lacks, isolate=can_crash)
    sampling = Sampling(partial(plan, rank), tuple(_corners(rank, is_max)), breadth=8)
    arguments: list[Tensor | Option] = [Tensor("input", masks=is_max), *options]
    found = operator_for(formula, arguments, sampling, partial(_facts, rank), (reference,))
    found = found.judged_with(invariants=conserved if is_max else None, may_refuse=_has_blank)
    return replace(found, name=name, formula=partial(formula, rank=rank))


def _operators() -> Iterator[Operator]:
    for rank in windows.RANKS:
        window = sizes("kernel_size", rank, 1), sizes("stride", rank, 1), sizes("padding", rank, 0)
        yield _pool(rank, oracle.max_pool, *window, sizes("dilation", rank, 1), Option("ceil_mode", FLAG))
        flags = Option("ceil_mode", FLAG), Option("count_include_pad", FLAG)
        override = [Option("divisor_override", NONZERO)] if rank > 1 else []
        yield _pool(rank, oracle.avg_pool, *window, *flags, *override)
        for formula in (oracle.adaptive_max_pool, oracle.adaptive_avg_pool):
            yield _pool(rank, formula, sizes("output_size", rank, 0, blanks=True))


OPERATORS = tuple(_operators())
