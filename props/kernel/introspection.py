"""What a function takes, and what its results were made from. Scripts get a copy of this file."""

import inspect
import sys
from collections.abc import Iterable
from typing import Any

import torch

# Since Python 3.14 annotations are evaluated here, and one may name what only a type checker imports.
_UNEVALUATED: dict[str, Any] = {"annotation_format": 4} if sys.version_info >= (3, 14) else {}


def signature_of(function: Any) -> inspect.Signature:
    """One that has none, as torch's own functions do, takes anything."""
    inner = inspect.unwrap(function, stop=lambda each: isinstance(each, torch.nn.Module))
    function = inner.forward if isinstance(inner, torch.nn.Module) else function
    try:
        return inspect.signature(function, **_UNEVALUATED)
    except (TypeError, ValueError):
        return inspect.signature(lambda *arguments, **keywords: None)


def leaves_behind(outputs: Iterable[torch.Tensor]) -> list[torch.Tensor]:
    """Those that backward would reach."""
    waiting, seen = [each.grad_fn for each in outputs], dict[Any, None]()
    while waiting:
        if (node := waiting.pop()) is not None and node not in seen:
            seen[node] = None
            waiting += [each for each, _ in node.next_functions]
    return [node.variable for node in seen if hasattr(node, "variable")]
