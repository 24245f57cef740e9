"""False alarms on correct random kernels: one `check` of new values for each seed.

python -m benchmarks.random_alarms [SEEDS]
"""

import sys

import torch
import torch.nn.functional as F
from torch import Tensor

import ulpcheck


def dropout_add(x: Tensor, residual: Tensor) -> Tensor:
    return residual + F.dropout(x, 0.1)


def own_dropout_add(x: Tensor, residual: Tensor) -> Tensor:
    generator = torch.Generator().manual_seed(int(torch.randint(2**31, ())))
    return residual + torch.where(torch.rand(x.shape, generator=generator) < 0.9, x / 0.9, 0)


def cast(x: Tensor) -> Tensor:
    return x.bfloat16()


def stochastic_cast(x: Tensor) -> Tensor:
    """Random low bits are added, and then cut off."""
    bits = x.contiguous().view(torch.int32) + torch.randint(2**16, x.shape, dtype=torch.int32)
    return (bits & -(2**16)).view(torch.float32).bfloat16()


def main(seeds: int) -> int:
    stochastic, alarms = ulpcheck.Contract().replace(rounding="stochastic"), {"dropout": 0, "rounding": 0}
    for seed in range(seeds):
        torch.manual_seed(seed)
        x, residual = torch.randn(2, 32, 64)
        try:
            ulpcheck.check(dropout_add, own_dropout_add, example=(x, residual), seed=seed)
        except AssertionError:
            alarms["dropout"] += 1
        try:
            ulpcheck.check(cast, stochastic_cast, example=x, seed=seed, backward=False, contract=stochastic)
        except AssertionError:
            alarms["rounding"] += 1
    print(f"false alarms in {seeds} seeds: {alarms}")
    return sum(alarms.values())


if __name__ == "__main__":
    sys.exit(main(int(sys.argv[1]) if sys.argv[1:] else 2000))
