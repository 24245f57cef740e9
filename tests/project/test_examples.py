"""The examples: correct kernels pass however they are spelt, planted faults fail, and the wheel runs them."""

import os
import runpy
import shutil
import subprocess
import sys
from functools import cache
from pathlib import Path

import pytest
import torch
import torch.nn.functional as F

import ulpcheck
from benchmarks.zoo.parts import hand_written, through, widen, with_gradient
from tests.helpers import verify
from ulpcheck.props.search.budget import Budget
from ulpcheck.report.model import Report
from ulpcheck.runs import running
from ulpcheck.runs.jobs import jobs

ROOT = Path(__file__).parents[2]
FILES = sorted((ROOT / "examples").glob("*.py"))


@cache
def example(name):
    """The example's operator, and its kernel."""
    names = runpy.run_path(str(ROOT / "examples" / f"{name}.py"))
    return names[name], names["fused"]


def swiglu_in_registers(gate, up):
    g = widen(gate)
    return (g * (g.sigmoid() * widen(up))).to(gate.dtype)


def swiglu_product_first(gate, up):
    g = widen(gate)
    return ((g * widen(up)) * g.sigmoid()).to(gate.dtype)


def swiglu_by_hand(gate, up, slope=lambda g, s: s * (1 + g * (1 - s))):
    def rule(g, u):
        s = 1 / (1 + (-g).exp())
        return through(g * s, gate.dtype) * u, lambda dy: [dy * slope(g, s) * u, dy * (g * s)]

    return hand_written(rule, widen(gate), widen(up)).to(gate.dtype)


