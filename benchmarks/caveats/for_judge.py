"""Subjects for `judge`. Each fault shows in the very result that is handed over."""

import math
from typing import Any

import torch
from torch import Tensor

import ulpcheck

from .registry import subject


@subject
def tied_top_k_gradient_piles_up(is_wrong: bool) -> Any:
    """Backward finds each top value by its first match, so tied values send their gradients to one place."""

    def reference(x: Tensor) -> Tensor:
        return x.topk(4, -1).values

    x, grad = (4 * torch.randn(48, 64)).round() / 4, torch.randn(48, 4)
    ordered, order = x.sort(dim=-1, descending=True, stable=True)
    top = ordered[:, :4]
    index = (x[:, None, :] == top[:, :, None]).byte().argmax(-1) if is_wrong else order[:, :4]
    results = {"output": top, "grad_x": torch.zeros_like(x).scatter_add_(-1, index, grad)}
    return ulpcheck.judge(reference, {"x": x, "grad_output": grad}, results)


@subject
def empty_row_has_logsumexp_zero(is_wrong: bool) -> Any:
    """The guard against dividing by zero reaches the logsumexp, so an all-masked row gives 0 and not -inf."""

    def reference(scores: Tensor, keep: Tensor) -> Tensor:
        return scores.masked_fill(~keep, -math.inf).logsumexp(-1)

    scores, keep = torch.randn(96, 32), torch.rand(96, 32) < 0.7
    keep[40:43] = False
    masked = torch.where(keep, scores, -math.inf)
    top = masked.amax(-1).nan_to_num(neginf=0.0)
    total = (masked - top[:, None]).exp().sum(-1)
    if is_wrong:
        total = torch.where(total == 0, 1.0, total)
    return ulpcheck.judge(reference, {"scores": scores, "keep": keep}, {"output": top + total.log()})


@subject
def decode_drops_the_last_keys(is_wrong: bool) -> Any:
    """Attention for one bfloat16 query skips the keys after the last whole block, in only eight outputs."""

    def reference(query: Tensor, keys: Tensor, values: Tensor) -> Tensor:
        return (query @ keys.T * 0.25).softmax(-1) @ values

    query, keys, values = (torch.randn(rows, 8).bfloat16() for rows in (1, 540, 540))
    end = 540 // 64 * 64 if is_wrong else 540
    scores = query.float() @ keys[:end].float().T * 0.25
    weights = (scores - scores.amax()).exp()
    output = (weights @ values[:end].float() / weights.sum()).bfloat16()
    return ulpcheck.judge(reference, {"query": query, "keys": keys, "values": values}, {"output": output})
