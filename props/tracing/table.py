"""The table of ATen operators. The modules of aten/ fill it.

A rule takes the operator's arguments, as its schema has them, and gives its result in working precision.
Floating-point tensors come as Bounded arrays, and the others as numpy's. An operator with no rule is taken
apart by torch's own decomposition; so is one whose rule returns NotImplemented. In-place, `out=` and
`_foreach` variants, and views, need none.
"""

from collections.abc import Callable, Mapping
from contextvars import ContextVar, copy_context
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from ulpcheck.oracles.arithmetic import Arithmetic
from ulpcheck.oracles.bounded import Bounded, Operand
from ulpcheck.oracles.formats import Array, Format
from ulpcheck.oracles.functions import either, with_gradient
from ulpcheck.oracles.gradients import gradients
from ulpcheck.props.tracing import rounding
from ulpcheck.props.tracing.decisions import Decisions


class Rule(NamedTuple):
    function: Callable[..., Any]
    steps: int = 1  # how often torch's backward rounds a gradient on its way through
    rounds: bool = True  # or else it only moves, picks or compares numbers
    is_step: bool = False  # a staircase, such as floor
    is_elementwise: bool = False  # all its tensors are then Bounded, masks and integers too
    unread: tuple[int, ...] = ()  # what forward saved, which the rule works out again; it is given None


class Updating(NamedTuple):
    """A rule's result, with new values for the arguments at some positions."""

    result: Any
    updates: Mapping[int, Bounded]


class RuleContext(NamedTuple):
    """What a rule may need beside its arguments."""

    function: Any
    arithmetic: Arithmetic
    dtype: str  # of its first result
    format: Format | None  # that its steps may round to
    decisions: Decisions


RULES: dict[str, Rule] = {}
CALL: ContextVar[RuleContext] = ContextVar("call")


def define(rules: Mapping[str, Callable[..., Any]], **traits: Any) -> None:
    """A key may hold several names, between spaces."""
    for names, function in rules.items():
        for name in names.split():
            assert name not in RULES, name
            RULES[name] = Rule(function, **traits)


def held(x: Bounded) -> Bounded:
    """An intermediate that torch keeps in a tensor of the call's dtype."""
    return rounding.held(x, CALL.get().format)


def is_upcast() -> bool:
    """Whether a reference makes this call in a wider dtype than its narrowest."""
    call = CALL.get()
    return call.format is not None and not call.arithmetic.storage.holds(call.format)


def is_narrow() -> bool:
    """Whether `held` rounds."""
    return rounding.is_narrow(CALL.get().format, constant(0))


def with_steps(x: Bounded, steps: int) -> Bounded:
    """`x` as it is. Here torch's backward rounds so many more products than the rule's own `steps`."""
    format = CALL.get().format
    if not is_narrow():
        return x
    return with_gradient(x, (x, lambda g, _: rounding.in_partial_products(g, format, steps)))


def also_by(value: Callable[..., Bounded], *slopes: Callable[..., Bounded]) -> Callable[..., Bounded]:
    """A function whose gradients may also be torch's: a `slope(g, *x, saved y)` for each operand."""

    def rule(*operands: Bounded) -> Bounded:
        cuts, context = [each.detach() for each in operands], copy_context()
        y = value(*cuts)
        kept = held(y)

        def gradient(at: int, g: Bounded, _: Bounded) -> Bounded:
            (derived,) = gradients([(y, g)], [cuts[at]])
            # The call is over by now, and `held` still needs its format.
            return either(context.copy().run(slopes[at], g, *operands, kept), step_by_step=derived)

        return with_gradient(y, *((each, partial(gradient, at)) for at, each in enumerate(operands)))

    return rule


def in_half_also_by(value: Callable[..., Bounded], *slopes: Callable[..., Bounded]) -> Callable[..., Bounded]:
    """For slopes that lose more than the derived ones only where their steps are `held`."""
    return lambda *x: also_by(value, *slopes)(*x) if is_narrow() else value(*x)


def constant(value: Array | float) -> Bounded:
    return Bounded.stored(np.asarray(value, np.float64), CALL.get().arithmetic)


def number(value: Operand) -> Bounded:
    """One that torch keeps in working precision, as it does a factor."""
    return value if isinstance(value, Bounded) else constant(value)


def operand(value: Operand) -> Bounded:
    """torch may round a number to the call's dtype before it uses it."""
    return value if isinstance(value, Bounded) else rounding.held(constant(value), CALL.get().format, True)
