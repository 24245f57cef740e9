"""torchao's Triton kernels for fp8 and int8. Run `pytest examples/outside/torchao_triton.py`.

It needs `pip install triton torchao`.
"""

from functools import partial

import pytest
import torch
from torchao_imports import LinearMMConfig, by_group, by_row, inference, int8_mm, plain, tensorwise, training

import ulpcheck

E4M3 = torch.float8_e4m3fn
BLOCKS = range(128, 385, 128)
fault = partial(pytest.mark.xfail, raises=ulpcheck.Failure, strict=True)
nan_for_zeros = fault(reason="a block of zeros has the scale 0, and gives NaN")
hides_nan = fault(reason="`tl.max` and `tl.clamp` drop a NaN, which becomes -448")


@pytest.fixture
def verify(device):
    torch.manual_seed(0)
    return partial(ulpcheck.verify, device=device, layouts="contiguous", time=20)


def by_columns(x):
    return x.mT.contiguous().mT


@nan_for_zeros
def test_activations_for_inference(verify, rows):
    kernel = inference.fp8_blockwise_act_quant
    verify("quantize", lambda x: kernel(x), fixed={"block": 128}, shape=(rows, BLOCKS))


@nan_for_zeros
def test_weights_for_inference(verify):
    kernel = inference.fp8_blockwise_weight_quant
    verify("quantize", lambda x: kernel(x), fixed={"block": (128, 128)}, shape=(BLOCKS, BLOCKS))


def test_dequantised_weights(verify):
    def reference(codes, scales):
        return codes.float() * scales.repeat_interleave(128, 0).repeat_interleave(128, 1)

    example = (100 * torch.randn(128, 256)).to(E4M3), torch.rand(1, 2)
    verify(reference, inference.fp8_blockwise_weight_dequant, example=example, backward=False)


@hides_nan
@pytest.mark.parametrize(
    ("name", "block"),
    [
        ("act_quant_lhs", (1, 128)),
        ("act_quant_rhs", (128, 1)),
        ("act_quant_transposed_lhs", (128, 1)),
        ("weight_quant_rhs", (128, 128)),
    ],
)
def test_blocks_for_training(verify, name, block):
    def kernel(x):
        codes, scales = getattr(training, f"triton_fp8_blockwise_{name}")(x)
        return (codes.T, scales.T) if "transposed" in name else (codes, scales)

    verify("quantize", kernel, fixed={"block": block}, shape=(128, 128))


def test_product_of_tiles(verify):
    def kernel(a, b, scale_a, scale_b):
        return training.triton_fp8_gemm_1x128_128x128(a.contiguous(), *map(by_columns, (b, scale_a, scale_b)))

    shape = {"a": (range(2, 140), BLOCKS[1:]), "b": (None, BLOCKS[1:])}
    verify("scaled_mm", kernel, fixed={"scaling": "128x128"}, shape=shape)


def test_product_of_blocks(verify):
    def kernel(a, b, scale_a, scale_b):
        a, b, scale_a, scale_b = a.contiguous(), by_columns(b), by_columns(scale_a), scale_b.contiguous()
        return training.triton_fp8_gemm_1x128_128x1(a, b, scale_a, scale_b)

    shape = {"a": (range(2, 140), BLOCKS[1:]), "b": (None, range(2, 140))}
    verify("scaled_mm", kernel, fixed={"scaling": "1x128"}, shape=shape)


@hides_nan
def test_tensorwise(verify):
    def kernel(x):
        cast = tensorwise.hp_to_fp8_row_major(x, E4M3, LinearMMConfig())
        return cast._data, cast._scale

    verify("quantize", kernel, fixed={"block": "tensor", "inverse": True}, shape=(range(1, 9), range(1, 600)))


@hides_nan
def test_rowwise(verify, rows):
    kernel = by_row.triton_fp8_rowwise_2d_scale_and_cast
    verify("quantize", lambda x: kernel(x), fixed={"inverse": True}, shape=(rows, None))


@fault(reason="a group that is longer than the mean one is cut short")
def test_groups_of_tokens(verify):
    """At other widths than these it writes past its scales, which ends the process."""
    pair = plain.torch_to_float8_per_group_colwise, by_group.triton_fp8_per_group_colwise_scales
    example = torch.randn(384, 128), torch.tensor([300, 384], dtype=torch.int32)
    verify(*pair, example=example, shape=(range(1, 600), BLOCKS), backward=False)


def test_int8_product(verify):
    def reference(a, b, row_scale, column_scale):
        return (a.float() @ b.float()) * row_scale[:, None] * column_scale

    a, b = (torch.randint(-128, 128, shape, dtype=torch.int8) for shape in [(3, 40), (40, 8)])
    example, sizes = (a, b, torch.rand(3), torch.rand(8)), (range(1, 300), range(1, 300))
    keywords = {"shape": {"a": sizes, "b": sizes}, "backward": False}
    verify(reference, int8_mm.scaled_int8_mm_cuda, example=example, **keywords)
