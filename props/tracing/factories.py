"""Tensors that are made from nothing, such as `arange`, `full_like` and a dropout's mask."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch

from ulpcheck.oracles.arithmetic import Arithmetic
from ulpcheck.oracles.arrays import asarray
from ulpcheck.oracles.bounded import Bounded
from ulpcheck.oracles.engine.ball import Ball
from ulpcheck.oracles.formats import Array
from ulpcheck.oracles.functions import undefined
from ulpcheck.oracles.rules.allowances import allowance, wider
from ulpcheck.props.tracing import rounding
from ulpcheck.props.tracing.decisions import UNKNOWN
from ulpcheck.props.tracing.overloads import Overload, mapped, tensors_in
from ulpcheck.props.tracing.tensors import Tensors

# start + step * i rounds the step, a product and a sum, none larger than twice the largest element.
_STEP_ROUNDINGS = 6


def is_factory(name: str, arguments: Sequence[Any]) -> bool:
    return name.endswith("_like") or name.startswith("new_") or not list(tensors_in(arguments))


def entered(tensors: Tensors, made: Any, op: Overload, arguments: Sequence[Any], keywords: Any) -> Any:
    """What a factory has `made`, bound to what it gives in float64."""

    def bound(tensor: torch.Tensor) -> torch.Tensor:
        if not tensor.is_floating_point():
            return tensors.bind(tensor, None)
        if "empty" in op.name:
            nothing = undefined(Bounded.stored(np.zeros(()), tensors.arithmetic), 1, "it was never written")
            value = nothing.expand(tuple(tensor.zero_().shape))
        else:
            wide = op.function(*arguments, **{**keywords, "dtype": torch.float64})
            value = _exact_value(wide.numpy(), tensors.arithmetic)
        return tensors.bind(tensor, rounding.held(value, tensors.format(tensor), sharp=True))

    return mapped(bound, made)


def _exact_value(array: Array, arithmetic: Arithmetic) -> Bounded:
    if array.size and (array == array.flat[0]).all():
        return Bounded.stored(np.asarray(array.flat[0]), arithmetic).expand(array.shape)
    value = Bounded.stored(array, arithmetic)
    return value if (array == np.rint(array)).all() else value.admitting(made_in_steps, np.abs(array).max())


def of_mask(tensors: Tensors, mask: Array) -> Bounded:
    factor, doubt = Bounded.stored(mask.astype(np.float64), tensors.arithmetic), (mask == UNKNOWN) * UNKNOWN
    return factor.admitting(wider, doubt, by="a mask's unknown bits") if doubt.any() else factor


@allowance
def made_in_steps(arithmetic: Arithmetic, own: Ball, largest: Ball) -> Array:
    return asarray(_STEP_ROUNDINGS * arithmetic.unit * largest.size)
