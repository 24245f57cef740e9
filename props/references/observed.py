"""What one traced call shows of a reference: its broadcasts, its sizes, and what it does with integers."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch

from ulpcheck.errors import OutsideDomain
from ulpcheck.oracles.formats import FLOATS
from ulpcheck.props.cases import dtypes
from ulpcheck.props.process.places import stack, users_code_names, users_place
from ulpcheck.props.references.trees import flat
from ulpcheck.props.tracing.overloads import tensors_in
from ulpcheck.props.tracing.table import Rule
from ulpcheck.props.tracing.trace import Trace

_BY_INDEX = ("gather", "scatter", "scatter_add", "scatter_reduce")
_COPIES = ("clone", "_to_copy", "constant_pad_nd", "repeat", "flip", "roll", "cat")
_ARITHMETIC = ("add", "sub", "mul", "div")
_SCALINGS = ("mul", "div", "abs", "clone", "_to_copy")
_READING_A_MASK = ("item", "nonzero", "index", "masked_select", "masked_scatter", "index_put")
# For matrix products: the position of the second factor, and the axis of it that is summed over.
_PRODUCTS = {"linear": (1, 1), "mm": (1, 0), "matmul": (1, 0), "addmm": (2, 0)}
_SLICES = {"slice": 1, "select": 1, "split": 2, "split_with_sizes": 2}  # each with the position of its axis

Broadcast = tuple[int, int]  # an operand, and an axis from the right
Pattern = dict[tuple[str, str], set[Broadcast]]  # by call and by the user's line


class Use(NamedTuple):
    below: int
    ignored: int | None = None
    is_lookup: bool = False  # any indices will do. Otherwise a kernel may count on the example's order.
    names_ignored: bool = False  # the reference says which index is ignored, so kernels must ignore it


def _index_uses(name: str, arguments: Sequence[Any]) -> dict[int, Use]:
    """By the ids of the tensors of indices that a call takes."""
    if name == "embedding":
        return {id(arguments[1]): Use(len(arguments[0]), is_lookup=True)}
    if name in ("cross_entropy_loss", "nll_loss_nd"):
        x, target, _, _, ignored = arguments[:5]
        is_named = ignored != -100 or users_code_names("ignore_index")
        return {id(target): Use(x.shape[min(x.ndim - 1, 1)], ignored, True, is_named)}
    if name in ("index_select", "gather", "index_add", "scatter_add"):
        x, dim, index = arguments[:3]
        takes_one = name == "gather" and index.shape[dim:][:1] == (1,)  # of each row
        return {id(index): Use(x.shape[dim] if x.ndim else 1, is_lookup=takes_one)}
    if name == "index":
        pairs = reversed(list(zip(arguments[1], arguments[0].shape, strict=False)))
        return {id(x): Use(size) for x, size in pairs if x is not None and x.dtype is not torch.bool}
    return {}


def _broadcasts(name: str, rule: Rule | None, arguments: Sequence[Any], result: Any) -> set[Broadcast] | None:
    """None for a call that never broadcasts. An axis that `squeeze` drops changes the later ones' meaning."""
    if name == "squeeze":
        return {(0, arguments[0].ndim - result.ndim)} - {(0, 0)}
    along = None
    if name in _BY_INDEX:  # these ignore the part of a tensor that a shorter index leaves over
        along, result = arguments[1:3]
    elif name != "expand" and not (rule and rule.is_elementwise):
        return None
    return {
        (at, axis)
        for at, each in enumerate(tensors_in(arguments))
        for axis in range(-min(each.ndim, result.ndim), 0)
        if each.shape[axis] != result.shape[axis] and along not in (axis, axis + result.ndim)
    }


