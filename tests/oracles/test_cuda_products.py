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


def split_in_place(x, w, parts):
    output = torch.zeros(len(x), len(w), dtype=x.dtype)
    for a, b in zip(x.float().chunk(parts, 1), w.float().chunk(parts, 1), strict=True):
        output += (a @ b.T).to(x.dtype)
    return output


def long_product(draw, dtype):
    return draw(2, 32, 4096, generator=torch.Generator().manual_seed(0)).to(dtype)


def verdict_on(x, w, output, allowed=True):
    contract = STANDARD.replace(reduced_precision_sums=allowed)
    return ulpcheck.judge("linear", {"input": x, "weight": w}, {"output": output}, contract=contract).verdict


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
@pytest.mark.parametrize("draw", [torch.rand, torch.randn])
def test_split_k_may_round_its_running_sum_only_under_the_flag(draw, dtype):
    x, w = long_product(draw, dtype)
    for factor in (1, 1.03, 1.09):  # equal parts round up or down together, depending on their size
        assert verdict_on(x * factor, w, split_in_place(x * factor, w, 32)) == "pass"
    assert verdict_on(x, w, split_in_place(x, w, 32), allowed=False) == "fail"


@pytest.mark.parametrize("draw", [torch.rand, torch.randn])
def test_a_sum_that_is_kept_in_bfloat16_throughout_is_no_split(draw):
    x, w = long_product(draw, torch.bfloat16)
    assert verdict_on(x, w, split_in_place(x, w, 4096)) == "fail"


def test_a_long_product_that_is_one_percent_off_still_fails_under_the_flag():
    x, w = long_product(torch.randn, torch.bfloat16)
    assert verdict_on(x, w, (x.float() @ w.float().T * 1.01).bfloat16()) == "fail"


@pytest.mark.parametrize(("tf32", "verdict"), [(True, "pass"), (False, "fail")])
def test_the_largest_float32_may_round_to_infinity_in_tf32(tf32, verdict):
    x, w = torch.tensor([[torch.finfo().max], [1.0]]), torch.tensor([[0.5]])
    output = F.linear(torch.tensor([[torch.inf], [1.0]]), w)
    contract = STANDARD.replace(tf32_matmul=tf32)
    judgement = ulpcheck.judge("linear", {"input": x, "weight": w}, {"output": output}, contract=contract)
    assert judgement.verdict == verdict
