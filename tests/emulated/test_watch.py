"""`watch` on the emulated device: its thread for backward, its autocast, and the calls that only CUDA has."""

from concurrent.futures import ThreadPoolExecutor
from contextlib import nullcontext

import pytest
import torch
from torch import nn
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils.checkpoint import checkpoint

import ulpcheck
from tests.cuda_stand_in.device import capturing
from tests.helpers import quick_first
from tests.watch.models import Norm, plain_norm

aten = torch.ops.aten
pytestmark = pytest.mark.filterwarnings("ignore::ulpcheck.UncheckedWarning")


@pytest.fixture(autouse=True)
def _seeded():
    torch.manual_seed(0)


def randn(*shape, dtype=torch.float32):
    return torch.randn(shape, device="cuda", dtype=dtype)


def is_wholly_right(report):
    return (report.verdict, report.runs[0].unjudged, report.lossy) == ("pass", [], [])


class Faulty(TorchDispatchMode):
    """A library in which one call's first result is changed."""

    def __init__(self, name, change=lambda x: x.mul_(1.05)):
        super().__init__()
        self.name, self.change = name, change

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        result = function(*args, **kwargs or {})
        if function.overloadpacket.__name__ == self.name:
            made = args[0] if result is None else result
            self.change(made if torch.is_tensor(made) else made[0])
        return result


def assert_is_judged(step, *names):
    """All its calls pass, and a fault in each of those named is found."""
    with ulpcheck.watch() as report:
        step()
    assert is_wholly_right(report), str(report)
    for name in names:
        with Faulty(name), ulpcheck.watch() as report:
            step()
        assert [f": {name} (at" in each.message for each in report.failures] == [True], str(report)


def test_a_wrong_gradient_is_found_though_its_hook_holds_the_devices_thread():
    model = nn.Sequential(Norm(16), Norm(16, 1.01)).cuda()
    with ulpcheck.watch(model, {Norm: plain_norm}) as report:
        model(randn(8, 16).requires_grad_()).sin().sum().backward()
    assert [each.message.partition(":")[0] for each in report.failures] == ["1, backward"]


class Angles(nn.Module):
    def __init__(self, is_careful):
        super().__init__()
        self.is_careful = is_careful
        self.register_buffer("frequencies", 1e-4 ** torch.linspace(0, 1, 16)[None])

    def forward(self, positions):
        with torch.autocast("cuda", torch.bfloat16, enabled=not self.is_careful):
            return (positions @ self.frequencies).float().cos()


def plain_angles(module, positions):
    with torch.autocast("cuda", enabled=False):
        return (positions @ module.frequencies).cos()


@pytest.mark.parametrize(("is_careful", "verdict"), [(True, "pass"), (False, "fail")])
def test_a_reference_that_turns_autocast_off_means_it(is_careful, verdict):
    module, positions = Angles(is_careful).cuda(), torch.arange(64.0, device="cuda")[:, None]
    with ulpcheck.watch(module, {Angles: plain_angles}) as report, torch.autocast("cuda", torch.bfloat16):
        module(positions)
    assert report.verdict == verdict, str(report)


@pytest.mark.parametrize("is_reentrant", quick_first([True, False]))
def test_checkpointing_hides_no_backward_call_and_moves_none(is_reentrant):
    blocks = nn.ModuleList(nn.Sequential(Norm(8), nn.Tanh(), nn.Linear(8, 8)) for _ in range(3))

    def calls_in_backward(device):
        x = torch.randn(4, 8, device=device, requires_grad=True)
        blocks.to(device).zero_grad()

        def step(x=x):
            with ulpcheck.watch(blocks, {Norm: plain_norm}) as report:
                for block in blocks:
                    x = checkpoint(block, x, use_reentrant=is_reentrant).sin()
                x.sum().backward()
            return report

        # A new thread numbers its nodes from 0, as the device's may.
        report = ThreadPoolExecutor(1).submit(step).result()
        assert report, str(report)
        return {each.module: each.calls for each in report.runs[0].errors if each.direction == "backward"}

    assert calls_in_backward("cuda:1" if is_reentrant else "cuda:0") == calls_in_backward("cpu")


def test_a_copy_to_the_host_is_judged_once_it_has_landed():
    x = randn(40, 8)

    def step():
        x.to("cpu", non_blocking=True)
        torch.empty(40, 8).copy_(x, non_blocking=True)

    assert_is_judged(step)