def holding_to(pattern: Pattern, trace: Trace, given: Mapping[str, Any]) -> None:
    """At other sizes, a size of 1 can make a call broadcast that is not meant to."""

    def observe(name: str, rule: Rule | None, arguments: Sequence[Any], result: Any) -> None:
        found = _broadcasts(name, rule, arguments, result)
        if found and not found <= pattern.get((name, place := users_place(stack())), found):
            raise OutsideDomain(f"{name} broadcasts as it does not in the example{place}")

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

    def watch(self, trace: Trace, given: Mapping[str, Any]) -> None:
        # For each storage that holds an input, a copy of an integer one or a multiple of another: that input.
        self._sources = {each.untyped_storage(): name for name, each in given.items()}
        self._given, self._tensors = given, trace.tensors
        self.uses = {name: [] for name, each in given.items() if not each.is_floating_point()}
        trace.observe, trace.is_of_example = self._observe, True

    def finish(self, assigned: Mapping[str, torch.Tensor]) -> None:
        """Notes what the call changed, and lets go of the trace."""
        tensors = self._tensors
        self.has_dropout = bool(tensors.decisions.dropouts)
        self.written = {name for name, each in self._given.items() if tensors.memory(each).was_written}
        self.written_outside = tensors.written_outside()  # that are no argument and no buffer
        # The attributes and entries that are set to what it computed.
        self.assigned = [name for name, x in assigned.items() if tensors.knows(x) and tensors.varies(x)]
        del self._given, self._tensors, self._sources

    def _observe(self, name: str, rule: Rule | None, arguments: Sequence[Any], result: Any) -> None:
        if (found := _broadcasts(name, rule, arguments, result)) is not None:
            self.pattern.setdefault((name, users_place(stack())), set()).update(found)
        given, made = list(tensors_in(arguments)), list(tensors_in(result))
        is_view = bool(made) and any(made[0].untyped_storage() is x.untyped_storage() for x in given)
        for each in [x for x in flat("", arguments).values() if not isinstance(x, torch.Tensor)]:
            is_number = type(each) is float or (type(each) is int and name in _ARITHMETIC)
            (self.numbers if is_number else self.settings).append(each)
        if made and not is_view:
            self.sizes.append((name, max(each.numel() for each in made)))
        self.sizes += [(name, each) for each in _held_by_a_plain_kernel(name, arguments)]
        if rule and rule.rounds and not rule.is_step:
            self.dtypes.update(set(FLOATS) & {dtypes.name_of(each.dtype) for each in made})
        uses, integers = _index_uses(name, arguments), [x for x in given if not x.is_floating_point()]
        if name in _SLICES:
            self.indexed.append(given[0].shape[arguments[_SLICES[name]]])
        elif uses and name != "index":
            self.indexed += [each.below for each in uses.values()]
        elif integers:
            self.indexed.append([tuple(x.shape) for x in (given if name.startswith("index") else integers)])
        for each in [] if is_view else given:
            if (source := self._sources.get(each.untyped_storage())) in self.uses:
                self._enter_integers(source, each, name, arguments, result)
            elif source:
                self._enter_floats(source, each, name, arguments, result)

    def _enter_floats(self, source: str, x: torch.Tensor, name: str, arguments: Any, result: Any) -> None:
        if name in ("isnan", "isfinite") or (name in ("eq", "ne") and arguments[0] is arguments[1]):
            self.tested_for_nan.add(source)
        elif name in _SCALINGS and x is arguments[0]:
            self._sources[result.untyped_storage()] = source
        elif name in _PRODUCTS and x.ndim == self._given[source].ndim == 2:
            position, summed = _PRODUCTS[name]
            if x is arguments[position]:  # the inputs are contiguous, so a stride tells which axis that is
                self.fan_ins[source] = int(x.stride(summed) == 1)

    def _enter_integers(self, source: str, x: torch.Tensor, name: str, arguments: Any, result: Any) -> None:
        is_compared = name in ("eq", "ne") and not isinstance(arguments[1], torch.Tensor)  # with a number
        if name in _COPIES and not result.is_floating_point():
            self._sources[result.untyped_storage()] = source
        elif name in _READING_A_MASK if x.dtype is torch.bool else not is_compared:
            self.uses[source].append(_index_uses(name, arguments).get(id(x)))
