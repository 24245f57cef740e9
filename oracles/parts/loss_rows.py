"""The rows of a classification loss: which of them count, with what weight, and how they are reduced."""

import math
import operator
from functools import partial, reduce

import numpy as np

from ulpcheck.errors import BadValue
from ulpcheck.oracles.bounded import Bounded, apply, where
from ulpcheck.oracles.engine.graph import Reduction
from ulpcheck.oracles.functions import either, fitted, saved
from ulpcheck.oracles.rules import selection
from ulpcheck.oracles.rules.allowances import factors_in_any_order
from ulpcheck.oracles.rules.elementwise import multiply

Factors = list[Bounded]  # to be multiplied; a factor of 1 is left out, so that it adds no rounding


def product(*factors: Bounded) -> Bounded:
    """The factors multiplied in any order. A kernel may skip a product in which one factor is zero."""
    ordered = sorted(factors, key=lambda each: math.prod(each.shape))  # the fewest passes over large ones
    result = reduce(partial(apply, multiply, may_skip_zeros=True), ordered)
    return result.admitting(factors_in_any_order, *ordered) if len(factors) > 2 else result


def staged(x: Bounded, overflows: bool = True) -> Bounded:
    """`x` handed to the next stage in a tensor, if the contract admits that.

    A total that merely grows with the sizes must not overflow there, so it gets `overflows=False`.
    """
    return saved(x, sharp=True, in_range=not overflows)


class Batch:
    """Values for each row keep the class axis, at size 1. `index` is None if targets are probabilities."""

    def __init__(
        self, x: Bounded, target: Bounded, weight: Bounded | None, ignore_index: int, reduction: str
    ) -> None:
        self.x, self.reduction, self.axis = x, reduction, min(x.ndim - 1, 1)
        self.index = self._checked_index(target, ignore_index)
        if self.index is None:
            self.kept = x.constant(1).expand((*x.shape[: self.axis], 1, *x.shape[self.axis + 1 :]))
        else:
            self.kept = (self.index >= 0).exact()
        along_classes = [size if axis == self.axis else 1 for axis, size in enumerate(x.shape)]
        self._classes = x.constant(np.arange(x.shape[self.axis], dtype=np.int32).reshape(along_classes))
        (weight,) = fitted((x.shape[self.axis],), along_classes, weight=weight)
        self.class_weight: Factors = [] if weight is None else [weight]
        self.row_weight: Factors = [] if self.index is None else list(map(self.pick, self.class_weight))
        total = (self.row_weight[0] if self.row_weight else self.kept).sum(same_terms=True)
        self._share, self._stored_total = where(self.kept, 1 / total, 0), staged(total, overflows=False)

    def pick(self, x: Bounded) -> Bounded:
        """Each row's element at its target, or else zero."""
        assert self.index is not None
        return Bounded(Reduction(selection.pick, [x.node, self._classes.node, self.index.node], (self.axis,)))

    def put(self, values: Bounded) -> Bounded:
        """The transpose of `pick`. It has no gradient."""
        assert self.index is not None
        return apply(selection.put, values, self._classes, self.index)

    def by_row(self, dy: Bounded) -> Bounded:
        """The upstream gradient of each row, before a mean divides it."""
        return where(self.kept, dy.unsqueeze(self.axis) if self.reduction == "none" else dy, 0)

    def reduced(
        self, *terms: Factors, same_terms: bool = False, is_staged: bool = False, overflows: bool = True
    ) -> Bounded:
        """Each row's loss is the sum of the terms' products. `is_staged` if its rounding is counted."""

        def losses(*scale: Bounded) -> Bounded:
            return where(self.kept, reduce(operator.add, [product(*each, *scale) for each in terms]), 0)

        if self.reduction == "none":
            return losses().squeeze(self.axis)
        rows = losses() if is_staged else staged(losses(), overflows)
        if self.reduction == "sum":
            return rows.sum(keepdim=False, same_terms=same_terms)
        divided_last = staged(rows.sum(), overflows=False) / self._stored_total
        return either(divided_last, divided_first=staged(losses(self._share), overflows).sum()).reshape(())

    def or_if_all_ignored(self, loss: Bounded, convention: str) -> Bounded:
        if self.reduction != "mean":
            return loss
        return where(self.kept.max(keepdim=False) > 0, loss, {"nan": math.nan, "zero": 0}[convention])

    def scales(self, dy: Bounded) -> tuple[Factors, Factors]:
        """The gradient of each row's loss; and for a mean, dy / total if a kernel may store that."""
        if self.reduction != "mean":
            return [self.by_row(dy)], []
        stored = where(self.kept, staged(dy / self._stored_total), 0)
        return [self._share, dy], [stored] if dy.arithmetic.rounds_between_stages() else []

    def _checked_index(self, target: Bounded, ignore_index: int) -> Bounded | None:
        """An ignored row's is -1, which names no class."""
        shape, axis = self.x.shape, self.axis
        if not shape or not shape[axis]:
            raise BadValue(f"input has shape {shape}; it must be (C,) or (N, C, ...) with C at least 1")
        if self.reduction not in ("none", "sum", "mean"):
            raise BadValue(f"reduction must be 'none', 'sum' or 'mean', not {self.reduction!r}")
        rows, classes = shape[:axis] + shape[axis + 1 :], shape[axis]
        leaf = target.leaf if target.leaf and target.leaf.dtype.kind in "iu" else None
        if target.shape != (rows if leaf else shape):
            raise BadValue(
                f"target holds {'integers' if leaf else 'floats'} of shape {target.shape}; it must be "
                f"integers of shape {rows}, or for cross_entropy probabilities of input's shape {shape}"
            )
        if not leaf:
            if ignore_index >= 0:
                raise BadValue("a target of probabilities has no class to ignore; leave out ignore_index")
            return None
        given = leaf.array.astype(np.int64)
        if (outside := given[((given < 0) | (given >= classes)) & (given != ignore_index)]).size:
            raise BadValue(
                f"target {outside[0]} is neither a class from 0 to {classes - 1} nor "
                f"ignore_index={ignore_index}; if it marks padding, pass it as ignore_index"
            )
        return self.x.constant(np.where(given == ignore_index, -1, given)).unsqueeze(axis)
