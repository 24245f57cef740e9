"""Sixty more, written in the same way. Importing a module registers its pairs."""

from . import (  # noqa: F401
    attention,
    layers,
    library_attention,
    library_layers,
    library_losses,
    library_recurrences,
    losses,
    norms,
    optimisers,
    recurrences,
)
