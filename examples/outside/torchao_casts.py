"""torchao's casts and torch's scaled product. Run `pytest examples/outside/torchao_casts.py`."""

from functools import partial

import pytest
import torch
from torchao.float8.config import ScalingGranularity
from torchao.float8.float8_scaling_utils import hp_tensor_to_float8_dynamic
from torchao.prototype.mx_formats.config import ScaleCalculationMode as Mode
from torchao.prototype.mx_formats.mx_tensor import to_mx
from torchao.prototype.mx_formats.nvfp4_tensor import nvfp4_quantize, per_tensor_amax_to_scale
from torchao.quantization import Float8Tensor, PerRow

import ulpcheck

E4M3, E5M2, FP4 = torch.float8_e4m3fn, torch.float8_e5m2, torch.float4_e2m1fn_x2

verify = partial(ulpcheck.verify, layouts="contiguous")
fault = partial(pytest.mark.xfail, raises=ulpcheck.Failure, strict=True)


@pytest.mark.parametrize("mode", Mode)
@pytest.mark.parametrize("format", [E4M3, E5M2, "fp6_e2m3", "fp6_e3m2", FP4], ids=str)
def test_mx(format, mode):
    fixed = {"format": format, "mode": mode}
    verify("quantize_mx", lambda x: to_mx(x, format, 32, mode), dtype=["bfloat16", "float32"], fixed=fixed)


def test_mx_swizzled():
    verify("quantize_mx", lambda x: to_mx(x, E4M3, 32, is_swizzled_scales=True), fixed={"swizzled": True})


@fault(reason="under the scale 2^-127 it divides by 2^-126, which halves the block")
def test_mx_strictly():
    verify("quantize_mx", lambda x: to_mx(x, E4M3, 32), contract="strict")


def test_nvfp4():
    verify("quantize_nvfp4", lambda x, scale=None: nvfp4_quantize(x, 16, scale))


def two_levels(x):
    scale = per_tensor_amax_to_scale(x.abs().max())
    return scale, *nvfp4_quantize(x, 16, scale)


@fault(reason="a tensor of zeros has the scale 0, and its blocks' scales are NaN")
def test_nvfp4_with_two_levels():
    verify("quantize_nvfp4", two_levels, fixed={"two_level": True})


@pytest.mark.parametrize("block", ["tensor", "row"])
@pytest.mark.parametrize("format", [E4M3, E5M2], ids=str)
def test_float8_for_training(format, block):
    by_row = {"scaling_granularity": ScalingGranularity.AXISWISE, "axiswise_dim": -1}

    def kernel(x):
        cast = hp_tensor_to_float8_dynamic(x, format, None, **(by_row if block == "row" else {}))
        return cast._data, cast._scale

    verify("quantize", kernel, dtype="bfloat16", fixed={"format": format, "block": block, "inverse": True})


def for_inference(x, least=None):
    cast = Float8Tensor.from_hp(x, granularity=PerRow(), hp_value_lb=least)
    return cast.qdata, cast.scale


with_a_floor = partial(for_inference, least=1e-12)
WIDE = (None, range(2, 5000))


@fault(reason="a row of zeros has the scale 0, and gives NaN")
def test_float8_for_inference():
    verify("quantize", for_inference, shape=WIDE)


def test_float8_for_inference_with_a_floor():
    verify("quantize", with_a_floor, shape=WIDE)
    verify("quantize", with_a_floor, shape=WIDE, dtype="bfloat16", contract="eager")


@fault(reason="the float32 scale is computed in bfloat16")
def test_float8_for_inference_in_bfloat16():
    verify("quantize", with_a_floor, shape=WIDE, dtype="bfloat16")


@fault(reason="rows of one element get one scale, which cannot be reshaped")
def test_float8_for_inference_of_one_column():
    verify("quantize", with_a_floor, shape=(2, 1))


@pytest.mark.parametrize("out_dtype", [torch.float32, torch.bfloat16, torch.float16, E4M3], ids=str)
def test_scaled_mm(out_dtype):
    def kernel(a, b, scale_a, scale_b, bias=None, use_fast_accum=False):
        return torch._scaled_mm(
            a, b.T.contiguous().T, scale_a, scale_b, bias, None, out_dtype, use_fast_accum
        )

    verify("scaled_mm", kernel, dtype=[E4M3, E5M2])
