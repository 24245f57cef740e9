"""A torch.optim.Optimizer class as a function of its parameters, gradients and moments.

`ulpcheck repro` copies this file into its script, with those that it imports, so they need only torch.
"""

import inspect
from collections.abc import Callable, MutableMapping, Sequence
from inspect import Parameter
from itertools import cycle, islice
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.optim import Optimizer

from ulpcheck.errors import BadType
from ulpcheck.props.kernel.optimizers import is_optimizer_class, take_step

_LISTS = ("params", "grads", "exp_avgs", "exp_avg_sqs")
_SETTINGS = ("lr", "betas", "eps", "weight_decay", "mode", "bias_correction", "maximize", "amsgrad")
_USUAL_KEYS = ("exp_avg", "exp_avg_sq", "max_exp_avg_sq")
# Settings under which two steps leave every moment different from the others, in any format.
_TELLING = {"lr": 0.125, "betas": (0.5, 0.75), "eps": 0.125, "maximize": False}
_REMEDY = "pass a function of (params, grads, exp_avgs, exp_avg_sqs) instead"

# For each tensor in turn, how many earlier steps it missed; None if it misses this one.
Missed = Sequence[int | None]


def own_steps(step: int, missed: Missed, count: int) -> list[int | None]:
    """The step that each tensor takes."""
    return [None if each is None else step - each for each in islice(cycle(missed or [0]), count)]


def as_function(kernel: Any) -> Any:
    """Anything but an optimiser class, or a partial of one, is returned as it is."""
    return _Stepper(kernel) if is_optimizer_class(kernel) else kernel


class _Keys(NamedTuple):
    """Where an optimiser keeps its state."""

    moments: Sequence[str]
    masters: Sequence[str]  # its own copies of the weight, as a rule in float32
    counters: Sequence[tuple[int, str]]  # which of `_namespaces`, and the name there


