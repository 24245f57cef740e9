"""Admitting a second algorithm."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch

from ulpcheck.errors import BadType
from ulpcheck.oracles.bounded import Bounded, UnsupportedFormula
from ulpcheck.oracles.functions import either
from ulpcheck.oracles.gradients import with_gradients_of
from ulpcheck.oracles.parts.rewriting import screened
from ulpcheck.props.tracing.overloads import mapped, tensors_in
from ulpcheck.props.tracing.trace import Trace, active


class Either:
    """Calling it calls the first function. Traced, it has the bounds of them all."""

    def __init__(self, *functions: Callable[..., Any]) -> None:
        if odd := [each for each in functions if not callable(each)]:
            raise BadType(f"either takes functions or modules, not a {type(odd[0]).__name__}")
        self.functions, self.__wrapped__ = functions, functions[0]

    def __call__(self, *arguments: Any, **keywords: Any) -> Any:
        if (trace := active()) is None:
            return self.functions[0](*arguments, **keywords)
        others = []
        for function in self.functions[1:]:  # on copies, since they may work in place
            others.append(function(*mapped(torch.clone, arguments), **mapped(torch.clone, keywords)))
        first = mapped(torch.clone, self.functions[0](*arguments, **keywords))
        found = [list(tensors_in(each)) for each in (first, *others)]
        if len({tuple(tensor.shape for tensor in each) for each in found}) > 1:
            raise UnsupportedFormula("the functions of either must return tensors of the same shapes")
        for spellings in zip(*found, strict=True):
            if spellings[0].is_floating_point():
                trace.tensors.enter(spellings[0], any_of(trace, spellings))
        return first


def any_of(trace: Trace, tensors: Sequence[torch.Tensor]) -> Bounded:
    spellings = list(map(trace.tensors.value_of, tensors))
    if trace.is_of_example:
        _check_alike(spellings)
    return with_gradients_of(either(*spellings), spellings, trace.tensors.inputs)


def _check_alike(spellings: list[Bounded]) -> None:
    """Another function's bound would admit errors that no algorithm for this one makes."""
    (first, *others), (bound, *bounds) = screened(spellings)
    for number, (other, its_bound) in enumerate(zip(others, bounds, strict=True), 2):
        with np.errstate(all="ignore"):
            differs = np.abs(other - first) > bound + its_bound
        if differs.any():
            at = tuple(np.argwhere(differs)[0].tolist())
            raise UnsupportedFormula(
                f"function {number} of either gives {other[at]:.9g} at {list(at)}, where the first gives "
                f"{first[at]:.9g}; they must be equal but for rounding"
            )
