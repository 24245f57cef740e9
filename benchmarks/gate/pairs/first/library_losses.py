"""Losses whose kernel comes from torch or Liger."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from benchmarks.gate.pairs.parts import BF16, FP32, randn
from benchmarks.gate.pairs.registry import Sides, pair

from .library_layers import decomposed


@pair()
def torch_linear_cross_entropy() -> Sides:
    """torch: F.linear_cross_entropy's reference path against its chunked one."""

    def reference(x: Tensor, weight: Tensor, target: Tensor) -> Tensor:
        return F.linear_cross_entropy(x, weight, target)

    def kernel(x: Tensor, weight: Tensor, target: Tensor) -> Tensor:
        options = torch.nn.LinearCrossEntropyOptions(allow_retain_graph=True)
        return F.linear_cross_entropy(x, weight, target, options=options)

    example = randn(BF16, 36, 24), randn(BF16, 90, 24, scale=0.2), torch.randint(90, (36,))
    return reference, kernel, example


@pair()
def decomp_huber() -> Sides:
    """torch: the decomposition of huber_loss against the native kernel."""
    plain = decomposed("huber_loss")

    def reference(prediction: Tensor, target: Tensor) -> Any:
        return plain(prediction, target, 1, 1.0)

    def kernel(prediction: Tensor, target: Tensor) -> Tensor:
        return F.huber_loss(prediction, target)

    return reference, kernel, (randn(FP32, 40, 36), randn(FP32, 40, 36))


@pair(fault="torch rounds the sum of exponentials to bfloat16")
def decomp_log_softmax() -> Sides:
    """torch: the decomposition of _log_softmax against the native kernel."""
    plain = decomposed("_log_softmax")

    def reference(logits: Tensor) -> Any:
        return plain(logits, -1, False)

    def kernel(logits: Tensor) -> Tensor:
        return F.log_softmax(logits, -1)

    return reference, kernel, (randn(BF16, 14, 130, scale=2),)


@pair()
def compile_capped_lm_loss() -> Sides:
    """transformers' causal language-model loss on soft-capped logits against torch.compile of the same."""
    from transformers.loss.loss_utils import ForCausalLMLoss

    def reference(logits: Tensor, labels: Tensor) -> Any:
        return ForCausalLMLoss((torch.tanh(logits / 30) * 30).contiguous(), labels, logits.shape[-1])

    example = randn(FP32, 3, 9, 70, scale=4), torch.randint(70, (3, 9))
    return reference, torch.compile(reference, dynamic=True), example


def check_pairs(x: Tensor) -> None:
    if len(x) % 2:
        raise ValueError("the batch holds the chosen answers and then as many rejected ones")


def answers(dtype: torch.dtype) -> tuple[Tensor, ...]:
    """Hidden states, the output layer, and labels in which the prompt is ignored."""
    target = torch.randint(48, (6, 7))
    target[:, :2] = -100
    return randn(dtype, 6, 7, 16), randn(dtype, 48, 16, scale=0.25), target


@pair()
def liger_cpo() -> Sides:
    """Liger: the CPO loss of the whole batch through autograd against its chunked fused linear form."""
    from liger_kernel.chunked_loss.cpo_loss import LigerFusedLinearCPOFunction, LigerFusedLinearCPOLoss

    whole, fused = LigerFusedLinearCPOFunction, LigerFusedLinearCPOLoss(compiled=False)

    def reference(x: Tensor, weight: Tensor, target: Tensor) -> Any:
        target, formula = target.contiguous(), whole.preference_loss_fn
        return whole._compute_loss(x, weight, target, None, formula, target, average_log_prob=False)[0]

    def kernel(x: Tensor, weight: Tensor, target: Tensor) -> Any:
        check_pairs(x)
        return fused(weight, x.contiguous(), target.contiguous())[0]

    return reference, kernel, answers(BF16)


@pair()
def liger_simpo() -> Sides:
    """SimPO as TRL spells it against Liger's chunked fused linear SimPO."""
    from liger_kernel.chunked_loss import LigerFusedLinearSimPOLoss

    fused = LigerFusedLinearSimPOLoss(beta=2.0, gamma=0.5, compute_nll_loss=False, compiled=False)

    def reference(x: Tensor, weight: Tensor, target: Tensor) -> Tensor:
        kept = target != -100
        logps = F.linear(x, weight).log_softmax(-1).gather(-1, (target * kept)[..., None]).squeeze(-1)
        chosen, rejected = ((logps * kept).sum(-1) / kept.sum(-1)).chunk(2)
        return -F.logsigmoid(2.0 * (chosen - rejected) - 0.5).mean()

    def kernel(x: Tensor, weight: Tensor, target: Tensor) -> Any:
        check_pairs(x)
        return fused(weight, x.contiguous(), target.contiguous())[0]

    return reference, kernel, answers(FP32)


@pair()
def liger_cosine_distillation() -> Sides:
    """Cross entropy plus the cosine distance to a frozen teacher against Liger's chunked fused form."""
    from liger_kernel.chunked_loss.cosine_similarity_loss import LigerFusedLinearCosineSimilarityLoss

    fused = LigerFusedLinearCosineSimilarityLoss(beta=1.0, compiled=False, chunk_size=8)

    def reference(x: Tensor, weight: Tensor, other_x: Tensor, other_weight: Tensor, target: Tensor) -> Tensor:
        student, teacher = F.linear(x, weight).float(), F.linear(other_x, other_weight).detach().float()
        distance = 1 - F.cosine_similarity(F.normalize(student), F.normalize(teacher))
        return 0.5 * F.cross_entropy(student, target) + 0.5 * distance[target != -100].mean()

    def kernel(x: Tensor, weight: Tensor, other_x: Tensor, other_weight: Tensor, target: Tensor) -> Any:
        return fused(x, weight, other_x, other_weight, target.contiguous())

    student = randn(BF16, 20, 16), randn(BF16, 44, 16, scale=0.25)
    teacher = randn(BF16, 20, 24), randn(BF16, 44, 24, scale=0.2)
    target = torch.randint(44, (20,))
    target[:4] = -100
    return reference, kernel, (*student, *teacher, target)
