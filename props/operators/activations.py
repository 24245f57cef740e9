"""Activations: relu, sigmoid, tanh, softplus, gelu and silu."""

import inspect
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F

from ulpcheck.oracles import activations as oracle
from ulpcheck.oracles.bounded import Bounded
from ulpcheck.oracles.formats import FLOATS, Array
from ulpcheck.props.cases.case import RawTensor
from ulpcheck.props.cases.operator import (
    NUMBER,
    Accepts,
    Operator,
    Option,
    Reference,
    Sampling,
    Tensor,
    declared,
    one_of,
)
from ulpcheck.props.cases.plan import Plan, Scenario
from ulpcheck.props.cases.sizes import Axis
from ulpcheck.props.operators.shared import signed

NONZERO = Accepts("a finite number other than 0", lambda value: NUMBER.test(value) and value != 0)
# How many shares of the draws an option's default has, and the values that have one each.
_CANDIDATES: dict[str, tuple[int, list[Any]]] = {
    "approximate": (1, ["tanh"]),
    "beta": (2, [2.0, 0.5, 0.1, 10.0, -1.5]),
    "threshold": (3, [5.0, 1.0, 50.0]),
}


def every_binade(raw: RawTensor) -> Array:
    """Evenly through the format's numbers. 65,536 elements hold every finite half-precision number."""
    format, count = FLOATS[raw.tensor.dtype], raw.values.size
    exponents = 2 * format.max_exponent + 2  # as its bits count them, the subnormals' and infinity's included
    exponent, fraction = np.divmod(np.arange(count) // 2 * (2 * exponents / count), 1)
    sizes = np.ldexp(fraction + (exponent > 0), np.maximum(exponent, 1).astype(int) - format.max_exponent)
    signs = 1 - np.arange(count) % 2 * 2
    values: Array = (np.fmin(sizes, format.largest) * signs).reshape(raw.values.shape)
    return values


def transitions(raw: RawTensor) -> Array:
    """Where an activation bends, saturates, and overflows exp in each format; a quarter of them at halves."""
    shape = raw.values.shape
    reach = np.take([1, 4, 8, 12, 24, 50, 110, 800], raw.stream.integers(8, *shape))
    values = (2 * raw.stream.uniform(*shape) - 1) * reach
    return np.asarray(np.where(raw.stream.integers(4, *shape), values, np.rint(2 * values) / 2))


_FORMS = {"transitions": transitions, "every binade": every_binade}


def _plan(plan: Plan) -> None:
    for name, default in plan.space.operator.defaults.items():
        shares, others = _CANDIDATES[name]
        plan.option(name, [default] * shares + others)
    rank = plan.rank("input", [1, 2, 2, 3, 4, 0])
    axes = [Axis(f"rows {axis}", "rows") for axis in range(rank - 1)] + [Axis("width", "width")][:rank]
    # A sweep takes the place of ordinary values only, so that the other families still have their turn.
    is_ordinary = plan.scenario.values == "normal"
    form = plan.choose("form", ["", "transitions", "transitions", "every binade"] if is_ordinary else [""])
    plan.tensor("input", plan.shapes({"input": axes})["input"], form=form)


def _sweeps(defaults: dict[str, Any]) -> tuple[Scenario, ...]:
    unusual = {name: others[-1] for name, (_, others) in _CANDIDATES.items() if name in defaults}
    variants = [defaults, unusual] if defaults else [defaults]
    sizes = {"transitions": 4099, "every binade": 2**16}
    return tuple(
        Scenario(width, 1, prefer={"rank": 1, "form": form, **variant})
        for form, width in sizes.items()
        for variant in variants
    )


def _activation(formula: Callable[..., Bounded], *options: Option) -> Operator:
    name = formula.__name__
    aliases = tuple(getattr(owner, name) for owner in (F, torch, torch.Tensor) if hasattr(owner, name))
    input = Tensor("input", masks=formula is oracle.relu, forms=_FORMS)
    defaults = {each.name: inspect.signature(formula).parameters[each.name].default for each in options}
    sampling = Sampling(_plan, _sweeps(defaults))
    reference = Reference(signed(aliases[0], formula), aliases=aliases)
    return Operator(name, formula, declared(formula, input, *options), sampling, (reference,))


OPERATORS = (
    _activation(oracle.relu),
    _activation(oracle.sigmoid),
    _activation(oracle.tanh),
    _activation(oracle.softplus, Option("beta", NONZERO), Option("threshold", NUMBER)),
    _activation(oracle.gelu, Option("approximate", one_of("none", "tanh"))),
    _activation(oracle.silu),
)
