"""Results that are an input with a small change, as a weight is after an optimiser's step.

An error that is slight beside such a result can be gross beside the change, which is all that was computed.
"""

from typing import NamedTuple

import numpy as np

from ulpcheck.oracles.bounded import Bounded
from ulpcheck.oracles.formats import FLOATS, Array
from ulpcheck.oracles.parts.rewriting import computing
from ulpcheck.oracles.rules import elementwise
from ulpcheck.props.cases.case import Case
from ulpcheck.props.verdicts.ordinary import spread_over

_SMALL = 1 / 4  # of the result, in rms
_SAMPLE, _LEAST = 4096, 16  # elements
_MOST_TERMS = 4


class Update(NamedTuple):
    base: str  # the input
    share: float  # the change's rms, over the result's
    terms: list[str]  # other inputs of its shape, which an error in the formula is likely to follow


def update_in(case: Case, name: str, formula: Bounded, got: Array) -> Update | None:
    """Found from the kernel's own result, which is near enough to the exact one unless it fails."""
    if not case.operator.call or case.direction(name) != "forward" or got.size < _LEAST:
        return None
    alike = [n for n, x in case.inputs.items() if x.shape == got.shape and x.dtype.name in FLOATS]
    if not alike or computing(formula.node).primitive not in (elementwise.add, elementwise.subtract):
        return None
    places = spread_over(got.size, _SAMPLE)
    result = got.flat[places].astype(np.float64)
    with np.errstate(all="ignore"):
        changes = {each: result - case.inputs[each].flat[places].astype(np.float64) for each in alike}
        shares = {n: float(np.linalg.norm(x) / np.linalg.norm(result)) for n, x in changes.items()}
    base = next((each for each in alike if 0 < shares[each] < _SMALL), None)
    return Update(base, shares[base], [x for x in alike if x != base][:_MOST_TERMS]) if base else None
