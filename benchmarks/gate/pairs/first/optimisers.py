"""One step of an optimiser. Both sides work on copies, and return the new parameter and state."""

import functools
import math
from typing import Any

import torch
from torch import Tensor

from benchmarks.gate.pairs.parts import BF16, FP32, randn
from benchmarks.gate.pairs.registry import Sides, pair

STEP = 10


def copied(x: Tensor) -> Tensor:
    return x.detach().clone(memory_format=torch.contiguous_format)


def step(optimiser: Any, p: Tensor, g: Tensor, **state: Tensor) -> tuple[Tensor, ...]:
    if any(each.shape != p.shape for each in (g, *state.values())):
        raise ValueError("the gradient and the state must have the parameter's shape")
    p, state = copied(p), {name: copied(each) for name, each in state.items()}
    p.grad = copied(g)
    built = optimiser([p])
    built.state[p].update(state, step=torch.tensor(STEP - 1.0))
    built.step()
    return p.detach(), *state.values()


def training(dtype: torch.dtype) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    """A parameter, its gradient and the two moments, some way into training."""
    p, g, m = (randn(dtype, 20, 52, scale=scale) for scale in (0.05, 0.01, 0.004))
    return p, g, m, (1e-4 * (0.2 + torch.rand(20, 52))).to(dtype)


@pair(has_backward=False)
def fused_sgd_nesterov() -> Sides:
    """torch: SGD with Nesterov momentum and weight decay, operator by operator, against fused=True."""
    sgd = functools.partial(torch.optim.SGD, lr=0.1, momentum=0.9, weight_decay=1e-4, nesterov=True)

    @torch.no_grad()
    def reference(p: Tensor, g: Tensor, m: Tensor) -> tuple[Tensor, ...]:
        return step(functools.partial(sgd, foreach=False), p, g, momentum_buffer=m)

    @torch.no_grad()
    def kernel(p: Tensor, g: Tensor, m: Tensor) -> tuple[Tensor, ...]:
        return step(functools.partial(sgd, fused=True), p, g, momentum_buffer=m)

    return reference, kernel, training(FP32)[:3]


@pair(has_backward=False)
def fused_adagrad() -> Sides:
    """torch: Adagrad operator by operator against fused=True."""
    adagrad = functools.partial(torch.optim.Adagrad, lr=0.01, lr_decay=1e-3, weight_decay=1e-4)

    @torch.no_grad()
    def reference(p: Tensor, g: Tensor, v: Tensor) -> tuple[Tensor, ...]:
        return step(functools.partial(adagrad, foreach=False), p, g, sum=v)

    @torch.no_grad()
    def kernel(p: Tensor, g: Tensor, v: Tensor) -> tuple[Tensor, ...]:
        return step(functools.partial(adagrad, fused=True), p, g, sum=v)

    p, g, _, v = training(FP32)
    return reference, kernel, (p, g, STEP * v)


@pair(has_backward=False)
def foreach_radam() -> Sides:
    """torch: RAdam's loop over tensors against foreach=True, which orders the step differently."""
    radam = functools.partial(torch.optim.RAdam, lr=1e-2, weight_decay=0.01, decoupled_weight_decay=True)

    @torch.no_grad()
    def reference(p: Tensor, g: Tensor, m: Tensor, v: Tensor) -> tuple[Tensor, ...]:
        return step(functools.partial(radam, foreach=False), p, g, exp_avg=m, exp_avg_sq=v)

    @torch.no_grad()
    def kernel(p: Tensor, g: Tensor, m: Tensor, v: Tensor) -> tuple[Tensor, ...]:
        return step(functools.partial(radam, foreach=True), p, g, exp_avg=m, exp_avg_sq=v)

    p, g, m, v = training(FP32)
    return reference, kernel, (p, g, m, v * (1 - 0.999**STEP))


@pair(has_backward=False)
def fused_amsgrad() -> Sides:
    """torch: AMSGrad in bfloat16, rounded after each operator, against fused=True."""
    adam = functools.partial(torch.optim.Adam, lr=3e-3, betas=(0.9, 0.95), amsgrad=True)

    @torch.no_grad()
    def reference(p: Tensor, g: Tensor, m: Tensor, v: Tensor, top: Tensor) -> tuple[Tensor, ...]:
        return step(functools.partial(adam, foreach=False), p, g, exp_avg=m, exp_avg_sq=v, max_exp_avg_sq=top)

    @torch.no_grad()
    def kernel(p: Tensor, g: Tensor, m: Tensor, v: Tensor, top: Tensor) -> tuple[Tensor, ...]:
        return step(functools.partial(adam, fused=True), p, g, exp_avg=m, exp_avg_sq=v, max_exp_avg_sq=top)

    p, g, m, v = training(BF16)
    return reference, kernel, (p, g, m, v, v * 1.05)


