"""One of two processes that train under FSDP2 or tensor parallelism. It writes what `watch` found."""

import json
import os
import sys
from contextlib import nullcontext
from pathlib import Path

import torch
import torch.nn.functional as F
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard
from torch.distributed.tensor import Shard
from torch.distributed.tensor.parallel import (
    ColwiseParallel,
    RowwiseParallel,
    SequenceParallel,
    parallelize_module,
)

import ulpcheck
from tests.watch.models import Norm, plain_norm


class Block(nn.Module):
    def __init__(self, factor):
        super().__init__()
        self.up, self.norm, self.down = nn.Linear(16, 32), Norm(16, factor), nn.Linear(32, 16)

    def forward(self, x):
        return self.down(F.gelu(self.up(self.norm(x))))


def plain_block(module, x):
    return module.down(F.gelu(module.up(plain_norm(module.norm, x))))


def plain_linear(module, x):
    return F.linear(x, module.weight, module.bias)


def by_blocks(model, mesh, **keywords):
    for each in [*model, model]:
        fully_shard(each, mesh=mesh, **keywords)


def in_bfloat16(model, mesh):
    by_blocks(model, mesh, mp_policy=MixedPrecisionPolicy(torch.bfloat16, torch.float32))


def by_layers(model, mesh):
    for block in model:
        fully_shard(block.norm, mesh=mesh)
    by_blocks(model, mesh)


def by_features(model, mesh):
    parallelize_module(model, mesh, {"*.up": ColwiseParallel(), "*.down": RowwiseParallel()})


def by_features_in_bfloat16(model, mesh):
    by_features(model.bfloat16(), mesh)


def by_tokens_too(model, mesh):
    up, down = ColwiseParallel(input_layouts=Shard(1)), RowwiseParallel(output_layouts=Shard(1))
    parallelize_module(model, mesh, {"*.norm": SequenceParallel(), "*.up": up, "*.down": down})


LAYERS, BLOCKS = {Norm: plain_norm, nn.Linear: plain_linear}, {Block: plain_block}
# How each is sharded, its references, and whether each rank has data of its own.
STACKS = {
    "fsdp": (by_blocks, {Norm: plain_norm}, True),
    "fsdp in bfloat16": (in_bfloat16, BLOCKS, True),
    "fsdp below the reference": (by_layers, BLOCKS, True),
    "tensor": (by_features, BLOCKS, False),
    "tensor in bfloat16": (by_features_in_bfloat16, BLOCKS, False),
    "sequence": (by_tokens_too, LAYERS, True),
    "sequence below the reference": (by_tokens_too, BLOCKS, True),
}


def trained(name, mesh, factor, is_watched):
    """The report, and the bits of this rank's losses and weights. A second step meets what the first left."""
    shard, references, has_own_data = STACKS[name]
    torch.manual_seed(0)
    shard(model := nn.Sequential(Block(1), Block(factor)), mesh)
    optimizer, state = torch.optim.AdamW(model.parameters(), foreach=False), []
    watching = ulpcheck.watch(model, references, every=2) if is_watched else nullcontext()
    torch.manual_seed(mesh.get_rank() if has_own_data else 0)
    for _ in range(2):
        with watching as report:
            state.append(
                loss := model(torch.randn(2, 6, 16).to(model[0].up.weight.dtype)).float().sin().mean()
            )
            loss.backward()
            optimizer.step()
            optimizer.zero_grad()
    state += [getattr(each, "_local_tensor", each) for each in model.parameters()]
    return report, [each.detach().flatten().view(torch.uint8).tolist() for each in state]


def main(folder, rank):
    os.environ["GLOO_SOCKET_IFNAME"] = "lo0" if sys.platform == "darwin" else "lo"
    torch.distributed.init_process_group("gloo", (folder / "meeting").as_uri(), rank=rank, world_size=2)
    mesh, found = init_device_mesh("cpu", (2,)), {}
    for name in STACKS:
        (right, bits), (wrong, _) = (trained(name, mesh, factor, True) for factor in (1, 1.05))
        is_unchanged = bits == trained(name, mesh, 1, False)[1]
        found[name] = {"right": right.to_json(), "wrong": wrong.to_json(), "is_unchanged": is_unchanged}
    (folder / f"{rank}.json").write_text(json.dumps(found))
    torch.distributed.destroy_process_group()


if __name__ == "__main__":
    main(Path(sys.argv[1]), int(sys.argv[2]))
