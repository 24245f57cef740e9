"""Imitations of GPU kernels for attention. Tensors are (batch, heads, steps, width)."""

import math
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from benchmarks.gate.pairs.parts import BF16, FP32, apply, mm32, randn
from benchmarks.gate.pairs.registry import Sides, pair

BLOCK = 16
WINDOW, CAP = 12, 50.0


def distances(q: Tensor, k: Tensor) -> Tensor:
    """How far each key lies behind each query."""
    return torch.arange(q.shape[-2])[:, None] - torch.arange(k.shape[-2])


def check_shapes(q: Tensor, k: Tensor, v: Tensor) -> None:
    if not q.shape == k.shape == v.shape:
        raise ValueError("q, k and v must have one shape")


def stream(scores: Tensor, v: Tensor, start: Tensor | None = None) -> tuple[Tensor, Tensor]:
    """The online softmax over blocks of keys: a float32 result and the log-sum-exp. `start` is a sink."""
    rows = (*scores.shape[:-1], 1)
    top = torch.full(rows, -math.inf) if start is None else start.expand(rows)
    total = torch.full(rows, 0.0 if start is None else 1.0)
    out = torch.zeros(*scores.shape[:-1], v.shape[-1])
    for s, values in zip(torch.split(scores, BLOCK, -1), torch.split(v, BLOCK, -2), strict=True):
        new = torch.maximum(top, s.amax(-1, keepdim=True))
        shift = new.masked_fill(new == -math.inf, 0)  # a row may have seen no key yet
        p, shrink = (s - shift).exp(), (top - shift).exp()
        total = total * shrink + p.sum(-1, keepdim=True)
        out = out * shrink + mm32(p.to(v.dtype), values)
        top = new
    return out * total.reciprocal(), top + total.log()


class CappedWindow(torch.autograd.Function):
    @staticmethod
    def scores(q: Tensor, k: Tensor) -> tuple[Tensor, Tensor]:
        squashed = torch.tanh(mm32(q, k.mT) * (q.shape[-1] ** -0.5 / CAP))
        behind = distances(q, k)
        return (squashed * CAP).masked_fill((behind < 0) | (behind >= WINDOW), -math.inf), squashed

    @staticmethod
    def forward(ctx: Any, q: Tensor, k: Tensor, v: Tensor) -> Tensor:
        check_shapes(q, k, v)
        out, lse = stream(CappedWindow.scores(q, k)[0], v)
        out = out.to(q.dtype)
        ctx.save_for_backward(q, k, v, out, lse)
        return out

    @staticmethod
    def backward(ctx: Any, do: Tensor) -> tuple[Tensor, ...]:
        q, k, v, out, lse = ctx.saved_tensors
        s, squashed = CappedWindow.scores(q, k)
        p, scale = (s - lse).exp(), q.shape[-1] ** -0.5
        delta = (do.float() * out.float()).sum(-1, keepdim=True)
        ds = (p * (mm32(do, v.mT) - delta) * (1 - squashed * squashed)).to(q.dtype)
        grads = mm32(ds, k) * scale, mm32(ds.mT, q) * scale, mm32(p.to(q.dtype).mT, do)
        return tuple(each.to(q.dtype) for each in grads)


@pair()
def flash_softcap_window() -> Sides:
    """Gemma 2's eager soft-capped sliding-window attention against flash-attn's."""

    def reference(q: Tensor, k: Tensor, v: Tensor) -> Tensor:
        scores = torch.tanh(q @ k.mT * q.shape[-1] ** -0.5 / CAP) * CAP
        behind = distances(q, k)
        scores = scores.masked_fill((behind < 0) | (behind >= WINDOW), -math.inf)
        return F.softmax(scores, -1, dtype=FP32).to(q.dtype) @ v

    def kernel(q: Tensor, k: Tensor, v: Tensor) -> Tensor:
        return apply(CappedWindow, q, k, v)

    return reference, kernel, tuple(randn(BF16, 2, 3, 28, 16) for _ in range(3))


