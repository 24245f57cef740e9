"""What follows from the scales that a quantiser chose: its codes, and its floor on a block's maximum."""

from collections.abc import Callable, Iterator, Mapping

import numpy as np

from ulpcheck.oracles.bounded import Bounded
from ulpcheck.oracles.contracts import STRICT
from ulpcheck.oracles.formats import ELEMENTS, Array
from ulpcheck.oracles.parts.blocks import Blocks
from ulpcheck.oracles.parts.rewriting import holds_somewhere, screened, values_of
from ulpcheck.oracles.quantisers import E2M1, E4M3, Chosen, Conventions, Quantised
from ulpcheck.oracles.rules.allowances import wider
from ulpcheck.props.cases.case import Case
from ulpcheck.props.cases.operator import Invariant
from ulpcheck.props.verdicts.stochastic import allowed_bias as allowed_bias  # the notebook shows it here
from ulpcheck.props.verdicts.stochastic import bias

# Floors up to the usual 1e-12 lie below any gradient that matters, and a block of zeros may have any scale.
_HARMLESS, _NEARLY_ZERO = 2e-12, 2.0**-100
_RAISED = 1.25  # no rounding of a scale comes near this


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


def floor_of(case: Case, outputs: Mapping[str, Array]) -> tuple[float, str] | None:
    """From the float32 scales that the kernel computed, if it did."""
    options = case.options
    if "tensor_scale" in outputs:
        scales, block, largest = outputs["tensor_scale"], "tensor", E4M3.largest * E2M1.largest
    elif case.operator.name == "quantize" and "scales" in outputs:
        scales, block, largest = outputs["scales"], options["block"], ELEMENTS[options["format"]].largest
    else:
        return None
    x = Bounded.stored(case.inputs["input"], case.arithmetic(STRICT))
    (amax,) = values_of([Blocks.of(x.shape, block).maxima(abs(x))])
    with np.errstate(all="ignore"):
        scales = scales.astype(np.float64).reshape(amax.shape)
        implied = largest / scales if options["inverse"] else largest * scales
    floor = float(implied.max(initial=0, where=(amax > _NEARLY_ZERO) & (implied > _RAISED * amax)))
    if floor <= _HARMLESS:
        return None
    return floor, (
        f"the kernel raises a block's largest magnitude up to {floor:.2g}, so smaller blocks lose bits; "
        f"amax_eps={options['amax_eps']:g} admits that, and fixed={{'amax_eps': 1e-12}} does not"
    )
