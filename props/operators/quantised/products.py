"""scaled_mm: the product of two matrices of codes, each with its scales."""

from collections.abc import Callable, Iterator, Mapping
from dataclasses import replace
from typing import Any

import numpy as np
import torch

from ulpcheck.errors import BadValue
from ulpcheck.oracles.contracts import HOPPER, Contract
from ulpcheck.oracles.formats import ELEMENTS, FLOATS, FORMATS, Array
from ulpcheck.oracles.scaled_products import FP8, PACKED, SCALE_DTYPES, SCALINGS, kept_bits, scaled_mm
from ulpcheck.props.cases.case import Case, RawTensor, TensorRecipe, build
from ulpcheck.props.cases.operator import FLAG, Option, Reference, Sampling, Tensor, one_of
from ulpcheck.props.cases.plan import Plan, Scenario
from ulpcheck.props.cases.sizes import BUDGET, Axis
from ulpcheck.props.cases.values import WELL_MIXED
from ulpcheck.props.operators.quantised import decoding
from ulpcheck.props.operators.shared import operator_for
from ulpcheck.props.process import internals

_E2M1 = ELEMENTS["e2m1"].saturating
_SCALES = ("scale_a", "scale_b")
# Tensor cores take K and N in multiples of this, so a kernel may refuse others.
_TILE = 16
# Every fp8 format holds both. The first is just under 2^-13 of the second's square.
_SMALL, _LARGE = 1.75, 128


