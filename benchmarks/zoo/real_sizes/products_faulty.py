"""Faulty linear layers and convolutions."""

from functools import partial

from torch import Tensor

from ..parts import hand_written
from .problems import CONV1D, CONV2D, DEEP_LINEAR, LINEAR, SINGLE_LINEAR, TALL_LINEAR
from .registry import faulty
from .slips_faulty import chopped, summed_in
from .steps import in_sequence, partial_products, product
from .windows import convolve, pad


@faulty(LINEAR, "block edge")
def linear_last_stage_stale(input: Tensor, weight: Tensor, bias: Tensor) -> Tensor:
    """In the last 32 columns, the last step of 32 terms reads the weights of three steps before."""

    def forward(a: Tensor, b: Tensor) -> Tensor:
        seen = b.clone()
        seen[-32:, -32:] = b[-128:-96, -32:]
        return a @ seen

    return (product(input, weight, forward) + bias.float()).to(input.dtype)


@faulty(DEEP_LINEAR, "precision")
def linear_half_accumulate_mode(input: Tensor, weight: Tensor, bias: Tensor) -> Tensor:
    """The product accumulates in float16, eight terms at a time."""
    out = product(input, weight, lambda a, b: summed_in(input.dtype, partial_products(a, b, 8)))
    return (out + bias.float()).to(input.dtype)


@faulty(SINGLE_LINEAR, "precision")
def linear_input_gradient_operands_chopped(input: Tensor, weight: Tensor, bias: Tensor) -> Tensor:
    """The input's gradient multiplies only the upper 16 bits of its float32 operands."""
    return product(input, weight, for_input=lambda g, w: chopped(g) @ chopped(w)) + bias


@faulty(TALL_LINEAR, "block edge")
def linear_weight_gradient_splits_overlap(input: Tensor, weight: Tensor, bias: Tensor) -> Tensor:
    """Each split of 512 rows in the weight's gradient has an inclusive end, so seven rows count twice."""

    def splits(g: Tensor, x: Tensor) -> Tensor:
        return in_sequence(g[:, i : i + 513] @ x[i : i + 513] for i in range(0, len(x), 512))

    return (product(input, weight, for_weight=splits) + bias.float()).to(input.dtype)


@faulty(CONV2D, "stride")
def conv2d_last_vector_of_taps_transposed(
    input: Tensor, weight: Tensor, bias: Tensor | None = None, padding: int = 1
) -> Tensor:
    """Packing the weights swaps the taps' rows and columns in the last 4 channels of the last 8 filters."""
    w = weight.float()
    packed = w.clone()
    packed[-8:, -4:] = w[-8:, -4:].mT
    return convolve(pad(input, padding), packed, bias).to(input.dtype)


@faulty(CONV2D, "precision")
def conv2d_epilogue_truncates(
    input: Tensor, weight: Tensor, bias: Tensor | None = None, padding: int = 1
) -> Tensor:
    """The output is converted to bfloat16 by a shift, which truncates."""
    out = convolve(pad(input, padding), weight, bias)
    return hand_written(lambda x: (chopped(x), lambda g: [g]), out).to(input.dtype)


@faulty(CONV1D, "gradient")
def conv1d_input_gradient_from_int8_weights(
    input: Tensor, weight: Tensor, bias: Tensor | None = None, stride: int = 2, padding: int = 1
) -> Tensor:
    """The input's gradient uses a cached int8 copy of the weights, with one scale for each filter."""

    def quantised(g: Tensor, w: Tensor) -> Tensor:
        step = (w.abs().amax(-1, keepdim=True) / 127).clamp(min=1e-30)
        return g @ ((w / step).round() * step)

    multiply = partial(product, for_input=quantised)
    return convolve(pad(input, padding), weight, bias, stride, multiply).to(input.dtype)
