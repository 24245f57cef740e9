"""A torch.optim.Optimizer class as a function of its parameters, gradients and moments.

`ulpcheck repro` copies this file into its script, with those that it imports, so they need only torch.
"""

import inspect
from collections.abc import Callable, MutableMapping, Sequence
from inspect import Parameter
from itertools import cycle, islice, product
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


def own_steps(step: int, missed: Sequence[int | None], count: int) -> list[int]:
    """The step that each tensor takes, or 0 for one that misses this step."""
    return [0 if each is None else step - each for each in islice(cycle(missed or [0]), count)]


def as_function(kernel: Any) -> Any:
    """Anything but an optimiser class, or a partial of one, is returned as it is."""
    return _Stepper(kernel) if is_optimizer_class(kernel) else kernel


class _Keys(NamedTuple):
    """Where an optimiser keeps its state."""

    moments: Sequence[str]
    masters: Sequence[str]  # its own copies of the weight, as a rule in float32
    counters: set[tuple[int, str]]  # which of `_namespaces`, and the name there


class _Stepper:
    """Makes an optimiser, gives it the case's state, takes one step and reads the state back."""

    def __init__(self, make: Callable[..., Optimizer]) -> None:
        self.make, self._keys = make, dict[bool, _Keys]()
        own = inspect.signature(make).parameters
        named = ["step", *(name for name in _SETTINGS if name in own)]
        optional = ["max_exp_avg_sqs", "missed_steps"] if "amsgrad" in own else ["missed_steps"]
        parameters = [Parameter(name, Parameter.POSITIONAL_ONLY) for name in _LISTS]
        parameters += [Parameter(name, Parameter.KEYWORD_ONLY) for name in named]
        parameters += [Parameter(name, Parameter.KEYWORD_ONLY, default=None) for name in optional]
        parameters += [each for each in own.values() if each.kind is Parameter.VAR_KEYWORD]
        self.__signature__ = inspect.Signature(parameters)

    def __call__(self, *lists: list[Tensor], step: int, **settings: Any) -> None:
        params, grads, *moments = *lists, settings.pop("max_exp_avg_sqs", None) or []
        steps = own_steps(step, settings.pop("missed_steps", ()), len(params))
        if (amsgrad := bool(settings.get("amsgrad"))) not in self._keys:
            self._keys[amsgrad] = self._probe(params[0], {n: _TELLING.get(n, x) for n, x in settings.items()})
        keys, weights = self._keys[amsgrad], [torch.nn.Parameter(each) for each in params]
        state, optimizer = dict(zip(keys.moments, moments, strict=False)), self.make(weights, **settings)
        # On a true first step the optimiser's own way of starting is under test too.
        if step > 1 or any(each.any() for tensors in state.values() for each in tensors):
            before = [each.clone() for each in params]
            _step_on_zeros(optimizer, keys, weights, grads, [each or step for each in steps])
            given = state | dict.fromkeys(keys.masters, before)
            for index, weight in enumerate(weights):
                weight.detach().copy_(before[index])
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
        others = [key for key in shaped if key not in _USUAL_KEYS]
        masters = [key for key in others if weight.any() and (state[key].to(weight) == weight).all()]
        # The first moment is now negative, and the second has fallen below its peak.
        by_size = sorted((key for key in shaped if key not in masters), key=lambda key: state[key].sum())
        moments = _USUAL_KEYS[:wanted] if set(shaped) >= set(_USUAL_KEYS[:wanted]) else by_size
        if len(moments) != wanted:
            raise BadType(f"the optimiser's state {list(state)} is not AdamW's {wanted} moments; {_REMEDY}")
        if not counts[0] & counts[1]:
            raise BadType(f"the optimiser keeps no count that rises by 1 with each step; {_REMEDY}")
        return _Keys(moments, masters, counts[0] & counts[1])


def _step_on_zeros(
    optimizer: Optimizer, keys: _Keys, weights: Sequence[Tensor], grads: list[Tensor], steps: list[int]
) -> None:
    """That creates its state, and leaves nothing behind in whatever else it keeps.

    Only the count that all tensors have reached is set. The optimiser itself must count the rest of `steps`.
    """
    for weight in weights:
        weight.detach().zero_()
    zeros = [torch.zeros_like(w, dtype=g.dtype) for w, g in zip(weights, grads, strict=True)]
    take_step(optimizer, weights, zeros)
    for weight, (position, name) in product(weights, keys.counters):
        space = _namespaces(optimizer, weight)[position]
        if isinstance(space.get(name), Tensor):
            space[name].fill_(min(steps) - 1)
        elif name in space:
            space[name] = type(space[name])(min(steps) - 1)
    for taken in range(min(steps), max(steps)):
        take_step(optimizer, weights, [zero if taken < steps[at] else None for at, zero in enumerate(zeros)])


def _namespaces(optimizer: Optimizer, weight: Tensor) -> list[MutableMapping[str, Any]]:
    return [optimizer.state[weight], optimizer.param_groups[0], vars(optimizer)]


def _holds(entry: Any, count: int) -> bool:
    is_number = type(entry) in (int, float) or (isinstance(entry, Tensor) and entry.numel() == 1)
    return is_number and bool(entry == count)
