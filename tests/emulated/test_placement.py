"""The device path, from placement to replay."""

import os

import pytest
import torch

import ulpcheck
from tests.helpers import UNEXPLAINED, verify
from ulpcheck.props.cases import dtypes

SMALL = {"device": "cuda", "shape": (range(1, 5), range(1, 9)), "examples": 0}


class GradientOnTheHost(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        y = x.softmax(-1)
        ctx.saved = y.cpu()
        return y

    @staticmethod
    def backward(ctx, dy):
        return ctx.saved * (dy - (ctx.saved * dy).sum(-1, keepdim=True))


MISTAKES = {
    "returns its result on the host": lambda x: x.softmax(-1).cpu(),
    "allocates its result on the host": lambda x: torch.empty(x.shape).copy_(x.softmax(-1)),
    "makes a constant on the host": lambda x: (x + torch.zeros(x.shape[-1])).softmax(-1),
    "makes an index on the host": lambda x: x.index_select(-1, torch.arange(x.shape[-1])).softmax(-1),
    "reads device memory from the host": lambda x: (x - float(x.detach().numpy().max())).softmax(-1),
    "saves for backward on the host": GradientOnTheHost.apply,
}


@pytest.mark.sampled(3)
@pytest.mark.parametrize("mistake", MISTAKES)
def test_a_placement_mistake_fails_on_the_device_alone(mistake):
    with pytest.raises(ulpcheck.Failure, match="cuda:0") as caught:
        verify("softmax", MISTAKES[mistake], UNEXPLAINED, **SMALL)
    assert ulpcheck.replay(caught.value.token, MISTAKES[mistake]).verdict == "fail"
    assert ulpcheck.replay(caught.value.path, lambda x: x.softmax(-1)).verdict == "pass"
    assert ulpcheck.replay(caught.value.token, MISTAKES[mistake], device="cpu").verdict == "pass"


@pytest.mark.sampled(2)
@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_bits_and_strides_survive_the_transfer(dtype):
    seen = {"cpu": [], "cuda": []}

    def kernel(x):
        seen[x.device.type].append((x.stride(), x.storage_offset(), dtypes.to_numpy(x).tobytes()))
        return x.float().softmax(-1).to(x.dtype)

    for device in seen:
        ulpcheck.verify("softmax", kernel, dtype=dtype, backward=False, **SMALL | {"device": device})
    assert seen["cuda"] == seen["cpu"]
    assert any(0 in strides for strides, _, _ in seen["cuda"])


def test_a_stray_write_on_the_device_is_seen():
    def kernel(x):
        x.as_strided((1,), (1,), x.storage_offset() - 1).zero_()
        return x.softmax(-1)

    with pytest.raises(ulpcheck.Failure, match="wrote outside input"):
        verify("softmax", kernel, UNEXPLAINED, backward=False, **SMALL)


def test_judge_takes_tensors_on_the_device():
    x = torch.randn(3, 5).cuda()
    assert ulpcheck.judge("softmax", {"input": x}, {"output": x.softmax(-1)}).verdict == "pass"
    assert ulpcheck.judge("softmax", {"input": x}, {"output": x.softmax(0)}).verdict == "fail"


def test_an_isolated_kernel_runs_on_the_device_and_its_crash_is_survived():
    def kernel(x):
        return os.abort() if x.is_cuda and x.shape[-1] == 3 else x.softmax(-1)

    with pytest.raises(ulpcheck.Failure, match="SIGABRT"):
        verify("softmax", kernel, UNEXPLAINED, device="cuda", shape=(1, 3), isolate=True, backward=False)
