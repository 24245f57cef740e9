"""The functions that formulas are written with."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import numpy as np

from ulpcheck.errors import BadValue
from ulpcheck.oracles.bounded import Bounded, Dims, Operand, Pullback, apply, where
from ulpcheck.oracles.engine import views
from ulpcheck.oracles.engine.graph import Leaf, Reduction, Scan
from ulpcheck.oracles.engine.numbers import MP
from ulpcheck.oracles.engine.tables import Primitive
from ulpcheck.oracles.formats import Array, Format, Shape
from ulpcheck.oracles.rules import elementwise, rounding, selection, sums

_MOST_PADDING = 8


def _function(primitive: Primitive) -> Callable[[Bounded], Bounded]:
    return lambda x: apply(primitive, x)


exp = _function(elementwise.exp)
expm1 = _function(elementwise.expm1)
log = _function(elementwise.log)
log1p = _function(elementwise.log1p)
sqrt = _function(elementwise.sqrt)
tanh = _function(elementwise.tanh)
erf = _function(elementwise.erf)
sin = _function(elementwise.sin)
cos = _function(elementwise.cos)
floor = _function(elementwise.floor)
arctan2 = partial(apply, elementwise.arctan2)
power = partial(apply, elementwise.power)
maximum = partial(apply, selection.maximum)
isnan = partial(apply, selection.is_special, test=np.isnan)
isinf = partial(apply, selection.is_special, test=np.isinf)
isfinite = partial(apply, selection.is_special, test=np.isfinite)


def cumsum(x: Bounded, dim: int) -> Bounded:
    for axis in x.axes(dim):
        x = Bounded(Scan(sums.running_sum, x.node, axis))
        x.node.longest_sum = max(x.node.longest_sum, x.shape[axis])
    return x


def total(x: Bounded, dim: Dims, measure: Callable[..., Array], *others: Bounded) -> Bounded:
    """The sum of a float64 measure of the operands' balls. It is for rules to read; no kernel computes it."""
    return Bounded(Reduction(sums.total, [each.node for each in (x, *others)], x.axes(dim), measure=measure))


def flip(x: Bounded, dim: Dims) -> Bounded:
    for axis in x.axes(dim):
        x = x.take(np.arange(x.shape[axis])[::-1], axis)
    return x


def scattered(values: Bounded, index: Array, size: int, axis: int) -> Bounded:
    """The transpose of `take`: each of `size` positions sums the slices of `values` that name it."""
    if not index.size:
        return values.constant(0).expand((*values.shape[:axis], size, *values.shape[axis + 1 :]))
    order, counts = np.argsort(index, kind="stable"), np.bincount(index, minlength=size)
    starts = np.cumsum(counts) - counts

    def sums_at(positions: Array) -> Bounded:
        turns = np.arange(max(counts[positions].max(), 1))
        used = (turns < counts[positions, None]).reshape(-1, len(turns), *[1] * (values.ndim - axis - 1))
        taken = values.take(order[np.minimum(starts[positions, None] + turns, index.size - 1)], axis)
        return (taken if used.all() else where(used, taken, 0)).sum(axis + 1, keepdim=False, same_terms=True)

    if size * counts.max() <= _MOST_PADDING * (size + index.size):
        return sums_at(np.arange(size))
    # One frequent index would pad every position to its count, so like counts are summed together.
    binades = np.frexp(counts)[1]
    groups = [np.flatnonzero(binades == each) for each in np.unique(binades)]
    return concatenate(list(map(sums_at, groups)), axis).take(np.argsort(np.concatenate(groups)), axis)


def undefined(x: Bounded, at: Operand, because: str) -> Bounded:
    return apply(selection.undefined, x, at, because=because)


def number(like: Bounded, exact: Any, error: float) -> Bounded:
    """One of mpmath's numbers, not the float64 nearest to it. A kernel's own is within `error`."""
    nearest = np.full((1,) * like.ndim, float(exact))
    return Bounded(Leaf(rounding.number, like.arithmetic, nearest, exact=exact, error=error))


def pi(like: Bounded) -> Bounded:
    """Pi itself, in the arithmetic of `like`."""
    return number(like.constant(0), +MP.pi, np.pi * like.arithmetic.unit)


def minimum(a: Operand, b: Operand) -> Bounded:
    return -maximum(-a, -b)


def concatenate(parts: Sequence[Bounded], dim: int) -> Bounded:
    if not all(part.ndim for part in parts):
        raise BadValue("a tensor with no axes cannot be joined; give it one with unsqueeze")
    (axis,) = parts[0].axes(dim)
    if len({(part.shape[:axis], part.shape[axis + 1 :], part.ndim) for part in parts}) > 1:
        raise BadValue(f"shapes {[part.shape for part in parts]} may differ only along dim {dim}")
    return Bounded(views.Concatenate([part.node for part in parts], axis))


def fitted(shape: Shape, aligned: Sequence[int], **tensors: Bounded | None) -> list[Bounded | None]:
    """Optional tensors that must have `shape`, viewed so that they broadcast against the input."""
    for name, tensor in tensors.items():
        if tensor is not None and tensor.shape != shape:
            raise BadValue(f"{name} has shape {tensor.shape}, but these arguments need {shape}")
    return [None if tensor is None else tensor.reshape(aligned) for tensor in tensors.values()]


def repeated_axes(shape: Shape, wider: Shape) -> tuple[int, ...]:
    """Those along which it is broadcast, and so its gradient is summed."""
    return tuple(axis for axis, size in enumerate(shape) if size != wider[axis])


def either(formula: Bounded, *alternatives: Bounded, **named: Bounded | None) -> Bounded:
    """Admits several algorithms for one exact value. The gradient is that of the first.

    An algorithm that is None does not apply here.
    """
    applying = {name: each for name, each in named.items() if each is not None}
    others = [*alternatives, *applying.values()]
    admits = " or ".join(applying) or None
    return apply(selection.either, formula, *others, admits=admits) if others else formula


def rounded(x: Bounded, format: Format, **how: Any) -> Bounded:
    """`x` after one rounding to `format`, and its gradient likewise. rules/rounding.py has the keywords."""
    return apply(rounding.round, x, format=format, **how)


def stored(x: Bounded) -> Bounded:
    """`x` written to a tensor and read again, as between two kernels. Its gradient goes the same way."""
    storage = x.arithmetic.storage
    return x if storage.holds(x.arithmetic.working) else rounded(x, storage)


def saved(x: Bounded, format: Format | None = None, **how: Any) -> Bounded:
    """`x` as a kernel keeps it for backward or a later stage: rounded, if the contract admits that."""
    format = format or x.arithmetic.storage
    return rounded(x, format, **how) if x.arithmetic.rounds_between_stages(format) else x


def with_gradient(result: Bounded, *sources: tuple[Bounded, Pullback]) -> Bounded:
    """`result`, with an analytic gradient for each source in place of the derived one."""
    return Bounded(result.node, sources) if sources else result.detach()


def passed_on(gradient: Bounded, *others: Bounded, **params: Any) -> Bounded:
    """The pullback that changes nothing."""
    return gradient
