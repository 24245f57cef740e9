"""Each family's textbook formula, with none of the other algorithms that its oracle admits."""

import math

from ulpcheck.oracles.attention import with_errors_of
from ulpcheck.oracles.bounded import Bounded, Dims, dot, where
from ulpcheck.oracles.formats import Array
from ulpcheck.oracles.functions import erf, exp, log, log1p, maximum, passed_on, pi, sqrt, tanh, with_gradient
from ulpcheck.oracles.moments import Axes
from ulpcheck.oracles.parts.loss_rows import Batch
from ulpcheck.oracles.parts.windows import Windows


def plain_softmax(input: Bounded, dim: int = -1) -> Bounded:
    weights = exp(input - input.max(dim).exact())
    return weights / weights.sum(dim)


def plain_log_softmax(input: Bounded, dim: int = -1) -> Bounded:
    centred = input - input.max(dim).exact()
    return centred - log(exp(centred).sum(dim))


def plain_softmax_backward(grad_output: Bounded, output: Bounded, dim: int = -1) -> Bounded:
    return output * (grad_output - (output * grad_output).sum(dim))


def plain_nll_loss(log_probabilities: Bounded, batch: Batch) -> Bounded:
    return reduced(batch, -batch.pick(weighted(batch, log_probabilities)))


def plain_cross_entropy(input: Bounded, target: Bounded, batch: Batch, smoothing: float = 0.0) -> Bounded:
    surprisal = -weighted(batch, plain_log_softmax(input, batch.axis))
    losses = (target * surprisal).sum(batch.axis) if batch.index is None else batch.pick(surprisal)
    if smoothing:
        share = input.scalar(smoothing)
        losses = (1 - share) * losses + share / input.count(batch.axis) * surprisal.sum(batch.axis)
    return reduced(batch, losses)


def plain_logsumexp(input: Bounded, dim: Dims = -1) -> Bounded:
    top = input.max(dim).exact()
    return top + log(exp(input - top).sum(dim))


def weighted(batch, x):
    """Each class's element times that class's weight."""
    return x * batch.class_weight[0] if batch.class_weight else x


def reduced(batch, losses):
    """A mean is over the weights of the rows that are not ignored."""
    rows = where(batch.kept, losses, 0)
    if batch.reduction == "none":
        return rows.squeeze(batch.axis)
    total = rows.sum(same_terms=not batch.class_weight)
    weights = batch.row_weight[0] if batch.row_weight else batch.kept
    return (total if batch.reduction == "sum" else total / weights.sum(same_terms=True)).reshape(())


def plain_norm(
    x: Bounded,
    axes: Axes,
    eps: float,
    weight: Bounded | None = None,
    bias: Bounded | None = None,
    centred: bool = True,
) -> Bounded:
    """RMS norm is the one that is not centred."""
    mean = x.mean(axes)
    # The deviations sum to zero, so to first order the mean's error does not reach the variance.
    variance = ((x - mean.exact() if centred else x) ** 2).mean(axes)
    y = (x - mean if centred else x) / sqrt(variance + x.scalar(eps))
    y = y if weight is None else y * weight
    return y if bias is None else y + bias


def plain_relu(input: Bounded) -> Bounded:
    return maximum(input, 0)


def plain_sigmoid(input: Bounded) -> Bounded:
    return 1 / (1 + exp(-input))


def plain_softplus(input: Bounded, beta: float = 1.0, threshold: float = 20.0) -> Bounded:
    z = input * input.scalar(beta)
    return where(z > input.scalar(threshold), input, log1p(exp(z)) / input.scalar(beta))


def plain_gelu(input: Bounded, approximate: str = "none") -> Bounded:
    x = input
    if approximate == "tanh":
        return 0.5 * x * (1 + tanh(sqrt(2 / pi(x)) * (x + 0.044715 * x**3)))
    return 0.5 * x * (1 + erf(x / sqrt(x.constant(2))))


def plain_silu(input: Bounded) -> Bounded:
    return input * plain_sigmoid(input)


def plain_linear(input: Bounded, weight: Bounded, bias: Bounded | None = None) -> Bounded:
    return dot(input.unsqueeze(-2), weight, -1, start=None if bias is None else bias.unsqueeze(-1)).squeeze(
        -1
    )


def plain_conv(input: Bounded, weight: Bounded, bias: Bounded | None, windows: Windows) -> Bounded:
    """Of one group, with the spatial axes flat: (batch, in, position) and (out, in, tap)."""
    patches = windows.gather(input, 0).transpose(1, 2)  # (batch, position, in, tap)
    return plain_linear(patches.reshape(*patches.shape[:2], -1), weight.reshape(weight.shape[0], -1), bias).T


def plain_max_pool(x: Bounded, windows: Windows) -> Bounded:
    return windows.gather(x, -math.inf).max(-1, keepdim=False)


def plain_avg_pool(x: Bounded, windows: Windows, divisors: Array) -> Bounded:
    return windows.gather(x, 0).sum(-1, keepdim=False) / divisors


def plain_attention(
    query: Bounded, key: Bounded, value: Bounded, scale: float, mask: Bounded | None = None
) -> Bounded:
    scores = query @ key.T * query.scalar(scale)
    scores = scores if mask is None else scores + mask
    # The scores' errors largely cancel as they are normalised, so those have a rule of their own.
    p = plain_softmax(with_gradient(scores.exact(), (scores, passed_on)))
    return with_errors_of(scores, scores.max(-1), p, p)[0] @ value


def plain_adamw(
    w: Bounded,
    g: Bounded,
    m: Bounded,
    v: Bounded,
    step: int,
    lr: float,
    betas: tuple[float, float],
    eps: float,
    weight_decay: float,
) -> tuple[Bounded, Bounded, Bounded]:
    beta1, beta2 = betas
    m, v = beta1 * m + (1 - beta1) * g, beta2 * v + (1 - beta2) * (g * g)
    direction = m / (1 - beta1**step) / (sqrt(v / (1 - beta2**step)) + eps)
    return w * (1 - lr * weight_decay) - lr * direction, m, v
