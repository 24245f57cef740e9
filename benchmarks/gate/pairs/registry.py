"""What the gate knows about a pair, and the decorator that registers one."""

from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor

from benchmarks.gate.problem import Problem
from benchmarks.zoo.entry import Kernel

Sides = tuple[Kernel, Kernel, tuple[Tensor, ...]]  # the reference, the kernel and the example
Maker = Callable[[], Sides]


@dataclass(frozen=True)
class Pair:
    make: Maker
    fault: str | None  # a real fault of the kernel, which does not show on the example
    has_backward: bool  # either both sides have one or neither has, so no pair needs `backward=False`

    @property
    def folder(self) -> str:
        """That of a later set of pairs, or else "pair"."""
        *folders, _ = self.make.__module__.removeprefix(f"{__package__}.").split(".")
        return folders[0] if folders else "pair"

    def problem(self) -> Problem:
        with torch.random.fork_rng(devices=[]):
            torch.manual_seed(0)
            return Problem(*self.make())


PAIRS: dict[str, Pair] = {}


def pair(*, fault: str | None = None, has_backward: bool = True) -> Callable[[Maker], Maker]:
    def register(make: Maker) -> Maker:
        PAIRS[make.__name__] = Pair(make, fault, has_backward)
        return make

    return register
