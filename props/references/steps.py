"""An optimiser as a function from weights and gradients to the weights after each of several steps.

Its moments stay its own, so two optimisers need not name or store them alike.
A script from `ulpcheck repro` holds this file.
"""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from ulpcheck.errors import BadType
from ulpcheck.props.kernel.optimizers import take_step

# The option that marks a call as one of Steps, and its two values.
START, SAME_WEIGHTS, OWN_WEIGHTS = "each_step_starts_from", "the same weights", "its own weights"
# Of the weights, at each step. Beside small ones, the weight's rounding cannot hide an error in the update.
_SCALES = (1, 2**-10, 2**-10, 1, 2**-10, 2**-10)


class Steps:
    def __init__(self, make: Callable[..., Any]) -> None:
        self._make = make
        torch.optim.SGD([torch.zeros(1)])  # the first optimiser loads torch's compiler, which is not traced

    def __call__(
        self, *, params: list[Tensor], grads: list[list[Tensor]], each_step_starts_from: str, **settings: Any
    ) -> dict[str, dict[str, list[Tensor]]]:
        """`grads` has those of the first steps. The later ones get them again, negated and smaller."""
        weights = [torch.nn.Parameter(each) for each in _copies(params)]
        optimizer = self._make(weights, **settings)
        if not isinstance(optimizer, torch.optim.Optimizer):
            raise BadType(
                f"the kernel gave a {type(optimizer).__name__}; since the reference is an optimiser, pass a "
                "torch.optim.Optimizer class, or a function that makes one from a list of parameters"
            )
        later = [[each / -4 for each in step] for step in grads]
        results = {}
        for number, (step, scale) in enumerate(zip([*grads, *later], _SCALES, strict=True), 1):
            if each_step_starts_from == SAME_WEIGHTS:
                with torch.no_grad():
                    for weight, start in zip(weights, params, strict=True):
                        weight.copy_(start if scale == 1 else start * scale)
            take_step(optimizer, weights, _copies(step))
            results[f"step{number}"] = {"params": [each.detach().clone() for each in weights]}
        return results


def _copies(tensors: Sequence[Tensor]) -> list[Tensor]:
    """Contiguous, since autograd gives a gradient its weight's layout. An optimiser may overwrite them."""
    return [each.new_empty(each.shape).copy_(each.detach()) for each in tensors]
