"""What a run could see: for each output, in each band of sizes, on ordinary values."""

import math
from collections.abc import Iterable, Iterator
from contextlib import suppress
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np

from ulpcheck.errors import OutsideDomain
from ulpcheck.oracles.contracts import EAGER, LOOSE, STANDARD, Contract
from ulpcheck.oracles.parts.rewriting import screened
from ulpcheck.props.cases import plan
from ulpcheck.props.cases.covering import Covering
from ulpcheck.props.cases.operator import base_name
from ulpcheck.props.cases.plan import Draw, Scenario, Space, redraw
from ulpcheck.props.cases.sizes import Unfit
from ulpcheck.props.cases.values import WELL_MIXED
from ulpcheck.props.verdicts.judge import Judgement, judge
from ulpcheck.props.verdicts.scores import Score
from ulpcheck.props.verdicts.typical import GROSS

# The longest sums of one band of sizes are within this factor of each other.
BAND = 8
# A band that is seen less finely than this gets a case for the typical-error test, if it has had none.
FINE = 2.0**-8
_ATTEMPTS, _OTHER_SEEDS = 8, 6
_CHEAP, _AFFORDABLE = 2**16, 2**22  # elements of one such case; and of one for a band that is blind

Place = tuple[str, int]  # an output, and a band


class BandResolution(NamedTuple):
    """The best that any ordinary case saw of one output, among those whose longest sums were so long."""

    output: str
    direction: str
    least: int
    most: int
    resolution: float
    by_typical_error: bool
    sharper: str  # if the contract is what made it blind, one that would not

    @property
    def is_blind(self) -> bool:
        return not self.resolution < GROSS

    @property
    def sums(self) -> str:
        return f"{self.least:,}" + (f" to {self.most:,}" if self.most > self.least else "")


@dataclass
class _Band:
    least: int
    most: int
    draw: Draw | None = None  # the largest that reached it, of any values
    elements: int = -1  # of that
    has_had_mixed: bool = False
    best: Score | None = None
    blind: tuple[Judgement, str] | None = None  # the case of `best` and its output, while that is blind
    direction: str = ""
    is_open: bool = False  # in an ordinary case, the formula had no value for any element


