"""Bounded: the array that formulas are written over, with its arithmetic, sums and views."""

# mypy does not know that __array_ufunc__ = None makes numpy defer to the reflected operators.
# mypy: disable-error-code="misc"

import math
import operator
from collections.abc import Callable, Sequence
from functools import lru_cache, partial, reduce
from typing import Any, NoReturn, TypeAlias

import numpy as np

from ulpcheck.errors import BadType, BadValue
from ulpcheck.oracles.arithmetic import Arithmetic
from ulpcheck.oracles.contracts import Contract
from ulpcheck.oracles.engine import graph
from ulpcheck.oracles.engine.ball import NO_ERROR, Ball, Machine
from ulpcheck.oracles.engine.numbers import Evaluator, screen_for
from ulpcheck.oracles.engine.tiling import Evaluation
from ulpcheck.oracles.formats import FLOAT64, FORMATS, Array, Format, Shape
from ulpcheck.oracles.rules import elementwise, selection, sums

Operand: TypeAlias = "Bounded | float | Array"
Dims: TypeAlias = int | Sequence[int] | None
# From the gradient of a result, and the result, to the gradient of one operand.
Pullback: TypeAlias = Callable[["Bounded", "Bounded"], "Bounded"]


class UnsupportedFormula(BadType):
    """A formula used something that has no error rule."""


