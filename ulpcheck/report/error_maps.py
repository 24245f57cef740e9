"""Where in an output the errors lie, as small grids of plain numbers that a report can keep."""

import math
from dataclasses import dataclass, field

import numpy as np

from ulpcheck.oracles.engine.regions import Region
from ulpcheck.oracles.formats import Array, Shape
from ulpcheck.props.records.schema import is_count
from ulpcheck.props.verdicts.judge import Judgement
from ulpcheck.report.tensors import pieces

MOST_ROWS, MOST_COLUMNS, MOST_OUTPUTS = 16, 64, 4
NO_BOUND = -1.0


@dataclass(frozen=True)
class ErrorMap:
    """An output as a matrix, cut into cells. A cell holds its elements' worst error / bound."""

    output: str
    shape: list[int]
    cells: list[list[float]]
    axes: list[int] = field(default_factory=list)  # the two that it shows, if the output has more

    @property
    def sides(self) -> tuple[list[int], list[int]]:
        """The axes that run down, and across. Only an older report has several down."""
        shown = self.axes or _long_axes(self.shape)
        return shown[:-1], shown[-1:]

    @property
    def lengths(self) -> tuple[int, int]:
        rows, columns = (math.prod(self.shape[axis] for axis in side) for side in self.sides)
        return rows, columns

    @property
    def grid(self) -> tuple[int, int]:
        """Rows that may be heads are kept apart for longer."""
        rows, columns = self.lengths
        return min(rows, MOST_COLUMNS if self.axes else MOST_ROWS), min(columns, MOST_COLUMNS)

    @property
    def fits_its_shape(self) -> bool:
        """One from a file may not."""
        is_shape = all(map(is_count, self.shape)) and 0 < math.prod(self.shape) < 2**63
        return is_shape and self.axes in [[], *_pairs(self.shape)] and np.shape(self.cells) == self.grid


def error_maps(judgement: Judgement) -> list[ErrorMap]:
    """Of the outputs that are wrong, or if none is, of any. The worst come first."""
    scores = {name: score for name, score in judgement.scores.items() if score.elements}
    names = [name for name, score in scores.items() if score.is_wrong] or list(scores)
    names = sorted(names, key=lambda name: -scores[name].ratio)[:MOST_OUTPUTS]
    if not names:
        return []
    shapes = {name: list(judgement.outcome.outputs[name].shape) for name in names}
    maps = [ErrorMap(name, shape, [], axes) for name, shape in shapes.items() for axes in _pairs(shape)]
    grids = [np.full(each.grid, NO_BOUND) for each in maps]

    for name, region, piece in pieces(judgement, names):
        with np.errstate(all="ignore"):
            ratio = np.where(np.isinf(piece.bound), NO_BOUND, piece.ratio).astype(np.float64)
        for each, grid in zip(maps, grids, strict=True):
            if each.output == name:
                _enter(grid, each, region, ratio)

    for each, grid in zip(maps, grids, strict=True):
        most = math.inf if scores[each.output].failing else 1.0  # mpmath has the last word on close calls
        each.cells.extend([_shortened(min(cell, most)) for cell in row] for row in grid.tolist())
    return maps


def edges(length: int, cells: int) -> list[int]:
    """The first index in each cell, and then `length`."""
    return [-(-cell * length // cells) for cell in range(cells + 1)]


def _long_axes(shape: Shape | list[int]) -> list[int]:
    return [axis for axis, size in enumerate(shape) if size > 1]


def _pairs(shape: list[int]) -> list[list[int]]:
    """The `axes` of an output's maps, so that each axis is in one: batch by head, and token by feature."""
    axes = _long_axes(shape)
    if len(axes) <= 2:
        return [[]]
    return [axes[start : start + 2] for start in range(0, len(axes) - 2, 2)] + [axes[-2:]]


def _enter(grid: Array, of: ErrorMap, region: Region, ratio: Array) -> None:
    """Raises the cells to the ratios of the elements in `region`."""
    down, across = of.sides
    others = tuple(axis for axis in range(ratio.ndim) if axis not in down + across)
    rows, columns = (
        np.arange(*region[side[0]]) * cells // length if side else np.zeros(1, int)
        for side, cells, length in zip(of.sides, of.grid, of.lengths, strict=True)
    )
    np.maximum.at(grid, np.ix_(rows, columns), ratio.max(others).reshape(len(rows), len(columns)))


def _shortened(ratio: float) -> float:
    """Three digits, on the same side of 1."""
    return max(float(f"{ratio:.3g}"), 1.01 if ratio > 1 else NO_BOUND)
