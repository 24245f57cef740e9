"""What must hold of any formula's results, beyond the bound of each element."""

from collections.abc import Iterator, Mapping

from ulpcheck.oracles.bounded import Bounded
from ulpcheck.oracles.formats import Array
from ulpcheck.oracles.parts.ties import tied_totals
from ulpcheck.props.cases.case import Case
from ulpcheck.props.cases.operator import Invariant


def conserved(
    case: Case, values: Mapping[str, Bounded], formulas: Mapping[str, Bounded]
) -> Iterator[Invariant]:
    """Tied maxima share their gradient, and the shares add up to the whole."""
    gradients = {name: each for name, each in formulas.items() if case.direction(name) == "backward"}
    given = {name: _stored(values[name]) for name in gradients}
    for name, are_shares, got, exact in tied_totals(gradients, given):
        quantity = "sum of shares of the upstream gradient" if are_shares else "sum"
        yield Invariant(name, f"{quantity} over the maxima tied at", got, exact)


def _stored(output: Bounded) -> Array:
    """The kernel's own numbers, behind the allowance for their last rounding."""
    leaf = Bounded(output.node.operands[0]).leaf
    assert leaf is not None
    return leaf.array
