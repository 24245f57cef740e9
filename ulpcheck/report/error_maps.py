"""Where in an output the errors lie, as a small grid of plain numbers that a report can keep."""

import math
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np

from ulpcheck.errors import BadValue
from ulpcheck.oracles.engine.numbers import screen_for
from ulpcheck.oracles.engine.regions import Region, cut
from ulpcheck.oracles.engine.tiling import Evaluation
from ulpcheck.oracles.formats import Array
from ulpcheck.props.records.schema import is_count
from ulpcheck.props.verdicts.judge import Judgement
from ulpcheck.props.verdicts.scores import measure

MOST_ROWS, MOST_COLUMNS, MOST_MAPS = 16, 64, 4
NO_BOUND = -1.0


@dataclass(frozen=True)
class ErrorMap:
    """An output folded into a matrix, and cut into cells. A cell holds its elements' worst error / bound."""

    output: str
    shape: list[int]
    cells: list[list[float]]

    @property
    def axis(self) -> int:
        """The axis that runs along the columns: the last that is longer than 1."""
        return max((axis for axis, size in enumerate(self.shape) if size > 1), default=0)

    @property
    def folded(self) -> tuple[int, int]:
        return math.prod(self.shape[: self.axis]), math.prod(self.shape[self.axis :])

    @staticmethod
    def from_json(data: Mapping[str, Any]) -> "ErrorMap":
        found = ErrorMap(str(data["output"]), data["shape"], [list(map(float, row)) for row in data["cells"]])
        is_shape = all(map(is_count, found.shape)) and 0 < math.prod(found.shape) < 2**63
        if not is_shape or np.shape(found.cells) != _grid(found.folded):
            raise BadValue("the cells do not fit the shape")
        return found


def error_maps(judgement: Judgement) -> list[ErrorMap]:
    """Of the outputs that are wrong, or if none is, of any. The worst come first."""
    scores = {name: score for name, score in judgement.scores.items() if score.elements}
    names = [name for name, score in scores.items() if score.is_wrong] or list(scores)
    names = sorted(names, key=lambda name: -scores[name].ratio)[:MOST_MAPS]
    if not names:
        return []
    expected = judgement.formulas()
    formulas = [expected[name] for name in names]
    maps = [ErrorMap(name, list(map(int, expected[name].shape)), []) for name in names]
    grids = [np.full(_grid(each.folded), NO_BOUND) for each in maps]

    evaluation = Evaluation(screen_for(formulas[0].arithmetic), [formula.node for formula in formulas])
    for position, region, ball in evaluation.pieces():
        got = cut(judgement.outcome.outputs[names[position]], region)
        with np.errstate(all="ignore"):
            _, bound, ratio = measure(got, ball, formulas[position].arithmetic)
            ratio = np.where(np.isinf(bound), NO_BOUND, ratio).astype(np.float64)
        np.maximum.at(grids[position].reshape(-1), _cells(maps[position], region), ratio.reshape(-1))

    for each, grid in zip(maps, grids, strict=True):
        most = math.inf if scores[each.output].failing else 1.0  # mpmath has the last word on close calls
        each.cells.extend([_shortened(min(cell, most)) for cell in row] for row in grid.tolist())
    return maps


def edges(length: int, cells: int) -> list[int]:
    """The first index in each cell, and then `length`."""
    return [-(-cell * length // cells) for cell in range(cells + 1)]


def _grid(folded: tuple[int, int]) -> tuple[int, int]:
    return min(folded[0], MOST_ROWS), min(folded[1], MOST_COLUMNS)


def _cells(of: ErrorMap, region: Region) -> Array:
    """The cell of each element of `region`, both counted in row-major order."""
    flat = np.zeros((), np.int64)
    for size, span in zip(of.shape, region, strict=True):
        flat = flat[..., None] * size + np.arange(*span)
    (rows, columns), (down, across) = of.folded, _grid(of.folded)
    row, column = np.divmod(flat.reshape(-1), columns)
    return np.asarray(row * down // rows * across + column * across // columns)


def _shortened(ratio: float) -> float:
    """Three digits, on the same side of 1."""
    return max(float(f"{ratio:.3g}"), 1.01 if ratio > 1 else NO_BOUND)
