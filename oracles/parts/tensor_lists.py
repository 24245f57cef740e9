"""Elementwise formulas over lists of tensors, at a cost that follows the elements and not the tensors."""

from collections import Counter, defaultdict
from collections.abc import Callable, Hashable, Mapping, Sequence
from itertools import accumulate

import numpy as np

from ulpcheck.errors import BadValue
from ulpcheck.oracles.bounded import Bounded
from ulpcheck.oracles.engine.views import Piece
from ulpcheck.oracles.formats import Array

# Smaller tensors are joined up to about this many elements, which mpmath can afford when it wants one.
BATCH = 1024


def elementwise(
    formula: Callable[..., Mapping[str, Bounded]],
    settings: Sequence[Hashable],
    lists: Mapping[str, Sequence[Bounded]],
) -> dict[str, list[Bounded]]:
    """`formula(setting, tensors by name)` at each position of `lists`, which are inputs. No gradients."""
    (first, models), *others = lists.items()
    for name, tensors in others:
        if len(tensors) != len(models):
            raise BadValue(f"{name} has {len(tensors)} tensor(s), but {first} has {len(models)}")
        for at, (tensor, model) in enumerate(zip(tensors, models, strict=True)):
            if tensor.shape != model.shape:
                raise BadValue(f"{name}[{at}] has shape {tensor.shape}, but {first}[{at}] has {model.shape}")

    sizes, filled = [stored_array(each).size for each in models], Counter[Hashable]()
    batches = defaultdict[Hashable, list[int]](list)
    for at, size in enumerate(sizes):
        kind = settings[at], *(stored_array(tensors[at]).dtype for tensors in lists.values())
        filled[kind] += size if size < BATCH else 0
        batches[(kind, filled[kind] // BATCH) if size < BATCH else at].append(at)

    results = defaultdict[str, list[Bounded]](lambda: list(models))
    for batch in batches.values():
        given = {name: _joined([tensors[at] for at in batch]) for name, tensors in lists.items()}
        for name, x in formula(settings[batch[0]], given).items():
            for at, start in zip(batch, accumulate((sizes[at] for at in batch), initial=0), strict=False):
                results[name][at] = Bounded(Piece(x.node, start, models[at].shape)) if batch[1:] else x
    return dict(results)


def stored_array(tensor: Bounded) -> Array:
    assert tensor.leaf is not None
    return tensor.leaf.array


def _joined(tensors: Sequence[Bounded]) -> Bounded:
    if len(tensors) == 1:
        return tensors[0]
    return Bounded.stored(np.concatenate([stored_array(x).ravel() for x in tensors]), tensors[0].arithmetic)