@pair(has_backward=False)
def foreach_clip_grad_norm() -> Sides:
    """torch: the vector norm of all gradients joined, and a rescaling, against clip_grad_norm_'s foreach."""

    @torch.no_grad()
    def reference(first: Tensor, second: Tensor) -> tuple[Tensor, ...]:
        norm = torch.linalg.vector_norm(torch.cat([first.flatten(), second.flatten()]))
        factor = (1 / (norm + 1e-6)).clamp(max=1)
        return first * factor, second * factor, norm

    @torch.no_grad()
    def kernel(first: Tensor, second: Tensor) -> tuple[Tensor, ...]:
        grads = copied(first), copied(second)
        parameters = [torch.zeros_like(each) for each in grads]
        for parameter, grad in zip(parameters, grads, strict=True):
            parameter.grad = grad
        return *grads, torch.nn.utils.clip_grad_norm_(parameters, 1.0, foreach=True)

    return reference, kernel, (randn(FP32, 30, 44, scale=0.1), randn(FP32, 70, scale=0.2))


def block_norm(x: Tensor) -> Tensor:
    return torch.stack([block.square().sum() for block in torch.split(x.flatten(), 256)]).sum().sqrt()


@pair(has_backward=False)
def apex_lamb() -> Sides:
    """The LAMB paper's step against Apex's two stages, with the norms summed block by block."""
    lr, b1, b2, eps, decay = 1e-2, 0.9, 0.999, 1e-6, 0.01

    @torch.no_grad()
    def reference(p: Tensor, g: Tensor, m: Tensor, v: Tensor) -> tuple[Tensor, ...]:
        m, v = b1 * m + (1 - b1) * g, b2 * v + (1 - b2) * g**2
        update = m / (1 - b1**STEP) / ((v / (1 - b2**STEP)).sqrt() + eps) + decay * p
        size, stride = torch.linalg.vector_norm(p), torch.linalg.vector_norm(update)
        return p - lr * torch.where((size == 0) | (stride == 0), 1.0, size / stride) * update, m, v

    @torch.no_grad()
    def kernel(p: Tensor, g: Tensor, m: Tensor, v: Tensor) -> tuple[Tensor, ...]:
        assert p.shape == g.shape == m.shape == v.shape
        m, v = torch.add(m * b1, g, alpha=1 - b1), torch.addcmul(v * b2, g, g, value=1 - b2)
        denominator = (v / (1 - b2**STEP)).sqrt() + eps
        update = torch.add(m / (1 - b1**STEP) / denominator, p, alpha=decay)
        size, stride = block_norm(p), block_norm(update)
        ratio = torch.where((size != 0) & (stride != 0), lr * (size / stride), lr)
        return torch.addcmul(p, update, ratio, value=-1), m, v

    p, g, m, v = training(FP32)
    return reference, kernel, (p, g, m, v * (1 - b2**STEP))


@pair(has_backward=False)
def triton_adan() -> Sides:
    """Adan's step in bfloat16, operator by operator, against one kernel that works in float32."""
    lr, b1, b2, b3, eps, decay = 5e-3, 0.98, 0.92, 0.99, 1e-8, 0.02
    c1, c2, c3 = 1 - b1**STEP, 1 - b2**STEP, math.sqrt(1 - b3**STEP)

    @torch.no_grad()
    def reference(p: Tensor, g: Tensor, last: Tensor, m: Tensor, d: Tensor, v: Tensor) -> tuple[Tensor, ...]:
        change = g - last
        m, d = b1 * m + (1 - b1) * g, b2 * d + (1 - b2) * change
        v = b3 * v + (1 - b3) * (g + b2 * change) ** 2
        update = (m / c1 + b2 * d / c2) / (v.sqrt() / c3 + eps)
        return (p - lr * update) / (1 + lr * decay), m, d, v

    @torch.no_grad()
    def kernel(p: Tensor, g: Tensor, last: Tensor, m: Tensor, d: Tensor, v: Tensor) -> tuple[Tensor, ...]:
        dtype = p.dtype
        p, g, last, m, d, v = (each.float() for each in (p, g, last, m, d, v))
        change = g - last
        ahead = g + b2 * change
        m, d, v = b1 * m + (1 - b1) * g, b2 * d + (1 - b2) * change, b3 * v + (1 - b3) * ahead * ahead
        denominator = v.sqrt() / c3 + eps
        p = (p - lr / c1 * m / denominator - lr * b2 / c2 * d / denominator) / (1 + lr * decay)
        return tuple(each.to(dtype) for each in (p, m, d, v))

    p, g, m, v = training(BF16)
    last, d = randn(BF16, *p.shape, scale=0.01), randn(BF16, *p.shape, scale=0.002)
    return reference, kernel, (p, g, last, m / 4, d, v / 2)
