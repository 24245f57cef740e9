"""Imitations of fused GPU kernels for losses."""

import math
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from benchmarks.gate.pairs.parts import BF16, FP32, apply, mm32, randn
from benchmarks.gate.pairs.registry import Sides, pair


class KlDivergence(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, log_q: Tensor, p: Tensor) -> Tensor:
        assert log_q.shape == p.shape
        rows = torch.zeros(len(p))
        for logs, shares in zip(
            torch.split(log_q.float(), 32, 1), torch.split(p.float(), 32, 1), strict=True
        ):
            rows += (shares * (shares.clamp(min=torch.finfo(FP32).tiny).log() - logs)).sum(1)
        ctx.save_for_backward(p)
        return (rows.sum() / len(p)).to(log_q.dtype)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None]:
        (p,) = ctx.saved_tensors
        return -p * grad / len(p), None


@pair()
def blockwise_kl_divergence() -> Sides:
    """F.kl_div to a frozen teacher's probabilities against Liger's blocks, summed in float32."""

    def reference(student: Tensor, teacher: Tensor) -> Tensor:
        return F.kl_div(student.log_softmax(-1), teacher.detach().softmax(-1), reduction="batchmean")

    def kernel(student: Tensor, teacher: Tensor) -> Tensor:
        return apply(KlDivergence, student.log_softmax(-1), teacher.detach().softmax(-1))

    return reference, kernel, (randn(BF16, 12, 90, scale=2), randn(BF16, 12, 90, scale=2))


class TotalVariation(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, p: Tensor, q: Tensor) -> Tensor:
        assert p.shape == q.shape
        gap, rows = p - q, p.new_zeros(len(p))
        for block in torch.split(gap, 32, 1):
            rows += (0.5 * block.abs()).sum(1)
        ctx.save_for_backward(gap.sign() * (0.5 / len(p)))
        return rows.sum() / len(p)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None]:
        return ctx.saved_tensors[0] * grad, None


@pair()
def total_variation_distance() -> Sides:
    """Half the L1 distance to a frozen distribution against Liger's, with the gradient made in forward."""

    def reference(p: Tensor, q: Tensor) -> Tensor:
        return ((p - q.detach()).abs() / 2).sum() / len(p)

    def kernel(p: Tensor, q: Tensor) -> Tensor:
        return apply(TotalVariation, p, q.detach())

    return reference, kernel, (randn(FP32, 12, 90).softmax(-1), randn(FP32, 12, 90).softmax(-1))


class CutCrossEntropy(torch.autograd.Function):
    """Apple's kernel in its exact setting: no tile is filtered out, and the sums are in float32."""

    TILE = 32

    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, target: Tensor) -> Tensor:
        assert bool(((target >= 0) & (target < len(weight))).all())
        lse = torch.full((len(x),), -math.inf)
        for tile in torch.split(weight, CutCrossEntropy.TILE):
            lse = torch.logaddexp(lse, mm32(x, tile.T).to(x.dtype).float().logsumexp(1))
        ctx.save_for_backward(x, weight, target, lse)
        return lse - (x.float() * weight[target].float()).sum(1).to(x.dtype)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, Tensor, None]:
        x, weight, target, lse = ctx.saved_tensors
        dx, dw, words = torch.zeros(x.shape), [], torch.arange(len(weight))
        for tile, ids in zip(
            *(torch.split(each, CutCrossEntropy.TILE) for each in (weight, words)), strict=True
        ):
            p = (mm32(x, tile.T).to(x.dtype) - lse[:, None]).exp()
            d = ((p - (target[:, None] == ids).float()) * grad[:, None]).to(x.dtype)
            dx += mm32(d, tile)
            dw.append(mm32(d.T, x))
        return dx.to(x.dtype), torch.cat(dw).to(weight.dtype), None


@pair()
def cut_cross_entropy() -> Sides:
    """Each token's cross entropy from full logits against Cut Cross-Entropy's tiles of the vocabulary."""

    def reference(x: Tensor, weight: Tensor, target: Tensor) -> Tensor:
        return F.cross_entropy((x @ weight.T).float(), target, reduction="none")

    def kernel(x: Tensor, weight: Tensor, target: Tensor) -> Tensor:
        return apply(CutCrossEntropy, x, weight, target)

    example = randn(BF16, 20, 32), randn(BF16, 90, 32, scale=0.2), torch.randint(90, (20,))
    return reference, kernel, example


