"""Memory layouts: where each element of a tensor lies in its buffer. Stored tokens depend on these."""

import math
from collections.abc import Callable, Sequence
from typing import NamedTuple

from ulpcheck.oracles.formats import Shape


class Placement(NamedTuple):
    """In elements."""

    strides: Shape
    offset: int = 0

    def span(self, shape: Shape) -> int:
        """The length of a buffer that just holds a tensor of `shape`."""
        last = sum((size - 1) * stride for size, stride in zip(shape, self.strides, strict=True))
        return self.offset + (last + 1 if math.prod(shape) else 0)

    def is_dense_in(self, shape: Shape, layout: str) -> bool:
        """Whether torch would take this for `layout`: it ignores the stride of an axis of size 1."""
        axes = zip(shape, self.strides, place(layout, shape).strides, strict=True)
        return 0 in shape or all(size == 1 or own == wanted for size, own, wanted in axes)


def _packed(shape: Sequence[int], outermost_first: Sequence[int] | None = None) -> Shape:
    strides, step = [0] * len(shape), 1
    for axis in reversed(range(len(shape)) if outermost_first is None else outermost_first):
        strides[axis], step = step, step * max(shape[axis], 1)
    return tuple(strides)


def _contiguous(shape: Shape, variant: int) -> Placement:
    return Placement(_packed(shape))


def _permuted(shape: Shape, variant: int) -> Placement:
    axes = list(range(len(shape)))
    orders = [axes[::-1], axes[:-2] + axes[:-3:-1], axes[1::-1] + axes[2:], axes[-1:] + axes[:-1]]
    return Placement(_packed(shape, orders[variant % len(orders)]))


def _channels_last(shape: Shape, variant: int) -> Placement:
    """Odd variants give a batch of one the stride that it keeps when tokens are viewed as an image."""
    axes = list(range(len(shape)))
    strides = _packed(shape, axes[:1] + axes[2:] + axes[1:2])
    is_view = variant % 2 and len(shape) > 2 and shape[0] == 1
    return Placement((max(shape[1], 1), *strides[1:]) if is_view else strides)


def _sliced(shape: Shape, variant: int) -> Placement:
    """Every second or third element along the last axis, or along the first."""
    step, axis = 2 + variant // 2 % 2, 0 if variant % 2 else len(shape) - 1
    steps = [step if each == axis else 1 for each in range(len(shape))]
    strides = _packed([size * each for size, each in zip(shape, steps, strict=True)])
    return Placement(tuple(stride * each for stride, each in zip(strides, steps, strict=True)))


def _offset(shape: Shape, variant: int) -> Placement:
    """Contiguous, but not aligned to a vector."""
    return Placement(_packed(shape), (1, 3, 2, 13)[variant % 4])


def _padded(shape: Shape, variant: int) -> Placement:
    return Placement(_packed([*shape[:-1], *(size + (1, 3, 8, 16)[variant % 4] for size in shape[-1:])]))


def _narrowed(shape: Shape, variant: int) -> Placement:
    """A part of a wider tensor along an inner axis, as `split` gives of fused heads or channels."""
    axis = max(len(shape) - 2, 0) if variant % 2 else min(1, len(shape) - 1)
    wider = [(size + 1, 3 * size)[variant // 2 % 2] if n == axis else size for n, size in enumerate(shape)]
    return Placement(_packed(wider))


def _broadcast(shape: Shape, variant: int) -> Placement:
    """Stride 0 along the first axis, the last, every axis (the gradient of a sum), or all but the last."""
    axes = range(len(shape))
    repeated = (axes[:1], axes[-1:], axes, axes[:-1])[variant % 4]
    strides = _packed([1 if axis in repeated else size for axis, size in enumerate(shape)])
    return Placement(tuple(0 if axis in repeated else stride for axis, stride in enumerate(strides)))


def _odd_strides(shape: Shape, variant: int) -> Placement:
    """Contiguous to torch, with a stride that means nothing on each axis of size 1."""
    odd = (7, 1, 1001, 2)[variant % 4]
    return Placement(
        tuple(odd if size == 1 else stride for size, stride in zip(shape, _packed(shape), strict=True))
    )


LAYOUTS: dict[str, Callable[[Shape, int], Placement]] = {
    "contiguous": _contiguous,
    "permuted": _permuted,
    "channels_last": _channels_last,
    "sliced": _sliced,
    "offset": _offset,
    "padded": _padded,
    "narrowed": _narrowed,
    "broadcast": _broadcast,
    "odd_strides": _odd_strides,
}
VARIANTS = 4


def place(layout: str, shape: Shape, variant: int = 0) -> Placement:
    return LAYOUTS[layout](shape, variant)
