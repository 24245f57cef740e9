"""A reference, its example and two kernels, for the command line to import."""

import torch


def scale(x, weight, shift=0.0):
    return x * weight + shift, x.sum(-1)


def wrong(x, weight, shift=0.0):
    return x * weight * 1.001 + shift, x.sum(-1)


def example():
    return torch.randn(3, 5), torch.randn(5), 0.5


def crashes(x, weight, shift=0.0):
    if x.shape[-1] > 3:
        __import__("os").abort()
    return scale(x, weight, shift)


layer, other_layer = torch.nn.LayerNorm(5), torch.nn.LayerNorm(5, eps=0.01)
activations = (torch.randn(3, 5),)
