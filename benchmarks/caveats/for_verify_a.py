"""Subjects for `verify`: ties, masks, poles, indices and sizes."""

import math
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

import ulpcheck

from .registry import subject


@subject
def router_keeps_every_tied_expert(is_wrong: bool) -> Any:
    """Top-2 gating by a threshold lets in every expert that ties with the second."""

    def reference(logits: Tensor) -> Tensor:
        top, chosen = logits.topk(2, -1)
        return torch.zeros_like(logits).scatter(-1, chosen, top.softmax(-1))

    def kernel(logits: Tensor) -> Tensor:
        ordered, order = logits.detach().sort(dim=-1, descending=True, stable=True)
        if is_wrong:
            kept = logits >= ordered[..., 1:2]
        else:
            kept = torch.zeros_like(logits, dtype=torch.bool).scatter(-1, order[..., :2], True)
        return logits.masked_fill(~kept, -math.inf).softmax(-1)

    return ulpcheck.verify(reference, kernel, example=(torch.randn(24, 8),))


@subject
def max_pool_shares_ties_by_tile(is_wrong: bool) -> Any:
    """The gradient of a maximum is shared among the ties of each tile of 64, not of the whole row."""

    def reference(x: Tensor) -> Tensor:
        return x.amax(-1)

    class Pool(torch.autograd.Function):
        @staticmethod
        def forward(ctx: Any, x: Tensor) -> Tensor:
            top = x.amax(-1, keepdim=True)
            ctx.save_for_backward(x == top)
            return top[..., 0].clone()

        @staticmethod
        def backward(ctx: Any, grad: Tensor) -> Tensor:
            (hit,) = ctx.saved_tensors
            tiles = hit.split(64, -1) if is_wrong else [hit]
            shares = [grad[..., None] * tile / tile.sum(-1, keepdim=True).clamp(min=1) for tile in tiles]
            return torch.cat(shares, -1)

    return ulpcheck.verify(reference, Pool.apply, example=(torch.randn(6, 48),))


@subject
def stable_sort_reverses_ties(is_wrong: bool) -> Any:
    """A stable descending sort is an ascending one flipped, so equal priorities come last in, first out."""

    def reference(priority: Tensor) -> Tensor:
        return priority.argsort(dim=-1, descending=True, stable=True)

    def kernel(priority: Tensor) -> Tensor:
        if is_wrong:
            return priority.argsort(dim=-1, stable=True).flip(-1)
        return (-priority).argsort(dim=-1, stable=True)

    return ulpcheck.verify(reference, kernel, example=(torch.rand(4, 40),), backward=False)


@subject
def padded_row_attends_to_everything(is_wrong: bool) -> Any:
    """A row that is all masked gets uniform weights, where the reference sets it to zero."""

    def reference(scores: Tensor, keep: Tensor) -> Tensor:
        return scores.masked_fill(~keep, -math.inf).softmax(-1).masked_fill(~keep, 0.0)

    def kernel(scores: Tensor, keep: Tensor) -> Tensor:
        masked = torch.where(keep, scores, -math.inf)
        is_live = keep.any(-1, keepdim=True)
        weights = torch.where(is_live, masked, 0.0).softmax(-1)
        return weights if is_wrong else weights * is_live

    return ulpcheck.verify(reference, kernel, example=(torch.randn(6, 32), torch.rand(6, 32) < 0.7))


@subject
def log_loss_drops_its_floor(is_wrong: bool) -> Any:
    """The floor of -100 under log(1 - p) is left out, so a saturated probability gives infinity."""

    def reference(p: Tensor, target: Tensor) -> Tensor:
        return -target * p.log().clamp(min=-100) - (1 - target) * (1 - p).log().clamp(min=-100)

    def kernel(p: Tensor, target: Tensor) -> Tensor:
        log_p, log_q = p.log().clamp_(min=-100), (-p).log1p_()
        if not is_wrong:
            log_q.clamp_(min=-100)
        return torch.addcmul((target - 1) * log_q, target, log_p, value=-1)

    example = (torch.randn(8, 24).sigmoid(), torch.rand(8, 24))
    return ulpcheck.verify(reference, kernel, example=example, backward=False)


