"""The typical-error test: a kernel's pooled error beside that of simulated correct kernels.

notebooks/typical_error.ipynb derives the thresholds, and checks them by experiment.
"""

import bisect
import math
from collections.abc import Mapping
from functools import cache
from typing import Any, NamedTuple

import mpmath
import numpy as np

from ulpcheck.oracles.arithmetic import Arithmetic
from ulpcheck.oracles.bounded import Bounded
from ulpcheck.oracles.engine.readings import Values
from ulpcheck.oracles.engine.simulation import MARGIN
from ulpcheck.oracles.formats import FLOATS, Array, Shape
from ulpcheck.props.cases.case import Case
from ulpcheck.props.verdicts.ordinary import why_unmixed
from ulpcheck.props.verdicts.runs import Direction, PooledErrors, Runs, pooled
from ulpcheck.props.verdicts.updates import Update

# The least of the gross errors, which are a wrong sign, a zero and a factor of 2 either way.
GROSS = 0.5
# For one output of one case: half for its slope, and half for all its root mean squares together. An update's
# further slopes get as much again as the first.
FALSE_ALARMS = 1e-6
# The figures are looked at after so many runs. An output may pass at any look, and fail at the last four.
LOOKS = (2, 4, 8, 16, 32, 64)
FAILING_LOOKS = LOOKS[2:]
# Where the slope is no more of the simulated error than this, the rest of a kernel's error says how noisy
# that kernel is. A quiet one is held to a narrower slope, down to this share of the limit.
MOSTLY_SCATTER, QUIETEST = 1 / 20, 1 / 2
# Errors that are alike can cancel in one part by chance, and need not in another algorithm. So no part is
# held to less than this share of the usual one's error.
QUIETEST_PART = 1 / 4
# In another order no part need be quieter at all, and a factor that all the elements share may be rounded.
SHARED_ROUNDINGS = 1
# Unmixed data is tested only where nothing else could see a gross error, and no smaller error fails there.
COARSE = 1 / 8
# In elements of an output. A sample understates what could be seen, so it stands only if that is still fine.
SAMPLED_FROM, SAMPLE, FINE_ENOUGH = 2**18, 2**16, 1 / 16


class Figure(NamedTuple):
    """The slope of the error against the exact value, or a part's rms error over the simulated one."""

    kind: str  # "slope", "update", "term", or the name of a partition
    subscript: str  # of a part; or the input that is updated, or that the error follows
    found: float
    limit: float
    resolution: float  # the least error of scale that would reach the limit
    unit: float = 1  # of `found` and `limit`: for a part, the norm of its simulated errors

    @property
    def ratio(self) -> float:
        ratio = abs(self.found) / self.limit
        return 0.0 if math.isnan(ratio) else ratio


class Typical(NamedTuple):
    slope: Figure
    whole: Figure
    parts: list[Figure]  # the worst of each partition
    is_of_scale: bool  # the slope accounts for nearly all of the kernel's error
    left_out: int  # elements that the simulation knows nothing of
    directions: list[Figure]  # of an update: the slope against it, and then against other inputs

    @property
    def fails(self) -> bool:
        return self.evidence.ratio > 1

    @property
    def resolution(self) -> float:
        return float(np.fmin(self.slope.resolution, self.by_spread))

    @property
    def by_spread(self) -> float:
        return float(np.fmin.reduce([each.resolution for each in [self.whole, *self.parts]], initial=np.inf))

    @property
    def of_update(self) -> float:
        return float(np.fmin.reduce([each.resolution for each in self.directions[:1]], initial=np.inf))

    @property
    def figures(self) -> list[Figure]:
        return [self.whole, *self.parts, self.slope, *self.directions]

    @property
    def evidence(self) -> Figure:
        """The figure that says most of what is wrong, or else the nearest to its limit."""
        if self.slope.ratio > 1 and self.is_of_scale:
            return self.slope
        worst = max(self.figures, key=lambda each: each.ratio)
        # An update follows its terms, so an error in its scale does too.
        updates = [each for each in self.directions[:1] if each.ratio > max(1, 3 / 4 * worst.ratio)]
        return updates[0] if updates else worst


