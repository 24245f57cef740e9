"""torchao's integer quantisers, layers and optimisers. Run `pytest examples/outside/torchao_kernels.py`."""

from functools import partial

import pytest
import torch
import torch.nn.functional as F
from torch import randint, randn
from torchao.float8.float8_linear import Float8Linear
from torchao.kernel.intmm import int_scaled_matmul
from torchao.optim import _AdamW, quant_utils
from torchao.prototype.mx_formats.mx_tensor import to_dtype
from torchao.prototype.quantized_training.int8 import quantize_int8_rowwise
from torchao.quantization import MappingType, PerRow, qat
from torchao.quantization import quant_primitives as primitives
from torchao.quantization.qat.fake_quantizer import Float8FakeQuantizer

import ulpcheck

E4M3 = torch.float8_e4m3fn
verify = partial(ulpcheck.verify, time=20)
fault = partial(pytest.mark.xfail, raises=ulpcheck.Failure, strict=True)


@pytest.fixture(autouse=True)
def seed():
    torch.manual_seed(0)


def row(x):
    return 1, x.shape[1]


def scales_and_zeros():
    return torch.rand(3, 1) / 30 + 0.01, randint(-9, 9, (3, 1), dtype=torch.int32)


def codes(*shape):
    return randint(-128, 128, shape, dtype=torch.int8)


@fault(reason="rows of one element get one scale for them all")
def test_choose_qparams_affine():
    def reference(x):
        low, high = x.amin(1).clamp(max=0), x.amax(1).clamp(min=0)
        scale = ((high - low) / 255).clamp(min=1e-12)
        return scale, (-128 - (low / scale).round()).clamp(-128, 127).int()

    def kernel(x):
        return primitives.choose_qparams_affine(x, MappingType.ASYMMETRIC, row(x), torch.int8, eps=1e-12)

    verify(reference, kernel, example=(randn(3, 40),), backward=False)


def test_quantize_affine():
    def reference(x, scale, zero):
        return ((x / scale).round() + zero).clamp(-128, 127).to(torch.int8)

    def kernel(x, scale, zero):
        return primitives.quantize_affine(x, row(x), scale, zero, torch.int8)

    verify(reference, kernel, example=(randn(3, 40), *scales_and_zeros()))


def test_dequantize_affine():
    def kernel(q, scale, zero):
        return primitives.dequantize_affine(q, row(q), scale, zero, torch.int8)

    example = codes(3, 40), *scales_and_zeros()
    verify(lambda q, scale, zero: (q - zero) * scale, kernel, example=example, backward=False)


def test_fake_quantize_affine():
    def reference(x, scale, zero):
        return torch.fake_quantize_per_channel_affine(x, scale[:, 0].detach(), zero[:, 0], 0, -128, 127)

    def kernel(x, scale, zero):
        return primitives._fake_quantize_affine(x, row(x), scale.detach(), zero, torch.int8)

    verify(reference, kernel, example=(randn(3, 40), *scales_and_zeros()))


def test_quantize_affine_float8():
    def kernel(x, scale):
        return primitives._quantize_affine_float8(x, scale), scale

    verify("quantize", kernel, dtype="bfloat16")


def test_int8_by_row():
    def reference(x):
        scale = x.float().abs().amax(1) / 127
        return (x / scale[:, None].clamp(min=1e-12)).round().to(torch.int8), scale

    verify(reference, quantize_int8_rowwise, example=(randn(3, 40),), backward=False)


def test_int4_fake_quantiser():
    def reference(x):
        groups = x.unflatten(-1, (-1, 32))
        scale = (groups.abs().amax(-1, keepdim=True) / 7.5).clamp(min=torch.finfo(x.dtype).tiny)
        return ((groups / scale).round().clamp(-8, 7) * scale).flatten(-2)

    kernel = qat.IntxFakeQuantizer(qat.IntxFakeQuantizeConfig(torch.int4, group_size=32))
    verify(reference, kernel, example=(randn(3, 64),), backward=False)


@fault(reason="the gradient is multiplied by the scale and cast to fp8, where most of it is 0")
def test_float8_fake_quantiser():
    def reference(x):
        scale = x.detach().abs().amax(-1, keepdim=True).clamp(min=1e-12) / 448
        return (x.detach() / scale).to(E4M3).float() * scale + (x - x.detach())

    kernel = Float8FakeQuantizer(qat.Float8FakeQuantizeConfig(E4M3, PerRow(), hp_value_lb=1e-12))
    verify(reference, kernel, example=(randn(3, 40),), shape=(None, range(2, 5000)))


def test_mx_to_dtype():
    def reference(q, exponents):
        return (q.float() * torch.exp2(exponents.float() - 127).repeat_interleave(32, 1)).bfloat16()

    def kernel(q, exponents):
        return to_dtype(q, exponents.view(torch.float8_e8m0fnu), E4M3, 32, torch.bfloat16)

    example = (100 * randn(3, 64)).to(E4M3), randint(110, 140, (3, 2), dtype=torch.uint8)
    # It takes strided codes for a transposed tensor, whose blocks lie along the first axis.
    verify(reference, kernel, example=example, backward=False, layouts="contiguous")


def test_int_scaled_matmul():
    example = codes(3, 40), codes(40, 8), torch.rand(3, 1)
    verify(lambda a, b, scale: (a.int() @ b.int()) * scale, int_scaled_matmul, example=example)


def test_float8_linear():
    def rounded(x):
        scale = 448 / x.abs().max().clamp(min=1e-12)
        return (x * scale).to(E4M3).float() / scale

    def reference(x, weight, bias):
        return F.linear(rounded(x), rounded(weight), bias)

    layer = Float8Linear.from_float(torch.nn.Linear(32, 16))

    def kernel(x, weight, bias):
        return torch.func.functional_call(layer, {"weight": weight, "bias": bias}, x)

    verify(reference, kernel, example=(randn(48, 32), randn(16, 32), randn(16)), backward=False)


@pytest.mark.parametrize("bits", [4, 8])
def test_moments_codes(bits):
    table = torch.tensor(quant_utils.create_dynamic_map(True, bits - 1, bits))
    quantize = getattr(quant_utils, f"quantize_{bits}bit_with_qmap")

    def nearest(x):
        return table[(x.clamp(-1, 1)[:, None] - table).abs().argmin(1)]

    verify(nearest, lambda x: table[quantize(x, table).int()], example=(randn(40) / 3,), backward=False)


def test_stochastic_rounding():
    contract = ulpcheck.Contract().replace(rounding="stochastic")
    pair = lambda x: x.bfloat16(), quant_utils._fp32_to_bf16_sr
    verify(*pair, example=(randn(3, 40),), contract=contract, backward=False)


def test_adamw(monkeypatch):
    monkeypatch.setattr(torch, "compile", lambda step, **_: step)  # it would compile one for each size
    verify(torch.optim.AdamW, _AdamW, example=[randn(3, 40)])
