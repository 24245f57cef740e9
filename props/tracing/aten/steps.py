"""What rules are written with: the numbers and the roundings of the call whose rule is running."""

from collections.abc import Callable
from functools import partial

import numpy as np

from ulpcheck.oracles.bounded import Bounded, Operand
from ulpcheck.oracles.functions import either, with_gradient
from ulpcheck.oracles.gradients import gradients
from ulpcheck.props.tracing import rounding
from ulpcheck.props.tracing.table import CALL

Function = Callable[..., Bounded]


def number(value: Operand) -> Bounded:
    """One that torch keeps in working precision, as it does a factor."""
    if isinstance(value, Bounded):
        return value
    return Bounded.stored(np.asarray(value, np.float64), CALL.get().tensors.arithmetic)


def operand(value: Operand) -> Bounded:
    """torch may round a number to the call's dtype before it uses it."""
    return value if isinstance(value, Bounded) else rounding.held(number(value), CALL.get().format, True)


def held(x: Bounded) -> Bounded:
    """An intermediate that torch keeps in a tensor of the call's dtype."""
    return rounding.held(x, CALL.get().format)


def is_narrow() -> bool:
    """Whether `held` rounds."""
    return rounding.is_narrow(CALL.get().format, number(0))


def is_upcast() -> bool:
    """Whether a reference makes this call in a wider dtype than its narrowest."""
    call = CALL.get()
    return call.format is not None and not call.tensors.arithmetic.storage.holds(call.format)


def with_steps(x: Bounded, steps: int) -> Bounded:
    """`x` as it is. Here torch's backward rounds so many more products than the rule's own `steps`."""
    format = CALL.get().format
    if not is_narrow():
        return x
    return with_gradient(x, (x, lambda g, _: rounding.in_partial_products(g, format, steps)))


def backward_of(forward: Function, g: Bounded, *inputs: Bounded) -> list[Bounded]:
    """A backward call is the gradient of its forward rule."""
    cuts = [each.detach() for each in inputs]
    return gradients([(forward(*cuts), g)], cuts)


def also_by(value: Function, *slopes: Function) -> Function:
    """A function whose gradients may also be torch's: a `slope(g, *x, saved y)` for each operand."""

    def rule(*operands: Bounded) -> Bounded:
        cuts, call = [each.detach() for each in operands], CALL.get()
        y = value(*cuts)
        kept = held(y)

        def gradient(at: int, g: Bounded, _: Bounded) -> Bounded:
            (derived,) = gradients([(y, g)], [cuts[at]])
            return either(call.within(slopes[at], g, *operands, kept), step_by_step=derived)

        return with_gradient(y, *((each, partial(gradient, at)) for at, each in enumerate(operands)))

    return rule


def in_half_also_by(value: Function, *slopes: Function) -> Function:
    """For slopes that lose more than the derived ones only where their steps are `held`."""
    return lambda *x: also_by(value, *slopes)(*x) if is_narrow() else value(*x)
