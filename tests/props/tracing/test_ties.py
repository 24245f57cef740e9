"""However tied maxima share their gradient, the shares add up to the whole."""

import pytest
import torch
import torch.nn.functional as F

import ulpcheck
from benchmarks.zoo.parts import normal
from ulpcheck import formula
from ulpcheck.props import operators

VALID = {
    "first": lambda tied: tied & (tied.cumsum(-1) == 1),
    "last": lambda tied: tied & (tied.cumsum(-1) == tied.sum(-1, keepdim=True)),
    "even": lambda tied: tied / tied.sum(-1, keepdim=True),
}
FAULTY = {
    "whole to each": lambda tied: tied,
    "none": lambda tied: tied & (tied.sum(-1, keepdim=True) == 1),
    "halves": lambda tied: tied / tied.sum(-1, keepdim=True).clamp(max=2) ** 2,
}

X = torch.tensor([[2.0, -2, 2, 1, 2], [1, 0.5, -1, -3, 1], [0.25, 3, 1, -2, 0.5], [2, 2, 2, 2, 2]])
W = torch.tensor([2.0, 3, 2, 4, 1])

# Each is written over `top`, the maximum along the last axis. SPELT has the formula's own spelling.
FORMULAS = {
    "amax": lambda top, x, w: top(x),
    "amin": lambda top, x, w: -top(-x.abs()),
    "weighted": lambda top, x, w: top(x * w).square(),
    "scaling": lambda top, x, w: x * w / top(x.abs())[:, None],
    "nested": lambda top, x, w: top(top(x[::3])),
    "of a product": lambda top, x, w: top(torch.cat([x, x]) @ w),
    "maximum": lambda top, x, w: top(torch.stack([x, w.expand(4, 5)], -1)).exp(),
    "pooling": lambda top, x, w: top(x.unfold(-1, 3, 1)) * w[:3],
}
SPELT = {
    "maximum": lambda top, x, w: torch.maximum(x, w).exp(),
    "pooling": lambda top, x, w: F.max_pool1d(x, 3, 1) * w[:3],
}


@pytest.fixture(autouse=True)
def _definitions_end_with_the_test(monkeypatch):
    monkeypatch.setattr(operators, "_defined", {})


def judged(spelling, kernel, x, w):
    @formula.operator(x="rows width", w="width")
    def own(x, w):
        return spelling(lambda z: z.amax(-1), x, w)

    leaves = [each.float().clone().requires_grad_() for each in (x, w)]
    y = kernel(*leaves)
    g = normal(*y.shape, dtype=x.dtype)
    found = torch.autograd.grad(y, leaves, g.float(), materialize_grads=True)
    outputs = {"grad_x": found[0].to(x.dtype), "grad_w": found[1].to(x.dtype)}
    return ulpcheck.judge(own, {"x": x, "w": w, "grad_output": g}, outputs)


def sharing(shares):
    def top(z):
        value = z.detach().amax(-1, keepdim=True)
        return value[..., 0] + ((z - z.detach()) * shares(z == value)).sum(-1)

    return top


@pytest.mark.sampled(4)
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("name", FORMULAS)
def test_every_valid_sharing_passes_and_no_other(name, dtype):
    def verdict(shares):
        def kernel(x, w):
            return FORMULAS[name](sharing(shares), x, w)

        return judged((FORMULAS | SPELT)[name], kernel, X.to(dtype), W.to(dtype)).verdict

    assert {how: verdict(shares) for how, shares in VALID.items()} == dict.fromkeys(VALID, "pass")
    assert {how: verdict(shares) for how, shares in FAULTY.items()} == dict.fromkeys(FAULTY, "fail")


def test_more_ties_than_float16_can_count():
    def result(count_in):
        top = sharing(lambda tied: tied / tied.sum(-1, keepdim=True).to(count_in).float())
        x = torch.ones(1, 66_000, dtype=torch.float16)
        return judged(FORMULAS["amax"], lambda x, w: top(x), x, x[0])

    assert result(torch.float32).verdict == "pass"
    assert "over the maxima tied at [0, 0] is 0, not 1 within" in str(result(torch.float16))


def test_one_wrong_row_is_not_lost_among_many():
    def shares(tied):
        return torch.where(torch.arange(500)[:, None] == 321, tied, VALID["even"](tied))

    x = torch.ones(500, 2, dtype=torch.bfloat16)
    assert "tied at [321, 0] is 2, not 1" in str(
        judged(FORMULAS["amax"], lambda x, w: sharing(shares)(x), x, x[0])
    )


@pytest.mark.parametrize(
    "function",
    [
        lambda x, w: x.clamp(w, w + 0 * x),  # torch gives neither of two equal limits a gradient
        lambda x, w: torch.maximum(x - 2, 0.1 * (x - 2)) * w,
        lambda x, w: (x - 2).relu().amax(-1) + w[0],
        lambda x, w: (x - x.amax(-1, keepdim=True)).exp().sum(-1).log() + x.amax(-1) + w[0],
    ],
)
def test_nothing_is_asked_of_a_sum_that_depends_on_the_sharing(function):
    assert judged(lambda top, x, w: function(x, w), function, X, W).problems == []
