"""Steps of optimisers, from libraries and as imitations of fused kernels."""

import math
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from benchmarks.gate.pairs.parts import BF16, FP32, mm32, randn
from benchmarks.gate.pairs.registry import Sides, pair

from .shared import fresh


def adam_example(dtype: torch.dtype) -> tuple[Tensor, ...]:
    """A parameter, its gradient and the two moments."""
    p, g, m = (randn(dtype, 12, 40, scale=scale) for scale in (0.02, 0.01, 0.003))
    return p, g, m, (1e-4 * (0.2 + torch.rand(12, 40))).to(dtype)


def adam_step(kind: Any, tensors: tuple[Tensor, ...], state: dict[str, Tensor], **options: Any) -> Any:
    """The hundredth step of an optimiser with Adam's moments, on copies."""
    p, g, m, v = fresh(*tensors)
    p.grad = g
    optimiser = kind([p], lr=1e-3, weight_decay=0.01, **options)
    optimiser.state[p] = {"step": torch.tensor(99.0), "exp_avg": m, "exp_avg_sq": v, **state}
    optimiser.step()
    return p, m, v


@pair(has_backward=False)
def torchao_adamw() -> Sides:
    """torch's AdamW in bfloat16, rounded after each operator, against torchao's step in float32."""
    from torchao.optim.adam import single_param_adam

    @torch.no_grad()
    def reference(p: Tensor, g: Tensor, m: Tensor, v: Tensor) -> Any:
        return adam_step(torch.optim.AdamW, (p, g, m, v), {}, foreach=False)

    @torch.no_grad()
    def kernel(p: Tensor, g: Tensor, m: Tensor, v: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        p, m, v = fresh(p, m, v)
        step, lr = torch.tensor(100.0), torch.tensor(1e-3)
        single_param_adam(p, g, step, m, v, None, lr, 0.9, 0.999, 0.01, 1e-8, True, False)
        return p, m, v

    return reference, kernel, adam_example(BF16)


@pair(has_backward=False)
def foreach_nadam() -> Sides:
    """torch: NAdam's loop over tensors against foreach=True."""

    def side(foreach: bool) -> Callable[..., Any]:
        @torch.no_grad()
        def step(p: Tensor, g: Tensor, m: Tensor, v: Tensor) -> Any:
            state = {"mu_product": torch.tensor(1e-30)}
            return adam_step(torch.optim.NAdam, (p, g, m, v), state, foreach=foreach)

        return step

    return side(False), side(True), adam_example(FP32)


@pair(has_backward=False)
def foreach_weight_average() -> Sides:
    """torch: swa_utils' moving average as a weighted sum against its foreach lerp."""
    from torch.optim import swa_utils

    utilities: Any = swa_utils
    single, multiple = utilities.get_ema_avg_fn(0.9), utilities.get_ema_multi_avg_fn(0.9)

    @torch.no_grad()
    def reference(average: Tensor, current: Tensor) -> Any:
        return single(average, current, 10)

    @torch.no_grad()
    def kernel(average: Tensor, current: Tensor) -> Tensor:
        averages = fresh(average)
        multiple(averages, [current], 10)
        return averages[0]

    average = randn(BF16, 24, 48, scale=0.02)
    return reference, kernel, (average, average + randn(BF16, 24, 48, scale=0.005))


@pair(has_backward=False)
def muon_fused_iterations() -> Sides:
    """Muon's Newton-Schulz iterations spelt out against products with the sums in their epilogues."""
    a, b, c = 3.4445, -4.775, 2.0315

    def wide(g: Tensor) -> Tensor:
        return (g.T if g.shape[0] > g.shape[1] else g) / (torch.sqrt(g.float().square().sum()) + 1e-7)

    @torch.no_grad()
    def reference(g: Tensor) -> Tensor:
        x = wide(g)
        for _ in range(5):
            gram = x @ x.T
            x = a * x + (b * gram + c * gram @ gram) @ x
        return x.T if g.shape[0] > g.shape[1] else x

    @torch.no_grad()
    def kernel(g: Tensor) -> Tensor:
        x = wide(g)
        for _ in range(5):
            lower = mm32(x, x.T).tril().to(g.dtype)  # the product is symmetric, so half of it is mirrored
            gram = lower + lower.tril(-1).T
            polynomial = (c * mm32(gram, gram) + b * gram.float()).to(g.dtype)
            x = (mm32(polynomial, x) + a * x.float()).to(g.dtype)
        return x.T if g.shape[0] > g.shape[1] else x

    return reference, kernel, (randn(BF16, 16, 48, scale=0.01),)


@pair(has_backward=False)
def apex_novograd() -> Sides:
    """The NovoGrad paper's step against Apex's, with the gradient's norm summed block by block."""
    lr, b1, b2, eps, decay = 1e-2, 0.95, 0.98, 1e-8, 1e-3

    @torch.no_grad()
    def reference(p: Tensor, g: Tensor, m: Tensor, norm: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        norm = torch.sqrt(b2 * norm**2 + (1 - b2) * g.pow(2).sum())
        m = b1 * m + (g / (norm + eps) + decay * p)
        return p - lr * m, m, norm

    @torch.no_grad()
    def kernel(p: Tensor, g: Tensor, m: Tensor, norm: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        squares = torch.stack([torch.dot(block, block) for block in torch.split(g.flatten(), 128)]).sum()
        norm = torch.sqrt(b2 * norm * norm + (1 - b2) * squares)
        m = torch.add(torch.add(g * (1 / (norm + eps)), p, alpha=decay), m, alpha=b1)
        return torch.add(p, m, alpha=-lr), m, norm

    p, g, m = (randn(FP32, 12, 40, scale=scale) for scale in (0.05, 0.01, 0.1))
    return reference, kernel, (p, g, m, torch.tensor(0.25))


@pair(has_backward=False)
def fused_ademamix() -> Sides:
    """The AdEMAMix paper's step against one kernel with lerps and reciprocals made on the host."""
    lr, b1, b2, b3, alpha, eps, decay, step = 1e-3, 0.9, 0.999, 0.9999, 5.0, 1e-8, 0.1, 200

    @torch.no_grad()
    def reference(p: Tensor, g: Tensor, m: Tensor, v: Tensor, slow: Tensor) -> tuple[Tensor, ...]:
        m, slow, v = b1 * m + (1 - b1) * g, b3 * slow + (1 - b3) * g, b2 * v + (1 - b2) * g**2
        update = (m / (1 - b1**step) + alpha * slow) / (torch.sqrt(v / (1 - b2**step)) + eps)
        return p - lr * (update + decay * p), m, v, slow

    @torch.no_grad()
    def kernel(p: Tensor, g: Tensor, m: Tensor, v: Tensor, slow: Tensor) -> tuple[Tensor, ...]:
        first, second = 1 / (1 - b1**step), 1 / math.sqrt(1 - b2**step)
        m, slow, v = m.lerp(g, 1 - b1), slow.lerp(g, 1 - b3), v.lerp(g * g, 1 - b2)
        mixed = torch.add(m * first, slow, alpha=alpha)
        return torch.addcdiv(p * (1 - lr * decay), mixed, v.sqrt() * second + eps, value=-lr), m, v, slow

    return reference, kernel, (*adam_example(FP32), randn(FP32, 12, 40, scale=0.001))
