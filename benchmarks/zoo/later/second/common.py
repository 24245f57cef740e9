"""Pieces that these kernels share."""

import torch
from torch import Tensor

from benchmarks.zoo.parts import hand_written

BF16, FP16 = torch.bfloat16, torch.float16


def spliced(forward: Tensor, backward: Tensor) -> Tensor:
    """The values of `forward` with the gradient of `backward`."""
    return hand_written(lambda _: (forward.detach(), lambda grad: [grad]), backward)
