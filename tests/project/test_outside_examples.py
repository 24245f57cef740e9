"""examples/outside: correct kernels pass, and each fault is found and then confirmed without ulpcheck.

Each runs in a process of its own, since Triton chooses its interpreter once, on import.
"""

import os
import re
import shutil
import subprocess
import sys
from importlib.util import find_spec
from pathlib import Path
from xml.etree import ElementTree

import pytest

pytestmark = pytest.mark.thorough

ROOT = Path(__file__).parents[2]
FOLDER = ROOT / "examples" / "outside"
NEEDS = {
    "liger_autotuned": ["triton", "liger_kernel"],
    "liger_kernels": ["triton", "liger_kernel"],
    "liger_modules": ["triton", "liger_kernel", "transformers"],
    "trainer_callback": ["transformers", "accelerate"],
    "training_steps": ["transformers"],
    "transformers_layers": ["transformers"],
    "onnxruntime_operators": ["onnx", "onnxruntime"],
    "torch_compile": [],
    "torchao_casts": ["torchao"],
    "triton_autotune": ["triton"],
    "triton_softmax": ["triton"],
}
# The tests that must fail, and what each must say. Every other must pass.
FOUND = {
    "liger_kernels": {
        "test_cross_entropy_in_any_layout": "grad_input is wrong.*passes when: input is contiguous",
        "test_cross_entropy_of_any_width": r"masked_block.*shape \(1, 32769\).*got nan",
        "test_cross_entropy_with_float16_weights": "grad_input.*got nan",
        "test_cross_entropy_strictly": "output is wrong.*shift_sensitive=True",
        "test_group_norm": "is wrong|are wrong",
    },
    "onnxruntime_operators": {"test_group_norm": "output is wrong", "test_sigmoid": "output is wrong"},
    "torch_compile": {"test_avg_pool": "grad_input is wrong; output is within its bound"},
    "torchao_casts": {
        "test_mx_strictly": "codes is wrong.*flush_to_zero=True",
        "test_nvfp4_with_two_levels": "codes.*got nan",
        "test_float8_for_inference": "codes.*got nan",
        "test_float8_for_inference_in_bfloat16": "scales.*wrong",
        "test_float8_for_inference_of_one_column": "forward raised RuntimeError",
    },
    "triton_autotune": {
        "test_one_wrong_config": r"config: row_products\(BLOCK=512, SPLIT=2.*shape \(1, 1025\)",
    },
    "triton_softmax": {"test_softmax_without_its_guard": r"masked_block.*shape \(1, 8193\).*got nan"},
}
LARGE_MEAN = "x, one, zero = 40_000 + torch.arange(4.0).view(1, 1, 4), torch.ones(1), torch.zeros(1)\n"
# Each sets `got` and `right`, with the names of its example.
REPRODUCTIONS = {
    "liger_kernels": [
        "x = torch.tensor([[1.0, 3], [2, 5]]).T.requires_grad_()\n"
        "losses = (each(x.clone(), torch.tensor([0, 1])) for each in (cross_entropy, F.cross_entropy))\n"
        "got, right = (torch.autograd.grad(each, x)[0] for each in losses)",
        "x = F.pad(torch.zeros(1, 1), (32_768, 0), value=-torch.inf)\n"
        "got, right = cross_entropy(x, torch.tensor([32_768])), 0",
        "x, weight = torch.zeros(1, 70_000).half().requires_grad_(), torch.ones(70_000).half()\n"
        "loss = cross_entropy(x.clone(), torch.tensor([0]), weight)\n"
        "got, right = torch.autograd.grad(loss, x)[0][0, 0].float(), -1",
        "got, right = cross_entropy(torch.full((1, 3), 1e8), torch.tensor([0])), 1.0986",
        LARGE_MEAN + "got = LigerGroupNormFunction.apply(x, one, zero, 1, 1, 1e-5)[0, 0, 3]; right = 1.3416",
    ],
    "onnxruntime_operators": [
        LARGE_MEAN + "got = run('GroupNormalization', x, one, zero, num_groups=1)[0, 0, 3]; right = 1.3416",
        "got, right = run('Sigmoid', torch.tensor([-18.0])), 1.523e-8",
    ],
    "torchao_casts": [
        "scale, codes = to_mx(torch.full((1, 32), 2.0**-120), E4M3, 32)\n"
        "got, right = codes.float() * scale.float(), 2.0**-120",
        "got, right = two_levels(torch.zeros(1, 16))[1].float(), 0",
        "got, right = for_inference(torch.zeros(1, 8))[0].float(), 0",
        "scale = for_inference(torch.ones(1, 8).bfloat16())[1]\n"
        "got, right = (scale * 448 - 1).abs().clamp(min=1e-6), 1e-6",
    ],
    "torch_compile": [
        "x = torch.ones(1, 1, 3, 2, requires_grad=True)\n"
        "got, right = torch.autograd.grad(avg_pool(x).sum(), x)[0][0, 0, 2, 0], 0.5",
    ],
}


