# The Python blocks of docs/operators.md.

from functools import partial

import torch
import ulpcheck

ulpcheck.verify("adamw", partial(torch.optim.AdamW, fused=True), layouts="contiguous", examples=0)
