"""What a run found, as plain data."""

import math
import statistics
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple, TypeVar

from ulpcheck.oracles.formats import Shape
from ulpcheck.props.search.coverage import BandResolution
from ulpcheck.props.search.search import Sample
from ulpcheck.props.verdicts import judge
from ulpcheck.props.verdicts.verdict import RANKS, gravest, overall
from ulpcheck.report.error_maps import ErrorMap

T = TypeVar("T")
K = TypeVar("K")

STEP = "step"  # in place of an operator
MOST_AXES = 6


class Axis(NamedTuple):
    name: str  # such as "x.shape[1]"
    sizes: list[int]  # in each case, with 0 where it has no such axis


def varied_axes(shapes: Sequence[Mapping[str, Shape]]) -> list[Axis]:
    """`shapes` has each case's inputs. Of axes that always have one size, the first stands for all."""
    found: list[Axis] = []
    for name in dict.fromkeys(name for case in shapes for name in case):
        ranks = {len(case[name]) for case in shapes if name in case}
        # Where the number of axes varies, it is the last ones that keep their meaning.
        for axis in range(max(ranks)) if len(ranks) == 1 else range(-1, -max(ranks) - 1, -1):
            sizes = [_size(case.get(name, ()), axis) for case in shapes]
            if len(set(sizes) - {0}) > 1 and not any(_repeats(sizes, each) for each in found):
                found.append(Axis(f"{name}.shape[{axis}]", sizes))
    return found[:MOST_AXES]


def _size(shape: Shape, axis: int) -> int:
    return int(shape[axis]) if -len(shape) <= axis < len(shape) else 0


def _repeats(sizes: list[int], earlier: Axis) -> bool:
    return all(size in (0, other) for size, other in zip(sizes, earlier.sizes, strict=True))


class Lossy(NamedTuple):
    """A call that is right for its dtype, and loses `bits` all the same. Repeats over layers are folded."""

    kind: str
    bits: float
    modules: str
    direction: str
    message: str
    calls: int
    step: int = 0  # of those that were watched, the one in which it lost most


class Unjudged(NamedTuple):
    call: str
    modules: str
    reason: str
    calls: int


class Errors(NamedTuple):
    """Of one module's own calls, in one direction."""

    module: str
    direction: str
    calls: int
    ratio: float  # the worst error/bound, leaving out known faults
    error: float  # the worst rms error of a result, over that result's rms
    elements: int
    judged: int  # of those elements


@dataclass
class Finding:
    """A shrunk failure. `known` is the id of the known fault that explains it, if one does."""

    message: str
    directions: list[str]
    token: str
    command: str
    path: str | None = None
    known: str | None = None
    cases: int = 1
    judgement: judge.Judgement | None = field(default=None, repr=False, compare=False)
    maps: list[ErrorMap] = field(default_factory=list, repr=False)
    rank: str = ""  # of verdict.RANKS
    worst_token: str | None = None  # of the most harmful case that was found, if that is another
    is_tolerated: bool = False  # the settings do not let its rank fail a test
    fault: str = ""  # the known fault's id and summary
    step: int = 0  # of a run that was watched: the first in which it was found

    @property
    def fails(self) -> bool:
        return not (self.known or self.is_tolerated)

    def __getstate__(self) -> dict[str, Any]:
        """A judgement holds the operator's lambdas and a formula, so it stays in its process."""
        return vars(self) | {"judgement": None}


@dataclass(frozen=True)
class Row:
    """`ratio` leaves out known faults. `resolution` is that of the output and band of sizes seen least."""

    operator: str
    kernel: str
    dtype: str
    direction: str
    cases: int
    ratio: float
    resolution: float
    blind: float  # the share of elements that neither test judged, averaged over the cases
    verdict: str  # "pass", "known", "fail", "inconclusive", or "stopped" by a failure in the other direction


