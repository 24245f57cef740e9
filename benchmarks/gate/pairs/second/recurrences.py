"""Imitations of GPU kernels for recurrences, against the loop over steps."""

import math
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from benchmarks.gate.pairs.parts import BF16, FP32, apply, mm32, randn
from benchmarks.gate.pairs.registry import Sides, pair

CHUNK = 8


def spans(steps: int) -> list[slice]:
    return [slice(at, at + CHUNK) for at in range(0, steps, CHUNK)]


class ChunkGla(torch.autograd.Function):
    """As in fla: states are stored rounded, and the scores inside a chunk are made in float32."""

    @staticmethod
    def pieces(q: Tensor, k: Tensor, g: Tensor) -> tuple[Tensor, ...]:
        total = g.cumsum(-2)
        future = torch.ones(g.shape[-2], g.shape[-2], dtype=torch.bool).triu(1)[..., None]
        decay = (total[..., None, :] - total[..., None, :, :]).masked_fill(future, -math.inf).exp()
        scores = (q[..., None, :].float() * k[..., None, :, :] * decay).sum(-1) * q.shape[-1] ** -0.5
        head, tail = total.exp() * q.shape[-1] ** -0.5, (total[..., -1:, :] - total).exp()
        return decay, scores.to(q.dtype), head, tail, total[..., -1, :, None].exp()

    @staticmethod
    def forward(ctx: Any, q: Tensor, k: Tensor, v: Tensor, g: Tensor) -> Tensor:
        assert q.shape == k.shape == g.shape
        assert q.shape[:-1] == v.shape[:-1]
        state, states, out = torch.zeros(*q.shape[:-2], q.shape[-1], v.shape[-1]), [], []
        for at in spans(q.shape[-2]):
            qc, kc, vc, gc = (each[..., at, :] for each in (q, k, v, g))
            _, scores, head, tail, whole = ChunkGla.pieces(qc, kc, gc)
            states.append(state.to(q.dtype))
            out.append(mm32((qc * head).to(q.dtype), states[-1]) + mm32(scores, vc))
            state = state * whole + mm32((kc * tail).to(q.dtype).mT, vc)
        ctx.save_for_backward(q, k, v, g, torch.stack(states))
        return torch.cat(out, -2).to(q.dtype)

    @staticmethod
    def backward(ctx: Any, do: Tensor) -> tuple[Tensor, Tensor, Tensor, Tensor]:
        q, k, v, g, states = ctx.saved_tensors
        dq, dk, dv, dg = (each.new_empty(each.shape) for each in (q, k, v, g))
        dstate = torch.zeros(states.shape[1:])
        for at, state in reversed(list(zip(spans(q.shape[-2]), states, strict=True))):
            qc, kc, vc, gc, dc = (each[..., at, :] for each in (q, k, v, g, do))
            decay, scores, head, tail, whole = ChunkGla.pieces(qc, kc, gc)
            stored = dstate.to(q.dtype)
            inside = (mm32(dc, vc.mT) * q.shape[-1] ** -0.5)[..., None] * decay
            onward = mm32(vc, stored.mT) * tail
            dqc = (inside * kc[..., None, :, :]).sum(-2) + mm32(dc, state.mT) * head
            dkc = (inside * qc[..., None, :]).sum(-3) + onward
            last = (state.float() * stored * whole).sum(-1) + (onward * kc).sum(-2)
            dg[..., at, :] = (qc * dqc - kc * dkc).flip(-2).cumsum(-2).flip(-2) + last[..., None, :]
            dq[..., at, :], dk[..., at, :] = dqc, dkc
            dv[..., at, :] = mm32(scores.mT, dc) + mm32((kc * tail).to(q.dtype), stored)
            dstate = dstate * whole + mm32((qc * head).to(q.dtype).mT, dc)
        return dq, dk, dv, dg


