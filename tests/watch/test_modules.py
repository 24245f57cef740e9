"""A module with a reference is judged as one kernel, and a fault is blamed on its own module."""

import shutil
import subprocess
import sys
from functools import partial
from pathlib import Path

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import ulpcheck
from benchmarks.planted import FAULTS, REFERENCES, Fused, blamed, planted
from tests.compatibility.helpers import cli
from tests.helpers import OWN_ORDER
from tests.watch.models import Language, tokens

NORMS = [f"blocks.{at}.{name}_norm" for at in range(2) for name in ("first", "second")]
PRODUCTS = [f"blocks.{at}.{name}" for at in range(2) for name in ("qkv", "up", "down")]
IN_CI = [
    "output 1% large",
    "input's gradient 1% small",
    "weight's gradient 1% large",
    "backward product 1% large",
]
# In bfloat16 and at this size they cost only the few roundings that another order of operations may.
SLIGHT = [
    "output truncated",
    "input's gradient truncated",
    "weight's gradient 1% large",
    "weight's last gradient dropped",  # which happens to be small
]


@pytest.mark.sampled(8)
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
@pytest.mark.parametrize(
    "fault", [pytest.param(name, marks=() if name in IN_CI else pytest.mark.thorough) for name in FAULTS]
)
def test_a_planted_fault_is_blamed_on_its_own_module_and_no_other(fault, dtype):
    model = Language(width=64).to(dtype)
    contract = OWN_ORDER if dtype == torch.bfloat16 and fault in SLIGHT else "standard"
    watching = ulpcheck.watch(model, REFERENCES, contract=contract)
    with planted(model, fault, NORMS, PRODUCTS) as path, watching as report:
        model(tokens()).backward()
    assert blamed(report) == {path}, str(report)


def test_the_case_file_of_a_module_replays_with_its_reference():
    model = nn.Sequential(Fused(nn.LayerNorm(16), "input", torch.neg))
    with ulpcheck.watch(model, REFERENCES) as report:
        model(torch.randn(4, 16, requires_grad=True)).pow(3).sum().backward()
    (failure,) = report.failures
    assert "0, backward: Fused" in failure.message
    assert "grad_x is wrong" in failure.message
    replay = partial(ulpcheck.replay, failure.path, operator=partial(REFERENCES[Fused], model[0]))
    assert (replay(model[0]).verdict, replay(Fused(nn.LayerNorm(16))).verdict) == ("fail", "pass")


class AddNorm(nn.Module):
    def __init__(self, factor=1.0):
        super().__init__()
        self.weight, self.factor = nn.Parameter(torch.randn(16)), factor

    def forward(self, x, residual, eps=1e-6):
        total = x + residual
        total = total + (total - total.detach()) * (self.factor - 1)
        return F.rms_norm(total, (16,), self.weight, eps), total, x


def add_norm(module, x, residual, eps=1e-6):
    total = x + residual
    return total * torch.rsqrt(total.pow(2).mean(-1, keepdim=True) + eps) * module.weight, total, x


@pytest.mark.parametrize("factor", [1, 1.01])
def test_a_module_that_is_used_twice_and_returns_what_it_computes_with(factor):
    module, x = AddNorm(factor), torch.randn(8, 16, requires_grad=True)

    def step():
        y, total, same = module(x, x.sin(), eps=0.1)
        return torch.autograd.grad(sum(module(y, residual=total * same)).tanh().sum(), [x, module.weight])

    with ulpcheck.watch(module, {AddNorm: add_norm}) as report:
        watched = step()
    assert all(map(torch.equal, watched, step()))
    assert report.verdict == ("pass" if factor == 1 else "fail"), str(report)
    assert not report.runs[0].unjudged


def test_a_weight_that_autocast_casts_once_for_two_uses():
    layer = nn.Linear(32, 32)
    with ulpcheck.watch(layer, {nn.Linear: lambda m, x: F.linear(x, m.weight, m.bias)}) as report:
        with torch.autocast("cpu"):
            y = layer(layer(torch.randn(16, 32)).tanh())
        y.float().square().sum().backward()
    assert (report.verdict, report.runs[0].unjudged) == ("pass", []), str(report)


@torch.library.custom_op("ulpcheck_tests::doubled", mutates_args=())
def doubled(x: torch.Tensor) -> torch.Tensor:
    return x * 2.01


class Doubling(nn.Module):
    def forward(self, x):
        return doubled(x)


def test_a_custom_operator_is_judged_only_with_a_reference():
    with ulpcheck.watch(model := nn.Sequential(Doubling())) as report:
        model(torch.randn(5))
    assert report.verdict == "inconclusive"
    assert "doubled in 0: it has no oracle; pass the module that calls it in references=" in str(report)
    with ulpcheck.watch(model, {Doubling: lambda module, x: 2 * x}) as report:
        model(torch.randn(5))
    assert blamed(report) == {"0"}


@pytest.mark.parametrize(
    ("reference", "reason"),
    [(lambda m, x: x.lgamma(), "lgamma is not supported"), (lambda m, x: (x, x), "make them agree")],
)
def test_a_reference_that_cannot_be_used_leaves_the_step_inconclusive(reference, reason):
    with ulpcheck.watch(model := nn.Sequential(nn.Tanh(), nn.ReLU()), {nn.ReLU: reference}) as report:
        model(torch.randn(5))
    assert report.verdict == "inconclusive"
    assert reason in str(report)


def test_a_result_of_the_wrong_shape_is_a_failure():
    with ulpcheck.watch(model := nn.Sequential(nn.Flatten(0)), {nn.Flatten: lambda m, x: x.T}) as report:
        model(torch.randn(2, 3))
    assert "has shape (6,), not (3, 2)" in report.failures[0].message


@pytest.mark.thorough
@pytest.mark.skipif(not shutil.which("g++"), reason="torch.compile needs a C++ compiler")
@pytest.mark.parametrize("factor", [1, 1.01])
def test_compiled_code_inside_a_module_runs_compiled_and_is_judged(factor):
    class Compiled(nn.Module):
        kernel = staticmethod(torch.compile(lambda x: F.silu(x) * factor + 0 * torch.compiler.is_compiling()))
        probe = staticmethod(torch.compile(lambda x: x + torch.compiler.is_compiling()))

        def forward(self, x):
            assert self.probe(torch.zeros(1)) == 1
            return self.kernel(x)

    with ulpcheck.watch(model := nn.Sequential(Compiled()), {Compiled: lambda m, x: F.silu(x)}) as report:
        model(torch.randn(9, 9, requires_grad=True)).sum().backward()
    assert (report.verdict, report.runs[0].unjudged) == ("pass" if factor == 1 else "fail", []), str(report)


@pytest.mark.thorough
@pytest.mark.skipif(not torch.distributed.is_available(), reason="this torch has no torch.distributed")
def test_each_rank_watches_its_own_calls_and_merge_joins_them(tmp_path):
    command = [sys.executable, "-m", "tests.watch.two_ranks", str(tmp_path)]
    ranks = [subprocess.Popen([*command, rank], cwd=Path(__file__).parents[2]) for rank in "01"]
    assert [each.wait(120) for each in ranks] == [0, 0]
    assert "is missing" in cli("merge", tmp_path / "0.json", status=2)
    text = cli("merge", tmp_path / "0.json", tmp_path / "1.json", status=1)
    assert text.startswith("fail: 1 wrong")
    assert "rank 1: module.1, backward: Fused" in text
    assert "Not judged" not in text
