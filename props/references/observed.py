"""What one traced call shows of a reference: its broadcasts, its sizes, and what it does with integers."""

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch

from ulpcheck.errors import OutsideDomain
from ulpcheck.oracles.formats import FLOATS
from ulpcheck.props.cases import dtypes
from ulpcheck.props.process.internals import storage_key
from ulpcheck.props.process.places import stack, users_code_names, users_place
from ulpcheck.props.references.trees import flat
from ulpcheck.props.tracing.overloads import tensors_in
from ulpcheck.props.tracing.table import Rule
from ulpcheck.props.tracing.trace import Trace


def _along(arguments: Sequence[Any]) -> int:
    return int(arguments[0].shape[arguments[1]]) if arguments[0].ndim else 1


# For calls that index: the position of the indices, and from the arguments the size that they are below.
_INDEXING: dict[str, tuple[int, Callable[[Sequence[Any]], int]]] = {
    "embedding": (1, lambda a: a[0].shape[0]),
    "index_select": (2, _along),
    "gather": (2, _along),
    "index_add": (2, _along),
    "scatter_add": (2, _along),
    "cross_entropy_loss": (1, lambda a: a[0].shape[min(a[0].ndim - 1, 1)]),
    "nll_loss_nd": (1, lambda a: a[0].shape[min(a[0].ndim - 1, 1)]),
}
# Any indices will do for these. A kernel of the others may count on an example that is in order.
_LOOKUPS = ("embedding", "cross_entropy_loss", "nll_loss_nd")
_BY_INDEX = ("gather", "scatter", "scatter_add", "scatter_reduce")
_COPIES = ("clone", "_to_copy", "constant_pad_nd", "repeat", "flip", "roll", "cat")
_ARITHMETIC = ("add", "sub", "mul", "div")
_SCALINGS = ("mul", "div", "abs", "clone", "_to_copy")
# For matrix products: the position of the second factor, and the axis of it that is summed over.
_PRODUCTS = {"linear": (1, 1), "mm": (1, 0), "matmul": (1, 0), "addmm": (2, 0)}
_SLICES = ("slice", "select", "split", "split_with_sizes", "index_select", "gather", "index_add")

Broadcast = tuple[int, int]  # an operand, and an axis from the right
Pattern = dict[tuple[str, str], set[Broadcast]]  # by call and by the user's line


class Use(NamedTuple):
    below: int
    ignored: int | None
    is_lookup: bool
    names_ignored: bool = False  # the reference says which index is ignored, so kernels must ignore it


def broadcasts(name: str, rule: Rule | None, arguments: Sequence[Any], result: Any) -> set[Broadcast] | None:
    """None for a call that never broadcasts. An axis that `squeeze` drops changes the later ones' meaning."""
    if name == "squeeze":
        return {(0, arguments[0].ndim - result.ndim)} - {(0, 0)}
    if name in _BY_INDEX:  # these ignore the part of a tensor that a shorter index leaves over
        _, dim, index = arguments[:3]
        others = [axis for axis in range(-index.ndim, 0) if (axis - dim) % index.ndim]
        tensors = enumerate(tensors_in(arguments))
        return {
            (at, axis)
            for at, x in tensors
            for axis in others
            if x.ndim and x.shape[axis] != index.shape[axis]
        }
    if name != "expand" and not (rule and rule.is_elementwise):
        return None
    return {
        (at, axis)
        for at, each in enumerate(tensors_in(arguments))
        for axis in range(-each.ndim, 0)
        if each.shape[axis] != result.shape[axis]
    }


def holding_to(pattern: Pattern, trace: Trace, given: Mapping[str, Any]) -> None:
    """At other sizes, a size of 1 can make a call broadcast that is not meant to."""

    def observe(name: str, rule: Rule | None, arguments: Sequence[Any], result: Any) -> None:
        if (found := broadcasts(name, rule, arguments, result)) and not found <= pattern.get(
            _site(name), found
        ):
            raise OutsideDomain(f"{name} broadcasts as it does not in the example{users_place(stack())}")

    trace.observe = observe


def _held_by_a_plain_kernel(name: str, arguments: Sequence[Any]) -> list[int]:
    """The elements of intermediates that a fused call hides: attention's scores, and an unfolded input."""
    if "scaled_dot_product" in name and not name.endswith("backward"):
        query, key = arguments[:2]
        return [math.prod(query.shape[:-1]) * key.shape[-2]]
    if name in ("convolution", "_convolution"):
        x, weight, is_transposed = arguments[0], arguments[1], arguments[6]
        unfolded = x.numel() * math.prod(weight.shape[2:])
        # The output grows with the taps too: if it is transposed, or has a padding that follows them.
        taps = weight.numel() * math.prod(weight.shape[2:])
        return [unfolded, taps] if is_transposed or any(arguments[4]) else [unfolded]
    return []


def _site(name: str) -> tuple[str, str]:
    return name, users_place(stack())


