"""The drawn cases. Hypothesis draws each one's sizes, values and seed, and its options then cover pairs."""

import itertools
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress

import hypothesis

from ulpcheck.props.cases.covering import Covering
from ulpcheck.props.cases.plan import Draw, Scenario, Space, new_draw
from ulpcheck.props.cases.sizes import Unfit
from ulpcheck.props.search.strategies import ATTEMPTS, scenarios

_AT_A_TIME = 100


def random_draws(space: Space, count: float, seed: int) -> Iterator[Draw]:
    """Up to `count`, which may be infinite. It ends early if nothing that is drawn fits the space."""
    covering = Covering(seed)
    for round in itertools.count():
        wanted, has_fitted = int(min(count - round * _AT_A_TIME, _AT_A_TIME)), False
        for scenario in _scenarios(wanted, seed + (round << 64)) if wanted > 0 else ():
            for _ in range(ATTEMPTS):
                with suppress(Unfit):
                    yield new_draw(space, scenario, covering)
                    has_fitted = True
                    break
        if not has_fitted:
            return


def _scenarios(count: int, seed: int) -> list[Scenario]:
    found: list[Scenario] = []

    @hypothesis.seed(seed)
    @hypothesis.settings(
        hypothesis.settings.get_profile("default"),
        max_examples=count + 1,
        database=None,
        deadline=None,
        derandomize=False,
        phases=[hypothesis.Phase.generate],
        suppress_health_check=list(hypothesis.HealthCheck),
        verbosity=hypothesis.Verbosity.quiet,
    )
    @_given()
    def collect(scenario: Scenario) -> None:
        found.append(scenario)

    collect()
    return found[1:]  # the first is always the simplest


def _given() -> Callable[[Callable[[Scenario], None]], Callable[[], None]]:
    """Hypothesis refuses to make this decorator in a thread that is running one of its tests."""
    with ThreadPoolExecutor(1) as pool:
        return pool.submit(lambda: hypothesis.given(scenarios())).result()
