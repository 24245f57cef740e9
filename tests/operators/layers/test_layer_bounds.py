"""What the layers' bounds admit, and what they still catch."""

import itertools
import math

import pytest
import torch
import torch.nn.functional as F

import ulpcheck

DTYPES = [torch.float32, torch.float64, torch.float16, torch.bfloat16]


def normal(*shape, dtype=torch.float32):
    return torch.randn(shape, generator=torch.Generator().manual_seed(sum(shape))).to(dtype)


def pool_gradient(x, upstream, gradient, **options):
    inputs = {"input": x, "grad_output": upstream, "kernel_size": 2, **options}
    return ulpcheck.judge(f"max_pool{x.dim() - 2}d", inputs, {"grad_input": gradient})


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize(
    ("shares", "verdict"),
    [
        *[(shares, "pass") for shares in set(itertools.permutations([1, 0, 0]))],
        ((1 / 3, 1 / 3, 1 / 3), "pass"),
        ((0.7, 0, 0.3), "pass"),
        ((1, 1, 1), "fail"),
        ((0, 0, 0), "fail"),
        ((0.5, 0.25, 0.2), "fail"),
        ((2, -1, 0), "fail"),
    ],
)
def test_any_split_at_a_tie_passes_if_it_keeps_the_total(dtype, shares, verdict):
    x, upstream = torch.ones(1, 1, 3, dtype=dtype), torch.full((1, 1, 1), -1.5, dtype=dtype)
    gradient = (torch.tensor([[shares]], dtype=torch.float64) * -1.5).to(dtype)
    assert pool_gradient(x, upstream, gradient, kernel_size=3).verdict == verdict


def test_a_broken_total_is_reported_with_both_sums():
    judgement = pool_gradient(torch.ones(1, 2, 2), torch.ones(1, 2, 1), torch.tensor([[[1.0, 0], [1, 1]]]))
    assert "gradient over the maxima tied at [0, 1, 0] is 2, not 1 within" in str(judgement)
    assert "(mpmath)" in str(judgement)


def test_one_wrong_tie_shows_in_a_large_half_precision_image():
    x = (torch.arange(128 * 128.0) % 251).view(1, 1, 128, 128).bfloat16()
    x[0, 0, 0, :2] = 300
    upstream = torch.ones(1, 1, 64, 64, dtype=torch.bfloat16)
    (gradient,) = torch.autograd.grad(F.max_pool2d(x.requires_grad_(), 2), x, upstream)
    assert pool_gradient(x, upstream, gradient).verdict == "pass"
    gradient[0, 0, 0, :2] = 1
    assert pool_gradient(x, upstream, gradient).verdict == "fail"


def test_an_element_may_be_tied_in_one_window_and_win_another():
    x, upstream = torch.tensor([[[2.0, 2, 1]]]), torch.tensor([[[1.0, 10]]])
    verdicts = [
        pool_gradient(x, upstream, torch.tensor([[gradient]]), stride=1).verdict
        for gradient in ([1.0, 10, 0], [0.0, 11, 0], [1.0, 11, 0], [0.0, 10, 1])
    ]
    assert verdicts == ["pass", "pass", "fail", "fail"]


def test_padding_may_take_the_gradient_of_a_window_of_minus_infinity():
    x, upstream = (
        torch.tensor([[[-math.inf, 1, -math.inf, -math.inf, -math.inf]]]),
        torch.tensor([[[1.0, 2, 4]]]),
    )
    verdicts = [
        pool_gradient(x, upstream, torch.tensor([[gradient]]), padding=1).verdict
        for gradient in ([1.0, 2, 0, 4, 0], [0.0, 2, 0, 0, 4], [1.0, 2, 0, 0, 0])
    ]
    assert verdicts == ["pass", "pass", "fail"]


@pytest.mark.parametrize(
    ("slope", "verdict"), [(0, "pass"), (0.5, "pass"), (1, "pass"), (1.01, "fail"), (-0.01, "fail")]
)
def test_relu_may_have_any_slope_from_0_to_1_at_its_kink(slope, verdict):
    inputs = {"input": torch.tensor([-1.0, 0, 1]), "grad_output": torch.full((3,), 2.0)}
    assert (
        ulpcheck.judge("relu", inputs, {"grad_input": torch.tensor([0, 2.0 * slope, 2])}).verdict == verdict
    )


def test_an_input_gradient_may_be_one_long_sum_over_channels_and_taps():
    weight, upstream = torch.full((64, 1, 49), 0.1), torch.ones(1, 64, 1)
    total = torch.zeros(())
    for term in weight.flatten():
        total = total + term
    inputs = {
        "input": torch.ones(1, 1, 1),
        "weight": weight,
        "padding": 48,
        "grad_output": upstream.repeat(1, 1, 49),
    }
    assert abs(total.double() - weight.double().sum()) > (64 + 49) * 2**-24 * total  # beyond two short sums
    assert ulpcheck.judge("conv1d", inputs, {"grad_input": total.view(1, 1, 1)}).verdict == "pass"


def test_only_strict_forbids_storing_the_product_before_the_bias_is_added():
    x, weight, bias = (normal(*shape, dtype=torch.bfloat16) for shape in [(9, 16), (8, 16), (8,)])
    inputs, twice = (
        {"input": x, "weight": weight, "bias": bias},
        (x.float() @ weight.float().T).bfloat16() + bias,
    )
    verdicts = [
        ulpcheck.judge("linear", inputs, {"output": twice}, contract=c).verdict
        for c in ("standard", "strict")
    ]
    assert verdicts == ["pass", "fail"]