class Bounded:
    """An array of exact values, each with a bound on a correct kernel's distance from it.

    Operations only record what to compute. Reductions keep their axes, at size 1, unless told otherwise.
    """

    __array_ufunc__ = None  # so that `ndarray * Bounded` is answered here
    # If set, the gradients that reach this array may be added in any order, each rounded to this format.
    gathers_in: Format | None = None

    def __init__(self, node: graph.Node, sources: Sequence[tuple["Bounded", Pullback]] = ()) -> None:
        self.node, self.sources = node, sources
        self.shape, self.ndim = node.shape, len(node.shape)

    @staticmethod
    def stored(array: Array, arithmetic: Arithmetic) -> "Bounded":
        """A tensor that the kernel reads. Integers and booleans are indices and masks, so they are exact."""
        source = FORMATS.get(array.dtype.name)
        rule = (
            partial(elementwise.load, source=source)
            if source
            else lambda m, part: Ball(m.numbers, m.numbers.lift(part))
        )
        return Bounded(graph.Leaf(arithmetic, array, rule))

    def constant(self, value: Operand) -> "Bounded":
        """A number or array in this formula's arithmetic. A Python number is rounded as a literal is."""
        if isinstance(value, Bounded):
            return value
        if not isinstance(value, int | float | np.ndarray | np.generic):
            raise UnsupportedFormula(f"a formula cannot compute with a {type(value).__name__}")
        array = np.asarray(value, dtype=np.float64 if isinstance(value, int) else None)
        return Bounded.stored(array, self.arithmetic)

    def scalar(self, value: float) -> "Bounded":
        """A scalar argument such as eps, which the contract may let a kernel round to float32."""
        return Bounded(
            graph.Leaf(self.arithmetic, np.asarray(value, dtype=FLOAT64.name), elementwise.load_scalar)
        )

    def evaluate(self, numbers: Evaluator | None = None) -> Ball:
        """All of it at once, by the screen unless `numbers` says otherwise."""
        evaluation = Evaluation(numbers or screen_for(self.arithmetic), [self.node])
        return evaluation.balls([(self.node, graph.whole(self.shape))])[0]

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

    def __add__(self, other: Operand) -> "Bounded":
        return pointwise(elementwise.add, [self, other], lambda g, _: g, lambda g, _: g)

    def __sub__(self, other: Operand) -> "Bounded":
        return pointwise(elementwise.subtract, [self, other], lambda g, _: g, lambda g, _: -g)

    def __mul__(self, other: Operand) -> "Bounded":
        return pointwise(elementwise.multiply, [self, other], lambda g, _: g * other, lambda g, _: g * self)

    def __truediv__(self, other: Operand) -> "Bounded":
        return pointwise(
            elementwise.divide, [self, other], lambda g, _: g / other, lambda g, q: -(g * q / other)
        )

    def __neg__(self) -> "Bounded":
        return pointwise(elementwise.negate, [self], lambda g, _: -g)

    def __abs__(self) -> "Bounded":
        return pointwise(elementwise.absolute, [self], lambda g, _: g * (2 * step(self, 0) - 1))

    def __pow__(self, power: float) -> "Bounded":
        if not isinstance(power, int | float) or 2 * power % 1 or not 0 < abs(power) <= 64:
            raise UnsupportedFormula(f"x ** {power!r} is not supported; write exp(power * log(x))")
        if power < 0:
            return 1 / self**-power
        root = [pointwise(elementwise.sqrt, [self], lambda g, root: g / (2 * root))] if power % 1 else []
        product: Bounded = reduce(operator.mul, [self] * int(power) + root)
        return product

    def __matmul__(self, other: Operand) -> "Bounded":
        return self.matmul(other)

    def matmul(self, other: Operand, blas: bool = False) -> "Bounded":
        other = self.constant(other)
        if min(self.ndim, other.ndim) < 2:
            raise UnsupportedFormula("@ needs two axes on each side; for a vector, write (a * b).sum(-1)")
        if self.shape[-1] != other.shape[-2]:
            raise BadValue(f"shapes {self.shape} and {other.shape} cannot be multiplied as matrices")
        return dot(self.unsqueeze(-1), other.unsqueeze(-3), -2, blas=blas).squeeze(-2)

    __radd__, __rmul__ = __add__, __mul__

    def __rsub__(self, other: Operand) -> "Bounded":
        return self.constant(other) - self

    def __rtruediv__(self, other: Operand) -> "Bounded":
        return self.constant(other) / self

    # A comparison is 1 or 0, with an error of 1 where rounding could turn it round.

    def __gt__(self, other: Operand) -> "Bounded":
        return pointwise(partial(selection.compare, tie=0), [self, other])

    def __ge__(self, other: Operand) -> "Bounded":
        return pointwise(partial(selection.compare, tie=1), [self, other])

    def __lt__(self, other: Operand) -> "Bounded":
        return self.constant(other) > self

    def __le__(self, other: Operand) -> "Bounded":
        return self.constant(other) >= self

    # Reductions

    def sum(self, dim: Dims = None, keepdim: bool = True, *, same_terms: bool = False) -> "Bounded":
        """`same_terms` promises that every algorithm adds just these terms, so small integers add exactly."""
        axes = self.axes(dim)
        fold = partial(sums.terms, axes=axes, same_terms=same_terms)
        node = graph.Reduction(
            [self.node], axes, fold, _add_terms, partial(sums.summed, count=self.count(axes))
        )
        total = Bounded(node, [(self, lambda g, _: g.expand(self.shape))]) if self.count(axes) != 1 else self
        return total if keepdim else total.squeeze(axes)

    def mean(self, dim: Dims = None, keepdim: bool = True) -> "Bounded":
        # A kernel may divide each term first, and then each can underflow.
        count = self.count(dim)
        return widen(self.sum(dim, keepdim) / count, lambda: count * self.arithmetic.floor)

    def max(self, dim: Dims = None, keepdim: bool = True) -> "Bounded":
        axes = self.axes(dim)

        def pullback(g: Bounded, top: Bounded) -> Bounded:
            candidate = pointwise(selection.could_be, [self, top])
            return g * pointwise(selection.share, [candidate, candidate.sum(axes)])

        top = Bounded(selection.largest_node(self.node, axes), [(self, pullback)])
        return top if keepdim else top.squeeze(axes)

    # Views

    def reshape(self, *shape: int | Sequence[int]) -> "Bounded":
        wanted: Any = shape[0] if len(shape) == 1 and isinstance(shape[0], Sequence) else shape
        sizes = _reshaped(self.shape, tuple(wanted))
        if sizes == self.shape:
            return self
        return Bounded(graph.Reshape(self.node, sizes), [(self, lambda g, _: g.reshape(self.shape))])

    def unsqueeze(self, dim: int) -> "Bounded":
        if not -self.ndim - 1 <= dim <= self.ndim:
            raise BadValue(f"unsqueeze({dim}) does not fit shape {self.shape}")
        axis = dim % (self.ndim + 1)
        return self.reshape(*self.shape[:axis], 1, *self.shape[axis:])

    def squeeze(self, dim: Dims) -> "Bounded":
        axes = self.axes(dim)
        return self.reshape([size for axis, size in enumerate(self.shape) if size != 1 or axis not in axes])

    def permute(self, *dims: int) -> "Bounded":
        order = tuple(self.axes(dim)[0] for dim in dims)
        if sorted(order) != list(range(self.ndim)):
            raise BadValue(f"permute{dims} must name each axis of shape {self.shape} once")
        return Bounded(
            graph.Permute(self.node, order), [(self, lambda g, _: g.permute(*np.argsort(order).tolist()))]
        )

    def transpose(self, first: int, second: int) -> "Bounded":
        order, (first,), (second,) = list(range(self.ndim)), self.axes(first), self.axes(second)
        order[first], order[second] = order[second], order[first]
        return self.permute(*order)

    @property
    def T(self) -> "Bounded":
        return self.transpose(-2, -1)

    def expand(self, shape: Shape) -> "Bounded":
        return self if shape == self.shape else pointwise(lambda m, a: a, [self], lambda g, _: g, shape=shape)

    def take(self, index: Array, dim: int) -> "Bounded":
        """The slices that `index` names along `dim`, whose axes replace that one."""
        (axis,), flat = self.axes(dim), np.asarray(index, dtype=np.intp).ravel()
        if flat.size and not 0 <= flat.min() <= flat.max() < self.shape[axis]:
            raise BadValue(f"an index is outside axis {axis} of shape {self.shape}")
        taken = Bounded(
            graph.Take(self.node, flat, axis), [(self, lambda g, _: _scatter(g, flat, axis, self.shape))]
        )
        return taken.reshape(*self.shape[:axis], *np.shape(index), *self.shape[axis + 1 :])

    def __getitem__(self, key: Any) -> "Bounded":
        keys = list(key) if isinstance(key, tuple) else [key]
        if not all(each is None or each is ... or isinstance(each, int | slice) for each in keys):
            raise UnsupportedFormula(
                "index with integers, slices, None and ...; for an array, use x.take(index, dim)"
            )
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
        return Bounded(self.node)

    def exact(self) -> "Bounded":
        """The same values with no error and no gradient, for a quantity whose error cancels."""
        return pointwise(lambda m, a: a.with_error(NO_ERROR), [self])

    def __bool__(self) -> NoReturn:
        raise UnsupportedFormula("a formula cannot branch on a tensor's values; use where(condition, a, b)")

    def __array__(self, *args: Any, **keywords: Any) -> NoReturn:
        raise UnsupportedFormula("numpy's functions have no error rules; use those of ulpcheck.formula")

    def __repr__(self) -> str:
        return f"Bounded(shape={self.shape})"


