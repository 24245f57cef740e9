"""A table of kernels as one parametrised test."""

import pytest
import torch

import ulpcheck

ROWS = range(1, 5000 if torch.cuda.is_available() else 4)  # the interpreter takes milliseconds for each


def row(name, reference, kernel, *example, fault=None, time=20, **keywords):
    """`fault` is why the kernel must fail. The other keywords are `verify`'s."""
    marks = [pytest.mark.xfail(reason=fault, raises=ulpcheck.Failure, strict=True)] if fault else []
    keywords |= {"example": example, "time": time}
    return pytest.param(reference, kernel, keywords, id=name, marks=marks)
