# The Python blocks of docs/quantised.md.

import torch
import ulpcheck


def to_fp8(x):
    scale = x.abs().amax(-1, keepdim=True).clamp(min=1e-12) / 448
    return (x / scale).clamp(-448, 448).to(torch.float8_e4m3fn), scale


def test_to_fp8():
    ulpcheck.verify("quantize", to_fp8, fixed={"format": "e4m3", "block": "row"})
