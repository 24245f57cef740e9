"""A huge case: tables that the ordinary judge can read, and what they stand for."""

import math
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np
import torch

from ulpcheck.oracles.arithmetic import Arithmetic
from ulpcheck.oracles.bounded import Bounded
from ulpcheck.oracles.contracts import STANDARD, Contract
from ulpcheck.oracles.formats import FORMATS, Array, Shape
from ulpcheck.props import operators
from ulpcheck.props.cases import dtypes
from ulpcheck.props.cases.case import GRADIENT, Case
from ulpcheck.props.cases.layouts import place
from ulpcheck.props.cases.operator import Operator, base_name
from ulpcheck.props.cases.values import Stream
from ulpcheck.props.huge import families, sweeps
from ulpcheck.props.huge.counting import Counter
from ulpcheck.props.huge.families import Part, Recipe, Sketch
from ulpcheck.props.huge.periods import Line, Lines, line_of, lines_for, table_shape

UPSTREAM = GRADIENT + "output"


@dataclass(frozen=True, eq=False, kw_only=True)
class HugeCase(Case):
    """`tensors` holds tables, and `expected` gives the tables of the huge tensors' results."""

    source: Recipe
    lines: Lines
    indexes: Mapping[str, int] = field(default_factory=dict)

    @property
    def first(self) -> str:
        return next(name for name in self.tensors if base_name(name) == self.operator.required[0])

    @property
    def arguments(self) -> dict[str, Any]:
        """The options as the kernel gets them."""
        return self.options | dict(families.find(self.source.operator).shaped(self.source.shape))

    def arithmetic(self, contract: Contract) -> Arithmetic:
        lengths = tuple((line.classes, line.length) for line in self.lines.values())
        return replace(super().arithmetic(contract), lengths=lengths)

    def expected(self, contract: Contract) -> dict[str, Bounded]:
        counter = Counter(self.lines)
        return {name: Bounded(counter(each.node)) for name, each in super().expected(contract).items()}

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


def build(recipe: Recipe) -> HugeCase:
    operator, family = operators.find(recipe.operator), families.find(recipe.operator)
    parts = {
        name: part
        for name, part in family.parts(recipe.shape).items()
        if base_name(name) in operator.tensors and base_name(name) in (*operator.required, *recipe.optional)
    }
    short = [size for part in parts.values() for size in part.shape]
    lines = lines_for(recipe.shape, place(recipe.layout, recipe.shape).strides, short)
    small = table_shape(lines, recipe.shape)
    options = {name: each.default for name, each in operator.options.items()}
    options |= {**recipe.options, **family.shaped(small)}
    tables: dict[str, Array] = {}

    def add(name: str, part: Part, dtype: str) -> None:
        values = part.fill(Sketch(recipe, options, part.shape, lines, Stream(recipe.seed, name), tables))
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
        add(UPSTREAM, Part(shape, family.upstream), case.output_dtype)
        case.tensors[UPSTREAM] = tables[UPSTREAM]
    if recipe.upstream == "shared":
        case.tensors[case.first] = tables[UPSTREAM]
    return replace(case, operator=_with_true_sizes(case))


def _with_true_sizes(case: HugeCase) -> Operator:
    """Known faults name sizes, so the facts that they read must be those of the huge tensors."""
    recipe = case.source
    width = families.find(recipe.operator).width(recipe.shape, case.options)
    shapes = {name: case.full(table.shape) for name, table in case.tensors.items()}
    sizes: dict[str, Any] = {}
    for name, shape in reversed(shapes.items()):
        true = {"elements": math.prod(shape), **{f"size{axis}": size for axis, size in enumerate(shape)}}
        if shape == recipe.shape:
            true |= {"width": width, "rows": math.prod(shape) // width}
        sizes |= {f"{base_name(name)}.{key}": value for key, value in true.items()}
    lengths = {line.classes: line.length for line in case.lines.values()}

    def facts(_: Case) -> dict[str, Any]:
        own = case.operator.facts(case).items()
        return sizes | {key: lengths.get(each, each) if type(each) is int else each for key, each in own}

    return replace(case.operator, facts=facts)
