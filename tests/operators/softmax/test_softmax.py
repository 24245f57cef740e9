"""The softmax oracles: right values, bounds that admit correct kernels, and bounds that still see faults."""

import numpy as np
import pytest
import torch

import ulpcheck
from benchmarks.zoo import CORRECT
from tests.helpers import TO_THE_FIRST_FAILURE, bounded, onnx_cases, quick_first, verify
from ulpcheck.oracles import softmax as oracle
from ulpcheck.oracles.engine.numbers import MP, MPMATH
from ulpcheck.oracles.gradients import gradients
from ulpcheck.props.search.budget import Budget

NAMES = {"softmax": "Softmax", "log_softmax": "LogSoftmax"}


def seeded(seed=0):
    return torch.Generator().manual_seed(seed)


def judged(name, x, y, **keywords):
    return ulpcheck.judge(name, {"input": x}, {"output": y}, **keywords)


@pytest.mark.parametrize("name", NAMES)
def test_onnxs_own_cases(name):
    cases = onnx_cases(NAMES[name])
    assert len(cases) >= 7
    for attributes, (x,), (y,) in cases:
        inputs = {"input": x, "dim": attributes.get("axis", -1)}
        assert ulpcheck.judge(name, inputs, {"output": y}, contract="strict").verdict == (
            "pass" if x.size else "inconclusive"
        )


@pytest.mark.parametrize("name", NAMES)
@pytest.mark.parametrize("dim", [0, 1])
def test_the_gradient_is_mpmaths_numerical_derivative(name, dim):
    x, dy = np.random.default_rng(0).normal(size=(2, 3, 4)) * 3

    def loss(index, value):
        logits = MPMATH.lift(x)
        logits[index] = value
        weights = MPMATH.apply("exp", logits)
        y = weights / weights.sum(dim, keepdims=True)
        return ((y if name == "softmax" else MPMATH.apply("log", y)) * dy).sum()

    logits = bounded(x)
    (gradient,) = gradients([(getattr(oracle, name)(logits, dim), bounded(dy))], [logits])
    for index, value in np.ndenumerate(gradient.evaluate(MPMATH).value):
        assert abs(value - MP.diff(lambda at, index=index: loss(index, at), x[index])) < 1e-40


def test_the_right_values_of_torchs_faults():
    x = torch.tensor([0, -6], dtype=torch.bfloat16)
    worst = judged("log_softmax", x, x).scores["output"].worst
    assert (worst.position, worst.oracle) == ((0,), "mpmath")
    assert worst.exact == pytest.approx(-0.00247569, abs=1e-8)
    equal = oracle.log_softmax(bounded(np.zeros(65520, np.float16))).evaluate().value
    assert equal == pytest.approx(-np.log(65520))


@pytest.mark.parametrize("dtype", [torch.float16, pytest.param(torch.float32, marks=pytest.mark.thorough)])
def test_all_zeros_fail_for_a_long_row_of_near_equal_logits(dtype):
    x = (torch.randn(110_000, generator=seeded()) / 100).to(dtype)
    torch.testing.assert_close(torch.zeros_like(x), x.softmax(0))  # the usual check is blind to it
    assert judged("softmax", x, torch.zeros_like(x)).verdict == "fail"
    assert judged("softmax", x, x.softmax(0)).verdict == "pass"


def test_a_log_gradient_that_sums_dy_times_y_fails():
    def kernel(dy, y):
        return dy - y.exp() * (dy * y).sum(-1, keepdim=True)

    with pytest.raises(ulpcheck.Failure, match="output is wrong"):
        ulpcheck.verify("log_softmax_backward", kernel)


@pytest.mark.parametrize("width", [32_768, pytest.param(4_194_304, marks=pytest.mark.thorough)])
def test_cancelling_inputs_pass_in_two_orders_of_summation(width):
    """onnxruntime's flaky test: Y and dY uniform in [-10, 10)."""
    y, dy = np.random.default_rng(0).uniform(-10, 10, (2, 8, width)).astype(np.float32)
    totals = [np.add.accumulate(y * dy, 1)[:, -1:], (y * dy).sum(1, keepdims=True)]
    assert (totals[0] != totals[1]).any()
    for total, contract in zip(totals, ["standard", "strict"], strict=True):
        judgement = ulpcheck.judge(
            "softmax_backward",
            {"grad_output": dy, "output": y},
            {"output": y * (dy - total)},
            contract=contract,
        )
        assert judgement.verdict == ("pass" if width < 10**6 or contract == "strict" else "inconclusive")


def test_strict_is_nearly_attained_on_short_rows():
    x = torch.randn(20_000, 2, generator=seeded()) * 20
    assert (
        0.3
        < judged("softmax", x, CORRECT["softmax_pairwise"].kernel(x, dim=-1), contract="strict").ratio
        <= 1
    )


def test_only_strict_asks_for_shift_invariance():
    x = torch.randn(50, 5, generator=seeded()) + 5000
    y = (x - x.logsumexp(-1, keepdim=True)).exp()
    assert [judged("softmax", x, y, contract=each).verdict for each in ("strict", "standard")] == [
        "fail",
        "pass",
    ]


