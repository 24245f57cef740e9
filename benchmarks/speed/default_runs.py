"""Default runs of `verify`, on small examples. It uses only public names, so that a release can run it too.

python default_runs.py NAME [wrong] prints the CPU seconds, the peak MiB and the verdict.
"""

import copy
import resource
import sys
import time
from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn, randn

import ulpcheck

Pair = tuple[Any, Callable[..., Tensor], tuple[Tensor, ...] | None]  # a reference, a kernel, an example
CHUNK = 16


def rms_norm() -> Pair:
    def plain(x: Tensor, weight: Tensor) -> Tensor:
        return weight * (x * torch.rsqrt(x.pow(2).mean(-1, keepdim=True) + 1e-6))

    return plain, lambda x, weight: F.rms_norm(x, weight.shape, weight, 1e-6), (randn(4, 64), randn(64))


def mlp() -> Pair:
    def plain(x: Tensor, up: Tensor, down: Tensor) -> Tensor:
        return F.linear(F.gelu(F.linear(x, up)), down)

    example = randn(4, 16), randn(32, 16) / 4, randn(16, 32) / 6
    return plain, lambda x, up, down: F.gelu(x @ up.T) @ down.T, example


def encoder_layer() -> Pair:
    layer = nn.TransformerEncoderLayer(32, 4, 64, dropout=0.0, batch_first=True)
    return layer, copy.deepcopy(layer), (randn(2, 17, 32),)


def convolution_block() -> Pair:
    block = nn.Sequential(nn.Conv2d(8, 16, 3, padding=1), nn.BatchNorm2d(16), nn.MaxPool2d(2))
    return block, copy.deepcopy(block), (randn(4, 8, 32, 32),)


def recurrence() -> Pair:
    def steps(x: Tensor, gate: Tensor) -> Tensor:
        states = [torch.zeros_like(x[:, 0])]
        for step in range(x.shape[1]):
            states.append(gate[:, step].sigmoid() * states[-1] + x[:, step])
        return torch.stack(states[1:], 1)

    return steps, steps, (randn(2, 64, 8), randn(2, 64, 8))


def linear_attention() -> Pair:
    def plain(q: Tensor, k: Tensor, v: Tensor) -> Tensor:
        return (q @ k.mT).tril() @ v

    def chunked(q: Tensor, k: Tensor, v: Tensor) -> Tensor:
        state, outputs = q.new_zeros(*q.shape[:-2], q.shape[-1], v.shape[-1]), []
        for queries, keys, values in zip(*(torch.split(each, CHUNK, -2) for each in (q, k, v)), strict=True):
            outputs.append(queries @ state + plain(queries, keys, values))
            state = state + keys.mT @ values
        return torch.cat(outputs, -2)

    return plain, chunked, tuple(randn(1, 2, 32, 8) for _ in "qkv")


SMALL = {each.__name__: each for each in (rms_norm, mlp)}
DEEP = {each.__name__: each for each in (encoder_layer, convolution_block, recurrence, linear_attention)}
BUILT_IN = ("softmax", "layer_norm", "cross_entropy")


def _two_percent_off(kernel: Callable[..., Tensor]) -> Callable[..., Tensor]:
    if isinstance(kernel, nn.Module):
        kernel.register_forward_hook(lambda module, inputs, output: output * 1.02)
        return kernel
    return lambda *inputs: kernel(*inputs) * 1.02


def verdict(name: str, is_wrong: bool = False) -> str:
    torch.manual_seed(0)
    try:
        if name in BUILT_IN:
            return ulpcheck.verify(name).verdict
        reference, kernel, example = (SMALL | DEEP)[name]()
        kernel = _two_percent_off(kernel) if is_wrong else kernel
        return ulpcheck.verify(reference, kernel, example=example).verdict
    except (ulpcheck.Failure, ulpcheck.Inconclusive) as error:
        return error.report.verdict


if __name__ == "__main__":
    ulpcheck.verify("relu", shape=(1,), examples=1)  # the imports are no part of a run
    start = time.process_time()
    found = verdict(sys.argv[1], "wrong" in sys.argv[2:])
    print(time.process_time() - start, resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1024, found)