@dataclass
class Observed:
    pattern: Pattern = field(default_factory=dict)
    sizes: list[tuple[str, int]] = field(default_factory=list)  # each call that computes, and its elements
    dtypes: set[str] = field(default_factory=set)  # that calls round to
    uses: dict[str, list[Use | None]] = field(default_factory=dict)  # of integer inputs; None is any other
    indexed: list[Any] = field(default_factory=list)  # the sizes that integers may be held against
    # The calls' arguments that they compute with; and those that choose an axis, a size or an algorithm.
    numbers: list[float] = field(default_factory=list)
    settings: list[Any] = field(default_factory=list)
    tested_for_nan: set[str] = field(default_factory=set)  # of the inputs
    fan_ins: dict[str, int] = field(default_factory=dict)  # each input that is a weight matrix, and that axis
    has_dropout: bool = False
    written: set[str] = field(default_factory=set)
    written_outside: list[torch.Tensor] = field(default_factory=list)  # that are no argument and no buffer
    assigned: list[str] = field(default_factory=list)  # attributes and entries, set to what it computed

    def watch(self, trace: Trace, given: Mapping[str, Any]) -> None:
        self._origins = {storage_key(x): name for name, x in given.items() if not x.is_floating_point()}
        self._multiples = {storage_key(x): name for name, x in given.items() if x.is_floating_point()}
        self._given, self._trace, self._alive = given, trace, list[Any]()
        self.uses = {name: [] for name in self._origins.values()}
        trace.observe, trace.is_of_example = self._observe, True

    def finish(self, assigned: Mapping[str, torch.Tensor]) -> None:
        """Also lets go of the trace."""
        tensors = self._trace.tensors
        self.has_dropout = bool(self._trace.dropouts and self._trace.dropouts.met)
        self.written = {name for name, each in self._given.items() if tensors.was_written(each)}
        self.written_outside = tensors.written_outside()
        self.assigned = [
            name for name, each in assigned.items() if tensors.knows(each) and tensors.varies(each)
        ]
        del self._given, self._trace, self._alive

    def _observe(self, name: str, rule: Rule | None, arguments: Sequence[Any], result: Any) -> None:
        if (found := broadcasts(name, rule, arguments, result)) is not None:
            self.pattern.setdefault(_site(name), set()).update(found)
        given, made = list(tensors_in(arguments)), list(tensors_in(result))
        is_view = bool(made) and storage_key(made[0]) in map(storage_key, given)
        for each in [x for x in flat("", arguments).values() if not isinstance(x, torch.Tensor)]:
            is_number = type(each) is float or (type(each) is int and name in _ARITHMETIC)
            (self.numbers if is_number else self.settings).append(each)
        if given and (source := self._multiples.get(storage_key(given[0]))):
            if name in ("isnan", "isfinite") or (name in ("eq", "ne") and arguments[0] is arguments[1]):
                self.tested_for_nan.add(source)
            elif name in _SCALINGS:
                self._multiples[storage_key(made[0])] = source
                self._alive.append(made[0])
        if name in _PRODUCTS:
            self._enter_weight(arguments[_PRODUCTS[name][0]], _PRODUCTS[name][1])
        if made and not is_view:
            self.sizes.append((name, max(each.numel() for each in made)))
        self.sizes += [(name, each) for each in _held_by_a_plain_kernel(name, arguments)]
        if rule and rule.rounds and not rule.is_step:
            self.dtypes.update(set(FLOATS) & {dtypes.name_of(each.dtype) for each in made})
        if name in _SLICES and given[0].ndim:
            axis = arguments[2 if "split" in name else 1] if len(arguments) > 1 + ("split" in name) else 0
            self.indexed.append(given[0].shape[axis])
        elif name in _INDEXING:
            self.indexed.append(_INDEXING[name][1](arguments))
        elif any(not each.is_floating_point() for each in given):
            self.indexed.append(
                [
                    tuple(each.shape)
                    for each in given
                    if name.startswith("index") or not each.is_floating_point()
                ]
            )
        for each in [] if is_view else given:
            if origin := self._origins.get(storage_key(each)):
                self._enter(origin, each, name, arguments, made)

    def _enter_weight(self, factor: torch.Tensor, summed: int) -> None:
        """The inputs are contiguous, so a stride tells which of their axes this is."""
        source = self._multiples.get(storage_key(factor))
        if source and factor.ndim == self._given[source].ndim == 2:
            self.fan_ins[source] = int(factor.stride(summed) == 1)

    def _enter(
        self, origin: str, tensor: torch.Tensor, name: str, arguments: Sequence[Any], made: list[Any]
    ) -> None:
        uses = self.uses[origin]
        if name in _COPIES and not made[0].is_floating_point():
            self._origins[storage_key(made[0])] = origin
            self._alive.append(made[0])
        elif name in _INDEXING and arguments[_INDEXING[name][0]] is tensor:
            ignored = (*arguments[4:], -100)[0] if "loss" in name else None
            is_named = ignored is not None and (ignored != -100 or users_code_names("ignore_index"))
            takes_one = name == "gather" and tensor.shape[arguments[1] :][:1] == (1,)  # of each row
            uses.append(Use(_INDEXING[name][1](arguments), ignored, name in _LOOKUPS or takes_one, is_named))
        elif name == "index" and tensor.dtype is not torch.bool and tensor is not arguments[0]:
            axis = next(at for at, each in enumerate(arguments[1]) if each is tensor)
            uses.append(Use(arguments[0].shape[axis], None, False))
        elif tensor.dtype is torch.bool:
            if name in ("item", "nonzero", "index", "masked_select", "masked_scatter", "index_put"):
                uses.append(None)
        elif name not in ("eq", "ne") or isinstance(arguments[1], torch.Tensor):
            uses.append(None)
