"""Imitations of fused GPU kernels for activations and layers."""

import math
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from benchmarks.gate.pairs.parts import BF16, FP32, apply, mm32, randn
from benchmarks.gate.pairs.registry import Sides, pair

from .shared import FP16, column_sums


class BiasGelu(torch.autograd.Function):
    ROOT, CUBIC = math.sqrt(2 / math.pi), 0.044715

    @staticmethod
    def forward(ctx: Any, x: Tensor, bias: Tensor) -> Tensor:
        ctx.save_for_backward(x, bias)
        h = x.float() + bias
        return (h * 0.5 * (1 + torch.tanh(BiasGelu.ROOT * h * (1 + BiasGelu.CUBIC * h * h)))).to(x.dtype)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, Tensor]:
        x, bias = ctx.saved_tensors
        h = x.float() + bias
        t = torch.tanh(BiasGelu.ROOT * h * (1 + BiasGelu.CUBIC * h * h))
        slope = 0.5 * h * ((1 - t * t) * BiasGelu.ROOT * (1 + 3 * BiasGelu.CUBIC * h * h)) + 0.5 * (1 + t)
        dx = (slope * grad).to(x.dtype)
        return dx, column_sums(dx).to(bias.dtype)


@pair()
def megatron_bias_gelu() -> Sides:
    """A bias add and the tanh GELU against Megatron's fusion, whose bias gradient sums the rounded dx."""

    def reference(x: Tensor, bias: Tensor) -> Tensor:
        return F.gelu(x + bias, approximate="tanh")

    def kernel(x: Tensor, bias: Tensor) -> Tensor:
        return apply(BiasGelu, x, bias)

    return reference, kernel, (randn(BF16, 2, 9, 64), randn(BF16, 64, scale=0.2))


class ScaledCausalSoftmax(torch.autograd.Function):
    SCALE = 0.125

    @staticmethod
    def forward(ctx: Any, x: Tensor) -> Tensor:
        assert x.shape[-1] == x.shape[-2], "the causal mask is only for self-attention"
        future = torch.ones(x.shape[-2:], dtype=torch.bool).triu(1)
        s = (x.float() * ScaledCausalSoftmax.SCALE).masked_fill(future, -math.inf)
        e = (s - s.amax(-1, keepdim=True)).exp()
        p = (e / e.sum(-1, keepdim=True)).to(x.dtype)
        ctx.save_for_backward(p)
        return p

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> Tensor:
        p: Tensor = ctx.saved_tensors[0]
        product = (grad.float() * p).tril()
        return (ScaledCausalSoftmax.SCALE * (product - p * product.sum(-1, keepdim=True))).to(p.dtype)


@pair()
def scaled_causal_softmax() -> Sides:
    """A scale, a causal mask and a float32 softmax against Apex's, whose backward reads the rounded P."""

    def reference(x: Tensor) -> Tensor:
        future = torch.ones(x.shape[-2:], dtype=torch.bool).triu(1)
        return (x.float() * ScaledCausalSoftmax.SCALE).masked_fill(future, -math.inf).softmax(-1).to(x.dtype)

    def kernel(x: Tensor) -> Tensor:
        return apply(ScaledCausalSoftmax, x)

    return reference, kernel, (randn(FP16, 4, 20, 20, scale=8),)


class SortedEmbedding(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, words: Tensor, places: Tensor, ids: Tensor) -> Tensor:
        assert ids.shape[1] <= len(places)
        ctx.save_for_backward(ids)
        ctx.shapes = words.shape, places.shape
        return (words[ids].float() + places[: ids.shape[1]]).to(words.dtype)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, Tensor, None]:
        (ids,) = ctx.saved_tensors
        dwords, dplaces = (grad.new_zeros(shape) for shape in ctx.shapes)
        dplaces[: ids.shape[1]] = grad.float().sum(0)
        # One bucket for each word takes the place of atomics, so the sums have a fixed order.
        ordered, order = ids.flatten().sort(stable=True)
        present, bucket = ordered.unique_consecutive(return_inverse=True)
        sums = torch.zeros(len(present), grad.shape[-1])
        dwords[present] = sums.index_add_(0, bucket, grad.flatten(0, 1)[order].float()).to(grad.dtype)
        return dwords, dplaces, None


@pair()
def bucketed_embedding() -> Sides:
    """GPT-2's word and position embeddings against llm.c's encoder, whose backward sorts into buckets."""

    def reference(words: Tensor, places: Tensor, ids: Tensor) -> Tensor:
        return F.embedding(ids, words) + F.embedding(torch.arange(ids.shape[1]), places)

    def kernel(words: Tensor, places: Tensor, ids: Tensor) -> Tensor:
        return apply(SortedEmbedding, words, places, ids)

    tables = randn(BF16, 30, 32, scale=0.02), randn(BF16, 16, 32, scale=0.01)
    return reference, kernel, (*tables, torch.randint(30, (4, 14)))


