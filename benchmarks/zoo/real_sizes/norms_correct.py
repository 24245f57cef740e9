"""Correct norms."""

import torch
from torch import Tensor

from ..parts import Pullback, hand_written, sequential_sum, through, warp_sum
from .problems import BATCH, GROUP, TALL_LAYER, TALL_RMS, WIDE_LAYER, WIDE_RMS
from .registry import correct
from .steps import in_sequence, inverse_rms, norm_gradient, normalise, rms_gradient, standardised


@correct(WIDE_RMS)
def rms_norm_warp_per_row(input: Tensor, weight: Tensor, eps: float) -> Tensor:
    def rule(x: Tensor, w: Tensor) -> tuple[Tensor, Pullback]:
        rstd = (warp_sum(x * x) / x.shape[-1] + eps).rsqrt()
        unit = x * rstd
        return unit * w, lambda g: [rms_gradient(g * w, unit, rstd), (g * unit).sum(0)]

    return hand_written(rule, input.float(), weight.float()).to(input.dtype)


@correct(TALL_RMS)
def rms_norm_llama_blocks_of_rows(input: Tensor, weight: Tensor, eps: float) -> Tensor:
    """The row is rounded before the weight. Blocks of 16 rows add to a float32 weight gradient."""

    def rule(x: Tensor, w: Tensor) -> tuple[Tensor, Pullback]:
        rstd = inverse_rms(x, eps)
        stored = through(x * rstd, input.dtype)
        return stored * w, lambda g: [
            rms_gradient(through(g * w, input.dtype), x * rstd, rstd),
            in_sequence(block.sum(0) for block in torch.split(g * stored, 16)),
        ]

    return hand_written(rule, input.float(), weight.float()).to(input.dtype)


@correct(WIDE_LAYER)
def layer_norm_merged_welford(input: Tensor, weight: Tensor, bias: Tensor, eps: float = 1e-5) -> Tensor:
    """Blocks of 256 are merged one after another, by Chan's formula."""

    def forward(x: Tensor, eps: float) -> tuple[Tensor, Tensor]:
        count, mean, squares = 0, torch.tensor(0.0), torch.tensor(0.0)
        for block in torch.split(x, 256, -1):
            size, centre = block.shape[-1], block.mean(-1, keepdim=True)
            gap, share = centre - mean, size / (count + size)
            squares = squares + (block - centre).square().sum(-1, keepdim=True) + gap * (count * share) * gap
            count, mean = count + size, mean + gap * share
        rstd = (squares / count + eps).rsqrt()
        return (x - mean) * rstd, rstd

    return (normalise(input.float(), eps, forward) * weight.float() + bias.float()).to(input.dtype)


@correct(TALL_LAYER)
def layer_norm_partial_buffers(input: Tensor, weight: Tensor, bias: Tensor, eps: float = 1e-5) -> Tensor:
    """Row r adds its parameter gradients to float32 buffer r % 64, and a second pass sums the buffers."""

    def buffered(terms: Tensor) -> Tensor:
        return in_sequence(torch.split(terms, 64)).sum(0)

    def rule(x: Tensor, w: Tensor, b: Tensor) -> tuple[Tensor, Pullback]:
        unit, rstd = standardised(x, eps)
        return unit * w + b, lambda g: [norm_gradient(g * w, unit, rstd), buffered(g * unit), buffered(g)]

    return hand_written(rule, input.float(), weight.float(), bias.float()).to(input.dtype)


@correct(GROUP)
def group_norm_two_pass_autograd(
    input: Tensor, num_groups: int, weight: Tensor, bias: Tensor, eps: float = 1e-5
) -> Tensor:
    unit, _ = standardised(input.float().reshape(len(input), num_groups, -1), eps)
    out = unit.reshape(input.shape) * weight.float()[:, None, None] + bias.float()[:, None, None]
    return out.to(input.dtype)


@correct(BATCH)
def batch_norm_thread_per_channel(input: Tensor, weight: Tensor, bias: Tensor, eps: float = 1e-5) -> Tensor:
    """Each channel's statistics are summed in sequence."""

    def forward(x: Tensor, eps: float) -> tuple[Tensor, Tensor]:
        centred = x - sequential_sum(x) / x.shape[-1]
        rstd = (sequential_sum(centred * centred) / x.shape[-1] + eps).sqrt().reciprocal()
        return centred * rstd, rstd

    channels = input.transpose(0, 1)
    out = normalise(channels.flatten(1), eps, forward) * weight[:, None] + bias[:, None]
    return out.reshape(channels.shape).transpose(0, 1)