class Sinks(torch.autograd.Function):
    @staticmethod
    def scores(q: Tensor, k: Tensor) -> Tensor:
        return (mm32(q, k.mT) / math.sqrt(q.shape[-1])).masked_fill(distances(q, k) < 0, -math.inf)

    @staticmethod
    def forward(ctx: Any, q: Tensor, k: Tensor, v: Tensor, sinks: Tensor) -> Tensor:
        check_shapes(q, k, v)
        assert sinks.shape == (q.shape[1],)
        out, lse = stream(Sinks.scores(q, k), v, sinks.float()[:, None, None])
        out = out.to(q.dtype)
        ctx.save_for_backward(q, k, v, sinks, out, lse)
        return out

    @staticmethod
    def backward(ctx: Any, do: Tensor) -> tuple[Tensor, ...]:
        q, k, v, sinks, out, lse = ctx.saved_tensors
        p = (Sinks.scores(q, k) - lse).exp()
        delta = (do.float() * out.float()).sum(-1, keepdim=True)
        ds = (p * (mm32(do, v.mT) - delta) / math.sqrt(q.shape[-1])).to(q.dtype)
        dsinks = -((sinks.float()[:, None, None] - lse).exp() * delta).sum((0, 2, 3))
        grads = mm32(ds, k), mm32(ds.mT, q), mm32(p.to(q.dtype).mT, do), dsinks
        return tuple(each.to(q.dtype) for each in grads)


@pair()
def flash_sinks() -> Sides:
    """gpt-oss's causal attention with a sink column against an online softmax that starts from the sink."""

    def reference(q: Tensor, k: Tensor, v: Tensor, sinks: Tensor) -> Tensor:
        scores = (q @ k.mT * q.shape[-1] ** -0.5).masked_fill(distances(q, k) < 0, -math.inf)
        column = sinks[:, None, None].expand(*scores.shape[:-1], 1)
        return torch.cat([scores, column], -1).softmax(-1)[..., :-1] @ v

    def kernel(q: Tensor, k: Tensor, v: Tensor, sinks: Tensor) -> Tensor:
        return apply(Sinks, q, k, v, sinks)

    return reference, kernel, (*[randn(BF16, 2, 4, 20, 16) for _ in range(3)], randn(BF16, 4))


@pair(has_backward=False)
def flash_decoding() -> Sides:
    """Plain attention over a cache against Flash-Decoding's splits, merged by their log-sum-exps."""

    @torch.no_grad()
    def reference(q: Tensor, k: Tensor, v: Tensor) -> Tensor:
        scores = q.float() @ k.float().mT / math.sqrt(q.shape[-1])
        return (scores.softmax(-1) @ v.float()).to(q.dtype)

    @torch.no_grad()
    def kernel(q: Tensor, k: Tensor, v: Tensor) -> Tensor:
        splits = zip(k.chunk(3, -2), v.chunk(3, -2), strict=True)
        parts = [stream(mm32(q, keys.mT) * q.shape[-1] ** -0.5, values) for keys, values in splits]
        outs, lses = (torch.stack(each) for each in zip(*parts, strict=True))
        weights = (lses - lses.amax(0)).exp()
        return ((weights * outs).sum(0) / weights.sum(0)).to(q.dtype)

    half = torch.float16
    return reference, kernel, (randn(half, 2, 3, 1, 16), randn(half, 2, 3, 56, 16), randn(half, 2, 3, 56, 16))


def alibi(q: Tensor, k: Tensor) -> Tensor:
    heads = q.shape[1]
    slopes = torch.exp2(torch.arange(1, heads + 1) * (-8 / heads))
    return -slopes[:, None, None] * distances(q, k).abs()


