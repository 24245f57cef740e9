"""Faulty norms."""

import torch
from torch import Tensor

from ..parts import Pullback, hand_written, without_tail
from .problems import BATCH, GROUP, TALL_LAYER, TALL_RMS, WIDE_LAYER, WIDE_RMS
from .registry import faulty
from .slips_faulty import summed_in
from .steps import inverse_rms, norm_gradient, normalise, rms_gradient, standardised


@faulty(WIDE_RMS, "precision")
def rms_norm_lanes_sum_in_storage(input: Tensor, weight: Tensor, eps: float) -> Tensor:
    """Each of 32 lanes keeps its sum of squares in bfloat16, and only their total is float32."""

    def rule(x: Tensor) -> tuple[Tensor, Pullback]:
        lanes = summed_in(input.dtype, torch.split(x * x, 32, -1))
        rstd = (lanes.sum(-1, keepdim=True) / x.shape[-1] + eps).rsqrt()
        return x * rstd, lambda g: [rms_gradient(g, x * rstd, rstd)]

    return (hand_written(rule, input.float()) * weight.float()).to(input.dtype)


@faulty(TALL_RMS, "precision")
def rms_norm_weight_gradient_half_atomics(input: Tensor, weight: Tensor, eps: float) -> Tensor:
    """Blocks of 8 rows add straight into the bfloat16 weight gradient."""

    def rule(x: Tensor, w: Tensor) -> tuple[Tensor, Pullback]:
        rstd = inverse_rms(x, eps)
        unit = x * rstd
        return unit * w, lambda g: [
            rms_gradient(g * w, unit, rstd),
            summed_in(weight.dtype, (block.sum(0) for block in torch.split(g * unit, 8))),
        ]

    return hand_written(rule, input.float(), weight.float()).to(input.dtype)


@faulty(WIDE_LAYER, "tail")
def layer_norm_mean_of_cached_columns(
    input: Tensor, weight: Tensor, bias: Tensor, eps: float = 1e-5
) -> Tensor:
    """The mean is that of the 4,096 columns that fit in registers, and not of the whole row."""

    def forward(x: Tensor, eps: float) -> tuple[Tensor, Tensor]:
        centred = x - x[:, :4096].mean(-1, keepdim=True)
        rstd = inverse_rms(centred, eps)
        return centred * rstd, rstd

    return (normalise(input.float(), eps, forward) * weight.float() + bias.float()).to(input.dtype)


@faulty(TALL_LAYER, "gradient")
def layer_norm_weight_gradient_stale_rstd(
    input: Tensor, weight: Tensor, bias: Tensor, eps: float = 1e-5
) -> Tensor:
    """In the weight's gradient, the last row of each block of 32 is scaled by the rstd of the row before."""

    def rule(x: Tensor, w: Tensor) -> tuple[Tensor, Pullback]:
        unit, rstd = standardised(x, eps)
        stale = rstd.clone()
        stale[31::32] = rstd[30::32]
        seen = (x - x.mean(-1, keepdim=True)) * stale
        return unit * w, lambda g: [norm_gradient(g * w, unit, rstd), (g * seen).sum(0)]

    return (hand_written(rule, input.float(), weight.float()) + bias.float()).to(input.dtype)


@faulty(GROUP, "gradient")
def group_norm_backward_forgets_mean(
    input: Tensor, num_groups: int, weight: Tensor, bias: Tensor, eps: float = 1e-5
) -> Tensor:
    """Backward is RMS norm's, and does not subtract the mean of the upstream gradient."""

    def rule(x: Tensor) -> tuple[Tensor, Pullback]:
        unit, rstd = standardised(x, eps)
        return unit, lambda g: [rms_gradient(g, unit, rstd)]

    unit = hand_written(rule, input.float().reshape(len(input), num_groups, -1)).reshape(input.shape)
    return (unit * weight.float()[:, None, None] + bias.float()[:, None, None]).to(input.dtype)


@faulty(BATCH, "tail")
def batch_norm_variance_skips_plane_tails(
    input: Tensor, weight: Tensor, bias: Tensor, eps: float = 1e-5
) -> Tensor:
    """The variance reads each plane in vectors of 8, and misses the last 4 of its 196 pixels."""

    def forward(x: Tensor, eps: float) -> tuple[Tensor, Tensor]:
        centred = x - x.mean(-1, keepdim=True)
        read = without_tail(centred.reshape(len(x), len(input), -1), 8).flatten(1)
        rstd = (read.square().sum(-1, keepdim=True) / x.shape[-1] + eps).rsqrt()
        return centred * rstd, rstd

    channels = input.transpose(0, 1)
    out = normalise(channels.flatten(1), eps, forward) * weight[:, None] + bias[:, None]
    return out.reshape(channels.shape).transpose(0, 1)
