"""The memory of a long run in which every step is watched.

python -m benchmarks.watch_memory [STEPS]
"""

import sys

import psutil
import torch
from torch import nn

import ulpcheck
from benchmarks.planted import REFERENCES, Fused


def main(steps: int = 1000) -> int:
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(16, 16, bias=False), Fused(nn.RMSNorm(16)))
    optimizer, watching = torch.optim.SGD(model.parameters(), 0.01), ulpcheck.watch(model, REFERENCES)
    for step in range(1, steps + 1):
        with watching as report:
            model(torch.randn(8, 16)).sin().mean().backward()
            optimizer.step()
            optimizer.zero_grad()
        if not step % 100:
            mebibytes = psutil.Process().memory_info().rss / 2**20
            print(f"step {step}: {mebibytes:.1f} MiB, {report.cases:,} calls, {report.verdict}", flush=True)
    return int(not watching.report)


if __name__ == "__main__":
    sys.exit(main(*map(int, sys.argv[1:])))
