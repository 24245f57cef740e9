"""Finding the masks of a kernel's dropouts: by calling it again after the same seed, or from the user."""

import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np
import torch

from ulpcheck.errors import BadValue
from ulpcheck.oracles.formats import FLOATS, Array, Shape
from ulpcheck.props.cases import dtypes
from ulpcheck.props.cases.case import Case, TensorRecipe, build, repeated
from ulpcheck.props.cases.states import USUAL
from ulpcheck.props.cases.values import WELL_MIXED, Stream
from ulpcheck.props.kernel.guards import Buffer
from ulpcheck.props.kernel.outcome import Outcome, Problem
from ulpcheck.props.kernel.seeding import restoring_generators, seed_all
from ulpcheck.props.references.calling import Called
from ulpcheck.props.references.traced import traced_of
from ulpcheck.props.tracing.decisions import UNKNOWN, Dropout
from ulpcheck.props.verdicts.masks import mask_problems, repeats_needed
from ulpcheck.props.verdicts.ordinary import why_not_ordinary

Run = Callable[[Case], Outcome]
# From masks, or None to keep everything, to the reference's results and its dropouts.
Masked = Callable[[Sequence[Array] | None], tuple[dict[str, Array], list[Dropout]]]

REMEDY = (
    "pass masks=, a function of the kernel's arguments that gives each dropout's mask after the same seed"
)
# Kept and dropped must differ by so many roundings to be told apart.
_CLEAR = 16
# Some bits never show, as above a causal diagonal. The search ends after so many calls that found no more.
_FRUITLESS, _MOST_CALLS = 3, 40


def deciding_results(masked: Masked) -> list[str]:
    """For each dropout, a result of which each bit decides its own part and nothing else does; or ""."""
    kept, dropouts = masked(None)
    random = [(Stream(at).uniform(*each.shape) < 0.5) * 1.0 for at, each in enumerate(dropouts)]
    mixed, found = masked(random)[0], []
    for at, mask in enumerate(random):
        dropped = masked(_dropping(dropouts, at))[0]
        deciding = (
            name
            for name, each in kept.items()
            if (spread := _spread(mask, each.shape)) is not None
            and not np.array_equal(each, dropped[name], equal_nan=True)
            and np.array_equal(mixed[name], np.where(spread, each, dropped[name]), equal_nan=True)
        )
        found.append(next(deciding, ""))
    return found


def _dropping(dropouts: Sequence[Dropout], only: int) -> list[Array]:
    return [np.full(each.shape, float(at != only)) for at, each in enumerate(dropouts)]


def _spread(mask: Array, shape: Shape) -> Array | None:
    """A bit may stand for a whole channel or sample."""
    if mask.size == math.prod(shape):
        return mask.reshape(shape)
    fits = mask.ndim == len(shape) and all(a in (1, b) for a, b in zip(mask.shape, shape, strict=True))
    return np.broadcast_to(mask, shape) if fits else None


def tested(case: Case, outcome: Outcome) -> Iterator[Problem]:
    return mask_problems(_masked(case)(outcome.masks)[1], outcome) if outcome.masks else iter(())


def _masked(case: Case) -> Masked:
    return partial(traced_of(case).with_masks, case.inputs, case.options)


def find_masks(given: Called | None, case: Case, outcome: Outcome, run: Run) -> Outcome:
    """The kernel's `outcome` on the case, with its masks. `given` is the user's function for them."""
    kept, dropouts = _masked(case)(None)
    misshapen = {n: x for n, x in outcome.outputs.items() if n in kept and x.shape != kept[n].shape}
    if outcome.problems or misshapen:  # the values say nothing without their masks
        return replace(outcome, outputs=misshapen)
    masks = _asked(given, case, dropouts, outcome.device) if given else _probed(case, dropouts, run)
    if masks is None:
        return Outcome(skipped="its dropout's mask could not be found")
    outcome.masks = tuple(masks)
    if case.state == USUAL and not why_not_ordinary(case) and (repeats := repeats_needed(dropouts)):
        dropped = _masked(case)([np.zeros(each.shape) for each in dropouts])[0]
        if any((each != dropped[name]).mean() > 1 / 4 for name, each in kept.items() if each.size):
            outcome.is_repeated = run(replace(case, repeats=repeats)).is_repeated
    return outcome


