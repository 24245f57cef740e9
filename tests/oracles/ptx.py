"""Runs a line of PTX on every element. Importing it needs Triton."""

import torch
import triton
import triton.language as tl

BLOCK = 1024


@triton.jit
def _apply(x, y, out, ASSEMBLY: tl.constexpr, BLOCK: tl.constexpr):
    at = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    operands = [tl.load(x + at), tl.load(y + at)]
    tl.store(out + at, tl.inline_asm_elementwise(ASSEMBLY, "=f,f,f", operands, tl.float32, True, 1))


def instruction(assembly, x, y):
    out = torch.empty_like(x)
    _apply[(x.numel() // BLOCK,)](x, y, out, assembly, BLOCK)
    return out
