"""Kernels that Inductor writes. Run `pytest examples/outside/torch_compile.py`; each graph takes seconds.

It needs a C++ compiler.
"""

import pytest
import torch
import torch.nn.functional as F

import ulpcheck


@torch.compile(fullgraph=True, dynamic=True)
def layer_norm(x, weight, bias):
    return F.layer_norm(x, x.shape[-1:], weight, bias)


@torch.compile(fullgraph=True, dynamic=True)
def cross_entropy(x, target):
    return F.cross_entropy(x, target)


@torch.compile(fullgraph=True, dynamic=False)
def avg_pool(x):
    return F.avg_pool2d(x, 2, ceil_mode=True)


SIZES = range(2, 10_000)  # 0 and 1 would each get graphs of their own


def test_layer_norm(device):
    ulpcheck.verify("layer_norm", layer_norm, device=device, shape=(SIZES, SIZES), layouts="contiguous")


def test_cross_entropy(device):
    ulpcheck.verify("cross_entropy", cross_entropy, device=device, shape=(SIZES, SIZES), layouts="contiguous")


@pytest.mark.xfail(raises=ulpcheck.Failure, reason="backward divides an overhanging window by its full size")
def test_avg_pool(device):
    shape, fixed = (1, 1, range(2, 9), range(2, 9)), {"kernel_size": 2, "ceil_mode": True}
    ulpcheck.verify("avg_pool2d", avg_pool, device=device, shape=shape, fixed=fixed, layouts="contiguous")
