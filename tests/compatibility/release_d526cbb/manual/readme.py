# The Python blocks of README.md.

import torch
import ulpcheck


def reference(x, weight):
    return weight * x / torch.sqrt(x.pow(2).mean(-1, keepdim=True) + 1e-6)


def kernel(x, weight):  # epsilon is in the wrong place
    return weight * x / (torch.sqrt(x.pow(2).mean(-1, keepdim=True)) + 1e-6)


def test_norm():
    x, weight = torch.randn(4, 64), torch.randn(64)
    torch.testing.assert_close(kernel(x, weight), reference(x, weight))  # passes
    ulpcheck.verify(reference, kernel, example=(x, weight))  # fails
