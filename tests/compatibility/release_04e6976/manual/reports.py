# The Python blocks of docs/reports.md.

import torch
import ulpcheck

x = torch.randn(48, 1000)
y = x.softmax(-1)
y[:, 960:] *= 1.01  # as if the tail took another path

judgement = ulpcheck.judge("softmax", {"input": x}, {"output": y})
assert judgement.verdict == "fail"
judgement  # a map that is red at its right edge
