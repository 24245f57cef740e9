"""A module is called several times in a row, and what it sets is judged."""

import copy
import subprocess
import sys
from collections import deque
from pathlib import Path

import pytest
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

import ulpcheck
from tests.front.conftest import cli
from tests.helpers import quick_first, verify
from ulpcheck.props.search.budget import Budget

pytestmark = pytest.mark.filterwarnings("ignore::ulpcheck.UncheckedWarning")
FEW = Budget(examples=0, is_brief=True)


def check(reference, kernel, *example, **keywords):
    torch.manual_seed(0)
    return verify(
        reference, kernel, FEW, example=example or torch.randn(3, 8), **{"shape": "example"} | keywords
    )


def failure(*arguments, **keywords):
    with pytest.raises(ulpcheck.Failure) as caught:
        check(*arguments, **keywords)
    return caught.value


def codes(weight, scale):
    return (weight.detach() * scale).clamp(-448, 448).to(torch.float8_e4m3fn)


class DelayedScaling(nn.Module):
    """Each call quantises the weight with the scale that the call before it found."""

    def __init__(self):
        super().__init__()
        self.weight = nn.Parameter(torch.linspace(-1, 1, 32).view(4, 8))
        self.scale = torch.tensor(64.0)

    def quantised(self):
        return codes(self.weight, self.scale), self.scale

    def forward(self, x):
        fp8, scale = self.quantised()
        weight = self.weight + (fp8.float() / scale - self.weight).detach()
        self.scale = 224 / self.weight.detach().abs().max().clamp(min=1e-3)
        return x @ weight.T


class CachedWeight(DelayedScaling):
    """As in TransformerEngine's issue 1047: the cached codes are read with the latest scale."""

    version = None

    def quantised(self):
        if self.version != self.weight._version:
            self.cached, self.version = codes(self.weight, self.scale), self.weight._version
        return self.cached, self.scale


class CachedWithItsScale(DelayedScaling):
    key = None

    def quantised(self):
        if self.key != (key := (self.weight._version, float(self.scale))):
            self.cached, self.key = (codes(self.weight, self.scale), self.scale), key
        return self.cached


def test_a_cached_fp8_weight_that_meets_a_later_scale_is_caught_and_replays():
    reference, kernel = DelayedScaling(), CachedWeight()
    caught = failure(reference, kernel)
    assert "after 1 earlier call(s) of the same module" in str(caught)
    assert "changed in place" not in str(caught)
    assert "passes when: it is the module's first call" in str(caught)
    for record in (caught.token, caught.path):
        assert ulpcheck.replay(record, kernel, operator=reference).verdict == "fail"
        assert ulpcheck.replay(record, CachedWithItsScale(), operator=reference).verdict == "pass"
    assert vars(kernel).keys() == vars(CachedWeight()).keys()
    assert reference.scale == kernel.scale == 64


def test_a_weight_that_is_cached_with_its_scale_passes():
    assert check(DelayedScaling(), CachedWithItsScale())


class Transposing(nn.Linear):
    def __init__(self, follows_versions):
        super().__init__(8, 4, bias=False)
        self.follows_versions, self.cache = follows_versions, {}

    def forward(self, x):
        key = self.weight._version if self.follows_versions else 0
        if key not in self.cache:
            self.cache[key] = self.weight.detach().T.contiguous()
        return x @ (self.cache[key] + (self.weight - self.weight.detach()).T)


@pytest.mark.thorough
def test_a_cache_must_follow_a_parameter_that_is_trained():
    reference, stale = nn.Linear(8, 4, bias=False), Transposing(False)
    message = str(failure(reference, stale))
    assert "with weight changed in place between the calls" in message
    assert "the parameters stay as they are between calls" in message
    assert stale.cache == {}
    assert check(reference, Transposing(True))
    assert check(reference.requires_grad_(False), stale)


def test_a_reference_may_cache_by_a_parameters_version():
    report = check(Transposing(True), nn.Linear(8, 4, bias=False))
    assert not any("excused" in each for each in report.warnings)


class Averaging(nn.Module):
    def __init__(self, sign=1, name="mean", in_place=False, shows=True):
        super().__init__()
        self.sign, self.name, self.in_place, self.shows = sign, name, in_place, shows
        setattr(self, name, torch.zeros(8))

    def forward(self, x):
        mean = getattr(self, self.name)
        y, new = x - mean * self.shows, self.sign * (mean + x.detach().mean(0)) / 2
        setattr(self, self.name, mean.copy_(new) if self.in_place else new)
        return y


