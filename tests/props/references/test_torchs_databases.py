"""A part of `python -m benchmarks.opinfo`: the oracle agrees with torch on its own samples.

It has a process of its own, since importing the databases freezes torch's flags.
"""

import subprocess
import sys
from pathlib import Path

import pytest

NAMES = (
    "addmm amax atan2 cat clamp cumprod cumsum einsum gather index_add index_put lerp logsumexp masked_fill "
    "pow roll scatter_add sort std topk tril unfold var_mean where nn.functional.conv_transpose2d "
    "nn.functional.glu nn.functional.kl_div nn.functional.huber_loss nn.functional.mish "
    "nn.BatchNorm1d nn.GRUCell nn.PReLU nn.RMSNorm"
)
PROGRAM = """
import sys, torch
from benchmarks import opinfo

opinfo.main(sys.argv[1:])
judgement = opinfo.judged(opinfo.Sample(lambda x: x.sin(), {"x": torch.randn(5, dtype=torch.float64)}))
judgement.outcome.outputs["grad_x"] = judgement.outcome.outputs["grad_x"] * 1.00001
print(opinfo.disagreement(judgement))
"""


@pytest.mark.thorough
def test_values_and_gradients_agree_in_float64_and_a_planted_error_does_not():
    pytest.importorskip("expecttest")
    command = [sys.executable, "-c", PROGRAM, *NAMES.split()]
    done = subprocess.run(command, cwd=Path(__file__).parents[3], capture_output=True, text=True)
    assert done.stdout.startswith("operators: 29 works\nmodules: 4 works\ngrad_x is "), (
        done.stdout + done.stderr
    )
