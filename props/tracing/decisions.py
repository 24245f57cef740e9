"""Discrete steps: an index, a mask or a branch that computed numbers decide, and the mask of a dropout.

The exact values decide each one. Where rounding could turn one round, the function is traced again with the
other answer, and whatever that changes is left unjudged, unless the kernel's own answers are known. A number
that is taken out by `item()` is moved to each end of its bound, and what that changes is admitted.
"""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np

from ulpcheck.errors import OutsideDomain, Undecided
from ulpcheck.oracles.bounded import Bounded
from ulpcheck.oracles.formats import FLOAT16, FLOAT32, Array, Format, Shape
from ulpcheck.oracles.parts.rewriting import screened
from ulpcheck.props.tracing.ranking import LONGEST_TIE, Indices, Ranking

# A mask holds 1 for an element that is kept, 0 for one that is dropped, and this where that is not known.
UNKNOWN = 0.5
# Each takes two more traces. Any further ones are moved together, as a discrete step is turned.
_MOST_NUMBERS = 4
# Stands for an infinite constant. Its exp overflows as the constant's does, so that a pole remains one.
_LARGE = 2.0**14
_UNBOUNDED_FLOAT16 = Format("float16, unbounded", FLOAT16.precision, FLOAT32.max_exponent, -14)


class Dropout(NamedTuple):
    shape: Shape
    keep: float  # the chance of each bit


@dataclass(frozen=True)
class Answers:
    """What a kernel is taken to have done where the reference leaves it a choice."""

    indices: Mapping[int, Array] = field(default_factory=dict)  # by the number of the ranking
    masks: Sequence[Array] | None = None  # of its dropouts; by default they keep everything
    saturates: bool = False  # a cast to fp8 gives the largest number for whatever lies past it
    turn: int = 0  # which of the other answers each doubtful step gets, from 1
    moved: tuple[int, int] | None = None  # which doubtful number is moved, from 1, and which way
    # These two are no kernel's, but show what caused an element to be open.
    is_finite: bool = False  # each infinite or NaN constant is replaced
    is_unbounded: bool = False  # float16 never overflows


@dataclass
class Decisions:
    """Those of one trace. It also counts the other answers that are to be tried."""

    answers: Answers
    turns: int = 0
    numbers: int = 0  # that were taken out in doubt
    has_too_many: bool = False  # a step has more answers than the other traces try
    rankings: list[Ranking] = field(default_factory=list)
    returned: dict[str, Indices] = field(default_factory=dict)  # the results that are a ranking's indices
    dropouts: list[Dropout] = field(default_factory=list)
    nonfinite: set[str] = field(default_factory=set)  # "inf" and "nan", if a constant or a cast gives one
    may_saturate: bool = False

    def choose(self, exact: Array, others: Sequence[Array]) -> Array:
        others, turn = [each for each in others if not np.array_equal(each, exact)], self.answers.turn
        self.turns = max(self.turns, len(others))
        return others[(turn - 1) % len(others)] if turn and others else exact

    def rank(self, x: Bounded, ranks: Sequence[int] = (0,), **how: Any) -> Indices:
        """Along the last axis. `how` is as for a Ranking."""
        ranking = Ranking(x, np.array(ranks, int), self.answers.indices.get(len(self.rankings)), **how)
        if ranking.in_any_order and ranking.given is None:
            ranking.ranks = self.choose(ranking.ranks, [np.roll(ranking.ranks, 1)])
        self.rankings.append(ranking)
        return Indices(ranking, np.arange(math.prod(ranking.shape)).reshape(ranking.shape))

    def settle_indices(self, indices: Indices) -> Array:
        self.has_too_many |= bool((indices.tied() > LONGEST_TIE).any())
        exact, *others = indices.ways()
        return self.choose(exact, others)

    def settle(self, x: Bounded, is_mask: bool) -> Array:
        """Computed integers or a mask, as numbers."""
        (exact,), (bound,) = screened([x])
        if is_mask:
            return self.choose(exact, [np.where(bound > 0, answer, exact) for answer in (0, 1)])
        if not np.isfinite(exact).all():
            raise OutsideDomain("an integer is made of a number that is not finite")
        if not (bound <= 1).all():
            self.has_too_many = True
            return exact
        return self.choose(exact, [exact - bound, exact + bound])

    def number(self, x: Bounded) -> float:
        (exact,), (bound,) = screened([x])
        if not bound.any() or not np.isfinite(exact).all():
            return float(exact.item())
        if not np.isfinite(bound).all():
            raise Undecided("a number that may have overflowed is taken out of its tensor")
        if self.numbers == _MOST_NUMBERS:
            return float(self.choose(exact, [exact - bound, exact + bound]).item())
        self.numbers += 1
        which, way = self.answers.moved or (0, 0)
        return float((exact + way * bound if which == self.numbers else exact).item())

    def mask(self, shape: Shape, keep: float) -> Array:
        """Of the next dropout."""
        if not 0 < keep < 1:
            return np.full(shape, float(keep))
        masks, number = self.answers.masks, len(self.dropouts)
        self.dropouts.append(Dropout(shape, keep))
        if masks is not None and (number >= len(masks) or masks[number].shape != shape):
            raise OutsideDomain("the reference's dropouts depend on its earlier masks")
        return np.ones(shape) if masks is None else masks[number]

    def constant(self, value: Array) -> Array:
        """Floating-point numbers that the function itself writes or holds."""
        if np.isfinite(value).all():
            return value
        self.nonfinite |= {"inf", "nan"} if np.isnan(value).any() else {"inf"}
        if not self.answers.is_finite:
            return value
        stand_in = np.nan_to_num(value.astype(np.float64), nan=1, posinf=_LARGE, neginf=-_LARGE)
        return stand_in.astype(value.dtype)

    def cast_to(self, format: Format) -> Format:
        """The format, with what it makes of a number past its largest."""
        if format is FLOAT16 and self.answers.is_unbounded:
            return _UNBOUNDED_FLOAT16
        if not format.quantises or format.beyond == format.largest:
            return format
        self.may_saturate = True
        self.nonfinite.add(str(format.beyond))
        return format.saturating if self.answers.saturates or self.answers.is_finite else format
