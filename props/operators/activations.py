"""Activations: relu, sigmoid, tanh, softplus, gelu and silu."""

from collections.abc import Callable
from typing import Any

import numpy as np

from ulpcheck.oracles import activations as oracle
from ulpcheck.oracles.bounded import Bounded
from ulpcheck.oracles.formats import FLOATS, Array
from ulpcheck.props.cases.case import RawTensor
from ulpcheck.props.cases.operator import NUMBER, Operator, Option, Sampling, Tensor, one_of
from ulpcheck.props.cases.plan import Plan, Scenario
from ulpcheck.props.cases.sizes import Axis
from ulpcheck.props.operators.shared import operator_for

# Each option's default comes first.
_CANDIDATES: dict[str, list[Any]] = {
    "approximate": ["none", "tanh"],
    "beta": [1.0, 1.0, 2.0, 0.5, 0.1, 10.0, -1.5],
    "threshold": [20.0, 20.0, 20.0, 5.0, 1.0, 50.0],
}


def every_binade(raw: RawTensor) -> Array:
    """Evenly through the format's numbers. 65,536 elements hold every finite half-precision number."""
    format, count = FLOATS[raw.tensor.dtype], raw.values.size
    exponents = 2 * format.max_exponent + 2  # as its bits count them, the subnormals' and infinity's included
    exponent, fraction = np.divmod(np.arange(count) // 2 * (2 * exponents / count), 1)
    sizes = np.ldexp(fraction + (exponent > 0), np.maximum(exponent, 1).astype(int) - format.max_exponent)
    signs = 1 - np.arange(count) % 2 * 2
    return np.reshape(np.fmin(sizes, format.largest) * signs, raw.values.shape)


def transitions(raw: RawTensor) -> Array:
    """Where an activation bends, saturates, and overflows exp in each format; a quarter of them at halves."""
    shape = raw.values.shape
    reach = np.take([1, 4, 8, 12, 24, 50, 110, 800], raw.stream.integers(8, *shape))
    values = (2 * raw.stream.uniform(*shape) - 1) * reach
    return np.asarray(np.where(raw.stream.integers(4, *shape), values, np.rint(2 * values) / 2))


def _plan(plan: Plan) -> None:
    for name in plan.space.operator.options:
        plan.option(name, _CANDIDATES[name])
    rank = plan.rank("input", [1, 2, 2, 3, 4, 0])
    axes = [Axis(f"rows {axis}", "rows") for axis in range(rank - 1)] + [Axis("width", "width")][:rank]
    # A sweep takes the place of ordinary values only, so that the other families still have their turn.
    is_ordinary = plan.scenario.values == "normal"
    form = plan.choose("form", ["", "transitions", "transitions", "every binade"] if is_ordinary else [""])
    plan.tensor("input", plan.shapes({"input": axes})["input"], form=form)


def _activation(formula: Callable[..., Bounded], *options: Option) -> Operator:
    forms = {"transitions": transitions, "every binade": every_binade}
    sweeps = tuple(
        Scenario(width, 1, prefer={"rank": 1, "form": form} | {n: x[at] for n, x in _CANDIDATES.items()})
        for form, width in zip(forms, (4099, 2**16), strict=True)
        for at in ((0, -1) if options else (0,))
    )
    input = Tensor("input", masks=formula is oracle.relu, forms=forms)
    return operator_for(formula, (input, *options), Sampling(_plan, sweeps))


OPERATORS = (
    _activation(oracle.relu),
    _activation(oracle.sigmoid),
    _activation(oracle.tanh),
    _activation(oracle.softplus, Option("beta", NUMBER), Option("threshold", NUMBER)),
    _activation(oracle.gelu, Option("approximate", one_of("none", "tanh"))),
    _activation(oracle.silu),
)
