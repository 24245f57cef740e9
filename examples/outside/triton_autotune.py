"""An autotuned Triton kernel, of which one config in four is wrong.

Run `pytest examples/outside/triton_autotune.py`. It needs `pip install triton`.
"""

from functools import partial

import pytest
import torch
import triton
import triton.language as tl

import ulpcheck

CONFIGS = [
    triton.Config({"BLOCK": block, "SPLIT": split}, num_warps=warps)
    for block, split, warps in [(512, 1, 4), (1024, 1, 4), (512, 2, 4), (2048, 1, 8)]
]


@triton.autotune(CONFIGS, key=["width"], reset_to_zero=["y"])
@triton.jit
def row_products(x, w, y, width, MENDED: tl.constexpr, BLOCK: tl.constexpr, SPLIT: tl.constexpr):
    """SPLIT programs share the blocks of a row."""
    row, part = tl.program_id(0).to(tl.int64), tl.program_id(1)
    share = tl.cdiv(width, BLOCK * SPLIT)
    if not MENDED:  # this drops the last of an odd number of blocks
        share = tl.maximum(tl.cdiv(width, BLOCK) // SPLIT, 1)
    total = tl.zeros((BLOCK,), tl.float32)
    for block in range(part * share, (part + 1) * share):
        at = block * BLOCK + tl.arange(0, BLOCK)
        total += tl.load(x + row * width + at, at < width, 0.0) * tl.load(w + at, at < width, 0.0)
    tl.atomic_add(y + row, tl.sum(total))


def reference(x, w):
    return (x * w).sum(-1)


def kernel(x, w, mended=True):
    y = x.new_zeros(len(x))
    row_products[lambda meta: (len(x), meta["SPLIT"])](x.contiguous(), w.contiguous(), y, x.shape[1], mended)
    return y


def verify(kernel, device, rows):
    example = torch.randn(3, 100, device=device), torch.randn(100, device=device)
    return ulpcheck.verify(reference, kernel, example=example, shape={"x": (rows, None)}, backward=False)


def test_every_config(device, rows):
    assert "4 of 4 in row_products" in str(verify(kernel, device, rows))


@pytest.mark.xfail(raises=ulpcheck.Failure, strict=True, reason="SPLIT=2 drops a third block")
def test_one_wrong_config(device, rows):
    verify(partial(kernel, mended=False), device, rows)
