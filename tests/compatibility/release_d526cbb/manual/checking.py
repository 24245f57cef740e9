# The Python blocks of docs/checking.md.

import torch
import ulpcheck


def rms_norm(x, weight):
    return weight * (x * torch.rsqrt(x.pow(2).mean(-1, keepdim=True) + 1e-6))


def kernel(x, weight):
    return torch.nn.functional.rms_norm(x, weight.shape, weight, 1e-6)


x, weight = torch.randn(4, 64), torch.randn(64)
report = ulpcheck.verify(rms_norm, kernel, example=(x, weight))


def in_sequence(x):
    return x.cumsum(-1)


def by_differences(x):
    return x.sum(-1, keepdim=True) - x.flip(-1).cumsum(-1).flip(-1) + x


either = ulpcheck.either(in_sequence, by_differences)
ulpcheck.verify(either, by_differences, example=(torch.randn(3, 8),))


ulpcheck.verify("softmax", lambda x, dim: x.softmax(dim))


judgement = ulpcheck.judge(rms_norm, {"x": x, "weight": weight}, {"output": kernel(x, weight) * 1.001})
assert judgement.verdict == "fail"  # or "pass", or "inconclusive"
assert judgement.ratio > 1  # the worst error, divided by its bound


import hypothesis


@hypothesis.settings(max_examples=20, deadline=None)
@hypothesis.given(ulpcheck.cases("softmax"))
def test_softmax(case):
    assert "input" in case.arguments  # the tensors and options, by name
    case.check(lambda x: x.softmax(-1))  # raises ulpcheck.Failure