def test_nothing_is_read_during_the_capture_of_a_graph():
    model, x = nn.Sequential(nn.Tanh(), Norm(8)).cuda(), randn(4, 8).requires_grad_()
    with ulpcheck.watch(model, {Norm: plain_norm}) as report:
        earlier = model(x).sum()
        with capturing():
            (model(x).sum() + earlier).backward()
    assert report.verdict == "inconclusive"
    assert {"capture of a CUDA graph" in each.reason for each in report.runs[0].unjudged} == {True}


BACKENDS = {
    "flash": lambda q, k, v, *rest: aten._scaled_dot_product_flash_attention(q, k, v, *rest),
    "efficient": lambda q, k, v, *rest: aten._scaled_dot_product_efficient_attention(
        q, k, v, None, True, *rest
    ),
    "cudnn": lambda q, k, v, *rest: aten._scaled_dot_product_cudnn_attention(q, k, v, None, True, *rest),
}


@pytest.mark.parametrize("p", [0.0, 0.2])
@pytest.mark.parametrize(
    ("backend", "queries", "keys"),
    quick_first([("flash", 20, 33), ("efficient", 20, 33), ("flash", 33, 20), ("cudnn", 20, 33)]),
)
def test_causal_attention_is_judged_by_each_backends_own_corner_and_dropout(backend, queries, keys, p):
    q, k, v = (randn(2, 2, n, 16, dtype=torch.float16).requires_grad_() for n in (queries, keys, keys))
    upstream, name = torch.randn_like(q), f"_scaled_dot_product_{backend}_attention"

    def step():
        torch.autograd.grad(BACKENDS[backend](q, k, v, p, True)[0], [q, k, v], upstream)

    assert_is_judged(step, name, f"{name}_backward")


def test_finding_a_dropout_mask_changes_no_random_number():
    q, states = randn(1, 2, 8, 8, dtype=torch.float16), []
    for watching in (nullcontext(), ulpcheck.watch()):
        torch.manual_seed(0)
        with watching:
            states.append([BACKENDS["flash"](q, q, q, 0.5)[0].tolist(), torch.rand(3).tolist()])
    assert states[0] == states[1]


def test_the_padding_of_a_logsumexp_hides_no_overflow():
    q = randn(1, 2, 5, 8, dtype=torch.float16)
    with ulpcheck.watch() as report:
        BACKENDS["efficient"](q, q, q)[0] * 1e9
    assert [(each.kind, each.message.split()[0]) for each in report.lossy] == [("overflow", "mul")]


@pytest.mark.parametrize("name", ["mm", "bmm", "addmm"])
def test_a_product_with_out_dtype_is_judged(name):
    a, b = (randn(*[2] * (name == "bmm"), *shape, dtype=torch.bfloat16) for shape in [(8, 16), (16, 8)])
    bias = [randn(8, 8)] * (name == "addmm")
    assert_is_judged(lambda: getattr(torch, name)(*bias, a, b, out_dtype=torch.float32), name)


@pytest.mark.parametrize("library", ["cudnn", "miopen"])
def test_a_librarys_batch_norm_is_judged(library):
    x, weight, bias = (randn(*shape).requires_grad_() for shape in [(4, 3, 5, 5), (3,), (3,)])
    name, upstream = f"{library}_batch_norm", torch.randn_like(x)

    def step():
        y = getattr(aten, name)(x, weight, bias, randn(3), randn(3).exp(), True, 0.1, 1e-5)[0]
        torch.autograd.grad(y, [x, weight, bias], upstream)

    assert_is_judged(step, name, f"{name}_backward")


@pytest.mark.parametrize("scale", [1024.0, 1000.0])
def test_a_fused_optimiser_is_judged_under_a_scaler(scale):
    def step():
        weight = nn.Parameter(randn(8, 8))
        optimizer, scaler = torch.optim.AdamW([weight], fused=True), torch.amp.GradScaler("cuda", scale)
        scaler.scale(weight.sin().sum()).backward()
        scaler.step(optimizer)

    assert_is_judged(step, "_fused_adamw_")


@pytest.mark.parametrize(("fault", "verdict"), [("", "pass"), ("_fused_adamw_", "fail")])
def test_a_step_that_the_scaler_skips_must_leave_the_weights_alone(fault, verdict):
    finite, spoiled = (nn.Parameter(randn(8)) for _ in range(2))
    optimizer, scaler = torch.optim.AdamW([finite, spoiled], fused=True), torch.amp.GradScaler("cuda")
    with Faulty(fault), ulpcheck.watch() as report:
        scaler.scale(finite.sum() + (spoiled.half() * 4).float().sum()).backward()
        scaler.step(optimizer)
    assert report.verdict == verdict, str(report)
    assert sum(each.calls for each in report.runs[0].unjudged if each.call == "_fused_adamw_") == 1