@pair()
def chunk_gated_linear_attention() -> Sides:
    """GLA's recurrence as a float32 loop against fla's chunks, with dg from q * dq - k * dk."""

    def reference(q: Tensor, k: Tensor, v: Tensor, gate: Tensor) -> Tensor:
        decay, scaled = (F.logsigmoid(gate.float()) / 16).exp(), q.float() / math.sqrt(q.shape[-1])
        keys, values = k.float(), v.float()
        state, out = torch.zeros(()), []
        for t in range(q.shape[2]):
            state = state * decay[:, :, t, :, None] + keys[:, :, t, :, None] * values[:, :, t, None]
            out.append((scaled[:, :, t, :, None] * state).sum(-2))
        return torch.stack(out, 2).to(q.dtype)

    def kernel(q: Tensor, k: Tensor, v: Tensor, gate: Tensor) -> Tensor:
        return apply(ChunkGla, q, k, v, F.logsigmoid(gate.float()) / 16)

    return reference, kernel, tuple(randn(BF16, 2, 2, 12, 8) for _ in range(4))


class ParallelWkv(torch.autograd.Function):
    @staticmethod
    def weights(k: Tensor, w: Tensor, bonus: Tensor) -> tuple[Tensor, Tensor]:
        steps = torch.arange(k.shape[1])
        lag = (steps[:, None] - steps - 1)[..., None]
        bias = torch.where(lag == -1, bonus, torch.where(lag > 0, lag * w, 0.0))
        return (k.float()[:, None] + bias.masked_fill(lag < -1, -math.inf)).softmax(2), lag

    @staticmethod
    def forward(ctx: Any, k: Tensor, v: Tensor, decay: Tensor, bonus: Tensor) -> Tensor:
        assert k.shape == v.shape
        w = -decay.exp()
        out = (ParallelWkv.weights(k, w, bonus)[0] * v[:, None]).sum(2)
        ctx.save_for_backward(k, v, w, bonus, out)
        return out.to(k.dtype)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, Tensor, Tensor, Tensor]:
        k, v, w, bonus, out = ctx.saved_tensors
        p, lag = ParallelWkv.weights(k, w, bonus)
        dv = p * grad[:, :, None]
        ds = dv * (v[:, None] - out[:, :, None])
        dw, dbonus = (ds * lag.clamp(min=0)).sum((0, 1, 2)), (ds * (lag == -1)).sum((0, 1, 2))
        return ds.sum(1).to(k.dtype), dv.sum(1).to(v.dtype), dw * w, dbonus


@pair()
def parallel_wkv() -> Sides:
    """transformers' loop for RWKV-4 against the parallel form, a softmax over the past for each channel."""
    from transformers.models.rwkv.modeling_rwkv import rwkv_linear_attention_cpu

    def reference(k: Tensor, v: Tensor, decay: Tensor, bonus: Tensor) -> Any:
        return rwkv_linear_attention_cpu(decay, bonus, k, v)[0]

    def kernel(k: Tensor, v: Tensor, decay: Tensor, bonus: Tensor) -> Tensor:
        return apply(ParallelWkv, k, v, decay, bonus)

    parameters = torch.linspace(-5, 1, 24), randn(FP32, 24, scale=0.5) + math.log(0.3)
    return reference, kernel, (randn(BF16, 2, 12, 24), randn(BF16, 2, 12, 24), *parameters)


def blelloch(a: Tensor, x: Tensor) -> Tensor:
    """h = a * h + x along dimension 1: neighbours are joined on the way up, and filled in on the way down."""
    steps = x.shape[1]
    if steps == 1:
        return x
    even, odd = slice(0, steps - 1, 2), slice(1, None, 2)
    joined = blelloch(a[:, odd] * a[:, even], torch.addcmul(x[:, odd], a[:, odd], x[:, even]))
    h = x.clone()
    h[:, odd] = joined
    h[:, 2::2] += a[:, 2::2] * joined[:, : (steps - 1) // 2]
    return h


class TreeScan(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, a: Tensor) -> Tensor:
        assert x.shape == a.shape
        h = blelloch(a.float(), x.float()).to(x.dtype)
        ctx.save_for_backward(a, h)
        return h

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, Tensor]:
        a, h = ctx.saved_tensors
        following = F.pad(a[:, 1:], (0, 0, 0, 1))
        dx = blelloch(following.float().flip(1), grad.float().flip(1)).flip(1)
        return dx.to(h.dtype), (dx * F.pad(h[:, :-1], (0, 0, 1, 0))).to(a.dtype)


