"""Autotuned Triton kernels on a real GPU: each config that can launch is judged, and a wrong one is named."""

from functools import partial

import pytest

import ulpcheck
from tests.gpu.device import DEVICE, MARKS
from tests.helpers import needs_cuda

pytestmark = MARKS
verify = partial(ulpcheck.verify, device=DEVICE, backward=False, examples=0, seed=0)
FLAT = (range(1, 300),)


@pytest.fixture
def kernels():
    pytest.importorskip("triton")
    return pytest.importorskip("tests.gpu.tuned_kernels")


def test_a_static_assertion_rules_out_one_config_and_the_others_pass(kernels):
    with pytest.warns(ulpcheck.UncheckedWarning, match=r"cannot launch here.*_relu\(BLOCK=8,"):
        assert "4 of 5 in _relu" in str(verify("relu", kernels.relu, shape=FLAT))
    assert not kernels._relu.cache


@pytest.mark.parametrize("isolate", [False, True])
def test_a_stray_write_in_one_config_is_named_and_replayed(kernels, isolate):
    with pytest.raises(ulpcheck.Failure, match=r"(?s)outside output.*config: _relu\(BLOCK=64,") as caught:
        verify("relu", kernels.wrong_relu, shape=FLAT, isolate=isolate)
    for saved in (caught.value.token, caught.value.path):
        assert ulpcheck.replay(saved, kernels.wrong_relu).verdict == "fail"
        assert ulpcheck.replay(saved, kernels.relu).verdict == "pass"


@needs_cuda
def test_a_config_that_needs_too_much_shared_memory_is_no_fault(kernels):
    shape = dict.fromkeys(["input", "weight"], (range(1, 300), range(1, 300)))
    with pytest.warns(ulpcheck.UncheckedWarning, match="cannot launch here.*shared memory"):
        assert "2 of 3 in _product" in str(verify("linear", kernels.linear, dtype="float16", shape=shape))
