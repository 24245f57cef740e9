"""Two optimisers as the reference and the kernel: recognising them, and making an example for `Steps`."""

from contextlib import suppress
from typing import Any

import torch
from torch import Tensor

from ulpcheck.errors import BadType
from ulpcheck.props.kernel.optimizers import is_optimizer_class, take_step
from ulpcheck.props.kernel.training import training_on
from ulpcheck.props.references.steps import OWN_WEIGHTS, SAME_WEIGHTS, START

_DRAWN_STEPS = 3
_SEED = 2**40 + 1  # not one that the example's weights are likely to have come from
_GRADIENT_SCALE = 2.0**-4  # so that those that are drawn reach down to a usual epsilon


def example_of_steps(reference: Any, kernel: Any, example: Any, may_crash: bool) -> dict[str, Any] | None:
    """None unless the reference is an optimiser. A kernel that `may_crash` is not called here."""
    params = _parameters(example)
    if not (is_optimizer_class(reference) or (params and _makes_an_optimizer(reference, params))):
        return None
    if not params:
        raise BadType(
            "the example of an optimiser is a list of floating-point parameters, as in "
            "example=list(model.parameters()); for parameter groups, pass a function that makes them from it"
        )
    generator = torch.Generator().manual_seed(_SEED)

    def gradient(like: Tensor) -> Tensor:
        return (_GRADIENT_SCALE * torch.randn(like.shape, generator=generator, device="cpu")).to(like)

    grads = [[gradient(each) for each in params] for _ in range(_DRAWN_STEPS)]
    is_own = may_crash or any(_ignores_new_weights(each, params, grads[0]) for each in (reference, kernel))
    return {"grads": grads, "params": params, START: OWN_WEIGHTS if is_own else SAME_WEIGHTS}


def _parameters(example: Any) -> list[Tensor]:
    if isinstance(example, tuple) and len(example) == 1 and not torch.is_tensor(example[0]):
        example = example[0]
    found = list(example) if isinstance(example, list | tuple | torch.nn.ParameterList) else []
    are_weights = all(torch.is_tensor(each) and each.is_floating_point() for each in found)
    are_arguments = isinstance(example, tuple) and not all(isinstance(x, torch.nn.Parameter) for x in found)
    return [each.detach() for each in found] if are_weights and not are_arguments else []


def _spare(params: list[Tensor]) -> list[Tensor]:
    return [torch.nn.Parameter(each.clone()) for each in params]


def _makes_an_optimizer(function: Any, params: list[Tensor]) -> bool:
    with suppress(Exception):
        is_module = isinstance(function, torch.nn.Module)
        return not is_module and isinstance(function(_spare(params)), torch.optim.Optimizer)
    return False


def _ignores_new_weights(make: Any, params: list[Tensor], grads: list[Tensor]) -> bool:
    """As one does that keeps master weights. One that raises does so again in the run, which reports it."""
    with suppress(Exception), training_on(params[0].device):
        weights = _spare(params)
        optimizer = make(weights)
        take_step(optimizer, weights, [each.clone() for each in grads])
        far = 8 * max(1, *(float(each.detach().abs().max()) for each in weights if each.numel()))
        for weight in weights:
            weight.detach().fill_(far)
        take_step(optimizer, weights, [each.clone() for each in grads])
        return any(bool((each < far / 2).any()) for each in weights)
    return False
