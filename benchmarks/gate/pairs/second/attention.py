"""Imitations of GPU kernels for attention."""

import math
from itertools import pairwise
from typing import Any

import torch
from torch import Tensor
from torch.utils.checkpoint import checkpoint

from benchmarks.gate.pairs.parts import BF16, FP32, apply, mm32, randn
from benchmarks.gate.pairs.registry import Sides, pair

from .shared import FP16

BLOCK = 16


def online(scores: Tensor, v: Tensor, keep: Tensor | None = None) -> tuple[Tensor, Tensor]:
    """Flash attention's pass over blocks of keys: the float32 result and the log-sum-exp."""
    top = scores.new_full((*scores.shape[:-1], 1), -math.inf)
    total, out = torch.zeros_like(top), scores.new_zeros(*scores.shape[:-1], v.shape[-1])
    for at in range(0, v.shape[-2], BLOCK):
        s = scores[..., at : at + BLOCK]
        new = torch.maximum(top, s.amax(-1, keepdim=True))
        shift = new.masked_fill(new == -math.inf, 0)  # a row may have seen only masked keys so far
        p, shrink = (s - shift).exp(), (top - shift).exp()
        total = total * shrink + p.sum(-1, keepdim=True)
        if keep is not None:
            p = p * keep[..., at : at + BLOCK]
        out, top = out * shrink + mm32(p.to(v.dtype), v[..., at : at + BLOCK, :]), new
    return out / total, top + total.log()


def row_dots(do: Tensor, out: Tensor) -> Tensor:
    return (do.float() * out.float()).sum(-1, keepdim=True)


class Varlen(torch.autograd.Function):
    @staticmethod
    def scores(q: Tensor, k: Tensor) -> Tensor:
        future = torch.ones(q.shape[1], q.shape[1], dtype=torch.bool).triu(1)
        scores: Tensor = mm32(q, k.mT) * q.shape[-1] ** -0.5
        return scores.masked_fill(future, -math.inf)

    @staticmethod
    def forward(ctx: Any, q: Tensor, k: Tensor, v: Tensor, starts: Tensor) -> Tensor:
        assert q.shape == k.shape == v.shape
        assert starts.shape == q.shape[1:2]
        edges = sorted({0, *starts.nonzero().flatten().tolist(), len(starts)})
        ctx.spans = [slice(a, b) for a, b in pairwise(edges)]
        out, lse = q.new_empty(q.shape), torch.empty(*q.shape[:2], 1)
        for at in ctx.spans:
            out[:, at], lse[:, at] = online(Varlen.scores(q[:, at], k[:, at]), v[:, at])
        ctx.save_for_backward(q, k, v, out, lse)
        return out

    @staticmethod
    def backward(ctx: Any, do: Tensor) -> tuple[Tensor, Tensor, Tensor, None]:
        q, k, v, out, lse = ctx.saved_tensors
        scale, delta = q.shape[-1] ** -0.5, row_dots(do, out)
        dq, dk, dv = (q.new_empty(q.shape) for _ in range(3))
        for at in ctx.spans:
            p = (Varlen.scores(q[:, at], k[:, at]) - lse[:, at]).exp()
            ds = (p * (mm32(do[:, at], v[:, at].mT) - delta[:, at])).to(q.dtype)
            dq[:, at], dk[:, at] = mm32(ds, k[:, at]) * scale, mm32(ds.mT, q[:, at]) * scale
            dv[:, at] = mm32(p.to(q.dtype).mT, do[:, at])
        return dq, dk, dv, None


@pair()
def flash_packed_documents() -> Sides:
    """Causal attention under a block-diagonal mask against flash-attn's varlen kernel."""

    def reference(q: Tensor, k: Tensor, v: Tensor, starts: Tensor) -> Tensor:
        document = starts.cumsum(0)
        seen = (document[:, None] == document).tril()
        scores = (q @ k.mT / math.sqrt(q.shape[-1])).masked_fill(~seen, -math.inf)
        return scores.softmax(-1, dtype=FP32).to(q.dtype) @ v

    def kernel(q: Tensor, k: Tensor, v: Tensor, starts: Tensor) -> Tensor:
        return apply(Varlen, q, k, v, starts)

    starts = torch.isin(torch.arange(40), torch.tensor([0, 21, 28]))
    return reference, kernel, (*[randn(BF16, 3, 40, 16) for _ in range(3)], starts)