class SoftDice(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, logits: Tensor, mask: Tensor) -> Tensor:
        assert logits.shape == mask.shape
        p = logits.sigmoid()
        top, bottom = p.new_ones(len(p), 1), p.new_ones(len(p), 1)
        for shares, inside in zip(
            torch.split(p.flatten(1), 64, 1), torch.split(mask.flatten(1), 64, 1), strict=True
        ):
            top += 2 * (shares * inside).sum(1, keepdim=True)
            bottom += (shares + inside).sum(1, keepdim=True)
        ctx.save_for_backward(p, mask, top, bottom)
        return ((bottom - top) / bottom).mean()

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None]:
        p, mask, top, bottom = ctx.saved_tensors
        dp = (top / bottom - 2 * mask.flatten(1)) / bottom * (grad / len(p))
        return dp.reshape(p.shape) * p * (1 - p), None


@pair()
def soft_dice() -> Sides:
    """DETR's dice loss for masks against one pass for its sums, with a closed-form backward."""

    def reference(logits: Tensor, mask: Tensor) -> Tensor:
        p, inside = logits.sigmoid().flatten(1), mask.flatten(1).to(logits.dtype)
        return (1 - (2 * (p * inside).sum(1) + 1) / (p.sum(1) + inside.sum(1) + 1)).mean()

    def kernel(logits: Tensor, mask: Tensor) -> Tensor:
        return apply(SoftDice, logits, mask)

    return reference, kernel, (randn(FP32, 6, 14, 15, scale=2), torch.rand(6, 14, 15) < 0.3)


class RingSigmoidLoss(torch.autograd.Function):
    SCALE, BIAS, SHARD = 10.0, -10.0, 8

    @staticmethod
    def margins(images: Tensor, texts: Tensor, at: int) -> tuple[Tensor, Tensor]:
        shard = texts[at : at + RingSigmoidLoss.SHARD]
        signs = 2.0 * (torch.arange(len(images))[:, None] == at + torch.arange(len(shard))) - 1
        return signs * (mm32(images, shard.T) * RingSigmoidLoss.SCALE + RingSigmoidLoss.BIAS), signs

    @staticmethod
    def forward(ctx: Any, images: Tensor, texts: Tensor) -> Tensor:
        assert images.shape == texts.shape
        total = torch.zeros(())
        for at in range(0, len(texts), RingSigmoidLoss.SHARD):
            z, _ = RingSigmoidLoss.margins(images, texts, at)
            total += ((-z).clamp(min=0) + (-z.abs()).exp().log1p()).sum()
        ctx.save_for_backward(images, texts)
        return (total / len(images)).to(images.dtype)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, Tensor]:
        images, texts = ctx.saved_tensors
        dimages, dtexts = torch.zeros(images.shape), []
        for at in range(0, len(texts), RingSigmoidLoss.SHARD):
            z, signs = RingSigmoidLoss.margins(images, texts, at)
            d = (-signs * torch.sigmoid(-z)).to(images.dtype)
            dimages += mm32(d, texts[at : at + RingSigmoidLoss.SHARD])
            dtexts.append(mm32(d.T, images))
        factor = grad.float() * RingSigmoidLoss.SCALE / len(images)
        return (dimages * factor).to(images.dtype), (torch.cat(dtexts) * factor).to(texts.dtype)


@pair()
def ring_sigmoid_loss() -> Sides:
    """SigLIP's loss on the whole matrix of similarities against its ring over shards of the texts."""

    def reference(images: Tensor, texts: Tensor) -> Tensor:
        logits = images @ texts.T * RingSigmoidLoss.SCALE + RingSigmoidLoss.BIAS
        signs = 2 * torch.eye(len(images), dtype=images.dtype) - 1
        return -F.logsigmoid(signs * logits).sum() / len(images)

    def kernel(images: Tensor, texts: Tensor) -> Tensor:
        return apply(RingSigmoidLoss, images, texts)

    images = torch.randn(20, 32)
    example = tuple(F.normalize(each, dim=1).to(BF16) for each in (images, images + torch.randn(20, 32)))
    return reference, kernel, example
