"""SwiGLU: an operator of your own in three lines. Run this file to check `fused`."""

import torch.nn.functional as F

import ulpcheck
from ulpcheck import formula


@formula.operator(gate="... width", up="... width")
def swiglu(gate, up):
    return formula.stored(F.silu(gate)) * up  # `stored` admits a kernel that rounds here


def fused(gate, up):
    return F.silu(gate) * up


if __name__ == "__main__":
    print(ulpcheck.verify(swiglu, fused, dtype=["float32", "bfloat16"]))
