"""What a quantiser's results must satisfy together, whichever of the admissible scales it chose."""

from collections.abc import Callable, Iterator, Mapping
from functools import partial

import numpy as np

from ulpcheck.oracles.arrays import asarray
from ulpcheck.oracles.bounded import Bounded, widen
from ulpcheck.oracles.engine.ball import Ball
from ulpcheck.oracles.formats import ELEMENTS, Array, Format
from ulpcheck.oracles.parts.rewriting import holds_somewhere, screened, values_of
from ulpcheck.oracles.quantisers import Quantised
from ulpcheck.props.cases.case import Case
from ulpcheck.props.cases.operator import Invariant
from ulpcheck.props.verdicts.stochastic import allowed_bias as allowed_bias  # the notebook shows it here
from ulpcheck.props.verdicts.stochastic import bias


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
    codes = values["codes"].exact()
    if holds_somewhere([codes], partial(_is_no_code, element)):  # they came as floats
        nearest = element.saturate(values_of([codes])[0])
        yield Invariant("codes", "number at", codes, codes.constant(nearest).exact())
    elif case.options["stochastic"]:
        yield _unbiased(values_of([codes])[0], own.quotient, element)


def _is_no_code(element: Format, ball: Ball) -> Array:
    return asarray((element.saturate(ball.size) != ball.size) & np.isfinite(ball.size))


def _unbiased(codes: Array, quotient: Bounded, element: Format) -> Invariant:
    (exact,), (doubt,) = screened([quotient])
    words, mean, allowed, *_ = bias(codes, exact, doubt, element)
    got, zero = (quotient.constant(np.array([each])).exact() for each in (mean, 0.0))
    return Invariant("codes", f"mean error {words}, in steps,", got, widen(zero, lambda: allowed))