@dataclass
class Run:
    """One kernel, for one operator and dtype."""

    operator: str
    kernel: str
    dtype: str
    device: str
    contract: str
    directions: list[str]
    varied: list[str]
    cases: int = 0
    statistical: int = 0  # cases under the statistical rule
    spot_checks: int = 0  # cases that mpmath judged again in full
    skipped: dict[str, int] = field(default_factory=dict)
    findings: list[Finding] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)
    unseen: dict[str, int] = field(default_factory=dict)  # known faults: cases that should have shown each
    brief: bool = False  # only the short list of boundary cases was run
    interrupted: bool = False
    doubt: str | None = None  # why the run is no pass, whatever its cases showed
    samples: list[Sample] = field(default_factory=list, repr=False)
    typical: int = 0  # cases that reached the typical-error test
    bands: list[BandResolution] = field(default_factory=list, repr=False)
    warnings: list[str] = field(default_factory=list, repr=False)  # of what was not checked
    of_updates: float = 0.0  # the coarsest resolution of a result's small change from an input, up to 1
    axes: list[Axis] = field(default_factory=list, repr=False)
    # Of a step that was watched:
    lossy: list[Lossy] = field(default_factory=list, repr=False)
    unjudged: list[Unjudged] = field(default_factory=list, repr=False)
    errors: list[Errors] = field(default_factory=list, repr=False)

    @property
    def verdict(self) -> str:
        return gravest(row.verdict for row in self.rows)

    @property
    def rows(self) -> list[Row]:
        return [self._row(direction) for direction in self.directions]

    def _row(self, direction: str) -> Row:
        samples = [each for each in self.samples if each.direction == direction and each.elements]
        outputs = grouped(samples, lambda each: each.output).values()
        # Without an ordinary case, as in a replay or a report of version 1, the median case stands for all.
        seen = [[each.resolution for each in output if each.resolution < 1] for output in outputs]
        bands = [each for each in self.bands if each.direction == direction]
        resolutions = [each.resolution for each in bands] or [statistics.median(x) for x in seen if x]
        if bands and direction == "forward":
            resolutions.append(self.of_updates)
        # A band may be blind where the chosen contract admits a gross error, if another band is not.
        sighted = {each.output for each in bands if not each.is_blind}
        sees = bool(outputs) and all(any(each.sees for each in output) for output in outputs)
        sees &= not any(each.is_blind and not (each.sharper and each.output in sighted) for each in bands)
        mine = [finding for finding in self.findings if direction in finding.directions]
        if any(finding.fails for finding in self.findings):
            verdict = "fail" if any(finding.fails for finding in mine) else "stopped"
        elif self.interrupted or self.doubt or not sees:
            verdict = "inconclusive"
        else:
            verdict = "known" if mine or any(each.excused for each in samples) else "pass"
        return Row(
            self.operator,
            self.kernel,
            self.dtype,
            direction,
            cases=sum(each.calls for each in self.errors if each.direction == direction)
            or len({each.case for each in self.samples if each.direction == direction}),
            ratio=max((each.ratio for each in samples if not each.excused), default=0.0),
            resolution=max(resolutions, default=math.inf),
            blind=statistics.fmean(each.blind / each.elements for each in samples) if samples else 1.0,
            verdict=verdict,
        )


@dataclass(frozen=True)
class Shard:
    """Part `number` of `count`, from 1. `plan` is a digest of all the shards' jobs and their settings."""

    number: int
    count: int
    plan: str


@dataclass(repr=False)
class Results:
    """All that a `Report` holds. That adds the ways to show it and to store it."""

    seed: int
    runs: list[Run]
    environment: dict[str, Any]
    shard: Shard | None = None

    @property
    def rows(self) -> list[Row]:
        return [row for run in self.runs for row in run.rows]

    @property
    def verdict(self) -> str:
        """ "pass" (known faults aside), "fail" or "inconclusive"."""
        return "fail" if self.failures else overall(row.verdict for row in self.rows)

    @property
    def cases(self) -> int:
        return sum(run.cases for run in self.runs)

    @property
    def skipped(self) -> int:
        return sum(sum(run.skipped.values()) for run in self.runs)

    @property
    def ratio(self) -> float:
        """The worst error / bound, known faults aside."""
        return max((row.ratio for row in self.rows), default=0.0)

    @property
    def resolution(self) -> float:
        return max((row.resolution for row in self.rows), default=math.inf)

    @property
    def varied(self) -> list[str]:
        return list(dict.fromkeys(name for run in self.runs for name in run.varied))

    @property
    def failures(self) -> list[Finding]:
        """The worst first."""
        found = [finding for run in self.runs for finding in run.findings if finding.fails]
        return sorted(found, key=lambda finding: RANKS.index(finding.rank or RANKS[0]))

    @property
    def tolerated(self) -> list[Finding]:
        return [finding for run in self.runs for finding in run.findings if finding.is_tolerated]

    @property
    def lossy(self) -> list[Lossy]:
        """Of a step that was watched: the places that lose the most bits first."""
        return sorted((each for run in self.runs for each in run.lossy), key=lambda each: -each.bits)

    @property
    def is_cut_short(self) -> bool:
        """By Ctrl-C."""
        return any(run.interrupted for run in self.runs)

    @property
    def is_of_a_step(self) -> bool:
        return any(run.operator == STEP and not run.varied for run in self.runs)

    @property
    def known(self) -> list[Finding]:
        return [finding for run in self.runs for finding in run.findings if finding.known]

    @property
    def warnings(self) -> list[str]:
        """Of what was not checked."""
        return list(dict.fromkeys(each for run in self.runs for each in run.warnings))


def grouped(items: Iterable[T], key: Callable[[T], K]) -> dict[K, list[T]]:
    groups: dict[K, list[T]] = {}
    for item in items:
        groups.setdefault(key(item), []).append(item)
    return groups
