"""The kernels and the operator that stored samples name. Changing one changes what those samples mean."""

import os

import torch

import ulpcheck
from ulpcheck import formula


def right(input, dim=-1):
    return input.double().softmax(dim).to(input.dtype)


def scaled(input):
    return right(input) * 1.001


def ignores_strides(input):
    return right(input) * (1 if input.is_contiguous() else 1.5)


def declines(input):
    raise ulpcheck.Unsupported


def dies(input):
    os._exit(9)


def stale_adamw(params, grads, exp_avgs, exp_avg_sqs, *, step):
    """Right in its first step alone."""
    for w, g, m, v in zip(params, grads, exp_avgs, exp_avg_sqs, strict=True):
        m.lerp_(g, 0.1)
        v.mul_(0.999).addcmul_(g, g, value=0.001)
        w.mul_(1 - 1e-5).addcdiv_(m, (v / 0.001).sqrt() + 1e-8, value=-0.01)


@formula.operator(
    x="rows classes",
    scale=formula.tensor("classes", positive=True),
    keep=formula.mask("rows classes"),
    first=formula.indices("rows", below="classes"),
    second=formula.indices("rows", below="classes", ignored="ignore_index"),
    ignore_index=[-1],
)
def every_form(x, scale, keep, first, second, ignore_index=-100):
    logits = torch.where(keep, x * scale, 0.0)
    return formula.nll_loss(logits, first) + formula.nll_loss(logits, second, ignore_index=ignore_index)


def looked_up(x, ids, scale=2.0):
    """A reference."""
    return x[ids].log() * scale, x.sum()
