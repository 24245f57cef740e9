"""Liger's and torchao's kernels in examples/outside, and their faults without ulpcheck.

Each file runs in a process of its own, since Triton chooses its interpreter once, on import.
"""

import subprocess
import sys
from importlib.util import find_spec
from pathlib import Path

import pytest

pytestmark = pytest.mark.thorough

ROOT = Path(__file__).parents[2]
NEEDS = {"liger": ["triton", "liger_kernel", "transformers"], "torchao": ["triton", "torchao"]}
# The whole files take a quarter of an hour. Of each, a kernel that passes and a fault with its message.
SAMPLES = {
    "liger_losses": ("test_kl_divergence", "test_linear_cross_entropy", "grad_weight, grad_bias are missing"),
    "liger_modules": ("test_swiglu", "test_llama4_rope", "all in output.0[1, :, :, :]"),
    "torchao_kernels": ("test_float8_linear", "test_float8_fake_quantiser", "grad_x is wrong"),
    "torchao_triton": ("test_dequantised_weights", "test_activations_for_inference", "got nan, exact 0"),
}


def printed(example, *arguments):
    if missing := [name for name in NEEDS[example.partition("_")[0]] if not find_spec(name)]:
        pytest.skip(f"needs {', '.join(missing)}")
    command = [sys.executable, "-m", "pytest", *arguments]
    return subprocess.run(command, cwd=ROOT, capture_output=True, text=True).stdout


@pytest.mark.parametrize("example", SAMPLES)
def test_the_search_passes_a_kernel_and_finds_a_fault(example):
    right, wrong, message = SAMPLES[example]
    text = printed(example, "--runxfail", *(f"examples/outside/{example}.py::{x}" for x in (right, wrong)))
    assert "1 failed, 1 passed" in text, text
    assert message in text, text


@pytest.mark.parametrize(("example", "count"), [("liger_faults", 9), ("torchao_faults", 12)])
def test_each_fault_shows_without_ulpcheck(example, count):
    text = printed(example, f"examples/outside/{example}.py")
    assert f" {count} xfailed" in text.splitlines()[-1], text
