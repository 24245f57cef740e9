"""The roundings of unfused code: each call's result, and each gradient that it hands back, to its dtype."""

from ulpcheck.oracles.bounded import Bounded, apply
from ulpcheck.oracles.engine import views
from ulpcheck.oracles.engine.graph import Node
from ulpcheck.oracles.formats import FLOAT32, Format
from ulpcheck.oracles.functions import passed_on, rounded, with_gradient
from ulpcheck.oracles.parts.rewriting import with_operands
from ulpcheck.oracles.rules import grids, rounding

# A search for the last rounding goes through no more views than this.
_MOST_VIEWS = 8


def is_narrow(format: Format | None, like: Bounded) -> bool:
    return format is not None and not format.holds(like.arithmetic.working)


def held(x: Bounded, format: Format | None, sharp: bool = False) -> Bounded:
    """`x` rounded to `format`, with its gradient as it is. `sharp` is for a number that is known."""
    if format is None or not is_narrow(format, x):
        return x
    if format.quantises and not x.contract.is_stochastic:
        # torch's cast of a float64 goes by way of float32.
        return with_gradient(apply(grids.quantise, held(x, FLOAT32, True), format=format), (x, passed_on))
    return with_gradient(rounded(x, format, sharp=sharp), (x, passed_on))


def with_held_gradient(x: Bounded, format: Format | None, times: int = 1) -> Bounded:
    """`x` as it is, with a gradient that is rounded so many `times` on its way back."""
    if format is None or not (times and is_narrow(format, x)):
        return x
    return with_gradient(x, (x, lambda g, _: rounded(in_partial_products(g, format, times - 1), format)))


def in_partial_products(x: Bounded, format: Format | None, times: int) -> Bounded:
    """`x`, after so many roundings of some multiple of it, which has another place in its binade."""
    for _ in range(times):
        x = rounded(x, format, scale=1) if format and is_narrow(format, x) else x
    return x


def gathering(x: Bounded, format: Format | None) -> Bounded:
    """`x` as a tensor, whose gradients autograd adds up in `format`, or else in working precision."""
    if format:
        x = Bounded(views.Held(x.node, [(x.node, passed_on)]))
    x.node.gathers_in = format or x.node.gathers_in or x.arithmetic.working
    return x


def before_last_rounding(x: Bounded, format: Format) -> Bounded:
    """For a result, which is judged with a rounding to its own format in any case. It has no gradient."""

    def stripped(node: Node, depth: int) -> Node:
        node = node.origin
        if node.primitive == rounding.round and node.format is format:
            return node.operands[0]
        if not isinstance(node, views.View) or not depth:
            return node
        return with_operands(node, [stripped(each, depth - 1) for each in node.operands])

    return Bounded(stripped(x.node, _MOST_VIEWS))
