"""Whether stochastic rounding is unbiased. Its bound alone would also admit truncation."""

import math
from collections.abc import Mapping
from typing import NamedTuple

import numpy as np

from ulpcheck.oracles.bounded import Bounded
from ulpcheck.oracles.formats import FLOATS, Array, Format
from ulpcheck.oracles.parts.rewriting import screened
from ulpcheck.oracles.rules.rounding import beyond_nearest
from ulpcheck.props.cases.case import Case
from ulpcheck.props.kernel.outcome import Problem

# For one mean of one case.
FALSE_ALARMS = 1e-12
# Blackwell's stochastic casts round four elements with one random word, which leaves fp4 so few bits each.
SHARING, RANDOM_BITS = 4, 8


class Bias(NamedTuple):
    """The worst of several mean errors, in steps of the format."""

    direction: str
    mean: float
    allowed: float
    elements: int  # that lie clearly between two codes
    is_nearest: bool  # each is rounded to the nearer one


def allowed_bias(count: int) -> float:
    """Hoeffding's bound on the mean of errors that each have a range of 1, with what few random bits add."""
    return math.sqrt(SHARING * math.log(2 / FALSE_ALARMS) / (2 * count)) + 2.0**-RANDOM_BITS


@np.errstate(all="ignore")
def bias(codes: Array, exact: Array, doubt: Array, format: Format) -> Bias:
    """The biases of rounding to nearest cancel in the plain mean. `doubt` bounds the earlier error."""
    gap = format.spacing(np.abs(exact))
    error, above = (codes - exact) / gap, np.abs(exact) / gap % 1
    counts = np.isfinite(error) & (np.abs(exact) < format.largest) & (above > 0) & (doubt < gap / 8)
    outward = np.sign(exact)
    weights = {
        "upwards": np.ones_like(exact),
        "away from zero": outward,
        "towards the nearer code": outward * np.sign(above - 0.5),
        "among the subnormal codes, away from zero": outward * (np.abs(exact) < format.smallest_normal),
        "below the least code, away from zero": outward * (np.abs(exact) < format.smallest),
    }
    found = []
    for words, weight in weights.items():
        taken = counts & (weight != 0)
        count = max(int(taken.sum()), 1)
        mean = float(error[taken] @ weight[taken] / count)
        allowed = allowed_bias(count) + float((doubt[taken] / gap[taken]).sum() / count)
        found.append((abs(mean) / allowed, words, mean, allowed))
    is_nearest = bool((np.abs(error) <= 0.5 + doubt / gap)[counts].all())
    return Bias(*max(found)[1:], int((counts & (doubt < gap / 32)).sum()), is_nearest)


@np.errstate(all="ignore")
def rounding_problems(
    case: Case, formulas: Mapping[str, Bounded], outputs: Mapping[str, Array]
) -> tuple[list[Problem], int]:
    """And the most elements on which one result was tested.

    An optimiser rounds only its weights stochastically, so a result may be rounded to nearest if another is
    not. A gradient always may.
    """
    problems, biases = [], dict[str, Bias]()
    for name, exact, bound in zip(formulas, *screened([*formulas.values()]), strict=True):
        got, own = outputs[name].astype(np.float64), FLOATS[outputs[name].dtype.name]
        doubt = np.maximum(bound - beyond_nearest(formulas[name].arithmetic, own, np.abs(exact)), 0)
        # A result may be widened again after its rounding.
        is_widened = own.holds(case.storage) and np.array_equal(case.storage.round(got), got, equal_nan=True)
        format = case.storage if is_widened else own
        if format is not own:
            doubt = np.maximum(doubt - format.spacing(np.abs(exact)), 0)
        biases[name] = bias(got, exact, doubt, format)
        moved = (got != exact) & (format.round(exact) == exact) & (doubt == 0) & (format is own)
        if moved.any():
            at = np.argwhere(moved)[0].tolist()
            words = f"{name}{at} is {got[*at]:.9g}, though the exact {exact[*at]:.9g} needs no rounding"
            problems.append(Problem("invariant", name, words))
    is_any_stochastic = not all(each.is_nearest for each in biases.values())
    for name, each in biases.items():
        may_be_nearest = is_any_stochastic or case.direction(name) == "backward"
        if abs(each.mean) > each.allowed and not (each.is_nearest and may_be_nearest):
            how = "is rounded to nearest, not stochastically" if each.is_nearest else "has a biased rounding"
            mean = f"{each.direction} is {each.mean:.3g} steps, not 0 within {each.allowed:.2g}"
            problems.append(Problem("invariant", name, f"{name} {how}: its mean error {mean}"))
    return problems, max((each.elements for each in biases.values()), default=0)
