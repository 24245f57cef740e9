"""Faults in activations and concat."""

import torch
from torch import Tensor

from benchmarks.zoo.activations_correct import gelu_slope, gelu_value, logistic, pointwise, softplus_value
from benchmarks.zoo.entry import faulty
from benchmarks.zoo.parts import Pullback, hand_written, normal


@faulty("gelu", "tail", lambda: {"input": torch.linspace(-1, 2.5, 19), "approximate": "tanh"})
def gelu_scalar_tail_ignores_approximate(input: Tensor, approximate: str = "none") -> Tensor:
    """The scalar loop after the vectors of 16 always uses erf, whichever form was asked for."""
    n = input.numel()
    body = (torch.arange(n) < (n // 16 * 16 or n)).view(input.shape)
    return pointwise(
        input,
        lambda x: gelu_value(x, approximate).where(body, gelu_value(x, "none")),
        lambda x, _: gelu_slope(x, approximate),
    )


@faulty(
    "softplus",
    "gradient",
    lambda: {"input": torch.tensor([-1.0, 0.5, 3.0]), "threshold": 2.0, "grad_output": torch.ones(3)},
)
def softplus_backward_default_threshold(input: Tensor, beta: float = 1.0, threshold: float = 20.0) -> Tensor:
    """The threshold is not saved for backward, which uses the default of 20."""
    return pointwise(
        input,
        lambda x: softplus_value(x, beta, x * beta > threshold),
        lambda x, _: logistic(x * beta).masked_fill(x * beta > 20, 1),
    )


@faulty("relu", "rare value", lambda: {"input": torch.tensor([1.0, -1.0, torch.nan, 2.0] * 2)})
def relu_vector_maximum_drops_nan(input: Tensor) -> Tensor:
    """Whole vectors of 8 use the hardware maximum, which turns NaN into 0; the scalar tail keeps it."""
    n = input.numel()
    vector = (torch.arange(n) < n // 8 * 8).view(input.shape)
    return input.masked_fill((input <= 0) | (input.isnan() & vector), 0)


@faulty(
    "concat",
    "gradient",
    lambda: {
        "tensors": [normal(2, 3), normal(2, 5, seed=1), normal(2, 3, seed=2)],
        "dim": 1,
        "grad_output": normal(2, 11, seed=3),
    },
)
def concat_backward_equal_ends_mean_equal_parts(tensors: list[Tensor], *, dim: int = -1) -> Tensor:
    """Backward takes all parts to be alike if the first and last are, and finds offsets by multiplying."""
    sizes = [x.shape[dim] for x in tensors]

    def pullback(grad: Tensor) -> list[Tensor]:
        if sizes[0] != sizes[-1]:
            return list(torch.split(grad, sizes, dim))
        return [grad.narrow(dim, min(i * sizes[0], sum(sizes) - n), n) for i, n in enumerate(sizes)]

    def rule(*parts: Tensor) -> tuple[Tensor, Pullback]:
        return torch.cat(parts, dim), pullback

    return hand_written(rule, *tensors)


@faulty(
    "silu",
    "gradient",
    lambda: {"input": normal(4, 11008) * 3, "grad_output": normal(4, 11008, seed=1)},
    dtypes=("float32", "float16"),
    shape=(None, 11008),
    layouts="contiguous",
)
def pinned_silu_backward_saturates_early(input: Tensor) -> Tensor:
    """Backward takes the sigmoid to be 0 or 1 beyond +-8, where the slope is still 0.002 from its limit."""

    def slope(x: Tensor, _: Tensor) -> Tensor:
        exact = logistic(x) * (1 + x * logistic(-x))
        return (x > 0).to(x.dtype).where(x.abs() > 8, exact)

    return pointwise(input, lambda x: x * logistic(x), slope)
