"""The drawn cases. Hypothesis draws each one's sizes, values and seed, and its options then cover pairs."""

import itertools
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from typing import TypeVar

import hypothesis
from hypothesis.strategies import SearchStrategy

from ulpcheck.props.cases.covering import Covering
from ulpcheck.props.cases.plan import Draw, Space, new_draw
from ulpcheck.props.cases.sizes import Unfit
from ulpcheck.props.search.strategies import ATTEMPTS, scenarios

T = TypeVar("T")
_AT_A_TIME = 100


def random_draws(space: Space, count: float, seed: int) -> Iterator[Draw]:
    """Up to `count`, which may be infinite. It ends early if nothing that is drawn fits the space."""
    covering = Covering(seed)
    for round in itertools.count():
        wanted, has_fitted = int(min(count - round * _AT_A_TIME, _AT_A_TIME)), False
        for scenario in generated(scenarios(), wanted + 1, seed + (round << 64))[1:] if wanted > 0 else ():
            for _ in range(ATTEMPTS):
                with suppress(Unfit):
                    yield new_draw(space, scenario, covering)
                    has_fitted = True
                    break
        if not has_fitted:
            return


def generated(strategy: SearchStrategy[T], count: int, seed: int) -> list[T]:
    """Up to `count`, of which the first is the simplest."""
    found: list[T] = []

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
    @_given(strategy)
    def collect(example: T) -> None:
        found.append(example)

    collect()
    return found


def _given(strategy: SearchStrategy[T]) -> Callable[[Callable[[T], None]], Callable[[], None]]:
    """Hypothesis refuses to make this decorator in a thread that is running one of its tests."""
    with ThreadPoolExecutor(1) as pool:
        return pool.submit(lambda: hypothesis.given(strategy)).result()
