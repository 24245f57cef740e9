"""The typical-error test on a GPU's own products, at the depths of training."""

import pytest
import torch
import torch.nn.functional as F
from torch.nn.attention import SDPBackend, sdpa_kernel

from benchmarks.depth.problems import PROBLEMS, TRAINING
from tests.gpu.device import DEVICE, MARKS
from tests.helpers import needs_cuda, setting

pytestmark = MARKS


def on_gpu(name):
    inputs = PROBLEMS[name].inputs(TRAINING[name])
    return {key: each.to(DEVICE) for key, each in inputs.items()}


def ways():
    pairs = [(name, way) for name, problem in PROBLEMS.items() for way in problem.ways]
    return [pair for pair in pairs if pair[1] != "sequential"]  # that one is numpy's


@pytest.mark.parametrize(("name", "way"), ways())
def test_a_correct_kernel_passes(name, way):
    problem, inputs = PROBLEMS[name], on_gpu(name)
    with torch.device(DEVICE):
        results = problem.results(problem.ways[way], inputs)
    judgement = problem.judged(inputs, results)
    assert judgement.verdict == "pass", str(judgement)


@pytest.mark.parametrize("backend", ["MATH", "FLASH_ATTENTION", "EFFICIENT_ATTENTION", "CUDNN_ATTENTION"])
def test_each_backend_of_attention_passes(backend):
    if DEVICE == "cpu" and backend not in ("MATH", "FLASH_ATTENTION"):
        pytest.skip("a CPU has no such backend")
    problem, inputs = PROBLEMS["attention"], on_gpu("attention")
    with sdpa_kernel(getattr(SDPBackend, backend)):
        results = problem.results(F.scaled_dot_product_attention, inputs)
    judgement = problem.judged(inputs, results)
    assert judgement.verdict == "pass", str(judgement)


@pytest.mark.parametrize(
    ("name", "output"),
    [
        ("attention", "output"),
        ("attention", "grad_query"),
        ("gated MLP", "output"),
        ("gated MLP", "grad_gate"),
        ("cross entropy", "grad_input"),
        ("RMS norm", "grad_weight"),
    ],
)
def test_an_error_of_one_percent_fails(name, output):
    problem, inputs = PROBLEMS[name], on_gpu(name)
    assert problem.judged(inputs, {output: problem.exact(inputs)[output] * 1.01}).verdict == "fail"


@needs_cuda
@pytest.mark.parametrize("is_declared", [True, False])
def test_tf32_passes_only_while_its_flag_is_on(is_declared):
    problem, inputs = PROBLEMS["linear"], on_gpu("linear")
    with setting(torch.backends.cuda.matmul, "allow_tf32", True):
        results = problem.results(problem.ways["eager"], inputs)
    with setting(torch.backends.cuda.matmul, "allow_tf32", is_declared):
        assert problem.judged(inputs, results).verdict == ("pass" if is_declared else "fail")
