"""A kernel may have another order of operations than its reference, and still may not be wrong."""

import tracemalloc

import pytest
import torch
import torch.nn.functional as F

import ulpcheck
from benchmarks.gate.pairs import PAIRS
from benchmarks.gate.wrong_copies import with_wrong_gradient, with_wrong_result
from tests.helpers import OWN_ORDER, TO_THE_FIRST_FAILURE, UNEXPLAINED, verify
from tests.props.references.conftest import fails, passes, results_of
from ulpcheck import Contract
from ulpcheck.props import references
from ulpcheck.props.references.binding import for_judging
from ulpcheck.props.verdicts.another_order import allowances
from ulpcheck.runs.jobs import jobs
from ulpcheck.tools.judge import given

BF16 = torch.bfloat16


def caught(reference, kernel, *example, **keywords):
    return str(fails(reference, kernel, *example, budget=TO_THE_FIRST_FAILURE, **keywords))


@pytest.mark.sampled(5)
@pytest.mark.parametrize("name", ["flash2", "scale_in_q", "fused_adamw", "parallel_scan", "ring_alibi"])
def test_a_pair_passes_only_in_another_order_and_its_wrong_copy_fails(name):
    problem = PAIRS[name].problem()
    reference, kernel, example = problem.reference, problem.kernel, problem.example
    passes(reference, kernel, *example)
    caught(reference, kernel, *example, contract=OWN_ORDER)
    make_wrong = with_wrong_gradient if PAIRS[name].has_backward else with_wrong_result
    caught(reference, make_wrong(kernel), *example)


def recurrence(x, log_decay):
    state, states = torch.zeros_like(x[:, 0]), []
    for step in range(x.shape[1]):
        state = state * log_decay[:, step].exp() + x[:, step]
        states.append(state)
    return torch.stack(states, 1)


def all_pairs(x, log_decay):
    total = log_decay.cumsum(1)
    is_later = torch.ones(x.shape[1], x.shape[1], dtype=torch.bool).triu(1)[..., None]
    return ((total[:, :, None] - total[:, None]).masked_fill(is_later, -torch.inf).exp() * x[:, None]).sum(2)


def of_a_recurrence():
    return torch.randn(2, 6, 4), F.logsigmoid(torch.randn(2, 6, 4))


def test_the_first_gates_gradient_need_not_be_exactly_zero():
    x, log_decay = of_a_recurrence()
    inputs, outputs = results_of(all_pairs, x=x, log_decay=log_decay)
    assert outputs["grad_log_decay"][:, 0].any()
    assert ulpcheck.judge(recurrence, inputs, outputs, contract=OWN_ORDER).verdict == "fail"
    judgement = ulpcheck.judge(recurrence, inputs, outputs)
    assert judgement
    assert "another order of operations is admitted, which leaves a resolution of" in str(judgement)
    outputs["grad_log_decay"][:, 0] = 1e-3
    assert ulpcheck.judge(recurrence, inputs, outputs).verdict == "fail"


@pytest.mark.thorough
def test_a_recurrence_is_drawn_where_it_is_stable():
    run = passes(recurrence, all_pairs, *of_a_recurrence())
    assert any("explodes, so log_decay is at most 0" in note for note in run.notes)


@pytest.mark.parametrize(
    ("reference", "scans"),
    [
        (recurrence, {"x": 1, "log_decay": 1, "output": 1}),
        (lambda x, y: (x * y).flip(2).cumsum(2).flip(2), {"x": 2, "y": 2, "output": 2}),
        (lambda x, y: torch.stack([(x[:, at] * y[:, at]).exp() for at in range(x.shape[1])], 1), {}),
        (lambda x, y: (x @ y.mT).softmax(-1), {}),
    ],
)
def test_only_a_scan_has_an_axis_of_time(reference, scans):
    (job,) = jobs(references.find(reference), example=of_a_recurrence())
    assert job.space.operator.call.scans == scans


@pytest.mark.parametrize("dtype", [torch.float32, BF16])
def test_an_error_of_twice_the_stated_resolution_fails(dtype):
    def reference(x, weight):
        return F.silu(x @ weight)

    inputs = {"x": torch.randn(32, 48).to(dtype), "weight": (torch.randn(48, 64) / 7).to(dtype)}
    exact = reference(inputs["x"].double(), inputs["weight"].double())
    resolution = ulpcheck.judge(reference, inputs, {"output": exact.to(dtype)}).resolution
    assert resolution < 0.02
    assert (
        ulpcheck.judge(reference, inputs, {"output": (exact * (1 + 2 * resolution)).to(dtype)}).verdict
        == "fail"
    )


