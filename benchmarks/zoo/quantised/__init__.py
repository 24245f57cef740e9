"""Correct and faulty quantisers and scaled products, in a registry of their own.

They need only torch. Every tensor core here is emulated, by `parts.tensor_core`.
"""

from . import products, quantisers  # noqa: F401
from .registry import CORRECT, FAULTY

__all__ = ["CORRECT", "FAULTY"]
