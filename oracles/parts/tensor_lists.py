"""Elementwise formulas over lists of tensors, at a cost that follows the elements and not the tensors."""

import math
from collections.abc import Callable, Iterator, Mapping, Sequence

import numpy as np

from ulpcheck.errors import BadValue
from ulpcheck.oracles.bounded import Bounded
from ulpcheck.oracles.engine.graph import Leaf
from ulpcheck.oracles.engine.views import Piece
from ulpcheck.oracles.formats import FLOATS, Format, Shape

# Small tensors are joined up to this many elements, which mpmath can still afford when it wants one of them.
BATCH = 1024


def elementwise(
    formula: Callable[..., Mapping[str, Bounded]], lists: Mapping[str, Sequence[Bounded]]
) -> dict[str, list[Bounded]]:
    """`formula` on the tensors at each position of `lists`, which are a kernel's inputs. No gradients."""
    _check_alike(lists)
    results: dict[str, list[Bounded]] = {}
    for batch in _batches([dict(zip(lists, row, strict=True)) for row in zip(*lists.values(), strict=True)]):
        if len(batch) == 1:
            pieces = {name: [result] for name, result in formula(**batch[0]).items()}
        else:
            joined = formula(**{name: _joined([row[name] for row in batch]) for name in lists})
            shapes = [next(iter(row.values())).shape for row in batch]
            pieces = {name: _split(result, shapes) for name, result in joined.items()}
        for name, each in pieces.items():
            results.setdefault(name, []).extend(each)
    return results


def format_of(tensor: Bounded) -> Format:
    """The format that a kernel's input is stored in."""
    return FLOATS[_leaf(tensor).dtype.name]


def _leaf(tensor: Bounded) -> Leaf:
    assert tensor.leaf is not None
    return tensor.leaf


def _check_alike(lists: Mapping[str, Sequence[Bounded]]) -> None:
    (first, models), *others = lists.items()
    for name, tensors in others:
        if len(tensors) != len(models):
            raise BadValue(f"{name} has {len(tensors)} tensor(s), but {first} has {len(models)}")
        for index, (tensor, model) in enumerate(zip(tensors, models, strict=True)):
            if tensor.shape != model.shape:
                raise BadValue(
                    f"{name}[{index}] has shape {tensor.shape}, but {first}[{index}] has {model.shape}"
                )


def _batches(rows: Sequence[dict[str, Bounded]]) -> Iterator[list[dict[str, Bounded]]]:
    """Runs of neighbours that have the same dtypes and fit in a batch."""
    batch: list[dict[str, Bounded]] = []
    held, held_dtypes = 0, None
    for row in rows:
        size, dtypes = math.prod(next(iter(row.values())).shape), [_leaf(each).dtype for each in row.values()]
        if batch and (held + size > BATCH or dtypes != held_dtypes):
            yield batch
            batch, held = [], 0
        batch.append(row)
        held, held_dtypes = held + size, dtypes
    yield batch


def _joined(tensors: Sequence[Bounded]) -> Bounded:
    return Bounded.stored(
        np.concatenate([_leaf(each).array.ravel() for each in tensors]), tensors[0].arithmetic
    )


def _split(joined: Bounded, shapes: Sequence[Shape]) -> list[Bounded]:
    starts = np.cumsum([0, *map(math.prod, shapes)]).tolist()
    return [Bounded(Piece(joined.node, start, shape)) for start, shape in zip(starts, shapes, strict=False)]
