"""What a user's formula can call, with torch's names, arguments and defaults, over Bounded arrays."""

import math
import operator
from collections.abc import Callable, Sequence
from functools import partial, reduce
from typing import Any

import numpy as np

from ulpcheck.errors import BadValue
from ulpcheck.oracles import bounded, functions
from ulpcheck.oracles.bounded import Bounded, Dims, Operand, UnsupportedFormula
from ulpcheck.oracles.formats import Array
from ulpcheck.oracles.functions import exp, log, sqrt
from ulpcheck.oracles.gradients import either_with_gradients

Function = Callable[..., Any]


def _pow(input: Operand, exponent: Operand) -> Bounded:
    if not isinstance(input, Bounded):
        assert isinstance(exponent, Bounded)
        return exp(exponent * log(exponent.constant(input)))
    if isinstance(exponent, int | float) and not 2 * exponent % 1:
        return input**exponent if exponent else _full_like(input, 1)
    return exp(log(input) * exponent)


def _clamp(input: Bounded, min: "Operand | None" = None, max: "Operand | None" = None) -> Bounded:
    above = input if min is None else functions.maximum(input, min)
    if min is None or not isinstance(max, Bounded):
        return above if max is None else functions.minimum(above, max)
    # Where the two limits are equal torch gives neither a gradient, so their shares are not tied together.
    sides = [functions.minimum(above, max.detach()), functions.minimum(above.detach(), max)]
    return functions.with_gradient(sides[0], *((each, functions.passed_on) for each in sides))


def _full_like(input: Bounded, fill_value: float) -> Bounded:
    return input.constant(fill_value).expand(input.shape)


def _equal(input: Operand, other: Operand) -> Bounded:
    return bounded.where(input >= other, input <= other, 0)


def _not(input: Operand) -> Bounded:
    return bounded.where(input, 0, 1)


def _stored(input: Bounded, round: Callable[[Bounded], Bounded] = functions.stored) -> Bounded:
    result = input if input.leaf else round(input)
    if result is not input:
        result.gathers_in = input.arithmetic.storage
    return result


def _either(formula: Bounded, *alternatives: Bounded) -> Bounded:
    if any(each.shape != formula.shape for each in alternatives):
        shapes = [each.shape for each in (formula, *alternatives)]
        raise UnsupportedFormula(f"either takes spellings of one value, but these have shapes {shapes}")
    return either_with_gradients(formula, *alternatives)


# Reductions. Unlike Bounded's own, they drop their axes by default.


def _variance(input: Bounded, dim: Dims = None, *, correction: int = 1, keepdim: bool = False) -> Bounded:
    centred = input - input.mean(dim)
    return (centred * centred).sum(dim, keepdim) / max(input.count(dim) - correction, 0)


def _matmul(input: Operand, other: Operand) -> Bounded:
    a, b = map((input if isinstance(input, Bounded) else other).constant, (input, other))  # type: ignore[union-attr]
    product = (a if a.ndim > 1 else a.unsqueeze(0)).matmul(b if b.ndim > 1 else b.unsqueeze(-1), blas=True)
    return product.squeeze([axis for axis, each in ((-2, a), (-1, b)) if each.ndim == 1])


def _einsum(equation: str, *operands: Bounded) -> Bounded:
    given, arrow, result = equation.replace(" ", "").partition("->")
    terms = given.split(",")
    if not arrow or "." in equation or len(terms) != 2 or any(len(set(each)) < len(each) for each in terms):
        raise UnsupportedFormula(
            f"einsum({equation!r}): use two operands and '->', with no '...' or diagonal"
        )
    if [len(each) for each in terms] != [each.ndim for each in operands]:
        raise BadValue(f"einsum({equation!r}) does not fit shapes {[each.shape for each in operands]}")
    letters = list(dict.fromkeys(result + "".join(terms)))

    def aligned(term: str, x: Bounded) -> Bounded:
        ordered = x.permute(*(term.index(letter) for letter in letters if letter in term))
        return ordered[tuple(slice(None) if letter in term else None for letter in letters)]

    summed = range(len(result), len(letters))
    return bounded.dot(
        aligned(terms[0], operands[0]), aligned(terms[1], operands[1]), summed, blas=True
    ).squeeze(summed)


# Views


def _listed(values: Sequence[Any]) -> Sequence[int]:
    return values[0] if len(values) == 1 and isinstance(values[0], Sequence) else values


def _expand(input: Bounded, *sizes: Any) -> Bounded:
    wanted = _listed(sizes)
    own = (1,) * (len(wanted) - input.ndim) + input.shape
    shape = tuple(mine if size == -1 else size for mine, size in zip(own, wanted, strict=True))
    return input.expand(shape)


def _flatten(input: Bounded, start_dim: int = 0, end_dim: int = -1) -> Bounded:
    if not input.ndim:
        return input.reshape(1)
    (start,), (end,), shape = input.axes(start_dim), input.axes(end_dim), input.shape
    return input.reshape(*shape[:start], math.prod(shape[start : end + 1]), *shape[end + 1 :])


def _unflatten(input: Bounded, dim: int, sizes: Sequence[int]) -> Bounded:
    (axis,), shape = input.axes(dim), input.shape
    return input.reshape(
        *shape[:axis], *np.broadcast_to(0, shape[axis]).reshape(sizes).shape, *shape[axis + 1 :]
    )


