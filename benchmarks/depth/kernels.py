"""Correct kernels: eager, fused in float32, and blocked or online."""

from collections.abc import Callable

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

Kernel = Callable[..., Tensor]

QUINTIC = (3.4445, -4.775, 2.0315)
_BLOCK = 256


def fused(kernel: Kernel) -> Kernel:
    """In float32, rounded once."""

    def widened(**tensors: Tensor) -> Tensor:
        wide = {name: each.float() if each.is_floating_point() else each for name, each in tensors.items()}
        return kernel(**wide).to(next(iter(tensors.values())).dtype)

    return widened


def attention(query: Tensor, key: Tensor, value: Tensor) -> Tensor:
    scores: Tensor = query @ key.mT * query.shape[-1] ** -0.5
    return scores.softmax(-1) @ value


def online_attention(query: Tensor, key: Tensor, value: Tensor) -> Tensor:
    """Each block's weights are rounded for the second product, as on a tensor core."""
    scaled, top = query.float() * query.shape[-1] ** -0.5, torch.full((), -torch.inf)
    total = output = torch.zeros(())
    for keys, values in zip(
        torch.split(key.float(), _BLOCK, -2), torch.split(value.float(), _BLOCK, -2), strict=True
    ):
        scores = scaled @ keys.mT
        higher = torch.maximum(top, scores.amax(-1, keepdim=True)).detach()
        weights, kept, top = (scores - higher).exp(), (top - higher).exp(), higher
        total = total * kept + weights.sum(-1, keepdim=True)
        output = output * kept + (weights + (weights.to(query.dtype) - weights).detach()) @ values
    return (output / total).to(query.dtype)


def mlp(x: Tensor, gate: Tensor, up: Tensor, down: Tensor) -> Tensor:
    return (F.silu(x @ gate) * (x @ up)) @ down


def blocked_mlp(x: Tensor, gate: Tensor, up: Tensor, down: Tensor) -> Tensor:
    wide = x.float()
    blocks = zip(
        torch.split(gate, _BLOCK, 1), torch.split(up, _BLOCK, 1), torch.split(down, _BLOCK), strict=True
    )
    parts = [
        (F.silu(wide @ g.float()) * (wide @ u.float())).to(x.dtype).float() @ d.float() for g, u, d in blocks
    ]
    return sum(parts[1:], parts[0]).to(x.dtype)


def cross_entropy(input: Tensor, target: Tensor) -> Tensor:
    """The log-probabilities are stored."""
    wide = torch.promote_types(input.dtype, torch.float32)
    return F.nll_loss(input.to(wide).log_softmax(-1).to(input.dtype).to(wide), target).to(input.dtype)


def online_cross_entropy(input: Tensor, target: Tensor) -> Tensor:
    running = torch.full(input.shape[:1], -torch.inf)
    for block in torch.split(input, 16 * _BLOCK, -1):
        running = torch.logaddexp(running, block.logsumexp(-1))
    return (running - input.gather(1, target[:, None])[:, 0]).mean()


def rms_norm(input: Tensor, weight: Tensor) -> Tensor:
    """Llama's."""
    x = input.to(torch.promote_types(input.dtype, torch.float32))
    return (x * torch.rsqrt(x.square().mean(-1, keepdim=True) + 2.0**-23)).to(input.dtype) * weight


def blocked_rms_norm(input: Tensor, weight: Tensor) -> Tensor:
    """The weight's gradient is added up a few rows at a time."""
    return torch.cat([rms_norm(rows, weight) for rows in torch.split(input, _BLOCK // 8)])


def blocked_linear(input: Tensor, weight: Tensor) -> Tensor:
    parts = [
        x @ w.T for x, w in zip(torch.split(input, _BLOCK, 1), torch.split(weight, _BLOCK, 1), strict=True)
    ]
    return sum(parts[1:], parts[0])


def sequential_linear(input: Tensor, weight: Tensor) -> Tensor:
    """One term at a time. torch's own running sums are kept in float64."""
    terms = (input.float()[:, None] * weight.float()).numpy()
    return torch.from_numpy(np.cumsum(terms, -1, np.float32)[..., -1].copy()).to(input.dtype)


def newton_schulz(x: Tensor, coefficients: tuple[float, float, float] = QUINTIC) -> Tensor:
    a, b, c = coefficients
    x = x / x.norm()
    for _ in range(5):
        gram = x @ x.mT
        x = a * x + (b * gram + c * (gram @ gram)) @ x
    return x


def factored_newton_schulz(x: Tensor) -> Tensor:
    """One product with x for each step, of a polynomial that is formed in float32."""
    a, b, c = QUINTIC
    x = (x.float() / x.float().norm()).to(x.dtype)
    for _ in range(5):
        gram = (x @ x.mT).float()
        x = ((a * torch.eye(len(x)) + b * gram + c * gram @ gram) @ x.float()).to(x.dtype)
    return x


def _linear(input: Tensor, weight: Tensor) -> Tensor:
    return input @ weight.T


ATTENTION: dict[str, Kernel] = {
    "eager": attention,
    "fused": fused(attention),
    "online": online_attention,
    "torch's": F.scaled_dot_product_attention,
}
MLP: dict[str, Kernel] = {"eager": mlp, "fused": fused(mlp), "blocked": blocked_mlp}
CROSS_ENTROPY: dict[str, Kernel] = {
    "eager": cross_entropy,
    "fused": fused(cross_entropy),
    "online": fused(online_cross_entropy),
}
RMS_NORM: dict[str, Kernel] = {
    "eager": rms_norm,
    "fused": fused(rms_norm),
    "blocked": fused(blocked_rms_norm),
}
LINEAR: dict[str, Kernel] = {"eager": _linear, "blocked": blocked_linear, "sequential": sequential_linear}
NEWTON_SCHULZ: dict[str, Kernel] = {
    "eager": newton_schulz,
    "fused": fused(newton_schulz),
    "factored": factored_newton_schulz,
}
