"""Contracts: the arithmetic that a kernel may use. notebooks/constants.ipynb has their sources."""

import dataclasses
import math
from dataclasses import dataclass
from typing import Any, Literal

from ulpcheck.errors import BadType, BadValue
from ulpcheck.oracles.formats import FORMATS

_FORMAT_CHOICES = ("auto", "storage", *FORMATS)


@dataclass(frozen=True, kw_only=True)
class Contract:
    """What a correct kernel may do. The defaults are `standard`; derive others with `replace`.

    A format is named, or is "storage" (the narrowest tensor's), or "auto": float32, and float64 for a
    float64 kernel. An error in ulps is measured from the exact result. A switch that is None follows the
    device and torch's flags.
    """

    name: str = "standard"
    accumulator: str = "auto"
    intermediates: str = "auto"
    sum_depth: str | int = "any"  # "any", "tree", or the most additions that one term passes through
    statistical_sums: bool = True
    exp_ulps: float = 3
    exp_ulps_per_unit: float = 1.173  # a fast exp loses this many more for each unit of |x|
    log_ulps: float = 3.5
    log_absolute_ulps: float = 3.1  # in ulps of 1: a fast log is not relatively accurate near 1
    sqrt_ulps: float = 2.5
    divide_ulps: float = 2.5
    special_ulps: float = 3  # tanh, erf, log1p and expm1
    flush_to_zero: bool = True
    flush_float16: bool = False  # float16's subnormals too, as AMD's MI200 does in its products
    round_saved: bool = True  # what forward saves for backward is rounded to storage
    float32_scalars: bool = True
    shift_sensitive: bool = True  # x - logsumexp(x), and exp2 of pre-multiplied logits
    online: bool = True  # online softmax, and Welford's variance
    reorders: bool = True  # against a reference, a kernel may have another order of operations
    rounding: Literal["nearest", "stochastic"] = "nearest"  # of what is stored
    # A product's operands may be cut to TF32; or with "bfloat16", as far as that.
    tf32_matmul: bool | Literal["bfloat16"] | None = None
    tf32_convolution: bool | Literal["bfloat16"] | None = None
    truncating_sums: bool | None = None
    reduced_precision_sums: bool | None = None  # a long matrix product's partial sums go through storage
    transform_ulps: float = 0  # Winograd's or FFT convolution, in ulps of the product of its operands' norms
    fp8_sum_bits: int | None = None  # the fractional bits that a tensor core keeps in a scaled product's sums
    promote_every: str | int = 128  # terms, after which such a sum is added to a float32 one; or "never"

    def __post_init__(self) -> None:
        for field in dataclasses.fields(self):
            value = getattr(self, field.name)
            if expected := _expected(field, value):
                raise BadValue(f"a contract's {field.name} must be {expected}, not {value!r}")

    @property
    def is_stochastic(self) -> bool:
        return self.rounding == "stochastic"

    def replace(self, **changes: Any) -> "Contract":
        """A copy with some assumptions changed, named after the changes unless `name` is given."""
        known = [field.name for field in dataclasses.fields(self)]
        if unknown := sorted(set(changes) - set(known)):
            raise BadType(f"a contract has no {unknown[0]!r}; its fields are {', '.join(known)}")
        summary = ", ".join(f"{key}={value}" for key, value in changes.items())
        name = f"{self.name}({summary})" if changes else self.name
        return dataclasses.replace(self, **{"name": name, **changes})

    @staticmethod
    def named(contract: "str | Contract") -> "Contract":
        """`strict`, `standard`, `eager`, `loose`, or a GPU's name. A Contract is returned as it is."""
        if isinstance(contract, Contract):
            return contract
        if isinstance(contract, str) and contract in CONTRACTS:
            return CONTRACTS[contract]
        raise BadValue(f"unknown contract {contract!r}; use {', '.join(CONTRACTS)} or a ulpcheck.Contract")


def _expected(field: "dataclasses.Field[Any]", value: object) -> str | None:
    """What the field should hold, if `value` is not that."""
    if field.name in ("accumulator", "intermediates"):
        return None if value in _FORMAT_CHOICES else f"one of {', '.join(_FORMAT_CHOICES)}"
    if field.name == "rounding":
        return None if value in ("nearest", "stochastic") else '"nearest" or "stochastic"'
    is_count = type(value) is int and 1 <= value < 2**63
    if field.name == "sum_depth":
        return None if is_count or value in ("any", "tree") else '"any", "tree" or a positive integer'
    if field.name == "promote_every":
        return None if is_count or value == "never" else '"never" or a positive integer'
    if field.name == "fp8_sum_bits":
        return None if value is None or (is_count and value in range(53)) else "None or from 1 to 52"
    if field.name.startswith("tf32_"):
        is_switch = isinstance(value, bool | None)
        return None if is_switch or value == "bfloat16" else 'True or False, or "bfloat16"'
    if field.type is float:
        is_number = isinstance(value, int | float) and not isinstance(value, bool)
        return None if is_number and 0 <= value < math.ldexp(1, 53) else "a number from 0 to 2**53"  # type: ignore[operator]
    if field.type is str:
        return None if isinstance(value, str) else "a string"
    return None if isinstance(value, field.type) else "True or False"  # type: ignore[arg-type]


STANDARD = Contract()
STRICT = STANDARD.replace(
    name="strict",
    sum_depth="tree",
    statistical_sums=False,
    exp_ulps_per_unit=0,
    log_absolute_ulps=0,
    divide_ulps=1,
    flush_to_zero=False,
    round_saved=False,
    float32_scalars=False,
    shift_sensitive=False,
    online=False,
    reorders=False,
    tf32_matmul=False,
    tf32_convolution=False,
    truncating_sums=False,
    reduced_precision_sums=False,
)
EAGER = STANDARD.replace(name="eager", intermediates="storage")
LOOSE = STANDARD.replace(name="loose", accumulator="storage", intermediates="storage")
# `standard`, with the fp8 tensor cores of one GPU. notebooks/quantised.ipynb has the model and its source.
ADA = STANDARD.replace(name="ada", fp8_sum_bits=13)
HOPPER = STANDARD.replace(name="hopper", fp8_sum_bits=13)
BLACKWELL = STANDARD.replace(name="blackwell", fp8_sum_bits=25, promote_every="never")

CONTRACTS = {each.name: each for each in (STRICT, STANDARD, EAGER, LOOSE, ADA, HOPPER, BLACKWELL)}
