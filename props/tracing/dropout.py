"""The dropouts of one trace. Their masks are given, so that a reference can follow its kernel's."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np

from ulpcheck.errors import OutsideDomain
from ulpcheck.oracles.arithmetic import Arithmetic
from ulpcheck.oracles.bounded import Bounded
from ulpcheck.oracles.engine.ball import Ball
from ulpcheck.oracles.formats import Array, Shape
from ulpcheck.oracles.rules.allowances import allowance

# A mask holds 1 for an element that is kept, 0 for one that is dropped, and this where that is not known.
UNKNOWN = 0.5


class Dropout(NamedTuple):
    shape: Shape
    keep: float  # the chance of each bit


@dataclass
class Dropouts:
    given: Sequence[Array] | None = None  # by default everything is kept
    met: list[Dropout] = field(default_factory=list)

    def next_mask(self, dropout: Dropout) -> Array:
        self.met.append(dropout)
        if self.given is None:
            return np.ones(dropout.shape)
        if len(self.met) > len(self.given) or self.given[len(self.met) - 1].shape != dropout.shape:
            raise OutsideDomain("the reference's dropouts depend on its earlier masks")
        return self.given[len(self.met) - 1]


def as_a_factor(mask: Array, arithmetic: Arithmetic) -> Bounded:
    factor = Bounded.stored(mask.astype(np.float64), arithmetic)
    return factor.admitting(kept_or_dropped) if (mask == UNKNOWN).any() else factor


@allowance
def kept_or_dropped(arithmetic: Arithmetic, own: Ball) -> Array:
    return np.where(own.size == UNKNOWN, UNKNOWN, 0)
