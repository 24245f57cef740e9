"""Liger's fused and chunked losses against plain torch. Run `pytest examples/outside/liger_losses.py`.

It needs `pip install --no-deps triton liger-kernel`, and transformers.
"""

import math
from functools import partial

import interpreter  # noqa: F401
import pytest
import torch
import torch.nn.functional as F
from liger_kernel import chunked_loss as chunked
from liger_kernel import transformers as liger
from liger_kernel.ops import LigerFusedLinearScaledCrossEntropyFunction
from liger_kernel.ops.fused_ce_tvd import LigerFusedCETVDFunction
from liger_kernel.ops.grpo_loss import fused_selective_log_softmax
from liger_kernel.transformers import functional
from liger_kernel.transformers.grpo_loss import triton_grpo_loss
from liger_kernel.transformers.vocab_parallel_cross_entropy import LigerVocabParallelCrossEntropy
from torch import randint, randn

import ulpcheck

fault = partial(pytest.mark.xfail, raises=ulpcheck.Failure, strict=True)
trained = partial(randn, requires_grad=True)  # beside these, a plain `randn` need get no gradient
TARGET = torch.tensor([7, -100, 10])
CLASSES = range(1, 40)  # where backward launches a program for each


def log_probability(logits, target):
    """Of each target, and 0 for an ignored one."""
    losses = F.cross_entropy(logits.flatten(0, -2).float(), target.flatten(), reduction="none")
    return -losses.view(target.shape)


def jensen_shannon(log_q, log_p):
    log_mean = torch.logaddexp(log_q, log_p) - math.log(2)
    return (log_q.exp() * (log_q - log_mean) + log_p.exp() * (log_p - log_mean)).sum(-1).mean() / 2


def policy_loss(new, old, frozen, advantages):
    """GRPO's loss for each token, from the log-probabilities of three models."""
    ratio, gap, advantages = (new - old).exp(), frozen - new, advantages[:, None]
    gain = torch.minimum(ratio * advantages, ratio.clamp(0.8, 1.2) * advantages)
    return 0.04 * (gap.exp() - gap - 1) - gain


# Losses of logits or of probabilities


def test_cross_entropy(check):
    settings = {"mutates": ["input", "workspace"], "layouts": "contiguous", "shape": "example"}
    example = randn(3, 50), torch.tensor([7, 0, 49])
    check(torch.nn.CrossEntropyLoss(), liger.LigerCrossEntropyLoss(), *example, **settings)


@fault(reason="label smoothing takes the logarithm of an exponential that has underflowed")
def test_parallel_cross_entropy(check, rows):
    def reference(logits, target):
        return F.cross_entropy(logits.mT, target, reduction="none", label_smoothing=0.1)

    kernel, example = (
        LigerVocabParallelCrossEntropy(label_smoothing=0.1),
        (randn(2, 3, 11), randint(11, (2, 3))),
    )
    check(reference, kernel, *example, shape=(rows, rows, None), mutates=["workspace"])


def test_kl_divergence(check):
    pair = torch.nn.KLDivLoss(reduction="batchmean"), liger.LigerKLDIVLoss(reduction="batchmean")
    check(*pair, randn(3, 50).log_softmax(-1).requires_grad_(), randn(3, 50).softmax(-1))


def test_jsd(check):
    log_q, log_p = randn(2, 3, 50).log_softmax(-1)
    check(jensen_shannon, liger.LigerJSD(), log_q.requires_grad_(), log_p)


def test_total_variation(check):
    def reference(p, q):
        return (p - q).abs().sum(-1).mean() / 2

    check(
        reference, liger.LigerTVDLoss(), randn(3, 50).softmax(-1).requires_grad_(), randn(3, 50).softmax(-1)
    )


def test_cross_entropy_and_total_variation(check):
    def reference(student, teacher, target):
        distance = (student.softmax(-1) - teacher.softmax(-1)).abs().sum(-1) / 2
        return -log_probability(student, target), distance * (target != -100)

    check(reference, LigerFusedCETVDFunction.apply, trained(3, 11), randn(3, 11), TARGET)


