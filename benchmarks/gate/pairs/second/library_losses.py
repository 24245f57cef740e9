"""Losses whose kernel comes from Liger or torch."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from benchmarks.gate.pairs.parts import BF16, FP32, randn
from benchmarks.gate.pairs.registry import Sides, pair

from .shared import decomposition


def token_logps(x: Tensor, weight: Tensor, target: Tensor) -> Tensor:
    return -F.cross_entropy(F.linear(x, weight).float().movedim(-1, 1), target, reduction="none")


@pair()
def liger_orpo() -> Sides:
    """Liger: the ORPO loss of the whole batch through autograd against its chunked fused linear form."""
    from liger_kernel.chunked_loss.orpo_loss import LigerFusedLinearORPOFunction as Orpo
    from liger_kernel.chunked_loss.orpo_loss import LigerFusedLinearORPOLoss

    fused = LigerFusedLinearORPOLoss(compiled=False)

    def reference(x: Tensor, weight: Tensor, target: Tensor) -> Any:
        assert len(x) % 2 == 0, "each chosen answer has a rejected one"
        options = {"preference_loss_fn": Orpo.preference_loss_fn, "full_target": target}
        return Orpo._compute_loss(x, weight, target.contiguous(), **options)[0]

    def kernel(x: Tensor, weight: Tensor, target: Tensor) -> Any:
        assert len(x) % 2 == 0, "each chosen answer has a rejected one"
        return fused(weight, x, target.contiguous())[0]

    target = torch.randint(48, (6, 7))
    target[:, :2] = -100
    return reference, kernel, (randn(BF16, 6, 7, 16), randn(BF16, 48, 16, scale=0.25), target)


@pair()
def liger_kto() -> Sides:
    """Liger: the KTO loss of the whole batch through autograd against its chunked fused linear form."""
    from liger_kernel.chunked_loss.kto_loss import LigerFusedLinearKTOFunction as Kto
    from liger_kernel.chunked_loss.kto_loss import LigerFusedLinearKTOLoss

    fused = LigerFusedLinearKTOLoss(compiled=False, use_ref_model=True)

    def reference(x: Tensor, w: Tensor, target: Tensor, liked: Tensor, ref_x: Tensor, ref_w: Tensor) -> Any:
        frozen = {"use_ref_model": True, "ref_input_chunk": ref_x, "ref_weight": ref_w}
        return Kto._compute_loss(x, w, target, liked, None, Kto.preference_loss_fn, target, **frozen)[0]

    def kernel(x: Tensor, w: Tensor, target: Tensor, liked: Tensor, ref_x: Tensor, ref_w: Tensor) -> Any:
        return fused(x, w, target, None, liked, ref_x, ref_w)[0]

    x, w = randn(FP32, 4, 6, 16), randn(FP32, 40, 16, scale=0.25)
    labels = torch.randint(40, (4, 6)), torch.tensor([True, False, False, True])
    frozen = x + randn(FP32, 4, 6, 16, scale=0.2), w + randn(FP32, 40, 16, scale=0.05)
    return reference, kernel, (x, w, *labels, *frozen)


@pair()
def liger_grpo() -> Sides:
    """Liger: its on-policy GRPO loss on F.cross_entropy's log-probabilities against its fused linear form."""
    from liger_kernel.chunked_loss.grpo_loss import LigerFusedLinearGRPOFunction as Grpo
    from liger_kernel.chunked_loss.grpo_loss import LigerFusedLinearGRPOLoss

    fused = LigerFusedLinearGRPOLoss(compiled=False, loss_type="grpo")

    def reference(x: Tensor, w: Tensor, ids: Tensor, mask: Tensor, advantages: Tensor, frozen: Tensor) -> Any:
        logps = token_logps(x, w, ids)
        return Grpo.ppo_loss_fn(logps, mask, advantages.detach(), mask, frozen.detach(), loss_type="grpo")[0]

    def kernel(x: Tensor, w: Tensor, ids: Tensor, mask: Tensor, advantages: Tensor, frozen: Tensor) -> Any:
        return fused(x, w, ids, mask, advantages.detach(), ref_per_token_logps=frozen.detach())[0]

    x, w, ids = randn(FP32, 4, 8, 16), randn(FP32, 40, 16, scale=0.25), torch.randint(40, (4, 8))
    mask = (torch.arange(8) < torch.tensor([[8], [5], [7], [3]])).long()
    frozen = token_logps(x, w, ids) + randn(FP32, 4, 8, scale=0.3)
    return reference, kernel, (x, w, ids, mask, randn(FP32, 4), frozen)


@pair(fault="backward stores the sigmoid in bfloat16 before it subtracts 1")
def decomp_weighted_bce() -> Sides:
    """torch: the decomposition of binary_cross_entropy_with_logits, with pos_weight, against the operator."""
    decomposed = decomposition("binary_cross_entropy_with_logits")

    def reference(logits: Tensor, labels: Tensor, positive: Tensor) -> Any:
        return decomposed(logits, labels.to(logits.dtype), None, positive.detach())

    def kernel(logits: Tensor, labels: Tensor, positive: Tensor) -> Tensor:
        target = labels.to(logits.dtype)
        return F.binary_cross_entropy_with_logits(logits, target, pos_weight=positive.detach())

    positive = (1 + 3 * torch.rand(40)).to(BF16)
    return reference, kernel, (randn(BF16, 24, 40, scale=2), torch.rand(24, 40) < 0.2, positive)


@pair()
def decomp_squared_hinge() -> Sides:
    """torch: the decomposition of multi_margin_loss with p=2 against the native kernel."""
    decomposed = decomposition("multi_margin_loss")

    def reference(scores: Tensor, target: Tensor) -> Any:
        return decomposed(scores, target, 2, 1.0)

    def kernel(scores: Tensor, target: Tensor) -> Tensor:
        return F.multi_margin_loss(scores, target, p=2)

    return reference, kernel, (randn(FP32, 24, 50), torch.randint(50, (24,)))


@pair()
def compile_distillation() -> Sides:
    """Hinton's softened KL divergence to a frozen teacher against torch.compile of the same."""

    def reference(student: Tensor, teacher: Tensor) -> Tensor:
        log_q, log_p = ((each.float() / 2).log_softmax(-1) for each in (student, teacher.detach()))
        return 4 * F.kl_div(log_q, log_p, reduction="batchmean", log_target=True)

    example = randn(BF16, 12, 100, scale=2), randn(BF16, 12, 100, scale=2)
    return reference, torch.compile(reference, dynamic=True), example
