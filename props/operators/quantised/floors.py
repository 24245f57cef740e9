"""How far a quantiser raises a block's largest magnitude, which `amax_eps` admits."""

from collections.abc import Mapping

import numpy as np

from ulpcheck.oracles.bounded import Bounded
from ulpcheck.oracles.contracts import STRICT
from ulpcheck.oracles.formats import ELEMENTS, Array
from ulpcheck.oracles.parts.blocks import Blocks
from ulpcheck.oracles.parts.rewriting import values_of
from ulpcheck.oracles.quantisers import E2M1, E4M3
from ulpcheck.props.cases.case import Case

# Floors up to the usual 1e-12 lie below any gradient that matters, and a block of zeros may have any scale.
_HARMLESS, _NEARLY_ZERO = 2e-12, 2.0**-100
_RAISED = 1.25  # no rounding of a scale comes near this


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
