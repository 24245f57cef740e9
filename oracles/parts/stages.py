"""A kernel's freedom to reorder factors, and to hand results from stage to stage in tensors."""

import math
from functools import partial, reduce

from ulpcheck.oracles.bounded import Bounded, apply
from ulpcheck.oracles.functions import rounded
from ulpcheck.oracles.rules.allowances import factors_in_any_order
from ulpcheck.oracles.rules.elementwise import multiply


def product(*factors: Bounded) -> Bounded:
    """The factors multiplied in any order. A kernel may skip a product in which one factor is zero."""
    ordered = sorted(factors, key=lambda each: math.prod(each.shape))  # the fewest passes over large ones
    result = reduce(partial(apply, multiply, may_skip_zeros=True), ordered)
    return result.admitting(factors_in_any_order, *ordered) if len(factors) > 2 else result


def staged(x: Bounded, overflows: bool = True) -> Bounded:
    """`x` handed to the next stage in a tensor, if the contract admits that.

    A total that merely grows with the sizes must not overflow there, so it gets `overflows=False`.
    """
    if not x.arithmetic.rounds_between_stages():
        return x
    return rounded(x, x.arithmetic.storage, sharp=True, in_range=not overflows)
