"""Bounded: the array that formulas are written over, with its arithmetic, sums and views."""

# mypy does not know that __array_ufunc__ = None makes numpy defer to the reflected operators.
# mypy: disable-error-code="misc"

import math
import operator
from collections.abc import Callable, Sequence
from functools import reduce
from typing import Any, NoReturn, TypeAlias

import numpy as np

from ulpcheck.errors import BadType, BadValue
from ulpcheck.oracles.arithmetic import Arithmetic
from ulpcheck.oracles.arrays import OnDevice
from ulpcheck.oracles.contracts import Contract
from ulpcheck.oracles.engine import blame, views
from ulpcheck.oracles.engine.ball import Ball
from ulpcheck.oracles.engine.graph import Leaf, Node, Pointwise, Reduction
from ulpcheck.oracles.engine.numbers import Evaluator, screen_for
from ulpcheck.oracles.engine.readings import Bounds, Values
from ulpcheck.oracles.engine.regions import broadcast_shapes, whole
from ulpcheck.oracles.engine.tables import Primitive
from ulpcheck.oracles.engine.tiling import Evaluation
from ulpcheck.oracles.formats import FLOAT64, FLOATS, Array, Format, Shape
from ulpcheck.oracles.rules import allowances, elementwise, noise, rounding, selection, sum_noise, sums  # noqa: F401

Operand: TypeAlias = "Bounded | float | Array"
Dims: TypeAlias = int | Sequence[int] | None
# From the gradient of a result, and the result, to the gradient of one operand.
Pullback: TypeAlias = Callable[["Bounded", "Bounded"], "Bounded"]


class UnsupportedFormula(BadType):
    """A formula used something that has no error rule."""


def _operator(primitive: Primitive, **params: Any) -> Callable[["Bounded", Operand], "Bounded"]:
    return lambda self, other: apply(primitive, self, other, **params)


def _reflected(primitive: Primitive, **params: Any) -> Callable[["Bounded", Operand], "Bounded"]:
    return lambda self, other: apply(primitive, other, self, **params)


