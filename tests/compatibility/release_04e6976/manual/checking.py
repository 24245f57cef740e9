# The Python blocks of docs/checking.md.

import torch
import ulpcheck


def my_softmax(x, dim=-1):
    weights = (x - x.amax(dim, keepdim=True)).exp()
    return weights / weights.sum(dim, keepdim=True)


report = ulpcheck.verify("softmax", my_softmax)
assert report.varied == ["input", "dim"]


def rows_only(x):
    return x.float().softmax(-1).to(x.dtype)


ulpcheck.verify("softmax", rows_only, dtype=torch.bfloat16, shape=(None, range(8, 257, 8)), examples=20)


x = torch.randn(4, 100)
judgement = ulpcheck.judge("softmax", {"input": x}, {"output": x.softmax(-1) * 1.001})
assert judgement.verdict == "fail"  # or "pass", or "inconclusive"
assert judgement.ratio > 1  # the worst error / bound