def test_selective_log_softmax(check, rows):
    def reference(logits, ids):
        return log_probability(logits[:, :-1] / 0.9, ids)

    example = randn(2, 4, 11), randint(11, (2, 3))
    check(reference, fused_selective_log_softmax, *example, shape=(rows, 4, None), backward=False)


def test_grpo(check, rows):
    def reference(logits, old, frozen, ids, advantages):
        return policy_loss(log_probability(logits[:, :-1] / 0.9, ids), old, frozen, advantages)

    def kernel(*arguments):
        return triton_grpo_loss(*arguments, eps_high=0.2, inplace=False)[0]

    example = trained(2, 4, 11), *-3 * torch.rand(2, 2, 3), randint(11, (2, 3)), randn(2)
    check(reference, kernel, *example, shape=(rows, 4, None))


# Losses that are fused with the last linear layer


def linear_cross_entropy(x, weight, target, bias):
    return F.cross_entropy(F.linear(x, weight, bias), target)


@fault(reason="the weight gets no gradient if the hidden states need none")
def test_linear_cross_entropy(check, rows):
    pair = linear_cross_entropy, functional.liger_fused_linear_cross_entropy
    shape = {"x": (rows, None), "weight": (CLASSES, None)}
    check(*pair, randn(3, 8), randn(11, 8), TARGET, randn(11), shape=shape, mutates=["workspace"])


def test_linear_cross_entropy_and_entropy(check):
    def reference(x, weight, target):
        logs = (x @ weight.T / 0.7).log_softmax(-1)
        return F.nll_loss(logs, target, reduction="none"), -(logs.exp() * logs).sum(-1) * (target != -100)

    kernel = partial(LigerFusedLinearScaledCrossEntropyFunction.apply, temperature=0.7, return_entropy=True)
    check(reference, kernel, randn(3, 8), randn(11, 8), TARGET, shape=None)


@fault(reason="NaN if the student is far surer of a class that the target rules out")
def test_linear_kl_divergence(check, rows):
    def reference(x, weight, p):
        return F.kl_div((x @ weight.T).log_softmax(-1), p, reduction="batchmean")

    example = trained(3, 8), trained(11, 8), randn(3, 11).softmax(-1)
    shape = {"x": (rows, None), "weight": (CLASSES, None)}
    check(reference, functional.liger_fused_linear_kl_div, *example, shape=shape, mutates=["workspace"])


def linear_jsd(x, weight, teacher_x, teacher_weight):
    return jensen_shannon((x @ weight.T).log_softmax(-1), (teacher_x @ teacher_weight.T).log_softmax(-1))


def student_and_teacher():
    return trained(3, 8), trained(11, 8), randn(3, 6), randn(11, 6)


def test_linear_jsd(check, rows):
    shape = {"x": (rows, None), "weight": (CLASSES, None)}
    pair = linear_jsd, functional.liger_fused_linear_jsd
    check(*pair, *student_and_teacher(), shape=shape, mutates=["workspace"])


def test_score_centring(check, rows):
    def reference(x, weight, ids, advantages, sampled):
        return -(advantages[:, None] * log_probability(x @ weight.T, ids)).mean()

    def kernel(x, weight, ids, advantages, sampled):
        rest = torch.ones_like(ids), advantages, sampled, ids[..., None], sampled[..., None]
        return functional.liger_fused_linear_score_centering(x, weight, ids, *rest, score_center=False)[0]

    example = trained(2, 3, 8), trained(11, 8), randint(11, (2, 3)), randn(2), -torch.rand(2, 3)
    check(reference, kernel, *example, shape=(rows, rows, None))


# Chunked losses, which are plain torch. `compiled=False` saves compiling each size.


@fault(reason="it leaves out the classes whose probability underflows in the teacher")
def test_chunked_jsd(check):
    def kernel(x, *others):
        loss = chunked.LigerFusedLinearJSDLoss(0, 1, compiled=False, chunk_size=64)
        return loss(x, *others, x.new_zeros(len(x), dtype=torch.long))

    check(linear_jsd, kernel, *student_and_teacher(), shape=None)


