"""numpy's elementwise operations as LLVM's instructions on vectors, with the same infinities and NaNs."""

import math
import struct
from collections.abc import Callable, Sequence
from functools import cache
from typing import Any

import ml_dtypes
import numpy as np

Dtype = np.dtype[Any]
F, I, B = np.dtype(np.float64), np.dtype(np.int64), np.dtype(bool)  # noqa: E741
SINGLE, BRAIN = np.dtype(np.float32), np.dtype(ml_dtypes.bfloat16)
IN_REGISTERS = {F: "double", I: "i64", B: "i1", SINGLE: "float", BRAIN: "i16"}
IN_MEMORY = IN_REGISTERS | {B: "i8"}
# The reductions, each with the number that leaves a result as it is.
STARTS = {
    "add": 0.0,
    "maximum": -math.inf,
    "minimum": math.inf,
    "fmax": math.nan,
    "fmin": math.nan,
    "logical_or": False,
    "logical_and": True,
}

# ln 2 in two parts. The first ends in zeros, so that its multiples are exact.
_LN2_HIGH, _LN2_LOW = 0.6931471803691238, 1.9082149292705877e-10
# Past this degree, the series of exp adds less than 2^-57 on [-ln(2)/2, ln(2)/2].
_DEGREE = 13


class Lanes:
    """The text of a function so far. Each method adds instructions, and gives the name of their result."""

    def __init__(self, width: int) -> None:
        self.width, self.lines, self.declared = width, list[str](), dict[str, None]()

    def __call__(self, instruction: str) -> str:
        self.lines.append(f"%v{len(self.lines)} = {instruction}")
        return f"%v{len(self.lines) - 1}"

    def vector(self, element: str) -> str:
        return f"<{self.width} x {element}>"

    def type(self, dtype: Dtype) -> str:
        return self.vector(IN_REGISTERS[dtype])

    def number(self, value: float, dtype: Dtype = F) -> str:
        spelt = f"0x{struct.pack('>d', value).hex()}" if dtype == F else int(value)
        return f"splat ({IN_REGISTERS[dtype]} {spelt})"

    def binary(self, instruction: str, a: str, b: str, dtype: Dtype = F) -> str:
        return self(f"{instruction} {self.type(dtype)} {a}, {b}")

    def select(self, condition: str, a: str, b: str, dtype: Dtype = F) -> str:
        return self(f"select {self.type(B)} {condition}, {self.type(dtype)} {a}, {self.type(dtype)} {b}")

    def intrinsic(self, name: str, *operands: str) -> str:
        vector = self.type(F)
        function = f"{vector} @llvm.{name}.v{self.width}f64"
        self.declared[f"declare {function}({', '.join([vector] * len(operands))})"] = None
        return self(f"call {function}({', '.join(f'{vector} {each}' for each in operands)})")

    def cast(self, instruction: str, value: str, source: Dtype, target: Dtype) -> str:
        return self(f"{instruction} {self.type(source)} {value} to {self.type(target)}")

    def converted(self, value: str, source: Dtype, target: Dtype) -> str:
        if source == target:
            return value
        if source == BRAIN:
            wide = self(f"zext {self.type(BRAIN)} {value} to {self.vector('i32')}")
            high = self(f"shl {self.vector('i32')} {wide}, splat (i32 16)")
            value, source = self(f"bitcast {self.vector('i32')} {high} to {self.type(SINGLE)}"), SINGLE
        if (source, target) == (B, F):
            return self.select(value, self.number(1), self.number(0))
        return self.cast(_CASTS[source, target], value, source, target)

    def applied(self, name: str, operands: Sequence[tuple[str, Dtype]], result: Dtype) -> str:
        if name == "astype":
            return self.converted(*operands[0], result)
        if name == "view":
            return self.cast("bitcast", *operands[0], result)
        if name == "where":
            a, b = (self.converted(*each, result) for each in operands[1:])
            return self.select(operands[0][0], a, b, result)
        common = _common([dtype for _, dtype in operands], result)
        values, how = [self.converted(*each, common) for each in operands], _OPERATIONS[common][name]
        return self.binary(how, values[0], values[1], common) if isinstance(how, str) else how(self, *values)


@cache
def has(name: str, operands: tuple[Dtype, ...], result: Dtype) -> bool:
    if name == "astype":
        return (operands[0], result) in {*_CASTS, (BRAIN, F), (B, F)}
    if name == "view":
        return {*operands, result} == {F, I}
    if not {*operands, result} <= _OPERATIONS.keys():
        return False
    return operands[0] == B if name == "where" else name in _OPERATIONS[_common(operands, result)]


