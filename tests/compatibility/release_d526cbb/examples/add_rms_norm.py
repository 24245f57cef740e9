"""A residual add fused with RMS norm: two outputs, and an option. Run this file to check `fused`."""

import torch.nn.functional as F

import ulpcheck
from ulpcheck import formula


@formula.operator(x="... width", residual="... width", weight="width", eps=[1e-5, 0.1])
def add_rms_norm(x, residual, weight, eps=1e-6):
    total = formula.stored(x + residual)
    normalised = formula.stored(formula.rms_norm(total, eps=eps))  # Llama's rounds before the weight
    return {"output": normalised * weight, "total": total}


def fused(x, residual, weight, eps):
    total = x + residual
    return {"output": F.rms_norm(total, weight.shape, weight, eps), "total": total}


if __name__ == "__main__":
    print(ulpcheck.verify(add_rms_norm, fused, dtype=["float32", "bfloat16"]))