# Faults that must stay visible


def spelt_softmax(x):
    weights = (x - x.amax(-1, keepdim=True)).exp()
    return weights / weights.sum(-1, keepdim=True)


class Floored(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        ctx.save_for_backward(y := x.softmax(-1))
        return y

    @staticmethod
    def backward(ctx, upstream):
        y = ctx.saved_tensors[0].clamp_min(1e-9)
        return y * (upstream - (upstream * y).sum(-1, keepdim=True))


@pytest.mark.sampled(2)
@pytest.mark.parametrize("dtype", [torch.float32, BF16])
@pytest.mark.parametrize("reference", [lambda x: x.softmax(-1), spelt_softmax], ids=["call", "spelt"])
def test_a_softmax_keeps_its_small_elements(reference, dtype):
    def flushed(x):
        y = x.softmax(-1)
        return torch.where(y < 1e-9, 0, y)

    x = torch.randn(4, 16).to(dtype)
    assert "output is wrong" in caught(reference, flushed, x, backward=False)
    assert "grad_x is wrong" in caught(reference, lambda x: Floored.apply(x), x)


def test_a_tanh_that_overflows_fails():
    caught(torch.tanh, lambda x: ((2 * x).exp() - 1) / ((2 * x).exp() + 1), torch.randn(4, 16).to(BF16))

    def right_near_zero(x):
        return torch.where(x < 45, x.tanh(), torch.nan)

    assert "got nan" in caught(torch.tanh, right_near_zero, torch.randn(4, 16), backward=False)


def test_a_copy_is_no_relu_though_the_example_is_positive():
    caught(torch.relu, torch.clone, torch.rand(4, 16))


def test_a_variance_in_one_pass_fails():
    problem = PAIRS["layer_norm_squares"].problem()
    caught(problem.reference, problem.kernel, *problem.example)


def test_float16_operands_fail_in_float32():
    def narrowed(a, b):
        return a.half().float() @ b.half().float()

    example = torch.randn(8, 64), torch.randn(64, 16)
    caught(torch.matmul, narrowed, *example)


def test_rotary_angles_in_bfloat16_fail():
    def rotated(x, dtype=torch.float32):
        frequencies = 10000 ** -(torch.arange(4) / 4)
        angles = (torch.arange(len(x))[:, None].float() @ frequencies[None]).to(dtype)
        cos, sin, (first, second) = angles.cos().float(), angles.sin().float(), x.float().split(4, -1)
        return torch.cat([first * cos - second * sin, second * cos + first * sin], -1).to(x.dtype)

    x = torch.randn(12, 8).to(BF16)
    caught(lambda x: rotated(x), lambda x: rotated(x, BF16), x, shape=(None, 8))


@pytest.mark.sampled(2)
@pytest.mark.parametrize("dtype", [torch.float32, BF16])
@pytest.mark.parametrize("reference", [lambda x: x @ x.new_ones(x.shape[1], 3), lambda x: x.cumsum(1)])
def test_a_small_row_is_no_neighbour_of_a_large_one(reference, dtype):
    def kernel(x):
        sizes = x.abs().amax(1, keepdim=True)
        return torch.where(sizes < 1e-3 * sizes.max(), 0, reference(x))

    caught(reference, kernel, torch.randn(4, 16).to(dtype), backward=False)


def test_a_scalar_may_be_computed_in_float32_but_a_small_decay_may_not_be_dropped():
    def reference(p, g):
        return p * (1 - 1e-5), (1 - 0.999) * g

    def kernel(p, g):
        return p * (1 - 1e-5), (1 - torch.tensor(0.999)) * g

    example = torch.randn(4, 16), torch.randn(4, 16)
    passes(reference, kernel, *example)
    caught(reference, lambda p, g: (p * 1, kernel(p, g)[1]), *example)
    caught(lambda p, g: 0.001 * g + 0 * p, lambda p, g: kernel(p, g)[1] + 0 * p, *example)


@pytest.mark.sampled(4)
@pytest.mark.parametrize("upper", [False, True])
@pytest.mark.parametrize(("left", "unit"), [(True, True), (False, False)])
def test_a_triangular_system_is_solved(upper, left, unit):
    def reference(a, b):
        matrix = a.tanh() / 2 + 2 * torch.eye(len(a))
        return torch.linalg.solve_triangular(matrix, b, upper=upper, left=left, unitriangular=unit)

    inputs, outputs = results_of(reference, a=torch.randn(5, 5), b=torch.randn(2, 5, 5))
    assert ulpcheck.judge(reference, inputs, outputs)
    assert not ulpcheck.judge(reference, inputs, outputs | {"grad_a": outputs["grad_a"] * 1.001})


def test_a_token_of_a_recurrence_replays_with_its_axis_of_time():
    with pytest.raises(ulpcheck.Failure) as raised:
        verify(recurrence, with_wrong_gradient(all_pairs), UNEXPLAINED, example=of_a_recurrence())
    assert ulpcheck.replay(raised.value.token, all_pairs, operator=recurrence)


@pytest.mark.usefixtures("small_tiles")
def test_a_large_result_takes_one_float64_array_for_its_neighbours():
    def gated(x):
        return x * x.sigmoid()

    x = torch.randn(2048, 1024, generator=torch.Generator().manual_seed(0)).to(BF16)
    case, _ = given(*for_judging(references.find(gated), {"x": x}, {"output": gated(x)}))
    formulas = case.expected(Contract())
    tracemalloc.start()
    try:
        (extra,) = allowances(case, formulas).values()
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert extra.shape == x.shape
    assert extra.min() > 0
    assert peak < 1.5 * extra.nbytes


@pytest.mark.parametrize(("subnormals", "is_wrong"), [(0, False), (6, True)])
def test_other_steps_may_underflow_in_float16(subnormals, is_wrong):
    """The exact gradient is 1.5 of the least subnormal. flag-gems halves a product first, and gets 0."""
    values = {"x": 2.146, "y": -0.0002475, "grad_output": -0.0003479}
    inputs = {name: torch.full((1, 32), x).half() for name, x in values.items()}
    outputs = {"grad_x": torch.full((1, 32), subnormals * 2.0**-24).half()}
    assert (ulpcheck.judge(lambda x, y: F.gelu(x) * y, inputs, outputs).verdict == "fail") == is_wrong


@pytest.mark.parametrize(("roundings", "verdict"), [(4, "pass"), (256, "fail")])
def test_a_gates_gradient_may_be_a_difference_of_its_own_terms(roundings, verdict):
    """fla finds it as q * grad_q - k * grad_k. The output is no guide to their size where q . k cancels."""

    def gated_attention(q, k, v, g):
        state, outputs = 0, []
        for t in range(q.shape[1]):
            state = state * g[:, t, :, None].exp() + k[:, t, :, None] * v[:, t, None]
            outputs.append((q[:, t, :, None] * state).sum(1))
        return torch.stack(outputs, 1)

    q, k, v = torch.ones(1, 3, 32), torch.tensor([1.0, -1]).repeat(1, 3, 16), torch.ones(1, 3, 4)
    q[..., 0] += 2**-5
    inputs, outputs = results_of(gated_attention, q=q, k=k, v=v, g=torch.full((1, 3, 32), -6.0))
    outputs["grad_g"] += roundings * 2.0**-24 * q * outputs["grad_q"]
    assert ulpcheck.judge(gated_attention, inputs, outputs).verdict == verdict


@pytest.mark.parametrize(("leak", "verdict"), [(2.0**-24, "pass"), (2.0**-16, "fail")])
def test_an_fft_may_leak_into_a_parameters_gradient_that_is_zero(leak, verdict):
    """The upstream gradient ends before the input begins, so no two terms meet."""

    def filtered(x, gain):
        return (x * gain).cumsum(1)

    x = torch.tensor([[0.0, 0, 1, -2]])
    assert (
        ulpcheck.judge(
            filtered,
            {"x": x, "gain": torch.ones(1), "grad_output": x.flip(1)},
            {"grad_gain": torch.tensor([leak]), "output": x.cumsum(1)},
        ).verdict
        == verdict
    )


@pytest.mark.parametrize(
    ("off", "contract", "verdict"), [(0, "standard", "pass"), (0, OWN_ORDER, "fail"), (4, "standard", "fail")]
)
def test_a_coordinate_may_be_shifted_before_it_is_scaled(off, contract, verdict):
    """Its fraction magnifies each rounding. `off` is in units of its last place."""

    def reference(x):
        return (x * 512.5 + 512.0) - 512

    x = torch.linspace(0.0001, 0.002, 500)
    fraction = ((x + 1) * 512.5 - 0.5 + off * 2.0**-14) - 512
    assert ulpcheck.judge(reference, {"x": x}, {"output": fraction}, contract=contract).verdict == verdict