@pytest.mark.parametrize("at_padding", [math.nan, 0.0])
def test_padding_may_be_skipped_or_multiplied_by_an_infinite_gradient(at_padding):
    inputs = {"input": torch.ones(1, 1, 1), "weight": torch.ones(1, 1, 3), "padding": 1}
    gradient = torch.tensor([[[at_padding, math.inf, at_padding]]])
    judgement = ulpcheck.judge(
        "conv1d", inputs | {"grad_output": torch.full((1, 1, 1), math.inf)}, {"grad_weight": gradient}
    )
    assert judgement.verdict != "fail"


def test_a_convolution_by_fft_passes_only_where_the_contract_admits_transforms():
    x, weight = (
        each.requires_grad_() for each in (normal(2, 3, 40) * (normal(2, 1, 40) > 1), normal(4, 3, 5))
    )
    spectrum = torch.einsum("ncf,ocf->nof", torch.fft.rfft(x), torch.fft.rfft(weight, 40).conj())
    y, upstream = torch.fft.irfft(spectrum)[..., :36], torch.zeros(2, 4, 36)
    upstream[0, :, 7] = 1
    results = [y, *torch.autograd.grad(y, [x, weight], upstream)]
    inputs = {"input": x, "weight": weight, "grad_output": upstream}
    contract = ulpcheck.Contract().replace(transform_ulps=4)
    for name, result in zip(["output", "grad_input", "grad_weight"], results, strict=True):
        assert ulpcheck.judge("conv1d", inputs, {name: result}).verdict == "fail"
        assert ulpcheck.judge("conv1d", inputs, {name: result}, contract=contract).verdict == "pass"
        assert ulpcheck.judge("conv1d", inputs, {name: result + 1e-3}, contract=contract).verdict == "fail"


def tanh_gelu(x, tanh=torch.tanh):
    return 0.5 * x * (1 + tanh(math.sqrt(2 / math.pi) * (x + 0.044715 * x**3)))


def through_sigmoid(x):
    return 2 * torch.sigmoid(2 * x) - 1


def through_exp(x):
    return torch.sign(x) * (1 - 2 / (torch.exp((2 * x).abs().clamp(max=80)) + 1)) + (x == 0) * x


def swept(name, function, dtype, contract="standard", **options):
    sizes = torch.cat(
        [torch.linspace(0, 25, 2001), torch.linspace(25, 800, 400), 10 ** torch.linspace(-30, 9, 400)]
    )
    x = torch.cat([sizes, -sizes]).to(dtype).requires_grad_()
    y, upstream = function(x), normal(len(x), dtype=dtype)
    outputs = {"output": y, "grad_input": torch.autograd.grad(y, x, upstream)[0]}
    return ulpcheck.judge(name, {"input": x, "grad_output": upstream, **options}, outputs, contract=contract)


@pytest.mark.parametrize("dtype", DTYPES[:2])
@pytest.mark.parametrize(
    ("name", "function", "options"),
    [
        ("tanh", through_sigmoid, {}),
        ("tanh", through_exp, {}),
        ("gelu", lambda x: x * 0.5 * (1 + torch.erf(x / math.sqrt(2))), {}),
        ("gelu", lambda x: x * torch.special.ndtr(x), {}),
        ("gelu", tanh_gelu, {"approximate": "tanh"}),
        ("gelu", lambda x: tanh_gelu(x, through_sigmoid), {"approximate": "tanh"}),
        ("silu", lambda x: x * torch.sigmoid(x), {}),
        ("sigmoid", lambda x: F.logsigmoid(x).exp(), {}),
        ("softplus", lambda x: torch.logaddexp(x, torch.zeros_like(x)), {}),
        ("softplus", lambda x: -F.logsigmoid(-0.3 * x) / 0.3, {"beta": 0.3}),
        ("softplus", lambda x: F.softplus(x, threshold=30), {}),
    ],
)
def test_common_formulas_pass(name, function, options, dtype):
    judgement = swept(name, function, dtype, **options)
    assert judgement.verdict == "pass", str(judgement)


@pytest.mark.parametrize("dtype", DTYPES[:2])
@pytest.mark.parametrize(
    ("name", "function", "options"),
    [
        ("gelu", tanh_gelu, {}),
        ("gelu", F.gelu, {"approximate": "tanh"}),
        ("tanh", lambda x: torch.expm1(2 * x) / (torch.exp(2 * x) + 1), {}),
        ("tanh", through_sigmoid, {"contract": "strict"}),
        ("sigmoid", lambda x: 1 / (1 + torch.exp(-x)), {}),  # autograd's gradient is NaN once exp overflows
        ("softplus", lambda x: torch.exp(x).log1p(), {}),
        ("softplus", F.softplus, {"threshold": 5.0}),
        ("softplus", lambda x: F.softplus(x, threshold=10), {}),
        ("silu", lambda x: x * torch.sigmoid(x).detach(), {}),
    ],
)
def test_wrong_formulas_fail(name, function, options, dtype):
    assert swept(name, function, dtype, **options).verdict == "fail"
