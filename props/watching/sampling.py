"""Judging a part of a call's results: a few boxes of each, from only what those depend on."""

import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from ulpcheck.oracles.bounded import Bounded
from ulpcheck.oracles.contracts import Contract
from ulpcheck.oracles.engine.plans import operations, planned
from ulpcheck.oracles.engine.regions import Region, cut, volume, whole
from ulpcheck.oracles.formats import Array, Shape
from ulpcheck.oracles.functions import concatenate
from ulpcheck.props.cases.case import Case, Graph
from ulpcheck.props.kernel.outcome import Outcome
from ulpcheck.props.verdicts.judge import LEAST_ELEMENTS

# A multiply-add of a matrix product costs about this share of any other step's element.
_IN_A_PRODUCT = 1 / 64
# A result whose least box takes so many times the allowance, as the key's gradient of a long attention does,
# is judged only in the first call of those shapes. A call's cheapest result always is.
_COSTLY = 64
_GOLDEN = 0.6180339887498949
_BOXES = 3  # the first along every axis, the last, and one that moves from call to call

Position = tuple[int, ...]
Suspects = Mapping[str, Position]  # by the name of their result


@dataclass(frozen=True, eq=False)
class SampledCase(Case):
    """A case whose results are cut to their `boxes`, joined along the first axis. Others are left out."""

    boxes: dict[str, list[Region]] = field(default_factory=dict)
    has_nonfinite: bool = False  # it has masks, which is known without a scan
    _formulas: dict[Any, dict[str, Bounded]] = field(default_factory=dict, init=False)
    has_nonfinite_gradients = has_reference = False

    def whole(self, contract: Contract, **reading: Any) -> dict[str, Bounded]:
        if (key := (contract, *reading.items())) not in self._formulas:
            self._formulas[key] = super().expected(contract, **reading)
        return self._formulas[key]

    def expected(
        self, contract: Contract, planned: Graph | None = None, **reading: Any
    ) -> dict[str, Bounded]:
        formulas = self.whole(contract, **reading)
        return {name: self.cut(name, formulas[name], concatenate) for name in self.boxes}

    def cut(self, name: str, result: Any, join: Callable[..., Any]) -> Any:
        pieces = [result[tuple(slice(*span) for span in box)] for box in self.boxes[name]]
        return join(pieces, 0) if pieces[1:] else pieces[0]


@dataclass
class Sampler:
    """A result's boxes have up to `elements` in all, and fewer if they would take more than `operations`."""

    elements: int
    operations: int
    _extents: dict[Any, tuple[Shape, float]] = field(default_factory=dict)

    def part(
        self, case: Case, outcome: Outcome, contract: Contract, number: int, masks: bool, suspects: Suspects
    ) -> tuple[SampledCase, Outcome]:
        """One box moves with `number`. A result's suspect element gets another, whatever that costs."""
        fields, outputs = (case.tensors, case.options, case.output_dtype, case.placements), outcome.outputs
        part = SampledCase(case.operator.judged_with(invariants=None), *fields, has_nonfinite=masks)
        formulas, shapes = part.whole(contract), tuple(each.shape for each in case.tensors.values())
        if misshapen := {n: x for n, x in outputs.items() if x.shape != formulas[n].shape}:
            part.boxes.update({name: [whole(formulas[name].shape)] for name in misshapen})
            return part, Outcome(misshapen)
        keys = {name: (case.operator.name, name, got.shape, shapes) for name, got in outputs.items()}
        new = {key: self._extent(formulas[name]) for name, key in keys.items() if key not in self._extents}
        self._extents |= new
        affordable = max(_COSTLY * self.operations, min(self._extents[key][1] for key in keys.values()))
        for name, key in keys.items():
            extent, cost = self._extents[key]
            if key in new or cost <= affordable or name in suspects:
                part.boxes[name] = _placed(extent, outputs[name], number, suspects.get(name))
        taken = {name: np.asarray(part.cut(name, outputs[name], np.concatenate)) for name in part.boxes}
        return part, Outcome(taken, device=outcome.device)

    def _extent(self, formula: Bounded) -> tuple[Shape, float]:
        """Of one box, with the cost of them all."""
        extent = list(formula.shape)
        if math.prod(extent) <= self.elements:
            cost = _cost(formula, extent)
            if cost <= self.operations or math.prod(extent) < 2 * LEAST_ELEMENTS:
                return formula.shape, cost
        while _BOXES * math.prod(extent) > self.elements:  # rows stay longer than columns, as in memory
            axis = max(range(len(extent)), key=lambda at: extent[at] / (8 if at == len(extent) - 1 else 1))
            extent[axis] = (extent[axis] + 1) // 2
        cost = _cost(formula, extent)
        while _BOXES * cost > self.operations and math.prod(extent) >= LEAST_ELEMENTS:
            halved = [[*extent[:at], (n + 1) // 2, *extent[at + 1 :]] for at, n in enumerate(extent) if n > 1]
            least, smaller = min((_cost(formula, each), each) for each in halved)
            if least > 0.9 * cost:
                break
            cost, extent = least, smaller
        return tuple(extent), _BOXES * cost


def _cost(formula: Bounded, extent: list[int]) -> float:
    needs = planned([(formula.node, tuple((0, size) for size in extent))], lambda _, box: not volume(box))
    return sum(
        volume(box) + operations(node, box) * _IN_A_PRODUCT for node, box in needs if node.origin is node
    )


def _placed(extent: Shape, got: Array, number: int, suspect: Position | None) -> list[Region]:
    def around(position: Any) -> Region:
        ends = zip(position, got.shape, extent, strict=True)
        starts = (max(min(int(at) - n // 2, size - n), 0) for at, size, n in ends)
        return tuple((start, start + size) for start, size in zip(starts, extent, strict=True))

    moving = around([(number + axis) * _GOLDEN % 1 * size for axis, size in enumerate(got.shape)])
    if got.size and not cut(got, moving).any():  # as in most rows of an embedding's gradient
        moving = around(np.unravel_index(np.argmax(got.view(f"i{got.itemsize}") != 0), got.shape))
    boxes = [around([0] * got.ndim), moving, around(got.shape)]
    return list(dict.fromkeys([*boxes, around(suspect)] if suspect else boxes))
