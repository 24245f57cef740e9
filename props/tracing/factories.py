"""Tensors that are made from nothing, such as `arange` and `full_like`."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import torch

from ulpcheck.oracles.arithmetic import Arithmetic
from ulpcheck.oracles.arrays import asarray
from ulpcheck.oracles.bounded import Bounded
from ulpcheck.oracles.engine.ball import Ball
from ulpcheck.oracles.formats import Array
from ulpcheck.oracles.functions import undefined
from ulpcheck.oracles.rules.allowances import allowance
from ulpcheck.props.tracing.overloads import tensors_in

# start + step * i rounds the step, a product and a sum, none larger than twice the largest element.
_STEP_ROUNDINGS = 6


def is_factory(name: str, arguments: Sequence[Any]) -> bool:
    return name.endswith("_like") or name.startswith("new_") or not list(tensors_in(arguments))


def exact_value(
    function: Any,
    arguments: Sequence[Any],
    keywords: Mapping[str, Any],
    made: torch.Tensor,
    arithmetic: Arithmetic,
) -> Bounded:
    """What the call gives in float64."""
    if "empty" in function.name():
        made.zero_()
        nothing = Bounded.stored(np.zeros(()), arithmetic)
        return undefined(nothing, 1, "it was never written").expand(tuple(made.shape))
    array = function(*arguments, **{**keywords, "dtype": torch.float64}).numpy()
    if array.size and (array == array.flat[0]).all():
        return Bounded.stored(np.asarray(array.flat[0]), arithmetic).expand(array.shape)
    value = Bounded.stored(array, arithmetic)
    return value if (array == np.rint(array)).all() else value.admitting(made_in_steps, np.abs(array).max())


@allowance
def made_in_steps(arithmetic: Arithmetic, own: Ball, largest: Ball) -> Array:
    return asarray(_STEP_ROUNDINGS * arithmetic.unit * largest.size)
