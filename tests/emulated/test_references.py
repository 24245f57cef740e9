"""References whose examples are on the emulated device."""

from contextlib import contextmanager
from functools import partial

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import ulpcheck
from tests.cuda_stand_in import device
from tests.helpers import UNEXPLAINED, quick_first, verify
from ulpcheck.props import references
from ulpcheck.runs.jobs import jobs

check = partial(verify, budget=UNEXPLAINED, examples=0, shape="example", layouts="contiguous")


@pytest.fixture(autouse=True)
def _seeded():
    torch.manual_seed(0)


def randn(*shape):
    return torch.randn(shape, device="cuda")


def with_doubled_gradient(x):
    return 2 * x - x.detach()


class Scaled(nn.Module):
    def __init__(self, change=lambda x: x):
        super().__init__()
        self.table, self.change = torch.arange(1.0, 9, device="cuda"), change

    def forward(self, x):
        return self.change(x) * self.table


def in_a_closure(change=lambda x: x):
    table = torch.arange(1.0, 9, device="cuda")
    return lambda x: change(x) * table


def asserting(change=lambda x: x):
    def function(x):
        assert x.is_cuda
        assert (x.sin() + torch.ones(8, device=x.device)).is_cuda
        return change(x).sin()

    return function


@pytest.mark.parametrize("make", quick_first([Scaled, in_a_closure, asserting]))
def test_a_reference_that_runs_only_on_the_device_has_its_gradient_judged(make):
    check(make(), make(), example=randn(3, 8))
    with pytest.raises(ulpcheck.Failure, match="grad_x is wrong"):
        check(make(), make(with_doubled_gradient), example=randn(3, 8))


def mixed(x, weight):
    """CUDA's autocast computes softmax, its sum and the layer norm in float32. The CPU's would not."""
    with torch.autocast("cuda", torch.bfloat16):
        y = F.linear(x, weight)
        return y, y.softmax(-1), F.layer_norm(y, y.shape[-1:]), y.sum(-1)


@pytest.mark.thorough
def test_a_reference_with_autocast_inside_it_passes_against_itself():
    check(mixed, mixed, example=(randn(4, 16), randn(8, 16)))


def test_a_replay_on_another_device_traces_the_reference_there():
    def reference(x):
        return x.sin() if x.is_cuda else x.cos()

    with pytest.raises(ulpcheck.Failure) as caught:
        check(reference, lambda x: x.cos(), example=randn(2, 3))
    replay = partial(ulpcheck.replay, caught.value.path, lambda x: x.cos(), operator=reference)
    assert (replay().verdict, replay(device="cpu").verdict) == ("fail", "pass")


def test_a_reference_follows_the_device_that_is_asked_for():
    check(mixed, mixed, example=(torch.randn(4, 16), torch.randn(8, 16)), device="cuda")


def test_a_reference_that_runs_only_on_the_host_still_judges_a_gradient_on_the_device():
    table, kernel = torch.arange(1.0, 9), in_a_closure(with_doubled_gradient)
    with pytest.raises(ulpcheck.Failure, match="grad_x is wrong"):
        check(lambda x: x * table, kernel, example=torch.randn(3, 8), device="cuda")


def test_a_check_under_autocast_follows_cudas_lists():
    def reference(x, weight):
        return F.linear(x, weight).log_softmax(-1)

    def rounded(x, weight):
        return reference(x, weight).bfloat16()

    with torch.autocast("cuda", torch.bfloat16):
        check(reference, reference, example=(randn(4, 16), randn(8, 16)))
        with pytest.raises(ulpcheck.Failure, match="bfloat16, not float32"):
            check(reference, rounded, example=(randn(4, 16), randn(8, 16)))


class Square(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        ctx.save_for_backward(x)
        return x * x

    @staticmethod
    def backward(ctx, dy):
        assert dy.is_cuda
        return 2 * dy * ctx.saved_tensors[0]


def changing_views(x):
    y = x.sin().unsqueeze_(0)
    y[0, 1:].mul_(2)
    return y.transpose_(1, 2) + torch.neg(y.data, out=x.new_empty(0)) / 4


def with_its_own_backward(x):
    with torch.enable_grad(), torch.autocast("cuda", torch.float16):
        own = x.detach().half().requires_grad_()
        q = own.view(1, 1, 4, 8)
        y = F.rms_norm(F.scaled_dot_product_attention(q, q, q), (8,)).half().softmax(-1)
        return torch.autograd.grad(y.square().sum(), own)[0]


def by_way_of_the_host(x):
    sizes = torch.tensor([1, 3], device="cuda").cpu().numpy().tolist()
    return torch.cat(x.split(sizes)[::-1]).cpu().tanh().to(x.device) * torch.tensor(2.0)


OTHERS = {
    "a Function": lambda x: Square.apply(x),
    "views": changing_views,
    "backward": with_its_own_backward,
    "host": by_way_of_the_host,
    "detach": lambda x: x * x.detach(),
    "ranking": lambda x: x.topk(2).values + x.gather(1, x.argmax(1, keepdim=True)),
    "out_dtype": lambda x: torch.bmm(x.detach().half()[None], x.detach().half().T[None], torch.float32),
}


@pytest.mark.parametrize("name", quick_first(OTHERS, 2))
def test_whatever_a_trace_follows_on_the_cpu_it_follows_on_the_device(name):
    reference, x = OTHERS[name], randn(4, 8)
    check(reference, reference, example=x)
    assert ulpcheck.judge(reference, {"x": x}, {"output": reference(x) * 1.5}).verdict == "fail"


def test_no_call_on_the_device_is_given_an_index_or_a_value_that_it_refuses(monkeypatch):
    def reference(table, ids, p):
        rows = table[ids.cumsum(0) - 1]
        return F.binary_cross_entropy(p, rows.sigmoid())

    refusals, on_the_host = [], device._on_the_host

    @contextmanager
    def recording(memories):
        with on_the_host(memories):
            try:
                yield
            except Exception as error:
                refusals.append(error)
                raise

    monkeypatch.setattr(device, "_on_the_host", recording)
    example = randn(6, 4), torch.tensor([1, 2, 3], device="cuda"), randn(3, 4).sigmoid()
    jobs(references.find(reference), reference, example=example)  # which tries other values on the reference
    assert not refusals


@pytest.mark.thorough
def test_the_default_device_may_be_cuda():
    seen = set()

    def reference(x):
        return x.flip(0).cumsum(-1)[torch.arange(len(x))] * torch.ones(x.shape[-1])

    def kernel(x):
        seen.add(x.device.type)
        return reference(x)

    with torch.device("cuda"):  # as set_default_device does
        verify(reference, kernel, shape=(3, 4))
        verify("softmax", lambda x: x.softmax(-1), device="cuda")
        with pytest.raises(ulpcheck.Failure, match=r"1\.01 times the exact value"):
            verify(reference, lambda x: reference(x) * 1.01, shape=(3, 4))
    assert seen == {"cuda"}


def test_the_kernels_device_is_the_current_one_in_both_passes():
    seen = set()

    def kernel(x):
        seen.add(torch.cuda.current_device())
        y = x * torch.ones(1, device="cuda")
        if y.requires_grad:
            y.register_hook(lambda _: seen.add(torch.cuda.current_device()))
        return y.softmax(-1)

    verify("softmax", kernel, device="cuda:1", shape=(2, 3))
    check(kernel, kernel, example=torch.randn(2, 3, device="cuda:1"))
    assert (seen, torch.cuda.current_device()) == ({1}, 0)
