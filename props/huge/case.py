"""A huge case: how an operator describes one, and the tables that stand for its tensors.

Stored tokens depend on the tables, so their values come from a Stream by correctly rounded operations alone.
"""

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Annotated, Any, NamedTuple

import numpy as np
import torch

from ulpcheck.errors import BadValue
from ulpcheck.oracles.arithmetic import Arithmetic
from ulpcheck.oracles.bounded import Bounded
from ulpcheck.oracles.contracts import STANDARD, Contract
from ulpcheck.oracles.formats import FORMATS, Array, Shape
from ulpcheck.props.cases import dtypes
from ulpcheck.props.cases.case import GRADIENT, Case, Count, Graph
from ulpcheck.props.cases.layouts import place
from ulpcheck.props.cases.operator import Operator, base_name, flattened
from ulpcheck.props.cases.values import Stream
from ulpcheck.props.huge import sweeps
from ulpcheck.props.huge.counting import counted
from ulpcheck.props.huge.periods import Line, Lines, lines_for

UPSTREAM = GRADIENT + "output"
# Past this many terms, a sum in any order may be off by 2**-8, and only needles keep its bound narrow.
LONG_SUM = 2**16
LAYOUTS = ("contiguous", "permuted", "channels_last")  # those with no gaps


@dataclass(frozen=True)
class HugeRecipe:
    """All that a huge case is rebuilt from. `options` holds those that were chosen, and not the defaults."""

    operator: str
    shape: Shape  # the first tensor's
    dtypes: Mapping[str, Annotated[str, FORMATS]]  # by argument; "" is that of the rest
    layout: Annotated[str, LAYOUTS] = "contiguous"
    options: Mapping[str, Any] = field(default_factory=dict)
    optional: tuple[str, ...] = ()  # the optional tensors that are passed
    # It is "shared" where one buffer is both the input and the upstream gradient.
    upstream: Annotated[str, ("none", "own", "shared")] = "none"
    seed: Count = 0


@dataclass(frozen=True)
class RawTable:
    """What the table of the huge tensor of that `name` and `shape` is filled from."""

    recipe: HugeRecipe
    options: Mapping[str, Any]
    lines: Lines
    name: str
    shape: Shape

    @cached_property
    def stream(self) -> Stream:
        return Stream(self.recipe.seed, self.name)

    def beside(self, name: str, shape: Shape) -> "RawTable":
        return replace(self, name=name, shape=shape)

    def noise(self) -> Array:
        return self.stream.normal(*self.lines.table_shape(self.shape))

    def line(self, axis: int) -> Line:
        return self.lines[self.shape[axis]]

    def needles(self, axis: int, last: float, others: float, rest: float = 0.0) -> Array:
        """`last` at the end of `axis`, `others` at its other marks, and `rest` elsewhere. It broadcasts."""
        line = self.line(axis)
        values = np.where(np.arange(line.classes) < line.period, rest, others)
        values[-1] = last
        return values.reshape(-1, *[1] * (len(self.shape) - axis % len(self.shape) - 1))

    def longest(self, axes: Sequence[int]) -> int:
        return max(axes, key=lambda axis: self.shape[axis])

    def summands(self, axis: int) -> Array:
        """Terms of a sum along `axis`, with needles that together weigh about as much as all the others.

        So a lost needle shows, and so does an accumulator that stalls. The total fits float16.
        """
        length = self.shape[axis]
        scale = math.ldexp(1, min(LONG_SUM.bit_length() - length.bit_length(), 0))
        needle, noise = max(length / 32, 4), self.noise()
        return np.asarray(scale * (noise + self.needles(axis, needle, needle / 4) * (1 + noise / 8)))


class Variant(NamedTuple):
    """A kernel must take `options`, or it is not given this case. It gets `extras` if it takes them."""

    options: Mapping[str, Any] = {}
    extras: Mapping[str, Any] = {}
    optional: tuple[str, ...] = ()
    layout: str = "contiguous"
    needs: tuple[str, ...] = ()  # those of `optional` that it cannot do without


@dataclass(frozen=True)
class HugePlan:
    """An operator's huge cases: their shapes, and the table of each tensor."""

    shapes: Callable[[int], Sequence[Shape]]  # given a number of elements to reach
    variants: Callable[[Shape], Sequence[Variant]]  # raises ValueError for a shape that it cannot use
    # By argument, given the first one's RawTable. Integers name classes of its last axis, where not negative.
    tables: Callable[[RawTable], Mapping[str, Any]]
    upstream: Callable[[RawTable], Array] = RawTable.noise
    # Options that repeat the shape, which is not the same for the kernel and for the tables.
    shaped: Callable[[Shape], Mapping[str, Any]] = lambda shape: {}
    copies: tuple[int, int] = (0, 0)  # of the first tensor that torch holds unasked, forward and backward
    row_bytes: Callable[[Mapping[str, Any]], int] = lambda options: 0  # of its statistics of each row
    # How many elements a row has, given the shape and the options. Known faults ask.
    width: Callable[[Shape, Mapping[str, Any]], int] = lambda shape, options: shape[-1]
    # Whether the gradients still say something if the input is also the upstream gradient.
    shares: Callable[[HugeRecipe], bool] = lambda recipe: False
    reference: str = ""  # which of torch's kernels, if not the first


