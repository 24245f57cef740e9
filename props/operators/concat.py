"""concat: a list of tensors joined along one axis."""

import torch

from ulpcheck.oracles.bounded import Bounded
from ulpcheck.oracles.functions import concatenate
from ulpcheck.props.cases.operator import INTEGER, Option, Reference, Sampling, Tensor
from ulpcheck.props.cases.plan import Plan, Scenario
from ulpcheck.props.cases.sizes import Axis
from ulpcheck.props.operators.shared import operator_for, signed

# Kernels copy a fixed number of tensors in each launch, so some lists are one longer than such a number.
_COUNTS = (1, *[2, 3] * 6, 4, 5, 6, 7, 8, 9, 10, 17, 33)
_LONGEST = 129


def concat(tensors: list[Bounded], dim: int = -1) -> Bounded:
    return concatenate(tensors, dim)


def _plan(plan: Plan) -> None:
    rank = plan.rank("tensors", [1, 2, 2, 3, 4, 4, 5])
    dim = plan.option("dim", [-1, *range(rank), *range(-rank, -1)])
    plan.require(-rank <= dim < rank, f"dim={dim} does not fit rank {rank}")
    count = plan.choose("count", [*_COUNTS, _LONGEST])
    axes = [Axis(f"rows {axis}", "rows") for axis in range(rank - 1)] + [Axis("width", "width")]
    shape = list(plan.shapes({"tensors": axes}, [[count, *axes]])["tensors"])

    # The first tensor is the longest. The others' lengths come round again after four.
    longest, pin = shape[dim], plan.space.pins.get("tensors", [None] * rank)[dim]
    lengths = [1, longest, longest, longest - 1, longest // 2, 8, 16, 0]
    lengths = [each for each in lengths if 0 <= each <= longest and (pin is None or each in pin)]
    for index in range(count):
        shape[dim] = plan.choose(f"length {index % 4}", lengths) if index else longest
        plan.tensor(f"tensors[{index}]", tuple(shape))


_CORNERS = (
    *(Scenario(5, 3, prefer={"count": count}) for count in (9, _LONGEST)),
    # Vectors divide the whole, and not its parts.
    Scenario(6, 3, prefer={"dim": -1, "count": 2, "length 1": 6}),
    # Parts that are all alike have a fast path, and these nearly are.
    Scenario(6, 3, prefer={"dim": -1, "count": 3, "length 1": 3, "length 2": 6}),
    *(
        Scenario(12, 6, layout=layout, prefer={"rank": 4, "dim": 1, "count": 3, "layout tensors": first})
        for first, layout in [("contiguous", "channels_last"), ("channels_last", "contiguous")]
    ),
)
_ARGUMENTS = (Tensor("tensors", many=True, masks=True), Option("dim", INTEGER))
_TORCH = Reference(signed(torch.cat, concat), aliases=(torch.cat, torch.concat, torch.concatenate))

OPERATORS = (operator_for(concat, _ARGUMENTS, Sampling(_plan, _CORNERS, breadth=6), references=(_TORCH,)),)
