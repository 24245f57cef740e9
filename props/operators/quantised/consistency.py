"""What a quantiser's results must satisfy together, whichever of the admissible scales it chose."""

from collections.abc import Callable, Iterator, Mapping

import numpy as np

from ulpcheck.oracles.bounded import Bounded
from ulpcheck.oracles.formats import ELEMENTS
from ulpcheck.oracles.parts.rewriting import holds_somewhere, screened, values_of
from ulpcheck.oracles.quantisers import Chosen, Conventions, Quantised
from ulpcheck.oracles.rules.allowances import wider
from ulpcheck.props.cases.case import Case
from ulpcheck.props.cases.operator import Invariant
from ulpcheck.props.verdicts.stochastic import allowed_bias as allowed_bias  # the notebook shows it here
from ulpcheck.props.verdicts.stochastic import bias


def invariants(
    quantiser: Callable[..., Quantised], case: Case, values: Chosen, formulas: Mapping[str, Bounded]
) -> Iterator[Invariant]:
    if formulas.keys() != case.output_shapes.keys():  # some were left out
        return
    how, codes = Conventions(**case.options), values["codes"].exact()
    own = quantiser(values["input"], values.get("scale"), how, values)
    quantity = "value under the kernel's own scale, at"
    if "tensor_scale" in formulas:
        yield Invariant("scales", quantity, values["scales"].exact(), own.scales["scales"])
    yield Invariant("codes", quantity, codes, own.codes(how))
    element = ELEMENTS[how.format].saturating
    if holds_somewhere([codes], lambda x: (element.round(x.size) != x.size) & np.isfinite(x.size)):
        nearest = element.round(values_of([codes])[0])  # they came as floats
        yield Invariant("codes", "number at", codes, codes.constant(nearest).exact())
    elif how.stochastic:
        (got, exact), (_, doubt) = screened([codes, own.quotient])
        words, mean, allowed, *_ = bias(got, exact, doubt, element)
        error, zero = (codes.constant(np.array([each])).exact() for each in (mean, 0.0))
        unbiased = zero.admitting(wider, allowed, by="chance")
        yield Invariant("codes", f"mean error {words}, in steps,", error, unbiased)
