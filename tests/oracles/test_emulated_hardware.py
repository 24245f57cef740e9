"""The CUDA contract's constants, against CPU emulations of what a GPU does."""

import numpy as np
import pytest
import torch

from tests.helpers import bounded, ratios, setting
from ulpcheck.oracles.contracts import STANDARD, STRICT
from ulpcheck.oracles.formats import FLOAT32, TF32
from ulpcheck.oracles.functions import exp
from ulpcheck.props.kernel import devices

RANDOM = np.random.default_rng(0)
A, B = RANDOM.uniform(1, 2, (2, 48, 48)).astype(np.float32)


def truncated(values, format):
    step = format.spacing(np.abs(values))
    return np.trunc(values / step) * step


def tensor_core(a, b):
    """Exact products of TF32 inputs, aligned to the largest in each block of 8 and cut off."""
    products = truncated(a.astype(float), TF32)[:, None] * truncated(b.astype(float), TF32).T
    total = np.zeros((*products.shape[:2], 1))
    for start in range(0, a.shape[1], 8):
        block = np.concatenate([total, products[..., start : start + 8]], -1)
        step = FLOAT32.spacing(np.abs(block).max(-1, keepdims=True))
        total = truncated((np.trunc(block / step) * step).sum(-1, keepdims=True), FLOAT32)
    return total[..., 0].astype(np.float32)


def worst(got, formula, contract, *arrays):
    return ratios(got, formula(*(bounded(each, contract) for each in arrays))).max()


@pytest.mark.parametrize("ulps", [-2, 2])
def test_fast_exp(ulps):
    x = RANDOM.uniform(-87, 88, 100_000).astype(np.float32)
    rounded = np.exp2((x * np.float32(np.log2(np.e))).astype(float)).astype(np.float32)
    got = (rounded.view(np.int32) + ulps).view(np.float32)
    assert 0.3 < worst(got, exp, STANDARD, x) <= 1 < worst(got, exp, STRICT, x)


def test_flush_to_zero():
    def flushed(values):
        return np.where(np.abs(values) < FLOAT32.smallest_normal, np.float32(0), values)

    def formula(a, b):
        return (a * b).sum(-1)

    a = np.exp2(RANDOM.uniform(-149, -110, (1000, 3))).astype(np.float32)
    b = np.exp2(RANDOM.uniform(-20, 20, (1000, 3))).astype(np.float32)
    got = flushed(flushed(a) * b).sum(-1, keepdims=True)
    assert 0.9 < worst(got, formula, STANDARD, a, b) <= 1 < worst(got, formula, STRICT, a, b)


def test_tf32():
    got, contract = tensor_core(A, B), STANDARD.replace(tf32_matmul=True, truncating_sums=True)
    assert 0.4 < worst(got, lambda a, b: a @ b, contract, A, B) <= 1
    assert worst(got, lambda a, b: a @ b, STANDARD.replace(tf32_convolution=True), A, B) > 10


def test_truncating_sums():
    a = np.float32([[1] + [2.0**-23 * (1 - 2.0**-10)] * 47])  # each later term is just under one ulp
    b = np.ones((48, 1), np.float32)
    contract = STANDARD.replace(tf32_matmul=True, truncating_sums=True)
    assert 0.9 < worst(tensor_core(a, b), lambda a, b: a @ b, contract, a, b) <= 1
    assert worst(tensor_core(a, b), lambda a, b: a @ b, contract.replace(truncating_sums=False), a, b) > 1


@pytest.mark.parametrize("allowed", [False, True])
def test_torchs_flags_reach_the_contract_on_cuda_alone(allowed):
    matmul, cudnn = torch.backends.cuda.matmul, torch.backends.cudnn
    with setting(matmul, "allow_tf32", allowed), setting(cudnn, "allow_tf32", not allowed):
        on_gpu, on_cpu = (devices.resolved(STANDARD, torch.device(name)) for name in ("cuda", "cpu"))
    assert (on_gpu.tf32_matmul, on_gpu.tf32_convolution, on_gpu.truncating_sums) == (
        allowed,
        not allowed,
        True,
    )
    assert not any([on_cpu.tf32_matmul, on_cpu.tf32_convolution, on_cpu.truncating_sums])
    assert devices.resolved(STRICT, torch.device("cuda")) == STRICT


def test_a_subnormal_float16_factor_is_cut_off_as_the_least_normal_one():
    a = np.float16([[2.0**-24] + [2.0**-12 * (1 - 2.0**-11)] * 15])
    b = np.float16([[2.0**15]] + [[2.0**-10]] * 15)
    terms, step = a[0].astype(float) * b[:, 0].astype(float), 2.0 ** (-14 + 15 - 23)
    got = np.float32([[(np.trunc(terms / step) * step).sum()]])
    assert 0.5 < worst(got, lambda a, b: a @ b, STANDARD.replace(truncating_sums=True), a, b) <= 1
    assert worst(got, lambda a, b: a @ b, STANDARD, a, b) > 100


def test_float16_subnormals_may_be_flushed_only_by_a_switch():
    def flushed(values):
        return np.where(np.abs(values) < 2.0**-14, np.float16(0), values.astype(np.float16))

    a = np.exp2(RANDOM.uniform(-24, -10, (200, 3))).astype(np.float16)
    b = np.exp2(RANDOM.uniform(-4, 4, (3, 50))).astype(np.float16)
    got = flushed(flushed(a).astype(np.float32) @ flushed(b).astype(np.float32))
    assert 0.9 < worst(got, lambda a, b: a @ b, STANDARD.replace(flush_float16=True), a, b) <= 1
    assert worst(got, lambda a, b: a @ b, STANDARD, a, b) > 100
