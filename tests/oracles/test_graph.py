"""The readings of one graph: values alone, a node's own format, and what made a bound wide."""

import math

import numpy as np
import pytest
from hypothesis import given

from tests.helpers import bounded, in_format
from tests.oracles.test_evaluation import formulas
from ulpcheck.oracles.bounded import apply, where
from ulpcheck.oracles.contracts import LOOSE, STRICT
from ulpcheck.oracles.engine import blame, tables, tiling
from ulpcheck.oracles.engine.readings import Values
from ulpcheck.oracles.formats import BFLOAT16, FLOAT16
from ulpcheck.oracles.functions import exp, stored
from ulpcheck.oracles.norms import rms_norm
from ulpcheck.oracles.rules import elementwise

X = np.float32([[1.5, -2.25, 3.0], [0.5, 0.25, 7.0]])


@given(formulas(most_steps=3))
def test_values_alone_need_no_rule_of_bounds(drawn):
    x, array = drawn
    with pytest.MonkeyPatch.context() as patch:
        for primitive in tables.BOUNDS:
            patch.setitem(tables.BOUNDS, primitive, None)
        for name in ("AT_ONCE", "TILE", "LONGEST_ROW"):
            patch.setattr(tiling, name, 6)
        ball = x.evaluate(reading=Values)
    assert ball.is_exact
    np.testing.assert_allclose(ball.value, array, rtol=1e-9, atol=1e-9)


def test_a_node_rounds_to_its_own_format():
    x = bounded(X, STRICT)
    narrow = apply(elementwise.multiply, x, x, format=BFLOAT16)
    np.testing.assert_allclose(narrow.evaluate().error, X**2 * BFLOAT16.unit, rtol=1e-6)
    # The next step carries that error, and rounds as the contract says again.
    np.testing.assert_allclose(
        (narrow + 1).evaluate().error, X**2 * BFLOAT16.unit + (X**2 + 1) * 2.0**-24, rtol=1e-6
    )
    assert np.isinf(apply(elementwise.multiply, x, 1e4, format=FLOAT16).evaluate().error).tolist() == [
        [False, False, False],
        [False, False, True],
    ]


def test_a_name_means_one_primitive():
    with pytest.raises(RuntimeError, match="called add already"):
        tables.define("add", tables.unchanged, tables.unchanged)


def test_the_widest_term_comes_first_with_its_share():
    x = bounded(in_format(X, "bfloat16"), STRICT)
    (culprit,) = (stored(x * x) + 1).culprits(0, 0)
    assert culprit.step == "round in bfloat16"
    assert culprit.share == pytest.approx(1, abs=1e-3)

    # 1.5 * 1.5 is rounded at 2.25, and the sum at 9.
    x = bounded(X, STRICT)
    assert list(map(str, (x * x + 6.75).culprits(0, 0))) == [
        "80% from add in float32",
        "20% from multiply in float32",
    ]


def test_a_long_sum_in_half_precision_is_named():
    x = bounded(in_format(np.random.default_rng(0).normal(size=(1, 200)), "bfloat16"), LOOSE)
    assert rms_norm(x).culprits(0, 0)[0].step == "sum(axes=(1,), count=200) in bfloat16"


def test_an_infinite_bound_is_traced_to_the_step_that_overflows():
    y = rms_norm(bounded(np.float32([[1, 2], [1e20, 1]]), STRICT))
    assert y.culprits(1, 1) == [blame.Culprit("multiply in float32", math.inf)]
    assert all(each.share < math.inf for each in y.culprits(0, 1))


def test_an_overflow_that_does_not_reach_the_element_is_not_blamed():
    x = bounded(np.float32([200, 1e20]), STRICT)
    y = where(x > 1000, x * x, exp(x))
    assert [[each.step for each in y.culprits(at)] for at in (0, 1)] == [
        ["exp in float32"],
        ["multiply in float32"],
    ]


def test_nothing_is_blamed_for_an_exact_element_or_at_too_great_a_cost(monkeypatch):
    x = bounded(X, STRICT)
    assert (-x).culprits(0, 0) == []
    monkeypatch.setattr(blame, "AFFORDABLE", 5)
    assert (x * x).sum().culprits(0, 0) == []
