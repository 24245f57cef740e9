"""Checking what no element's bound can show, such as a sum that must be conserved."""

from collections.abc import Iterator, Mapping

import numpy as np

from ulpcheck.oracles.arithmetic import Arithmetic
from ulpcheck.oracles.bounded import Bounded, apply
from ulpcheck.oracles.engine.ball import Ball, Machine
from ulpcheck.oracles.engine.numbers import Evaluator
from ulpcheck.oracles.engine.readings import Values
from ulpcheck.oracles.engine.tables import primitive
from ulpcheck.oracles.formats import FLOAT64, FLOATS, Array, Format
from ulpcheck.oracles.parts.ties import tied_totals
from ulpcheck.oracles.rules.allowances import allowance, derived_bound
from ulpcheck.oracles.rules.rounding import rounding_error
from ulpcheck.props.cases import dtypes
from ulpcheck.props.cases.case import Case
from ulpcheck.props.cases.operator import Invariant
from ulpcheck.props.kernel.outcome import Problem
from ulpcheck.props.verdicts.elements import scored_alone
from ulpcheck.props.verdicts.scores import Score
from ulpcheck.props.verdicts.typical import GROSS


def as_bounded(case: Case, outputs: Mapping[str, Array], arithmetic: Arithmetic) -> dict[str, Bounded]:
    """An output stands for the kernel's number before its last rounding, so that rounding is its bound."""
    found = {name: Bounded.stored(array, arithmetic) for name, array in {**case.tensors, **outputs}.items()}
    for name, array in outputs.items():
        found[name] = found[name].admitting(last_rounding, to=FLOATS[dtypes.name_of(array.dtype)])
    return found


def conserved(
    case: Case, values: Mapping[str, Bounded], formulas: Mapping[str, Bounded]
) -> Iterator[Invariant]:
    """Of any traced formula: tied maxima share their gradient, and the shares add up to the whole."""
    gradients = {name: each for name, each in formulas.items() if case.direction(name) == "backward"}
    leaves = {name: Bounded(values[name].node.operands[0]).leaf for name in gradients}  # before last_rounding
    given = {name: each.array for name, each in leaves.items() if each}
    for name, are_shares, got, exact in tied_totals(gradients, given):
        quantity = "sum of shares of the upstream gradient" if are_shares else "sum"
        yield Invariant(name, f"{quantity} over the maxima tied at", got, exact)


def broken(invariant: Invariant, of_output: Score, numbers: Evaluator, confirm: bool) -> Iterator[Problem]:
    """Judges the difference of the two sides as an output that must be zero, and notes it in the score."""
    if of_output.failing:
        return
    difference = apply(discrepancy, invariant.got, invariant.exact)
    zero = np.broadcast_to(0.0, difference.shape)
    score = scored_alone(difference, zero, numbers, confirm)
    if score.failing and score.worst:
        worst, name = score.worst, invariant.output
        got, exact = (
            float(side[worst.position].evaluate(reading=Values).value)
            for side in (invariant.got, invariant.exact)
        )
        message = (
            f"{name}'s {invariant.quantity} {list(worst.position)} is {got:.9g}, "
            f"not {exact:.9g} within {worst.bound:.3g} ({worst.oracle})"
        )
        yield Problem("invariant", name, message)
        of_output.grossest = worst._replace(got=got, exact=exact)
        of_output.gross_share = worst.error / max(abs(exact), abs(got), worst.bound, FLOAT64.smallest)
    elif not of_output.by_bounds < GROSS:
        # What no element can show, the invariant may: it is then the measure of what was checked.
        seen = scored_alone(invariant.exact.admitting(bound_of, difference), zero, numbers)
        of_output.by_invariant = min(of_output.by_invariant, seen.by_bounds)


@allowance
def last_rounding(arithmetic: Arithmetic, output: Ball, *, to: Format) -> Array:
    return rounding_error(arithmetic, to, output.size + to.spacing(output.size), in_range=True)


@derived_bound
def bound_of(arithmetic: Arithmetic, own: Ball, other: Ball) -> Array:
    return other.error


def _finite_difference(m: Machine, got: Ball, exact: Ball) -> Array:
    value = got.value - exact.value
    return np.where(m.numbers.is_finite(value), value, m.numbers.lift(np.zeros(())))


@primitive(_finite_difference)
def discrepancy(m: Machine, y: Ball, got: Ball, exact: Ball) -> Array:
    """Says nothing where a side is not finite: the output's own elements are held to that."""
    return np.where(m.numbers.is_finite(got.value - exact.value), got.error + exact.error, np.inf)