def _codes(raw: RawTensor) -> Array:
    """As they are, or for fp4 with a second number beside each."""
    if raw.tensor.dtype not in PACKED:
        return raw.values
    pair = _E2M1.round(2 * np.stack([raw.values, np.roll(raw.values, raw.values.shape[1] // 2 + 1, 1)]))
    low, high = np.searchsorted([0, 0.5, 1, 1.5, 2, 3, 4, 6], np.abs(pair)) + 8 * np.signbit(pair)
    return np.asarray(low + 16 * high)


def _stalling(raw: RawTensor) -> Array:
    """One large product, and then products that 13 bits just fail to see beside it."""
    values = np.full(raw.values.shape, 1.0 if raw.built else _SMALL)
    values[:, 0] = _LARGE
    return _codes(replace(raw, values=values))


def _scales(raw: RawTensor) -> Array:
    """Near 1, each unlike its neighbours; all 1; or far apart, and some of them the least there is."""
    stream, shape, family = raw.stream, raw.values.shape, raw.tensor.family
    dtype = raw.tensor.dtype
    is_power = dtype in SCALINGS["mxfp8"].scales
    spread = {"wide": 24 if dtype != FP8[0] else 8, "constant": 0}.get(family, 1)
    fraction = 1.0 if is_power or not spread else 1 + stream.uniform(*shape)
    values = np.ldexp(fraction, stream.integers(2 * spread + 1, *shape) - spread)
    if family == "wide":
        values = np.where(stream.integers(8, *shape), values, 2.0**-127 if is_power else 0)
    return np.asarray(np.frexp(values)[1] + 126 if dtype == "uint8" else values)


def _plan(plan: Plan) -> None:
    name = plan.option("scaling", [*SCALINGS]) or plan.choose("scales for each", ["tensor", "row", "row"])
    plan.option("use_fast_accum", [False, True])
    scaling, pins = SCALINGS[name], plan.space.pins
    per_byte = 2 if scaling.codes == PACKED else 1
    is_ragged = plan.choose("ragged", [False] * 7 + [True]) and per_byte == 1
    a_pin, b_pin = (pins.get(each, (None, None)) for each in "ab")
    plan.require(len(a_pin) == len(b_pin) == 2, "a and b have two axes")
    units = {
        "K": 1 if a_pin[1] or b_pin[0] else max(scaling.terms or 1, _TILE * per_byte) // per_byte,
        "N": 1 if b_pin[1] else max(scaling.columns or 1, _TILE),
    }
    # K counts blocks, of which even a short sum gets several.
    width, most = plan.scenario.width, 2**14 // units["K"]
    blocks_of_k = min(max(-(-width // units["K"]), min(-(-width // 3), 3), 1), most)
    k = units["K"] * Axis("K", "free", least=1, most=most, among=[blocks_of_k])
    m, n = Axis("M", "rows", least=1, most=1025), units["N"] * Axis("N", "free", least=1, among=(1, 1, 2, 3))
    shapes = plan.shapes({"a": [m, k], "b": [k, n]}, [[m, n]], range(max(2**16, 1024 * units["N"]), BUDGET))
    (rows, terms), (_, columns) = shapes["a"], shapes["b"]
    if is_ragged:
        terms, columns = terms - (units["K"] > 1) * _TILE // 2, columns - (units["N"] > 1) * 3
        terms -= units["K"] == _TILE
    plan.is_tentative = (rows, terms, columns) != (*shapes["a"], shapes["b"][1])

    forms = ["codes"] * 7 + ["stalling"] if plan.scenario.values == "normal" else ["codes"]
    form = plan.choose("form a", forms)
    for tensor, shape, along in [("a", (rows, terms), 1), ("b", (terms, columns), 0)]:
        plan.tensor(tensor, shape, along, form=form, dtype=_dtype(plan, tensor, scaling.codes))
    families = ["constant"] if form == "stalling" else [WELL_MIXED] * 4 + ["constant", "wide"]
    blocks = scaling.blocks("a", (rows, terms * per_byte)), scaling.blocks("b", (terms * per_byte, columns))
    for tensor, each in zip(_SCALES, blocks, strict=True):
        counts = () if name == "tensor" else each.counts
        plan.tensor(tensor, counts, families=families, dtype=_dtype(plan, tensor, scaling.scales))
    plan.tensor("bias", (columns,))
    plan.tensor("alpha", (), families=[WELL_MIXED, "constant"])


def _dtype(plan: Plan, tensor: str, allowed: tuple[str, ...]) -> str:
    """The one that the user named, unless a drawn scaling needs another. The oracle refuses a wrong one."""
    wished = plan.space.dtypes.get(tensor, plan.space.dtypes[""] if tensor in "ab" else allowed[0])
    return allowed[0] if plan.varies("scaling") and wished not in allowed else wished


def _settle_dtypes(named: dict[str, str], fixed: Mapping[str, Any]) -> dict[str, str]:
    """One dtype is that of the codes, if it could be, and otherwise that of the result and the bias."""
    scaling = SCALINGS[fixed.get("scaling") or "tensor"]
    if named[""] in FORMATS and "a" not in named:
        named = named | {"": scaling.codes[0], "output": named.get("output", named[""])}
    if not hasattr(torch, wanted := scaling.scales[0]) and not named.keys() >= set(_SCALES):
        remedy = dict.fromkeys(_SCALES, "uint8")
        raise BadValue(f"torch {torch.__version__} has no {wanted}; upgrade it, or pass dtype={remedy}")
    output = named.get("output", "float32")
    return named | {"output": output, "bias": named.get("bias", output if output in FORMATS else "float32")}


def _promotion(
    case: Case, contract: Contract, outputs: Callable[[Case], Mapping[str, Array]]
) -> Iterator[tuple[str, dict[str, Any]]]:
    """A stalling sum loses each small product until it is first promoted, so the loss counts them."""
    if case.recipe is None or case.tensors["a"].dtype.name in PACKED:
        return
    forms = {"a": "stalling", "b": "stalling", "bias": ""}
    tensors = {
        name: TensorRecipe(each.shape, each.dtype, each.along, "constant", 0, forms.get(name, "scales"))
        for name, each in case.recipe.tensors.items()
    }
    got = outputs(build(case.operator, replace(case.recipe, tensors=tensors))).get("output")
    if got is None or not got.size:
        return
    terms = case.tensors["a"].shape[1]
    exact = np.asarray(_LARGE**2 + _SMALL * (terms - 1))
    lost, doubt = exact - float(got.flat[0]), FLOATS[got.dtype.name].spacing(exact) / 2
    runs = [terms, *(2**power for power in range(4, terms.bit_length()))]
    run = next((each for each in runs if abs((each - 1) * _SMALL - lost) <= doubt < lost), None)
    if run is None:
        return
    every = "never" if run == terms else run
    words = "it is never promoted" if every == "never" else f"it is promoted every {run} terms"
    remedy, bits = f"the contract needs promote_every={every!r}", HOPPER.fp8_sum_bits
    if kept_bits(contract) != bits:
        words += f", and its sums keep {bits} bits"
        remedy = 'pass contract="hopper"'
        remedy += "" if every == HOPPER.promote_every else f", with promote_every={every!r}"
    yield f"{words} (if that is meant, {remedy})", {"fp8_sum_bits": bits, "promote_every": every}


def torchs(
    a: torch.Tensor,
    b: torch.Tensor,
    scale_a: torch.Tensor,
    scale_b: torch.Tensor,
    bias: torch.Tensor | None = None,
) -> torch.Tensor:
    scale_a, scale_b = (each.clone(memory_format=torch.contiguous_format) for each in (scale_a, scale_b))
    return internals.scaled_mm(
        a.contiguous(), b.T.contiguous().T, scale_a, scale_b, bias, out_dtype=torch.float32
    )


_PLAIN: dict[str, Any] = {"ragged": False, "form a": "codes", "scales for each": "row"}
_STALLED = _PLAIN | {"form a": "stalling", "size N": 1, "use_fast_accum": False}
_ESSENTIAL = (Scenario(4096, 2, prefer=_STALLED),)
_CORNERS = (
    *(Scenario(terms, 2, prefer=_STALLED) for terms in (256, 1024)),
    # As many blocks down as across, so that scales could be transposed; and past a tile each way.
    *(Scenario(3 * each, each, prefer=_PLAIN | {"size K": each, "size N": each}) for each in (2, 3, 4)),
    Scenario(384, 130, WELL_MIXED, prefer=_PLAIN | {"size N": 3}),
    *(Scenario(width, 5, WELL_MIXED, prefer=_PLAIN | {"ragged": True}) for width in (6, 300)),
    Scenario(9, 5, prefer=_PLAIN | {f"values {each}": "wide" for each in _SCALES}),
)


def _tensor(name: str, dtypes: tuple[str, ...], **forms: Any) -> Tensor:
    return Tensor(name, differentiable=False, dtypes=dtypes, forms=forms)


_ARGUMENTS: tuple[Tensor | Option, ...] = (
    *(_tensor(each, FP8 + PACKED, codes=_codes, stalling=_stalling) for each in "ab"),
    *(_tensor(each, SCALE_DTYPES, scales=_scales) for each in _SCALES),
    _tensor("bias", ("float32", "bfloat16", "float16")),
    _tensor("alpha", ("float32",), scales=_scales),
    Option("scaling", one_of(*SCALINGS)),
    Option("use_fast_accum", FLAG, explains=False),  # the hint speaks of promotion instead
)
_SAMPLING = Sampling(_plan, _CORNERS, _ESSENTIAL, breadth=3, dtypes=FP8[:1], settle_dtypes=_settle_dtypes)
_PRODUCT = operator_for(scaled_mm, _ARGUMENTS, _SAMPLING, references=(Reference(torchs, devices=("cpu",)),))
_PRODUCT = replace(_PRODUCT, experiment=_promotion)
OPERATORS = (_PRODUCT.judged_with(decode=decoding.product),)
