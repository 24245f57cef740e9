"""Which checks reject one kernel, on randn and on the inputs that a default `verify` draws."""

import contextlib
import itertools
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass

import ulpcheck
from benchmarks.running import verify_within
from benchmarks.zoo import Entry
from ulpcheck.props import operators
from ulpcheck.props.cases.covering import Covering
from ulpcheck.props.cases.plan import Draw, Scenario, Space, new_draw
from ulpcheck.props.cases.sizes import Unfit
from ulpcheck.props.cases.values import WELL_MIXED
from ulpcheck.props.search.boundary import boundary_draws
from ulpcheck.props.search.budget import EXAMPLES, Budget
from ulpcheck.props.search.strategies import random_draws
from ulpcheck.runs.jobs import Job, jobs

from .checks import RIVALS, Check, derived_bounds
from .trials import Trial

OURS = "ulpcheck"
SEEDS = range(5)
# Widths and rows, as a careful author would parametrise a test. Each gets several draws of the options.
USUAL_SIZES = [(4, 3), (16, 8), (64, 32), (100, 7), (128, 128), (1000, 4), (1024, 32), (4096, 8)]
DRAWS = 3


@dataclass(frozen=True)
class Score:
    entry: Entry
    on_randn: set[str]  # the checks that reject it
    on_drawn: set[str]
    seeds: set[int]  # on which `verify` rejects it


def score(entry: Entry, dtype: str) -> Score:
    (job,) = jobs(operators.find(entry.operator), entry.kernel, dtype=dtype, **entry.settings)
    # A kernel with no float64 form cannot be given to gradcheck.
    rivals = {name: each for name, each in RIVALS.items() if name != "gradcheck" or "float64" in entry.dtypes}
    on_randn, on_drawn = _Jury(job, rivals | {OURS: derived_bounds}), _Jury(job, rivals)
    on_randn.hear(_randn_draws(job.space))
    on_drawn.hear(itertools.chain(boundary_draws(job.space), random_draws(job.space, EXAMPLES, SEEDS[0])))
    seeds = rejecting_seeds(entry, dtype)
    return Score(
        entry, on_randn.rejecting, on_drawn.rejecting | ({OURS} if SEEDS[0] in seeds else set()), seeds
    )


def rejecting_seeds(entry: Entry, dtype: str) -> set[int]:
    """The boundary cases come first whatever the seed, so a failure among them counts for every seed."""

    def fails(seed: int = 0, examples: int | None = None) -> bool:
        try:
            budget = Budget(examples, explains=False)
            verify_within(budget, entry.operator, entry.kernel, seed, dtype=dtype, **entry.settings)
        except ulpcheck.Failure:
            return True
        return False

    if not entry.kind:  # benchmarks.false_alarms runs these at length
        return {SEEDS[0]} if fails(seed=SEEDS[0]) else set()
    return set(SEEDS) if fails(examples=0) else {seed for seed in SEEDS if fails(seed=seed)}


class _Jury:
    def __init__(self, job: Job, checks: Mapping[str, Check]) -> None:
        self.job, self.checks, self.rejecting = job, checks, set[str]()

    def hear(self, draws: Iterable[Draw]) -> None:
        """Until every check has rejected the kernel."""
        for drawn in draws:
            trial = Trial(self.job, drawn.build(self.job.space.operator))
            if trial.exact and not trial.outcome.skipped:
                for name in self.checks.keys() - self.rejecting:
                    if trial.is_malformed or not self.checks[name](trial):
                        self.rejecting.add(name)
            if len(self.rejecting) == len(self.checks):
                return


def _randn_draws(space: Space) -> Iterator[Draw]:
    """Contiguous normal tensors. Ranks, targets, masks and options are drawn as `verify` draws them."""
    covering = Covering(0)
    for width, rows in USUAL_SIZES:
        yield from itertools.islice(_fitting(space, Scenario(width, rows, WELL_MIXED), covering), DRAWS)


def _fitting(space: Space, scenario: Scenario, covering: Covering) -> Iterator[Draw]:
    for _ in range(40):
        with contextlib.suppress(Unfit):
            yield new_draw(space, scenario, covering)
