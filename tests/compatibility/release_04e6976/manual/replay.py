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


def by_logsumexp(x):
    return (x - x.logsumexp(-1, keepdim=True)).exp()


small = {"shape": (range(1, 4), range(1, 40)), "backward": False, "examples": 0}

comparison = ulpcheck.compare("softmax", None, by_logsumexp, **small)  # None is torch's own
assert comparison.conclusion == "both are right, and merely differ"

assert ulpcheck.compare("softmax", softmax, by_logsumexp, **small).wrong == ["first"]
