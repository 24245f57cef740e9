"""Correct AdamW, written in ways that the zoo does not have. Each takes one tensor's w, g, m and v."""

import numpy as np
import torch

from benchmarks.zoo.parts import widen


def over_lists(update):
    def kernel(params, grads, exp_avgs, exp_avg_sqs, *, step, lr, betas, eps, weight_decay):
        for w, g, m, v in zip(params, grads, exp_avgs, exp_avg_sqs, strict=True):
            update(w, g, m, v, step, lr, *betas, eps, weight_decay)

    kernel.__name__ = update.__name__
    return kernel


def store(tensors, values):
    for tensor, value in zip(tensors, values, strict=True):
        tensor.copy_(value)


@over_lists
def scalars_on_the_device(w, g, m, v, *scalars):
    """As in a Triton kernel: every scalar in the registers' format, and powers through exp2 and log2."""
    w1, g, m1, v1 = map(widen, (w, g, m, v))
    step, lr, beta1, beta2, eps, decay = (w1.new_tensor(each) for each in scalars)
    m1, v1 = beta1 * m1 + (1 - beta1) * g, beta2 * v1 + (1 - beta2) * g * g
    c1, c2 = (1 - torch.exp2(step * torch.log2(beta)) for beta in (beta1, beta2))
    direction = m1 * c1.reciprocal() * (v1.sqrt() * c2.rsqrt() + eps).reciprocal()
    store((w, m, v), (w1 - lr * direction - lr * decay * w1, m1, v1))


@over_lists
def lerp_from_the_far_end(w, g, m, v, step, lr, beta1, beta2, eps, decay):
    w1, g, m1, v1 = map(widen, (w, g, m, v))
    m1, v1 = g + beta1 * (m1 - g), g * g + beta2 * (v1 - g * g)
    denominator = (v1.clamp(min=0) / (1 - beta2**step)).sqrt() + eps
    store((w, m, v), (w1 - lr * decay * w1 - lr / (1 - beta1**step) * (m1 / denominator), m1, v1))


@over_lists
def step_size_in_the_denominator(w, g, m, v, step, lr, beta1, beta2, eps, decay):
    """The longest form: five divisions."""
    w1, g, m1, v1 = map(widen, (w, g, m, v))
    m1, v1 = m1.lerp(g, 1 - beta1), v1.lerp(g * g, 1 - beta2)
    size = (w1.new_tensor(beta1**step - 1) / lr).reciprocal()
    denominator = (v1.sqrt() / w1.new_tensor(1 - beta2**step).sqrt() + eps) / size
    store((w, m, v), (w1 * (1 - lr * decay) + m1 / denominator, m1, v1))


@over_lists
def in_three_stages(w, g, m, v, step, lr, beta1, beta2, eps, decay):
    """Moments, decay and step are kernels of their own, and each reads what the last one stored."""
    g = widen(g)
    store((m, v), (beta1 * widen(m) + (1 - beta1) * g, beta2 * widen(v) + (1 - beta2) * g * g))
    w.copy_(widen(w) * (1 - lr * decay))
    denominator = (widen(v) / (1 - beta2**step)).sqrt() + eps
    w.copy_(widen(w) - lr * (widen(m) / (1 - beta1**step)) / denominator)


@over_lists
def float32_powers(w, g, m, v, step, lr, beta1, beta2, eps, decay):
    """1 - beta and 1 - beta**step in float32, whatever the tensors' format."""
    w1, g, m1, v1 = map(widen, (w, g, m, v))
    beta1, beta2, step, one = map(np.float32, (beta1, beta2, step, 1))
    m1 = float(beta1) * m1 + float(one - beta1) * g
    v1 = float(beta2) * v1 + float(one - beta2) * g * g
    c1, c2 = (float(one - beta**step) for beta in (beta1, beta2))
    store((w, m, v), (w1 * (1 - lr * decay) - lr / c1 * m1 / ((v1 / c2).sqrt() + eps), m1, v1))


KERNELS = [
    scalars_on_the_device,
    lerp_from_the_far_end,
    step_size_in_the_denominator,
    in_three_stages,
    float32_powers,
]


def is_admitted(kernel, dtype):
    """A second moment read back from float16 has often underflowed, which only `loose` admits."""
    return not (kernel is in_three_stages and dtype in ("float16", torch.float16))
