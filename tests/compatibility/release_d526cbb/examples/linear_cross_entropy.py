"""A linear layer fused with cross entropy, a chunk of tokens at a time. Run this file to check `fused`."""

import torch.nn.functional as F

import ulpcheck
from ulpcheck import formula


@formula.operator(
    formula.axis("tokens", range(1, 5000)),
    x="tokens hidden",
    weight="classes hidden",
    target=formula.indices("tokens", below="classes", ignored="ignore_index"),
    ignore_index=[-1],
)
def linear_cross_entropy(x, weight, target, ignore_index=-100):
    return F.cross_entropy(formula.stored(x @ weight.T), target, ignore_index=ignore_index)


def fused(x, weight, target, ignore_index):
    wide, chunks = weight.float(), zip(x.float().split(256), target.split(256), strict=True)
    total = sum(F.cross_entropy(h @ wide.T, t, ignore_index=ignore_index, reduction="sum") for h, t in chunks)
    return (total / (target != ignore_index).sum()).to(x.dtype)


if __name__ == "__main__":
    print(ulpcheck.verify(linear_cross_entropy, fused, dtype=["float32", "bfloat16"]))
