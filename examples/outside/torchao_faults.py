"""Faults of torchao 0.18, without ulpcheck. Each test fails while its fault is there.

Run `pytest --runxfail examples/outside/torchao_faults.py`. It needs `pip install triton torchao`.
"""

from unittest import mock

import pytest
import torch
from torch.testing import assert_close
from torchao.quantization import MappingType, PerRow, choose_qparams_affine, qat
from torchao.quantization.qat.fake_quantizer import Float8FakeQuantizer
from torchao_imports import LinearMMConfig, by_group, by_row, inference, plain, tensorwise, training

E4M3 = torch.float8_e4m3fn
pytestmark = pytest.mark.xfail(raises=AssertionError, strict=True)


@pytest.fixture(autouse=True)
def on_the_device(device, monkeypatch):
    if device == "cpu":  # where no config can be timed, the first wins
        monkeypatch.setattr("triton.runtime.Autotuner._bench", lambda *_, **__: [0])
    with torch.device(device):
        yield


def test_float8_fake_quantiser_passes_the_gradient_on():
    x = torch.tensor([[0.02, 0.01, -0.005]], requires_grad=True)
    Float8FakeQuantizer(qat.Float8FakeQuantizeConfig(E4M3, PerRow()))(x).sum().backward()
    assert_close(x.grad[0, 1:], torch.ones(2))  # it is 0


def test_each_row_of_one_element_gets_a_scale():
    x = torch.tensor([[1.0], [1000]])
    assert choose_qparams_affine(x, MappingType.ASYMMETRIC, (1, 1), torch.int8)[0].numel() == 2  # it is 1


@pytest.mark.parametrize("name", ["act_quant", "weight_quant"])
def test_a_block_of_zeros(name):
    codes, _ = getattr(inference, f"fp8_blockwise_{name}")(torch.zeros(128, 128))
    assert not codes.float().isnan().any()


@pytest.mark.parametrize(
    "quantise",
    [
        training.triton_fp8_blockwise_act_quant_lhs,
        training.triton_fp8_blockwise_act_quant_rhs,
        training.triton_fp8_blockwise_act_quant_transposed_lhs,
        training.triton_fp8_blockwise_weight_quant_rhs,
        by_row.triton_fp8_rowwise_2d_scale_and_cast,
        lambda x: ((cast := tensorwise.hp_to_fp8_row_major(x, E4M3, LinearMMConfig()))._data, cast._scale),
    ],
    ids=["lhs", "rhs", "transposed_lhs", "weight", "row", "tensor"],
)
def test_a_nan_survives_as_in_torchaos_plain_casts(quantise):
    x = torch.ones(128, 128)
    x[0, 0] = torch.nan
    assert any(each.float().isnan().any() for each in quantise(x))


def test_groups_of_unequal_length():
    x, ends = torch.ones(384, 64), torch.tensor([300, 384], dtype=torch.int32)
    x[299] = 100
    scales = by_group.triton_fp8_per_group_colwise_scales(x, ends)[1]
    assert_close(scales, plain.torch_to_float8_per_group_colwise(x, ends)[1])  # 448 for 4.48


def test_groups_scales_stay_in_their_tensor():
    x, ends, memory = torch.ones(16, 130), torch.tensor([16], dtype=torch.int32), torch.zeros(1000)
    with mock.patch("torch.empty", lambda size, **_: memory[:size]):
        by_group.triton_fp8_per_group_colwise_scales(x, ends)
    assert not memory[130:].any()
