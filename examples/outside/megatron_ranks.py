"""megatron-core's vocabulary-parallel cross entropy, on two gloo ranks.

    for rank in 0 1; do python megatron_ranks.py file:///tmp/meeting $rank & done; wait

It passes without label smoothing. With it, each rank averages over its own share of the vocabulary.
"""

import os
import sys
from functools import partial

import torch
import torch.distributed as dist
from megatron.core import parallel_state
from megatron.core.tensor_parallel.cross_entropy import vocab_parallel_cross_entropy
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor import DTensor, Shard

import ulpcheck


def reference(logits, target, smoothing):
    """As its comments define it: the smoothing is spread over the classes other than the target."""
    classes = logits.shape[-1]
    log_p = logits.log_softmax(-1)
    share = smoothing * classes / (classes - 1)
    return -(1 - share) * log_p.gather(-1, target[..., None])[..., 0] - share * log_p.mean(-1)


def kernel(logits, target, smoothing, mesh):
    own = DTensor.from_local(logits, mesh).redistribute(placements=[Shard(2)]).to_local()
    return vocab_parallel_cross_entropy(own.contiguous().clone(), target.contiguous(), smoothing)


def main():
    os.environ["GLOO_SOCKET_IFNAME"] = "lo0" if sys.platform == "darwin" else "lo"
    dist.init_process_group("gloo", sys.argv[1], rank=int(sys.argv[2]), world_size=2)
    parallel_state.initialize_model_parallel(tensor_model_parallel_size=2)
    mesh, group = init_device_mesh("cpu", (2,)), dist.group.WORLD
    example = torch.linspace(-2, 2, 72).cos().view(4, 3, 6), torch.arange(12).view(4, 3) % 5
    for smoothing in (0.0, 0.1):
        pair = partial(reference, smoothing=smoothing), partial(kernel, smoothing=smoothing, mesh=mesh)
        try:
            found = ulpcheck.verify(*pair, example=example, shape="example", group=group).verdict
        except ulpcheck.Failure as failure:
            found = str(failure)
        # Without ulpcheck. Every rank should have the reference's loss.
        right, got = (each(torch.arange(6.0).view(1, 1, 6), torch.tensor([[5]])).item() for each in pair)
        print(
            f"rank {dist.get_rank()}, smoothing {smoothing}: {got:.4f} for {right:.4f}; {found}", flush=True
        )
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
