"""liger-kernel's autotuned kernels, in every config. Run `pytest examples/outside/liger_autotuned.py`.

It needs `pip install --no-deps triton liger-kernel`.
"""

import re

import interpreter
import torch
import torch.nn.functional as F
from liger_kernel.ops import dyt, mlp

import ulpcheck

if interpreter.IS_ON:  # DyT's backward asks the device for its count of cores
    dyt.infer_device, dyt.get_npu_core_count = lambda: "npu", lambda: 2


def test_dynamic_tanh(device, rows):
    def reference(x, alpha, gamma, beta):
        return gamma * torch.tanh(alpha * x) + beta

    example = tuple(torch.randn(shape, device=device) for shape in [(3, 40), (1,), (40,), (40,)])
    shape = {"x": (rows, range(1, 8200))}
    report = ulpcheck.verify(reference, dyt.LigerDyTFunction.apply, example=example, shape=shape)
    assert re.search(r"(\d+) of \1 in _dyt_fwd_kernel, (\d+) of \2 in _dyt_bwd_kernel", str(report))


def test_gated_projection(device):
    """Each config's pre_hook sets the blocks of its tensor descriptors."""

    def reference(x, gate, up):
        return F.silu(F.linear(x, gate)) * F.linear(x, up)

    def kernel(x, gate, up):
        return mlp.gemm_swiglu(x, gate, up, 1.0, store_preact=False)[0]

    example = tuple(torch.randn(shape, device=device) for shape in [(1, 5, 16), (24, 16), (24, 16)])
    aligned = range(8, 137, 8)
    report = ulpcheck.verify(
        reference,
        kernel,
        example=example,
        shape={"x": (1, range(1, 130), aligned), "gate": (aligned, aligned)},
        layouts="contiguous",
        backward=False,
        contract=ulpcheck.Contract(tf32_matmul=device == "cuda"),
    )
    assert "triton.autotune: configs judged" in str(report)
