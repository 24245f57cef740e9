# The Python blocks of docs/operators/layers.md.

import torch
import torch.nn.functional as F
import ulpcheck


def conv(x, weight, stride=1):
    columns = F.unfold(x, weight.shape[2:], stride=stride)
    strides = stride if isinstance(stride, tuple) else (stride, stride)
    size = [(n - k) // s + 1 for n, k, s in zip(x.shape[2:], weight.shape[2:], strides)]
    return (weight.flatten(1) @ columns).unflatten(2, size)


ulpcheck.verify("conv2d", conv, shape={"input": (range(1, 4), 3, 8, 8)}, examples=10)


inputs = {"input": torch.ones(1, 1, 2), "kernel_size": 2, "grad_output": torch.ones(1, 1, 1)}
for shares, verdict in [([1.0, 0.0], "pass"), ([0.5, 0.5], "pass"), ([1.0, 1.0], "fail")]:
    assert ulpcheck.judge("max_pool1d", inputs, {"grad_input": torch.tensor([[shares]])}).verdict == verdict
