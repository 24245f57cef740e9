"""The table of ATen operators, and how one of its rules is applied. The modules of aten/ fill it.

A rule takes all the operator's positional arguments, and gives its result in working precision. That may have
more or fewer axes of size 1 than torch's. Floating-point tensors come as Bounded arrays, and the others as
numpy's. An operator with no rule is taken apart by torch's own decomposition; so is one whose rule returns
NotImplemented. In-place, `out=` and `_foreach` variants, and views, need none.
"""

from collections.abc import Callable, Mapping, Sequence
from contextvars import ContextVar
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import torch

from ulpcheck.errors import OutsideDomain, Untraceable
from ulpcheck.oracles.bounded import Bounded
from ulpcheck.oracles.formats import FLOATS
from ulpcheck.oracles.functions import rounded
from ulpcheck.props.cases import dtypes
from ulpcheck.props.process.places import stack, users_place
from ulpcheck.props.tracing import rounding
from ulpcheck.props.tracing.overloads import Overload, mapped, tensors_in
from ulpcheck.props.tracing.tensors import Tensors, refusal

# What these say of a result, the real call's result says too.
_OF_THE_RESULT = ("dtype", "layout", "device", "pin_memory", "memory_format", "non_blocking")


class Rule(NamedTuple):
    function: Callable[..., Any]
    steps: int = 1  # how often torch's backward rounds a gradient on its way through
    rounds: bool = True  # or else it only moves, picks or compares numbers
    is_step: bool = False  # a staircase, such as floor
    is_elementwise: bool = False  # all its tensors are then Bounded, masks and integers too
    unread: tuple[int, ...] = ()  # what forward saved, which the rule works out again; it is given None
    updated: tuple[int, ...] = ()  # the arguments that it may change, which its schema does not say


RULES: dict[str, Rule] = {}
CALL: ContextVar["Call"] = ContextVar("call")  # whose rule is running


def define(rules: Mapping[str, Callable[..., Any]], **traits: Any) -> None:
    """A key may hold several names, between spaces."""
    for names, function in rules.items():
        for name in names.split():
            assert name not in RULES, name
            RULES[name] = Rule(function, **traits)


@dataclass
class Call:
    """Of an operator that has a rule. It has been run for real, and gave `result`."""

    tensors: Tensors
    op: Overload
    rule: Rule
    arguments: Sequence[Any]
    keywords: Mapping[str, Any]
    result: Any
    varies: bool

    def __post_init__(self) -> None:
        self._first = first = next(tensors_in(self.result))
        self.dtype = dtypes.name_of(first.dtype)
        # That which its steps may round to. A comparison's is that of its operands.
        self.format = self.tensors.format(first)
        if not first.is_floating_point() and self.rule.is_elementwise and self.tensors.rounds:
            given = self.arguments
            common = torch.result_type(*given) if len(given) == 2 else given[0].dtype
            self.format = FLOATS.get(dtypes.name_of(common))

    def applied(self) -> Any:
        """The real result, now bound to the rule's."""
        keywords = {key: each for key, each in self.keywords.items() if key not in _OF_THE_RESULT}
        operands, keywords = mapped(self._operand, (self.arguments, keywords))
        try:
            found = self.within(self.rule.function, *operands, **keywords)
        except (ValueError, IndexError) as error:  # torch took arguments that the oracle does not
            if self.op.is_composite and not isinstance(error, OutsideDomain):
                return NotImplemented
            if not self._first.numel():
                raise OutsideDomain(f"{self.op.name} has an empty result{users_place(stack())}") from error
            raise self._untraceable(f"arguments: {error}") from error
        if found is NotImplemented:
            return found
        if isinstance(self.result, torch.Tensor):
            return self._bound(self.result, found)
        return tuple(x if x is None else self._bound(x, y) for x, y in zip(self.result, found, strict=True))

    def within(self, function: Callable[..., Any], /, *arguments: Any, **keywords: Any) -> Any:
        """Calls a rule, or later its slope."""
        token = CALL.set(self)
        try:
            with np.errstate(all="ignore"):
                return function(*arguments, **keywords)
        finally:
            CALL.reset(token)

    def update(self, position: int, new: Bounded) -> None:
        tensor = self.arguments[position]
        self.tensors.write(tensor, rounding.held(new, self.tensors.format(tensor)), varies=True)

    def _operand(self, tensor: torch.Tensor) -> Any:
        rule, format, shape = self.rule, self.format, tuple(self._first.shape)
        if not (tensor.is_floating_point() or rule.is_elementwise):
            return tensor.numpy().copy()
        x, own = self.tensors.read(tensor), self.tensors.format(tensor)
        if own is format and (tensor.shape == shape or not rule.is_elementwise):
            return rounding.with_held_gradient(x, own, rule.steps)
        x = rounding.with_held_gradient(x, own)
        is_cast = rule.is_elementwise or self.keywords.get("dtype") is not None
        if is_cast and format and tensor.dtype is not torch.bool and not (own and format.holds(own)):
            # Even working precision does not hold all integers.
            x = rounding.held(x, format, sharp=True) if own else rounded(x, format, sharp=True)
        if rule.is_elementwise and rule.steps and own and rounding.is_narrow(format, x):
            x = rounding.with_held_gradient(x.expand(shape), format, rule.steps)
        return x

    def _bound(self, tensor: torch.Tensor, content: Any) -> torch.Tensor:
        if content is None:
            content = refusal(f"a later result of {self.op.name} is not supported", "use only its first")
        elif isinstance(content, Bounded):
            shape = tuple(tensor.shape)
            content = content.expand(shape) if self.rule.is_elementwise else content
            if [size for size in content.shape if size != 1] != [size for size in shape if size != 1]:
                raise self._untraceable("shapes")
            content = content if content.shape == shape else content.reshape(shape)
            content = rounding.held(content, self.tensors.format(tensor)) if self.rule.rounds else content
        return self.tensors.bind(self.tensors.unshared(tensor), content, self.varies)

    def _untraceable(self, what: str) -> Untraceable:
        return Untraceable(f"the oracle of {self.op.name} does not take these {what}{users_place(stack())}")
