"""The graph that gives a case its shapes also judges it, if it was built on the case's own numbers."""

from itertools import islice

import numpy as np
import pytest
import torch

from ulpcheck import formula
from ulpcheck.oracles.contracts import LOOSE
from ulpcheck.props import operators, references
from ulpcheck.props.cases.case import build
from ulpcheck.props.search.boundary import boundary_draws
from ulpcheck.runs.jobs import jobs


@formula.operator(table="entries width", index=formula.indices("count", below="entries"))
def looked_up(table, index):
    return table[index]


def space_of(operator, **keywords):
    return jobs(operator, lambda *tensors: None, **keywords)[0].space


def assert_alike(first, second):
    assert list(first) == list(second)
    for one, other in zip(first.values(), second.values(), strict=True):
        one, other = one.evaluate(), other.evaluate()
        np.testing.assert_array_equal(one.value, other.value)
        np.testing.assert_array_equal(one.errors, other.errors)


@pytest.mark.parametrize("backward", [False, True])
def test_a_reference_is_traced_once_for_each_case(backward):
    calls = []
    reference = references.find(lambda x: calls.append(1) or x.softmax(-1))
    space = space_of(
        reference, example=torch.linspace(-1, 1, 12).view(3, 4), backward=backward, contract="loose"
    )
    for draw in islice(boundary_draws(space), 6):
        planned, case = len(calls), draw.build(space.operator)
        expected = case.expected(space.contract, *draw.graphs)
        # The upstream gradients come later, and may not be well mixed as the inputs are.
        is_alike = case.well_mixed == draw.graphs[0].arithmetic.well_mixed
        assert len(calls) - planned == (0 if is_alike else 1)
        assert_alike(expected, build(space.operator, draw.recipe).expected(space.contract))


def test_a_graph_is_built_again_for_another_contract_or_if_the_numbers_decide_its_form():
    for operator, contract in [(operators.find("softmax"), "strict"), (looked_up, "loose")]:
        for draw in islice(boundary_draws(space_of(operator, contract=contract, dtype="half")), 6):
            assert_alike(
                draw.build(operator).expected(LOOSE, *draw.graphs),
                build(operator, draw.recipe).expected(LOOSE),
            )