@pytest.mark.parametrize("in_place", quick_first([False, True]))
def test_an_attribute_is_judged_though_no_output_shows_it(in_place):
    reference = Averaging(in_place=in_place, shows=False)
    assert "self.mean is wrong" in str(failure(reference, Averaging(-1, shows=False)))
    assert not check(reference, Averaging(in_place=not in_place, shows=False)).warnings
    assert not reference.mean.any()


def test_a_call_after_a_change_in_place_is_counted_where_the_earlier_one_changes_the_results():
    report = verify(Averaging(), Averaging(), Budget(0), example=torch.randn(3, 8), shape="example")
    assert any("changed in place since an earlier call" in reason for reason in report.runs[0].skipped)
    assert not report.warnings


@pytest.mark.thorough
def test_state_under_another_name_is_judged_by_later_calls():
    assert "after 1 earlier call(s)" in str(failure(Averaging(), Averaging(-1, "centre")))
    assert "the reference sets self.mean" in check(Averaging(), Averaging(1, "centre")).warnings[0]


@pytest.mark.thorough
def test_a_kernel_that_keeps_no_state_fails():
    assert "after 1 earlier call(s)" in str(failure(Averaging(), lambda x: x * 1))


class History(nn.Module):
    def __init__(self, length):
        super().__init__()
        self.peaks = deque(maxlen=length)

    def forward(self, x):
        self.peaks.appendleft(x.detach().abs().amax())
        return x * sum(self.peaks)


@pytest.mark.thorough
def test_a_history_that_is_too_long_shows_after_as_many_calls():
    reference, kernel = History(4), History(5)
    assert "after 4 earlier call(s)" in str(failure(reference, kernel))
    assert not reference.peaks
    assert not kernel.peaks


class Positions(nn.Module):
    table = None

    def forward(self, x):
        if self.table is None or len(self.table) < len(x):
            self.table = torch.arange(len(x))[:, None] / len(x)
        return x + self.table[: len(x)]


@pytest.mark.thorough
def test_a_cache_from_a_call_at_other_sizes_is_caught():
    with pytest.raises(ulpcheck.Failure, match="at other sizes"):
        ulpcheck.verify(
            lambda x: x + torch.arange(len(x))[:, None] / len(x), Positions(), example=torch.randn(3, 8)
        )


def test_backward_finds_what_forward_set_and_leaves_nothing_behind():
    class Square(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x, module):
            ctx.module, module.saved = module, x.detach()
            return x * x

        @staticmethod
        def backward(ctx, gradient):
            ctx.module.seen.data.add_(1)
            ctx.module.peak = gradient.max()
            return 2 * ctx.module.saved * gradient, None

    class Stashing(nn.Module):
        def forward(self, x):
            return Square.apply(x, self)

    kernel = Stashing()
    kernel.seen = torch.zeros(())
    assert check(lambda x: x * x, kernel, mutates=["workspace"])
    assert kernel.seen == 0
    assert not hasattr(kernel, "peak")


@pytest.mark.thorough
@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_buffers_are_carried_from_call_to_call(dtype):
    reference = nn.BatchNorm1d(8)
    before = copy.deepcopy(reference.state_dict())
    assert ulpcheck.verify(reference, copy.deepcopy(reference), example=torch.randn(6, 8), dtype=dtype)
    torch.testing.assert_close(reference.state_dict(), before)


REFERENCE, FAULTY, MENDED = DelayedScaling(), CachedWeight(), CachedWithItsScale()


@pytest.mark.thorough
@pytest.mark.parametrize(("kernel", "status"), [("FAULTY", 1), ("MENDED", 0)])
def test_a_script_makes_the_earlier_calls(kernel, status):
    path = failure(REFERENCE, FAULTY).path
    _, script, _ = cli(
        "repro", path, "--kernel", f"{__name__}:{kernel}", "--operator", f"{__name__}:REFERENCE"
    )
    done = subprocess.run(
        [sys.executable, "-"], input=script, cwd=Path(__file__).parents[3], capture_output=True, text=True
    )
    assert (done.returncode, done.stderr) == (status, "")


class Plain(nn.Linear):
    def forward(self, x):
        return super().forward(x).tanh()


class Checkpointed(Plain):
    def forward(self, x):
        return checkpoint(super().forward, x, use_reentrant=False)


def test_a_backward_that_recomputes_finds_its_own_calls_parameters():
    whole = Budget(examples=0)
    verify(Plain(8, 4), Checkpointed(8, 4), whole, example=torch.randn(3, 8), shape="example")