class _Stepper:
    """Makes an optimiser, gives it the case's state, takes one step and reads the state back."""

    def __init__(self, make: Callable[..., Optimizer]) -> None:
        self.make = make
        self._keys: dict[bool, _Keys] = {}
        own = inspect.signature(make).parameters
        named = ["step", *(name for name in _SETTINGS if name in own)]
        optional = ["max_exp_avg_sqs"] if "amsgrad" in own else []
        self.__signature__ = inspect.Signature(
            [
                *(Parameter(name, Parameter.POSITIONAL_ONLY) for name in _LISTS),
                *(Parameter(name, Parameter.KEYWORD_ONLY) for name in named),
                *(Parameter(name, Parameter.KEYWORD_ONLY, default=None) for name in optional),
                Parameter("missed_steps", Parameter.KEYWORD_ONLY, default=()),
                *(each for each in own.values() if each.kind is Parameter.VAR_KEYWORD),
            ]
        )

    def __call__(
        self,
        params: list[Tensor],
        grads: list[Tensor],
        *moments: list[Tensor],
        step: int,
        max_exp_avg_sqs: list[Tensor] | None = None,
        missed_steps: Missed = (),
        **settings: Any,
    ) -> None:
        amsgrad = bool(settings.get("amsgrad"))
        if amsgrad not in self._keys:
            self._keys[amsgrad] = self._probe(
                params[0], {n: _TELLING.get(n, each) for n, each in settings.items()}
            )
        keys = self._keys[amsgrad]
        state = dict(zip(keys.moments, [*moments, max_exp_avg_sqs or []], strict=False))
        weights = [torch.nn.Parameter(each) for each in params]
        optimizer = self.make(weights, **settings)
        steps = own_steps(step, missed_steps, len(weights))
        # On a true first step the optimiser's own way of starting is under test too.
        if step > 1 or any(each.any() for tensors in state.values() for each in tensors):
            _create_state(optimizer, keys, weights, grads, [each or step for each in steps])
            given = state | dict.fromkeys(keys.masters, params)
            for index, weight in enumerate(weights):
                for key in given.keys() & optimizer.state[weight].keys():
                    optimizer.state[weight][key].detach().copy_(given[key][index])
        take_step(optimizer, weights, [grad if own else None for grad, own in zip(grads, steps, strict=True)])
        for index, weight in enumerate(weights):
            if weight.data_ptr() != params[index].data_ptr():  # it assigned to `.data`
                params[index].copy_(weight.detach())
            for key in state.keys() & optimizer.state[weight].keys():
                state[key][index].copy_(optimizer.state[weight][key].detach())

    def _probe(self, like: Tensor, settings: dict[str, Any]) -> _Keys:
        """Two steps on a spare weight show which entries count, and which hold what moment."""
        weight = torch.nn.Parameter(like.new_zeros(2))
        optimizer, counts = self.make([weight], **settings), []
        for count, gradient in ((1, -1.0), (2, 0.0)):
            take_step(optimizer, [weight], [torch.full_like(weight, gradient)])
            spaces = enumerate(_namespaces(optimizer, weight))
            counts.append({(n, key) for n, space in spaces for key in space if _holds(space[key], count)})
        state, wanted = optimizer.state[weight], 3 if settings.get("amsgrad") else 2
        shaped = [key for key, each in state.items() if isinstance(each, Tensor) and each.numel() == 2]
        masters = [key for key in shaped if weight.any() and (state[key].to(weight) == weight).all()]
        # The first moment is now negative, and the second has fallen below its peak.
        moments = sorted(
            (key for key in shaped if key not in masters), key=lambda key: state[key].sum().item()
        )
        if set(_USUAL_KEYS[:wanted]) <= set(shaped):
            moments, masters = list(_USUAL_KEYS[:wanted]), [key for key in masters if key not in _USUAL_KEYS]
        if len(moments) != wanted:
            raise BadType(f"the optimiser's state {list(state)} is not AdamW's {wanted} moments; {_REMEDY}")
        if not counts[0] & counts[1]:
            raise BadType(f"the optimiser keeps no count that rises by 1 with each step; {_REMEDY}")
        return _Keys(moments, masters, sorted(counts[0] & counts[1]))


def _create_state(
    optimizer: Optimizer,
    keys: _Keys,
    weights: Sequence[Tensor],
    grads: Sequence[Tensor],
    steps: Sequence[int],
) -> None:
    """Steps on zeros, which leave nothing behind in whatever else the optimiser keeps.

    Only the count that all tensors have reached is set. The optimiser itself must count the rest of `steps`.
    """
    before = [each.detach().clone() for each in weights]
    for weight in weights:
        weight.detach().zero_()
    zeros = [torch.zeros_like(w, dtype=g.dtype) for w, g in zip(weights, grads, strict=True)]
    take_step(optimizer, weights, zeros)
    for weight in weights:
        for space, name in keys.counters:
            _set(_namespaces(optimizer, weight)[space], name, min(steps) - 1)
    for taken in range(min(steps), max(steps)):
        take_step(
            optimizer,
            weights,
            [zero if taken < own else None for zero, own in zip(zeros, steps, strict=True)],
        )
    for weight, values in zip(weights, before, strict=True):
        weight.detach().copy_(values)


def _namespaces(optimizer: Optimizer, weight: Tensor) -> list[MutableMapping[str, Any]]:
    return [optimizer.state[weight], optimizer.param_groups[0], vars(optimizer)]


def _holds(entry: Any, count: int) -> bool:
    is_number = type(entry) in (int, float) or (isinstance(entry, Tensor) and entry.numel() == 1)
    return is_number and bool(entry == count)


def _set(space: MutableMapping[str, Any], name: str, count: int) -> None:
    if isinstance(space.get(name), Tensor):
        space[name].fill_(count)
    elif name in space:
        space[name] = type(space[name])(count)