@dataclass
class Coverage:
    """Takes in a run's cases."""

    _bands: dict[Place, _Band] = field(default_factory=dict)
    _widest: int = 0
    _widest_skipped: int = 0

    def enter(self, judgement: Judgement, draw: Draw | None) -> None:
        case = judgement.case
        width = case.first_recipe.width if case.first_recipe.rows else 0
        if judgement.outcome.skipped:
            self._widest_skipped = max(self._widest_skipped, width)
            return
        self._widest, elements = max(self._widest, width), draw.elements if draw else -1
        for name, score in judgement.scores.items():
            if score.elements and width:  # what an empty batch leaves of a statistic says nothing of sums
                place = base_name(name), math.ceil(math.log(max(score.depth, 2), BAND) - 1e-9)
                band = self._bands.setdefault(place, _Band(score.depth, score.depth))
                band.direction = case.direction(name)
                if elements > band.elements and case.is_drawn:
                    band.draw, band.elements = draw, elements
                _enter(band, judgement, name)

    def draws_for_coarse_bands(self, space: Space) -> Iterator[Draw]:
        """For each band that needs one, a case of well-mixed values. Enter each in turn."""
        for band in list(self._bands.values()):
            is_coarse = not band.has_had_mixed and not (band.best and band.best.resolution < FINE)
            if band.draw and is_coarse and (band.blind or band.draw.elements <= _CHEAP):
                yield from filter(None, [redraw(space, well_mixed(band.draw))])

    def draws_for_blind_bands(self, space: Space) -> Iterator[Draw]:
        """Plainer cases, since a drawn option or a size of 1 may be the cause. Enter each in turn."""
        for band in list(self._bands.values()):
            for choices in _plainer(band.draw) if band.draw else ():
                most = max(band.elements, _AFFORDABLE)
                if band.blind and (found := redraw(space, choices)) and found.elements <= most:
                    yield found

    def drop_blind_bands(self) -> bool:
        """Those of outputs that others see. With no time for plainer cases, they count as not reached."""
        seen = {output for (output, _), band in self._bands.items() if band.best and not band.blind}
        dropped = [place for place, band in self._bands.items() if band.blind and place[0] in seen]
        for place in dropped:
            del self._bands[place]
        return bool(dropped)

    @property
    def skips_left_nothing(self) -> bool:
        return self._widest <= 1 < self._widest_skipped

    def bands(self) -> list[BandResolution]:
        """A band in which every ordinary element was zero or negligible has none."""
        return [
            BandResolution(
                output,
                band.direction,
                band.least,
                band.most,
                float(band.best.resolution),
                bool(band.best.by_typical_error < band.best.by_bounds),
                _sharper(*band.blind) if band.blind else "",
            )
            for (output, _), band in sorted(self._bands.items(), key=_forward_first)
            if band.best
        ]

    def unjudged(self) -> dict[str, int]:
        """Outputs whose every element the formula left open in some band, with the least such sums."""
        open_bands = [
            (output, band) for (output, _), band in self._bands.items() if band.is_open and not band.best
        ]
        return {output: band.least for output, band in sorted(open_bands, key=lambda each: -each[1].least)}

    def why_blind(self, seen: BandResolution) -> str:
        bands = [each for (output, _), each in self._bands.items() if output == seen.output and each.blind]
        band = next(each for each in bands if each.least == seen.least)
        assert band.blind is not None
        judgement, name = band.blind
        formula = judgement.formulas()[name]
        found = formula.culprits(*(size // 2 for size in formula.shape))
        if judgement.scores[name].by_bounds < math.inf:
            return f"its bound is {', '.join(map(str, found[:2]))}" if found else "rounding can do as much"
        return "its bound is infinite" + (f" from {found[0]}" if found and math.isinf(found[0].share) else "")


def is_deep(space: Space) -> bool:
    """Whether the bound of some output or gradient is blind on a small, ordinary case."""
    for attempt in range(_ATTEMPTS):
        with suppress(Unfit, OutsideDomain), np.errstate(all="ignore"):
            case = plan.new_draw(space, Scenario(9, 5, WELL_MIXED), Covering(attempt)).build(space.operator)
            pairs = zip(*screened(list(case.expected(space.contract).values())), strict=True)
            relative = [(bound / np.abs(value))[np.isfinite(value) & (value != 0)] for value, bound in pairs]
            return any(np.median(each) > GROSS for each in relative if each.size)
    return False


def _forward_first(item: tuple[Place, _Band]) -> tuple[bool, Place]:
    place, band = item
    return band.direction != "forward", place


def _enter(band: _Band, judgement: Judgement, name: str) -> None:
    score = judgement.scores[name]
    band.least, band.most = min(band.least, score.depth), max(band.most, score.depth)
    band.is_open |= score.is_ordinary and score.unbounded == score.elements
    if not score.is_ordinary or not score.relative_bounds:
        return
    band.has_had_mixed |= bool(score.typical) or (judgement.case.is_vast and judgement.case.well_mixed)
    if not band.best or score.resolution < band.best.resolution:
        band.best, band.blind = score, None if score.resolution < GROSS else (judgement, name)


def well_mixed(draw: Draw) -> dict[str, object]:
    """Its sizes and options, with everything else at its plainest."""
    plainest = ("level ", "form ", "layout ", "variant ", "special")
    kept = {name: each.value for name, each in draw.choices.items() if not name.startswith(plainest)}
    return {name: WELL_MIXED if name.startswith("values ") else value for name, value in kept.items()}


def _plainer(draw: Draw) -> Iterator[dict[str, object]]:
    """With the default options; then with no size of 1 either, at which a result may cancel to nothing.

    Then on other values, since a result of few elements may do that by chance. Those keep the options,
    which may be what makes the sum long.
    """
    roomy = {
        name: 2 if name.startswith("size ") and value == 1 else value
        for name, value in well_mixed(draw).items()
    }
    for choices in [well_mixed(draw), roomy]:
        yield {name: value for name, value in choices.items() if name not in draw.recipe.options}
    yield from (roomy | {"seed": seed} for seed in range(_OTHER_SEEDS))


def _sharper(judgement: Judgement, name: str) -> str:
    """Each is tried on the case, so that none is offered that would be as blind."""
    for contract in _narrower(judgement.contract):
        if judge(judgement.case, judgement.outcome, contract, confirm=False).scores[name].resolution < GROSS:
            return contract.name
    return ""


def _narrower(contract: Contract) -> Iterable[Contract]:
    """What the device and torch's flags decided stays as it is."""
    switches = {name: getattr(contract, name) for name, value in vars(STANDARD).items() if value is None}
    wide_sums = EAGER.replace(name=EAGER.name, **switches) if contract.name == LOOSE.name else None
    candidates = [
        wide_sums or contract.replace(accumulator="auto"),
        STANDARD.replace(name=STANDARD.name, **switches),
    ]
    return [each for each in candidates if each.replace(name=contract.name) != contract]