def swiglu_drops_tail(gate, up):
    whole = torch.arange(gate.shape[-1]) < max(gate.shape[-1] // 64 * 64, 64)
    return F.silu(gate) * up * whole


def swiglu_slope_of_sigmoid_alone(gate, up):
    return swiglu_by_hand(gate, up, lambda g, s: s)


def add_rms_norm_in_registers(x, residual, weight, eps):
    total = widen(x) + widen(residual)
    output = total * widen(weight) / (total.square().mean(-1, keepdim=True) + eps).sqrt()
    return {"output": output.to(x.dtype), "total": total.to(x.dtype)}


def add_rms_norm_as_llama(x, residual, weight, eps):
    total = x + residual
    wide = widen(total)
    return {
        "output": weight * (wide * (wide.pow(2).mean(-1, keepdim=True) + eps).rsqrt()).to(x.dtype),
        "total": total,
    }


def add_rms_norm_by_hand(x, residual, weight, eps, passes_on=1):
    class Fused(torch.autograd.Function):
        @staticmethod
        def forward(ctx, a, b, w):
            ctx.total, ctx.weight = a + b, w
            ctx.rstd = ((ctx.total * ctx.total).sum(-1, keepdim=True) / a.shape[-1] + eps).rsqrt()
            return ctx.total * ctx.rstd * w, ctx.total.clone()

        @staticmethod
        def backward(ctx, dy, dtotal):
            z, g = through(ctx.total, x.dtype) * ctx.rstd, dy * ctx.weight
            dx = (g - z * (g * z).mean(-1, keepdim=True)) * ctx.rstd + passes_on * dtotal
            return dx, dx, (dy * z).sum_to_size(weight.shape)

    output, total = Fused.apply(widen(x), widen(residual), widen(weight))
    return {"output": output.to(x.dtype), "total": total.to(x.dtype)}


def add_rms_norm_ignores_eps(x, residual, weight, eps):
    return add_rms_norm_in_registers(x, residual, weight, 1e-6)


def add_rms_norm_loses_second_gradient(x, residual, weight, eps):
    return add_rms_norm_by_hand(x, residual, weight, eps, passes_on=0)


def linear_cross_entropy_unfused(x, weight, target, ignore_index):
    return F.cross_entropy(widen(F.linear(x, weight)), target, ignore_index=ignore_index).to(x.dtype)


def linear_cross_entropy_without_logits(x, weight, target, ignore_index):
    """The target's logit is a product of its own, and the classes come in blocks."""
    h, w, kept = widen(x), widen(weight), target != ignore_index
    blocks = [(h @ part.T).logsumexp(-1) for part in w.split(max(16, len(w) // 8))]
    losses = torch.stack(blocks).logsumexp(0) - (h * w[target * kept]).sum(-1)
    return (losses.where(kept, 0).sum() / kept.sum()).to(x.dtype)


def linear_cross_entropy_by_hand(x, weight, target, ignore_index):
    """The gradients are formed in the forward pass, and scaled in the backward one."""

    def rule(h, w):
        logits, kept = through(h @ w.T, x.dtype), target != ignore_index
        hot = F.one_hot(target * kept, len(w))
        slope = through((logits.softmax(-1) - hot) * kept[:, None] / kept.sum(), x.dtype)
        loss = F.cross_entropy(logits, target, ignore_index=ignore_index)
        return loss, lambda dy: [slope @ w * dy, slope.T @ h * dy]

    return hand_written(rule, widen(x), widen(weight)).to(x.dtype)


def linear_cross_entropy_counts_ignored(x, weight, target, ignore_index):
    total = F.cross_entropy(widen(x) @ widen(weight).T, target, ignore_index=ignore_index, reduction="sum")
    return (total / len(x)).to(x.dtype)


def linear_cross_entropy_skips_last_class(x, weight, target, ignore_index):
    cut = with_gradient(
        weight, lambda grad: grad * (torch.arange(len(grad)) < max(len(grad) - 1, 32))[:, None]
    )
    return linear_cross_entropy_unfused(x, cut, target, ignore_index)


SPELLINGS = {
    "swiglu": [swiglu_in_registers, swiglu_product_first, swiglu_by_hand],
    "add_rms_norm": [add_rms_norm_in_registers, add_rms_norm_as_llama, add_rms_norm_by_hand],
    "linear_cross_entropy": [
        linear_cross_entropy_unfused,
        linear_cross_entropy_without_logits,
        linear_cross_entropy_by_hand,
    ],
}
FAULTS = {
    "swiglu": [swiglu_drops_tail, swiglu_slope_of_sigmoid_alone],
    "add_rms_norm": [add_rms_norm_ignores_eps, add_rms_norm_loses_second_gradient],
    "linear_cross_entropy": [linear_cross_entropy_counts_ignored, linear_cross_entropy_skips_last_class],
}


@pytest.mark.sampled(2)
@pytest.mark.parametrize("file", FILES, ids=lambda file: file.stem)
def test_an_example_is_short_and_passes_its_own_kernel(file):
    assert len(file.read_text().splitlines()) <= 30
    (job,) = jobs(*example(file.stem), dtype="bfloat16")
    run = running.run(job, Budget(0, is_brief=True), seed=0)
    assert Report(0, [run], {}).verdict == "pass"


@pytest.mark.thorough
@pytest.mark.parametrize("dtype", ["float32", "bfloat16", "float16", "float64"])
@pytest.mark.parametrize(("name", "kernel"), [(name, each) for name in SPELLINGS for each in SPELLINGS[name]])
def test_other_spellings_pass(name, kernel, dtype, examples):
    ulpcheck.verify(example(name)[0], kernel, dtype=dtype, examples=examples // 10)


@pytest.mark.sampled(6)
@pytest.mark.parametrize("dtype", ["float32", pytest.param("bfloat16", marks=pytest.mark.thorough)])
@pytest.mark.parametrize(("position", "direction"), [(0, "forward"), (1, "backward")])
@pytest.mark.parametrize("name", FAULTS)
def test_planted_faults_fail(name, position, direction, dtype):
    with pytest.raises(ulpcheck.Failure) as failure:
        verify(example(name)[0], FAULTS[name][position], dtype=dtype, examples=0)
    assert max(failure.value.report.failures[0].directions) == direction  # "forward" if both


@pytest.mark.thorough
def test_the_examples_run_against_the_built_wheel(tmp_path):
    source, site = tmp_path / "source", tmp_path / "site"
    for folder in ("ulpcheck", "oracles", "props"):  # a copy, since a build leaves files behind
        shutil.copytree(ROOT / folder, source / folder, symlinks=True)
    for file in ("pyproject.toml", "README.md"):
        shutil.copy(ROOT / file, source)
    pip = [sys.executable, "-m", "pip", "--quiet"]
    subprocess.run([*pip, "wheel", "--no-deps", "--wheel-dir", tmp_path, source], check=True)
    subprocess.run([*pip, "install", "--no-deps", "--target", site, *tmp_path.glob("*.whl")], check=True)

    def output(*arguments):
        environment = os.environ | {"PYTHONPATH": str(site)}
        return subprocess.check_output([sys.executable, *arguments], cwd=tmp_path, env=environment, text=True)

    where = output("-c", "import ulpcheck.formula as f; print(f.__file__, f.operators.__file__)")
    assert where.count(str(site)) == 2
    for file in FILES:
        assert output(file).splitlines()[-1].startswith("pass")
