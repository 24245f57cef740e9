"""One of two gloo ranks on the loopback address. It runs the named checks, and writes what came of each."""

import json
import os
import sys
import time
import warnings
from functools import partial
from pathlib import Path

import pytest
import torch
import torch.distributed as dist
import torch.nn.functional as F

import ulpcheck
from ulpcheck import api
from ulpcheck.props.search.budget import Budget

TIMEOUT = 8


def verify(reference, kernel, *example, **keywords):
    example = example or torch.randn(3, 4)  # other numbers on each rank
    keywords = {"examples": 0, "shape": "example", "layouts": "contiguous"} | keywords
    return ulpcheck.verify(reference, kernel, example=example, group=dist.group.WORLD, **keywords)


class Summed(torch.autograd.Function):
    """Over the ranks, in forward or else in backward."""

    @staticmethod
    def forward(ctx, x, in_forward):
        ctx.in_forward = in_forward
        return summed(x) if in_forward else x.clone()

    @staticmethod
    def backward(ctx, gradient):
        return gradient if ctx.in_forward else summed(gradient), None


def summed(x, op=dist.ReduceOp.SUM):
    dist.all_reduce(x := x.detach().contiguous().clone(), op)
    return x


def own_part(x):
    return Summed.apply(x, False).tensor_split(2, -1)[dist.get_rank()]


def row_sums(x):
    return Summed.apply(own_part(x).sum(-1), True)


def plain_sums(x):
    return x.sum(-1)


def smoothed(logits, target):
    return F.cross_entropy(logits, target, reduction="none", label_smoothing=0.1)


def parallel_loss(logits, target, is_mended):
    """As in Megatron-LM's issue 737, unless it is mended: the mean is over this rank's classes alone."""
    own = own_part(logits)
    own = own - summed(own.amax(-1, keepdim=True), dist.ReduceOp.MAX)
    classes = torch.arange(own.shape[-1]) + dist.get_rank() * own.shape[-1]
    picked = Summed.apply(torch.where(classes == target[:, None], own, 0).sum(-1), True)
    log_total = Summed.apply(own.exp().sum(-1), True).log()
    mean = Summed.apply(own.sum(-1), True) / logits.shape[-1] if is_mended else own.mean(-1)
    return log_total - 0.9 * picked - 0.1 * mean


def right():
    return verify(plain_sums, row_sums, time=60 if dist.get_rank() == 0 else 1e-3)


def one_rank_is_off():
    def kernel(x):
        return row_sums(x) * (1 + dist.get_rank() / 100)

    with pytest.raises(ulpcheck.Failure) as caught:
        verify(plain_sums, kernel, shape=None)
    again = partial(ulpcheck.replay, caught.value.token, operator=plain_sums, group=dist.group.WORLD)
    assert (again(kernel).verdict, again(row_sums).verdict) == ("fail", "pass")
    assert caught.value.report.failures[0].judgement.verdict == "fail"
    raise caught.value


def smoothing(is_mended):
    example = torch.randn(4, 6), torch.tensor([0, 2, 3, 5])
    return verify(smoothed, partial(parallel_loss, is_mended=is_mended), *example)


def partial_gradients():
    return verify(plain_sums, lambda x: Summed.apply(x.tensor_split(2, -1)[dist.get_rank()].sum(-1), True))


def nan_on_one_rank():
    """A NaN makes ulpcheck call the kernel again, which the other rank must do too."""
    return verify(plain_sums, lambda x: row_sums(x) * (torch.nan if dist.get_rank() else 1), backward=False)


def dtensor_result(factor=1):
    from torch.distributed.device_mesh import init_device_mesh
    from torch.distributed.tensor import DTensor, Shard

    mesh = init_device_mesh("cpu", (2,))

    def kernel(x):
        sharded = DTensor.from_local(x, mesh).redistribute(placements=[Shard(1)])
        return DTensor.from_local(sharded.to_local().tanh() * factor ** dist.get_rank(), mesh, [Shard(1)])

    return verify(torch.tanh, kernel)


def dtensor_module():
    from torch.distributed.device_mesh import init_device_mesh
    from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module

    def layers():
        return torch.nn.Sequential(torch.nn.Linear(4, 8), torch.nn.Tanh(), torch.nn.Linear(8, 4))

    plan = {"0": ColwiseParallel(), "2": RowwiseParallel()}
    return verify(layers(), parallelize_module(layers(), init_device_mesh("cpu", (2,)), plan))


def after(action, rank):
    """A kernel whose third call begins with `action` on one rank."""
    calls = []

    def kernel(x):
        calls.append(x.shape)
        if dist.get_rank() == rank and len(calls) >= 3:
            action()
        return row_sums(x)

    return verify(plain_sums, kernel, timeout=TIMEOUT)


CHECKS = {
    "right": right,
    "one rank is off": one_rank_is_off,
    "smoothing": partial(smoothing, False),
    "mended smoothing": partial(smoothing, True),
    "partial gradients": partial_gradients,
    "nan": nan_on_one_rank,
    "other shapes": lambda: verify(plain_sums, row_sums, torch.ones(3, 4 + dist.get_rank())),
    "other seeds": lambda: verify(plain_sums, row_sums, seed=dist.get_rank()),
    "other references": lambda: verify(lambda x: x.tensor_split(2)[dist.get_rank()], row_sums),
    "misuse on rank 0": lambda: verify(plain_sums, row_sums, dtype="float32" if dist.get_rank() else "real"),
    "misuse on rank 1": lambda: verify(plain_sums, row_sums, dtype="real" if dist.get_rank() else "float32"),
    "dtensor": dtensor_result,
    "wrong dtensor": partial(dtensor_result, 1.01),
    "dtensor module": dtensor_module,
    **{f"rank {rank} raises": partial(after, lambda: 1 / 0, rank) for rank in (0, 1)},
    **{f"rank {rank} dies": partial(after, lambda: os._exit(0), rank) for rank in (0, 1)},
    **{f"rank {rank} hangs": partial(after, lambda: time.sleep(1.5 * TIMEOUT), rank) for rank in (0, 1)},
}


def main(folder, rank, names):
    os.environ |= {"ULPCHECK_DIR": str(folder / f"cases of {rank}"), "ULPCHECK_SEED": str(rank)}
    os.environ["GLOO_SOCKET_IFNAME"] = "lo0" if sys.platform == "darwin" else "lo"
    dist.init_process_group("gloo", (folder / "meeting").as_uri(), rank=rank, world_size=2)
    warnings.simplefilter("ignore", ulpcheck.UncheckedWarning)
    api.Budget = partial(Budget, is_brief=True)
    torch.manual_seed(rank)
    found = {}
    for name in names:
        try:
            found[name] = "pass", str(CHECKS[name]())
        except Exception as error:
            found[name] = type(error).__name__, str(error)
        (folder / f"{rank}.json").write_text(json.dumps(found))


if __name__ == "__main__":
    main(Path(sys.argv[1]), int(sys.argv[2]), sys.argv[3:])
