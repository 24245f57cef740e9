"""A Triton kernel: online softmax over the last axis. Run `pytest examples/outside/triton_softmax.py`.

It needs `pip install triton`.
"""

from functools import partial

import pytest
import torch
import triton
import triton.language as tl

import ulpcheck


@triton.jit
def softmax_rows(x, y, width, row_stride, column_stride, GUARD: tl.constexpr, BLOCK: tl.constexpr):
    row, lanes = tl.program_id(0).to(tl.int64), tl.arange(0, BLOCK)
    x, y = x + row * row_stride, y + row * width
    top, total = -float("inf"), 0.0
    for start in range(0, width, BLOCK):
        at = start + lanes
        block = tl.load(x + at * column_stride, at < width, -float("inf")).to(tl.float32)
        higher = tl.maximum(top, tl.max(block))
        shift = higher
        if GUARD:  # until a finite logit has come, the maximum is -inf, and -inf - -inf is NaN
            shift = tl.where(higher == -float("inf"), 0.0, higher)
        top, total = higher, total * tl.exp(top - shift) + tl.sum(tl.exp(block - shift))
    for start in range(0, width, BLOCK):
        at = start + lanes
        block = tl.load(x + at * column_stride, at < width).to(tl.float32)
        tl.store(y + at, tl.exp(block - top) / total, at < width)


def softmax(x, guard=True):
    y = x.new_empty(x.shape)
    softmax_rows[(len(x),)](x, y, x.shape[1], *x.stride(), GUARD=guard, BLOCK=8192)
    return y


def test_softmax(device, rows):
    dtypes = [torch.float32, torch.float16] + [torch.bfloat16] * (device == "cuda")
    ulpcheck.verify("softmax", softmax, dtype=dtypes, device=device, shape=(rows, None), backward=False)


@pytest.mark.xfail(raises=ulpcheck.Failure, strict=True, reason="NaN after a whole block of -inf")
def test_softmax_without_its_guard(device, rows):
    unguarded = partial(softmax, guard=False)
    ulpcheck.verify("softmax", unguarded, device=device, shape=(rows, None), backward=False)