def _split(tensor: Bounded, split_size_or_sections: int | Sequence[int], dim: int = 0) -> tuple[Bounded, ...]:
    length, sizes = tensor.count(dim), split_size_or_sections
    if not isinstance(sizes, int) and sum(sizes) != length:
        raise BadValue(f"the sizes {sizes} do not add up to {length}")
    ends = range(sizes, length, max(sizes, 1)) if isinstance(sizes, int) else np.cumsum(sizes)[:-1]
    return tuple(tensor.take(part, dim) for part in np.split(np.arange(length), ends))


def _gather(input: Bounded, dim: int, index: Array) -> Bounded:
    (axis,) = input.axes(dim)
    positions: list[Array] = list(np.indices(index.shape, sparse=True))
    positions[axis] = index
    flat = np.ravel_multi_index(tuple(positions), input.shape) if index.size else index
    return input.reshape(math.prod(input.shape)).take(np.asarray(flat), 0)


def _triangle(keep: Function, input: Bounded, diagonal: int = 0) -> Bounded:
    return bounded.where(keep(np.ones(input.shape[-2:], bool), diagonal), input, 0)


def _cat(tensors: Sequence[Operand], dim: int = 0) -> Bounded:
    like = next(each for each in tensors if isinstance(each, Bounded))
    return functions.concatenate([like.constant(each) for each in tensors], dim)


# Of integers, these give integers.
INTEGRAL: dict[str, Function] = {
    "add": operator.add,
    "sub": operator.sub,
    "mul": operator.mul,
    "neg": operator.neg,
    "abs": operator.abs,
    "maximum": functions.maximum,
    "minimum": functions.minimum,
    "clamp": _clamp,
    "where": lambda condition, input, other: bounded.where(condition, input, other),
    "masked_fill": lambda input, mask, value: bounded.where(mask, value, input),
}
COMPARISONS: dict[str, Function] = {
    **{name: getattr(operator, name) for name in ("gt", "ge", "lt", "le")},
    "eq": _equal,
    "ne": lambda input, other: _not(_equal(input, other)),
    "logical_not": _not,
    "logical_and": lambda input, other: bounded.where(input, other, 0),
    "logical_or": lambda input, other: bounded.where(input, 1, other),
}
# These keep their first tensor's dtype.
VIEWS: dict[str, Function] = {
    "reshape": lambda input, *shape: input.reshape(*shape),
    "permute": lambda input, *dims: input.permute(*_listed(dims)),
    "transpose": lambda input, dim0, dim1: input.transpose(dim0, dim1),
    "unsqueeze": lambda input, dim: input.unsqueeze(dim),
    "squeeze": lambda input, dim=None: input.squeeze(dim),
    "expand": _expand,
    "flatten": _flatten,
    "unflatten": _unflatten,
    "split": _split,
    "chunk": lambda input, chunks, dim=0: _split(input, -(-input.count(dim) // chunks), dim),
    "unbind": lambda input, dim=0: tuple(input.take(np.array(at), dim) for at in range(input.count(dim))),
    "cat": _cat,
    "stack": lambda tensors, dim=0: _cat([each.unsqueeze(dim) for each in tensors], dim),
    "flip": lambda input, dims: reduce(
        lambda x, axis: x.take(np.arange(x.shape[axis])[::-1], axis), input.axes(dims), input
    ),
    "repeat_interleave": lambda input, repeats, dim: input.take(
        np.arange(input.count(dim)).repeat(repeats), dim
    ),
    "index_select": lambda input, dim, index: input.take(index, dim),
    "gather": _gather,
    "tril": partial(_triangle, np.tril),
    "triu": partial(_triangle, np.triu),
    "zeros_like": lambda input: _full_like(input, 0),
    "ones_like": lambda input: _full_like(input, 1),
    "full_like": _full_like,
    "detach": lambda input: input.detach(),
}
PRIMITIVES: dict[str, Function] = {
    **INTEGRAL,
    **COMPARISONS,
    **VIEWS,
    **{name: getattr(functions, name) for name in ("exp", "expm1", "log", "log1p", "sqrt", "erf")},
    "div": operator.truediv,
    "pow": _pow,
    "square": lambda input: input * input,
    "reciprocal": lambda input: 1 / input,
    "rsqrt": lambda input: input**-0.5,
    "exp2": lambda input: _pow(2, input),
    "log2": lambda input: log(input) / log(input.constant(2)),
    "matmul": _matmul,
    "einsum": _einsum,
    "sum": lambda input, dim=None, keepdim=False: input.sum(dim, keepdim),
    "mean": lambda input, dim=None, keepdim=False: input.mean(dim, keepdim),
    "amax": lambda input, dim=None, keepdim=False: input.max(dim, keepdim),
    "amin": lambda input, dim=None, keepdim=False: -(-input).max(dim, keepdim),
    "var": _variance,
    "std": lambda input, dim=None, *, correction=1, keepdim=False: sqrt(
        _variance(input, dim, correction=correction, keepdim=keepdim)
    ),
    "either": _either,
    "stored": lambda input: _stored(input),
    "saved": lambda input: _stored(input, functions.saved),
}

# torch's and numpy's other names for the same functions.
SYNONYMS = {
    "subtract": "sub",
    "multiply": "mul",
    "divide": "div",
    "true_divide": "div",
    "negative": "neg",
    "absolute": "abs",
    "power": "pow",
    "clip": "clamp",
    "mm": "matmul",
    "bmm": "matmul",
    "greater": "gt",
    "greater_equal": "ge",
    "less": "lt",
    "less_equal": "le",
    "not_equal": "ne",
    "view": "reshape",
    "concat": "cat",
    "concatenate": "cat",
    "bitwise_and": "logical_and",
    "bitwise_or": "logical_or",
}