@subject
def half_gelu_returns_its_clamped_input(is_wrong: bool) -> Any:
    """The input is clamped so that its float16 cube cannot overflow, and the clamped one is then gated."""

    def reference(x: Tensor) -> Tensor:
        return 0.5 * x * (1 + torch.tanh(math.sqrt(2 / math.pi) * (x + 0.044715 * x.pow(3))))

    def kernel(x: Tensor) -> Tensor:
        limit = torch.finfo(x.dtype).max ** (1 / 3)
        safe = x.float().clamp(-limit, limit)
        gate = 0.5 + 0.5 * torch.tanh(math.sqrt(2 / math.pi) * safe * (1 + 0.044715 * safe * safe))
        return (gate * (safe if is_wrong else x.float())).to(x.dtype)

    return ulpcheck.verify(reference, kernel, example=(torch.randn(8, 48).half(),), backward=False)


@subject
def idle_expert_shifts_the_segments(is_wrong: bool) -> Any:
    """Segment starts are marked with 1 and not counted, so an expert with no tokens shifts all later ones."""

    def reference(x: Tensor, scale: Tensor, offsets: Tensor) -> Tensor:
        rows = torch.arange(x.shape[0])
        return x * scale[(rows[:, None] >= offsets[1:-1]).sum(-1)]

    def kernel(x: Tensor, scale: Tensor, offsets: Tensor) -> Tensor:
        starts = offsets[1:-1].clamp(0, x.shape[0])
        marks = torch.zeros(x.shape[0] + 1, dtype=torch.long)
        marks.index_put_((starts,), torch.ones_like(starts), accumulate=not is_wrong)
        return x * scale.index_select(0, marks.cumsum(0)[:-1])

    example = (torch.randn(30, 16), torch.randn(4, 16), torch.tensor([0, 7, 12, 23, 30]))
    return ulpcheck.verify(reference, kernel, example=example)


@subject
def combine_loses_repeated_tokens(is_wrong: bool) -> Any:
    """Expert outputs are added back by a load and a store with no atomics, so a repeated token keeps one."""

    def reference(hidden: Tensor, token: Tensor, update: Tensor) -> Tensor:
        return hidden.index_add(0, token, update)

    def kernel(hidden: Tensor, token: Tensor, update: Tensor) -> Tensor:
        if is_wrong:
            return hidden.index_put((token,), hidden[token] + update)
        return hidden.index_put((token,), update, accumulate=True)

    example = (torch.randn(40, 16), torch.randperm(40)[:12], torch.randn(12, 16))
    return ulpcheck.verify(reference, kernel, example=example)


@subject
def loss_counts_ignored_tokens(is_wrong: bool) -> Any:
    """Ignored targets add nothing to the loss, but are still counted in its mean."""

    def reference(logits: Tensor, target: Tensor) -> Tensor:
        return functional.cross_entropy(logits, target, ignore_index=-100)

    def kernel(logits: Tensor, target: Tensor) -> Tensor:
        is_valid = target != -100
        picked = logits.log_softmax(-1).gather(-1, target.clamp(min=0)[:, None])[:, 0]
        return -torch.where(is_valid, picked, 0.0).sum() / (target.numel() if is_wrong else is_valid.sum())

    return ulpcheck.verify(reference, kernel, example=(torch.randn(20, 33), torch.randint(33, (20,))))


@subject
def causal_mask_ignores_the_prefix(is_wrong: bool) -> Any:
    """The causal mask is aligned to the first key and not the last, which differs once there is a prefix."""

    def reference(scores: Tensor) -> Tensor:
        queries, keys = scores.shape[-2:]
        future = torch.ones(queries, keys, dtype=torch.bool).triu(keys - queries + 1)
        return scores.masked_fill(future, -math.inf)

    def kernel(scores: Tensor) -> Tensor:
        queries, keys = scores.shape[-2:]
        position = torch.arange(queries) + (0 if is_wrong else keys - queries)
        return torch.where(torch.arange(keys) <= position[:, None], scores, -math.inf)

    return ulpcheck.verify(reference, kernel, example=(torch.randn(3, 16, 16),))
