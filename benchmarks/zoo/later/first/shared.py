"""Pieces that several of these kernels use."""

from torch import Tensor

from benchmarks.zoo.parts import hand_written


def with_gradient_of(value: Tensor, other: Tensor) -> Tensor:
    """`value`, but backward differentiates `other` in its place."""
    return hand_written(lambda _: (value.detach(), lambda grad: [grad]), other)


def is_dense(x: Tensor) -> bool:
    """Whether some order of the axes makes `x` contiguous."""
    return x.permute(sorted(range(x.dim()), key=lambda axis: -x.stride()[axis])).is_contiguous()


def with_value(x: Tensor, index: int | slice | tuple[int | slice, ...], value: float) -> Tensor:
    """For witnesses: `x` with some of its elements set."""
    x[index] = value
    return x
