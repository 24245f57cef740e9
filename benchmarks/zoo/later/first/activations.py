"""Faults in activations and concat."""

import torch
from torch import Tensor

from benchmarks.zoo.activations_correct import gelu_slope, gelu_value, logistic, pointwise, softplus_value
from benchmarks.zoo.entry import faulty
from benchmarks.zoo.parts import Pullback, hand_written, normal, packed_rows, with_gradient


@faulty(
    "softplus",
    "gradient",
    lambda: {"input": torch.tensor([-1.0, 0.5, 2.5, 4.0]), "threshold": 2.0, "grad_output": torch.ones(4)},
)
def softplus_backward_default_threshold(input: Tensor, beta: float = 1.0, threshold: float = 20.0) -> Tensor:
    """Backward is not handed the threshold, and always turns linear at 20."""
    return pointwise(
        input,
        lambda x: softplus_value(x, beta, x * beta > threshold),
        lambda x, _: logistic(x * beta).masked_fill(x * beta > 20, 1),
    )


@faulty(
    "silu",
    "stride",
    lambda: {"input": normal(3, 11008), "grad_output": normal(3, 22016, seed=1)[:, :11008]},
    dtypes=("float32", "bfloat16", "float16"),
    shape=(None, 11008),
)
def pinned_silu_upstream_row_stride(input: Tensor) -> Tensor:
    """Backward checks only that the upstream gradient's last stride is 1, and takes its rows as packed."""
    y = pointwise(input, lambda x: x * logistic(x), lambda x, _: logistic(x) * (1 + x * logistic(-x)))
    return with_gradient(y, packed_rows)


@faulty("gelu", "tail", lambda: {"input": torch.linspace(3, -3, 55), "approximate": "tanh"})
def gelu_scalar_tail_always_exact(input: Tensor, approximate: str = "none") -> Tensor:
    """The scalar loop that follows the unrolled vectors of 48 uses erf whichever form was asked for."""
    n = input.numel()
    tail = (torch.arange(n) >= (n - n % 48 if n > 48 else n)).view(input.shape)
    return pointwise(
        input,
        lambda x: gelu_value(x, "none").where(tail, gelu_value(x, approximate)),
        lambda x, _: gelu_slope(x, approximate),
    )


@faulty(
    "relu",
    "rare value",
    lambda: {"input": torch.tensor([-1e-5, 3e-5, 5e-6, 1e-4], dtype=torch.float16)},
    dtypes=("float16",),
)
def relu_tests_exponent_bits(input: Tensor) -> Tensor:
    """A number counts as positive if its sign is clear and its exponent is not 0, which drops subnormals."""
    return input.masked_fill(input < torch.finfo(input.dtype).tiny, 0)


@faulty(
    "concat",
    "gradient",
    lambda: {
        "tensors": [normal(2, 2), normal(2, 3, seed=1), normal(2, 1, seed=2)],
        "grad_output": normal(2, 6, seed=3),
    },
)
def concat_equal_sizes_judged_by_total(tensors: list[Tensor], *, dim: int = -1) -> Tensor:
    """If the total is the count times the first size, backward takes piece i to start at i times that."""

    def rule(*pieces: Tensor) -> tuple[Tensor, Pullback]:
        sizes = [x.shape[dim] for x in pieces]
        total = sum(sizes)

        def pullback(grad: Tensor) -> list[Tensor]:
            if total != len(sizes) * sizes[0]:
                return list(torch.split(grad, sizes, dim))
            return [grad.narrow(dim, min(i * sizes[0], total - n), n) for i, n in enumerate(sizes)]

        return torch.cat(pieces, dim), pullback

    return hand_written(rule, *tensors)
