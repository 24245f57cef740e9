"""Runs the examples on a GPU if there is one, and otherwise on the CPU, with Triton's interpreter."""

import os

import pytest
import torch

import ulpcheck

if not torch.cuda.is_available():
    os.environ["TRITON_INTERPRET"] = "1"  # Triton reads it on import


@pytest.fixture
def device():
    return "cuda" if torch.cuda.is_available() else "cpu"


@pytest.fixture
def rows(device):
    """The interpreter takes milliseconds for each row, whatever its width."""
    return range(1, 5000 if device == "cuda" else 4)


@pytest.fixture
def check(device, rows):
    def check(reference, kernel, *example, **keywords):
        defaults = {"shape": (rows, *[None] * (example[0].ndim - 1)), "device": device, "time": 20}
        ulpcheck.verify(reference, kernel, example=example, **defaults | keywords)

    torch.manual_seed(0)
    return check
