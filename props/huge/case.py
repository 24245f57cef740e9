"""A huge case: how an operator describes one, and the tables that stand for its tensors.

Stored tokens depend on the tables, so their values come from a Stream by correctly rounded operations alone.
"""

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

import numpy as np
import torch

from ulpcheck.errors import BadValue
from ulpcheck.oracles.arithmetic import Arithmetic
from ulpcheck.oracles.bounded import Bounded
from ulpcheck.oracles.contracts import STANDARD, Contract
from ulpcheck.oracles.formats import FORMATS, Array, Shape
from ulpcheck.props.cases import dtypes
from ulpcheck.props.cases.case import GRADIENT, Case, Graph
from ulpcheck.props.cases.layouts import place
from ulpcheck.props.cases.operator import Diagnosing, Operator, Sampling, base_name
from ulpcheck.props.cases.values import Stream
from ulpcheck.props.huge import sweeps
from ulpcheck.props.huge.counting import Counter
from ulpcheck.props.huge.periods import Line, Lines, line_of, lines_for, table_shape

UPSTREAM = GRADIENT + "output"
# Past this many terms, a sum in any order may be off by 2**-8, and only needles keep its bound narrow.
LONG_SUM = 2**16
CLASS_COUNTS = {"classes": (8192, 52100), "more classes": (20480, 50000)}


@dataclass(frozen=True)
class HugeRecipe:
    """All that a huge case is rebuilt from. `options` holds those that were chosen, and not the defaults."""

    operator: str
    shape: Shape  # the first tensor's
    dtypes: Mapping[str, str]  # by argument; "" is that of the rest
    layout: str = "contiguous"
    options: Mapping[str, Any] = field(default_factory=dict)
    optional: tuple[str, ...] = ()  # the optional tensors that are passed
    upstream: str = "none"  # "own"; or "shared", where one buffer is both the input and the upstream gradient
    seed: int = 0


@dataclass(frozen=True)
class RawTable:
    """What a table is filled from. `shape` is the huge tensor's, and `built` has the tables before it."""

    recipe: HugeRecipe
    options: Mapping[str, Any]
    shape: Shape
    lines: Lines
    stream: Stream
    built: Mapping[str, Array]

    def noise(self) -> Array:
        return self.stream.normal(*table_shape(self.lines, self.shape))

    def line(self, axis: int) -> Line:
        return line_of(self.lines, self.shape[axis])

    def needles(self, axis: int, last: float, others: float, rest: float = 0.0) -> Array:
        """`last` at the end of `axis`, `others` at its other marks, and `rest` elsewhere. It broadcasts."""
        line = self.line(axis)
        values = np.where(np.arange(line.classes) < line.period, rest, others)
        values[-1] = last
        return values.reshape(-1, *[1] * (len(self.shape) - axis % len(self.shape) - 1))

    def longest(self, axes: Sequence[int]) -> int:
        return max(axes, key=lambda axis: self.shape[axis])


class TablePlan(NamedTuple):
    shape: Shape
    fill: Callable[[RawTable], Array]
    indexes: int = 0  # for integers: the length of the axis whose classes they name, where not negative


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

    shapes: Callable[[int], Mapping[str, Shape]]  # by name, given a number of elements to reach
    variants: Callable[[Shape], Sequence[Variant]]  # raises ValueError for a shape that it cannot use
    parts: Callable[[Shape], Mapping[str, TablePlan]]
    upstream: Callable[[RawTable], Array] = RawTable.noise
    # Options that repeat the shape, which is not the same for the kernel and for the tables.
    shaped: Callable[[Shape], Mapping[str, Any]] = lambda shape: {}
    # What torch holds beside arguments and results, forward and backward, in sizes of the first tensor.
    scratch: Callable[[HugeRecipe], tuple[float, float]] = lambda recipe: (0, 0)
    # How many elements are reduced together, given the shape and the options. Known faults ask.
    width: Callable[[Shape, Mapping[str, Any]], int] = lambda shape, options: shape[-1]
    # Whether the gradients still say something if the input is also the upstream gradient.
    shares: Callable[[HugeRecipe], bool] = lambda recipe: False
    reference: str = ""  # which of torch's kernels, if not the first


@dataclass(frozen=True, kw_only=True)
class HugeSampling(Sampling):
    """That of an operator which has huge cases too."""

    huge: HugePlan


def plan_of(operator: Operator) -> HugePlan:
    if not isinstance(operator.sampling, HugeSampling):
        raise BadValue(f"{operator.name} has no huge cases")
    return operator.sampling.huge


