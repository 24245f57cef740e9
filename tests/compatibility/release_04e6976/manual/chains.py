# The Python blocks of docs/operators/chains.md.

import torch
import torch.nn.functional as F
import ulpcheck

LAYERS = {
    "permute": torch.permute,
    "linear": F.linear,
    "gelu": lambda x: F.gelu(x, approximate="tanh"),  # not the gelu that the stage names
}


def run(x, stages, parameters=None):
    for name, *pairs in stages:
        x = LAYERS[name](x, **{k: parameters[v] if k in ("weight", "bias") else v for k, v in pairs})
    return x


stages = (("permute", ("dims", (0, 2, 1))), ("gelu",), ("linear", ("weight", 0)))
try:
    ulpcheck.verify("chain", run, fixed={"stages": stages}, shape=(2, 3, 4))
except ulpcheck.Failure as failure:
    assert "stage 2, gelu(), the first that breaks" in str(failure)
