"""A kernel's own parameters, which no case draws, so that the report can say that they went unchecked."""

from collections.abc import Iterable, Sequence

import torch

from ulpcheck.props.cases.states import listed
from ulpcheck.props.kernel.introspection import leaves_behind


def behind(outputs: Iterable[torch.Tensor], kernel: object) -> tuple[str, ...]:
    """Autograd's graph has them even if the kernel only wraps a module."""
    reached = [each for each in leaves_behind(outputs) if isinstance(each, torch.nn.Parameter)]
    module = getattr(kernel, "__self__", kernel)
    named = module.named_parameters() if reached and isinstance(module, torch.nn.Module) else []
    names = {id(each): name for name, each in named}
    return tuple(sorted(names.get(id(each), f"one of shape {tuple(each.shape)}") for each in reached))


def warning(names: Sequence[str]) -> str:
    return (
        f"warning: the kernel's own parameters ({listed(list(names))}) were not checked: "
        "they kept their values, and their gradients were not judged; to check them, make each an argument "
        "of the kernel, as with torch.func.functional_call"
    )