@pair()
def min_gru_tree_scan() -> Sides:
    """minGRU with resets, as a loop with a float32 state, against Blelloch's scan with stored states."""

    def reference(x: Tensor, gate: Tensor, reset: Tensor) -> Tensor:
        keep, new = torch.sigmoid(-gate) * ~reset[..., None], gate.sigmoid() * x
        h, out = torch.zeros(()), []
        for t in range(x.shape[1]):
            h = keep[:, t].float() * h + new[:, t].float()
            out.append(h.to(x.dtype))
        return torch.stack(out, 1)

    def kernel(x: Tensor, gate: Tensor, reset: Tensor) -> Tensor:
        return apply(TreeScan, gate.sigmoid() * x, torch.sigmoid(-gate) * ~reset[..., None])

    return reference, kernel, (randn(BF16, 3, 12, 24), randn(BF16, 3, 12, 24), torch.rand(3, 12) < 0.15)


@pair()
def chunk_complex_lru() -> Sides:
    """The LRU's complex diagonal recurrence in a loop against chunks of Toeplitz products of its powers."""

    def reference(x: Tensor, nu: Tensor, theta: Tensor) -> Tensor:
        radius = torch.exp(-F.softplus(nu))
        a, b = radius * theta.cos(), radius * theta.sin()
        real, imaginary, out = torch.zeros(()), torch.zeros(()), []
        for t in range(x.shape[1]):
            real, imaginary = a * real - b * imaginary + x[:, t], a * imaginary + b * real
            out.append(real)
        return torch.stack(out, 1)

    def kernel(x: Tensor, nu: Tensor, theta: Tensor) -> Tensor:
        step = torch.complex(-F.softplus(nu), theta).exp()
        table = [torch.ones_like(step)]
        for _ in range(CHUNK):
            table.append(table[-1] * step)
        powers, state, out = torch.stack(table), torch.zeros(()), []
        for part in torch.split(x, CHUNK, 1):
            steps = torch.arange(part.shape[1])
            lag = steps[:, None] - steps
            toeplitz = powers[lag.clamp(min=0)] * (lag >= 0)[..., None]
            h = (toeplitz * part[:, None]).sum(2) + powers[steps + 1] * state
            state = h[:, -1:]
            out.append(h.real)
        return torch.cat(out, 1)

    return reference, kernel, (randn(FP32, 3, 12, 16), randn(FP32, 16) - 3, torch.rand(16) * math.pi)


@pair(has_backward=False)
def chunk_advantages() -> Sides:
    """PPO's backward loop for generalised advantages against chunks of products with a table of powers."""
    gamma, lam = 0.99, 0.95

    @torch.no_grad()
    def reference(rewards: Tensor, values: Tensor) -> tuple[Tensor, Tensor]:
        last, following, out = torch.zeros(()), torch.zeros(()), []
        for t in reversed(range(rewards.shape[1])):
            last = rewards[:, t] + gamma * following - values[:, t] + gamma * lam * last
            following = values[:, t]
            out.append(last)
        advantages = torch.stack(out[::-1], 1)
        return advantages, advantages + values

    @torch.no_grad()
    def kernel(rewards: Tensor, values: Tensor) -> tuple[Tensor, Tensor]:
        deltas = rewards + gamma * F.pad(values[:, 1:], (0, 1)) - values
        steps = torch.arange(CHUNK, dtype=deltas.dtype)
        table = torch.pow(gamma * lam, (steps - steps[:, None]).clamp(min=0)).triu()
        carried, carry, out = torch.pow(gamma * lam, steps + 1), torch.zeros(()), []
        for part in torch.split(deltas.flip(1), CHUNK, 1):
            size = part.shape[1]
            out.append(part @ table[:size, :size] + carry * carried[:size])
            carry = out[-1][:, -1:]
        advantages = torch.cat(out, 1).flip(1)
        return advantages, advantages + values

    return reference, kernel, (randn(FP32, 32, 12, scale=0.3), randn(FP32, 32, 12))
