"""Discrete steps: an index, a mask or a branch that computed numbers decide.

The exact values decide each one. Where rounding could turn one round, the function is traced again with the
other answer, and whatever that changes is left unjudged, unless the kernel's own `Answers` are known. A
number that is taken out by `item()` is moved to each end of its bound, and what that changes is admitted.
"""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cache, partial

import numpy as np

from ulpcheck.errors import OutsideDomain, Undecided
from ulpcheck.oracles.arithmetic import Arithmetic
from ulpcheck.oracles.arrays import asarray
from ulpcheck.oracles.bounded import Bounded
from ulpcheck.oracles.engine.ball import Ball
from ulpcheck.oracles.engine.numbers import screen_for
from ulpcheck.oracles.formats import FLOAT16, FLOAT32, FLOAT64, Array, Format
from ulpcheck.oracles.functions import undefined
from ulpcheck.oracles.parts.rewriting import found_later, screened
from ulpcheck.oracles.rules.allowances import allowance
from ulpcheck.props.tracing.ranking import TURNED, Indices, Ranking

# Each takes two more traces. Any further ones are moved together, as a discrete step is turned.
_MOST_NUMBERS = 4
# The bounds of two traces that add the same terms, in any order, are within this factor.
_SAME_TERMS = 1.25
# Stands for an infinite constant. Its exp overflows as the constant's does, so that a pole remains one.
_LARGE = 2.0**14
_UNBOUNDED_FLOAT16 = Format("float16, unbounded", FLOAT16.precision, FLOAT32.max_exponent, -14)


@dataclass(frozen=True)
class Answers:
    """What a kernel is taken to have done where the reference leaves it a choice."""

    indices: Mapping[int, Array] = field(default_factory=dict)  # by the number of the ranking
    saturates: bool = False  # a cast to fp8 gives the largest number for whatever lies past it
    # These two are no kernel's, but show what caused an element to be open.
    is_finite: bool = False  # each infinite or NaN constant is replaced
    is_unbounded: bool = False  # float16 never overflows


@dataclass
class Decisions:
    """Those of one trace. In the first they are all exact, and it counts what the others must try."""

    answers: Answers = field(default_factory=Answers)
    turn: int = 0  # which of the other answers each doubtful step gets, from 1
    moved: tuple[int, int] | None = None  # which doubtful number is moved, and which way
    turns: int = 0
    numbers: int = 0
    has_too_many: bool = False  # a step has more answers than the other traces try
    steps: int = 0  # how many rankings it has met
    rankings: dict[int, Ranking] = field(default_factory=dict)  # those that were made, by number
    returned: dict[str, Indices] = field(default_factory=dict)  # the results that are a ranking's indices
    nonfinite: set[str] = field(default_factory=set)  # "inf" and "nan", if a constant or a cast gives one
    may_saturate: bool = False

    @property
    def is_first(self) -> bool:
        return not (self.turn or self.moved)

    @property
    def is_next_answered(self) -> bool:
        return self.steps in self.answers.indices

    def choose(self, exact: Array, others: Sequence[Array]) -> Array:
        others = [each for each in others if not np.array_equal(each, exact)]
        self.turns = max(self.turns, len(others))
        return others[(self.turn - 1) % len(others)] if self.turn and others else exact

    def rank(
        self, make: Callable[[Array | None], Ranking], arranged: Callable[[Bounded], Bounded]
    ) -> Indices:
        """`make` is given the kernel's own indices, if they are known."""
        step, self.steps = self.steps, self.steps + 1

        def ranking() -> Ranking:
            if step not in self.rankings:
                self.rankings[step] = make(self.answers.indices.get(step))
            return self.rankings[step]

        return Indices(step, ranking, arranged)

    def settle(self, choices: Sequence[Bounded], is_mask: bool) -> Array:
        """Integers or a mask, as numbers. With no other `choices`, their bounds give those."""
        (exact, *others), (bound, *_) = screened(choices)
        if is_mask:
            return self.choose(exact, [np.where(bound > 0, answer, exact) for answer in (0, 1)])
        if not np.isfinite(exact).all():
            raise OutsideDomain("an integer is made of a number that is not finite")
        if not (bound <= 1).all():
            self.has_too_many = True
            return exact
        return self.choose(exact, others or [exact - bound, exact + bound])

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
        return _saturating(format) if self.answers.saturates or self.answers.is_finite else format

    def number(self, x: Bounded) -> float:
        (exact,), (bound,) = screened([x])
        if not bound.any() or not np.isfinite(exact).all():
            return float(exact.item())
        if not np.isfinite(bound).all():
            raise Undecided("a number that may have overflowed is taken out of its tensor")
        self.numbers += 1
        if self.numbers > _MOST_NUMBERS:
            return float(self.choose(exact, [exact - bound, exact + bound]).item())
        way = self.moved[1] if self.moved and self.moved[0] == self.numbers else 0
        return float((exact + way * bound).item())

    def others(self) -> tuple[list["Decisions"], list["Decisions"]]:
        """Those that turn steps round, and those that move a number, in pairs."""
        numbers = range(1, min(self.numbers, _MOST_NUMBERS) + 1)
        return (
            [Decisions(self.answers, turn=turn + 1) for turn in range(self.turns)],
            [Decisions(self.answers, moved=(number, way)) for number in numbers for way in (-1, 1)],
        )


@cache
def _saturating(format: Format) -> Format:
    return replace(format, name=f"{format.name}, saturating", beyond=format.largest)


class Whichever:
    """Makes one result from those of all the traces, of which the first `turns` turned a step round."""

    def __init__(self, turns: int) -> None:
        self._turns = turns
        self._waiting: dict[Bounded, Sequence[Bounded]] = {}
        self._changed: dict[Bounded, Array] = {}

    def __call__(self, own: Bounded, *others: Bounded) -> Bounded:
        if any(each.shape != own.shape for each in others):
            raise Undecided(f"{TURNED}, and change a result's shape")
        turned, moved = others[: self._turns], others[self._turns :]
        for down, up in zip(moved[::2], moved[1::2], strict=True):
            own = own.admitting(as_a_number_moves, down, up)
        if not turned:
            return own
        self._waiting[key := Bounded(own.node)] = turned
        return undefined(own, found_later(own, "turned", partial(self._where_changed, key)), TURNED)

    def _where_changed(self, result: Bounded) -> Array:
        """Found for all the results at once, since they share most of their steps."""
        if result not in self._changed:
            waiting = dict(self._waiting)
            balls = zip(*screened([each for others in waiting.values() for each in others]), strict=True)
            for (own, others), exact, bound in zip(waiting.items(), *screened(list(waiting)), strict=True):
                self._changed[own] = _differing(own, exact, bound, [next(balls) for _ in others])
                self._waiting.pop(own, None)
        return self._changed[result]


@allowance
def as_a_number_moves(arithmetic: Arithmetic, own: Ball, down: Ball, up: Ball) -> Array:
    return np.maximum(own.numbers.size(down.value - own.value), own.numbers.size(up.value - own.value))


def _differing(own: Bounded, exact: Array, bound: Array, others: Sequence[tuple[Array, Array]]) -> Array:
    """By more than the screen's own error. Other terms that come to the same value show in their bound."""
    with np.errstate(all="ignore"):
        noise = screen_for(own.arithmetic).doubt(own.arithmetic) * bound + FLOAT64.spacing(np.abs(exact))
        same = [
            ((value == exact) | (np.abs(value - exact) <= noise)) & ~(its_bound > _SAME_TERMS * bound)
            for value, its_bound in others
        ]
    return asarray(~np.all(same, 0) * 1.0)
