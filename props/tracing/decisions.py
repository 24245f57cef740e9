"""Discrete steps: an index, a mask or a branch that computed numbers decide.

The exact values decide each one. Where rounding could turn one round, the function is traced again with the
other answer, and whatever that changes is left unjudged. A number that is taken out by `item()` is moved to
each end of its bound in the same way, and what that changes is admitted.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial

import numpy as np

from ulpcheck.errors import OutsideDomain
from ulpcheck.oracles.arithmetic import Arithmetic
from ulpcheck.oracles.arrays import asarray
from ulpcheck.oracles.bounded import Bounded
from ulpcheck.oracles.engine.ball import Ball
from ulpcheck.oracles.engine.numbers import screen_for
from ulpcheck.oracles.formats import FLOAT64, Array
from ulpcheck.oracles.functions import undefined
from ulpcheck.oracles.parts.rewriting import found_later, screened
from ulpcheck.oracles.rules.allowances import allowance

TURNED = "rounding could turn a discrete step round"
# Each takes two more traces. Any further ones are moved together, as a discrete step is turned.
_MOST_NUMBERS = 4
# The bounds of two traces that add the same terms, in any order, are within this factor.
_SAME_TERMS = 1.25


@dataclass
class Decisions:
    """Those of one trace. In the first they are all exact, and it counts what the others must try."""

    turn: int = 0  # which of the other answers each doubtful step gets, from 1
    moved: tuple[int, int] | None = None  # which doubtful number is moved, and which way
    turns: int = 0
    numbers: int = 0

    def choose(self, exact: Array, others: Sequence[Array]) -> Array:
        others = [each for each in others if not np.array_equal(each, exact)]
        self.turns = max(self.turns, len(others))
        return others[(self.turn - 1) % len(others)] if self.turn and others else exact

    def settle(self, choices: Sequence[Bounded], is_mask: bool) -> Array:
        """Integers or a mask, as numbers. With no other `choices`, their bounds give those."""
        (exact, *others), (bound, *_) = screened(choices)
        if is_mask:
            return self.choose(exact, [np.where(bound > 0, answer, exact) for answer in (0, 1)])
        if not np.isfinite(exact).all() or not (bound <= 1).all():
            raise OutsideDomain(f"{TURNED} in too many ways")
        return self.choose(exact, others or [exact - bound, exact + bound])

    def number(self, x: Bounded) -> float:
        (exact,), (bound,) = screened([x])
        if not bound.any() or not np.isfinite(exact).all():
            return float(exact.item())
        if not np.isfinite(bound).all():
            raise OutsideDomain("a number that may have overflowed is taken out of its tensor")
        self.numbers += 1
        if self.numbers > _MOST_NUMBERS:
            return float(self.choose(exact, [exact - bound, exact + bound]).item())
        way = self.moved[1] if self.moved and self.moved[0] == self.numbers else 0
        return float((exact + way * bound).item())

    def others(self) -> tuple[list["Decisions"], list["Decisions"]]:
        """Those that turn steps round, and those that move a number, in pairs."""
        numbers = range(1, min(self.numbers, _MOST_NUMBERS) + 1)
        return (
            [Decisions(turn=turn + 1) for turn in range(self.turns)],
            [Decisions(moved=(number, way)) for number in numbers for way in (-1, 1)],
        )


class Whichever:
    """Makes one result from those of all the traces, of which the first `turns` turned a step round."""

    def __init__(self, turns: int) -> None:
        self._turns = turns
        self._waiting: dict[Bounded, Sequence[Bounded]] = {}
        self._changed: dict[Bounded, Array] = {}

    def __call__(self, own: Bounded, *others: Bounded) -> Bounded:
        if any(each.shape != own.shape for each in others):
            raise OutsideDomain(f"{TURNED}, and change a result's shape")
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
