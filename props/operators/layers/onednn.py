"""The shapes on which oneDNN's convolutions go wrong, as facts for known faults' conditions."""

import math
from collections.abc import Sequence

from ulpcheck.oracles.formats import Shape
from ulpcheck.oracles.parts.windows import per_axis
from ulpcheck.props.process.internals import onednn_has_bfloat16

_WIDEST_VECTOR = 16  # channels
_BLOCK = 64  # channels

RISKS = ("narrow_pointwise", "stride_past_width", "kernel_past_volume", "five_points")


def risks(
    layer: str, input: Shape, weight: Shape, output: Shape, stride: int | Sequence[int]
) -> dict[str, bool]:
    """A transposed convolution's gradient is that of a plain one which reads its output."""
    _, channels, *kernel = weight
    image = (output if "transpose" in layer else input)[-len(kernel) :]
    is_five = any(math.prod(each[-len(kernel) :]) == 5 for each in (input, output))
    steps = per_axis("stride", stride, len(kernel))
    found = (
        set(kernel) == {1} and set(steps) != {1} and channels < _WIDEST_VECTOR,
        onednn_has_bfloat16() and steps[-1] > image[-1],
        onednn_has_bfloat16() and len(kernel) == 3 and (kernel[0] > image[0] or kernel[1] > image[1]),
        onednn_has_bfloat16() and set(kernel) == {1} and is_five and max(weight[:2]) > _BLOCK,
    )
    return dict(zip(RISKS, found, strict=True))
