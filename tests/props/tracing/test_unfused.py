"""torch's own kernels need no excuse where they only round each step. Their faults have a name."""

import inspect

import pytest
import torch
import torch.nn.functional as F

import ulpcheck
from tests.props.references.conftest import results_of
from ulpcheck.oracles.contracts import STANDARD
from ulpcheck.props import operators
from ulpcheck.props.kernel.outcome import Outcome
from ulpcheck.props.references import aten
from ulpcheck.props.verdicts.judge import judge
from ulpcheck.props.watching.calls import as_judged

SIZE = 15  # of a row, which leaves a tail to every vectorised loop
INDEX = torch.arange(SIZE).flip(0)

# x and y are normal, p and q lie between 0 and 1, and v is a normal vector.
UNFUSED = {
    "addmm": lambda x, y, v: torch.addmm(v, x, y[:SIZE], alpha=0.6, beta=0.2),
    "addr": lambda x, v: torch.addr(x[:SIZE], v, x[-1], alpha=0.6, beta=0.2),
    "outer einsum": lambda x, v: torch.einsum("ij,k->ijk", x[:2], v),
    "cross": lambda x, y: torch.linalg.cross(x.view(-1, 3), y.view(-1, 3)),
    "glu": lambda x: F.glu(x, 0),
    "logit": lambda p: p.logit(),
    "mse_loss": lambda x, y: F.mse_loss(x, y, reduction="none"),
    "huber_loss": lambda x, y: F.huber_loss(x, y, reduction="none", delta=1.3),
    "logits' target": lambda x, p: F.binary_cross_entropy_with_logits(x, p, pos_weight=x.new_full([SIZE], 3)),
    "atan2": lambda x, y: torch.atan2(x, y),
    "atanh": lambda p: p.atanh(),
    "erf": lambda x: x.erf(),
    "logaddexp": lambda x, y: torch.logaddexp(x, y),
    "logsigmoid": lambda x: F.logsigmoid(x),
    "xlogy": lambda x, p: torch.xlogy(x, p),
    "rsqrt": lambda p: torch.stack([row.rsqrt() for row in p[:8]]),
    "cube": lambda x: x**3,
    "power": lambda p, x: p**x,
    "norm": lambda x: torch.linalg.vector_norm(x, 4, 1),
    "renorm": lambda x: x.renorm(2, 0, 1.5),
    "std_mean": lambda x: torch.stack(torch.std_mean(x, 1)),
    "cumprod": lambda p: (p + 0.5).view(-1, 3).cumprod(1),
    "scattered product": lambda p, q: (p + 0.5).scatter_reduce(1, INDEX.expand(p.shape), q + 0.5, "prod"),
    "logcumsumexp": lambda x: x[:, :4].logcumsumexp(1),
    "native_layer_norm": lambda x: torch.native_layer_norm(x, [SIZE], None, None, 1e-5)[0],
}


def check(reference, inputs):
    """Its own results pass with no excuse, and each fails once it is an eighth too large."""
    inputs, outputs = results_of(reference, **inputs)
    judgement = ulpcheck.judge(reference, inputs, outputs)
    assert (judgement.verdict, judgement.excused) == ("pass", {})
    wrong = ulpcheck.judge(reference, inputs, {name: 1.125 * each for name, each in outputs.items()})
    assert {each.subject for each in wrong.problems} == set(outputs)


@pytest.mark.sampled(2)
@pytest.mark.parametrize("name", UNFUSED)
def test_a_kernel_that_rounds_each_step_is_within_its_bounds(name):
    torch.manual_seed(0)
    x, y, v = *torch.randn(2, 32, SIZE), torch.randn(SIZE)
    p, q = torch.rand(2, 32, SIZE).clamp(0.01, 0.99)
    drawn, reference = {"x": x, "y": y, "v": v, "p": p, "q": q}, UNFUSED[name]
    check(reference, {key: drawn[key].bfloat16() for key in inspect.signature(reference).parameters})


