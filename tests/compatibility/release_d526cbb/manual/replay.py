# The Python blocks of docs/replay.md.

import torch
import ulpcheck


def softmax(x):  # its maximum starts at zero
    weights = (x - x.amax(-1, keepdim=True).clamp(min=0).detach()).exp()
    return weights / weights.sum(-1, keepdim=True)


try:
    ulpcheck.verify("softmax", softmax)
except ulpcheck.Failure as failure:
    token, path = failure.token, failure.path

assert ulpcheck.replay(token, softmax).verdict == "fail"
assert ulpcheck.replay(path, lambda x: x.softmax(-1)).verdict == "pass"


comparison = ulpcheck.compare("softmax", softmax, None, shape=(None, 8), examples=0)  # None is torch's own
assert comparison.wrong == ["first"]
