"""The generators from which a random kernel takes its seed."""

import random
from collections.abc import Iterator
from contextlib import contextmanager

import numpy as np
import torch


def seed_all(seed: int) -> None:
    """Triton kernels often take their seed from Python's or numpy's generator."""
    torch.manual_seed(seed)
    random.seed(seed)
    np.random.seed(seed % 2**32)


@contextmanager
def restoring_generators(device: torch.device) -> Iterator[None]:
    pythons, numpys = random.getstate(), np.random.get_state()
    others = range(torch.cuda.device_count()) if device.type == "cuda" else []
    try:
        with torch.random.fork_rng(devices=others):
            yield
    finally:
        random.setstate(pythons)
        np.random.set_state(numpys)
