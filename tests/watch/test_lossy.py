"""Places that are right for their dtype and destroy information: named, ranked, and no failure."""

import pytest
import torch

import ulpcheck
from tests.watch.models import Rotary, tokens


def lossy(step):
    with ulpcheck.watch() as report:
        step()
    assert report.verdict == "pass", str(report)
    return report.lossy


@pytest.mark.sampled(2)
@pytest.mark.parametrize("angles", [torch.bfloat16, torch.float32], ids=str)
def test_rotary_angles_in_bfloat16_come_first(angles):
    model = torch.nn.Sequential(torch.nn.Embedding(50, 16), Rotary(angles), torch.nn.LayerNorm(16)).bfloat16()
    with ulpcheck.watch(model) as report:
        model(tokens(2048)).float().sin().mean().backward()
        torch.optim.AdamW(model.parameters(), 1e-5).step()
    first, kinds = report.lossy[0], {each.kind for each in report.lossy}
    assert report.verdict == "pass", str(report)
    assert "update" in kinds
    if angles is torch.bfloat16:
        assert (first.kind, first.modules) == ("angle", "1")
        assert "keep the result of to_copy (at models.py:" in first.message
        assert "integers" in kinds
    else:
        assert not kinds & {"angle", "integers"}


@pytest.mark.parametrize("fused", [False, True])
@pytest.mark.parametrize(("dtype", "kinds"), [(torch.bfloat16, {"update"}), (torch.float32, set())], ids=str)
def test_an_update_that_vanishes_in_the_weight(dtype, kinds, fused):
    weight = torch.nn.Parameter(torch.randn(500).to(dtype))
    weight.grad = torch.randn_like(weight)
    assert {each.kind for each in lossy(torch.optim.AdamW([weight], 1e-4, fused=fused).step)} == kinds


@pytest.mark.parametrize(("scale", "kinds"), [(1e-7, ["underflow"]), (1.0, [])])
def test_a_float16_gradient_that_underflows(scale, kinds):
    x = torch.randn(500).half().requires_grad_()
    found = lossy(lambda: (x.float() * torch.randn(500) * scale).sum().backward())
    assert [(each.kind, each.direction) for each in found] == [(kind, "backward") for kind in kinds]


@pytest.mark.parametrize(("mean", "kinds"), [(1000, ["cancellation"]), (0, [])])
def test_a_variance_in_one_pass(mean, kinds):
    x = mean + torch.randn(64, 32)
    assert [each.kind for each in lossy(lambda: (x * x).mean(-1) - x.mean(-1) ** 2)] == kinds


def test_only_the_first_infinity_is_named_and_no_mask_is():
    x = torch.full((4, 4), 300.0).half()

    def step():
        lowest = torch.full_like(x, torch.finfo(x.dtype).min)
        (x.masked_fill(torch.eye(4).bool(), -torch.inf) + 1).softmax(-1), lowest - x
        x.pow(2) * x, x.exp()

    (found,) = lossy(step)
    assert found.message.startswith("pow (at test_lossy.py:")
    assert "makes the first inf or NaN, in float16" in found.message


def test_positions_that_are_made_in_bfloat16():
    (found,) = lossy(lambda: torch.arange(2048, dtype=torch.bfloat16) * 2)
    assert (found.kind, found.bits) == ("integers", 3)
