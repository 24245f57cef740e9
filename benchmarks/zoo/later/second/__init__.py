"""The second set."""

from . import activations, adamw, attention, convolution, losses, norms, pooling, softmax  # noqa: F401
