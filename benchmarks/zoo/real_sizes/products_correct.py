"""Correct linear layers and convolutions."""

import itertools

import torch
from torch import Tensor

from ..parts import pairwise_sum
from .problems import CONV1D, CONV2D, DEEP_LINEAR, LINEAR, SINGLE_LINEAR, TALL_LINEAR
from .registry import correct
from .steps import in_sequence, partial_products, product
from .windows import convolve, pad


@correct(LINEAR)
def linear_workspace_of_partials(input: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    """Eight partial products meet in a float32 workspace."""
    out = product(input, weight, lambda a, b: torch.stack(partial_products(a, b, 512)).sum(0))
    return (out if bias is None else out + bias.float()).to(input.dtype)


@correct(LINEAR)
def linear_bias_in_second_pass(input: Tensor, weight: Tensor, bias: Tensor) -> Tensor:
    stored = product(input, weight).to(input.dtype)
    return (stored.float() + bias.float()).to(input.dtype)


@correct(DEEP_LINEAR)
def linear_accumulator_starts_at_bias(input: Tensor, weight: Tensor, bias: Tensor) -> Tensor:
    terms = partial_products(input.float(), weight.float().T, 64)
    return in_sequence([bias.float(), *terms]).to(input.dtype)


@correct(SINGLE_LINEAR)
def linear_tree_of_tiles(input: Tensor, weight: Tensor, bias: Tensor) -> Tensor:
    def tree(a: Tensor, b: Tensor) -> Tensor:
        return pairwise_sum(torch.stack(partial_products(a, b, 32), -1))[..., 0]

    return product(input, weight, tree, tree, tree) + bias


@correct(TALL_LINEAR)
def linear_weight_gradient_by_atomics(input: Tensor, weight: Tensor, bias: Tensor) -> Tensor:
    """Tiles of 128 rows add to a float32 weight gradient, out of order."""

    def atomics(g: Tensor, x: Tensor) -> Tensor:
        terms = partial_products(g, x, 128)
        return in_sequence(terms[1::2] + terms[::2][::-1])

    return (product(input, weight, for_weight=atomics) + bias.float()).to(input.dtype)


@correct(CONV2D)
def conv2d_tap_by_tap(input: Tensor, weight: Tensor, bias: Tensor | None = None, padding: int = 1) -> Tensor:
    """An implicit GEMM in channels-last order: one product over the channels for each tap."""
    x, w = pad(input, padding).movedim(1, -1), weight.float()
    height, width = x.shape[1] - w.shape[2] + 1, x.shape[2] - w.shape[3] + 1
    taps = itertools.product(range(w.shape[2]), range(w.shape[3]))
    out = in_sequence(x[:, i : i + height, j : j + width] @ w[:, :, i, j].T for i, j in taps)
    return (out if bias is None else out + bias.float()).movedim(-1, 1).to(input.dtype)


@correct(CONV1D)
def conv1d_im2col(
    input: Tensor, weight: Tensor, bias: Tensor | None = None, stride: int = 2, padding: int = 1
) -> Tensor:
    return convolve(pad(input, padding), weight, bias, stride).to(input.dtype)