def rows_of(width: int, elements: int) -> Shape:
    return -(-elements // width), width


def layouts(shape: Shape) -> list[str]:
    """torch copies a permuted tensor, which leaves no room for the largest shapes."""
    return ["contiguous", "permuted"][
        : 1 + (sum(size > 1 for size in shape) > 1 and math.prod(shape) < 2**31)
    ]


def summands(raw: RawTable, axis: int) -> Array:
    """Terms of a sum along `axis`, with needles that together weigh about as much as all the others.

    So a lost needle shows, and so does an accumulator that stalls. The total stays within float16's range.
    """
    length = raw.shape[axis]
    scale = math.ldexp(1, min(LONG_SUM.bit_length() - length.bit_length(), 0))
    needle, noise = max(length / 32, 4), raw.noise()
    return np.asarray(scale * (noise + raw.needles(axis, needle, needle / 4) * (1 + noise / 8)))


@dataclass(frozen=True, eq=False, kw_only=True)
class HugeCase(Case):
    """`tensors` holds tables, and `expected` gives the tables of the huge tensors' results."""

    source: HugeRecipe
    lines: Lines
    indexes: Mapping[str, int] = field(default_factory=dict)

    @property
    def first(self) -> str:
        return next(name for name in self.tensors if base_name(name) == self.operator.required[0])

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
        counter, formulas = Counter(self.lines), super().expected(contract, planned, **reading)
        return {name: Bounded(counter(each.node)) for name, each in formulas.items()}

    def lines_of(self, table: Shape) -> list[Line]:
        by_size = {line.classes: line for line in self.lines.values()}
        return [by_size.get(size) or Line(size, size) for size in table]

    def full(self, table: Shape) -> Shape:
        return tuple(line.length for line in self.lines_of(table))

    def strides(self, name: str) -> Shape:
        layout = self.source.layout if name == self.first else "contiguous"
        return place(layout, self.full(self.tensors[name].shape)).strides

    def contents(self, name: str) -> Array:
        """The table of what the kernel reads: an index names a position there, and not a class."""
        table = self.tensors[name]
        if name not in self.indexes:
            return table
        return np.where(
            table < 0, table, line_of(self.lines, self.indexes[name]).firsts[np.maximum(table, 0)]
        )

    def written(self, name: str, device: torch.device) -> torch.Tensor:
        """The huge tensor itself."""
        shape = self.full(self.tensors[name].shape)
        return sweeps.written(self.contents(name), self.lines, shape, self.strides(name), device)

    def miniature(self) -> Case:
        """The tables as tensors in their own right."""
        return Case(self.operator, self.tensors, self.options, self.output_dtype, self.placements)


def build(operator: Operator, recipe: HugeRecipe) -> HugeCase:
    plan = plan_of(operator)
    parts = {
        name: part
        for name, part in plan.parts(recipe.shape).items()
        if base_name(name) in operator.tensors and base_name(name) in (*operator.required, *recipe.optional)
    }
    short = [size for part in parts.values() for size in part.shape]
    lines = lines_for(recipe.shape, place(recipe.layout, recipe.shape).strides, short)
    small = table_shape(lines, recipe.shape)
    options = {**operator.defaults, **recipe.options, **plan.shaped(small)}
    tables: dict[str, Array] = {}

    def add(name: str, part: TablePlan, dtype: str) -> None:
        values = part.fill(RawTable(recipe, options, part.shape, lines, Stream(recipe.seed, name), tables))
        rounded = FORMATS[dtype].round(values) if dtype in FORMATS else values
        tables[name] = np.array(rounded, dtypes.NUMPY[dtype], order="C")

    for name, part in parts.items():
        add(name, part, "int64" if part.indexes else recipe.dtypes.get(base_name(name), recipe.dtypes[""]))
    order = list(operator.tensors)
    case = HugeCase(
        operator,
        {name: tables[name] for name in sorted(tables, key=lambda name: order.index(base_name(name)))},
        options,
        recipe.dtypes.get("output", recipe.dtypes[""]),
        source=recipe,
        lines=lines,
        indexes={name: part.indexes for name, part in parts.items() if part.indexes},
    )
    case.placements[case.first] = place(recipe.layout, small)
    if recipe.upstream != "none":
        shape = case.full(case.expected(STANDARD)["output"].shape)
        add(UPSTREAM, TablePlan(shape, plan.upstream), case.output_dtype)
        case.tensors[UPSTREAM] = tables[UPSTREAM]
    if recipe.upstream == "shared":
        case.tensors[case.first] = tables[UPSTREAM]
    return replace(case, operator=_with_true_sizes(case))


def _with_true_sizes(case: HugeCase) -> Operator:
    """Known faults name sizes, so the facts that they read must be those of the huge tensors."""
    recipe = case.source
    width = plan_of(case.operator).width(recipe.shape, case.options)
    shapes = {name: case.full(table.shape) for name, table in case.tensors.items()}
    sizes: dict[str, Any] = {}
    for name, shape in reversed(shapes.items()):
        true = {"elements": math.prod(shape), **{f"size{axis}": size for axis, size in enumerate(shape)}}
        if shape == recipe.shape:
            true |= {"width": width, "rows": math.prod(shape) // width}
        sizes |= {f"{base_name(name)}.{key}": value for key, value in true.items()}
    lengths = {line.classes: line.length for line in case.lines.values()}

    def facts(_: Case) -> dict[str, Any]:
        own = case.operator.diagnosing.facts(case).items()
        return sizes | {key: lengths.get(each, each) if type(each) is int else each for key, each in own}

    return replace(case.operator, diagnosing=Diagnosing(facts))
