"""One of two processes under DistributedDataParallel. Rank 1 has a gradient that is 1% off."""

import json
import os
import sys
from pathlib import Path

import torch
from torch import nn

import ulpcheck
from benchmarks.planted import REFERENCES, Fused

folder, rank = Path(sys.argv[1]), int(sys.argv[2])
os.environ["GLOO_SOCKET_IFNAME"] = "lo0" if sys.platform == "darwin" else "lo"
torch.distributed.init_process_group("gloo", (folder / "meeting").as_uri(), rank=rank, world_size=2)
torch.manual_seed(rank)
layers = nn.Sequential(nn.Linear(8, 16), Fused(nn.LayerNorm(16), "weight", lambda g: g * (1 + rank / 100)))
model = nn.parallel.DistributedDataParallel(layers)
with ulpcheck.watch(model, REFERENCES) as report:
    model(torch.randn(12, 8)).pow(3).mean().backward()
    torch.optim.SGD(model.parameters(), 0.1).step()
(folder / f"{rank}.json").write_text(json.dumps(report.to_json()))
torch.distributed.destroy_process_group()