class Snake(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, log_alpha: Tensor, log_beta: Tensor) -> Tensor:
        alpha, beta = log_alpha.exp()[:, None], log_beta.exp()[:, None]
        ctx.save_for_backward(x, alpha, beta)
        wave = torch.sin(x * alpha)
        return x + wave * wave / (beta + 1e-9)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        x, alpha, beta = ctx.saved_tensors
        phase, scaled = x * alpha, grad / (beta + 1e-9)
        dphase = scaled * torch.sin(2 * phase)
        dbeta = -(scaled * phase.sin().square()).sum(2).sum(0) * (beta / (beta + 1e-9))[:, 0]
        return grad + dphase * alpha, (dphase * phase).sum(2).sum(0), dbeta


@pair()
def snake_beta() -> Sides:
    """BigVGAN's SnakeBeta spelt out against a fused kernel whose backward uses the double angle."""

    def reference(x: Tensor, log_alpha: Tensor, log_beta: Tensor) -> Tensor:
        alpha, beta = log_alpha.exp()[:, None], log_beta.exp()[:, None]
        return x + (beta + 1e-9).reciprocal() * torch.sin(x * alpha).pow(2)

    def kernel(x: Tensor, log_alpha: Tensor, log_beta: Tensor) -> Tensor:
        return apply(Snake, x, log_alpha, log_beta)

    return reference, kernel, (randn(FP32, 2, 12, 50), randn(FP32, 12, scale=0.3), randn(FP32, 12, scale=0.3))


class SinkhornKnopp(torch.autograd.Function):
    """As in mHC's kernel, backward keeps no iterate: it runs the iterations again, then undoes them."""

    AXES = (-1, -2) * 5

    @staticmethod
    def iterates(logits: Tensor) -> list[Tensor]:
        steps = [logits]
        for axis in SinkhornKnopp.AXES:
            shifted = steps[-1] - steps[-1].amax(axis, keepdim=True)
            steps.append(shifted - shifted.exp().sum(axis, keepdim=True).log())
        return steps[1:]

    @staticmethod
    def forward(ctx: Any, logits: Tensor) -> Tensor:
        ctx.save_for_backward(logits)
        return SinkhornKnopp.iterates(logits)[-1].exp()

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> Tensor:
        steps = SinkhornKnopp.iterates(ctx.saved_tensors[0])
        grad = grad * steps[-1].exp()
        for axis, step in zip(SinkhornKnopp.AXES[::-1], steps[::-1], strict=True):
            grad = grad - step.exp() * grad.sum(axis, keepdim=True)
        return grad


@pair()
def sinkhorn_mixing() -> Sides:
    """Sinkhorn's iterations in log space through autograd against one kernel that recomputes them."""

    def reference(logits: Tensor) -> Tensor:
        for axis in SinkhornKnopp.AXES:
            logits = logits - logits.logsumexp(axis, keepdim=True)
        return logits.exp()

    def kernel(logits: Tensor) -> Tensor:
        return apply(SinkhornKnopp, logits)

    return reference, kernel, (randn(FP32, 48, 4, 4),)


class TiledMlp(torch.autograd.Function):
    TILE = 8

    @staticmethod
    def forward(ctx: Any, x: Tensor, gate: Tensor, up: Tensor, down: Tensor) -> Tensor:
        assert gate.shape == up.shape
        ctx.save_for_backward(x, gate, up, down)
        tiles = torch.split(x, TiledMlp.TILE)
        return torch.cat([(F.silu((t @ gate.T).float()) * (t @ up.T)).to(x.dtype) @ down.T for t in tiles])

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, ...]:
        x, gate, up, down = ctx.saved_tensors
        dx, (dgate, dup, ddown) = [], (torch.zeros(each.shape) for each in (gate, up, down))
        for tile, d in zip(torch.split(x, TiledMlp.TILE), torch.split(grad, TiledMlp.TILE), strict=True):
            a, b, dh = (tile @ gate.T).float(), (tile @ up.T).float(), (d @ down).float()
            s = a.sigmoid()
            da, db = (dh * b * s * (1 + a * (1 - s))).to(x.dtype), (dh * a * s).to(x.dtype)
            dgate += mm32(da.T, tile)
            dup += mm32(db.T, tile)
            ddown += mm32(d.T, (a * s * b).to(x.dtype))
            dx.append(torch.addmm(da @ gate, db, up))
        return torch.cat(dx), dgate.to(x.dtype), dup.to(x.dtype), ddown.to(x.dtype)


@pair()
def tiled_gated_mlp() -> Sides:
    """Llama's MLP against DeepSpeed's tiles of tokens, recomputed in backward, with float32 weight sums."""

    def reference(x: Tensor, gate: Tensor, up: Tensor, down: Tensor) -> Tensor:
        return F.linear(F.silu(F.linear(x, gate)) * F.linear(x, up), down)

    def kernel(x: Tensor, gate: Tensor, up: Tensor, down: Tensor) -> Tensor:
        return apply(TiledMlp, x, gate, up, down)

    weights = [randn(BF16, *shape, scale=0.2) for shape in ((40, 24), (40, 24), (24, 40))]
    return reference, kernel, (randn(BF16, 20, 24), *weights)
