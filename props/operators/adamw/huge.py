"""Huge cases of AdamW."""

import numpy as np

from ulpcheck.oracles.formats import Array, Shape
from ulpcheck.props.huge.case import HugePlan, RawTable, TablePlan, Variant

# So large that an element which missed its update, or got two, shows in bfloat16.
_VISIBLE = {"step": 4, "lr": 0.5, "betas": (0.5, 0.75), "eps": 0.125, "weight_decay": 0.25}


def _signed(raw: RawTable) -> Array:
    return raw.noise()


def _squared(raw: RawTable) -> Array:
    return np.square(raw.noise())


def _parts(shape: Shape) -> dict[str, TablePlan]:
    """A small tensor follows the huge one, at whose end a kernel that joins them starts it."""
    fills = dict.fromkeys(["params", "grads", "exp_avgs"], _signed)
    fills |= dict.fromkeys(["exp_avg_sqs", "max_exp_avg_sqs"], _squared)
    return {
        f"{name}[{index}]": TablePlan(each, fill)
        for name, fill in fills.items()
        for index, each in enumerate([shape, (5,)])
    }


ADAMW = HugePlan(
    lambda elements: {"one tensor": (elements,)},
    lambda shape: [Variant(extras=_VISIBLE)],
    _parts,
    reference="fused",  # the others make copies
)
