"""Scaled matrix products. Each fault is one slip from a correct kernel above it."""

import torch
from torch import Tensor

from .parts import E5M2, powers, spread, tensor_core, unpacked
from .registry import entered


def _scaled(a: Tensor, b: Tensor, scale_a: Tensor, scale_b: Tensor, block: int) -> Tensor:
    terms = a.shape[1]
    return (a.float() * spread(scale_a, block, terms)) @ (b.float() * spread(scale_b, block, terms, 0))


@entered("scaled_mm")
def product_scaled_last(a: Tensor, b: Tensor, scale_a: Tensor, scale_b: Tensor, bias: Tensor) -> Tensor:
    return (a.float() @ b.float() * (scale_a * scale_b) + bias).bfloat16()


@entered("scaled_mm", dtype="float8_e5m2")
def product_scaled_first(a: Tensor, b: Tensor, scale_a: Tensor, scale_b: Tensor) -> Tensor:
    return (a.float() * scale_a) @ (b.float() * scale_b)


@entered("scaled_mm", contract="hopper")
def product_on_hopper(a: Tensor, b: Tensor, scale_a: Tensor, scale_b: Tensor) -> Tensor:
    return tensor_core(a, b) * scale_a * scale_b


@entered("scaled_mm", dtype="float8_e5m2", contract="ada")
def product_on_ada(a: Tensor, b: Tensor, scale_a: Tensor, scale_b: Tensor) -> Tensor:
    return (tensor_core(a, b, step=16) * scale_b * scale_a).bfloat16()


@entered("scaled_mm", contract="blackwell")
def product_on_blackwell(a: Tensor, b: Tensor, scale_a: Tensor, scale_b: Tensor) -> Tensor:
    return tensor_core(a, b, bits=25, promote=None) * scale_a * scale_b


@entered("scaled_mm", contract="hopper", scaling="128x128")
def product_by_tiles_on_hopper(a: Tensor, b: Tensor, scale_a: Tensor, scale_b: Tensor) -> Tensor:
    columns, total = spread(scale_b, 128, b.shape[1]), torch.zeros(len(a), b.shape[1])
    for block, (left, right) in enumerate(zip(torch.split(a, 128, 1), torch.split(b, 128), strict=True)):
        total += tensor_core(left, right) * (scale_a[:, block, None] * columns[block])
    return total


@entered("scaled_mm", scaling="mxfp8")
def product_mxfp8(a: Tensor, b: Tensor, scale_a: Tensor, scale_b: Tensor) -> Tensor:
    return _scaled(a, b, powers(scale_a), powers(scale_b), 32)


@entered("scaled_mm", scaling="mxfp4")
def product_mxfp4(a: Tensor, b: Tensor, scale_a: Tensor, scale_b: Tensor) -> Tensor:
    return _scaled(unpacked(a), unpacked(b.T).T, powers(scale_a), powers(scale_b), 32).bfloat16()


@entered("scaled_mm", scaling="nvfp4")
def product_nvfp4(a: Tensor, b: Tensor, scale_a: Tensor, scale_b: Tensor, alpha: Tensor) -> Tensor:
    return _scaled(unpacked(a), unpacked(b.T).T, scale_a.float(), scale_b.float(), 16) * alpha


@entered("scaled_mm", "precision", contract="hopper")
def product_is_never_promoted(a: Tensor, b: Tensor, scale_a: Tensor, scale_b: Tensor) -> Tensor:
    """The whole sum stays in the tensor core."""
    return (tensor_core(a, b, promote=None) * scale_a * scale_b).bfloat16()


@entered("scaled_mm", "precision", contract="hopper")
def product_is_promoted_every_512(a: Tensor, b: Tensor, scale_a: Tensor, scale_b: Tensor) -> Tensor:
    """The interval counts instructions of 128 terms, and not of 32."""
    return tensor_core(a, b, promote=512) * scale_a * scale_b


@entered("scaled_mm", "precision", contract="hopper")
def product_is_promoted_to_bfloat16(a: Tensor, b: Tensor, scale_a: Tensor, scale_b: Tensor) -> Tensor:
    """The outer sum has the result's dtype."""
    total = torch.zeros(len(a), b.shape[1], dtype=torch.bfloat16)
    for left, right in zip(torch.split(a, 128, 1), torch.split(b, 128), strict=True):
        total += left.float() @ right.float() * scale_a * scale_b
    return total


@entered("scaled_mm", "formula")
def product_reads_e5m2_for_e4m3(a: Tensor, b: Tensor, scale_a: Tensor, scale_b: Tensor) -> Tensor:
    """b's bytes are taken for the other format."""
    return product_scaled_first(a, b.view(E5M2), scale_a, scale_b)


@entered("scaled_mm", "formula")
def product_scales_its_bias(a: Tensor, b: Tensor, scale_a: Tensor, scale_b: Tensor, bias: Tensor) -> Tensor:
    """The sum starts from the bias."""
    return (a.float() @ b.float() + bias) * scale_a * scale_b


@entered("scaled_mm", "stride", scaling="128x128")
def product_scales_transposed(a: Tensor, b: Tensor, scale_a: Tensor, scale_b: Tensor) -> Tensor:
    """b's scales are read column by column."""
    misread = scale_b.reshape(scale_b.shape[::-1]).T
    return _scaled(a, b, scale_a, spread(misread, 128, b.shape[1]), 128)


@entered("scaled_mm", "block edge", scaling="mxfp8")
def product_scales_off_by_one_block(a: Tensor, b: Tensor, scale_a: Tensor, scale_b: Tensor) -> Tensor:
    """The last block of K takes a's scale from the one before."""
    scales = powers(scale_a)
    scales[:, -1] = scales[:, max(scales.shape[1] - 2, 0)]
    return _scaled(a, b, scales, powers(scale_b), 32)


@entered("scaled_mm", "stride", scaling="mxfp4")
def product_swaps_nibbles(a: Tensor, b: Tensor, scale_a: Tensor, scale_b: Tensor) -> Tensor:
    """a's pairs are unpacked with the high nibble first."""
    return product_mxfp4(a >> 4 | a << 4, b, scale_a, scale_b)


@entered("scaled_mm", "tail", contract="hopper")
def product_drops_a_last_short_run(a: Tensor, b: Tensor, scale_a: Tensor, scale_b: Tensor) -> Tensor:
    """What follows the last promotion is never added."""
    whole = max(a.shape[1] // 128, 1) * 128
    return tensor_core(a[:, :whole], b[:whole]) * scale_a * scale_b
