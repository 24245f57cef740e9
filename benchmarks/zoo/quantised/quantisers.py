"""Quantisers. Each fault is one slip from a correct kernel above it."""

import torch
import torch.nn.functional as F
from torch import Tensor

from .parts import (
    E4M3,
    E5M2,
    FP4,
    FP6_E3M2,
    FP8,
    Rounding,
    amax,
    at_random,
    biased,
    encoded,
    over,
    packed,
    powers,
    saturated,
    spread,
    swizzled,
    to_even,
)
from .registry import entered

Results = tuple[Tensor, ...]


def _row_scale(x: Tensor, largest: float = 448, eps: float = 1e-12) -> Tensor:
    return x.float().abs().amax(-1, keepdim=True).clamp(min=eps) / largest


def _fp8(x: Tensor, up: Rounding) -> Tensor:
    return encoded(x, FP8, up).masked_fill(x.isnan(), 0x7F)


@entered("quantize")
def fp8_by_row(x: Tensor) -> Results:
    return saturated(x / (scale := _row_scale(x))), scale


@entered("quantize", dtype="bfloat16", block="tensor", format="e5m2", inverse=True)
def fp8_by_tensor_with_a_multiplier(x: Tensor) -> Results:
    scale = 57344 / x.float().abs().max().clamp(min=1e-12)
    return scale, saturated(x.float() * scale, E5M2)


@entered("quantize", dtype="float16", block=128)
def fp8_by_group_with_a_reciprocal(x: Tensor) -> Results:
    scales = (amax(x, 128) + 1e-6) * (1 / 448)
    return saturated(x * spread(1 / scales, 128, x.shape[-1])).view(torch.uint8), scales.flatten()


@entered("quantize", dtype="bfloat16", block=(128, 128))
def fp8_by_tile(x: Tensor) -> Results:
    scales = amax(amax(x, 128).T, 128).T.clamp(min=1e-4) / 448
    return saturated(over(x, spread(scales, 128, len(x), 0), 128)), scales


@entered("quantize", format="e4m3fnuz")
def fp8_with_a_scale_of_one_for_zeros(x: Tensor) -> Results:
    scale = _row_scale(x, 240, 0)
    scale = scale.masked_fill(scale == 0, 1)
    return saturated(x / scale, torch.float8_e4m3fnuz), scale


@entered("quantize", block="tensor", format="e5m2")
def fp8_with_a_given_scale(x: Tensor, scale: Tensor) -> Tensor:
    return saturated(x / scale, E5M2)


@entered("quantize", stochastic=True)
def fp8_stochastic(x: Tensor) -> Results:
    return _fp8(x / (scale := _row_scale(x)), at_random), scale


@entered("quantize", "precision")
def fp8_truncates(x: Tensor) -> Results:
    """The low bits are dropped, and not rounded."""
    return _fp8(x / (scale := _row_scale(x)), lambda low, past: past == 1), scale


@entered("quantize", "rare value")
def fp8_row_of_zeros(x: Tensor) -> Results:
    """A row of zeros has the scale 0, and gives NaN, as torchao's issue 3356 reports."""
    return saturated(x / (scale := _row_scale(x, eps=0))), scale


@entered("quantize", "rare value", block="tensor", format="e5m2")
def fp8_does_not_saturate(x: Tensor, scale: Tensor) -> Tensor:
    """Under a stale scale, a large element becomes infinity."""
    return (x / scale).to(E5M2)


@entered("quantize", "formula")
def fp8_e5m2_for_e4m3(x: Tensor) -> Results:
    """The bytes are e5m2's."""
    return saturated(x / (scale := _row_scale(x)), E5M2).view(torch.uint8), scale


@entered("quantize", "rare value")
def fp8_loses_a_nan(x: Tensor) -> Results:
    """The maximum and the clamp both ignore a NaN, as fmaxf does."""
    scale = _row_scale(x.nan_to_num(0, torch.inf, -torch.inf))
    return (x / scale).fmax(torch.tensor(-448.0)).fmin(torch.tensor(448.0)).to(E4M3), scale


@entered("quantize", "formula")
def fp8_range_of_fnuz(x: Tensor) -> Results:
    """The scale is for a largest number of 240."""
    return saturated(x / (scale := _row_scale(x, 240))), scale


