"""Habits of an H100's matrix products, emulated."""

import pytest
import torch
import torch.nn.functional as F

import ulpcheck

STANDARD = ulpcheck.Contract.named("standard")


@pytest.mark.parametrize(("allowed", "verdict"), [(True, "pass"), (False, "fail")])
def test_bfloat16_parts_of_eight_terms_follow_the_flag(allowed, verdict):
    x, w = torch.randn(2, 16, 12, generator=torch.Generator().manual_seed(0)).bfloat16()
    parts = [(x[:, part].float() @ w[:, part].float().T).bfloat16() for part in (slice(8), slice(8, 12))]
    contract = STANDARD.replace(reduced_precision_sums=allowed)
    judgement = ulpcheck.judge("linear", {"input": x, "weight": w}, {"output": sum(parts)}, contract=contract)
    assert judgement.verdict == verdict


@pytest.mark.parametrize(("tf32", "verdict"), [(True, "pass"), (False, "fail")])
def test_the_largest_float32_may_round_to_infinity_in_tf32(tf32, verdict):
    x, w = torch.tensor([[torch.finfo().max], [1.0]]), torch.tensor([[0.5]])
    output = F.linear(torch.tensor([[torch.inf], [1.0]]), w)
    contract = STANDARD.replace(tf32_matmul=tf32)
    judgement = ulpcheck.judge("linear", {"input": x, "weight": w}, {"output": output}, contract=contract)
    assert judgement.verdict == verdict
