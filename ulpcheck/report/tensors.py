"""A judgement's arguments, results, exact values and bounds, as torch tensors."""

from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch

from ulpcheck.errors import BadValue
from ulpcheck.oracles.engine.regions import Region, cut
from ulpcheck.oracles.formats import Array
from ulpcheck.props.cases import dtypes
from ulpcheck.props.cases.case import Case
from ulpcheck.props.cases.operator import grouped
from ulpcheck.props.kernel import devices
from ulpcheck.props.kernel.guards import Buffer
from ulpcheck.props.subnormals import keeping_subnormals
from ulpcheck.props.verdicts.judge import Judgement
from ulpcheck.props.verdicts.message import headline
from ulpcheck.props.verdicts.scores import Score, Tile, tiles


class Compared(NamedTuple):
    """One result, in tensors of its shape on the CPU."""

    got: torch.Tensor  # as the kernel gave it, but for integers, which are in float64
    exact: torch.Tensor  # in float64
    bound: torch.Tensor  # on |got - exact|, in float64; infinite where the element was held to none


def pieces(judgement: Judgement, names: Sequence[str]) -> Iterator[tuple[str, Region, Tile]]:
    """A judgement keeps only scores, so those results are measured again. Excused elements get no bound."""
    every = judgement.formulas()
    for name, region, tile in tiles({name: every[name] for name in names}, judgement.outcome.outputs):
        if (excused := judgement.scores.get(name, Score()).excused) is not None:
            tile = tile._replace(bound=np.where(cut(excused, region), np.inf, tile.bound))
        yield name, region, tile


@keeping_subnormals()
def compared(judgement: Judgement, name: str) -> Compared:
    if not judgement.scores:
        raise BadValue(f"no result of this case was compared: {headline(judgement)}")
    if name not in judgement.scores:
        raise BadValue(f"{name!r} is not among the results that were compared: {', '.join(judgement.scores)}")
    got = np.array(judgement.outcome.outputs[name], order="C")
    return Compared(*map(dtypes.to_torch, (got, *exact_and_bound(judgement, name))))


def exact_and_bound(judgement: Judgement, name: str) -> tuple[Array, Array]:
    shape = judgement.outcome.outputs[name].shape
    exact, bound = np.empty(shape), np.empty(shape)
    for _, region, tile in pieces(judgement, [name]) if exact.size else ():
        box = tuple(slice(*span) for span in region)
        exact[box], bound[box] = tile.ball.numbers.lower(tile.ball.value), tile.bound
    return exact, bound


def arguments(case: Case, device: str) -> dict[str, Any]:
    """Copies of the tensors, laid out as the kernel had them, and then the options."""
    place = devices.available(device)
    tensors = {name: Buffer(x, case.placement(name), place).tensor for name, x in case.tensors.items()}
    for name, dtype in case.operator.call.integers.items() if case.operator.call else ():
        tensors[name] = tensors[name].to(getattr(torch, dtype))
    return grouped(tensors) | case.options