def plan_of(operator: Operator) -> HugePlan:
    if not isinstance(operator.sampling.huge, HugePlan):
        raise BadValue(f"{operator.name} has no huge cases")
    return operator.sampling.huge


def rows_of(width: int, elements: int) -> Shape:
    return -(-elements // width), width


@dataclass(frozen=True, eq=False, kw_only=True)
class HugeCase(Case):
    """`tensors` holds tables, and `expected` gives the tables of the huge tensors' results."""

    source: HugeRecipe
    lines: Lines

    @property
    def first(self) -> str:
        return next(iter(self.tensors))

    @property
    def arguments(self) -> dict[str, Any]:
        """The options as the kernel gets them."""
        return self.options | dict(plan_of(self.operator).shaped(self.source.shape))

    def arithmetic(self, contract: Contract) -> Arithmetic:
        lengths = tuple((line.classes, line.length) for line in self.lines.values())
        return replace(super().arithmetic(contract), lengths=lengths)

    def expected(
        self, contract: Contract, planned: Graph | None = None, **reading: Any
    ) -> dict[str, Bounded]:
        return counted(super().expected(contract, planned, **reading), self.lines)

    def full(self, table: Shape) -> Shape:
        return tuple(line.length for line in self.lines.of_table(table))

    def strides(self, name: str) -> Shape:
        layout = self.source.layout if name == self.first else "contiguous"
        return place(layout, self.full(self.tensors[name].shape)).strides

    def contents(self, name: str) -> Array:
        """The table of what the kernel reads: an index names a position there, and not a class."""
        if (table := self.tensors[name]).dtype != np.int64:
            return table
        return np.where(table < 0, table, self.lines[self.source.shape[-1]].firsts[np.maximum(table, 0)])

    def written(self, name: str, device: torch.device) -> torch.Tensor:
        """The huge tensor itself."""
        shape = self.full(self.tensors[name].shape)
        return sweeps.written(self.contents(name), self.lines, shape, self.strides(name), device)


def build(operator: Operator, recipe: HugeRecipe) -> HugeCase:
    plan, lines = plan_of(operator), lines_for(recipe.shape, place(recipe.layout, recipe.shape).strides)
    small = lines.table_shape(recipe.shape)
    options = {**operator.defaults, **recipe.options, **plan.shaped(small)}
    raw = RawTable(recipe, options, lines, operator.required[0], recipe.shape)

    def dtype_of(name: str) -> str:
        return recipe.dtypes.get(base_name(name), recipe.dtypes[""])

    def stored(values: Array, dtype: str) -> Array:
        if values.dtype == np.int64:
            return values
        return np.array(FORMATS[dtype].round(values), dtypes.NUMPY[dtype], order="C")

    every, passed = plan.tables(raw), (*operator.required, *recipe.optional)
    chosen = flattened({name: every.get(name) for name in operator.tensors if name in passed})
    tables = {name: stored(values, dtype_of(name)) for name, values in chosen.items()}
    case = HugeCase(operator, tables, options, dtype_of("output"), source=recipe, lines=lines)
    case.placements[case.first] = place(recipe.layout, small)
    if recipe.upstream != "none":
        shape = case.full(case.expected(STANDARD)["output"].shape)
        tables[UPSTREAM] = stored(plan.upstream(raw.beside(UPSTREAM, shape)), case.output_dtype)
    if recipe.upstream == "shared":
        tables[case.first] = tables[UPSTREAM]
    return replace(case, operator=replace(operator, facts=lambda _: _true_sizes(case)))


def _true_sizes(case: HugeCase) -> dict[str, Any]:
    """Known faults name sizes, so the facts that they read must be those of the huge tensors."""
    width, own = plan_of(case.operator).width(case.source.shape, case.options), case.operator.facts
    facts = {key: case.full((x,))[0] if type(x) is int else x for key, x in own(case).items()}
    for name, table in reversed(case.tensors.items()):
        shape = case.full(table.shape)
        true = {"elements": math.prod(shape), **{f"size{axis}": size for axis, size in enumerate(shape)}}
        if shape == case.source.shape:
            true |= {"width": width, "rows": math.prod(shape) // width}
        facts |= {f"{base_name(name)}.{key}": value for key, value in true.items()}
    return facts