@pytest.mark.thorough
def test_a_log_gradient_may_go_through_base_two():
    x, dy = torch.randn(2, 1, 32_000, generator=seeded())
    x = (4 * x).requires_grad_()
    (dx,) = torch.autograd.grad(CORRECT["log_softmax_base_two"].kernel(x), x, dy)
    arguments = "log_softmax", {"input": x, "grad_output": dy}, {"grad_input": dx}
    assert ulpcheck.judge(*arguments).verdict == "pass"
    assert ulpcheck.judge(*arguments, contract=ulpcheck.Contract(shift_sensitive=False)).verdict == "fail"


def test_a_running_logsumexp_rounds_once_for_each_block():
    x = torch.randn(20, 8192, generator=seeded()) + 30_000
    y = CORRECT["logsumexp_joined"].kernel(x)
    assert judged("logsumexp", x, y).verdict == "pass"
    assert judged("logsumexp", x, y, contract=ulpcheck.Contract(online=False)).verdict == "fail"


def test_joins_cost_nothing_where_one_logit_carries_the_row():
    x = np.zeros(8192, np.float32)
    x[-1] = 30_000
    assert oracle.softmax(bounded(x)).evaluate().error[-1] < 7 * 30_000 * 2.0**-24


def test_only_loose_admits_half_precision_intermediates():
    x = torch.randn(50, 9, generator=seeded()).bfloat16()
    weights = (x - x.amax(-1, keepdim=True)).exp()
    y = weights / weights.sum(-1, keepdim=True)
    assert [judged("softmax", x, y, contract=each).verdict for each in ("standard", "loose")] == [
        "fail",
        "pass",
    ]


def through_max(x):
    weights = (x - x.max(-1, keepdim=True).values).exp()
    return weights / weights.sum(-1, keepdim=True)


def through_running_max(x):
    top, total = x[..., :1].clamp(min=-3e38), 0
    for block in x.split(max(x.shape[-1] // 5, 1), -1):
        new = torch.maximum(top, block.amax(-1, keepdim=True))
        top, total = new, total * (top - new).exp() + (block - new).exp().sum(-1, keepdim=True)
    return (x - top).exp() / total


def through_block_maxima(x):
    blocks = x.split(max(x.shape[-1] // 5, 1), -1)
    tops = [block.amax(-1, keepdim=True).clamp(min=-3e38) for block in blocks]
    top = torch.cat(tops, -1).amax(-1, keepdim=True)
    weights = torch.cat(
        [(block - own).exp() * (own - top).exp() for block, own in zip(blocks, tops, strict=True)], -1
    )
    return weights / weights.sum(-1, keepdim=True)


@pytest.mark.parametrize(
    ("kernel", "contract"),
    quick_first(
        [(through_max, "strict"), (through_running_max, "standard"), (through_block_maxima, "standard")], 2
    ),
)
def test_autograd_through_the_shift_passes(kernel, contract, examples):
    budget = Budget(examples, is_brief=examples < 100)
    assert verify("softmax", kernel, budget, contract=contract).ratio <= 1


def test_the_gradient_of_a_sum_checks_nothing():
    x = torch.randn(4, 50, generator=seeded())
    inputs = {"grad_output": torch.ones_like(x), "output": x.softmax(-1)}
    assert (
        ulpcheck.judge("softmax_backward", inputs, {"output": torch.zeros_like(x)}).verdict == "inconclusive"
    )


@pytest.mark.parametrize(("convention", "right", "wrong"), [("nan", np.nan, 0), ("zero", 0, np.nan)])
def test_a_fully_masked_row_follows_the_stated_convention(convention, right, wrong):
    inputs = {"input": np.float32([[-np.inf, -np.inf], [0, -np.inf]]), "masked_rows": convention}
    for fill, verdict in ((right, "pass"), (wrong, "fail")):
        assert (
            ulpcheck.judge("softmax", inputs, {"output": np.float32([[fill, fill], [1, 0]])}).verdict
            == verdict
        )


def test_fully_masked_rows_are_drawn_once_a_convention_is_stated():
    with pytest.raises(ulpcheck.Failure, match="got nan, exact 0"):
        verify("softmax", lambda x: x.softmax(-1), TO_THE_FIRST_FAILURE, fixed={"masked_rows": "zero"})


def test_a_gradient_may_overflow_in_the_sum_that_comes_before_normalising():
    x, upstream = torch.ones(2, requires_grad=True), torch.tensor([1.3e38, 2.9e38])
    (gradient,) = torch.autograd.grad((x - 1).exp() * (x - 1).exp().sum().reciprocal(), x, upstream)
    assert not gradient.isfinite().any()

    def verdict(scale):
        inputs = {"input": x, "grad_output": upstream * scale}
        return ulpcheck.judge("softmax", inputs, {"grad_input": gradient}).verdict

    assert (verdict(1), verdict(0.5)) == ("inconclusive", "fail")
