"""Chains of layers and views.

A stage is its name and then (argument, value) pairs. The value of a weight or a bias is its position among
the chain's parameters, which are None if no stage has one. The stages are:

* the convolutions, linear, the poolings and the activations, with the arguments of torch.nn.functional;
* batch_norm(weight, bias), in training and with no running statistics;
* concat(dim, branch), which joins the input and the activation `branch` of it;
* reshape(shape), permute(dims) and slice(dim, start, stop, step).

A kernel raises ulpcheck.Unsupported for a chain that it cannot run.
"""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

from ulpcheck.errors import BadValue
from ulpcheck.oracles import activations, convolution, norms, pooling
from ulpcheck.oracles.bounded import Bounded
from ulpcheck.oracles.functions import concatenate, stored

Stage = tuple[Any, ...]

PARAMETERS = ("weight", "bias")
ACTIVATIONS = ("relu", "sigmoid", "tanh", "softplus", "gelu", "silu")
_RANKS = (1, 2, 3)
_CONVOLUTIONS = ("conv", "conv_transpose")
_POOLS = ("max_pool", "avg_pool", "adaptive_max_pool", "adaptive_avg_pool")


def _slice(input: Bounded, dim: int, start: int, stop: int, step: int) -> Bounded:
    if step < 1:
        raise BadValue(f"step={step} must be positive")
    return input[(*[slice(None)] * input.axes(dim)[0], slice(start, stop, step))]


def _concat(input: Bounded, dim: int, branch: str) -> Bounded:
    """The input beside an activation of it. The branch's gradient is stored before the two are added."""
    if branch not in ACTIVATIONS:
        raise BadValue(f"branch must be one of {', '.join(ACTIVATIONS)}")
    return concatenate([input, LAYERS[branch](stored(input))], dim)


VIEWS: dict[str, Callable[..., Any]] = {
    "reshape": lambda input, shape: input.reshape(shape),
    "slice": _slice,
    "permute": lambda input, dims: input.permute(*dims),
}
LAYERS: dict[str, Callable[..., Any]] = {
    **{name: getattr(activations, name) for name in ACTIVATIONS},
    **{f"{name}{rank}d": partial(getattr(pooling, name), rank=rank) for name in _POOLS for rank in _RANKS},
    **{f"{name}{rank}d": getattr(convolution, name) for name in _CONVOLUTIONS for rank in _RANKS},
    "linear": convolution.linear,
    "batch_norm": lambda input, weight=None, bias=None: norms.batch_norm(input, weight=weight, bias=bias),
    "concat": _concat,
}


def chain(input: Bounded, stages: Sequence[Stage], parameters: Sequence[Bounded] | None = None) -> Bounded:
    """A layer's result, and the gradient that returns to it, may be rounded to storage; views are exact."""
    x, is_computed = input, False
    for number, stage in enumerate(stages, 1):
        is_layer, function = stage[0] in LAYERS, VIEWS.get(stage[0]) or LAYERS[stage[0]]
        try:
            x = function(stored(x) if is_layer and is_computed else x, **arguments(stage, parameters or ()))
        except (ValueError, TypeError, LookupError, ArithmeticError) as error:
            raise BadValue(f"stage {number}, {spelt(stage)}, does not fit shape {x.shape}: {error}") from None
        is_computed |= is_layer
    return x


def arguments(stage: Stage, parameters: Any) -> dict[str, Any]:
    return {name: parameters[value] if name in PARAMETERS else value for name, value in stage[1:]}


def positions(stages: Sequence[Stage]) -> list[int]:
    """Those of the parameters that the stages use."""
    return [value for stage in stages for name, value in stage[1:] if name in PARAMETERS]


def spelt(stage: Stage) -> str:
    pairs = [
        f"{name}=parameters[{value}]" if name in PARAMETERS else f"{name}={value!r}"
        for name, value in stage[1:]
    ]
    return f"{stage[0]}({', '.join(pairs)})"
