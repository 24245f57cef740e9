"""The tables of fla-core's and flag-gems' kernels in examples/outside, and their faults without ulpcheck.

Each runs in a process of its own, since Triton chooses its interpreter once, on import.
"""

import subprocess
import sys
from importlib.util import find_spec
from pathlib import Path

import pytest

pytestmark = pytest.mark.thorough

ROOT = Path(__file__).parents[2]
FOLDER = ROOT / "examples" / "outside"
NEEDS = {"fla": ["triton", "fla"], "gems": ["triton", "flag_gems", "sqlalchemy"]}
# A whole table takes a quarter of an hour. These are passes and faults of each kind.
SAMPLES = {
    "fla": ["swiglu", "l2norm", "fused_recurrent_hgrn", "fused_linear_cross_entropy_loss"],
    "gems": ["gelu", "softmax", "nll_loss_forward", "expm1", "batch_norm", "layer_norm"],
}
# The interpreter cannot time configs, so each tuner keeps its first.
PRELUDE = f"""
import os, sys; os.environ["TRITON_INTERPRET"] = "1"; sys.path.append({str(FOLDER)!r})
import interpreter, torch, torch.nn.functional as F
from triton.runtime import Autotuner

def first_config(tuner, *arguments, init=Autotuner.__init__, **options):
    init(tuner, *arguments, **options)
    del tuner.configs[1:]

Autotuner.__init__ = first_config
"""
# In fla-core 0.6.2.
SECOND_BACKWARD = """
from fla.modules.fused_linear_cross_entropy.ops import fused_linear_cross_entropy_loss

x, target, weight = torch.zeros(1, 1, requires_grad=True), torch.tensor([0]), torch.tensor([[1.0], [-1]])
loss = 3 * fused_linear_cross_entropy_loss(x, target, weight)
print(*(torch.autograd.grad(loss, x, retain_graph=True)[0].item() for _ in range(2)))
"""
# In flag-gems 5.0.2. Each sets `got`, which changes by over a tenth under `use_gems(include=[those names])`.
GEMS_FAULTS = {
    "celu": "got = F.celu(torch.tensor([-1e-8]))",
    "elu": "got = F.elu(torch.tensor([-1e-8]))",
    "expm1": "got = torch.tensor([1e-8]).expm1()",
    "softplus": "got = F.softplus(torch.tensor([-17.0]))",
    "log_sigmoid": "got = F.logsigmoid(torch.tensor([17.0]))",
    "hardsigmoid": "got = F.hardsigmoid(torch.tensor([0.0, 3, 0, 3])[::2])",
    "logit": "got = torch.tensor([[0.1, 0.2], [0.8, 0.9]]).T.logit()",
    "dot": "got = torch.tensor([1.0, 9, 1, 9])[::2].dot(torch.ones(2))",
    "sum": "got = torch.tensor([2048, 1, -2048, 0]).half().sum()",
    "var_mean": "got = torch.var_mean(10_000 + torch.arange(8.0).view(2, 4), -1)[0]",
    "batch_norm": "got = torch.tensor([[0.0], [8]]); F.batch_norm(got, None, None, training=True)",
    "group_norm": "got = F.group_norm(torch.arange(6.0).view(1, 6, 1), 2)",
    "layer_norm layer_norm_backward": (
        "x = torch.tensor([[[0.0, 1, 3], [0, 10, 30]]], requires_grad=True)\n"
        "got = torch.autograd.grad(F.layer_norm(x, (3,))[0, 1, 0], x)[0]"
    ),
    "embedding_backward": (
        "weight, upstream = torch.ones(2, 2, requires_grad=True), torch.tensor([[1.0, 2], [3, 4]]).T\n"
        "got = torch.autograd.grad(F.embedding(torch.tensor([0, 1]), weight), weight, upstream)[0]"
    ),
    "embedding embedding_backward": (
        "weight, indices = torch.ones(2, 1, requires_grad=True), torch.tensor([0, 1, 0, 1])[::2]\n"
        "got = torch.autograd.grad(F.embedding(indices, weight), weight, torch.ones(2, 1))[0]"
    ),
    "conv2d": (
        "weight = torch.ones(1, 2, 2, 2).to(memory_format=torch.channels_last).requires_grad_()\n"
        "got = torch.autograd.grad(F.conv2d(torch.arange(8.0).view(1, 2, 2, 2), weight).sum(), weight)[0]"
    ),
}
TRANSPOSED_LOGITS = """
from gems import flag_gems

logits = torch.zeros(2, 2, requires_grad=True)
try:
    flag_gems.cross_entropy_loss(logits.T, torch.tensor([0, 1])).backward()
except ValueError as error:
    print(error)
"""


def python(library, *arguments):
    if missing := [name for name in NEEDS[library] if not find_spec(name)]:
        pytest.skip(f"needs {', '.join(missing)}")
    done = subprocess.run([sys.executable, *arguments], cwd=ROOT, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


@pytest.mark.parametrize("library", SAMPLES)
def test_the_search_finds_the_faults_and_nothing_else(library):
    rows = [f"{FOLDER}/{library}_kernels.py::test[{name}]" for name in SAMPLES[library]]
    printed = python(library, "-m", "pytest", *rows)
    assert " passed" in printed
    assert " xfailed" in printed


def test_flas_second_backward_scales_the_gradient_twice():
    assert python("fla", "-c", PRELUDE + SECOND_BACKWARD).split() == ["-3.0", "-9.0"]


def test_each_fault_of_flag_gems_shows_without_ulpcheck():
    code = f"""
from gems import flag_gems

for names, fault in {GEMS_FAULTS!r}.items():
    exec(fault)
    right = got
    with flag_gems.use_gems(include=names.split()):
        exec(fault)
    print(names, got.tolist(), "for", right.tolist())
    assert not torch.allclose(got, right, 0.1, 1e-3 * right.abs().max().item())
"""
    print(python("gems", "-c", PRELUDE + code))


def test_flag_gems_cross_entropy_has_no_backward_for_transposed_logits():
    assert "not enough values to unpack" in python("gems", "-c", PRELUDE + TRANSPOSED_LOGITS)