class Ring(torch.autograd.Function):
    RANKS = 4

    @staticmethod
    def shards(q: Tensor, k: Tensor, v: Tensor) -> list[tuple[Tensor, Tensor, Tensor]]:
        ranks, scale = Ring.RANKS, q.shape[-1] ** -0.5
        parts = zip(k.chunk(ranks, -2), v.chunk(ranks, -2), alibi(q, k).chunk(ranks, -1), strict=True)
        return [(mm32(q, keys.mT) * scale + bias, keys, values) for keys, values, bias in parts]

    @staticmethod
    def forward(ctx: Any, q: Tensor, k: Tensor, v: Tensor) -> Tensor:
        check_shapes(q, k, v)
        (out, lse), *others = (stream(s, values) for s, _, values in Ring.shards(q, k, v))
        for other, other_lse in others:
            share = torch.sigmoid(other_lse - lse)
            out = torch.lerp(out, other, share)
            lse = torch.logaddexp(lse, other_lse)
        out = out.to(q.dtype)
        ctx.save_for_backward(q, k, v, out, lse)
        return out

    @staticmethod
    def backward(ctx: Any, do: Tensor) -> tuple[Tensor, ...]:
        q, k, v, out, lse = ctx.saved_tensors
        delta = (do.float() * out.float()).sum(-1, keepdim=True)
        dq, dk, dv = torch.zeros(q.shape), [], []
        for s, keys, values in Ring.shards(q, k, v):
            p = (s - lse).exp()
            ds = (p * (mm32(do, values.mT) - delta) * q.shape[-1] ** -0.5).to(q.dtype)
            dq += mm32(ds, keys)
            dk.append(mm32(ds.mT, q))
            dv.append(mm32(p.to(q.dtype).mT, do))
        return tuple(each.to(q.dtype) for each in (dq, torch.cat(dk, -2), torch.cat(dv, -2)))


@pair()
def ring_alibi() -> Sides:
    """Plain attention with an ALiBi bias against ring attention over four shards of the keys."""

    def reference(q: Tensor, k: Tensor, v: Tensor) -> Tensor:
        return torch.softmax(q @ k.mT / math.sqrt(q.shape[-1]) + alibi(q, k).to(q.dtype), -1) @ v

    def kernel(q: Tensor, k: Tensor, v: Tensor) -> Tensor:
        return apply(Ring, q, k, v)

    return reference, kernel, tuple(randn(FP32, 2, 4, 22, 8) for _ in range(3))


class SigmoidAttention(torch.autograd.Function):
    @staticmethod
    def weights(q: Tensor, keys: Tensor, length: int) -> Tensor:
        return torch.sigmoid(mm32(q, keys.mT) * q.shape[-1] ** -0.5 - math.log(length))

    @staticmethod
    def forward(ctx: Any, q: Tensor, k: Tensor, v: Tensor) -> Tensor:
        check_shapes(q, k, v)
        ctx.save_for_backward(q, k, v)
        out = torch.zeros(q.shape)
        for keys, values in zip(torch.split(k, BLOCK, -2), torch.split(v, BLOCK, -2), strict=True):
            out += mm32(SigmoidAttention.weights(q, keys, k.shape[-2]).to(q.dtype), values)
        return out.to(q.dtype)

    @staticmethod
    def backward(ctx: Any, do: Tensor) -> tuple[Tensor, ...]:
        q, k, v = ctx.saved_tensors
        p, scale = SigmoidAttention.weights(q, k, k.shape[-2]), q.shape[-1] ** -0.5
        ds = (mm32(do, v.mT) * p * (1 - p)).to(q.dtype)
        grads = mm32(ds, k) * scale, mm32(ds.mT, q) * scale, mm32(p.to(q.dtype).mT, do)
        return tuple(each.to(q.dtype) for each in grads)


@pair()
def flash_sigmoid() -> Sides:
    """Sigmoid attention with a bias of -log(n), spelt out, against FlashSigmoid's blocks."""

    def reference(q: Tensor, k: Tensor, v: Tensor) -> Tensor:
        return torch.sigmoid(q @ k.mT / math.sqrt(q.shape[-1]) - math.log(k.shape[-2])) @ v

    def kernel(q: Tensor, k: Tensor, v: Tensor) -> Tensor:
        return apply(SigmoidAttention, q, k, v)

    return reference, kernel, tuple(randn(BF16, 2, 3, 24, 16) for _ in range(3))