class PairBias(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, q: Tensor, k: Tensor, v: Tensor, bias: Tensor) -> Tensor:
        assert q.shape[:-2] == k.shape[:-2] == v.shape[:-2]
        out, lse = online(mm32(q, k.mT) * q.shape[-1] ** -0.5 + bias, v)
        out = out.to(q.dtype)
        ctx.save_for_backward(q, k, v, bias, out, lse)
        return out

    @staticmethod
    def backward(ctx: Any, do: Tensor) -> tuple[Tensor, ...]:
        q, k, v, bias, out, lse = ctx.saved_tensors
        scale = q.shape[-1] ** -0.5
        p = (mm32(q, k.mT) * scale + bias - lse).exp()
        ds = p * (mm32(do, v.mT) - row_dots(do, out))
        scaled = (ds * scale).to(q.dtype)
        grads = mm32(scaled, k), mm32(scaled.mT, q), mm32(p.to(q.dtype).mT, do), ds.sum_to_size(bias.shape)
        return tuple(each.to(q.dtype) for each in grads)


@pair()
def evoformer_pair_bias() -> Sides:
    """OpenFold's row attention with a learnt pair bias against DeepSpeed's, which sums dS in float32."""

    def reference(q: Tensor, k: Tensor, v: Tensor, bias: Tensor) -> Tensor:
        return ((q / math.sqrt(q.shape[-1])) @ k.mT + bias).softmax(-1) @ v

    def kernel(q: Tensor, k: Tensor, v: Tensor, bias: Tensor) -> Tensor:
        return apply(PairBias, q, k, v, bias)

    return reference, kernel, (*[randn(BF16, 3, 2, 20, 8) for _ in range(3)], randn(BF16, 2, 20, 20))


class FlashDropout(torch.autograd.Function):
    KEEP = 0.9

    @staticmethod
    def forward(ctx: Any, q: Tensor, k: Tensor, v: Tensor, keep: Tensor) -> Tensor:
        assert q.shape[:-2] == k.shape[:-2] == v.shape[:-2]
        assert keep.shape == (*q.shape[:-1], k.shape[-2])
        out, lse = online(mm32(q, k.mT) * q.shape[-1] ** -0.5, v, keep)
        out = (out / FlashDropout.KEEP).to(q.dtype)
        ctx.save_for_backward(q, k, v, keep, out, lse)
        return out

    @staticmethod
    def backward(ctx: Any, do: Tensor) -> tuple[Tensor, Tensor, Tensor, None]:
        q, k, v, keep, out, lse = ctx.saved_tensors
        scale, kept = q.shape[-1] ** -0.5, FlashDropout.KEEP
        p = (mm32(q, k.mT) * scale - lse).exp()
        # Delta takes the keep rate, so that its reciprocal is applied once, in the epilogue.
        ds = (p * (mm32(do, v.mT) * keep - row_dots(do, out) * kept)).to(q.dtype)
        dq, dk = mm32(ds, k) * (scale / kept), mm32(ds.mT, q) * (scale / kept)
        dv = mm32((p * keep).to(q.dtype).mT, do) / kept
        return dq.to(q.dtype), dk.to(q.dtype), dv.to(q.dtype), None