@pytest.mark.parametrize("reference", [lambda x, y: torch.logaddexp(x, y), lambda x, y: x.abs() ** y])
def test_a_step_of_a_gradient_may_overflow_float16(reference):
    torch.manual_seed(0)
    x, y = (18 * torch.rand(2, 32, SIZE) - 9).half()
    check(reference, {"x": x, "y": y})


def test_a_gradient_in_logarithms_is_within_its_bounds_in_float32():
    torch.manual_seed(0)
    check(lambda x: x.logcumsumexp(1), {"x": torch.randn(32, 5) + 1000})


@pytest.mark.thorough
def test_ctc_may_find_its_gradient_from_alpha_and_beta():
    torch.manual_seed(0)
    targets = torch.randint(1, 8, (3, 5))

    def loss(log_p):
        return F.ctc_loss(log_p, targets, (16, 16, 12), (5, 3, 4), reduction="none")

    check(loss, {"log_p": torch.randn(16, 3, 8) - 30})


def test_tied_experts_may_be_any_of_them():
    def experts(x, gate, weights):
        shares, chosen = (x @ gate).softmax(-1).topk(2, -1)
        found = torch.zeros_like(x)
        for number, weight in enumerate(weights):
            tokens, slots = torch.where(chosen == number)
            found = found.index_add(0, tokens, (x[tokens] @ weight) * shares[tokens, slots, None])
        return found

    torch.manual_seed(0)
    x, weights = torch.randn(6, 4), torch.randn(4, 4, 4)
    # All four tie in the first token, and this torch picks other ones in each order.
    x[0], gate = 0, torch.randn(4, 4)
    for order in ([0, 1, 2, 3], [3, 2, 1, 0], [2, 3, 0, 1]):

        def permuted(x, gate, weights, order=order):
            return experts(x, gate[:, order], weights[order])

        judgement = ulpcheck.judge(experts, *results_of(permuted, x=x, gate=gate, weights=weights))
        assert (judgement.problems, judgement.excused) == ([], {})

    inputs, outputs = results_of(experts, x=torch.randn(6, 4), gate=gate, weights=weights)
    outputs["grad_weights"][3] += 1
    assert ulpcheck.judge(experts, inputs, outputs).verdict == "fail"


def test_a_term_too_small_for_the_screen_needs_no_excuse():
    def added(x, index, update):
        return x.index_add(0, index, update)

    torch.manual_seed(0)
    inputs = {"x": torch.randn(2, 500) * 2e9, "index": torch.tensor([1]), "update": torch.randn(1, 500)}
    given = ulpcheck.judge(added, inputs, {"output": added(**inputs)})
    screened = judge(given.case, given.outcome, given.contract, confirm=False)
    assert (screened.problems, screened.excused) == ([], {})


def test_a_sum_in_half_precision_is_a_known_fault_and_a_negated_one_is_not():
    (fault,) = (each for each in operators.known_faults() if each.id == "scatters-sum-in-half")
    start, index = torch.zeros(4, dtype=torch.bfloat16), torch.arange(80) % 4
    terms = torch.linspace(1, 2, 80).bfloat16()
    given = {"input": start, "dim": 0, "index": index, "source": terms}
    in_half = sum(terms.view(-1, 4), start)
    case, _ = aten.case_of(aten.call_of(torch.ops.aten.index_add.default), given, [in_half])
    for got, is_known in [(in_half, True), (-in_half, False), (0 * in_half, False)]:
        judgement = judge(case, Outcome({"output": as_judged(got)}), STANDARD)
        assert [fault.explains(judgement, each) for each in judgement.problems] == [is_known]


@pytest.mark.sampled(2)
@pytest.mark.parametrize("mode", ["bilinear", "bicubic"])
def test_a_sample_has_certain_neighbours(mode):
    def sampled(image, grid):
        return F.grid_sample(image, grid, mode=mode, align_corners=False)

    torch.manual_seed(0)
    check(sampled, {"image": torch.randn(1, 2, 5, 6), "grid": 2 * torch.rand(1, 3, 4, 2) - 1})