class Bounded:
    """An array of exact values, each with a bound on a correct kernel's distance from it.

    Operations only record what to compute. Reductions keep their axes, at size 1, unless told otherwise.
    """

    __array_ufunc__ = None  # so that `ndarray * Bounded` is answered here

    def __init__(self, node: Node, sources: Sequence[tuple["Bounded", Pullback]] = ()) -> None:
        """With `sources`, those get the gradient in place of the node's operands."""
        pullbacks = [(x.node, pullback) for x, pullback in sources]
        self.node: Node = views.WithGradient(node, pullbacks) if sources else node
        self.shape, self.ndim = node.shape, len(node.shape)

    @staticmethod
    def stored(array: Array, arithmetic: Arithmetic, name: str = "") -> "Bounded":
        """A tensor that the kernel reads. Integers and booleans are indices and masks, so they are exact."""
        return Bounded(Leaf(rounding.load, arithmetic, array, name, source=FLOATS.get(array.dtype.name)))

    def constant(self, value: Operand) -> "Bounded":
        """A number or array in this formula's arithmetic. A Python number is rounded as a literal is."""
        return value if isinstance(value, Bounded) else Bounded.stored(_as_array(value), self.arithmetic)

    def scalar(self, value: float) -> "Bounded":
        """A scalar argument such as eps, which the contract may let a kernel round to float32."""
        return Bounded(Leaf(rounding.scalar, self.arithmetic, np.asarray(value, dtype=FLOAT64.name)))

    # Readings

    def evaluate(self, numbers: Evaluator | None = None, reading: type[Values] = Bounds) -> Ball:
        """All of it at once, by the screen unless `numbers` says otherwise."""
        evaluation = Evaluation(numbers or screen_for(self.arithmetic), [self.node], reading)
        return evaluation.balls([(self.node, whole(self.shape))])[0]

    def culprits(self, *position: int) -> list[blame.Culprit]:
        """The steps that made the bound of that element wide, the greatest first, or infinite."""
        return blame.culprits(self.node, position)

    @property
    def leaf(self) -> Leaf | None:
        """The given array that this is, if it is not computed."""
        return self.node.origin if isinstance(self.node.origin, Leaf) else None

    @property
    def arithmetic(self) -> Arithmetic:
        return self.node.arithmetic

    @property
    def contract(self) -> Contract:
        return self.arithmetic.contract

    def axes(self, dim: Dims) -> tuple[int, ...]:
        """`dim` as sorted axes counted from 0. None is all of them."""
        if type(dim) is int and -self.ndim <= dim < self.ndim:
            return (dim % self.ndim,)
        dims = range(self.ndim) if dim is None else dim if isinstance(dim, Sequence) else [dim]
        rank = max(self.ndim, 1)
        if not all(isinstance(each, int | np.integer) and -rank <= each < rank for each in dims):
            raise BadValue(f"dim={dim} does not fit shape {self.shape}; use {-rank} to {rank - 1}")
        return tuple(sorted({int(each) % rank for each in dims})) if self.ndim else ()

    def count(self, dim: Dims) -> int:
        """How many elements a reduction over `dim` combines."""
        return math.prod(self.arithmetic.length(self.shape[axis]) for axis in self.axes(dim))

    # Arithmetic

    __add__ = __radd__ = _operator(elementwise.add)
    __mul__ = __rmul__ = _operator(elementwise.multiply)
    __sub__, __rsub__ = _operator(elementwise.subtract), _reflected(elementwise.subtract)
    __truediv__, __rtruediv__ = _operator(elementwise.divide), _reflected(elementwise.divide)
    # A comparison is 1 or 0, with an error of 1 where rounding could turn it round.
    __gt__, __lt__ = _operator(selection.compare, tie=0), _reflected(selection.compare, tie=0)
    __ge__, __le__ = _operator(selection.compare, tie=1), _reflected(selection.compare, tie=1)

    def __neg__(self) -> "Bounded":
        return apply(elementwise.negate, self)

    def __abs__(self) -> "Bounded":
        return apply(elementwise.absolute, self)

    def __pow__(self, power: float) -> "Bounded":
        assert not 2 * power % 1, "it must be a product of factors and a square root"
        if power < 0:
            return 1 / self**-power
        root = [apply(elementwise.sqrt, self)] if power % 1 else []
        product: Bounded = reduce(operator.mul, [self] * int(power) + root)
        return product

    def matmul(self, other: Operand, blas: bool = False) -> "Bounded":
        other = self.constant(other)
        if self.shape[-1] != other.shape[-2]:
            raise BadValue(f"shapes {self.shape} and {other.shape} cannot be multiplied as matrices")
        return dot(self.unsqueeze(-1), other.unsqueeze(-3), -2, blas=blas).squeeze(-2)

    __matmul__ = matmul

    # Reductions

    def sum(self, dim: Dims = None, keepdim: bool = True, *, same_terms: bool = False) -> "Bounded":
        """`same_terms` promises that every algorithm adds just these terms, so small integers add exactly."""
        axes, count = self.axes(dim), self.count(dim)
        if count == 1:
            return self if keepdim else self.squeeze(axes)
        total = Bounded(Reduction(sums.sum, [self.node], axes, count=count, same_terms=same_terms))
        return total if keepdim else total.squeeze(axes)

    def mean(self, dim: Dims = None, keepdim: bool = True) -> "Bounded":
        count = self.count(dim)
        mean = self.sum(dim, keepdim) / count
        return mean.admitting(allowances.underflows, times=count, by="dividing first")

    def max(self, dim: Dims = None, keepdim: bool = True) -> "Bounded":
        axes = self.axes(dim)
        top = Bounded(Reduction(selection.largest, [self.node], axes))
        return top if keepdim else top.squeeze(axes)

    # Views

    def reshape(self, *shape: int | Sequence[int]) -> "Bounded":
        wanted: Any = shape[0] if len(shape) == 1 and isinstance(shape[0], Sequence) else shape
        sizes = np.broadcast_to(0, self.shape).reshape(tuple(wanted)).shape
        return self if sizes == self.shape else Bounded(views.Reshape(self.node, sizes))

    def unsqueeze(self, dim: int) -> "Bounded":
        axis = dim % (self.ndim + 1)
        return self.reshape(*self.shape[:axis], 1, *self.shape[axis:])

    def squeeze(self, dim: Dims) -> "Bounded":
        axes = self.axes(dim)
        return self.reshape([size for axis, size in enumerate(self.shape) if size != 1 or axis not in axes])

    def permute(self, *dims: int) -> "Bounded":
        order = tuple(self.axes(dim)[0] for dim in dims)
        return self if order == tuple(range(self.ndim)) else Bounded(views.Permute(self.node, order))

    def transpose(self, first: int, second: int) -> "Bounded":
        order, (first,), (second,) = list(range(self.ndim)), self.axes(first), self.axes(second)
        order[first], order[second] = order[second], order[first]
        return self.permute(*order)

    @property
    def T(self) -> "Bounded":
        return self.transpose(-2, -1)

    def expand(self, shape: Shape) -> "Bounded":
        if shape == self.shape:
            return self
        return Bounded(views.Expand(_aligned([self], len(shape))[0].node, shape))

    def take(self, index: Array, dim: int) -> "Bounded":
        """The slices that `index` names along `dim`, whose axes replace that one."""
        (axis,), flat = self.axes(dim), np.asarray(index, dtype=np.intp).ravel()
        if flat.size and not 0 <= flat.min() <= flat.max() < self.shape[axis]:
            raise BadValue(f"an index is outside axis {axis} of shape {self.shape}")
        taken = Bounded(views.Take(self.node, flat, axis))
        return taken.reshape(*self.shape[:axis], *np.shape(index), *self.shape[axis + 1 :])

    def __getitem__(self, key: Any) -> "Bounded":
        """By integers, slices, None and `...`. For an array there is `take`."""
        keys = list(key) if isinstance(key, tuple) else [key]
        result, axis = self, 0
        for each in keys:
            if each is ...:
                axis += self.ndim - sum(isinstance(other, int | slice) for other in keys)
                continue
            if each is None:
                result = result.unsqueeze(axis)
            elif each != slice(None):
                result = result.take(np.arange(result.shape[axis])[each], axis)
            axis += not isinstance(each, int)
        return result

    def detach(self) -> "Bounded":
        return Bounded(views.WithGradient(self.node, ()))

    def exact(self) -> "Bounded":
        """The same values with no error and no gradient, for a quantity whose error cancels."""
        return apply(selection.exact, self)

    def admitting(self, allowance: Primitive, *operands: Operand, **params: Any) -> "Bounded":
        """The same values and gradient, with the bound changed by an allowance or a derived bound."""
        return apply(allowance, self, *operands, **params)

    def __bool__(self) -> NoReturn:
        raise UnsupportedFormula("a formula cannot branch on a tensor's values; use where(condition, a, b)")


