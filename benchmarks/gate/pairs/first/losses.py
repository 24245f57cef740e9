"""Imitations of fused GPU kernels for losses."""

import math
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from benchmarks.gate.pairs.parts import BF16, FP32, apply, randn
from benchmarks.gate.pairs.registry import Sides, pair

IGNORE, SMOOTHING = -100, 0.1


class ShardedCrossEntropy(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, logits: Tensor, target: Tensor) -> Tensor:
        assert target.shape == logits.shape[:1]
        shards = logits.float().chunk(4, -1)
        top = torch.stack([each.amax(-1, keepdim=True) for each in shards]).amax(0)
        shifted = [each - top for each in shards]
        powers = [each.exp() for each in shifted]
        total = torch.stack([each.sum(-1, keepdim=True) for each in powers]).sum(0)
        mean = torch.stack([each.sum(-1, keepdim=True) for each in shifted]).sum(0) / logits.shape[-1]
        ignored = target[:, None] == IGNORE
        index = target[:, None].masked_fill(ignored, 0)
        picked = torch.cat(shifted, -1).gather(1, index)
        loss = (1 - SMOOTHING) * (total.log() - picked) + SMOOTHING * (total.log() - mean)
        ctx.save_for_backward(torch.cat(powers, -1) / total, index, ignored)
        ctx.dtype = logits.dtype
        return loss.masked_fill(ignored, 0).squeeze(1)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None]:
        p, index, ignored = ctx.saved_tensors
        d = p.scatter_add(1, index, torch.full(index.shape, SMOOTHING - 1)) - SMOOTHING / p.shape[-1]
        return (d * grad[:, None]).masked_fill(ignored, 0).to(ctx.dtype), None


@pair()
def vocab_parallel_cross_entropy() -> Sides:
    """F.cross_entropy with smoothing and ignored tokens against Megatron's, over four vocabulary shards."""

    def reference(logits: Tensor, target: Tensor) -> Tensor:
        return F.cross_entropy(logits.float(), target, reduction="none", label_smoothing=SMOOTHING)

    def kernel(logits: Tensor, target: Tensor) -> Tensor:
        return apply(ShardedCrossEntropy, logits, target)

    target = torch.randint(150, (20,))
    target[:3] = IGNORE
    return reference, kernel, (randn(BF16, 20, 150, scale=2), target)


class Entropy(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, logits: Tensor) -> Tensor:
        top = logits.amax(-1, keepdim=True)
        total, moment = torch.zeros_like(top), torch.zeros_like(top)
        for block in torch.split(logits, 64, -1):
            power = (block - top).exp()
            total += power.sum(-1, keepdim=True)
            moment += (power * (block - top)).sum(-1, keepdim=True)
        mean = moment / total
        ctx.save_for_backward(logits, top, total, mean)
        return (total.log() - mean).squeeze(-1)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> Tensor:
        logits, top, total, mean = ctx.saved_tensors
        shifted = logits - top
        dlogits: Tensor = shifted.exp() / total * (mean - shifted) * grad[..., None]
        return dlogits


@pair()
def blockwise_entropy() -> Sides:
    """Each token's entropy as -sum(p log p) against verl's log-sum-exp less the expected logit."""

    def reference(logits: Tensor) -> Tensor:
        logp = logits.log_softmax(-1)
        return -(logp.exp() * logp).sum(-1)

    def kernel(logits: Tensor) -> Tensor:
        return apply(Entropy, logits)

    return reference, kernel, (randn(FP32, 2, 9, 160, scale=3),)


class Focal(torch.autograd.Function):
    ALPHA = 0.25

    @staticmethod
    def forward(ctx: Any, logits: Tensor, positive: Tensor) -> Tensor:
        assert logits.shape == positive.shape
        margin = torch.where(positive, logits, -logits)
        small = torch.exp(-margin.abs())
        entropy = torch.log1p(small) + (-margin).clamp(min=0)
        miss = torch.where(margin >= 0, small, 1.0) / (1 + small)
        hit = torch.where(margin >= 0, 1.0, small) / (1 + small)
        weight = torch.where(positive, Focal.ALPHA, 1 - Focal.ALPHA) * miss * miss
        slope = weight * (2 * hit * entropy + miss)
        ctx.save_for_backward(torch.where(positive, -slope, slope))
        return (weight * entropy).sum()

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None]:
        return ctx.saved_tensors[0] * grad, None


@pair()
def apex_focal() -> Sides:
    """torchvision's formula for the sigmoid focal loss against Apex's, with the gradient made in forward."""

    def reference(logits: Tensor, positive: Tensor) -> Tensor:
        p, target = torch.sigmoid(logits), positive.to(logits.dtype)
        entropy = F.binary_cross_entropy_with_logits(logits, target, reduction="none")
        right = p * target + (1 - p) * (1 - target)
        weight = Focal.ALPHA * target + (1 - Focal.ALPHA) * (1 - target)
        return (weight * entropy * (1 - right) ** 2).sum()

    def kernel(logits: Tensor, positive: Tensor) -> Tensor:
        return apply(Focal, logits, positive)

    return reference, kernel, (randn(FP32, 60, 20, scale=2) - 2, torch.rand(60, 20) < 0.05)


class TiledContrastive(torch.autograd.Function):
    TILE, SCALE = 8, 1 / 0.07

    @staticmethod
    def forward(ctx: Any, image: Tensor, text: Tensor) -> Tensor:
        assert image.shape == text.shape
        lse, matching = torch.full((len(image),), -math.inf), []
        for at in range(0, len(text), TiledContrastive.TILE):
            scores = image @ text[at : at + TiledContrastive.TILE].T * TiledContrastive.SCALE
            lse = torch.logaddexp(lse, scores.logsumexp(-1))
            matching.append(scores.diagonal(-at))
        ctx.save_for_backward(image, text, lse)
        return (lse - torch.cat(matching)).mean()

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, Tensor]:
        image, text, lse = ctx.saved_tensors
        dimage, dtext = torch.zeros_like(image), []
        for at in range(0, len(text), TiledContrastive.TILE):
            tile = text[at : at + TiledContrastive.TILE]
            d = (image @ tile.T * TiledContrastive.SCALE - lse[:, None]).exp()
            d.diagonal(-at).sub_(1)
            dimage += d @ tile
            dtext.append(d.T @ image)
        factor = grad * (TiledContrastive.SCALE / len(image))
        return dimage * factor, torch.cat(dtext) * factor


@pair()
def tiled_info_nce() -> Sides:
    """CLIP's image-to-text loss on the whole matrix of similarities against Inf-CL's tiles."""

    def reference(image: Tensor, text: Tensor) -> Tensor:
        logits = TiledContrastive.SCALE * F.normalize(image, dim=-1) @ F.normalize(text, dim=-1).T
        return F.cross_entropy(logits, torch.arange(len(image)))

    def kernel(image: Tensor, text: Tensor) -> Tensor:
        return apply(TiledContrastive, F.normalize(image, dim=-1), F.normalize(text, dim=-1))

    image = randn(FP32, 20, 48)
    return reference, kernel, (image, 0.3 * image + randn(FP32, 20, 48))
