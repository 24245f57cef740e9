"""The drawn cases: the strategy of `ulpcheck.cases`, and the scenarios that a search takes from it.

Each choice is one draw, and its simplest value is the lowest. Hypothesis shrinks by position, so the scenario
takes the same number of draws whatever they are, and lowering one leaves the meaning of the others alone.
"""

import bisect
import itertools
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from functools import partial
from random import Random
from typing import TypeVar

import hypothesis
from hypothesis import strategies as st

from ulpcheck.props.cases.covering import Covering
from ulpcheck.props.cases.plan import SEEDS, Draw, Plan, Scenario, Space
from ulpcheck.props.cases.sizes import LADDER, Unfit
from ulpcheck.props.cases.values import FAMILIES, WELL_MIXED
from ulpcheck.props.search.boundary import fitting_draw

T = TypeVar("T")

# Hypothesis mixes integers that it finds in imported source code into its draws, so a seed's cases would
# depend on which other tests were collected. It leaves out those below 100, and no source has any this far
# out, as long as _FAR is not written as one. It draws both kinds of range evenly, up to 24 bits.
_SMALL, _FAR, _QUANTILES = 100, 0x5DEECE66D1B7A << 12, 2**24 - 1
# The shrinker tries to move some of a draw's value into each of the next few. From so large a range it would
# spend all its steps on that, so draws with only one value follow.
_FENCE = 4
_ATTEMPTS, _AT_A_TIME = 8, 100

_FEW = (1, 2, 2, 3, 4, 5, 8, 17)
_SHORT = tuple(size for size in LADDER if 0 < size <= 129)
_MEDIUM = tuple(size for size in LADDER if 129 < size <= 5000)
_LONG = tuple(size for size in LADDER if size > 5000)
_PAST_BLOCKS = (4097, 4097, 5000, 8191, 8192, 8193)  # the cheapest rows that a kernel takes in several blocks
# Bands of sizes, with their weights: small cases are cheap and find most faults.
_WIDTHS = {_FEW: 13, _SHORT: 58, _MEDIUM: 14, _PAST_BLOCKS: 13, _LONG: 2}
_ROWS = {_FEW: 75, _SHORT: 17, _MEDIUM: 6, _LONG: 2}
_ANY = 1 / 4  # of a band's weight goes to every size in its range, since a kernel may block by any number
_CEILINGS = (1, *(2**power + 1 for power in range(17)))
_VALUES = ("normal", "normal", WELL_MIXED, *FAMILIES)
# With a strategy for each choice, Hypothesis would spend half the cases on near copies of the one before,
# made by copying one choice over another.
_CHOOSERS = st.randoms(use_true_random=False)


def draws(space: Space) -> st.SearchStrategy[Draw]:
    """Hypothesis makes every choice. One with no alternative takes no draw, which would hinder shrinking."""

    def planned(chooser: Random) -> Draw:
        scenario = _scenario(chooser)
        for _ in range(_ATTEMPTS):
            with suppress(Unfit):
                return Plan(space, scenario, lambda n: _index(chooser, n) if n > 1 else 0).finish()
        return hypothesis.reject()

    return _CHOOSERS.map(planned)


def random_draws(space: Space, count: float, seed: int) -> Iterator[Draw]:
    """Up to `count`, which may be infinite, and whose options cover pairs. It ends early if none fits."""
    covering, strategy = Covering(seed), _CHOOSERS.map(_scenario)
    for round in itertools.count():
        wanted, has_fitted = int(min(count - round * _AT_A_TIME, _AT_A_TIME)), False
        scenarios = generated(strategy, wanted + 1, seed + (round << 64)) if wanted > 0 else []
        for scenario in scenarios[1:]:
            with suppress(Unfit):
                yield from filter(None, [fitting_draw(space, scenario, covering)])
                has_fitted = True
        if not has_fitted:
            return


def generated(strategy: st.SearchStrategy[T], count: int, seed: int) -> list[T]:
    """Up to `count`, of which the first is the simplest."""
    found: list[T] = []
    with ThreadPoolExecutor(1) as pool:  # Hypothesis refuses this in a thread that runs one of its tests
        given = pool.submit(lambda: hypothesis.given(strategy)).result()

    @hypothesis.seed(seed)
    @hypothesis.settings(
        hypothesis.settings.get_profile("default"),
        max_examples=count,
        database=None,
        deadline=None,
        derandomize=False,
        phases=[hypothesis.Phase.generate],
        suppress_health_check=list(hypothesis.HealthCheck),
        verbosity=hypothesis.Verbosity.quiet,
    )
    @given
    def collect(example: T) -> None:
        found.append(example)

    collect()
    return found


def _scenario(chooser: Random) -> Scenario:
    width, rows = _affordable(_size(chooser, _WIDTHS), _size(chooser, _ROWS))
    values = _pick(chooser, _VALUES)
    specials = _pick(chooser, [False] * 3 + [None] * 2)
    return Scenario(
        width,
        rows,
        values,
        level=_pick(chooser, FAMILIES[values].levels),
        others=_pick(chooser, ["normal", values, None, None]),
        layout=_pick(chooser, ["contiguous", None, None]),
        specials=False if values == WELL_MIXED else specials,
        thin=_pick(chooser, [False] * 9 + [True]),
        prefer={"seed": _index(chooser, len(SEEDS))},
    )


def _size(chooser: Random, bands: dict[tuple[int, ...], int]) -> int:
    """Rises with one draw, which reaches every size, or among the longest every other one.

    Hypothesis lowers that draw only through sizes that all fail. The ceiling, which most cases lack, lets it
    leap to a smaller one past a block's edge.
    """
    ceilings = _CEILINGS[_index(chooser, _SMALL) :]
    share = (chooser.randint(_FAR, _FAR + _QUANTILES - 1) - _FAR + 0.5) / _QUANTILES
    for _ in range(_FENCE):
        _index(chooser, 1)
    size = bisect.bisect(range(LADDER[-1]), share, key=partial(_share_up_to, bands))
    return min([size, *ceilings])


def _share_up_to(bands: dict[tuple[int, ...], int], size: int) -> float:
    total = 0.0
    for band, weight in bands.items():
        listed, below = bisect.bisect(band, size) / len(band), LADDER[LADDER.index(band[0]) - 1]
        spanned = min(max(size - below, 0) / (band[-1] - below), 1)
        total += weight * ((1 - _ANY) * listed + _ANY * spanned)
    return total / sum(bands.values())


def _affordable(width: int, rows: int) -> tuple[int, int]:
    """The longer side keeps its size."""
    shorter, longer = sorted([width, rows])
    shorter = min(shorter, 2**14 // longer) if longer <= 4096 else 1 + (shorter > 3)
    return (longer, shorter) if width >= rows else (shorter, longer)


def _pick(chooser: Random, candidates: Sequence[T]) -> T:
    return candidates[_index(chooser, len(candidates))]


def _index(chooser: Random, count: int) -> int:
    if count <= _SMALL:
        return chooser.randint(0, count - 1)
    return (_index(chooser, -(-count // 64)) * 64 + _index(chooser, 64)) % count
