"""Kernels at real training sizes, written without running ulpcheck on them, and kept out of the main zoo.

Score one by `ulpcheck.verify(entry.operator, entry.kernel, dtype=entry.dtypes[0], **entry.settings)`.
Only the `*_faulty` modules say what the faults are, so the rest can be read without spoiling the set.
"""

from . import (  # noqa: F401
    adamw_correct,
    adamw_faulty,
    attention_correct,
    attention_faulty,
    formulas_correct,
    formulas_faulty,
    losses_correct,
    losses_faulty,
    norms_correct,
    norms_faulty,
    products_correct,
    products_faulty,
)
from .registry import CORRECT, FAULTY, PROBLEM_OF

__all__ = ["CORRECT", "FAULTY", "PROBLEM_OF"]
