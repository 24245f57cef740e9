# The Python blocks of docs/contracts.md.

import torch
import ulpcheck

x = torch.randn(4, 8)
rough = {"output": x.softmax(-1) * (1 + 2e-5)}
contract = ulpcheck.Contract.named("standard").replace(exp_ulps=200)
assert ulpcheck.judge("softmax", {"input": x}, rough).verdict == "fail"
assert ulpcheck.judge("softmax", {"input": x}, rough, contract=contract).verdict == "pass"
