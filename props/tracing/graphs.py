"""Joining the traces of one call into one graph: the first, and those that give its steps other answers."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from ulpcheck.errors import Undecided
from ulpcheck.oracles.arithmetic import Arithmetic
from ulpcheck.oracles.arrays import asarray
from ulpcheck.oracles.bounded import Bounded
from ulpcheck.oracles.engine.ball import Ball
from ulpcheck.oracles.engine.numbers import screen_for
from ulpcheck.oracles.formats import FLOAT64, Array
from ulpcheck.oracles.functions import undefined, with_gradient
from ulpcheck.oracles.gradients import with_gradients_of
from ulpcheck.oracles.parts.regrouping import in_any_grouping
from ulpcheck.oracles.parts.rewriting import found_later, screened
from ulpcheck.oracles.rules.allowances import allowance
from ulpcheck.props.tracing.decisions import Answers, Decisions
from ulpcheck.props.tracing.ranking import TURNED

# The bounds of two traces that add the same terms, in any order, are within this factor.
_SAME_TERMS = 1.25


class Run(NamedTuple):
    """One trace of a call."""

    returned: Any  # by the code itself
    results: dict[str, Bounded]
    decisions: Decisions
    inputs: list[Bounded]


def joined(first: Run, again: Callable[[Answers], Run], stored: list[Bounded]) -> dict[str, Bounded]:
    """The runs' inputs stand for the `stored` arrays."""
    _, results, decisions, inputs = first
    if decisions.has_too_many and decisions.returned:  # all is open, until the kernel's own indices are known
        gradients = [(x, lambda g, _, x=x: undefined(x, 1, TURNED)) for x in inputs]
        return {name: with_gradient(undefined(y, 1, TURNED), *gradients) for name, y in results.items()}
    answers = [replace(decisions.answers, turn=at + 1) for at in range(decisions.turns)]
    for number in range(1, decisions.numbers + 1):
        answers += [replace(decisions.answers, moved=(number, way)) for way in (-1, 1)]
    runs = [first] if decisions.has_too_many else [first, *map(again, answers)]
    if any(each.decisions.has_too_many for each in runs):
        raise Undecided(f"{TURNED} in too many ways")
    if any(each.results.keys() != results.keys() for each in runs):
        raise Undecided(f"{TURNED}, and change what is returned")
    if answers:
        combine = _Whichever(decisions.turns)
        spellings = {name: [each.results[name] for each in runs] for name in results}
        results = {name: with_gradients_of(combine(*x), x, inputs, combine) for name, x in spellings.items()}
    return {name: in_any_grouping(each, stored) for name, each in results.items()}


class _Whichever:
    """Makes one result from that of the first run, of `turns` that turned a step round, and of the rest."""

    def __init__(self, turns: int) -> None:
        self._turns = turns
        self._spellings: list[list[Bounded]] = []
        self._changed: dict[int, Array] = {}

    def __call__(self, own: Bounded, *others: Bounded) -> Bounded:
        if any(each.shape != own.shape for each in others):
            raise Undecided(f"{TURNED}, and change a result's shape")
        turned, moved = others[: self._turns], others[self._turns :]
        for down, up in zip(moved[::2], moved[1::2], strict=True):
            own = own.admitting(as_a_number_moves, down, up)
        if not turned:
            return own
        changed = found_later(own, "turned", partial(self._where_changed, len(self._spellings)))
        self._spellings.append([own, *turned])
        return undefined(own, changed, TURNED)

    def _where_changed(self, number: int) -> Array:
        """Found for all the results at once, since they share most of their steps."""
        if number not in self._changed:
            waiting = {at: each for at, each in enumerate(self._spellings) if at not in self._changed}
            balls = zip(*screened([x for each in waiting.values() for x in each]), strict=True)
            for at, spellings in waiting.items():
                self._changed[at] = _differing(spellings[0].arithmetic, [next(balls) for _ in spellings])
        return self._changed[number]


@np.errstate(all="ignore")
def _differing(arithmetic: Arithmetic, balls: Sequence[tuple[Array, Array]]) -> Array:
    """From the first, by more than the screen's error. Other terms with the same sum show in their bound."""
    (exact, bound), *others = balls
    noise = screen_for(arithmetic).doubt(arithmetic) * bound + FLOAT64.spacing(np.abs(exact))
    same = [
        ((value == exact) | (np.abs(value - exact) <= noise)) & ~(its_bound > _SAME_TERMS * bound)
        for value, its_bound in others
    ]
    return asarray(~np.all(same, 0) * 1.0)


@allowance
def as_a_number_moves(arithmetic: Arithmetic, own: Ball, down: Ball, up: Ball) -> Array:
    return np.maximum(own.numbers.size(down.value - own.value), own.numbers.size(up.value - own.value))
