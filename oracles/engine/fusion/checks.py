"""A rule's branch as a test of each element, which a loop makes in passing and with no reduction to keep."""

from typing import Any

import numpy as np

from ulpcheck.oracles.engine.fusion.lanes import B, F
from ulpcheck.oracles.engine.fusion.recording import CHECK, CONSTANT, REDUCE, Op

# No tile's sum of smaller numbers overflows.
_SUMMABLE = 1e290
_OF_THE_EXTREME = {
    "less": "maximum",
    "less_equal": "maximum",
    "greater": "minimum",
    "greater_equal": "minimum",
}


def check(condition: Op, answer: bool) -> Op:
    """It passes only on tiles for which the condition has that answer."""
    holds = _of_each_element(condition, answer)
    if holds is None:
        holds = condition if condition.dtype == B else _test("not_equal", condition, 0.0)
        holds = holds if answer else _test("invert", holds)
    return Op(CHECK, (holds,), None, holds.shape, B, holds.strides)


def _of_each_element(condition: Op, answer: bool) -> Op | None:
    if condition.name == REDUCE and condition.detail[::2] == (
        "logical_and" if answer else "logical_or",
        answer,
    ):
        return condition.operands[0] if answer else _test("invert", condition.operands[0])
    total, *others = condition.operands or [condition]
    if total.name != REDUCE or total.operands[0].dtype != F or any(each.name != CONSTANT for each in others):
        return None
    kind, (terms,) = total.detail[0], total.operands
    if answer and _OF_THE_EXTREME.get(condition.name) == kind:
        return _test(condition.name, terms, *others)
    if (condition.name, answer) == ("isfinite", True) and kind in ("add", "maximum"):
        return _test("less", Op("absolute", (terms,), None, terms.shape, F, terms.strides), _SUMMABLE)
    return (
        _test("equal", terms, terms)
        if (condition.name, answer, kind) == ("isnan", False, "maximum")
        else None
    )


def _test(name: str, first: Op, *others: Any) -> Op:
    """With the strides of `first`, which say what loop it belongs in. It is never stored."""
    rest = [each if isinstance(each, Op) else Op(CONSTANT, (), np.array(each), (), F, ()) for each in others]
    return Op(name, (first, *rest), None, first.shape, B, first.strides)