def pointwise(
    rule: graph.Rule, operands: Sequence[Operand], *pullbacks: Pullback | None, shape: Shape = ()
) -> Bounded:
    """`rule` on each element of the broadcast operands. An operand with no pullback gets no gradient."""
    aligned = _aligned(operands, len(shape))
    shape = _broadcast_shapes(shape, *(each.shape for each in aligned))
    sources = [
        (each, partial(_unbroadcast, pullback, each.shape))
        for each, pullback in zip(aligned, pullbacks, strict=False)
        if pullback
    ]
    return Bounded(graph.Pointwise(rule, [each.node for each in aligned], shape), sources)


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
    space = x.expand(_broadcast_shapes(x.shape, y.shape))
    axes, contract, storage = space.axes(dim), x.contract, x.arithmetic.storage
    tf32 = storage.name == "float32" and bool(
        contract.tf32_convolution if convolution else contract.tf32_matmul
    )
    truncating = bool(contract.truncating_sums) and (tf32 or storage.precision < 24)

    def finish(m: Machine, terms: sums.Terms, first: Ball | None = None) -> Ball:
        return sums.dotted(m, terms, first, space.count(axes), truncating, blas)

    def pullback(own: Bounded, other: Bounded, g: Bounded, _: Bounded) -> Bounded:
        spread = _spread(own.shape, space.shape)
        gradient = dot(g, other, spread, same_terms=same_terms, convolution=convolution, blas=blas)
        return gradient.expand(own.shape)

    fold = partial(sums.products, axes=axes, same_terms=same_terms, tf32=tf32)
    node = graph.Reduction([x.node, y.node], axes, fold, _add_terms, finish, [each.node for each in bias])
    sources: list[tuple[Bounded, Pullback]] = [(x, partial(pullback, x, y)), (y, partial(pullback, y, x))]
    return Bounded(
        node, sources + [(each, partial(_unbroadcast, lambda g, _: g, each.shape)) for each in bias]
    )


