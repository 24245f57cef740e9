"""A reference is its own first kernel. Where it fails too, a kernel that is no further off is excused.

A gross error is excused only if it is the reference's own.
"""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import replace
from typing import TYPE_CHECKING

import numpy as np
import torch

from ulpcheck.errors import OutsideDomain
from ulpcheck.oracles.bounded import Bounded
from ulpcheck.oracles.engine.regions import cut
from ulpcheck.oracles.formats import FLOATS, Array
from ulpcheck.props.cases.case import Case
from ulpcheck.props.cases.states import USUAL, State
from ulpcheck.props.kernel.outcome import Outcome
from ulpcheck.props.kernel.signature import bind
from ulpcheck.props.kernel.training import perform
from ulpcheck.props.verdicts.account import REFERENCE_RAISES
from ulpcheck.props.verdicts.scores import Score, measure, tiles
from ulpcheck.props.verdicts.typical import Typical

if TYPE_CHECKING:
    from ulpcheck.props.verdicts.judge import Judgement

# An error is gross from this share of its element, or of the typical one if that is more.
_SLIGHT = 1 / 4


def beside_the_reference(
    judgement: Judgement, formulas: dict[str, Bounded], judged: Callable[..., Judgement]
) -> Judgement:
    """Raises OutsideDomain if the reference raises on the case, as it may on a layout."""
    case, outcome = judgement.case, judgement.outcome
    own = references_own(case, outcome.device)
    if _has_raised(own):
        # Were it to raise on every call, as in a backward pass, no wrong result would be left to fail.
        plain = replace(case, placements={})
        if _has_raised(outcome) or not _has_raised(references_own(plain, outcome.device, USUAL)):
            raise OutsideDomain(REFERENCE_RAISES)
    if outcome.masks is not None:  # the reference drew others
        return judgement
    theirs = {name: each for name, each in own.outputs.items() if name in judgement.scores}

    failing = {name: formulas[name] for name in theirs if judgement.scores[name].failing}
    mine, masks = dict(outcome.outputs), dict[str, Array]()
    for name, (exact, is_wrong, is_excused) in _compared(failing, mine, theirs).items():
        theirs[name] = _mended(theirs[name], exact, is_wrong)
        if is_excused.any():
            mine[name], masks[name] = _mended(mine[name], exact, is_excused), is_excused
    found = judged(replace(outcome, outputs=mine)) if masks else judgement
    for name, mask in masks.items():
        found.scores[name].excused = mask
    excused = {name: int(mask.sum()) for name, mask in masks.items()}

    pooled = [name for name in theirs if found.scores[name].is_atypical]
    conserved = [each for each in found.mismatches if each.cause == "invariant"]
    if pooled or conserved:
        is_same = all(theirs[name].tobytes() == mine[name].tobytes() for name in theirs)
        wanted = theirs if conserved else {name: theirs[name] for name in pooled}
        other = found if is_same else judged(Outcome(wanted), partial=True)
        for name in pooled:
            if is_same or _is_no_worse(found.scores[name], other.scores[name].typical):
                found.scores[name].typical, excused[name] = None, found.scores[name].elements
                found.scores[name].aside = "the reference fails it too"
        shared = [each for each in conserved if each in other.mismatches]
        found.mismatches = [each for each in found.mismatches if each not in shared]
        excused |= {each.subject: excused.get(each.subject, 0) + 1 for each in shared}
    found.outcome, found.excused = outcome, excused
    found.operations, found.work = judgement.operations, 2 * judgement.work  # the bounds were found twice
    return found


def references_own(case: Case, device: str, state: State | None = None) -> Outcome:
    """In the case's own state unless given another, but with no buffer for the output."""
    assert case.operator.call is not None
    called = case.in_state(state or replace(case.state, out="", alias="")) if case.recipe else case
    return perform(bind(case.operator, None), called, torch.device(device), case.operator.call.overwrites)


def _has_raised(outcome: Outcome) -> bool:
    return bool(outcome.skipped) or any(each.cause == "exception" for each in outcome.problems)


@np.errstate(all="ignore")
def _compared(
    formulas: dict[str, Bounded], mine: dict[str, Array], theirs: dict[str, Array]
) -> dict[str, tuple[Array, Array, Array]]:
    """Of each output: its exact value, where the reference is wrong, and where that excuses the kernel."""
    found = {
        n: (np.empty(x.shape), np.zeros(x.shape, bool), np.zeros(x.shape, bool)) for n, x in formulas.items()
    }
    for name, region, (got, ball, error, _, ratio, _) in tiles(formulas, mine):
        arithmetic, box = formulas[name].arithmetic, tuple(slice(*span) for span in region)
        their_error, _, their_ratio = measure(own := cut(theirs[name], region), ball, arithmetic)
        limit = 1 - ball.numbers.doubt(arithmetic)  # a close call is mpmath's to decide, either way
        exact, is_wrong, is_excused = found[name]
        exact[box], is_wrong[box] = ball.numbers.lower(ball.value), their_ratio > limit
        is_no_worse = (ratio > limit) & is_wrong[box] & (error <= their_error)
        is_excused[box] = is_no_worse & _is_shared(got, own, exact[box])
    return found


def _is_shared(mine: Array, theirs: Array, exact: Array) -> Array:
    """The kernel's error is slight, or the kernel is nearer to the reference than to the exact value."""
    mine, theirs, sizes = mine.astype(np.float64), theirs.astype(np.float64), np.abs(exact)
    finite = sizes[np.isfinite(sizes)]
    error, typical = np.abs(mine - exact), np.median(finite) if finite.size else 0
    is_same = (mine == theirs) | (np.isnan(mine) & np.isnan(theirs))
    return np.asarray(is_same | (error < _SLIGHT * np.fmax(sizes, typical)) | (np.abs(mine - theirs) < error))


def _mended(array: Array, exact: Array, where: Array) -> Array:
    return np.where(where, FLOATS[array.dtype.name].round(exact).astype(array.dtype), array)


def _is_no_worse(score: Score, theirs: Typical | None) -> bool:
    """And not gross, since figures cannot show whether that would be the same error."""
    if (mine := score.typical) is None or theirs is None or not theirs.fails:
        return False
    pairs = zip(mine.figures, theirs.figures, strict=False)
    is_slight = score.squared_error < _SLIGHT**2 * score.squared_value
    return is_slight and all(own.ratio <= max(other.ratio, 1) for own, other in pairs)
