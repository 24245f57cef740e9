"""What is said of a kernel in Triton's interpreter. Triton is stood in for by the one class that is watched.

tests/test_outside_examples.py checks the same with Triton itself.
"""

import sys
from types import SimpleNamespace

import numpy as np
import pytest
import torch

import ulpcheck
from tests.helpers import verify

SMALL = {"shape": (2, 3), "layouts": "contiguous", "backward": False, "examples": 1}


class GridExecutor:
    def __init__(self, fn):
        self.fn = fn

    def __call__(self, *arguments):
        return self.fn(*arguments)


def load():
    sys.modules.setdefault("triton.runtime.interpreter", SimpleNamespace(GridExecutor=GridExecutor))


@pytest.fixture(autouse=True)
def _no_real_interpreter(monkeypatch):
    monkeypatch.setitem(sys.modules, "triton.runtime.interpreter", None)
    del sys.modules["triton.runtime.interpreter"]


def interpreted(x):
    load()  # as late as a kernel can
    return GridExecutor(lambda x: x.float().softmax(-1).to(x.dtype))(x)


def test_a_pass_says_so():
    assert "interpreted: " in str(ulpcheck.verify("softmax", interpreted, **SMALL))


def test_a_failure_says_so():
    with pytest.raises(ulpcheck.Failure, match="interpreted: "):
        ulpcheck.verify("softmax", lambda x: 2 * interpreted(x), **SMALL)


@pytest.mark.parametrize("dtype", [torch.bfloat16, {"output": torch.bfloat16}])
def test_bfloat16_is_refused(dtype):
    with pytest.raises(ValueError, match="use float16 or float32"):
        ulpcheck.verify("softmax", interpreted, dtype=dtype, **SMALL)


def test_other_kernels_in_the_process_are_left_alone():
    load()
    report = ulpcheck.verify("softmax", lambda x: x.float().softmax(-1).bfloat16(), dtype="bfloat16", **SMALL)
    assert "interpreted: " not in str(report)


@pytest.mark.filterwarnings("error")
def test_numpys_warnings_are_not_the_kernels_fault():
    def overflows(x):
        np.exp(np.float32(1000))
        return x.softmax(-1)

    load()
    assert ulpcheck.verify("softmax", lambda x: GridExecutor(overflows)(x), **SMALL).verdict == "pass"


def test_the_interpreters_own_calls_of_torch_leave_the_guard_bands_on():
    def launch(x):
        return [x.dim() for _ in range(1100)]

    def kernel(x):
        GridExecutor(launch)(x)
        guarded.append(hasattr(torch.empty_like(x).untyped_storage(), "is_between_bands"))
        return x.softmax(-1)

    load()
    guarded = []
    verify("softmax", kernel, **SMALL)
    assert guarded[1:]
    assert all(guarded)
