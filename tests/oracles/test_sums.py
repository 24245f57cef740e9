"""The rules of sums and dot products, against real sums in each format and in many orders."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from tests.helpers import bounded, in_format, ratios
from ulpcheck.oracles.bounded import dot
from ulpcheck.oracles.contracts import LOOSE, STANDARD, STRICT
from ulpcheck.oracles.engine.numbers import MPMATH
from ulpcheck.oracles.formats import FORMATS
from ulpcheck.props.cases.values import FAMILIES, Grid, Stream

FINITE = [name for name, family in FAMILIES.items() if not family.masks]
U = FORMATS["float32"].unit


def sequential(terms):
    with np.errstate(all="ignore"):
        return np.add.accumulate(terms, -1)[..., -1:]


def pairwise(terms):
    with np.errstate(all="ignore"):
        while terms.shape[-1] > 1:
            half = terms.shape[-1] // 2
            terms = np.concatenate(
                [terms[..., :half] + terms[..., half : 2 * half], terms[..., 2 * half :]], -1
            )
    return terms


def largest_first(terms):
    return sequential(np.take_along_axis(terms, np.argsort(-np.abs(terms.astype(float)), -1), -1))


def in_lanes(terms):
    padded = np.concatenate([terms, np.zeros((len(terms), -terms.shape[-1] % 8), terms.dtype)], -1)
    return pairwise(sequential(padded.reshape(len(terms), -1, 8).swapaxes(1, 2))[..., 0])


ORDERS = [sequential, pairwise, largest_first, in_lanes]


@st.composite
def rows(draw, name, width=None):
    family = draw(st.sampled_from(FINITE))
    level = draw(st.sampled_from(FAMILIES[family].levels))
    grid = Grid(
        Stream(draw(st.integers(0, 999))), 3, width or draw(st.integers(1, 600)), FORMATS[name], level
    )
    return in_format(np.clip(FAMILIES[family].fill(grid), -grid.format.largest, grid.format.largest), name)


@pytest.mark.parametrize("name", FORMATS)
@given(data=st.data())
def test_a_sum_in_any_order_is_within_its_bound(name, data):
    terms = data.draw(rows(name))
    total = bounded(terms, LOOSE).sum(-1, same_terms=True)
    assert max(ratios(order(terms), total).max() for order in ORDERS) <= 1 + 2.0**-8


@pytest.mark.parametrize("name", FORMATS)
@given(data=st.data())
def test_a_dot_product_from_a_bias_is_within_its_bound(name, data):
    a = data.draw(rows(name))
    b, bias = data.draw(rows(name, a.shape[1])), data.draw(rows(name, 1))
    total = dot(bounded(a, LOOSE), b, -1, start=bias, same_terms=True)
    with np.errstate(all="ignore"):
        terms = np.concatenate([bias, a * b], -1)
    assert max(ratios(order(terms), total).max() for order in ORDERS) <= 1 + 2.0**-8


@pytest.mark.parametrize("name", ["float32", "float64"])
@given(data=st.data())
def test_a_tree_sum_is_within_strict(name, data):
    terms = data.draw(rows(name))
    assert ratios(pairwise(terms), bounded(terms, STRICT).sum(-1), MPMATH).max() <= 1


def test_the_any_order_bound_is_attained():
    terms = np.float32([[1] + [U] * 1000])
    assert 0.99 < ratios(sequential(terms), bounded(terms).sum(-1)) <= 1
    assert ratios(sequential(terms), bounded(terms, STRICT).sum(-1)) > 20


def test_a_needle_keeps_a_long_sum_sharp():
    terms = np.full((1, 2**17), 1e-20, np.float32)
    terms[0, -1] = 1
    assert bounded(terms).sum(-1).evaluate().error < U


def test_small_integers_add_exactly_only_where_every_algorithm_adds_them():
    ones = bounded(np.ones((1, 10_000), np.float32))
    assert ones.sum(-1, same_terms=True).evaluate().error == 0
    assert dot(ones, ones, -1, start=ones[:, :1], same_terms=True).evaluate().error == 0
    assert ones.sum(-1).evaluate().error > 1
    assert (ones / 3).sum(-1, same_terms=True).evaluate().error > 1
    assert bounded(np.full((1, 3), 2**23 + 1, np.float32)).sum(-1, same_terms=True).evaluate().error > 1


@pytest.mark.parametrize("name", ["float32", "float16", "bfloat16"])
@pytest.mark.parametrize(
    "shape", [(500, 64), (60, 4096), (2, 2**17), pytest.param((8, 2**20), marks=pytest.mark.thorough)]
)
@pytest.mark.parametrize("function", [np.positive, np.square, np.exp])
def test_the_statistical_rule_admits_sequential_sums(name, shape, function):
    terms = function(in_format(Stream(0).normal(*shape), name).astype(np.float32))
    total = bounded(terms, well_mixed=True).sum(-1)
    assert ratios(sequential(terms), total).max() <= 1
    if name == "float32" and shape[1] == 4096:
        assert (total.evaluate().error < bounded(terms).sum(-1).evaluate().error / 5).all()


@pytest.mark.parametrize("contract", [LOOSE, STANDARD.replace(statistical_sums=False)])
def test_the_statistical_rule_stays_out_of_other_contracts(contract):
    terms = in_format(Stream(0).uniform(1, 100) + 1, "float16")
    bounds = [bounded(terms, contract, mixed).sum(-1).evaluate().error for mixed in (False, True)]
    assert bounds[0] == bounds[1]


def test_infinities_in_a_sum_must_be_matched():
    total = bounded(np.float32([[1, np.inf], [np.inf, -np.inf], [3e38, 3e38]])).sum(-1).evaluate()
    np.testing.assert_equal(total.value[:2, 0], [np.inf, np.nan])
    assert total.error[:, 0].tolist() == [0, 0, np.inf]