def python(example, *arguments):
    if missing := [name for name in NEEDS[example] if not find_spec(name)]:
        pytest.skip(f"needs {', '.join(missing)}")
    if example == "torch_compile" and not shutil.which(os.environ.get("CXX", "g++")):
        pytest.skip("Inductor needs a C++ compiler")
    return subprocess.run([sys.executable, *arguments], cwd=ROOT, capture_output=True, text=True)


def on_the_cpu(example, code):
    prelude = (
        f"import os, sys; os.environ['TRITON_INTERPRET'] = '1'; sys.path.append({str(FOLDER)!r})\n"
        f"import torch.nn.functional as F; from {example} import *\n"
    )
    done = python(example, "-c", prelude + code)
    assert done.returncode == 0, done.stderr
    return done.stdout


@pytest.mark.parametrize("example", NEEDS)
def test_the_search_finds_the_faults_and_nothing_else(example, tmp_path):
    results = tmp_path / "results.xml"
    options = ["--runxfail", "--ulpcheck-profile=quick", f"--junitxml={results}"]
    done = python(example, "-m", "pytest", FOLDER / f"{example}.py", *options)
    found = FOUND.get(example, {})
    assert done.returncode == bool(found), done.stdout + done.stderr
    tests = list(ElementTree.parse(results).iter("testcase"))
    failures = {test.get("name"): test[0].text for test in tests if test.find("failure") is not None}
    assert len(failures) < len(tests)
    assert failures.keys() == found.keys(), done.stdout
    for name, pattern in found.items():
        assert re.search(f"E +ulpcheck.Failure: .*({pattern})", failures[name], re.DOTALL), failures[name]


@pytest.mark.parametrize("example", REPRODUCTIONS)
def test_each_fault_shows_without_ulpcheck(example):
    check = "\nprint(got, right); assert not torch.allclose(got, torch.as_tensor(right).float(), 0.1, 0)\n"
    print(on_the_cpu(example, "".join(each + check for each in REPRODUCTIONS[example])))


@pytest.mark.skipif(not find_spec("megatron"), reason="needs megatron-core")
def test_megatrons_label_smoothing_is_wrong_on_two_ranks(tmp_path):
    command = [sys.executable, FOLDER / "megatron_ranks.py", (tmp_path / "meeting").as_uri()]
    ranks = [subprocess.Popen([*command, rank], cwd=ROOT, stdout=subprocess.PIPE, text=True) for rank in "01"]
    try:
        printed = [each.communicate(timeout=900)[0] for each in ranks]
    finally:
        for each in ranks:
            each.kill()
    for text, loss in zip(printed, ["1.0562", "0.6062"], strict=True):
        assert "smoothing 0.0: 0.4562 for 0.4562; pass" in text
        assert (
            f"0.1: {loss} for 0.7562; reference: on rank 0 and rank 1, output, grad_logits are wrong" in text
        )


def test_an_interpreted_kernel_is_reported_as_one_and_refused_in_bfloat16():
    code = (
        "check = partial(ulpcheck.verify, 'softmax', softmax, shape=(1, 3), backward=False, examples=1)\n"
        "for isolate in (False, True):\n"
        "    assert 'interpreted: ' in str(check(isolate=isolate))\n"
        "    with pytest.raises(ValueError, match='bfloat16'):\n"
        "        check(dtype=torch.bfloat16, isolate=isolate)\n"
    )
    on_the_cpu("triton_softmax", code)


def test_the_gpus_tests_of_autotuned_kernels_pass_in_the_interpreter(monkeypatch):
    monkeypatch.setenv("TRITON_INTERPRET", "1")
    monkeypatch.setenv("ULPCHECK_TESTED_DEVICE", "cpu")
    done = python(
        "triton_autotune", "-m", "pytest", "tests/gpu/test_autotuned.py", "--hypothesis-profile=thorough"
    )
    assert "3 passed" in done.stdout, done.stdout
