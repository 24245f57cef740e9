"""The CPU time of `check` on small cases, beside that of `assert_close` on the same results and gradients."""

import statistics
import time
from collections.abc import Callable
from functools import partial

import torch
import torch.nn.functional as F
from torch import Tensor

import ulpcheck
from benchmarks.zoo.entry import Kernel


def rms_norm(x: Tensor, weight: Tensor) -> Tensor:
    wide = x.float()
    return weight * (wide * torch.rsqrt(wide.pow(2).mean(-1, keepdim=True) + 1e-6)).to(x.dtype)


def swiglu(gate: Tensor, up: Tensor) -> Tensor:
    return F.silu(gate) * up


def usual_check(function: Kernel, example: list[Tensor]) -> None:
    found = []
    for _ in range(2):
        leaves = [each.clone().requires_grad_() for each in example]
        output = function(*leaves)
        found.append([output, *torch.autograd.grad(output, leaves, torch.ones_like(output))])
    torch.testing.assert_close(*found)


def milliseconds(work: Callable[[], object]) -> float:
    start = time.process_time()
    work()
    return 1000 * (time.process_time() - start)


def main() -> None:
    problems: dict[Kernel, list[tuple[int, ...]]] = {swiglu: [(4, 64), (4, 64)], rms_norm: [(4, 64), (64,)]}
    usual_check(swiglu, [torch.ones(2), torch.ones(2)])  # torch's own imports
    first = milliseconds(lambda: ulpcheck.check(torch.sin, torch.sin, example=torch.randn(4, 64)))
    print(f"the first call, with ulpcheck's imports: {first:.0f} ms")
    for function, shapes in problems.items():
        for dtype in (torch.float32, torch.bfloat16):
            example = [torch.randn(each, dtype=dtype) for each in shapes]
            ways = (
                partial(ulpcheck.check, function, function, example=example),
                partial(usual_check, function, example),
            )
            ours, usual = (statistics.median(milliseconds(each) for _ in range(15)) for each in ways)
            print(f"{function.__name__}, {dtype}: {ours:.0f} ms, which is {ours / usual:.0f} usual checks")


if __name__ == "__main__":
    main()
