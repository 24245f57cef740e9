"""What a run could see: for each output, in each band of sizes, on ordinary values."""

import math
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import NamedTuple

from ulpcheck.oracles.contracts import EAGER, LOOSE, STANDARD
from ulpcheck.props.cases.operator import base_name
from ulpcheck.props.cases.plan import Draw, Space, redraw
from ulpcheck.props.cases.values import WELL_MIXED
from ulpcheck.props.verdicts.account import WARNING
from ulpcheck.props.verdicts.judge import Judgement, judge
from ulpcheck.props.verdicts.scores import Score
from ulpcheck.props.verdicts.typical import GROSS

# The longest sums of one band of sizes are within this factor of each other.
BAND = 8
# A band that is seen less finely than this gets a case for the typical-error test, if it has had none.
FINE = 2.0**-8
_OTHER_SEEDS = 6
_CHEAP, _AFFORDABLE = 2**16, 2**22  # elements of one such case; and of one for a band that is blind
_ONLY_TRIVIAL = "the kernel refused every case wider than 1; pass a shape= that it takes"
_REMEDY = "pass a shape= without such sums, a wider dtype=, or a formula for fewer steps"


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


@dataclass
class _Band:
    output: str
    direction: str
    least: int
    most: int
    draw: Draw | None = None  # the largest that reached it, of any values
    has_had_mixed: bool = False
    best: Score | None = None
    blind: tuple[Judgement, str] | None = None  # the case of `best` and its output, while that is blind
    is_open: bool = False  # in an ordinary case, the formula had no value for any element

    @property
    def needs_mixed(self) -> bool:
        is_coarse = not self.has_had_mixed and not (self.best and self.best.resolution < FINE)
        return bool(self.draw and is_coarse and (self.blind or self.draw.elements <= _CHEAP))

    def enter(self, judgement: Judgement, name: str, draw: Draw | None) -> None:
        case, score = judgement.case, judgement.scores[name]
        if draw and case.is_drawn and (not self.draw or draw.elements > self.draw.elements):
            self.draw = draw
        self.least, self.most = min(self.least, score.depth), max(self.most, score.depth)
        self.is_open |= score.is_ordinary and score.unbounded == score.elements
        if score.is_ordinary and score.relative_bounds:
            self.has_had_mixed |= bool(score.typical) or (case.is_vast and case.well_mixed)
            if not self.best or score.resolution < self.best.resolution:
                self.best, self.blind = score, None if score.resolution < GROSS else (judgement, name)


@dataclass
class Coverage:
    """Takes in a run's cases."""

    _bands: dict[tuple[str, int], _Band] = field(default_factory=dict)
    _widest: int = 0
    _widest_skipped: int = 0

    def enter(self, judgement: Judgement, draw: Draw | None) -> None:
        case = judgement.case
        width = case.first_recipe.width if case.first_recipe.rows else 0
        if judgement.outcome.skipped:
            self._widest_skipped = max(self._widest_skipped, width)
            return
        self._widest = max(self._widest, width)
        for name, score in judgement.scores.items():
            if score.elements and width:  # what an empty batch leaves of a statistic says nothing of sums
                new = _Band(base_name(name), case.direction(name), score.depth, score.depth)
                place = new.output, math.ceil(math.log(max(score.depth, 2), BAND) - 1e-9)
                self._bands.setdefault(place, new).enter(judgement, name, draw)

    def further_draws(self, space: Space) -> Iterator[Draw]:
        """Well-mixed values for each band that needs them, then plainer cases for blind ones. Enter each."""
        for band in list(self._bands.values()):
            if band.draw and band.needs_mixed:
                yield from filter(None, [redraw(space, well_mixed(band.draw))])
        for band, draw in [(each, each.draw) for each in self._bands.values() if each.draw]:
            most = max(draw.elements, _AFFORDABLE)
            for choices in _plainer(draw):
                if band.blind and (found := redraw(space, choices)) and found.elements <= most:
                    yield found

    def drop_blind_bands(self) -> dict[object, str]:
        """With no time for further cases, they count as not reached if others see the output. Gives notes."""
        seen = {each.output for each in self._bands.values() if each.best and not each.blind}
        unseen = [place for place, x in self._bands.items() if x.blind or (x.needs_mixed and not x.best)]
        dropped = {place: self._bands.pop(place) for place in unseen if place[0] in seen}
        cut = f"{WARNING}the time ran out before the last size with long sums"
        return {place: f"{cut}, so {_unseen(x, x.most)}; allow more" for place, x in dropped.items()}

    @property
    def doubt(self) -> str | None:
        return _ONLY_TRIVIAL if self._widest <= 1 < self._widest_skipped else None

    def written_up(self) -> tuple[list[BandResolution], list[str]]:
        """The resolutions, and notes. A band has none if every ordinary element was zero or negligible."""
        bands = sorted(self._bands.values(), key=lambda x: (x.direction != "forward", x.output, x.least))
        found, notes = [], dict[object, str]()
        for band in bands:
            output, best, sharper = band.output, band.best, _sharper(*band.blind) if band.blind else ""
            if best:
                figures = float(best.resolution), bool(best.by_typical_error < best.by_bounds)
                found.append(BandResolution(output, band.direction, band.least, band.most, *figures, sharper))
            elif band.is_open:
                note = f"no element of {output} was judged where its longest sum has {band.least:,} terms"
                notes.setdefault(("open", output), WARNING + note)
            if band.blind and output not in notes:
                own = [each for each in bands if each.output == output and each.best]
                where = _unseen(band, max(each.most for each in own if each.blind))
                warning = WARNING if sharper and not all(each.blind for each in own) else ""
                contract = f"contract {band.blind[0].contract.name} admits one, and {sharper} does not"
                notes[output] = f"{warning}{where}: {contract if sharper else _why_blind(*band.blind)}"
        return found, list(notes.values())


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
    roomy = well_mixed(draw) | {name: 2 for name, size in draw.sizes.items() if size == 1}
    for choices in [well_mixed(draw), roomy]:
        yield {name: value for name, value in choices.items() if name not in draw.recipe.options}
    yield from (roomy | {"seed": seed} for seed in range(_OTHER_SEEDS))


def _unseen(band: _Band, most: int) -> str:
    sums = f"{band.least:,}" + (f" to {most:,}" if most > band.least else "")
    return f"a gross error in {band.output} would not have been seen where its longest sum has {sums} terms"


def _why_blind(judgement: Judgement, name: str) -> str:
    formula = judgement.formulas()[name]
    found = formula.culprits(*(size // 2 for size in formula.shape))
    if judgement.scores[name].by_bounds < math.inf:
        why = f"its bound is {', '.join(map(str, found[:2]))}" if found else "rounding can do as much"
    else:
        why = "its bound is infinite" + (f" from {found[0]}" if found and math.isinf(found[0].share) else "")
    return f"{why}; {_REMEDY}"


def _sharper(judgement: Judgement, name: str) -> str:
    """A narrower contract, which is tried on the case. What the device and torch's flags decided stays."""
    own = judgement.contract
    switches = {field: getattr(own, field) for field, value in vars(STANDARD).items() if value is None}
    eager, standard = (each.replace(name=each.name, **switches) for each in (EAGER, STANDARD))
    for contract in [eager if own.name == LOOSE.name else own.replace(accumulator="auto"), standard]:
        if contract.replace(name=own.name) != own:
            score = judge(judgement.case, judgement.outcome, contract, confirm=False).scores[name]
            if score.resolution < GROSS:
                return contract.name
    return ""
