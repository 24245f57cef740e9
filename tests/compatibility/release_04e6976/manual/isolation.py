# The Python blocks of docs/isolation.md.

import ctypes

import torch
import ulpcheck


def softmax(x):
    if x.shape[-1] > 4:
        ctypes.string_at(0)
    return x.softmax(-1)


try:
    ulpcheck.verify("softmax", softmax, isolate=True, timeout=30, shape=(1, range(1, 9)))
except ulpcheck.Failure as failure:
    assert "forward was killed by SIGSEGV" in str(failure)


import torch
import ulpcheck


def skips_the_last(x):
    out = torch.empty(x.shape)
    out[..., :-1] = x.softmax(-1)[..., :-1]
    return out


try:
    ulpcheck.verify("softmax", skips_the_last, backward=False)
except ulpcheck.Failure as failure:
    assert "unwritten" in str(failure)


import torch
import ulpcheck

kernel = torch.compile(lambda x: x.softmax(-1), backend="aot_eager")
report = ulpcheck.verify("softmax", kernel, shape=(4, range(2, 200)), layouts="contiguous", examples=10)
assert "compiled code ran in" in str(report)
