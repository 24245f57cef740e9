"""Model-written pairs of a plain reference and a fast kernel. Importing a module registers its pairs."""

from . import elementwise, first, libraries, losses, products, rows, second  # noqa: F401
from .registry import PAIRS, Pair

__all__ = ["PAIRS", "Pair"]