@entered("quantize", "precision")
def fp8_rounds_twice(x: Tensor) -> Results:
    """The quotient goes through bfloat16."""
    return saturated((x / (scale := _row_scale(x))).bfloat16()), scale


@entered("quantize", "rare value")
def fp8_flushes_subnormal_codes(x: Tensor) -> Results:
    """Whatever is below the least normal code becomes zero."""
    quotient = x / (scale := _row_scale(x))
    return saturated(quotient.masked_fill(quotient.abs() < 2**-6, 0)), scale


@entered("quantize", "tail", block=128)
def fp8_partial_block_has_no_maximum(x: Tensor) -> Results:
    """A last partial block takes the scale of the one before."""
    scales = amax(x, 128).clamp(min=1e-12) / 448
    if x.shape[-1] % 128 and scales.shape[-1] > 1:
        scales[..., -1] = scales[..., -2]
    return saturated(over(x, scales, 128)), scales


@entered("quantize", "stride", block=128)
def fp8_scales_transposed(x: Tensor) -> Results:
    """The scales are stored column by column."""
    scales = amax(x, 128).clamp(min=1e-12) / 448
    return saturated(over(x, scales, 128)), scales.T.reshape(scales.shape)


@entered("quantize", "precision", stochastic=True)
def stochastic_rounds_to_nearest(x: Tensor) -> Results:
    """The random bits are never used."""
    return fp8_by_row(x)


@entered("quantize", "precision", stochastic=True)
def stochastic_with_three_bits(x: Tensor) -> Results:
    """Three random bits are added before the rest is dropped, which errs towards zero."""
    scale = _row_scale(x)
    return _fp8(x / scale, lambda low, past: at_random(low, (8 * past).floor() / 8)), scale


def _floor(largest: Tensor, top: int) -> Tensor:
    return biased((largest.view(torch.int32) >> 23) - 127 - top, largest)


def _rceil(largest: Tensor, top: float) -> Tensor:
    bits = (largest * (1 / top)).view(torch.int32)
    return biased((bits + (2**23 - 1) >> 23) - 127, largest)


def _mxfp8(x: Tensor, scales: Tensor) -> Results:
    return scales, saturated(over(x, powers(scales), 32))


def _mxfp4(x: Tensor, scales: Tensor, up: Rounding = to_even) -> Results:
    return packed(encoded(over(x, powers(scales), 32), FP4, up)), scales


@entered("quantize_mx", dtype="bfloat16")
def mxfp8(x: Tensor) -> Results:
    return _mxfp8(x, _floor(amax(x, 32), 8))


@entered("quantize_mx", mode="rceil", swizzled=True)
def mxfp8_rceil_swizzled(x: Tensor) -> Results:
    scales, codes = _mxfp8(x, _rceil(amax(x, 32), 448))
    return codes, swizzled(scales)


@entered("quantize_mx", format="e2m1")
def mxfp4(x: Tensor) -> Results:
    return _mxfp4(x, _floor(amax(x, 32), 2))


@entered("quantize_mx", dtype="float16", format="e2m1", mode="even")
def mxfp4_even(x: Tensor) -> Results:
    rounded = (largest := amax(x, 32)).view(torch.int32) + 2**21
    return _mxfp4(x, biased((rounded >> 23) - 127 - 2, largest))


@entered("quantize_mx", format="e3m2", mode="ceil")
def mxfp6_ceil(x: Tensor) -> dict[str, Tensor]:
    fraction, exponent = (largest := amax(x, 32)).frexp()
    scales = biased(exponent - (fraction == 0.5).int() - 4, largest)
    return {"codes": encoded(over(x, powers(scales), 32), FP6_E3M2), "scales": scales}


@entered("quantize_mx", dtype="bfloat16", format="e2m1", stochastic=True)
def mxfp4_stochastic(x: Tensor) -> Results:
    return _mxfp4(x, _floor(amax(x, 32), 2), at_random)


@entered("quantize_mx", "option", mode="rceil")
def mx_floor_for_rceil(x: Tensor) -> Results:
    """The scale is found in the wrong mode."""
    return mxfp8(x)


@entered("quantize_mx", "rare value")
def mx_scale_by_a_rounded_logarithm(x: Tensor) -> Results:
    """floor(log2(m)) in float32 steps too soon, just below a power of two."""
    largest = amax(x, 32)
    return _mxfp8(x, biased(largest.log2().floor() - 8, largest))


