"""quantize, quantize_mx and quantize_nvfp4."""

import inspect
import math
import re
from collections.abc import Callable, Mapping
from functools import partial
from typing import Any

from ulpcheck.errors import BadValue
from ulpcheck.oracles import quantisers as oracle
from ulpcheck.oracles.formats import ELEMENTS, FLOATS
from ulpcheck.oracles.parts.blocks import Blocks
from ulpcheck.props.cases.operator import (
    FLAG,
    Accepts,
    Judging,
    Operator,
    Option,
    Sampling,
    Tensor,
    declared,
    one_of,
)
from ulpcheck.props.cases.plan import Plan, Scenario
from ulpcheck.props.cases.sizes import BUDGET, Axis
from ulpcheck.props.cases.values import WELL_MIXED
from ulpcheck.props.operators.quantised import consistency, decoding, floors, hostile
from ulpcheck.props.operators.shared import FRACTION

_DTYPES = ("float32", "bfloat16", "float16")
_FP8 = [name for name, each in ELEMENTS.items() if each.name in FLOATS]


def _format_named(value: Any) -> Any:
    """Also torch's dtypes, and names such as "fp6_e2m3"."""
    found = re.search(r"e\dm\d(fnuz)?", str(value).lower())
    return found[0] if found else value


def _formats(names: list[str]) -> Option:
    return Option("format", one_of(*names)._replace(spelt=_format_named))


def _is_block(value: Any) -> bool:
    sizes = value if isinstance(value, tuple) and len(value) == 2 else (value,)
    return value in ("tensor", "row") or all(type(each) is int and 0 < each <= 2**16 for each in sizes)


_BLOCK = Option("block", Accepts('"tensor", "row", a length up to 65,536, or a pair of them', _is_block))
# Also the members of torchao's enumeration.
_MODE = Option("mode", one_of(*oracle.MODES)._replace(spelt=lambda x: str(x).rpartition(".")[2].lower()))
_COMMON = (
    Option("inverse", FLAG),
    Option("amax_eps", FRACTION),
    Option("stochastic", FLAG, explains=False),  # on a few elements, so does truncation pass
)
_SWIZZLED = Option("swizzled", FLAG)
_SCALE = Tensor("scale", differentiable=False, dtypes=("float32",), forms={"calibrated": hostile.calibrated})

_WHOLE: dict[str, Any] = {"lacking -1": 0, "lacking -2": 0}
_BLOCKS = [32, 128, 16, 64]
_CANDIDATES: dict[str, list[Any]] = {"mode": [*oracle.MODES], "amax_eps": [1e-4, 1e-2, 1e-12]}


def _plan(plan: Plan) -> None:
    operator, options = plan.space.operator, {}
    for name, option in operator.options.items():
        others = _CANDIDATES.get(name, [False, True])
        if name == "format":
            others = list(filter(option.accepts.test, ELEMENTS))
        elif name == "block":  # a kernel that takes one takes a length
            others = _BLOCKS if name in plan.space.always else ["row", "tensor", *_BLOCKS, (128, 128)]
        options[name] = plan.option(name, ([option.default] if option.default in others else []) + others)
    shape = _shape(plan, options["block"])
    # A form takes the place of ordinary values only, so that the other families still have their turn.
    form = plan.choose("form input", ["", "", *hostile.FORMS] if plan.scenario.values == "normal" else [""])
    plan.tensor("input", shape, form=form)
    if "scale" in operator.tensors:
        block = "tensor" if "two_level" in options else options["block"]
        counts = () if block == "tensor" else Blocks.of(shape, block).counts
        plan.tensor("scale", counts, families=[WELL_MIXED], specials=(), nonfinite=False)


def _shape(plan: Plan, block: Any) -> tuple[int, ...]:
    """Mostly whole blocks. Unless the user's shape asks for a partial one, a kernel may refuse it."""
    rank = plan.rank("input", [2])
    sizes = () if isinstance(block, str) else (block,) if isinstance(block, int) else block
    plan.require(rank >= max(len(sizes), 1), f"block={block!r} does not fit rank {rank}")
    pins = plan.space.pins.get("input", (None,) * rank)
    units = [1 if pin else size for pin, size in zip(pins, (1,) * (rank - len(sizes)) + sizes, strict=True)]
    axes = [unit * Axis(f"rows {axis}", "rows", least=1) for axis, unit in enumerate(units[:-1])]
    axes.append(units[-1] * Axis("width", "width", least=1))
    least = max(2**14, 6 * math.prod(sizes))
    shape = plan.shapes({"input": axes}, budget=range(least, BUDGET))["input"]
    lacking = [
        plan.choose(f"lacking {axis - rank}", [0] * 9 + [unit // 4, 1, max(unit - 3, 0)]) if unit > 1 else 0
        for axis, unit in enumerate(units)
    ]
    plan.is_tentative = any(lacking)
    return tuple(size - each for size, each in zip(shape, lacking, strict=True))


def _corners() -> tuple[Scenario, ...]:
    return (
        *(
            Scenario(width, rows, prefer=_WHOLE | {"form input": form, "has scale": has_scale})
            for form in hostile.FORMS
            for width, rows, has_scale in [(9, 33, True), (67, 24, False)]
        ),
        *(
            Scenario(width, 3, values, prefer={"form input": "", "lacking -1": lacking})
            for width, values in [(1, "normal"), (3, "normal"), (5, "ramp")]
            for lacking in (1, 4, 8, 32)  # a quarter of each usual block
        ),
        # Past one tile of swizzled scales each way, and with as many blocks down as across.
        *(Scenario(width, rows, WELL_MIXED, prefer=_WHOLE) for width, rows in [(6, 130), (4, 4), (2048, 64)]),
    )


def _settle_dtypes(named: dict[str, str], fixed: Mapping[str, Any]) -> dict[str, str]:
    if named[""] == "float64":
        raise BadValue(f"a quantiser's scales do not reach float64's range; use {', '.join(_DTYPES)}")
    if named[""] not in _DTYPES:
        raise BadValue(
            f"dtype is that of a quantiser's input; for its codes, pass fixed={ {'format': named['']} }"
        )
    return named


def _quantiser(formula: Callable[..., oracle.Quantised], *arguments: Tensor | Option) -> Operator:
    input = Tensor("input", differentiable=False, dtypes=_DTYPES, forms=hostile.FORMS)
    order = list(inspect.signature(formula).parameters)
    essential = tuple(
        Scenario(2, 2, prefer=_WHOLE | {"form input": form, "has scale": False}) for form in hostile.FORMS
    )
    return Operator(
        formula.__name__,
        lambda **given: formula(**given).results,
        declared(formula, *sorted([input, _BLOCK, *_COMMON, *arguments], key=lambda x: order.index(x.name))),
        Sampling(
            _plan,
            _corners(),
            essential,
            breadth=3,
            nonfinite=True,
            dtypes=_DTYPES,
            settle_dtypes=_settle_dtypes,
        ),
        judging=Judging(
            partial(consistency.invariants, formula),
            narrowest="float32",
            liberty=floors.floor_of,
            decode=decoding.quantised,
        ),
    )


OPERATORS = (
    _quantiser(oracle.quantize, _SCALE, _formats(_FP8)),
    _quantiser(oracle.quantize_mx, _formats([*ELEMENTS]), _MODE, _SWIZZLED),
    _quantiser(oracle.quantize_nvfp4, _SCALE, Option("two_level", FLAG), _SWIZZLED),
)