def apply(primitive: Primitive, *operands: Operand, format: Format | None = None, **params: Any) -> Bounded:
    """An elementwise primitive on the broadcast operands. By default it rounds as the contract's steps do."""
    return Bounded(Pointwise(primitive, [each.node for each in _aligned(operands)], format, **params))


def dot(
    a: Operand,
    b: Operand,
    dim: Dims,
    *,
    start: "Operand | None" = None,
    same_terms: bool = False,
    convolution: bool = False,
    blas: bool = False,
) -> Bounded:
    """start + (a * b).sum(dim), as a matrix unit computes it: in one accumulator, perhaps from TF32.

    `blas` says that a kernel may hand the product to a library as it stands, as a fused one cannot.
    """
    x, y, *bias = _aligned([a, b] if start is None else [a, b, start])
    space = x.expand(broadcast_shapes(x.shape, y.shape))
    kind = {"count": space.count(dim), "same_terms": same_terms, "convolution": convolution, "blas": blas}
    starts = [each.node for each in bias]
    return Bounded(Reduction(sums.dot, [x.node, y.node], space.axes(dim), starts, **kind))


def where(condition: Operand, a: Operand, b: Operand) -> Bounded:
    return apply(selection.select, condition, a, b)


def shared(g: Bounded, share: Bounded) -> Bounded:
    """A `share` of a gradient, which is 0 for an element that was not chosen."""
    return where(share > 0, g * share, 0) if g.arithmetic.selects else g * share


def step(a: Operand, b: Operand) -> Bounded:
    """The slope of max(a, b) in a: 1 or 0, and anything between where they may be equal."""
    return apply(selection.compare, a, b, tie=0.5)


def _as_array(value: object) -> Array:
    if not isinstance(value, int | float | np.ndarray | np.generic | OnDevice):
        raise UnsupportedFormula(f"a formula cannot compute with a {type(value).__name__}")
    return np.asarray(value, dtype=np.float64 if isinstance(value, int) else None)


def _aligned(operands: Sequence[Operand], rank: int = 0) -> list[Bounded]:
    first = next(each for each in operands if isinstance(each, Bounded))
    given = [each if isinstance(each, Bounded) else _as_array(each) for each in operands]
    rank = max(rank, *(each.ndim for each in given))
    ranked = [x if x.ndim == rank else x.reshape((1,) * (rank - x.ndim) + x.shape) for x in given]
    return list(map(first.constant, ranked))
