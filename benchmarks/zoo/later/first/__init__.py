"""The first set."""

from . import activations, attention, layers, losses, norms, optimisers, rows  # noqa: F401