def where(condition: Operand, a: Operand, b: Operand) -> Bounded:
    return pointwise(
        selection.select,
        [condition, a, b],
        None,
        lambda g, _: where(condition, g, 0),
        lambda g, _: where(condition, 0, g),
    )


def step(a: Operand, b: Operand) -> Bounded:
    """The slope of max(a, b) in a: 1 or 0, and anything between where they may be equal."""
    return pointwise(partial(selection.compare, tie=0.5), [a, b])


def widen(x: Bounded, extra: Callable[..., Array | float], *operands: Bounded) -> Bounded:
    """A derived rule: `x`, with `extra(*balls of operands)` added to its bound."""

    def rule(m: Machine, ball: Ball, *balls: Ball) -> Ball:
        return elementwise.widened(ball, extra(*balls))

    return pointwise(rule, [x, *operands], lambda g, _: g)


_broadcast_shapes = lru_cache(1024)(np.broadcast_shapes)


@lru_cache(1024)
def _reshaped(shape: Shape, sizes: Shape) -> Shape:
    return np.broadcast_to(0, shape).reshape(sizes).shape


def _aligned(operands: Sequence[Operand], rank: int = 0) -> list[Bounded]:
    first = next((each for each in operands if isinstance(each, Bounded)), None)
    if first is None:
        raise UnsupportedFormula(
            "one operand must be a tensor of the formula; make a number one with x.constant(2.0)"
        )
    lifted = [first.constant(each) for each in operands]
    rank = max(rank, *(each.ndim for each in lifted))
    return [x if x.ndim == rank else x.reshape((1,) * (rank - x.ndim) + x.shape) for x in lifted]


def _spread(shape: Shape, wider: Shape) -> list[int]:
    return [axis for axis, size in enumerate(shape) if size != wider[axis]]


def _unbroadcast(pullback: Pullback, shape: Shape, g: Bounded, result: Bounded) -> Bounded:
    gradient = pullback(g, result)
    return gradient.sum(_spread(shape, gradient.shape), same_terms=True)


def _add_terms(m: Machine, first: sums.Terms, second: sums.Terms) -> sums.Terms:
    return first.plus(second)


def _scatter(g: Bounded, index: Array, axis: int, shape: Shape) -> Bounded:
    """The transpose of `take`: each position sums the slices of `g` that were taken from it."""
    if not index.size:
        return g.constant(0).expand(shape)
    order, counts = np.argsort(index, kind="stable"), np.bincount(index, minlength=shape[axis])
    slots = (np.cumsum(counts) - counts)[:, None] + np.arange(counts.max())
    used = (np.arange(counts.max()) < counts[:, None]).reshape(*slots.shape, *[1] * (len(shape) - axis - 1))
    taken = g.take(order[np.minimum(slots, index.size - 1)], axis)
    return (taken if used.all() else where(used, taken, 0)).sum(axis + 1, keepdim=False, same_terms=True)
