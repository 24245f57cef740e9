"""liger-kernel's Triton kernels. Run `pytest examples/outside/liger_kernels.py`.

It needs `pip install --no-deps triton liger-kernel`.
"""

from functools import partial

import interpreter  # noqa: F401
import pytest
import torch
from liger_kernel.ops.cross_entropy import LigerCrossEntropyFunction
from liger_kernel.ops.group_norm import LigerGroupNormFunction
from liger_kernel.ops.layer_norm import LigerLayerNormFunction
from liger_kernel.ops.rms_norm import LigerRMSNormFunction
from liger_kernel.ops.softmax import LigerSoftmaxFunction

import ulpcheck

fault = partial(pytest.mark.xfail, raises=ulpcheck.Failure, strict=True)
NORM_WIDTHS = range(1, 65_537)  # Liger refuses longer rows
ONE_BLOCK = range(1, 32_769)


def cross_entropy(x, target, weight=None, ignore_index=-100, label_smoothing=0.0, reduction="mean"):
    return LigerCrossEntropyFunction.apply(x, target, weight, ignore_index, 0.0, label_smoothing, reduction)[
        0
    ]


# Liger leaves the gradient in the logits, and its mean of no rows is 0.
verify_loss = partial(
    ulpcheck.verify, "cross_entropy", cross_entropy, mutates=["input"], fixed={"all_ignored": "zero"}
)


def test_cross_entropy(device, rows):
    dtypes = [torch.float32, {"input": torch.float16, "weight": torch.float32}]
    verify_loss(dtype=dtypes, device=device, shape=(rows, ONE_BLOCK), layouts="contiguous")


@fault(reason="NaN once the class weights sum to more than float16 holds")
def test_cross_entropy_with_float16_weights(device, rows):
    verify_loss(dtype=torch.float16, device=device, shape=(rows, ONE_BLOCK), layouts="contiguous")


@fault(reason="the gradient of transposed logits is the logits")
def test_cross_entropy_in_any_layout(device, rows):
    verify_loss(device=device, shape=(rows, ONE_BLOCK))


@fault(reason="NaN after a whole block of -inf")
def test_cross_entropy_of_any_width(device, rows):
    verify_loss(device=device, shape=(rows, None), layouts="contiguous")


@fault(reason="the loss changes when a constant is added to the logits")
def test_cross_entropy_strictly(device, rows):
    verify_loss(device=device, shape=(rows, ONE_BLOCK), layouts="contiguous", contract="strict")


def test_softmax(device, rows):
    ulpcheck.verify("softmax", LigerSoftmaxFunction.apply, device=device, shape=(rows, None))


def test_layer_norm(device, rows):
    def kernel(x, weight, bias, eps):
        return LigerLayerNormFunction.apply(x, weight, bias, eps)

    dtypes = [torch.float32, torch.float16]
    ulpcheck.verify("layer_norm", kernel, dtype=dtypes, device=device, shape=(rows, NORM_WIDTHS))


def test_rms_norm(device, rows):
    def kernel(x, weight, eps):
        return LigerRMSNormFunction.apply(x, weight, eps, 0.0, "gemma")

    dtypes, shape = [torch.float32, torch.float16], (rows, NORM_WIDTHS)
    ulpcheck.verify("rms_norm", kernel, dtype=dtypes, device=device, shape=shape, mutates=["grad_output"])


@fault(reason="the variance is E[x^2] - mean^2")
def test_group_norm(device, rows):
    def kernel(x, num_groups, weight, bias, eps):
        return LigerGroupNormFunction.apply(x, weight, bias, x.shape[1], num_groups, eps)

    ulpcheck.verify("group_norm", kernel, device=device, shape=(rows, range(1, 5), range(1, 4097)))
