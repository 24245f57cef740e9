"""Whether a kernel's dropout masks could be independent draws.

Each test wrongly fails with a chance under FALSE_ALARMS, by Chernoff's bound. A run makes under 10,000.
"""

import math
from collections.abc import Iterator, Sequence

import numpy as np

from ulpcheck.oracles.formats import Array
from ulpcheck.props.kernel.outcome import Outcome, Problem

Dropout = tuple[tuple[int, ...], float]  # a mask's shape, and the chance that a bit is kept

FALSE_ALARMS = 1e-12
# flash-attention compares eight random bits with its threshold.
_THRESHOLD_STEP = 2.0**-8
_MOST_REPEATS = 400
_SURPRISE = -math.log(FALSE_ALARMS)


def mask_problems(dropouts: Sequence[Dropout], outcome: Outcome) -> Iterator[Problem]:
    if outcome.is_repeated:
        yield Problem("mask", "forward", "dropout has the same mask at every call")
    masks = outcome.masks or ()
    for at, ((_, keep), mask) in enumerate(zip(dropouts, masks, strict=True)):
        name = f"dropout {at + 1}" if masks[1:] else "dropout"
        others = {f"that of dropout {n + 1}": x for n, x in enumerate(masks[:at]) if x.shape == mask.shape}
        if words := wrong_share(mask, keep) or _of_copies(mask, keep, others):
            yield Problem("mask", "forward", f"{name} {words}")


def repeats_needed(dropouts: Sequence[Dropout]) -> int:
    """Calls that would not all have one mask by chance, if a quarter of its bits show. 0 if too many."""
    alike = [(math.prod(shape) // 4, keep**2 + (1 - keep) ** 2) for shape, keep in dropouts]
    least = min((-math.log(chance) for count, chance in alike if count and chance < 1), default=0)
    if not least:
        return 0
    # One bit is enough where that takes few calls, since a sum or a maximum may hide the others.
    calls = min(math.ceil(_SURPRISE / least), _MOST_REPEATS)
    return calls if calls * sum(-count * math.log(chance) for count, chance in alike) >= _SURPRISE else 0


def wrong_share(mask: Array, keep: float) -> str:
    """In words, unless chance explains how many elements it keeps."""
    kept, dropped = int((mask == 1).sum()), int((mask == 0).sum())
    if _is_too_many(kept, kept + dropped, keep) or _is_too_many(dropped, kept + dropped, 1 - keep):
        return f"keeps {kept / (kept + dropped):.1%} of {kept + dropped:,} elements, not {keep:.1%}"
    return ""


def _of_copies(mask: Array, keep: float, others: dict[str, Array]) -> str:
    """A kernel that forgets a row's, a block's or a rank's offset repeats its mask at that distance."""
    rare = int(keep < 0.5)
    pairs = {words: (mask, other) for words, other in others.items()}
    for axis, size in enumerate(mask.shape):
        along = np.moveaxis(mask, axis, 0)
        pairs |= {f"itself {lag} further along axis {axis}": _apart(along, lag) for lag in _lags(size)}
    flat = mask.ravel()
    pairs |= {f"itself {lag} elements further on": _apart(flat, lag) for lag in _lags(flat.size)}
    for words, (first, second) in pairs.items():
        following = second[first == rare]
        same, known = int((following == rare).sum()), int(np.isin(following, (0, 1)).sum())
        if _is_too_many(same, known, min(keep, 1 - keep)):
            state = "kept" if rare else "dropped"
            return f"has a mask that repeats {words}: {same:,} of {known:,} {state} elements do"
    return ""


def _lags(size: int) -> list[int]:
    """The sizes of blocks, and of the shards of a few ranks."""
    shards = {-(-size // ranks) for ranks in (2, 3, 4, 8)} if size > 1 else set()
    return sorted(shards | {2**power for power in range((size - 1).bit_length())})


def _apart(along: Array, lag: int) -> tuple[Array, Array]:
    """Pairs of slices, no two of which share one, so that they are independent."""
    starts = np.arange(len(along) - lag)
    starts = starts[starts // lag % 2 == 0]
    return along[starts], along[starts + lag]


def _is_too_many(count: int, trials: int, chance: float) -> bool:
    chance += _THRESHOLD_STEP
    if count <= trials * chance:
        return False
    rest = trials - count
    surprise = count * math.log(count / (trials * chance))
    return surprise + (rest * math.log(rest / (trials * (1 - chance))) if rest else 0) > _SURPRISE