@entered("quantize_mx", "rare value")
def mx_does_not_saturate(x: Tensor) -> Results:
    """A quotient past 464 becomes NaN, as in torch's casts up to 2.11."""
    quotient = over(x, powers(scales := _floor(amax(x, 32), 8)), 32)
    return scales, saturated(quotient.masked_fill(quotient.abs() > 464, torch.nan))


@entered("quantize_mx", "rare value")
def mx_least_scale_is_zero(x: Tensor) -> Results:
    """The scale's byte is shifted into a float32's exponent, where 0 means zero."""
    scales = _floor(amax(x, 32), 8)
    return scales, saturated(over(x, (scales.int() << 23).view(torch.float32), 32))


@entered("quantize_mx", "stride", format="e2m1")
def mxfp4_swaps_nibbles(x: Tensor) -> Results:
    """The first of each pair is in the high nibble."""
    codes, scales = mxfp4(x)
    return codes >> 4 | codes << 4, scales


@entered("quantize_mx", "rare value", format="e2m1")
def mxfp4_ties_away_from_zero(x: Tensor) -> Results:
    """A tie goes to the larger code, and not to the even one."""
    return _mxfp4(x, _floor(amax(x, 32), 2), lambda low, past: past >= 0.5)


@entered("quantize_mx", "rare value", format="e2m1")
def mxfp4_loses_a_nan(x: Tensor) -> Results:
    """The scale ignores a NaN, which fp4 cannot hold."""
    return _mxfp4(x, _floor(amax(x.nan_to_num(0, torch.inf, -torch.inf), 32), 2))


@entered("quantize_mx", "block edge")
def mx_scales_off_by_one_block(x: Tensor) -> Results:
    """From the 65th block of a row, each scale is stored one place too late."""
    scales, codes = mxfp8(x)
    scales[..., 64:] = scales[..., 63:-1].clone()
    return scales, codes


def _nvfp4(x: Tensor, whole: Tensor | float = 1, least: float = 2**-6) -> Results:
    scales = (amax(x, 16) / 6 / whole).clamp(least, 448).to(E4M3)
    return packed(encoded(over(x, scales.float() * whole, 16), FP4)), scales


@entered("quantize_nvfp4", dtype="bfloat16")
def nvfp4_one_level(x: Tensor) -> Results:
    return _nvfp4(x)


@entered("quantize_nvfp4", two_level=True)
def nvfp4_two_levels(x: Tensor) -> Results:
    whole = x.float().abs().max().clamp(min=1e-12) / (448 * 6)
    return whole, *_nvfp4(x, whole, least=0)


@entered("quantize_nvfp4", dtype="float16", inverse=True, swizzled=True)
def nvfp4_with_a_given_multiplier(x: Tensor, scale: Tensor) -> Results:
    scales = saturated(scale * (amax(x, 16) * (1 / 6)))
    factor = (scales.float() * (1 / scale)).reciprocal().masked_fill(scales.float() == 0, 0)
    return packed(encoded(x * spread(factor, 16, x.shape[-1]), FP4)), swizzled(scales).view(E4M3)


@entered("quantize_nvfp4", "formula")
def nvfp4_divides_by_the_unrounded_scale(x: Tensor) -> Results:
    """The codes are for the scale before it was rounded to e4m3."""
    scales = (amax(x, 16) / 6).clamp(2**-6, 448)
    return packed(encoded(over(x, scales, 16), FP4)), scales.to(E4M3)


@entered("quantize_nvfp4", "tail", two_level=True)
def nvfp4_tensor_scale_misses_rows(x: Tensor) -> Results:
    """The tensor's maximum is that of its first 128 rows."""
    whole = x[:128].float().abs().max().clamp(min=1e-12) / (448 * 6)
    return whole, *_nvfp4(x, whole)


@entered("quantize_nvfp4", "block edge", swizzled=True)
def nvfp4_swizzle_pads_rows_to_32(x: Tensor) -> Results:
    """Rows 32 apart are not interleaved within a tile."""
    codes, scales = _nvfp4(x)
    padded = F.pad(scales.view(torch.uint8), (0, -scales.shape[1] % 4, 0, -len(scales) % 128))
    tiles = padded.reshape(len(padded) // 128, 4, 32, -1, 4).permute(0, 3, 1, 2, 4)
    return codes, tiles.flatten().view(E4M3)
