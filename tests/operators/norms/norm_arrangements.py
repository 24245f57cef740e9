"""Correct norms, arranged in the ways that strain a bound most. Each is a body for the zoo's fronts."""

import numpy as np
import torch

from benchmarks.zoo.norms_correct import composed, fused, statistics, sum_to, two_pass
from benchmarks.zoo.parts import blocks, hand_written, sequential_sum, through


def sequential_welford(x):
    columns = np.ascontiguousarray(x.detach().numpy().T)
    mean, m2 = np.zeros_like(columns[0]), np.zeros_like(columns[0])
    with np.errstate(all="ignore"):
        for count, column in enumerate(columns, 1):
            delta = column - mean
            mean = mean + delta / count
            m2 = m2 + delta * (column - mean)
    return torch.from_numpy(mean)[:, None], torch.from_numpy(m2)[:, None] / x.shape[-1]


def weighted_welford(x):
    """A tree of merges from single elements, each mean a weighted sum of two, as in torch's CUDA kernel."""
    count, mean, m2 = x.new_ones(x.shape[-1]), x, torch.zeros_like(x)
    while len(count) > 1:
        (left, right), (first, second) = blocks(count, 2).unbind(-1), blocks(mean, 2).unbind(-1)
        count = left + right
        share, delta = 1 / count, second - first
        mean = left * share * first + right * share * second
        m2 = blocks(m2, 2).sum(-1) + delta * delta * left * (right * share)
    return mean, m2 / x.shape[-1]


def corrected_two_pass(x):
    n = x.shape[-1]
    rough = sequential_sum(x * (1 / n))
    slip = sequential_sum(x - rough) / n
    return rough + slip, (sequential_sum((x - rough).square()) / n - slip * slip).clamp(min=0)


def unrelated_mean(x):
    """The mean and the variance come from two algorithms, so their errors do not offset each other."""
    return sequential_sum(x) / x.shape[-1], weighted_welford(x)[1]


def multiplied_out(p):
    """torch's CPU layer and group norm: backward sums g * x, and takes the mean's share off afterwards."""

    def rule(x, weight, bias):
        mean, var = statistics(p, weighted_welford)
        rstd, n = 1 / (var + p.eps).sqrt(), x.shape[-1]

        def pullback(dy):
            g = (dy * weight).reshape(x.shape)
            ds, db = sequential_sum(g * x), sequential_sum(g)
            slope = (db * mean - ds) * rstd * rstd * rstd * (1 / n)
            dx = rstd * g + slope * x + (-slope * mean - db * rstd * (1 / n)) if p.training else rstd * g
            if weight.shape == (len(x), *[1] * (len(p.shape) - 1)):  # one weight for each row
                rows = dy.reshape(x.shape)
                dw = ((sequential_sum(rows * x) - sequential_sum(rows) * mean) * rstd).reshape(weight.shape)
            else:
                dw = sum_to(dy * p.unfold(rstd * x - rstd * mean), weight, sequential_sum)
            return [dx, dw, sum_to(dy, bias, sequential_sum)]

        shift = bias - p.unfold(mean * rstd) * weight
        return p.unfold(x) * (p.unfold(rstd) * weight) + shift, pullback

    return hand_written(rule, p.x, p.weight, p.bias)


def saving(what):
    """torch's CUDA layer norm, but backward reads `what` from storage."""

    def body(p):
        def rule(x, weight, bias):
            mean, var = statistics(p, two_pass)
            rstd, n = (var + p.eps).rsqrt(), x.shape[-1]

            def pullback(dy):
                r = (
                    (through(var, p.storage) + p.eps).rsqrt()
                    if what == "variance"
                    else through(rstd, p.storage)
                )
                z = (
                    through((x - mean) * rstd, p.storage)
                    if what == "rows"
                    else (x - through(mean, p.storage)) * r
                )
                g = (dy * weight).reshape(x.shape)
                dx = (
                    (n * g - z * sequential_sum(g * z) - sequential_sum(g)) * (r / n) if p.training else g * r
                )
                return [
                    dx,
                    sum_to(dy * p.unfold(z), weight, sequential_sum),
                    sum_to(dy, bias, sequential_sum),
                ]

            return weight * p.unfold(x - mean) * p.unfold(rstd) + bias, pullback

        return hand_written(rule, p.x, p.weight, p.bias)

    return body


def autograd_of_rsqrt(p):
    """Its backward cubes rstd first, which underflows long before the squares overflow."""
    mean, var = statistics(p, lambda x: (x.mean(-1, keepdim=True), x.var(-1, correction=0, keepdim=True)))
    return p.unfold(p.x * (var + p.eps).rsqrt() - mean * (var + p.eps).rsqrt()) * p.weight + p.bias


ARRANGEMENTS = {
    "sequential_welford": lambda p: fused(p, sequential_welford, scale_and_shift=True),
    "corrected_two_pass": lambda p: fused(p, corrected_two_pass),
    "unrelated_mean": lambda p: fused(p, unrelated_mean),
    "multiplied_out": multiplied_out,
    "saves_rstd": saving("rstd"),
    "saves_variance": saving("variance"),
    "saves_rows": saving("rows"),
    "autograd_of_rsqrt": autograd_of_rsqrt,
    "autograd_of_sequential_sums": lambda p: composed(p, lambda x: two_pass(x, sequential_sum)),
}
