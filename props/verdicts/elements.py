"""The first test, of each element against its bound: the screen, and mpmath for whatever matters."""

from collections.abc import Iterator, Mapping, Sequence

import numpy as np

from ulpcheck.oracles.bounded import Bounded
from ulpcheck.oracles.engine.numbers import MPMATH, Evaluator
from ulpcheck.oracles.engine.plans import operations, planned
from ulpcheck.oracles.engine.regions import cut
from ulpcheck.oracles.engine.tiling import Evaluation
from ulpcheck.oracles.formats import Array
from ulpcheck.props.verdicts.scores import Element, Score, measured, tiles

# Operations, or about a minute of mpmath. An element that needs more, such as the mean of millions of
# losses, keeps the screen's verdict, and its report names the screen.
AFFORDABLE = 20_000_000
_CHEAP = 1000  # the worst element of a pass is confirmed too, if it needs no more
_CONFIRMED = 10  # wrong outputs, as many as a message shows. An optimiser may have hundreds.


def scored(
    formulas: Mapping[str, Bounded], outputs: Mapping[str, Array], evaluation: Evaluation, confirm: bool
) -> dict[str, Score]:
    """`evaluation` is of the formulas. With `confirm`, mpmath has checked any failure."""
    scores = {name: Score(depth=formula.node.longest_sum) for name, formula in formulas.items()}
    for name, region, tile in tiles(formulas, outputs, evaluation):
        scores[name].add(tile, region, evaluation.numbers.doubt(formulas[name].arithmetic))
    failing = 0
    for name in scores if evaluation.numbers is not MPMATH else ():
        scores[name] = _settled(scores[name], formulas[name], outputs[name], confirm and failing < _CONFIRMED)
        failing += bool(scores[name].failing)
    return scores


def scored_alone(formula: Bounded, got: Array, numbers: Evaluator, confirm: bool = False) -> Score:
    return scored({"": formula}, {"": got}, Evaluation(numbers, [formula.node]), confirm)[""]


def _settled(score: Score, formula: Bounded, got: Array, confirm: bool) -> Score:
    """Lets mpmath confirm the worst failure, or where the screen found none, decide the close calls."""
    worst = [score.worst] if confirm and score.worst and score.worst.ratio else []
    if score.failing:
        for confirmed in _by_mpmath(worst, formula, got, AFFORDABLE):
            if confirmed.ratio <= 1:  # the screen was wrong, so none of its findings here can stand
                return scored_alone(formula, got, MPMATH)
            score.worst = confirmed
        return score
    # A sum's tiny terms can be lost on the screen too, and its error is then as large as the bound.
    doubted, most = (score.close_calls, AFFORDABLE) if score.close_calls else (worst, _CHEAP)
    for decided in _by_mpmath(doubted, formula, got, most):
        score.failing += decided.ratio > 1
        score.consider(decided)
    return score


def _by_mpmath(elements: Sequence[Element], formula: Bounded, got: Array, most: int) -> Iterator[Element]:
    """Those elements again, from only what they depend on. None, if that takes over `most` operations."""
    requests = [(formula.node, each.region) for each in elements]
    needs = planned(requests)
    if not requests or sum(operations(*each) for each in needs) > most:
        return
    for each, ball in zip(elements, Evaluation(MPMATH, [formula.node]).balls(requests), strict=True):
        score = Score()
        with np.errstate(all="ignore"):
            tile = measured(cut(got, each.region), ball, formula.arithmetic)
        score.add(tile, each.region, MPMATH.doubt(formula.arithmetic))
        yield from filter(None, [score.worst])
