"""Triton's kernels on a real GPU: the correct ones pass, and a slight fault in each fails."""

from functools import partial

import pytest

import ulpcheck
from tests.gpu.device import DEVICE, MARKS
from tests.helpers import needs_cuda

pytestmark = MARKS
# On a CPU, Triton's interpreter runs them, which is slow.
ROWS, LENGTH, MANY = (
    (range(1, 3), range(1, 521), 1) if DEVICE == "cpu" else (range(1, 4097), range(1, 4100), None)
)
verify = partial(ulpcheck.verify, device=DEVICE, examples=0 if DEVICE == "cpu" else 40, seed=0)
HEADS = dict.fromkeys(["key", "value"], (MANY, MANY, range(1, 4100), 64)) | {"query": (MANY, MANY, ROWS, 64)}
NORM = {"shape": (ROWS, range(1, 4097)), "fixed": {"eps": 1e-6}}
PRODUCT = {"shape": {"input": (ROWS, LENGTH), "weight": (ROWS, LENGTH)}, "backward": False}


@pytest.fixture
def kernels(request):
    pytest.importorskip("triton")
    if DEVICE == "cpu" and "bfloat16" in request.node.name:
        pytest.skip("Triton's interpreter has no bfloat16")
    return pytest.importorskip("tests.gpu.triton_kernels")


@pytest.mark.parametrize(
    ("dtype", "precision", "is_tf32"),
    [
        ("bfloat16", "tf32", False),
        ("float16", "tf32", False),
        ("float32", "tf32", True),
        ("float32", "ieee", False),
    ],
)
def test_a_product_passes(kernels, dtype, precision, is_tf32):
    contract = ulpcheck.Contract(tf32_matmul=is_tf32, reduced_precision_sums=False)
    verify("linear", partial(kernels.linear, precision=precision), dtype=dtype, contract=contract, **PRODUCT)


@needs_cuda
def test_tf32_fails_unless_the_contract_admits_it(kernels):
    with pytest.raises(ulpcheck.Failure, match=r"(?i)tf32"):
        verify("linear", kernels.linear, contract=ulpcheck.Contract(tf32_matmul=False), **PRODUCT)


@pytest.mark.parametrize("dtype", ["bfloat16", "float16"])
def test_attention_passes(kernels, dtype):
    verify("scaled_dot_product_attention", kernels.attention, dtype=dtype, shape=HEADS, backward=False)


def test_attention_that_drops_one_key_of_many_fails(kernels):
    def drops_a_key(query, key, value):
        kept = key.shape[2] - (key.shape[2] >= 512)
        return kernels.attention(query, key[:, :, :kept], value[:, :, :kept])

    with pytest.raises(ulpcheck.Failure, match="output"):
        verify("scaled_dot_product_attention", drops_a_key, dtype="float16", shape=HEADS, backward=False)


@pytest.mark.parametrize("dtype", ["bfloat16", "float32"])
def test_rms_norm_passes(kernels, dtype):
    verify("rms_norm", kernels.rms_norm, dtype=dtype, **NORM)