@pair()
def flash_given_dropout() -> Sides:
    """Attention with a given dropout mask against flash-attn's, which rescales in its epilogue."""

    def reference(q: Tensor, k: Tensor, v: Tensor, keep: Tensor) -> Tensor:
        p = torch.einsum("bhtd,bhsd->bhts", q, k / math.sqrt(q.shape[-1])).softmax(-1)
        return torch.einsum("bhts,bhsd->bhtd", p.masked_fill(~keep, 0), v / FlashDropout.KEEP)

    def kernel(q: Tensor, k: Tensor, v: Tensor, keep: Tensor) -> Tensor:
        return apply(FlashDropout, q, k, v, keep)

    q, k, v = randn(BF16, 2, 2, 18, 16), randn(BF16, 2, 2, 24, 16), randn(BF16, 2, 2, 24, 16)
    return reference, kernel, (q, k, v, torch.rand(2, 2, 18, 24) < FlashDropout.KEEP)


@pair()
def checkpointed_chunk_attention() -> Sides:
    """Plain attention against Rabe and Staats's checkpointed summaries of chunks of keys."""

    def reference(q: Tensor, k: Tensor, v: Tensor) -> Tensor:
        return (q @ k.mT / math.sqrt(q.shape[-1])).softmax(-1) @ v

    def summary(q: Tensor, k: Tensor, v: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        scores = q @ k.mT
        top = scores.amax(-1, keepdim=True).detach()
        weights = (scores - top).exp()
        return weights @ v, weights.sum(-1, keepdim=True), top

    def kernel(q: Tensor, k: Tensor, v: Tensor) -> Tensor:
        rows = []
        for part in torch.split(q / math.sqrt(q.shape[-1]), BLOCK, -2):
            chunks = zip(torch.split(k, BLOCK, -2), torch.split(v, BLOCK, -2), strict=True)
            summaries = [checkpoint(summary, part, *each, use_reentrant=False) for each in chunks]
            values, weights, tops = (torch.stack(each) for each in zip(*summaries, strict=True))
            shrink = (tops - tops.amax(0)).exp()
            rows.append((values * shrink).sum(0) / (weights * shrink).sum(0))
        return torch.cat(rows, -2)

    return reference, kernel, (randn(FP32, 2, 2, 20, 8), randn(FP32, 2, 2, 36, 8), randn(FP32, 2, 2, 36, 12))


@pair(has_backward=False)
def paged_attention() -> Sides:
    """Attention over a gathered cache against vLLM's walk over the pages of a block table."""

    @torch.no_grad()
    def reference(q: Tensor, keys: Tensor, values: Tensor, table: Tensor, lengths: Tensor) -> Tensor:
        out = []
        for query, pages, length in zip(q, table, lengths.tolist(), strict=True):
            k, v = (each[pages].flatten(0, 1)[:length] for each in (keys, values))
            scores = torch.einsum("hd,shd->hs", query, k).float() / math.sqrt(q.shape[-1])
            out.append(torch.einsum("hs,shd->hd", scores.softmax(-1).to(q.dtype), v))
        return torch.stack(out)

    @torch.no_grad()
    def kernel(q: Tensor, keys: Tensor, values: Tensor, table: Tensor, lengths: Tensor) -> Tensor:
        assert keys.shape == values.shape
        assert keys.shape[2:] == q.shape[1:]
        size, out = keys.shape[1], torch.zeros(q.shape)
        for row, length in enumerate(lengths.tolist()):
            assert 0 < length <= size * table.shape[1]
            pages = [(table[row, at // size], min(size, length - at)) for at in range(0, length, size)]
            dots = [(keys[page, :used].float() * q[row].float()).sum(-1) for page, used in pages]
            logits = torch.cat(dots) * q.shape[-1] ** -0.5
            e = (logits - logits.amax(0)).exp()
            p = (e * (1 / (e.sum(0) + 1e-6))).to(q.dtype)
            for (page, used), part in zip(pages, torch.split(p, size), strict=True):
                out[row] += (part[..., None].float() * values[page, :used].float()).sum(0)
        return out.to(q.dtype)

    caches = randn(FP16, 12, 8, 2, 16), randn(FP16, 12, 8, 2, 16)
    table, lengths = torch.randperm(12).reshape(3, 4), torch.tensor([32, 13, 21])
    return reference, kernel, (randn(FP16, 3, 2, 16), *caches, table, lengths)