def _common(operands: Sequence[Dtype], result: Dtype) -> Dtype:
    return next(each for each in (F, I, B) if each == result or each in operands)


def _extreme(comparison: str, keeps_nan: bool) -> Callable[[Lanes, str, str], str]:
    def chosen(emit: Lanes, a: str, b: str) -> str:
        b_if_nan = emit.select(emit.binary(f"fcmp {comparison}", a, b), a, b)  # one instruction on x86
        tested = a if keeps_nan else b
        return emit.select(emit.binary("fcmp uno", tested, tested), a, b_if_nan)

    return chosen


def _of_size(comparison: str) -> Callable[[Lanes, str], str]:
    return lambda emit, x: emit.binary(f"fcmp {comparison}", emit.intrinsic("fabs", x), emit.number(math.inf))


def _intrinsic(name: str) -> Callable[..., str]:
    return lambda emit, *operands: emit.intrinsic(name, *operands)


def _exp_parts(emit: Lanes, x: str) -> tuple[str, str, str]:
    """With x = n ln(2) + r: exp(x), n, and expm1(r). A library's exp takes one number at a time."""
    number = emit.number
    x = emit.select(emit.binary("fcmp olt", x, number(-750)), number(-750), x)
    x = emit.select(emit.binary("fcmp ogt", x, number(710)), number(710), x)
    n = emit.intrinsic("rint", emit.binary("fmul", x, number(1 / math.log(2))))
    r = emit.intrinsic("fmuladd", n, number(-_LN2_LOW), emit.intrinsic("fmuladd", n, number(-_LN2_HIGH), x))
    series = number(1 / math.factorial(_DEGREE))
    for degree in range(_DEGREE - 1, 0, -1):
        series = emit.intrinsic("fmuladd", series, r, number(1 / math.factorial(degree)))
    small = emit.binary("fmul", series, r)
    # 2^n in two factors, since it may be out of range where the result is not.
    result, half = (
        emit.binary("fadd", small, number(1)),
        emit.intrinsic("rint", emit.binary("fmul", n, number(0.5))),
    )
    for power in (half, emit.binary("fsub", n, half)):
        biased = emit.cast("bitcast", emit.binary("fadd", power, number(2.0**52 + 1023)), F, I)
        factor = emit.cast("bitcast", emit.binary("shl", biased, number(52, I), I), I, F)
        result = emit.binary("fmul", result, factor)
    return result, n, small


def _expm1(emit: Lanes, x: str) -> str:
    result, n, small = _exp_parts(emit, x)
    return emit.select(
        emit.binary("fcmp oeq", n, emit.number(0)), small, emit.binary("fsub", result, emit.number(1))
    )


_CASTS = {(SINGLE, F): "fpext", (F, SINGLE): "fptrunc", (I, F): "sitofp", (B, I): "zext"}
_COMPARISONS = {"less": "lt", "less_equal": "le", "greater": "gt", "greater_equal": "ge"}
# By the dtype that the operands are brought to: an instruction on two of them, or a function that adds some.
_OPERATIONS: dict[Dtype, dict[str, str | Callable[..., str]]] = {
    F: {
        "add": "fadd",
        "subtract": "fsub",
        "multiply": "fmul",
        "divide": "fdiv",
        "equal": "fcmp oeq",
        "not_equal": "fcmp une",
        **{name: f"fcmp o{test}" for name, test in _COMPARISONS.items()},
        **{name: _intrinsic(name) for name in ("sqrt", "rint", "floor", "copysign")},
        "absolute": _intrinsic("fabs"),
        "negative": lambda emit, x: emit(f"fneg {emit.type(F)} {x}"),
        "square": lambda emit, x: emit.binary("fmul", x, x),
        "maximum": _extreme("ogt", keeps_nan=True),
        "minimum": _extreme("olt", keeps_nan=True),
        "fmax": _extreme("ogt", keeps_nan=False),
        "fmin": _extreme("olt", keeps_nan=False),
        "isnan": lambda emit, x: emit.binary("fcmp uno", x, x),
        "isinf": _of_size("oeq"),
        "isfinite": _of_size("olt"),
        "exp": lambda emit, x: _exp_parts(emit, x)[0],
        "expm1": _expm1,
    },
    I: {
        "add": "add",
        "subtract": "sub",
        "bitwise_and": "and",
        "equal": "icmp eq",
        "not_equal": "icmp ne",
        **{name: f"icmp s{test}" for name, test in _COMPARISONS.items()},
    },
    B: {
        **dict.fromkeys(["bitwise_and", "logical_and"], "and"),
        **dict.fromkeys(["bitwise_or", "logical_or"], "or"),
        "invert": lambda emit, x: emit.binary("xor", x, emit.number(1, B), B),
    },
}
