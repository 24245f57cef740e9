"""What a quantiser's results must satisfy together, whichever of the admissible scales it chose."""

import math
from collections.abc import Callable, Iterator, Mapping

import numpy as np

from ulpcheck.oracles.bounded import Bounded, widen
from ulpcheck.oracles.formats import ELEMENTS, Array, Format
from ulpcheck.oracles.parts.rewriting import screened, values_of
from ulpcheck.oracles.quantisers import Quantised
from ulpcheck.props.cases.case import Case
from ulpcheck.props.cases.operator import Invariant

# For one mean of one case.
FALSE_ALARMS = 1e-12
# Blackwell's stochastic casts round four elements with one random word, which leaves fp4 so few bits each.
SHARING, RANDOM_BITS = 4, 8


def invariants(
    formula: Callable[..., Quantised],
    case: Case,
    values: Mapping[str, Bounded],
    formulas: Mapping[str, Bounded],
) -> Iterator[Invariant]:
    if formulas.keys() != case.output_shapes.keys():  # some were left out
        return
    inputs = {name: values[name] for name in case.inputs}
    own = formula(**inputs, **case.options, chosen={name: values[name] for name in formulas})
    for name in formulas.keys() & {"codes", "scales"} if "tensor_scale" in formulas else ["codes"]:
        yield Invariant(
            name, "value under the kernel's own scale, at", values[name].exact(), own.results[name]
        )
    element = ELEMENTS[case.options.get("format", "e2m1")]
    (codes,) = values_of([values["codes"]])
    if ((nearest := element.saturate(codes)) != codes)[np.isfinite(codes)].any():  # they came as floats
        yield Invariant(
            "codes", "number at", values["codes"].exact(), values["codes"].constant(nearest).exact()
        )
    elif case.options["stochastic"]:
        yield _unbiased(codes, own.quotient, element)


def allowed_bias(count: int) -> float:
    """Hoeffding's bound on the mean of errors that each have a range of 1, with what few random bits add."""
    return math.sqrt(SHARING * math.log(2 / FALSE_ALARMS) / (2 * count)) + 2.0**-RANDOM_BITS


def _unbiased(codes: Array, quotient: Bounded, element: Format) -> Invariant:
    """The worst of several means, since the biases of rounding to nearest cancel in the plain one."""
    (exact,), (doubt,) = screened([quotient])
    with np.errstate(all="ignore"):
        gap = element.spacing(np.abs(exact))
        error, above = (codes - exact) / gap, np.abs(exact) / gap % 1
        counts = np.isfinite(error) & (np.abs(exact) < element.largest) & (above > 0) & (doubt < gap / 8)
    outward = np.sign(exact)
    weights = {
        "upwards": np.ones_like(exact),
        "away from zero": outward,
        "towards the nearer code": outward * np.sign(above - 0.5),
        "among the subnormal codes, away from zero": outward * (np.abs(exact) < element.smallest_normal),
        "below the least code, away from zero": outward * (np.abs(exact) < element.smallest),
    }
    found = []
    for words, weight in weights.items():
        taken = counts & (weight != 0)
        count = max(int(taken.sum()), 1)
        mean = float(error[taken] @ weight[taken] / count)
        allowed = allowed_bias(count) + float((doubt[taken] / gap[taken]).sum() / count)
        found.append((abs(mean) / allowed, words, mean, allowed))
    _, words, mean, allowed = max(found)
    got, zero = (quotient.constant(np.array([each])).exact() for each in (mean, 0.0))
    return Invariant("codes", f"mean error {words}, in steps,", got, widen(zero, lambda: allowed))