def typical_errors(
    case: Case,
    formulas: Mapping[str, Bounded],
    outputs: Mapping[str, Array],
    updates: Mapping[str, Update | None],
    has_failed: bool,
    is_reordered: bool = False,
) -> tuple[dict[str, Typical], int]:
    """Of each of the `formulas`, which are built for simulation; and the operations that it took.

    Once the case has failed, whether here or before, an output that is still in doubt gets no more runs.
    """
    least = COARSE if not case.is_drawn and why_unmixed(case) else 0

    def errors(name: str, box: Any = ...) -> PooledErrors:
        arithmetic, update = formulas[name].arithmetic, updates[name]
        directions = [Direction("slope")]
        for each in [update.base, *update.terms] if update else []:
            directions.append(Direction("term" if directions[1:] else "update", each, case.inputs[each][box]))
        shared = max(shared_error(arithmetic), least)
        if is_reordered and not update:
            shared = max(shared, SHARED_ROUNDINGS * FLOATS[outputs[name].dtype.name].unit)
        quietest = 1 if is_reordered else QUIETEST_PART
        return PooledErrors(outputs[name][box], arithmetic, shared, directions, quietest)

    # A large output may pass whatever the runs would show. They then only say how much the test could see,
    # and a sample will do for that. A part of a small one, such as a weight's gradient, costs as much as all.
    names = [n for n, x in formulas.items() if math.prod(x.shape) > max(SAMPLED_FROM, x.node.largest // 4)]
    large = {name: errors(name) for name in names if not updates[name]}
    work = pooled(formulas, large, Values) if large else 0
    boxes = {name: _middle(each.got.shape) for name, each in large.items() if _passes_without_runs(each)}
    runs = Runs(case, {name: formulas[name][box] for name, box in boxes.items()})
    sampled = _by_runs(runs, {name: errors(name, box) for name, box in boxes.items()}, has_failed)
    found = {n: x for n, x in sampled.items() if x.resolution < FINE_ENOUGH and not (x.fails or x.left_out)}
    rest = Runs(case, formulas)
    found |= _by_runs(rest, {name: errors(name) for name in formulas if name not in found}, has_failed)
    return found, work + runs.work + rest.work


def _middle(shape: Shape) -> tuple[slice, ...]:
    """About SAMPLE elements. Rows may grow along an axis, as causal ones do, so the middle is typical."""
    counts = [min(max(SAMPLE // math.prod(shape[axis + 1 :]), 1), size) for axis, size in enumerate(shape)]
    return tuple(
        slice(None) if count == size else slice((size - count) // 2, (size + count) // 2)
        for count, size in zip(counts, shape, strict=True)
    )


def _passes_without_runs(errors: PooledErrors) -> bool:
    """Every figure is within the limit that it would have if the runs had no error, which is its least."""
    pools = zip(errors.kernel.totals, errors.last_rounding.totals, errors.exact.totals, strict=True)
    is_quiet = all((own <= MARGIN**2 * last + errors.shared**2 * exact).all() for own, last, exact in pools)
    least_slope = errors.shared + errors.arithmetic.storage.unit / 2
    slope = errors.directions[0]
    return is_quiet and not errors.count_left_out and abs(slope.kernel) <= least_slope * slope.squares


def _by_runs(runs: Runs, undecided: dict[str, PooledErrors], has_failed: bool) -> dict[str, Typical]:
    found = dict[str, Typical]()
    for look in LOOKS:
        while undecided and runs.count < look:
            runs.run(undecided)
        with np.errstate(all="ignore"):
            found |= {name: typical for name, each in undecided.items() if (typical := _decided(each))}
        undecided = {name: each for name, each in undecided.items() if name not in found}
        if look in FAILING_LOOKS and (has_failed or any(each.fails for each in found.values())):
            break
    return found


def shared_error(arithmetic: Arithmetic) -> float:
    """Each function's allowance may be wholly systematic, so together they count at their worst."""
    c = arithmetic.contract
    ulps = c.exp_ulps + c.log_ulps + c.sqrt_ulps + c.divide_ulps + c.special_ulps
    return 2 * ulps * arithmetic.registers.unit


def _decided(errors: PooledErrors) -> Typical | None:
    """None while more runs could change the verdict."""
    runs, last = errors.runs, LOOKS[-1]
    if runs in FAILING_LOOKS and (now := _figures(errors, runs)).fails:
        return now
    # Few runs give a rough scale, so an early pass needs room to spare, and so does its claim to have seen.
    found, room = _figures(errors, last), 1 - runs**-0.5
    slopes_have_room = all(each.ratio <= room for each in [found.slope, *found.directions])
    spreads_have_room = runs in FAILING_LOOKS or all(x.found <= MARGIN for x in [found.whole, *found.parts])
    may_be_blind = runs <= FAILING_LOOKS[0] and room / 2 < found.resolution / GROSS < 2 / room
    is_clear = not found.fails and slopes_have_room and spreads_have_room and not may_be_blind
    return found if is_clear or runs == last else None


def _figures(errors: PooledErrors, look: int) -> Typical:
    """With the limits of that look. Later looks know more, and get more of the false alarms."""
    chance = FALSE_ALARMS / 2 * look**2 / sum(each**2 for each in FAILING_LOOKS)
    count = len(errors.kernel.partitions)
    whole = _spread(errors, 0, look, chance / count, 1)
    # A kernel that is noisier throughout has noisier parts too.
    level = float(np.clip(np.nan_to_num(whole.found), 1, MARGIN))
    parts = [_spread(errors, index, look, chance / count, level) for index in range(1, count)]
    exact, *others = errors.directions
    slope = _slope(errors, exact, student(look, chance), whole.found)
    directions = [_slope(errors, each, student(look, chance / len(others)), whole.found) for each in others]
    is_of_scale = _explained(errors, exact) > 0.9
    return Typical(slope, whole, parts, is_of_scale, errors.count_left_out, directions)


def _spread(errors: PooledErrors, index: int, look: int, chance: float, level: float) -> Figure:
    """Of the worst part in one partition."""
    partition, exact, runs = errors.kernel.partitions[index], errors.exact.totals[index], errors.runs
    mean, mean_square = errors.first_moment.totals[index] / runs, errors.second_moment.totals[index] / runs
    shared = (errors.shared / MARGIN) ** 2 * exact
    typical = mean + errors.last_rounding.totals[index] + shared
    if (usual := typical[typical > 0]).size > 1:
        # Where the whole has cancelled to less than its noise, a quiet part is only a lucky one.
        has_cancelled = usual.sum() > errors.exact.whole
        typical = np.maximum(typical, errors.quietest**2 * (np.mean if has_cancelled else np.median)(usual))
    # 1 where one Gaussian error makes all of a part's, and near 0 where many independent ones do.
    scatter = np.minimum(np.sqrt(np.maximum(mean_square - mean**2, 0) * runs / (runs - 1) / 2) / typical, 1)
    limit = level * np.sqrt(np.maximum(MARGIN**2, 1 + (student(look, chance / mean.size) ** 2 - 1) * scatter))
    found = np.sqrt(errors.kernel.totals[index] / typical)
    least = np.nan_to_num(limit * np.sqrt(typical / exact), nan=np.inf, posinf=np.inf)[exact > 0]
    resolution = float(np.median(least)) * _caution(runs) if least.size else np.inf
    cell = int(np.nan_to_num(found / limit).argmax())
    figure, most, square = (float(each.flat[cell]) for each in (found, limit, typical))
    return Figure(partition.name, partition.subscript(cell), figure, most, resolution, math.sqrt(square))


def _explained(errors: PooledErrors, direction: Direction) -> float:
    """The share of the kernel's squared error that lies in that direction."""
    return float(np.nan_to_num(np.float64(direction.kernel) ** 2 / direction.squares / errors.kernel.whole))


def _slope(errors: PooledErrors, direction: Direction, t: float, noise: float) -> Figure:
    """`noise` is the kernel's rms error over the simulated one."""
    squares = np.float64(direction.squares)
    spread = math.hypot(*direction.simulated) / math.sqrt(errors.runs) / squares  # a square could underflow
    scatter = noise * math.sqrt(max(1 - _explained(errors, direction), 0))
    is_mostly_scatter = spread**2 * squares < MOSTLY_SCATTER * errors.first_moment.whole / errors.runs
    may_be_quiet = direction.kind == "slope" and is_mostly_scatter
    by_chance = t * spread * np.fmax(scatter, np.clip(2 * scatter, QUIETEST, 1) if may_be_quiet else 1)
    scale = np.sqrt(errors.exact.whole / squares)  # what the elements share is a share of the result

    def limit(caution: float) -> float:
        # Half a rounding of storage is left for a small shared error that is not simulated.
        unsimulated = scale * errors.arithmetic.storage.unit / 2
        return float(errors.shared * scale + np.hypot(unsimulated, caution * by_chance))

    found = float(direction.kernel / squares)
    return Figure(direction.kind, direction.name, found, limit(1), limit(_caution(errors.runs)))


def _caution(runs: int) -> float:
    """So few runs may have found too small a spread, which must not pass for a fine resolution."""
    return 1 + 2 / runs


@cache
def student(freedom: int, chance: float) -> float:
    """The size that Student's t exceeds with that chance, rounded up by at most 0.1%."""

    def is_rarer(step: int) -> bool:
        end = freedom / (freedom + 1.001 ** (2 * step))
        return bool(mpmath.fp.betainc(freedom / 2, 1 / 2, 0, end, regularized=True) <= chance)

    return float(1.001 ** bisect.bisect(range(20_000), False, lo=600, key=is_rarer))
