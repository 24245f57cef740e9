"""The simulated error of each elementwise primitive that is known better than by its bound alone."""

import math
from functools import reduce
from typing import Any

import numpy as np

from ulpcheck.oracles.arrays import asarray
from ulpcheck.oracles.engine.ball import Ball
from ulpcheck.oracles.engine.simulation import Step, moved, noise_of
from ulpcheck.oracles.engine.tables import BOUNDS, VALUES
from ulpcheck.oracles.formats import Array
from ulpcheck.oracles.rules import allowances, elementwise, grids, rounding, selection

# A comparison turns round too seldom for a few runs to show it. So each run turns those that this many times
# its own error could.
NEAR_TIE = 4


@noise_of(elementwise.add, elementwise.subtract, elementwise.multiply)
def one_rounding(step: Step, *operands: Ball, **params: Any) -> Array:
    return step.plus(step.chance.rounding(moved(step.y), step.own_bound()))


@noise_of(rounding.round)
def to_a_format(step: Step, a: Ball, sharp: bool = False, **how: Any) -> Array:
    """With `sharp` it is this very number that is rounded, so one that the format holds stays as it is."""
    bound = step.own_bound(sharp=False)
    if sharp:
        bound = np.minimum(bound, 4 * (step.own_bound() + np.abs(a.error)))
    return step.plus(step.chance.rounding(moved(a), bound))


@noise_of(*elementwise.FUNCTIONS)
def function(step: Step, *operands: Ball) -> Array:
    """An approximation in registers, and then a rounding if the result is held in a narrower format."""
    arithmetic, bound = step.m.arithmetic, step.own_bound()
    if arithmetic.working is arithmetic.registers:
        return step.plus(step.allowed(bound))
    narrowing = np.minimum(arithmetic.unit * step.y.size + arithmetic.floor, bound)
    return step.plus(step.allowed(bound - narrowing) + step.chance.again().rounding(moved(step.y), narrowing))


@noise_of(rounding.stochastic)
def to_either_neighbour(step: Step, a: Ball, **params: Any) -> Array:
    """Equal numbers round differently."""
    return step.plus(step.chance.by_position(2 * np.broadcast_to(step.own_bound(), a.value.shape)))


@noise_of(allowances.more_roundings)
def independent_roundings(step: Step, own: Ball, *, times: float, by: str) -> Array:
    return step.plus(step.chance.rounding(moved(own), step.own_bound() / math.sqrt(max(times, 1))))


@noise_of(rounding.load)
def loaded(step: Step, array: Array, **params: Any) -> Array:
    """Its error is known, and a kernel makes it or does not."""
    bound = step.own_bound()
    if not bound.any():
        return step.y.error
    value = step.m.numbers.lower(step.y.value)
    return asarray(step.chance.sign * np.copysign(bound, step.m.arithmetic.working.round(value) - value))


@noise_of(rounding.scalar)
def in_a_tensor(step: Step, array: Array) -> Array:
    """The bound of a long formula cannot tell a scalar from its nearest in storage, so nor may this."""
    in_storage = np.abs(step.m.arithmetic.storage.round(array) - array)
    size = np.fmax(step.own_bound(), np.where(np.isinf(in_storage), 0, in_storage))
    return asarray(step.chance.sign * size)


@noise_of(selection.either)
def noisiest(step: Step, *algorithms: Ball, **params: Any) -> Array:
    errors = [each.error for each in algorithms]
    return reduce(lambda a, b: np.where((np.abs(a) >= np.abs(b)) | np.isnan(a), a, b), errors)


@noise_of(elementwise.floor, elementwise.trunc, elementwise.rint, grids.quantise)
def over_a_step(step: Step, a: Ball) -> Array:
    """As a comparison is turned round."""
    if a.is_exact:
        return step.y.error
    further = Ball(step.m.numbers, a.value + NEAR_TIE * step.chance.sign * a.error)
    return step.m.numbers.lower(VALUES[step.node.primitive](step.m, further) - step.y.value)


@noise_of(grids.between, grids.on_a_grid)
def at_either_end(step: Step, *operands: Ball, **params: Any) -> Array:
    return step.plus(step.chance.shared(moved(step.y), step.own_bound()))


@noise_of(selection.compare, selection.could_be, selection.share)
def turned_round(step: Step, *operands: Ball, **params: Any) -> Array:
    m, primitive = step.m, step.node.primitive
    is_choice = primitive == selection.share  # its operands are the choices of other nodes
    wide = [
        Ball(m.numbers, moved(each)) if is_choice else each.with_error(NEAR_TIE * np.abs(each.error))
        for each in operands
    ]
    run = Ball(m.numbers, VALUES[primitive](m, *wide, **params))
    doubt = BOUNDS[primitive](m, run, *wide, **params)
    is_down = run.size > 0.5
    if (is_tied := run.size == 0.5).any():
        # Each gets the whole or nothing. How many get it differs from run to run, as a tie's length does.
        is_down = is_down | (is_tied & (step.chance.by_position(run.size) < step.chance.phase - 0.5))
    return m.numbers.lower(run.value - step.y.value) + np.where(is_down, -doubt, doubt)


@noise_of(selection.select)
def selected(step: Step, condition: Ball, a: Ball, b: Ball) -> Array:
    """A choice between equals, such as a condition of one half, goes the other way."""
    if not condition.error.any():
        return step.y.error
    other = np.where(condition.size > 0.5, moved(b), moved(a))
    return np.where(condition.error != 0, step.m.numbers.lower(other - step.y.value), step.y.error)