def _asked(given: Called, case: Case, dropouts: Sequence[Dropout], on: str) -> list[Array]:
    assert case.recipe is not None
    device = torch.device(on)
    tensors = {n: Buffer(x, case.placement(n), device, False).tensor for n, x in case.inputs.items()}
    with restoring_generators(device), torch.no_grad():
        seed_all(case.recipe.seed)
        masks = given.results(tensors | case.options, {}).values()
    found = [each for each in masks if each.numel()]  # torch draws no mask for an empty tensor
    if len(found) != len(dropouts):
        raise BadValue(
            f"masks gave {len(found)} tensor(s), but the reference has {len(dropouts)} dropout(s); "
            "return one mask for each call, in their order"
        )
    return [_fitted(each, wanted.shape) for each, wanted in zip(found, dropouts, strict=True)]


def _fitted(mask: Any, shape: Shape) -> Array:
    """Axes may be joined, as a batch and its heads often are."""
    ends = [set(np.cumprod([1, *each]).tolist()) for each in (mask.shape, shape)]
    if mask.numel() != math.prod(shape) or not (ends[0] <= ends[1] or ends[1] <= ends[0]):
        raise BadValue(
            f"masks gave a mask of shape {tuple(mask.shape)}, but the reference drops from shape {shape}; "
            "return one of that shape, which is true where an element is kept"
        )
    return np.asarray(dtypes.to_numpy(mask != 0).reshape(shape) * 1.0)


def _probed(case: Case, dropouts: Sequence[Dropout], run: Run) -> list[Array] | None:
    """The case's own values may hide a bit that its gradient shows, so other values are tried."""
    names = traced_of(case).call.dropouts or []
    if not all(names):
        raise BadValue(f"this case's dropout masks cannot be found; {REMEDY}")
    if len(names) != len(dropouts):
        return None
    masks, fruitless = [np.full(each.shape, UNKNOWN) for each in dropouts], 0
    for attempt in range(1, _MOST_CALLS + 1):
        unknown = sum(int((each == UNKNOWN).sum()) for each in masks)
        if not unknown or fruitless == _FRUITLESS:
            break
        probe = _with_other_values(case, attempt)
        results = [run(probe).outputs for _ in range(2 if attempt == 1 else 1)]
        for at, name in enumerate(names):
            if not all(name in each for each in results):
                return None
            bits = _read(probe, dropouts, at, name, [each[name] for each in results])
            if (bits[0] != bits[-1]).any():
                raise BadValue(f"the kernel drew another dropout mask after the same seed; {REMEDY}")
            masks[at] = np.where(masks[at] == UNKNOWN, bits[0], masks[at])
        fruitless = fruitless + 1 if unknown == sum((each == UNKNOWN).sum() for each in masks) else 0
    return masks


@np.errstate(all="ignore")
def _read(probe: Case, dropouts: Sequence[Dropout], at: int, name: str, got: list[Array]) -> list[Array]:
    """What is not clearly dropped counts as kept, so that a wrong value is reported as one."""
    kept, dropped = (_masked(probe)(each)[0][name] for each in (None, _dropping(dropouts, at)))
    gap, sizes = np.abs(kept - dropped), np.nan_to_num(np.maximum(np.abs(kept), np.abs(dropped)), posinf=0)
    usual = np.sqrt(np.mean(sizes**2, axis=-1, keepdims=True)) if sizes.ndim and sizes.size else sizes
    is_clear = np.isfinite(gap) & (gap > _CLEAR * probe.storage.unit * np.maximum(sizes, usual))
    shape = dropouts[at].shape
    places = _spread(np.arange(math.prod(shape)).reshape(shape), kept.shape)
    if places is None:
        return [np.full(shape, UNKNOWN)]
    count = partial(np.bincount, minlength=math.prod(shape))
    votes, found = count(places[is_clear]), []
    for result in got:
        against = count(places[is_clear & (np.abs(result.astype(np.float64) - dropped) < gap / 4)])
        found.append(np.where(votes, 2 * against <= votes, UNKNOWN).reshape(shape))
    return found


def _with_other_values(case: Case, attempt: int) -> Case:
    """Its recipe stays, which has the kernel's seed. The user's own values are only shuffled."""
    assert case.recipe is not None
    recipe = case.recipe

    def plain(tensor: TensorRecipe) -> TensorRecipe:
        if tensor.kept or tensor.dtype not in FLOATS:
            return replace(tensor, family="constant", form="", specials=())
        return replace(tensor, family=WELL_MIXED, level=0, specials=(), nonfinite=False)

    tensors = {name: plain(each) for name, each in recipe.tensors.items()}
    drawn = build(case.operator, replace(recipe, tensors=tensors, seed=recipe.seed + attempt)).tensors
    for name, array in case.tensors.items():
        if array.dtype.name not in FLOATS:
            drawn[name] = array
        elif recipe.tensors[name].kept:
            order = np.argsort(Stream(attempt, name).uniform(array.size))
            drawn[name] = repeated(array.ravel()[order].reshape(array.shape), case.placement(name))
    return replace(case, tensors=drawn)
