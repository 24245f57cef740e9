"""quantize, quantize_mx and quantize_nvfp4."""

import math
import re
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

from ulpcheck.errors import BadValue
from ulpcheck.oracles import quantisers as oracle
from ulpcheck.oracles.formats import ELEMENTS, FLOATS
from ulpcheck.oracles.parts.blocks import Blocks
from ulpcheck.props.cases.operator import FLAG, Accepts, Judging, Operator, Option, Sampling, Tensor, one_of
from ulpcheck.props.cases.plan import Plan, Scenario
from ulpcheck.props.cases.sizes import BUDGET, Axis
from ulpcheck.props.cases.values import WELL_MIXED
from ulpcheck.props.operators.quantised import consistency, decoding
from ulpcheck.props.operators.quantised.hostile import FORMS, calibrated
from ulpcheck.props.operators.shared import FRACTION

_DTYPES = ("float32", "bfloat16", "float16")
_FP8 = [name for name, each in ELEMENTS.items() if each.name in FLOATS]


def _format_named(value: Any) -> Any:
    """Also torch's dtypes, and names such as "fp6_e2m3"."""
    found = re.search(r"e\dm\d(fnuz)?", str(value).lower())
    return found[0] if found else value


def _format(names: list[str]) -> Option:
    return Option("format", one_of(*names)._replace(spelt=_format_named), "e4m3")


def _is_block(value: Any) -> bool:
    sizes = value if isinstance(value, tuple) and len(value) == 2 else (value,)
    return value in ("tensor", "row") or all(type(each) is int and 0 < each <= 2**16 for each in sizes)


_BLOCK = Accepts('"tensor", "row", a length up to 65,536, or a pair of them', _is_block)
# Also the members of torchao's enumeration.
_MODES = one_of(*oracle.MODES)._replace(spelt=lambda x: str(x).rpartition(".")[2].lower())
_MODE, _TWO_LEVEL = Option("mode", _MODES, "floor"), Option("two_level", FLAG, False)
_SCALE = Tensor("scale", False, differentiable=False, dtypes=("float32",), forms={"calibrated": calibrated})

_WHOLE: dict[str, Any] = {"lacking -1": 0, "lacking -2": 0}
_BLOCKS = [32, 128, 16, 64]
_CANDIDATES: dict[str, Any] = {"format": ELEMENTS, "mode": oracle.MODES, "amax_eps": [1e-4, 1e-2, 1e-12]}


def _plan(plan: Plan) -> None:
    if (dtype := plan.space.dtype("input")) not in _DTYPES:
        remedy = "" if dtype == "float64" else f"; for its codes, pass fixed={ {'format': dtype} }"
        raise BadValue(f"a quantiser's input cannot be {dtype}; use {', '.join(_DTYPES)}{remedy}")
    # A kernel that takes a block takes a length.
    blocks = _BLOCKS if "block" in plan.space.always else ["row", "tensor", *_BLOCKS, (128, 128)]
    candidates = _CANDIDATES | {"block": blocks}
    options = {}
    for name, option in plan.space.operator.options.items():
        others = list(filter(option.accepts.test, candidates.get(name, [False, True])))
        options[name] = plan.option(name, ([option.default] if option.default in others else []) + others)
    shape = _shape(plan, options["block"])
    # A form takes the place of ordinary values only, so that the other families still have their turn.
    form = plan.choose("form input", ["", "", *FORMS] if plan.scenario.values == "normal" else [""])
    plan.tensor("input", shape, form=form)
    if "scale" in plan.space.operator.tensors:
        is_one = "two_level" in options or options["block"] == "tensor"
        counts = () if is_one else Blocks.of(shape, options["block"]).counts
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


def _hostile(width: int, rows: int, has_scale: bool = False) -> tuple[Scenario, ...]:
    wishes = _WHOLE | {"has scale": has_scale}
    return tuple(Scenario(width, rows, prefer=wishes | {"form input": form}) for form in FORMS)


def _corners() -> Iterator[Scenario]:
    yield from _hostile(9, 33, has_scale=True) + _hostile(67, 24)
    for width, values in [(1, "normal"), (3, "normal"), (5, "ramp")]:
        for lacking in (1, 4, 8, 32):  # a quarter of each usual block
            yield Scenario(width, 3, values, prefer={"form input": "", "lacking -1": lacking})
    # Past one tile of swizzled scales each way, and with as many blocks down as across.
    for width, rows in [(6, 130), (4, 4), (2048, 64)]:
        yield Scenario(width, rows, WELL_MIXED, prefer=_WHOLE)


def _quantiser(quantiser: Callable[..., Any], amax_eps: float, *own: Tensor | Option) -> Operator:
    input = Tensor("input", differentiable=False, dtypes=_DTYPES, forms=FORMS)
    arguments = [input, *own, Option("inverse", FLAG, False), Option("amax_eps", FRACTION, amax_eps)]
    arguments.append(Option("stochastic", FLAG, False, explains=False))  # or truncation would pass as it
    arguments += [] if quantiser is oracle.quantize else [Option("swizzled", FLAG, False)]
    invariants, formula = partial(consistency.invariants, quantiser), partial(oracle.results, quantiser)
    judging = Judging(
        invariants, narrowest="float32", liberty=consistency.floor_of, decode=decoding.quantised
    )
    sampling = Sampling(_plan, tuple(_corners()), _hostile(2, 2), breadth=3, nonfinite=True, dtypes=_DTYPES)
    return Operator(quantiser.__name__, formula, tuple(arguments), sampling, judging=judging)


OPERATORS = (
    _quantiser(oracle.quantize, 1e-4, _SCALE, _format(_FP8), Option("block", _BLOCK, "row")),
    _quantiser(oracle.quantize_mx, 0, _format([*ELEMENTS]), Option("block", _BLOCK, 32), _MODE),
    _quantiser(oracle.quantize_nvfp4, 1e-4, _SCALE, Option("block", _BLOCK, 16), _TWO_LEVEL),
)
