"""The keywords of `verify` that say what a kernel supports and how it is called."""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch

from ulpcheck.errors import BadType, BadValue
from ulpcheck.oracles.contracts import Contract
from ulpcheck.oracles.formats import Array
from ulpcheck.props.cases.layouts import LAYOUTS
from ulpcheck.props.cases.sizes import Pin

EXAMPLE = "example"  # as a shape, or among the values


@dataclass
class Request:
    example: Any = None
    dtype: Any = None
    device: str | torch.device | None = None
    contract: str | Contract = "standard"
    backward: bool | Sequence[str] | None = None
    layouts: Sequence[str] = "any"
    shape: Any = None
    values: Mapping[str, Any] = field(default_factory=dict)
    nonfinite: bool | list[str] | None = None  # a list names the only tensors that it is for
    fixed: Mapping[str, Any] = field(default_factory=dict)
    vary: tuple[str, ...] = ()
    mutates: tuple[str, ...] = ()
    masks: Callable[..., Any] | None = None
    isolate: bool = False
    timeout: float = 60

    def __post_init__(self) -> None:
        # Such as model.parameters(), which each dtype needs again.
        self.example = list(self.example) if isinstance(self.example, Iterator) else self.example
        self.fixed, self.values, self.layouts = self.fixed or {}, self.values or {}, _layouts(self.layouts)
        self.vary, self.mutates = names_in(self.vary, "vary"), names_in(self.mutates, "mutates")
        if not isinstance(self.fixed, Mapping):
            raise BadType(f"fixed must map argument names to values, as in {{'dim': 0}}; got {self.fixed!r}")
        if not isinstance(self.values, Mapping):
            raise BadType(f"values must map arguments to ranges, as in {{'p': (0, 1)}}; got {self.values!r}")

    @property
    def kept(self) -> list[str]:
        """The arguments that keep the example's values, or have fixed ones."""
        return [*(name for name, each in self.values.items() if each == EXAMPLE), *self.fixed]

    @property
    def keeps_shapes(self) -> bool:
        return isinstance(self.shape, str) and self.shape == EXAMPLE

    def pins(self, first: str, example: Mapping[str, Array]) -> dict[str, Pin]:
        """A shape that names no tensor is the `first` one's."""
        shapes = dict.fromkeys(example, EXAMPLE) if self.keeps_shapes else self.shape
        if not isinstance(shapes, Mapping):
            shapes = {} if shapes is None else {first: shapes}
        found = {}
        for name, sizes in shapes.items():
            found[name] = pin(name, example[name].shape if name in example and sizes == EXAMPLE else sizes)
            if name in example and len(found[name]) != example[name].ndim:
                raise BadValue(f"the shape of {name} must have {example[name].ndim} axes, as in the example")
        return found


def pin(name: str, sizes: Any) -> Pin:
    remedy = f"the shape of {name} must be a tuple of sizes, ranges and Nones, as in (None, 4096)"
    if not isinstance(sizes, list | tuple):
        raise BadType(f"{remedy}; got {sizes!r}")
    found = tuple(range(size, size + 1) if type(size) is int else size for size in sizes)
    if not all(x is None or (isinstance(x, range) and x and x.start >= 0 and x.step > 0) for x in found):
        raise BadValue(f"{remedy}; got {sizes!r}")
    return found


def names_in(names: Iterable[str] | None, keyword: str) -> tuple[str, ...]:
    if not isinstance(names or (), Iterable):
        raise BadType(f"{keyword} must be a list of names, not {names!r}")
    return (names,) if isinstance(names, str) else tuple(names or ())


def _layouts(layouts: Sequence[str]) -> list[str]:
    asked = [str(name).replace("-", "_") for name in names_in(layouts, "layouts")]
    if asked != ["any"] and not (asked and set(asked) <= set(LAYOUTS)):
        raise BadValue(f'unknown layouts {layouts!r}; use "any", or some of {", ".join(LAYOUTS)}')
    return [name for name in LAYOUTS if name in asked or asked == ["any"]]
