"""fp8 products on a GPU's own units, against the same product in float32."""

from functools import partial

import pytest
import torch

import ulpcheck
from tests.gpu.device import DEVICE, MARKS

E4M3, E5M2 = torch.float8_e4m3fn, torch.float8_e5m2
HAS_FP8 = not torch.cuda.is_available() or torch.cuda.get_device_capability() >= (8, 9)
pytestmark = [*MARKS, pytest.mark.skipif(not HAS_FP8, reason="this GPU has no fp8 units")]
SCALES = dict.fromkeys(["a_scale", "b_scale"], (2.0**-10, 2.0**10))
verify = partial(ulpcheck.verify, device=DEVICE, shape="example", backward=False, values=SCALES, examples=20)


def reference(a, b, a_scale, b_scale):
    return ((a.float() @ b.float().T) * a_scale * b_scale).bfloat16()


def scaled_mm(a, b, a_scale, b_scale):
    """cuBLAS wants aligned rows, and scales in memory of their own."""
    a, b, a_scale, b_scale = (
        x.clone(memory_format=torch.contiguous_format) for x in (a, b, a_scale, b_scale)
    )
    return torch._scaled_mm(a, b.T, a_scale, b_scale, out_dtype=torch.bfloat16)


def example(terms, first=E4M3):
    a, b = torch.randn(2, 32, terms, generator=torch.Generator().manual_seed(0))
    return tuple(x.to(DEVICE) for x in (a.to(first), b.to(E4M3), torch.tensor(0.3), torch.tensor(1.7)))


def judged(kernel, arguments):
    inputs = dict(zip(["a", "b", "a_scale", "b_scale"], arguments, strict=True))
    return ulpcheck.judge(reference, inputs, {"output": kernel(*arguments)})


@pytest.mark.parametrize("first", [E4M3, E5M2], ids=str)
@pytest.mark.parametrize("terms", [32, 512, 8192])
def test_a_product_of_ordinary_values_passes(terms, first):
    judgement = judged(scaled_mm, example(terms, first))
    assert judgement.verdict == "pass", str(judgement)


@pytest.mark.parametrize("terms", [32, 2048])
def test_a_product_passes_the_search(terms):
    verify(reference, scaled_mm, example=example(terms))


def test_a_scale_that_is_two_percent_off_fails():
    def kernel(a, b, a_scale, b_scale):
        return scaled_mm(a, b, a_scale * 1.02, b_scale)

    assert judged(kernel, example(8192)).verdict == "fail"


def test_a_product_that_drops_its_last_terms_fails():
    def kernel(a, b, a_scale, b_scale):
        return scaled_mm(a[:, :-16], b[:, :-16], a_scale, b_scale)

    with pytest.raises(ulpcheck.Failure, match="output is wrong"):
        verify(reference, kernel, example=example(2048))
