# The Python blocks of docs/own-operator.md.

import torch.nn.functional as F

import ulpcheck
from ulpcheck import formula


@formula.operator(gate="... width", up="... width")
def swiglu(gate, up):
    return formula.stored(F.silu(gate)) * up


ulpcheck.verify(swiglu, lambda gate, up: F.silu(gate) * up, dtype="bfloat16", examples=20)
