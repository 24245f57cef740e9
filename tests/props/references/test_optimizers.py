"""Two optimisers as the reference and the kernel."""

from contextlib import nullcontext
from functools import partial

import pytest
import torch
from torch.optim import SGD, AdamW, Optimizer

import ulpcheck
from tests.helpers import verify
from ulpcheck.props import references
from ulpcheck.props.search.budget import Budget
from ulpcheck.runs.jobs import jobs

pytestmark = pytest.mark.filterwarnings("ignore::ulpcheck.UncheckedWarning")
needs_muon = pytest.mark.skipif(not hasattr(torch.optim, "Muon"), reason="this torch has no Muon")
FEW = Budget(examples=0, work=1e6, is_brief=True, explains=False)
MOMENTUM = partial(SGD, lr=0.01, momentum=0.9, weight_decay=0.1)


def weights(*shapes, dtype=torch.float32):
    torch.manual_seed(0)
    return [torch.nn.Parameter(torch.randn(each, dtype=dtype) / 16) for each in shapes]


class PlainMuon(Optimizer):
    """Its momentum is a sum, where torch's is a mean, and has another name."""

    def __init__(self, params, lr=1e-3, weight_decay=0.1, momentum=0.95):
        super().__init__(params, {"lr": lr, "weight_decay": weight_decay, "momentum": momentum})

    @torch.no_grad()
    def step(self):
        for group in self.param_groups:
            lr, momentum = group["lr"], group["momentum"]
            for p in group["params"]:
                velocity = self.state[p].setdefault("velocity", torch.zeros_like(p))
                velocity.mul_(momentum).add_(p.grad)
                x = ((1 - momentum) * (p.grad + momentum * velocity)).bfloat16()
                rows, columns = p.shape
                x = x.T if rows > columns else x
                x = x / x.norm().clamp(min=1e-7)
                for _ in range(5):
                    gram = x @ x.T
                    x = 3.4445 * x + (-4.775 * gram + 2.0315 * gram @ gram) @ x
                x = x.T if rows > columns else x
                p.mul_(1 - lr * group["weight_decay"])
                p.add_(x, alpha=-lr * max(1, rows / columns) ** 0.5)


class WithMasters(SGD):
    def __init__(self, params, **settings):
        self.weights = list(params)
        super().__init__([each.detach().double() for each in self.weights], **settings)

    def step(self):
        masters = self.param_groups[0]["params"]
        for master, weight in zip(masters, self.weights, strict=True):
            master.grad = weight.grad.double()
        super().step()
        for master, weight in zip(masters, self.weights, strict=True):
            weight.detach().copy_(master)


def test_a_fault_in_a_later_step_is_named_and_replays():
    params = weights((5,))
    before = params[0].detach().clone()

    def dampened(params):
        return MOMENTUM(params, dampening=0.001)

    with pytest.raises(
        ulpcheck.Failure, match=r"step2\.params\.0.* wrong; step1\.params\.0.* within"
    ) as caught:
        verify(MOMENTUM, dampened, FEW, example=params, shape="example")
    for record in (caught.value.token, caught.value.path):
        assert ulpcheck.replay(record, dampened, operator=MOMENTUM).verdict == "fail"
        assert ulpcheck.replay(record, partial(MOMENTUM, foreach=True), operator=MOMENTUM).verdict == "pass"
    assert torch.equal(params[0], before)
    assert params[0].grad is None


def test_an_update_that_the_weights_rounding_would_hide_is_judged():
    params = [torch.ones(64, dtype=torch.bfloat16)]
    with pytest.raises(ulpcheck.Failure):
        verify(partial(SGD, lr=1e-3), partial(SGD, lr=1.2e-3), FEW, example=params, shape="example")


@pytest.mark.thorough
def test_an_optimizer_with_master_weights_goes_on_from_its_own():
    kernel = partial(WithMasters, lr=0.01, momentum=0.9, weight_decay=0.1)
    assert verify(lambda params: MOMENTUM(params), kernel, FEW, example=iter(weights((5,))), shape="example")


def test_parameters_that_come_from_a_generator_serve_every_dtype():
    planned = jobs(
        references.find(SGD), SGD, example=iter(weights((2,))), dtype=["half", "float"], is_alone=True
    )
    assert [job.dtype for job in planned] == ["float16", "float32"]


def test_misuse_is_named():
    with pytest.raises(TypeError, match="a list of floating-point parameters"):
        ulpcheck.verify(AdamW, AdamW, example=[{"params": weights((2,))}])
    with pytest.raises(TypeError, match="since the reference is an optimiser"):
        verify(SGD, lambda params: params, FEW, example=weights((2,)), shape="example")


@pytest.mark.thorough
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
@pytest.mark.parametrize("form", ["foreach", "fused"])
@pytest.mark.parametrize("make", [AdamW, MOMENTUM], ids=["AdamW", "SGD"])
def test_torchs_other_forms_pass_against_its_loop(make, form, dtype):
    kernel, params = partial(make, **{form: True}), weights((4, 6), (7,), dtype=dtype)
    # On some CPUs torch 2.13's fused SGD leaves half-precision weights as they were, but for a tail.
    weight = torch.nn.Parameter(torch.zeros(64, dtype=dtype))
    weight.grad = torch.ones_like(weight)
    kernel([weight]).step()
    with nullcontext() if weight.all() else pytest.raises(ulpcheck.Failure, match="step1"):
        verify(make, kernel, example=params)


@pytest.mark.thorough
@pytest.mark.parametrize(
    "fault", [{"betas": (0.9, 0.99)}, {"eps": 1e-7}, {"weight_decay": 0}, {"amsgrad": True}], ids=str
)
def test_adamw_with_another_setting_fails(fault):
    with pytest.raises(ulpcheck.Failure):
        verify(AdamW, partial(AdamW, **fault), Budget(explains=False), example=weights((4, 6)))


@needs_muon
@pytest.mark.thorough
def test_torchs_muon_passes_against_a_plain_one():
    assert ulpcheck.verify(PlainMuon, torch.optim.Muon, example=weights((16, 32)))


@needs_muon
@pytest.mark.thorough
def test_torchs_muon_without_nesterov_fails_after_the_first_step():
    with pytest.raises(ulpcheck.Failure, match=r"step[23]\.params\.0.* wrong.*step1.params.0 is within"):
        ulpcheck.verify(PlainMuon, partial(torch.optim.Muon, nesterov=False), example=weights((16, 32)))
