# The Python blocks of docs/watch.md.

import torch
import ulpcheck


class FusedNorm(torch.nn.RMSNorm):
    pass


def plain_norm(module, x):
    return x * torch.rsqrt(x.pow(2).mean(-1, keepdim=True) + module.eps) * module.weight


model = torch.nn.Sequential(torch.nn.Linear(32, 32), FusedNorm(32, 1e-6))
optimizer = torch.optim.AdamW(model.parameters())

with ulpcheck.watch(model, references={FusedNorm: plain_norm}) as report:
    model(torch.randn(8, 32)).sin().mean().backward()
    optimizer.step()

assert report.verdict == "pass", report