def test_chunked_cosine(check):
    def reference(x, weight, teacher_x, teacher_weight, target):
        logits = x @ weight.T
        distances = 1 - F.cosine_similarity(F.normalize(logits), F.normalize(teacher_x @ teacher_weight.T))
        return F.cross_entropy(logits, target) / 2 + distances.mean() / 4

    kernel = chunked.LigerFusedLinearCosineSimilarityLoss(compiled=False, chunk_size=64)
    check(reference, kernel, *student_and_teacher(), torch.tensor([7, 0, 10]), shape=None)


def preferences(dtype=torch.float32):
    """A weight, and the hidden states and tokens of two chosen and then two rejected answers."""
    return trained(11, 8, dtype=dtype), trained(4, 3, 8, dtype=dtype), randint(11, (4, 3))


def first_of(loss, **options):
    """The loss without its metrics."""
    return lambda *arguments: loss(compiled=False, **options)(*arguments)[0]


PAIRED = {"x": (range(2, 9, 2), None, None)}


def test_cpo(check):
    def reference(weight, x, target):
        chosen, rejected = log_probability(x @ weight.T, target).chunk(2)
        return -F.logsigmoid(0.1 * (chosen.sum(-1) - rejected.sum(-1))).mean() - chosen.mean()

    check(reference, first_of(chunked.LigerFusedLinearCPOLoss), *preferences(), shape=PAIRED)


def test_simpo(check):
    def reference(weight, x, target):
        chosen, rejected = log_probability(x @ weight.T, target).mean(-1).chunk(2)
        return -F.logsigmoid(0.1 * (chosen - rejected) - 0.5).mean() - chosen.mean()

    check(reference, first_of(chunked.LigerFusedLinearSimPOLoss), *preferences(torch.bfloat16), shape=PAIRED)


def test_orpo(check):
    def reference(weight, x, target):
        logs = log_probability(x @ weight.T, target).mean(-1)
        chosen, rejected = (logs - torch.log1p(-logs.exp())).chunk(2)
        return -0.1 * F.logsigmoid(chosen - rejected).mean() - logs.chunk(2)[0].mean()

    check(reference, first_of(chunked.LigerFusedLinearORPOLoss), *preferences(), shape=PAIRED)


def test_dpo(check):
    def reference(weight, x, target, bias, frozen_x, frozen_weight):
        new = log_probability(F.linear(x, weight, bias), target).sum(-1)
        chosen, rejected = (new - log_probability(frozen_x @ frozen_weight.T, target).sum(-1)).chunk(2)
        return -F.logsigmoid(0.1 * (chosen - rejected)).mean()

    example = *preferences(), trained(11), randn(4, 3, 8), randn(11, 8)
    check(reference, first_of(chunked.LigerFusedLinearDPOLoss), *example, shape=PAIRED)


def test_kto(check):
    def reference(x, weight, target, bias, liked):
        rewards = 0.1 * log_probability(F.linear(x, weight, bias), target).sum(-1)
        return (1 - torch.where(liked, rewards, -rewards).sigmoid()).mean()

    weight, x, target = preferences()
    example = x, weight, target, trained(11), torch.tensor([True, False, False, True])
    check(reference, first_of(chunked.LigerFusedLinearKTOLoss), *example, shape=(range(1, 9), None, None))


def test_chunked_grpo(check):
    def reference(x, weight, ids, mask, advantages, bias, frozen, old):
        losses = policy_loss(log_probability(F.linear(x, weight, bias), ids), old, frozen, advantages)
        return (losses * mask).sum() / mask.sum().clamp(min=1)

    weight, x, ids = preferences()
    example = x, weight / 3, ids, torch.rand(4, 3) < 0.7, randn(4), trained(11), *-3 * torch.rand(2, 4, 3)
    check(reference, first_of(chunked.LigerFusedLinearGRPOLoss), *example, shape=(range(1, 9), None, None))
